"""The steps of the float8 layers on Hopper. The reference says what each does.

SwiGLU and each token's maxima are the epilogue of the product before them. In the backward pass the
epilogue also casts and transposes, so the projections' gradient is never stored in 16 bits.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import instructions, mosaic
from ultrajax_kernels.cross_entropy import call as cross_entropy
from ultrajax_kernels.fast_math import LOG2_E, soft_cap
from ultrajax_kernels.float8 import reference
from ultrajax_kernels.float8.call import Call
from ultrajax_kernels.float8.formats import E5M2, Scaled
from ultrajax_kernels.float8.gpu_cast import SLAB, cast, row_factors, store_transposed, transposed
from ultrajax_kernels.instructions import Ref
from ultrajax_kernels.product import PIECE, TILE, Tile, tiled_product
from ultrajax_kernels.summable import summable
from ultrajax_kernels.swiglu.gpu import lean_activation, lean_gradients

__all__ = [
    "activate",
    "cast",
    "differentiate",
    "exponentiate",
    "product",
    "transposed",
    "unsupported",
    "weight_gradients",
]

OWN_DEPTH = 4096  # up to here, our product gains more from scaling the rows than cuBLAS is faster


def unsupported(call: Call) -> str | None:
    if call.x.dtype != jnp.bfloat16:
        return f"it needs bfloat16, not {call.x.dtype}"
    return mosaic.unsupported(len(call.x) * call.widest, call.weight_size)


def product(left: Scaled, right: Scaled, dtype: Any, *, long_sum: bool = False) -> jax.Array:
    if long_sum or not left.scale.ndim or left.values.shape[1] > OWN_DEPTH:
        return reference.product(left, right, dtype, long_sum=long_sum)
    return _scaled_product(left, right, dtype)


weight_gradients = summable(reference.weight_gradients)


@functools.partial(jax.jit, static_argnums=2)
def _scaled_product(left: Scaled, right: Scaled, dtype: Any) -> jax.Array:
    def finish(sums: jax.Array, tile: Tile, scales: Ref, out: Ref) -> None:
        tile.write(sums * tile.per_row(scales), out)

    return tiled_product(
        left.values,
        right.values,
        left.scale * right.scale,
        transposed=True,
        finish=finish,
        out_type=[jax.ShapeDtypeStruct((len(left.values), len(right.values)), dtype)],
        name="float8_product",
    )[0]


@functools.partial(jax.jit, static_argnums=2)
def activate(x: Scaled, both: Scaled, dtype: Any) -> tuple[Any, ...]:
    def finish(sums: jax.Array, tile: Tile, scales: Ref, *outputs: Ref) -> None:
        *arrays, largest, peak = outputs
        projected = sums * tile.per_row(scales)
        peak[tile.column, tile.rows] = jnp.abs(projected).max(1)
        gate, hidden = lean_activation(projected[:, :PIECE], projected[:, PIECE:])
        largest[tile.column, tile.rows] = jnp.abs(hidden).max(1)
        tile.buffers[0], tile.buffers[1] = gate.astype(dtype), hidden.astype(dtype)
        tile.store([tile.piece(array, 0, 1) for array in arrays])

    tokens, columns = len(x.values), len(both.values)
    units = jax.ShapeDtypeStruct((tokens, columns // 2), dtype)
    per_tile = jax.ShapeDtypeStruct((columns // TILE, tokens), jnp.float32)
    gate, hidden, largest, peak = tiled_product(
        x.values,
        both.values,
        x.scale * both.scale,
        transposed=True,
        finish=finish,
        out_type=[units, units, per_tile, per_tile],
        name="float8_swiglu_forward",
    )
    return (gate, hidden), hidden, largest.max(0), peak.max(0)


@jax.jit
def differentiate(dy: Scaled, down: Scaled, saved: Any, *factors: jax.Array) -> Any:
    """A tile goes in quarters, and each one's inputs arrive while the one before is worked on."""
    quarters = [(half, top) for half in range(2) for top in range(0, TILE, SLAB)]

    def load(tile: Tile, saved: Any, half: int, top: int) -> None:
        at = pl.ds(tile.rows.start + top, SLAB), pl.ds(tile.column * TILE + half * PIECE, PIECE)
        for index, array in enumerate(saved):
            instructions.copy_in(array.at[at], tile.buffers[0].at[index], tile.loaded)

    def finish(sums: jax.Array, tile: Tile, saved: Any, factors: Any, *outputs: Ref) -> None:
        inputs, straight, transposed = tile.buffers
        for number, (half, top) in enumerate(quarters):
            first = tile.rows.start + top
            factor, transposed_factor = (row_factors(one, first, PIECE) for one in factors)
            plgpu.barrier_wait(tile.loaded)
            gate, hidden = inputs[0], inputs[1]
            instructions.commit()
            if number + 1 < len(quarters):
                load(tile, saved, *quarters[number + 1])
            dhidden = sums[top : top + SLAB, half * PIECE : (half + 1) * PIECE]
            gradients = lean_gradients(dhidden, gate.astype(sums.dtype), hidden.astype(sums.dtype))
            tile.wait_until_free()
            for index, gradient in enumerate(gradients):
                straight[index] = (gradient * factor).astype(E5M2)
                store_transposed(transposed.at[index], gradient * transposed_factor)
            instructions.commit()
            for index in range(2):
                rows = pl.ds(first, SLAB)
                columns = pl.ds((4 * tile.column + 2 * half + index) * PIECE, PIECE)
                instructions.copy_out(straight.at[index], outputs[0].at[rows, columns])
                instructions.copy_out(transposed.at[index], outputs[1].at[columns, rows])

    shape = len(dy.values), 2 * len(down.values)
    return tiled_product(
        dy.values,
        down.values,
        saved,
        [factor * (dy.scale * down.scale) for factor in factors],
        transposed=True,
        prepare=lambda tile, saved, *_: load(tile, saved, *quarters[0]),
        finish=finish,
        buffers=[jax.ShapeDtypeStruct((2, SLAB, PIECE), t) for t in (saved[0].dtype, E5M2, E5M2)],
        out_type=[jax.ShapeDtypeStruct(one, E5M2) for one in (shape, shape[::-1])],
        name="float8_swiglu_backward",
    )


