"""The product on Ampere, Ada and Blackwell. A block is one warpgroup, which copies for itself.

Where shared memory holds two blocks, one's epilogue runs while the other has the matrix units.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import backends, instructions
from ultrajax_kernels.instructions import Accumulator, Ref
from ultrajax_kernels.product.plan import PIECE, TILE, Block, Plan, Tile, matrices

DEPTH = 32  # of a stage
STAGES = 3
CLUSTER = 1
SEMANTICS = plgpu.LoweringSemantics.Lane
_BLOCK_BYTES = 4 * TILE * (STAGES * DEPTH + PIECE) + 1536  # with barriers and the driver's share


def resident_blocks() -> int:
    card = backends.current_card()
    return card.multiprocessors * min(2, card.shared_memory // _BLOCK_BYTES)  # registers allow two


def is_wide(depth: int, epilogue_loads: bool) -> bool:
    return False


def options(plan: Plan, dtype: Any) -> dict[str, Any]:
    """Those of `mosaic.kernel`."""
    scratch = plan.stages(STAGES, DEPTH, dtype) | {
        "own": matrices((2, TILE, PIECE), dtype),
        "full": plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
        "loaded": plgpu.Barrier(num_arrivals=2),
    }
    return {"scratch_types": scratch}


def run(
    block: Block,
    prepare: Callable[[Tile], None],
    finish: Callable[[jax.Array, Tile], None],
    *,
    lefts: Ref,
    rights: Ref,
    own: Ref,
    full: Ref,
    loaded: Ref,
) -> None:
    turns = block.turns()

    def fetcher(turn: Any) -> Callable[[Any, Any], None]:
        windows, (_, first_piece, pieces) = block.windows(turn), block.span(turn)

        def fetch(step: Any, slot: Any) -> None:
            @pl.when(step * DEPTH < pieces * PIECE)
            def _() -> None:
                left, right = windows(pl.ds(first_piece * PIECE + step * DEPTH, DEPTH))
                instructions.copy_in(left, lefts.at[slot], full.at[slot])
                instructions.copy_in(right, rights.at[slot], full.at[slot])

        return fetch

    def start(turn: Any) -> None:
        @pl.when(turn < turns)
        def _() -> None:
            fetch = fetcher(turn)
            pl.loop(0, STAGES - 1)(lambda step: fetch(step, step))

    def multiply(turn: jax.Array, product: Accumulator) -> jax.Array:
        fetch = fetcher(turn)

        @pl.loop(0, block.span(turn)[2] * (PIECE // DEPTH), init_carry=(0, STAGES - 1))
        def _step(step: jax.Array, slots: tuple[Any, Any]) -> tuple[Any, Any]:
            slot, previous = slots
            plgpu.barrier_wait(full.at[slot])
            instructions.commit()  # every warp has finished with the previous stage
            fetch(step + STAGES - 1, previous)
            product.add(*block.factors(lefts.at[slot], rights.at[slot]))
            return lax.select(slot == STAGES - 1, 0, slot + 1), slot

        return product.read()

    start(0)

    @pl.loop(0, turns)
    def _tile(turn: jax.Array) -> None:
        row, column = block.locate(turn)
        tile = Tile(pl.ds(row * TILE, TILE), column, own, loaded)
        prepare(tile)
        product = instructions.accumulate(lambda sums: multiply(turn, sums), (TILE, TILE))
        instructions.commit()
        start(turn + 1)
        tile.wait_until_free()
        finish(product, tile)

    instructions.wait_for_copies_out()
