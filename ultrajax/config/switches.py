"""Options that are switched on, yet would do nothing for want of another key.

A new run is refused. These are no rules of the schema, since a run that was stored so must open.
"""

from collections.abc import Iterator

from ultrajax.config.dragon import DragonConfig
from ultrajax.config.root import Config


def switches_without_effect(config: Config) -> Iterator[str]:
    """A message for each, which says what is missing."""
    for switch, needs in _unmet_needs(config):
        yield f"{switch} = true does nothing without {needs}"
    if _continues_rows(config) and config.dataset.trains_on_conversations():
        yield (
            "training.gdpo.enabled = true continues each row from its middle, which does not work "
            'for conversations. Set training.task.type = "grpo", which completes whole prompts'
        )


def _continues_rows(config: Config) -> bool:
    return config.training.gdpo.enabled and config.training.task.type == "next_token"


def _unmet_needs(config: Config) -> Iterator[tuple[str, str]]:
    training, optimizer, pipeline = config.training, config.optimizer, config.parallel.pipeline
    if _continues_rows(config) and training.gdpo.group_size == 1:
        yield "training.gdpo.enabled", "training.gdpo.group_size of 2 or more, to compare samples"
    # A layer that names another optimiser, or one stage, means to turn these two off.
    if optimizer.muon.enabled and "name" not in optimizer.model_fields_set:
        yield "optimizer.muon.enabled", 'optimizer.name = "muon_hybrid_exp"'
    if pipeline.enabled and not pipeline.model_fields_set & {"stage_count", "microbatches"}:
        yield "parallel.pipeline.enabled", "parallel.pipeline.stage_count of 2 or more"
    if not isinstance(model := config.model, DragonConfig):
        return
    if model.quant.enable and not model.quant.quantises:
        yield "model.quant.enable", 'model.quant.target_modules, in a format other than "fp16"'
    if model.mhc.enabled and model.mhc.num_streams == model.mhc.num_views == 1:
        yield "model.mhc.enabled", "model.mhc.num_streams or model.mhc.num_views of 2 or more"
    for memory in (model.y_neuron_recurrence, model.clocked_slow_memory, model.summary_memory):
        # The recurrence counts its chunks in fast steps.
        steps = model.fast_steps if memory is model.y_neuron_recurrence else 1
        is_one_chunk = memory.chunk_tokens >= training.block_size * steps
        if memory.enabled and is_one_chunk and not training.tbptt_persist_across_steps:
            table = f"model.{memory.key}"
            needs = f"{table}.chunk_tokens below training.block_size = {training.block_size}"
            yield f"{table}.enabled", f"{needs}: a chunk acts only on later ones"
