"""Adds a weight's gradient to a bfloat16 sum over micro-batches, as the epilogue of its product.

The gradient is then never stored. It takes the place of a `summable` call, and needs Hopper.

Shapes: L layers, D inputs and F outputs of a matrix.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import instructions, mosaic
from ultrajax_kernels.dropout import fold
from ultrajax_kernels.product import PIECE, TILE, Tile, tiled_product
from ultrajax_kernels.rounding import round_by_draws

MOST_TOKENS = 8192  # beyond these a pass over the sum costs little, and float8's sums lose digits


def fits(totals: Sequence[jax.Array], operands: Sequence[jax.Array]) -> bool:
    """Whether `add` takes them. `operands` are the arrays of a `summable` call."""
    left, right = (one.shape for one in operands if one.ndim)
    (tokens, rows), (_, columns) = (left[::-1], right[::-1]) if operands[2:] else (left, right)
    return (
        all(one.dtype == jnp.bfloat16 for one in totals)
        and all(one.shape[1:] == (rows, columns // len(totals)) for one in totals)
        and tokens <= MOST_TOKENS
        and rows % TILE == columns % TILE == 0
        and not mosaic.unsupported(totals[0].size)
    )


@jax.jit
def add(
    totals: Sequence[jax.Array],
    layer: jax.Array,
    keys: Sequence[jax.Array],
    operands: Sequence[jax.Array],
) -> list[jax.Array]:
    """Adds the gradients to that `layer` of totals[L, D, F] in place, and rounds stochastically.

    Each has a uint32 key. An element's draw is the upper half of `fold(key, row, column)`.
    """
    left, right = (one for one in operands if one.ndim)
    scales = [one for one in operands if not one.ndim]
    each = 2 // len(totals)  # pieces of a tile that belong to one matrix
    places = [(matrix, piece) for matrix in range(len(totals)) for piece in range(each)]

    def pieces(tile: Tile, totals: Any, layer: Any, *_: Any) -> list[Any]:
        return [tile.piece(totals[matrix].at[layer[0]], piece, each) for matrix, piece in places]

    def finish(sums: jax.Array, tile: Tile, totals: Any, layer: Any, keys: Any, scale: Any) -> None:
        factor, shape = scale[0], (PIECE, PIECE)
        plgpu.barrier_wait(tile.loaded)
        for index, (matrix, piece) in enumerate(places):
            columns = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=instructions.TILE)
            columns += (tile.column * each + piece) * PIECE
            for top in range(0, len(sums), PIECE):  # a few rows at a time, for the registers
                rows = slice(top, top + PIECE)
                own = keys[matrix].at[pl.ds(tile.rows.start + top, PIECE)]
                own = plgpu.load(own, layout=instructions.TILE.reduce(1), optimized=False)
                own = plgpu.layout_cast(lax.broadcast_in_dim(own, shape, (0,)), instructions.TILE)
                term = sums[rows, index * PIECE : (index + 1) * PIECE] * factor
                exact = tile.buffers[index, rows].astype(jnp.float32) + term
                tile.buffers[index, rows] = round_by_draws(exact, fold(own, columns))
        tile.store(pieces(tile, totals, layer))

    refs = [mosaic.in_place(total) for total in totals]
    tiled_product(
        left,
        right,
        refs,
        layer.astype(jnp.int32)[None],
        [fold(key.ravel(), jnp.arange(totals[0].shape[1])) for key in keys],
        math.prod(scales, start=jnp.ones(1, jnp.float32)),
        transposed=bool(scales),
        spans=None if scales else jnp.array([[0, len(left) // PIECE]]),
        prepare=lambda tile, *refs: tile.load(pieces(tile, *refs)),
        finish=finish,
        out_type=[],
        name="running_sum",
        overlaps=True,
    )
    return list(map(mosaic.frozen, refs))
