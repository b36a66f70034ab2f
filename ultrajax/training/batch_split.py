"""Divides a step's rows between data replicas and micro-batches."""

import logging
import math
from collections.abc import Sequence

from ultrajax.config import Config
from ultrajax.errors import InputError
from ultrajax.parallel.layout import Layout, layout_for
from ultrajax.parallel.mesh import Device

logger = logging.getLogger(__name__)

MOST_STEP_TOKENS = 2**31 - 1  # a step counts its tokens in an int32


def layout_on(config: Config, devices: Sequence[Device], quiet: bool = False) -> Layout:
    """The config's layout. Under `auto`, it has no more replicas than can share the rows."""
    layout = layout_for(config, len(devices))
    rows = config.training.rows_per_step
    if rows is None or micro_batch_size(config, layout.replicas):
        return layout
    fewer = with_most_replicas(config, layout)
    in_use = {device.process_index for device in devices[: fewer.devices]} if fewer else set()
    unit = layout.replicas * least_batch_size(config)
    advice = f"training.rows_per_step = {math.ceil(rows / unit) * unit} would use them all"
    if fewer is None or in_use != {device.process_index for device in devices}:
        raise InputError(
            f"training.rows_per_step = {rows} cannot be divided between {layout.replicas} data "
            f"replicas, in micro-batches of {least_batch_size(config)} to "
            f"{config.training.batch_size} rows; {advice}."
        )
    if not quiet:
        message = "The %d rows of a step suit only %d of the %d data replicas at hand; %s."
        logger.warning(message, rows, fewer.replicas, layout.replicas, advice)
    return fewer


def with_most_replicas(config: Config, layout: Layout) -> Layout | None:
    """`layout` with the most replicas that can share `training.rows_per_step`, if any can."""
    if config.parallel.mode != "auto":
        return None
    fewer = layout.with_fewer_replicas()
    return next((one for one in fewer if micro_batch_size(config, one.replicas)), None)


def split_batch(config: Config, replicas: int) -> Config:
    """`config` with the `batch_size` and `gradient_accumulation_steps` that these replicas run."""
    training = config.training
    size, count = training.batch_size, training.gradient_accumulation_steps
    if training.rows_per_step:
        size = micro_batch_size(config, replicas)
        assert size, "`layout_on` has chosen the replicas"
        count = training.rows_per_step // (size * replicas)
    elif training.target_effective_batch_size:
        count = math.ceil(training.target_effective_batch_size / (size * replicas))
    if size * count * replicas * training.block_size > MOST_STEP_TOKENS:
        raise InputError(
            f"A step of {size * count * replicas:,} rows (training.rows_per_step, or "
            f"training.batch_size x replicas x accumulation) of training.block_size = "
            f"{training.block_size:,} is past the limit of {MOST_STEP_TOKENS:,} tokens."
        )
    return with_training(config, batch_size=size, gradient_accumulation_steps=count)


def with_training(config: Config, **keys: int | str | None) -> Config:
    return config.model_copy(update={"training": config.training.model_copy(update=keys)})


def least_batch_size(config: Config) -> int:
    pipeline = config.parallel.pipeline
    return pipeline.microbatches if pipeline.enabled else 1


def largest_divisor(number: int, most: int) -> int:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return max(n for pair in small for n in (pair, number // pair) if n <= max(most, 1))


def micro_batch_size(config: Config, replicas: int) -> int:
    """The most rows, up to `training.batch_size`, that divide a replica's share; or else 0."""
    rows = config.training.rows_per_step
    assert rows is not None
    if rows % replicas:
        return 0
    size = largest_divisor(rows // replicas, config.training.batch_size)
    return size if size >= least_batch_size(config) else 0
