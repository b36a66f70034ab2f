"""Attention's loop on Hopper.

One warpgroup copies blocks into rings in shared memory, where all the others read them. A thread
block stays on its multiprocessor and does many jobs, so the copies for the next overlap the end of
the last.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import backends, instructions, mosaic
from ultrajax_kernels.attention.gpu_jobs import (
    Heads,
    Inputs,
    Job,
    Plan,
    divide,
    load,
    rotated_back,
    window,
)
from ultrajax_kernels.attention.gpu_spans import Spans

# Registers per thread of a computing and of the copying warpgroup, by the number that compute.
REGISTERS = {2: (240, 24), 3: (160, 32)}
_NARROW = 64  # heads that leave shared memory for the rotary angles, and registers for addresses


@dataclasses.dataclass(frozen=True)
class _Ring:
    """A step counts the blocks that have passed through, over all of a thread block's jobs."""

    buffers: Sequence[Any]
    filled: Any
    freed: Any

    def slot(self, step: jax.Array) -> jax.Array:
        return divide(step, self.filled.shape[0])[1]

    def at(self, step: jax.Array) -> list[Any]:
        slot = self.slot(step)
        return [buffer.at[slot] for buffer in self.buffers]

    def wait(self, step: jax.Array) -> list[Any]:
        plgpu.barrier_wait(self.filled.at[self.slot(step)])
        return self.at(step)

    def free(self, step: jax.Array, predicate: jax.Array | None = None) -> None:
        plgpu.barrier_arrive(self.freed.at[self.slot(step)], predicate=predicate)


