"""The product on Hopper, with one block on each multiprocessor.

A warpgroup streams operands into shared memory, and two others take tiles in turn, so that one's
epilogue runs while the other has the matrix units. Where the sum is long, the two share a tile of
twice the width instead, and each takes half of its rows. The matrix units then rest during the
epilogue, but the L2 cache and shared memory have less to deliver.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import backends, instructions
from ultrajax_kernels.instructions import Accumulator, Ref
from ultrajax_kernels.product.plan import GROUP_ROWS, PIECE, TILE, Block, Plan, Tile, matrices

STAGES = {TILE: 5, 2 * TILE: 4}  # all that fit; with fewer the matrix units wait for memory
CLUSTER = GROUP_ROWS // TILE
SEMANTICS = plgpu.LoweringSemantics.Warpgroup
_CONSUMERS = 2


def resident_blocks() -> int:
    return backends.current_card().multiprocessors


def is_wide(depth: int, epilogue_loads: bool) -> bool:
    """Whether the sum is long enough to pay for the epilogue, which is longer if it loads."""
    return depth >= (3072 if epilogue_loads else 1024)


def options(plan: Plan, dtype: Any) -> dict[str, Any]:
    """Those of `mosaic.kernel`."""
    stages, sharers = STAGES[plan.columns], plan.columns // TILE
    free: dict[str, Any] = {"num_arrivals": sharers, "num_barriers": stages}
    scratch = plan.stages(stages, PIECE, dtype) | {
        "own": matrices((_CONSUMERS, 2, TILE // sharers, PIECE), dtype),
        "full": plgpu.Barrier(num_arrivals=2, num_barriers=_CONSUMERS // sharers * stages),
        "free": plgpu.ClusterBarrier(collective_axes=("cluster",), **free)
        if plan.cluster > 1
        else plgpu.Barrier(**free),
        "loaded": plgpu.Barrier(num_arrivals=2, num_barriers=_CONSUMERS),
    }
    return {
        "scratch_types": scratch,
        "num_threads": _CONSUMERS + 1,
        "thread_name": "warpgroup",
        **({"cluster": (plan.cluster,), "cluster_names": ("cluster",)} if plan.cluster > 1 else {}),
    }


def run(
    block: Block,
    prepare: Callable[[Tile], None],
    finish: Callable[[jax.Array, Tile], None],
    *,
    lefts: Ref,
    rights: Ref,
    own: Ref,
    full: Ref,
    free: Ref,
    loaded: Ref,
) -> None:
    group, turns = lax.axis_index("warpgroup"), block.turns()
    cluster = "cluster" if block.plan.cluster > 1 else None
    stages, sharers = STAGES[block.plan.columns], block.plan.columns // TILE
    # Teams take turns. Each has barriers of its own, as it must see all phases of one.
    teams, height = _CONSUMERS // sharers, TILE // sharers
    team, top = (group, 0) if sharers == 1 else (0, group * height)

    @pl.when(group == _CONSUMERS)
    def _produce() -> None:
        plgpu.set_max_registers(40, action="decrease")

        @pl.loop(0, turns)
        def _tile(turn: jax.Array) -> None:
            windows, (before, first_piece, steps) = block.windows(turn), block.span(turn)

            @pl.loop(0, steps)
            def _step(step: jax.Array) -> None:
                slot = lax.rem(before + step, stages)
                pl.when(before + step >= stages)(lambda: plgpu.barrier_wait(free.at[slot]))
                arrived = full.at[lax.rem(turn, teams) * stages + slot]
                left, right = windows(pl.ds((first_piece + step) * PIECE, PIECE))
                instructions.copy_in(left, lefts.at[slot], arrived)
                instructions.copy_in(right, rights.at[slot], arrived, cluster)

        @pl.loop(0, jnp.minimum(stages, block.span(turns)[0]))
        def _drain(slot: jax.Array) -> None:
            plgpu.barrier_wait(free.at[slot])

    def multiply(turn: jax.Array, product: Accumulator) -> jax.Array:
        first, _, steps = block.span(turn)

        @pl.loop(0, steps)
        def _step(step: jax.Array) -> None:
            slot = lax.rem(first + step, stages)
            plgpu.barrier_wait(full.at[team * stages + slot])
            left = lefts.at[slot] if sharers == 1 else lefts.at[slot, pl.ds(top, height)]
            product.add(*block.factors(left, rights.at[slot]))
            instructions.wait_for_products(1)
            previous = lax.rem(first + step + stages - 1, stages)
            pl.when(step > 0)(lambda: plgpu.barrier_arrive(free.at[previous]))

        result = product.read()
        plgpu.barrier_arrive(free.at[lax.rem(first + steps - 1, stages)])
        return result

    @pl.when(group < _CONSUMERS)
    def _consume() -> None:
        plgpu.set_max_registers(232, action="increase")

        @pl.loop(0, lax.div(turns - team + teams - 1, teams))
        def _tile(own_turn: jax.Array) -> None:
            turn = own_turn * teams + team
            row, column = block.locate(turn)
            rows, memory = pl.ds(row * TILE + top, height), (own.at[group], loaded.at[group])
            tiles = [Tile(rows, column * sharers + index, *memory) for index in range(sharers)]
            prepare(tiles[0])
            shape = height, block.plan.columns
            product = instructions.accumulate(lambda sums: multiply(turn, sums), shape)
            for index, tile in enumerate(tiles):
                if index:
                    prepare(tile)
                tile.wait_until_free()
                finish(product[:, index * TILE : (index + 1) * TILE], tile)

        instructions.wait_for_copies_out()