def exponentiate(x: Scaled, head: Scaled, chunk: cross_entropy.Call) -> Any:
    """Each tile is a group, with its own largest logit as the shift."""

    def finish(products: jax.Array, tile: Tile, vectors: Any, *outputs: Ref) -> None:
        (scales, ids, targets), (out, sums, shifts) = vectors, outputs
        logits, columns = products * tile.per_row(scales), tile.per_column(ids)
        if cap := chunk.cap:
            logits = soft_cap(logits, cap)
        logits = jnp.where(columns == tile.per_row(targets), reference.MASKED, logits)
        if chunk.vocab_axis is not None or chunk.vocab_size < len(chunk.head):
            logits = jnp.where(columns < 0, reference.MASKED, logits)
        shifts[tile.column, tile.rows] = top = logits.max(1)
        top = plgpu.layout_cast(
            jax.lax.broadcast_in_dim(top, logits.shape, (0,)), instructions.TILE
        )
        exponentials = jnp.exp2((logits - top) * LOG2_E)
        sums[tile.column, tile.rows] = exponentials.sum(1)
        tile.write(chunk.through_cap(exponentials, logits), out)

    tokens, vocabulary = len(x.values), len(head.values)
    per_tile = jax.ShapeDtypeStruct((vocabulary // TILE, tokens), jnp.float32)
    return tiled_product(
        x.values,
        head.values,
        (x.scale * head.scale, *reference.mask_ids(chunk)),
        transposed=True,
        finish=finish,
        out_type=[jax.ShapeDtypeStruct((tokens, vocabulary), chunk.x.dtype), per_tile, per_tile],
        name="float8_cross_entropy",
    )
