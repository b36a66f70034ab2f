"""`frozen + a @ b` in one pass, which also joins the matrices. A block takes one tile."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import instructions, mosaic
from ultrajax_kernels.low_rank.call import MERGE_KERNEL, TURN, Merge
from ultrajax_kernels.low_rank.xla import dithered_sum
from ultrajax_kernels.padding import pad

ROWS = 64
PIECES = 2  # of a tile, each of TURN columns
MOST_RANK = 256  # a block holds its rows of a in registers


def unsupported(call: Merge) -> str | None:
    widths = [matrix.shape[1] for matrix in call.matrices]
    if len(call.a) % ROWS or sum(widths) % (PIECES * TURN) or any(one % TURN for one in widths):
        return f"it needs a sum in multiples of {ROWS} x {PIECES * TURN}, of parts in {TURN}s"
    return f"it needs a rank of at most {MOST_RANK}" if len(call.b) > MOST_RANK else None


def merged(call: Merge) -> jax.Array:
    return _merged(call.matrices, pad(call.a, 1, 16), pad(call.b, 0, 16), call.interleaves)


@functools.partial(jax.jit, static_argnums=3)
def _merged(matrices: Any, a: jax.Array, b: jax.Array, interleaves: bool) -> jax.Array:
    (rank, columns), dtype = b.shape, b.dtype
    across = columns // (PIECES * TURN)
    starts = [0, *itertools.accumulate(matrix.shape[1] // TURN for matrix in matrices)]

    def source(piece: jax.Array, which: int) -> tuple[jax.Array, jax.Array]:
        """Whether this piece of the sum lies in matrix `which`, and as which of its pieces."""
        if interleaves:
            return lax.rem(piece, len(matrices)) == which, lax.div(piece, len(matrices))
        return (piece >= starts[which]) & (piece < starts[which + 1]), piece - starts[which]

    def body(matrices: Any, a: Any, b: Any, out: Any, *, tiles: Any, bs: Any, full: Any) -> None:
        block = lax.axis_index("block")
        top, first = lax.div(block, across) * ROWS, lax.rem(block, across) * PIECES

        def window(ref: Any, piece: jax.Array) -> Any:
            return ref.at[pl.ds(top, ROWS), pl.ds(piece * TURN, TURN)]

        for index in range(PIECES):
            for which, matrix in enumerate(matrices):
                is_own, piece = source(first + index, which)
                copy = window(matrix, piece), tiles.at[index], full.at[index]
                pl.when(is_own)(functools.partial(instructions.copy_in, *copy))
            own_b = b.at[:, pl.ds((first + index) * TURN, TURN)]
            instructions.copy_in(own_b, bs.at[index], full.at[index])
        left = plgpu.load(a.at[pl.ds(top, ROWS)], layout=instructions.TILE, optimized=False)
        for index in range(PIECES):
            plgpu.barrier_wait(full.at[index])
            change = instructions.product(left, bs.at[index]).astype(dtype)
            tiles[index] = _sum(tiles[index], change)
            instructions.commit()
            instructions.copy_out(tiles.at[index], window(out, first + index))
        instructions.wait_for_copies_out(read_only=True)

    return mosaic.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((len(a), columns), dtype),
        scratch_types={
            "tiles": plgpu.SMEM((PIECES, ROWS, TURN), dtype, transforms=mosaic.swizzled()),
            # A product's depth must fill the swizzle.
            "bs": plgpu.SMEM((PIECES, rank, TURN), dtype, transforms=mosaic.swizzled(16, 32)),
            "full": plgpu.Barrier(num_arrivals=2, num_barriers=PIECES),
        },
        grid=(len(a) // ROWS * across,),
        grid_names=("block",),
        kernel_name=MERGE_KERNEL,
        compiler_params=plgpu.CompilerParams(
            reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )(matrices, a, b)


def _sum(base: jax.Array, change: jax.Array) -> jax.Array:
    if base.dtype != jnp.bfloat16:
        return base + change
    return dithered_sum(base.astype(jnp.float32), change.astype(jnp.float32))
