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


def options(plan: Plan, *dtypes: Any) -> dict[str, Any]:
    """Those of `mosaic.kernel`."""
    stages, sharers = STAGES[plan.columns], plan.columns // TILE
    free: dict[str, Any] = {"num_arrivals": sharers, "num_barriers": stages}
    results = dtypes[0] if plan.piece == PIECE else jnp.bfloat16
    own = [matrices((_CONSUMERS, *one.shape), one.dtype) for one in plan.buffers]
    scratch = plan.stages(stages, plan.piece, *dtypes) | {
        "own": own or matrices((_CONSUMERS, 2, TILE // sharers, PIECE), results),
        "full": plgpu.Barrier(
            num_arrivals=2 + plan.paired, num_barriers=_CONSUMERS // sharers * stages
        ),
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
    finish: Callable[[Any, Tile], None],
    *,
    lefts: Ref,
    rights: Ref,
    own: Ref,
    full: Ref,
    free: Ref,
    loaded: Ref,
) -> None:
    group, turns = lax.axis_index("warpgroup"), block.turns()
    cluster, piece = "cluster" if block.plan.cluster > 1 else None, block.plan.piece
    stages, sharers = STAGES[block.plan.columns], block.plan.columns // TILE
    # Teams take turns. Each has barriers of its own, as it must see all phases of one.
    teams, height = _CONSUMERS // sharers, TILE // sharers
    team, top = (group, 0) if sharers == 1 else (0, group * height)
    paired = block.plan.paired

    def right_parts(slot: jax.Array) -> list[Ref]:
        return [rights.at[slot, part] for part in range(2)] if paired else [rights.at[slot]]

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
                left, right = windows(pl.ds((first_piece + step) * piece, piece))
                instructions.copy_in(left, lefts.at[slot], arrived)
                for window, part in zip(
                    right if paired else [right], right_parts(slot), strict=True
                ):
                    instructions.copy_in(window, part, arrived, cluster)

        @pl.loop(0, jnp.minimum(stages, block.span(turns)[0]))
        def _drain(slot: jax.Array) -> None:
            plgpu.barrier_wait(free.at[slot])

    def multiply(turn: jax.Array, *sums: Accumulator) -> list[jax.Array]:
        first, _, steps = block.span(turn)

        @pl.loop(0, steps)
        def _step(step: jax.Array) -> None:
            slot = lax.rem(first + step, stages)
            plgpu.barrier_wait(full.at[team * stages + slot])
            own_rows = (slice(None),) * block.plan.left_transposed + (pl.ds(top, height),)
            left = lefts.at[slot] if sharers == 1 else lefts.at[slot, *own_rows]
            for total, right in zip(sums, right_parts(slot), strict=True):
                total.add(*block.factors(left, right))
            instructions.wait_for_products(len(sums))
            previous = lax.rem(first + step + stages - 1, stages)
            pl.when(step > 0)(lambda: plgpu.barrier_arrive(free.at[previous]))

        result = [total.read() for total in sums]
        plgpu.barrier_arrive(free.at[lax.rem(first + steps - 1, stages)])
        return result

    @pl.when(group < _CONSUMERS)
    def _consume() -> None:
        plgpu.set_max_registers(232, action="increase")

        @pl.loop(0, lax.div(turns - team + teams - 1, teams))
        def _tile(own_turn: jax.Array) -> None:
            turn = own_turn * teams + team
            row, column = block.locate(turn)
            buffers = [one.at[group] for one in own] if block.plan.buffers else own.at[group]
            rows, memory = pl.ds(row * TILE + top, height), (buffers, loaded.at[group])
            tiles = [Tile(rows, column * sharers + index, *memory) for index in range(sharers)]
            prepare(tiles[0])
            shapes = [(height, block.plan.columns >> paired)] * (1 + paired)
            products = instructions.accumulate(lambda *sums: multiply(turn, *sums), *shapes)
            width = TILE >> paired
            for index, tile in enumerate(tiles):
                if index:
                    prepare(tile)
                tile.wait_until_free()
                parts = tuple(one[:, index * width : (index + 1) * width] for one in products)
                finish(parts if paired else parts[0], tile)

        instructions.wait_for_copies_out()
