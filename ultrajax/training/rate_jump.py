"""Keeps the learning rate from jumping when a resume makes the run longer."""

import dataclasses
import logging

from ultrajax.config import Config
from ultrajax.config.methods import RateTarget
from ultrajax.errors import InputError
from ultrajax.optim import schedules
from ultrajax.optim.rates import group_factor
from ultrajax.runs.launch import Launch, find_checkpoint
from ultrajax.runs.layout import read_config
from ultrajax.training.length import RunLength
from ultrajax.training.program import Program

logger = logging.getLogger(__name__)

_MOST_RISE = 1.05  # of the rate from one step to the next, through a change of the run's length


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
