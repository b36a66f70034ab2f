"""The whole config, and the defaults and rules that span its sections."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic import Field, SecretStr, ValidationInfo, field_validator, model_validator

from ultrajax.config.base import Section
from ultrajax.config.dataset import DatasetConfig
from ultrajax.config.dataset_sources import RecordsConfig
from ultrajax.config.dragon import DragonConfig
from ultrajax.config.generation import GenerationConfig
from ultrajax.config.logging import LoggingConfig
from ultrajax.config.model import ModelConfig, has_position_table, has_unbounded_cache
from ultrajax.config.optimizer import OptimizerConfig
from ultrajax.config.parallel import ParallelConfig
from ultrajax.config.run_layout import RunLayoutConfig
from ultrajax.config.tasks import RECORD_TASKS
from ultrajax.config.training import TrainingConfig
from ultrajax.config.transformer import TransformerConfig
from ultrajax.config.wgpu import WgpuConfig
from ultrajax.urls import redact_url

_URL = re.compile(r"\s*[A-Za-z][A-Za-z0-9+.-]*://")
_FREE_TEXT = ("prompt", "template", "field_separator")  # for the model to read, even if a URL


class Config(Section):
    """Everything that defines a run, validated and frozen. `load_config` makes one."""

    dataset: DatasetConfig
    """The text and its tokenizer."""
    training: TrainingConfig
    """Batches, the run's length, checkpoints and how a run starts."""
    model: ModelConfig = Field(default=DragonConfig(), validate_default=True)
    """The architecture and its sizes."""
    optimizer: OptimizerConfig
    """The update rule and the learning rate."""
    generation: GenerationConfig = GenerationConfig()
    """Sampling."""
    parallel: ParallelConfig = ParallelConfig()
    """How the work is shared between devices."""
    logging: LoggingConfig = LoggingConfig()
    """The run directory and the profiler."""
    run_layout: RunLayoutConfig = RunLayoutConfig()
    """Where runs go without `logging.output_dir`."""
    wgpu: WgpuConfig = WgpuConfig()
    """Choosing the batch size at start-up, and burn_dragon's device settings."""

    def to_dict(self) -> dict[str, Any]:
        """Every key as JSON data, defaults included, with tokens unset and URLs redacted."""
        data: dict[str, Any] = _without_secrets(self.model_dump())
        return data

    @model_validator(mode="before")
    @classmethod
    def _default_launch_mode(cls, data: Any) -> Any:
        match data:
            case {"logging": {"output_dir": str()}, "training": dict(training)}:
                default = {"launch_mode": "resume_latest_checkpoint_if_present"}
                return {**data, "training": default | training}
        return data

    @field_validator("training")
    @classmethod
    def _isolate_chats(cls, training: TrainingConfig, info: ValidationInfo) -> TrainingConfig:
        dataset = info.data.get("dataset")  # absent if it has faults of its own
        unsaid = "isolate_documents" not in training.model_fields_set
        chats = dataset and dataset.trains_on_conversations()
        if unsaid and (chats or training.task.type == "dpo"):
            return training.model_copy(update={"isolate_documents": True})
        return training

    @field_validator("model", mode="before")
    @classmethod
    def _override_sequence_kernel(cls, model: Any, info: ValidationInfo) -> Any:
        # Before the model's own rules, which must see the kernel in effect.
        kernel = getattr(info.data.get("training"), "sequence_kernel_override", None)
        if kernel is not None and isinstance(model, Section):
            model = model.model_dump(exclude_unset=True)
        if kernel is None or not isinstance(model, dict):
            return model
        has_kernel = model.get("architecture") != "transformer"
        return model | {"sequence_kernel": kernel} if has_kernel else model

    @field_validator("model")
    @classmethod
    def _default_max_positions(cls, model: ModelConfig, info: ValidationInfo) -> ModelConfig:
        training = info.data.get("training")  # absent if it has faults of its own
        if training and has_position_table(model) and model.max_positions is None:
            return model.model_copy(update={"max_positions": training.longest_row()})
        return model

    def broken_rules(self) -> Iterator[str]:
        yield from self.parallel.broken_rules_with(self.model, self.training)
        yield from self.wgpu.training.startup_autotune.broken_rules_with(self.parallel.pipeline)
        if isinstance(self.model, DragonConfig):
            yield from self.model.broken_rules_with(self.training, self.parallel.tensor.size)
        if isinstance(self.model, TransformerConfig):
            yield from self.model.broken_rules_with(self.training)
        if self.training.continual_backprop.enabled:
            yield from self._broken_continual_backprop_rules()
        if self.training.continual_backprop.enabled and self.optimizer.is_custom:
            yield (
                "training.continual_backprop.enabled must reset the moments of renewed neurons, "
                f'and does not know those of optimizer.name = "{self.optimizer.name}"'
            )
        if self.model.lora:
            for key in self.training.init_transfer.given():
                yield f"training.init_transfer.{key} does not go with model.lora's frozen weights"
        if self.training.task.type in RECORD_TASKS:
            yield from self._broken_record_rules()
        if self.model.mup_base_width:
            yield from self._broken_mup_rules()
        if getattr(self.model, "tie_word_embeddings", False):
            yield from self.training.init_transfer.broken_rules_when_tied()
        rows = self.model.max_positions if has_position_table(self.model) else None
        block_size = self.training.block_size
        if rows is not None and rows < block_size:
            yield (
                f"model.max_positions = {rows} must be at least training.block_size = {block_size}"
            )
        unbounded = has_unbounded_cache(self.model)
        if self.training.tbptt_persist_across_steps and unbounded:
            yield "training.tbptt_persist_across_steps needs model.sliding_window to bound a cache"
        if self.training.tbptt_persist_across_steps and rows is not None:
            yield 'training.tbptt_persist_across_steps would outrun model.position = "learned"'
        if self.training.tbptt_persist_across_steps and self.dataset.trains_on_conversations():
            yield "training.tbptt_persist_across_steps does not go with dataset.chat"
        if self.training.precision == "float8" and isinstance(self.model, DragonConfig):
            yield 'training.precision = "float8" does not go with model.architecture = "dragon"'
        if self.training.precision == "float8" and self.parallel.fsdp.mixed_precision:
            yield 'parallel.fsdp.mixed_precision would replace training.precision = "float8"'
        if self.training.sequence_kernel_override and self.model.architecture == "transformer":
            yield (
                'training.sequence_kernel_override needs model.architecture = "dragon" or "mamba"'
            )

    def _broken_record_rules(self) -> Iterator[str]:
        task = f'training.task.type = "{self.training.task.type}"'
        for prefix, source in self.dataset.all_sources().items():
            if not isinstance(source, RecordsConfig):
                yield f'{task} needs records, which dataset.{prefix}type = "{source.type}" lacks'
                continue
            for key in ("streaming", "sequence_field", "template"):
                if getattr(source, key):
                    yield f"{task} does not go with dataset.{prefix}{key}"
            if self.training.task.type == "dpo" and len(source.chat_fields or ()) == 1:
                yield f"dataset.{prefix}chat_fields must end with the chosen and the rejected field"

    def _broken_mup_rules(self) -> Iterator[str]:
        key, model = "model.mup_base_width", self.model
        if self.optimizer.is_custom:
            yield f'{key} needs AdamW or Muon, not optimizer.name = "{self.optimizer.name}"'
        if isinstance(model, DragonConfig) and model.normalization.kind in ("dynamic_tanh", "derf"):
            yield (
                f'{key} does not go with model.normalization.kind = "{model.normalization.kind}", '
                "which would leave the memory's read to grow with the width"
            )

    def _broken_continual_backprop_rules(self) -> Iterator[str]:
        key = "training.continual_backprop.enabled"
        if self.parallel.pipeline.enabled:
            yield f"{key} does not go with parallel.pipeline.enabled"
        if self.model.lora or self.training.frozen:
            yield f"{key} renews weights, so it does not go with model.lora or training.frozen"
        if not isinstance(self.model, DragonConfig):
            yield f'{key} needs the neurons of model.architecture = "dragon"'
            return
        if self.model.fast_steps != 1:
            yield f"{key} needs model.rollout_fast_steps_per_slow_step = 1"
        if self.model.y_neuron_recurrence.enabled:
            yield f"{key} does not go with model.y_neuron_recurrence.enabled"


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: v if k in _FREE_TEXT else _without_secrets(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_without_secrets(item) for item in value]
    if isinstance(value, str) and _URL.match(value):
        return redact_url(value)
    return None if isinstance(value, SecretStr) else value
