"""Projection, rotary code and attention on Hopper, with no pass over memory between them.

The rotation is the projection's epilogue. The backward kernels turn dq and dk back as they finish,
and write them beside dv, where the projection's two gradients read them as one matrix.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import instructions, low_rank, product
from ultrajax_kernels.attention import gpu
from ultrajax_kernels.attention.call import Call
from ultrajax_kernels.attention.gpu import Extras
from ultrajax_kernels.attention.gpu_jobs import Heads
from ultrajax_kernels.attention.gpu_kernels import Settings
from ultrajax_kernels.attention.rotary import rotate
from ultrajax_kernels.linear import weight_gradient
from ultrajax_kernels.product import PIECE, TILE, Tile, tiled_product

ROWS = TILE // 2
WIDEST = 2048  # of the input; beyond it, cuBLAS gains more than a pass for the rotation costs


def fits(call: Call, width: int) -> bool:
    """For a call that the plain kernels take, whose input is `width` wide."""
    rows, length, heads, head_width = call.q.shape
    groups = call.k.shape[2]
    if not instructions.is_hopper() or head_width not in (64, 128) or width > WIDEST:
        return False
    if length % TILE or heads * head_width % TILE or call.q.size + 2 * call.k.size >= 2**31:
        return False
    return product.unsupported(rows * length, groups * head_width, width) is None


def attention(
    call: Call,
    x: jax.Array,
    weight: jax.Array,
    factors: low_rank.Factors | None,
    cos_sin: jax.Array,
) -> jax.Array:
    """Only the shapes of the call's q, k and v are read. weight: [D, (H + 2G) h]."""
    settings, extras = gpu.prepare(call)
    return _attend(settings, call.k.shape[2], x, weight, factors, cos_sin, extras)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(settings: Settings, groups: int, *arrays: Any) -> jax.Array:
    return _forward(settings, groups, *arrays)[0]


def _forward(
    settings: Settings,
    groups: int,
    x: jax.Array,
    weight: jax.Array,
    factors: low_rank.Factors | None,
    cos_sin: jax.Array,
    extras: Extras,
) -> tuple[jax.Array, Any]:
    q, k, v = map(Heads.of, _project(groups, x, weight, cos_sin))
    saved = gpu.forward(settings, q, k, v, extras)
    return saved.out, (x, weight, factors, cos_sin, saved)


def _backward(settings: Settings, _: int, kept: Any, dout: jax.Array) -> tuple[Any, ...]:
    x, weight, factors, cos_sin, saved = kept
    dprojected = gpu.joint_backward(settings, saved, dout, cos_sin).reshape(-1, weight.shape[1])
    dx = (dprojected @ weight.T).reshape(x.shape)
    return (
        dx,
        weight_gradient(x, dprojected),
        low_rank.gradients(factors, x, dprojected),
        None,
        None,
    )


_attend.defvjp(_forward, _backward)


@functools.partial(jax.jit, static_argnums=0)
def _project(groups: int, x: jax.Array, weight: jax.Array, cos_sin: jax.Array) -> list[jax.Array]:
    """The rotated q and k, and v."""
    rows, length, _ = x.shape
    head_width = cos_sin.shape[-1]
    widths = [weight.shape[1] - 2 * groups * head_width, *[groups * head_width] * 2]
    rotated_tiles = (widths[0] + widths[1]) // TILE

    def finish(product: jax.Array, tile: Tile, table: Any, *outputs: Any) -> None:
        @pl.when(tile.column < rotated_tiles)
        def _() -> None:
            first_row = lax.rem(tile.rows.start, table.shape[0])
            for top in range(0, len(product), ROWS):  # a few rows at a time, for the registers
                at = table.at[pl.ds(first_row + top, ROWS)]
                angles = plgpu.load(at, layout=plgpu.Layout.WGMMA, optimized=False)
                for left in range(0, TILE, head_width):
                    head = rotate(product[top : top + ROWS, left : left + head_width], angles)
                    for start in range(0, head_width, PIECE):
                        piece = head[:, start : start + PIECE].astype(x.dtype)
                        tile.buffers[(left + start) // PIECE, top : top + ROWS] = piece

        @pl.when(tile.column >= rotated_tiles)
        def _() -> None:
            for index in range(2):
                piece = product[:, index * PIECE : (index + 1) * PIECE]
                tile.buffers[index] = piece.astype(x.dtype)

        column = tile.column
        for output in outputs:
            own = tile._replace(column=column)
            store = functools.partial(_store, own, output)
            pl.when((column >= 0) & (column < output.shape[1] // TILE))(store)
            column -= output.shape[1] // TILE

    projected = tiled_product(
        x.reshape(rows * length, -1),
        weight,
        cos_sin.reshape(-1, head_width),
        transposed=False,
        finish=finish,
        out_type=[jax.ShapeDtypeStruct((rows * length, width), x.dtype) for width in widths],
        name="rotary_projection",
    )
    return [jnp.reshape(part, (rows, length, -1, head_width)) for part in projected]


def _store(tile: Tile, output: Any) -> None:
    tile.store([tile.piece(output, index, 2) for index in range(2)])