@dataclasses.dataclass(frozen=True)
class _Schedule:
    """Which tiles a cluster takes. A tile is one job for each computing warpgroup."""

    plan: Plan

    @property
    def tile_rows(self) -> int:
        return self.plan.tiles.rows * self.plan.tiles.warpgroups

    @property
    def per_head(self) -> int:
        return pl.cdiv(self.plan.rows, self.tile_rows)

    @property
    def total(self) -> int:
        return self.plan.batch * self.plan.heads // self.plan.cluster * self.per_head

    @property
    def grid(self) -> int:
        clusters = backends.current_card().multiprocessors // self.plan.cluster
        return min(clusters, pl.cdiv(self.total, 2))

    def count(self) -> jax.Array:
        rounds, rest = divmod(self.total, 2 * self.grid)
        return 2 * rounds + jnp.clip(rest - 2 * lax.axis_index("block"), 0, 2)

    def tile(self, number: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Batch, head and first row. Tiles come in pairs from both ends, equal in causal work."""
        pair, second = divide(number, 2)
        index = 2 * (pair * self.grid + lax.axis_index("block")) + second
        index, order = divide(index, self.per_head)
        if self.per_head % 2:  # every other head begins with its middle tile, to pair it
            order = divide(order + (self.per_head - 1) * (index & 1), self.per_head)[1]
        inward, from_end = divide(order, 2)
        tile = jnp.where(from_end == 1, inward, self.per_head - 1 - inward)
        # Where the tiles do not fit, they overhang the end that has the least work.
        overhang = 0 if self.plan.rows_are_keys else self.per_head * self.tile_rows - self.plan.rows
        if self.plan.cluster > 1:
            index = index * self.plan.cluster + lax.axis_index("cluster")
        return *divide(index, self.plan.heads), tile * self.tile_rows - overhang

    def inside(self, first_row: jax.Array) -> jax.Array:
        """An overhanging warpgroup repeats its neighbour's rows, and stores nothing."""
        return jnp.clip(first_row, 0, self.plan.rows - self.plan.tiles.rows)

    def reach(self, spans: Spans, batch: jax.Array, tile_row: jax.Array) -> tuple[Any, Any]:
        """The visits of a whole tile."""
        ends = tile_row, tile_row + self.tile_rows - self.plan.tiles.rows
        first, last = (self.plan.reach(spans, batch, self.inside(row)) for row in ends)
        return first[0], last[1]


def launch_options(plan: Plan, inputs: Inputs, outputs: Sequence[Any]) -> dict[str, Any]:
    tiles, groups = plan.tiles, plan.tiles.warpgroups
    held = [plan.buffer(x, groups, tiles.rows) for x in _held(plan, inputs)]
    staged = [] if tiles.lean else [plan.buffer(x, groups, tiles.rows) for x in outputs]

    def slots(count: int) -> list[list[Any]]:
        return [[plan.buffer(x, count, tiles.block) for x in arrays] for arrays in inputs.streams]

    angles = []
    if inputs.cos_sin is not None and plan.width <= _NARROW:
        columns = math.gcd(32, rotated := inputs.cos_sin.shape[-1])
        transforms = mosaic.swizzled(columns, 4 * columns)
        angles = [plgpu.SMEM((groups, tiles.rows, rotated), jnp.float32, transforms=transforms)]
    stages = plan.stages((held, angles, staged), slots)
    freed, cluster = _barriers(groups, stages), {}
    if plan.cluster > 1:
        freed = plgpu.ClusterBarrier(
            collective_axes=("cluster",), num_arrivals=groups, num_barriers=stages
        )
        cluster = {"cluster": (plan.cluster,), "cluster_names": ("cluster",)}
    rings = [(x, _barriers(len(x), stages), freed) for x in slots(stages)]
    arrived = _barriers(len(held) + len(angles), groups)
    own = {"held": held, "angles": angles, "arrived": arrived, "staged": staged}
    return {
        "scratch_types": {"rings": rings, **own},
        "grid": (_Schedule(plan).grid,),
        "grid_names": ("block",),
        "num_threads": groups + 1,
        "thread_name": "warpgroup",
        **cluster,
    }


def run(
    plan: Plan, compute: Any, inputs: Inputs, outputs: Sequence[Any], rings: Any, **buffers: Any
) -> None:
    rings = [_Ring(*ring) for ring in rings]
    group, groups = lax.axis_index("warpgroup"), plan.tiles.warpgroups

    @pl.when(group < groups)
    def _() -> None:
        plgpu.set_max_registers(REGISTERS[groups][0], action="increase")
        mine = jax.tree.map(lambda ref: ref.at[group], buffers, is_leaf=lambda x: hasattr(x, "at"))
        _work(plan, compute, inputs, outputs, rings, buffers["held"], **mine)

    @pl.when(group == groups)
    def _() -> None:
        plgpu.set_max_registers(REGISTERS[groups][1], action="decrease")
        _feed(plan, inputs, rings)


def _feed(plan: Plan, inputs: Inputs, rings: Sequence[_Ring]) -> None:
    """The copying warpgroup."""
    schedule, cluster = _Schedule(plan), "cluster" if plan.cluster > 1 else None

    def feed_tile(number: jax.Array, step: jax.Array) -> jax.Array:
        batch, head, tile_row = schedule.tile(number)

        def copy(visit: jax.Array, step: jax.Array) -> jax.Array:
            column, column_head = plan.place(head, visit)
            for arrays, ring in zip(inputs.streams, rings, strict=True):
                slot = ring.slot(step)
                plgpu.barrier_wait(ring.freed.at[slot])
                if not all(isinstance(array, Heads) for array in arrays):
                    plgpu.commit_smem()  # orders the copies after plain loads of the old vectors
                for array, buffer in zip(arrays, ring.buffers, strict=True):
                    block = window(array, batch, column_head, column, plan.tiles.block)
                    instructions.copy_in(block, buffer.at[slot], ring.filled.at[slot], cluster)
            return step + 1

        return lax.fori_loop(*schedule.reach(inputs.spans, batch, tile_row), copy, step)

    lax.fori_loop(0, schedule.count(), feed_tile, jnp.int32(0))
    for ring in rings:  # no barrier may end with a phase that nobody has awaited
        for slot in range(ring.freed.shape[0]):
            plgpu.barrier_wait(ring.freed.at[slot])


def _work(
    plan: Plan,
    compute: Callable[[Job], Sequence[jax.Array]],
    inputs: Inputs,
    outputs: Sequence[Any],
    rings: Sequence[_Ring],
    held_by_all: Sequence[Any],
    held: Sequence[Any],
    angles: Sequence[Any],
    arrived: Any,
    staged: Sequence[Any],
) -> None:
    """A computing warpgroup."""
    schedule = _Schedule(plan)
    group, count = lax.axis_index("warpgroup"), schedule.count()
    offset = plan.tiles.rows * group

    def held_at(step: jax.Array) -> list[Any]:
        """Plus a zero that the compiler cannot see. It would keep each address, and spill them."""
        return [x.at[group + lax.shift_right_logical(step, 30)] for x in held_by_all]

    def fetch(number: jax.Array) -> None:
        plgpu.commit_smem()  # every warp has finished with the rows that these replace

        @pl.when(number < count)
        def _() -> None:
            batch, head, tile_row = schedule.tile(number)
            first_row = schedule.inside(tile_row + offset)
            sources = [plan.rows_of(x, batch, head, first_row) for x in _held(plan, inputs)]
            sources += [plan.angles_of(inputs.cos_sin, batch, first_row) for _ in angles]
            for source, buffer in zip(sources, [*held, *angles], strict=True):
                plgpu.copy_gmem_to_smem(source, buffer, arrived)

    def pass_over(start: jax.Array, stop: jax.Array) -> None:
        @pl.loop(start, stop)
        def _(step: jax.Array) -> None:
            for ring in rings:
                ring.wait(step)
                if plan.cluster > 1:  # one thread frees it for all, who must have seen it filled
                    plgpu.commit_smem()
                ring.free(step)

    def store(results: Sequence[jax.Array], places: Callable[[], Any], wanted: jax.Array) -> None:
        if staged:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for buffer, result in zip(staged, results, strict=True):
                buffer[...] = result.astype(buffer.dtype)
            plgpu.commit_smem()

        @pl.when(wanted)
        def _() -> None:
            for index, place in enumerate(places()):
                if staged:
                    plgpu.copy_smem_to_gmem(staged[index], place)
                else:
                    mosaic.store(place, results[index])

    def run_job(number: jax.Array, first_step: jax.Array) -> jax.Array:
        batch, head, tile_row = schedule.tile(number)
        first_row = schedule.inside(tile_row + offset)
        first_visit, end_visit = schedule.reach(inputs.spans, batch, tile_row)
        shift = first_step - first_visit
        make_job = plan.job(inputs, batch, head, first_row, shift)

        def rows_of(arrays: Sequence[Any]) -> list[Any]:
            return [plan.rows_of(array, batch, head, first_row) for array in arrays]

        plgpu.barrier_wait(arrived)
        # A matrix stays in shared memory: in registers, ptxas 13.0 overwrites it inside the loop.
        own = [load(x) if len(x.shape) == 1 else x for x in held[: len(inputs.own)]]
        once = [x[...] for x in held[len(inputs.own) :]] or list(map(load, rows_of(inputs.once)))
        job = make_job(own, once, rings, held_at if plan.width > _NARROW else None)
        pass_over(first_step, job.start)
        results = compute(job)
        if angles:
            results = rotated_back(results, load(angles[0]))
        fetch(number + 1)
        pass_over(job.stop, end_visit + shift)
        if inputs.cos_sin is not None and not angles:
            results = rotated_back(results, load(plan.angles_of(inputs.cos_sin, batch, first_row)))
        store(results, lambda: rows_of(outputs), first_row == tile_row + offset)
        return end_visit + shift

    for ring in rings:
        for slot in range(ring.freed.shape[0]):
            plgpu.barrier_arrive(ring.freed.at[slot])
    fetch(jnp.int32(0))
    lax.fori_loop(0, count, run_job, jnp.int32(0))
    plgpu.wait_smem_to_gmem(0)


def _held(plan: Plan, inputs: Inputs) -> list[Any]:
    """The arrays whose rows are copied into shared memory, one job ahead."""
    return [*inputs.own, *([] if plan.tiles.lean else inputs.once)]


def _barriers(arrivals: int, count: int) -> Any:
    return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count)
