"""The parts of a program's memory, and the time that its run would take."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from ultrajax.parallel.mesh import Device
from ultrajax.parallel.traffic import aval_bytes, sent_by_route
from ultrajax.training.chips import chip_of
from ultrajax.training.memory_traffic import moved_bytes
from ultrajax.training.program import Program
from ultrajax.training.step_time import METHOD, Cluster, StepTime


def memory_parts(program: Program, peak: int | None) -> dict[str, int | None]:
    """Bytes on a device, which add up to `peak`. The activations are what the others leave."""
    state = program.state_shapes()
    weights, moments = _own_bytes((state.params, state.methods)), _own_bytes(state.optimizer)
    gradients = _own_bytes(program.blueprint.unfrozen(state.params))
    activations = None
    if peak is not None:
        # XLA may hold a gradient in 16 bits until the update reads it.
        gradients = min(gradients, max(peak - weights - moments, 0))
        activations = max(peak - weights - moments - gradients, 0)
    return {
        "weights": weights,
        "moments": moments,
        "gradients": gradients,
        "activations": activations,
    }


def time_estimate(programs: Sequence[Program], devices: Sequence[Device]) -> dict[str, Any] | None:
    """`programs` are those of a run's stages. None where the method does not hold.

    It knows no speed for float32 products, and does not count the other models of a task.
    """
    first = programs[0]
    chip, training = chip_of(first.device.device_kind), first.config.training
    if chip is None or first.dtype.itemsize > 2 or training.task.type != "next_token":
        return None
    times = [_step_time(program, Cluster(chip, devices)) for program in programs]
    hours = None
    if not (training.epochs or training.continuous):  # whose steps only the data can tell
        total = first.length.total_steps
        starts = [min(cost.from_step, total) for cost in first.length.spending.costs]
        spans = zip(times, starts, [*starts[1:], total], strict=True)
        hours = _rounded(sum(sum(time) * (end - start) for time, start, end in spans) / 3600)
    seconds, tokens = sum(times[0]), first.rows_per_step * training.block_size
    flops = tokens * first.flops_per_token / first.layout.devices
    return {
        "step_seconds": _rounded(seconds),
        "step_seconds_by_part": {part: _rounded(s) for part, s in times[0]._asdict().items()},
        "tokens_per_second": round(_rounded(tokens / seconds)),
        "mfu": _rounded(flops / seconds / chip.flops),
        "hours_to_finish": hours,
        "method": METHOD,
    }


def _step_time(program: Program, cluster: Cluster) -> StepTime:
    step, params = program.trace_step().jaxpr, program.state_shapes().params
    shards = sum(map(aval_bytes, params.values())) / _own_bytes(params)
    sent, moved = sent_by_route(step, program.partitioner.mesh), moved_bytes(step, shards)
    return cluster.step_time(program.config, program.blueprint, program.layout, sent, moved)


def _own_bytes(shapes: Any) -> int:
    """Of one device's shards."""
    return sum(
        math.prod(like.sharding.shard_shape(like.shape) if like.sharding else like.shape)
        * like.dtype.itemsize
        for like in jax.tree.leaves(shapes)
    )


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
