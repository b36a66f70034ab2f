"""Takes a run up from its checkpoint: where to continue, and the state to continue with."""

import dataclasses
import logging
import os

import jax.numpy as jnp
from etils import epath

from ultrajax.config import Config
from ultrajax.config.inherited import run_around
from ultrajax.config.methods import RateTarget
from ultrajax.config.tokenizer import TokenizerConfig
from ultrajax.data.tokenizers import Tokenizer, load_tokenizer
from ultrajax.errors import InputError
from ultrajax.optim import schedules
from ultrajax.optim.rates import group_factor
from ultrajax.runs.checkpoints import restore
from ultrajax.runs.directory import read_config, read_info, tokenizer_dir
from ultrajax.runs.launch import CheckpointRef, Launch, find_checkpoint
from ultrajax.runs.layout import AVERAGE
from ultrajax.runs.migrations import first_format
from ultrajax.training.batch_split import with_training
from ultrajax.training.length import RunLength
from ultrajax.training.program import Program
from ultrajax.training.state import TrainState, from_arrays, to_arrays

logger = logging.getLogger(__name__)

_MOST_RISE = 1.05  # of the rate from one step to the next, through a change of the run's length


def with_rows_of_run(config: Config, checkpoint: CheckpointRef) -> Config:
    """A run that began before presets had `rows_per_step` continues under its own command."""
    ours, stored = config.training, read_config(checkpoint.run).training
    sizes = [(one.batch_size, one.gradient_accumulation_steps) for one in (ours, stored)]
    info = read_info(checkpoint.run)
    if first_format(info) > 1 or stored.rows_per_step or sizes[0] != sizes[1]:
        return config
    rows = info.get("identity", {}).get("rows_per_step")
    if ours.rows_per_step in (None, rows):
        return config
    message = "The run keeps its %s rows per step, in place of training.rows_per_step = %d."
    logger.warning(message, rows, ours.rows_per_step)
    return with_training(config, rows_per_step=None)


def fitted_tokenizer(config: Config, run: epath.Path | None) -> Tokenizer | None:
    """The run's own, where the config could not give it again.

    Its base may be gone. The files of a format-1 run may now be read otherwise, and fit another.
    """
    keys = config.dataset.tokenizer
    if run is not None and _is_from_lost_folder(keys):
        return load_tokenizer(tokenizer_dir(run))
    is_fitted = keys.type in ("char", "rust_bpe") and config.dataset.type != "dummy"
    if run is None or not is_fitted or keys.vocab_path:
        return None
    return load_tokenizer(tokenizer_dir(run)) if first_format(read_info(run)) == 1 else None


def _is_from_lost_folder(keys: TokenizerConfig) -> bool:
    if keys.type == "run":
        return run_around(keys.path) is None
    return keys.type == "hugging_face" and os.path.isabs(keys.name) and not os.path.isdir(keys.name)


def without_rate_jump(launch: Launch, program: Program) -> Launch:
    """A longer run has a higher rate at the same step, which can undo what the decay gained.

    Goes back to the checkpoint before a WSD decay, or else refuses a rise.
    """
    checkpoint, config = launch.resume, program.config
    if checkpoint is None or config.training.allow_rate_jump:
        return launch
    stored, step = read_config(checkpoint.run), checkpoint.step
    old_length = RunLength.of(
        stored.training,
        rows_per_step=program.rows_per_step,
        train_tokens=program.train_tokens,
        flops_per_token=program.blueprint.flops_per_token,
    )
    # config.json may be ahead of the checkpoint, if the last launch ended before it saved.
    old_total = checkpoint.meta.get("total_steps", old_length.total_steps)
    new_total = program.length.total_steps
    if old_total == new_total:
        return launch
    jump = _rate_jump(program, old_total, step)
    if jump is None:
        return launch
    stable = schedules.decay_start(config, old_total)
    if launch.branches:
        raise InputError(
            f"Cannot branch from step {step:,} of {checkpoint.run}: {jump}. Branch from an "
            "earlier checkpoint, or accept the jump: --config.training.allow_rate_jump=true"
        )
    may_go_back = config.training.resume_checkpoint_epoch is None and stable in (
        launch.found_steps or ()
    )
    if may_go_back and stable is not None and _rate_jump(program, old_total, stable) is None:
        logger.warning(
            "The rate has decayed since step %d, so the longer run continues from there. Step %d "
            "is set aside, not deleted.",
            *(stable, step),
        )
        return dataclasses.replace(launch, resume=find_checkpoint(checkpoint.run, stable))
    ways = [
        f"start a new run from its weights, with a warm-up of its own: --init_from_model_dir "
        f"{checkpoint.run}, and another --output_dir",
        "accept the jump: --config.training.allow_rate_jump=true",
    ]
    can_pin = not (config.training.epochs or _scheduled_groups(config))
    if can_pin and hasattr(config.optimizer.lr_schedule, "num_iters"):
        keep = "keep the schedule, and then its final rate: --config.optimizer.lr_schedule"
        ways.insert(0, f"{keep}.num_iters={old_total}")
    raise InputError(
        f"Cannot extend {checkpoint.run} beyond its {old_total:,} steps: at step {step:,} {jump}. "
        "You can:" + "".join(f"\n  - {way}" for way in ways)
    )


def _rate_jump(program: Program, old_total: int, step: int) -> str | None:
    """Describes a rate that rises at `step` because the run no longer has `old_total` steps."""
    config = program.config

    # Both follow today's optimizer keys: a change of those is asked for, and so is its effect.
    def rate(group: RateTarget | None, total: int, index: int) -> float:
        factor = group_factor(config.training, group, total, index) if group else 1
        return float(schedules.of_run(config, total)(index) * factor)

    for group in (None, *_scheduled_groups(config)):
        before = max(rate(group, old_total, step - 1), rate(group, old_total, step))
        after = rate(group, program.length.total_steps, step)
        if after > _MOST_RISE * before:
            whose = f' of "{group}" (training.module_lr_scales)' if group else ""
            return f"the learning rate{whose} would jump from {before:.3g} to {after:.3g}"
    return None


def _scheduled_groups(config: Config) -> list[RateTarget]:
    return [rate.target for rate in config.training.module_lr_scales if rate.schedule]


def restored(checkpoint: CheckpointRef, like: TrainState) -> TrainState:
    """A resume may change the optimiser, moving weights between AdamW and Muon, or add an EMA."""
    wanted = to_arrays(like)
    moments = [name for name in wanted if name.startswith(("optimizer/adam/", "optimizer/muon"))]
    average = [name for name in wanted if name.startswith(AVERAGE)]
    arrays = restore(checkpoint, wanted, optional=moments + average)
    new = [name for name in moments if name not in arrays]
    if any(name.startswith("optimizer/adam/") for name in new):
        # One count corrects the bias of all Adam's moments, so all begin again with it.
        logger.info("Some weights have moved to AdamW, whose moments and count start at zero.")
        new += [name for name in moments if name.startswith("optimizer/adam/")]
    elif new:
        logger.info("Some weights have moved to Muon; their momentum starts at zero.")
    for name in (name for name in average if name not in arrays):  # It begins at this step.
        weight = name.removeprefix(AVERAGE)
        if weight in arrays:
            arrays[name] = jnp.array(arrays[weight], wanted[name].dtype)
        else:
            new.append(name)
    for name in new:
        shape = wanted[name]
        arrays[name] = jnp.zeros(shape.shape, shape.dtype, device=shape.sharding)
    return from_arrays(arrays, like)
