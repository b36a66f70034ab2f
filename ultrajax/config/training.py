"""The `training` table."""

import bisect
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import (
    AliasChoices,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ultrajax.config.base import ENDLESS, Location, Section, Span
from ultrajax.config.generation import ContextStrategy, InfiniteContext
from ultrajax.config.harness import HarnessConfig
from ultrajax.config.lora import Pattern
from ultrajax.config.mamba_mixer import SequenceKernel
from ultrajax.config.methods import (
    ContinualBackpropConfig,
    GdpoConfig,
    ModuleRate,
    broken_rate_rules,
)
from ultrajax.config.stages import Stage, broken_stage_rules
from ultrajax.config.tasks import RECORD_TASKS, NextTokenConfig, TaskConfig
from ultrajax.config.transfer import InitTransferConfig

LaunchMode = Literal[
    "fresh", "resume_exact_run", "resume_latest_checkpoint_if_present", "init_from_checkpoint"
]

_RESUME_KEYS = ("resume_run_dir", "resume_checkpoint_epoch")
_INIT_KEYS = ("init_checkpoint_path", "init_checkpoint_epoch")
_KEYS_OF_MODE: dict[LaunchMode, tuple[str, ...]] = {
    "fresh": (),
    "resume_exact_run": _RESUME_KEYS,
    "init_from_checkpoint": _INIT_KEYS,
    "resume_latest_checkpoint_if_present": _INIT_KEYS,
}
_NEEDED_BY_MODE = {
    "resume_exact_run": "resume_run_dir",
    "init_from_checkpoint": "init_checkpoint_path",
}
_LENGTHS_OVER_MAX_ITERS = ("epochs", "max_tokens", "max_flops")
# Small enough for most cards. An accelerator joins micro-batches where its memory allows.
_MICRO_BATCH_TOKENS = 4096


class TrainingConfig(Section):
    """Batches, the run's length, checkpoints and how a run starts. A step is one update."""

    block_size: PositiveInt
    """Input tokens per row."""
    batch_size: PositiveInt
    """Rows per micro-batch on each data replica; with `rows_per_step`, the most that one takes."""
    rows_per_step: Span | None = None
    """Rows in a step on any number of devices. The batch size and accumulation are derived."""
    task: TaskConfig = NextTokenConfig()
    """What is learned: `next_token`, `dpo`, `grpo` or `distill`."""
    seed: int = Field(default=1337, lt=2**64)
    """Seed of the initial weights, dropout, data order and samples."""
    gradient_accumulation_steps: PositiveInt = 1
    """Micro-batches per step."""
    target_effective_batch_size: PositiveInt | None = None
    """Accumulate the fewest micro-batches that give a step this many rows, over all replicas."""
    fuse_micro_batches: bool = True
    """On an accelerator, run several micro-batches as one where memory allows: same gradient."""
    max_iters: PositiveInt | None = None
    """Length of the run in steps; needed unless `epochs`, `max_tokens` or `max_flops` is set."""
    epochs: PositiveInt | None = None
    """Length of the run in passes over the training split; overrides `max_iters`."""
    max_tokens: PositiveInt | None = None
    """Run the fewest steps that train on this many tokens; overrides `max_iters`."""
    max_flops: PositiveFloat | None = None
    """Run the fewest steps that spend this many FLOPs, as MFU counts; overrides `max_iters`."""
    continuous: bool = False
    """Train until stopped, at a constant rate after the warm-up. Any length is ignored."""
    stop_at_step: PositiveInt | None = None
    """Save and exit after this step, without changing the run's length or schedule."""
    stages: tuple[Stage, ...] = ()
    """Steps at which the mix, the row length or the rows per step change."""
    allow_rate_jump: bool = False
    """Resume with a greater length even if that lifts the learning rate in one step."""
    precision: Literal["auto", "float32", "bfloat16", "float16", "float8"] = "auto"
    """Type of the computation. `float16` scales the loss; `float8` is for wide weight products."""
    amp_warmup_steps: int = 0
    """Compute this many first steps in float32."""
    recompute: Literal["none", "selective", "full", "auto"] = Field(
        default="none", validation_alias=AliasChoices("recompute", "gradient_checkpointing")
    )
    """What the backward pass computes again; `auto` is the least that fits, and `true` `full`."""
    deterministic: bool = False
    """Make runs on one kind of GPU bit-identical, at some cost in speed. CPU runs always are."""
    isolate_documents: bool = False
    """Let no attention, convolution or state cross a document boundary."""
    tbptt_chunk_size: PositiveInt | None = None
    """Cut rows into chunks this long; state crosses from one to the next, gradients do not."""
    tbptt_persist_across_steps: bool = False
    """Let each row follow a document, and carry its state from step to step."""
    min_logical_block_size: PositiveInt | None = None
    """Least length of a followed or generated document, in tokens."""
    sequence_kernel_override: SequenceKernel | None = None
    """Replaces `model.sequence_kernel`. The run records the kernel in effect there."""
    max_skipped_steps: Span = 20
    """End the run after this many non-finite steps in a row."""
    log_frequency: PositiveInt = 10
    """Steps between lines of metrics."""
    log_layer_sizes: bool = False
    """Also log the size of each layer's weights, gradient, update and activations."""
    eval_frequency: PositiveInt = 1
    """Epochs between validations and samples. A run also ends with both."""
    eval_interval_iters: PositiveInt | None = None
    """Steps between validations, in place of `eval_frequency`, whether or not they save."""
    sample_interval_iters: PositiveInt | None = None
    """Steps between samples of `generation.prompt`, in place of `eval_frequency`."""
    harness: HarnessConfig = HarnessConfig()
    """Tasks of lm-evaluation-harness, run during training."""
    ema_decay: float | None = Field(default=None, gt=0, lt=1)
    """Keep a moving average of the weights, which decays by this factor at each step."""
    checkpoint_interval_iters: PositiveInt = 2000
    """Most steps between checkpoints, and the length of an epoch unless `epochs` is set."""
    checkpoint_interval_minutes: PositiveFloat = 30.0
    """Also save when this long has passed since the last checkpoint."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints stay, beside the one with the lowest validation loss."""
    context_strategy: ContextStrategy = InfiniteContext()
    """Context of the samples that the trainer draws. It never affects the loss."""
    fast_train: bool = False
    """Has no effect; burn_dragon's configs set it."""
    launch_mode: LaunchMode = "fresh"
    """How to start; by default `resume_latest_checkpoint_if_present` with `logging.output_dir`."""
    resume_run_dir: Location | None = None
    """The run that `resume_exact_run` continues."""
    resume_checkpoint_epoch: int | None = None
    """Resume from the checkpoint that ended this epoch, rather than the newest."""
    branch_from: Location | None = None
    """A run or checkpoint that a new run continues, with its step, moments and data position."""
    init_checkpoint_path: Location | None = None
    """Weights for a new run: a Hub id, a Hugging Face folder, a run, or a checkpoint of one."""
    init_checkpoint_epoch: int | None = None
    """Take those weights from the checkpoint that ended this epoch."""
    init_transfer: InitTransferConfig = InitTransferConfig()
    """Which of those weights are kept, blended or replaced."""
    frozen: tuple[Pattern, ...] = ()
    """Patterns of the names of weights that are not trained, such as `embedding` or `attention`."""
    module_lr_scales: tuple[ModuleRate, ...] = ()
    """Factors on the learning rates of groups of weights."""
    continual_backprop: ContinualBackpropConfig = ContinualBackpropConfig()
    """Renewing a Dragon's least useful neurons."""
    gdpo: GdpoConfig = GdpoConfig()
    """Advantages from rewards that are normalised one by one."""

    @model_validator(mode="before")
    @classmethod
    def _default_batch_size(cls, data: Any) -> Any:
        match data:
            case {"rows_per_step": int(), "block_size": int(length)} if length > 0:
                return {"batch_size": max(1, _MICRO_BATCH_TOKENS // length)} | data
        return data

    @field_validator("recompute", mode="before")
    @classmethod
    def _accept_switch(cls, value: Any) -> Any:
        return ("full" if value else "none") if isinstance(value, bool) else value

    def stage_at(self, step: int) -> int:
        """How many of the `stages` have begun once this many steps are done."""
        return bisect.bisect_right([stage.from_step for stage in self.stages], step)

    def stage_lengths(self, start: int, end: int = ENDLESS) -> Iterator[tuple[int, int]]:
        """(`stage_at`, number of steps) of each stage that has steps between `start` and `end`."""
        borders = [0, *(stage.from_step for stage in self.stages), end]
        for index in range(len(self.stages) + 1):
            if (steps := min(borders[index + 1], end) - max(borders[index], start)) > 0:
                yield index, steps

    def longest_row(self, step: int = ENDLESS) -> int:
        """The greatest `block_size` in so many steps."""
        begun = self.stages[: self.stage_at(step - 1)]
        return max([self.block_size, *(stage.block_size or 0 for stage in begun)])

    def broken_rules(self) -> Iterator[str]:
        lengths = [f"training.{key}" for key in self._given(*_LENGTHS_OVER_MAX_ITERS)]
        if len(lengths) > 1:
            yield f"{' and '.join(lengths)} each set the run's length; keep one"
        if not lengths and self.max_iters is None and not self.continuous:
            yield (
                "training.max_iters is required, unless training.epochs, training.max_tokens or "
                "training.max_flops is set"
            )
        if self.rows_per_step and self.target_effective_batch_size:
            yield (
                "training.rows_per_step and training.target_effective_batch_size each set the "
                "rows of a step; keep one"
            )
        if (self.tbptt_chunk_size or 0) > self.block_size:
            yield (
                f"training.tbptt_chunk_size = {self.tbptt_chunk_size} must not exceed "
                f"training.block_size = {self.block_size}"
            )
        if self.tbptt_persist_across_steps and self.tbptt_chunk_size is None:
            yield "training.tbptt_persist_across_steps needs training.tbptt_chunk_size"
        if self.stages and self.tbptt_persist_across_steps:
            yield "training.stages does not go with training.tbptt_persist_across_steps"
        if self.stages and self.epochs:
            yield (
                "training.stages does not go with training.epochs, since a stage changes what an "
                "epoch is; set training.max_iters or training.max_tokens"
            )
        yield from broken_stage_rules(self.stages)
        yield from self._broken_task_rules()
        yield from self._broken_launch_rules()
        yield from broken_rate_rules(self.module_lr_scales)

    def _broken_task_rules(self) -> Iterator[str]:
        task = self.task
        named = f'training.task.type = "{task.type}"'
        clashes = {
            "tbptt_chunk_size": task.type in RECORD_TASKS and self.tbptt_chunk_size,
            "tbptt_persist_across_steps": task.type == "distill"
            and self.tbptt_persist_across_steps,
            "stages": task.type == "grpo" and self.stages,
            "gdpo.enabled": task.type in ("dpo", "distill") and self.gdpo.enabled,
        }
        yield from (f"{named} does not go with training.{key}" for key in clashes if clashes[key])
        unsaid = "isolate_documents" not in self.model_fields_set
        if task.type == "dpo" and not (self.isolate_documents or unsaid):
            yield f"{named} needs training.isolate_documents, to keep a pair's sides apart"
        if task.type == "grpo" and task.completion_tokens(self.block_size) >= self.block_size:
            yield (
                f"training.block_size = {self.block_size} leaves no room for a prompt beside "
                f"training.task.max_completion_tokens = {task.completion_tokens(self.block_size)}"
            )

    def _broken_launch_rules(self) -> Iterator[str]:
        mode = f'training.launch_mode = "{self.launch_mode}"'
        needed = _NEEDED_BY_MODE.get(self.launch_mode)
        if needed and not self._given(needed):
            yield f"{mode} needs training.{needed}"
        for source, epoch in (_RESUME_KEYS, _INIT_KEYS):
            if self._given(source, epoch) == [epoch]:
                yield f"training.{epoch} needs training.{source}"
        if self.init_checkpoint_path is None:
            for key in self.init_transfer.given():
                yield f"training.init_transfer.{key} needs training.init_checkpoint_path"
        for key in self._given(*_RESUME_KEYS, *_INIT_KEYS):
            if key not in _KEYS_OF_MODE[self.launch_mode]:
                fitting = (f'"{name}"' for name, keys in _KEYS_OF_MODE.items() if key in keys)
                yield f"training.{key} does not go with {mode}; use {' or '.join(fitting)}"

    def _given(self, *keys: str) -> list[str]:
        return [key for key in keys if getattr(self, key) is not None]
