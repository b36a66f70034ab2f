"""The gradients of a feed-forward layer's adapters on Hopper, in one pass over its hidden units.

Of the four narrow products in `low_rank.gradients`, two read the same wide array, and each takes as
long as that read. Here a block reads its part once, and leaves partial sums of both for XLA to add.

Shapes: N tokens, F the wide array's columns, R the rank.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import backends, instructions, low_rank, mosaic
from ultrajax_kernels.padding import pad

ROWS = 64  # tokens in one step
PIECE = 128  # columns in one copy
PIECES = 4  # of a block, which has a buffer for each
MOST_RANK = 32  # beyond it, the sums outgrow the registers and cost more than a second pass
FEWEST_COLUMNS = 4096  # likewise, below these


def gradients(factors: low_rank.Factors | None, x: jax.Array, dy: jax.Array) -> Any:
    """`low_rank.gradients`, for x[N, D] and dy[N, E]."""
    wide = max(x, dy, key=lambda array: array.shape[1])
    if factors is None or not _fits(wide, len(factors.b)):
        return low_rank.gradients(factors, x, dy)
    a, b = (factor.astype(x.dtype) for factor in factors)
    if wide is x:
        inner, da = both_products(x, a.T, b @ dy.T)
        db = jnp.matmul(inner.T, dy, preferred_element_type=jnp.float32)
    else:
        dinner, db = both_products(dy, b, a.T @ x.T)
        da, db = jnp.matmul(x.T, dinner, preferred_element_type=jnp.float32), db.T
    return low_rank.Factors(da.astype(factors.a.dtype), db.astype(factors.b.dtype))


def _fits(wide: jax.Array, rank: int) -> bool:
    tokens, columns = wide.shape
    is_tiled = tokens % ROWS == 0 and columns % (PIECES * PIECE) == 0
    return instructions.is_hopper() and is_tiled and rank <= MOST_RANK and columns >= FEWEST_COLUMNS


def _resident_blocks() -> int:
    return 2 * backends.current_card().multiprocessors


@jax.jit
def both_products(wide: jax.Array, right: jax.Array, left: jax.Array) -> tuple[jax.Array, ...]:
    """wide[N, F] @ right[R, F].T in its own type, and wide.T @ left[R, N].T in float32."""
    (tokens, columns), given_rank = wide.shape, len(right)
    right, left = pad(right, 0, 16), pad(left, 0, 16)
    rank, width = len(right), PIECES * PIECE
    most = max(_resident_blocks() // (columns // width), 1)
    spans = max(count for count in range(1, most + 1) if tokens // ROWS % count == 0)
    steps = tokens // ROWS // spans

    def body(*refs: Any, pieces: Any, rights: Any, lefts: Any, full: Any, ready: Any) -> None:
        wide, right, left, by_row, by_column = refs
        span, block = map(lax.axis_index, ("span", "block"))

        def rows(step: Any) -> Any:
            return pl.ds((span * steps + step) * ROWS, ROWS)

        def own(piece: int) -> Any:
            return pl.ds(block * width + piece * PIECE, PIECE)

        def fetch(step: Any, piece: int) -> None:
            instructions.copy_in(wide.at[rows(step), own(piece)], pieces.at[piece], full.at[piece])
            if piece == 0:  # The other pieces of the step before still need theirs.
                instructions.copy_in(left.at[:, rows(step)], lefts.at[step % 2], full.at[PIECES])

        def sweep(*sums: Any) -> list[jax.Array]:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                def multiply(total: Any) -> jax.Array:
                    plgpu.barrier_wait(full.at[PIECES])
                    for piece in range(PIECES):
                        plgpu.barrier_wait(full.at[piece])
                        total.add(pieces.at[piece], rights.at[piece].transpose((1, 0)))
                        for half in range(2):
                            part = pieces.at[piece, :, pl.ds(half * 64, 64)], lefts.at[step % 2]
                            sums[2 * piece + half].add(*(one.transpose((1, 0)) for one in part))
                        instructions.wait_for_products()
                        instructions.commit()  # every warp is done with the piece
                        pl.when(step + 1 < steps)(functools.partial(fetch, step + 1, piece))
                    return total.read()

                total = instructions.accumulate(multiply, (ROWS, rank))
                mosaic.store(by_row.at[block, rows(step)], total)

            return [one.read() for one in sums]

        for piece in range(PIECES):
            instructions.copy_in(right.at[:, own(piece)], rights.at[piece], ready)
            fetch(0, piece)
        plgpu.barrier_wait(ready)
        totals = instructions.accumulate(sweep, *[(64, rank)] * (2 * PIECES))
        for index, total in enumerate(totals):
            mosaic.store(by_column.at[span, pl.ds(block * width + index * 64, 64)], total)

    def memory(*shape: int) -> Any:
        return plgpu.SMEM(shape, wide.dtype, transforms=mosaic.swizzled())

    by_row, by_column = mosaic.kernel(
        body,
        out_type=[
            jax.ShapeDtypeStruct((columns // width, tokens, rank), wide.dtype),
            jax.ShapeDtypeStruct((spans, columns, rank), jnp.float32),
        ],
        scratch_types={
            "pieces": memory(PIECES, ROWS, PIECE),
            "rights": memory(PIECES, rank, PIECE),
            "lefts": memory(2, rank, ROWS),
            "full": plgpu.Barrier(num_barriers=PIECES + 1),
            "ready": plgpu.Barrier(num_arrivals=PIECES),
        },
        grid=(spans, columns // width),
        grid_names=("span", "block"),
        kernel_name="pallas_low_rank_gradients",
        compiler_params=plgpu.CompilerParams(
            reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )(wide, right, left)
    by_row = by_row.sum(0, dtype=jnp.float32).astype(wide.dtype)
    return by_row[:, :given_rank], by_column.sum(0)[:, :given_rank]
