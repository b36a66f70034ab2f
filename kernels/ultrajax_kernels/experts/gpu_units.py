"""The experts' hidden units and their derivatives, as epilogues of the grouped products.

A visit's weight multiplies its hidden units rather than its output. So the outputs need not be
kept for the weight's gradient, which the backward epilogue sums as it goes.

Shapes: S slots, D model width, F hidden units, E experts. With a gate, `inward` holds its columns
and the up projection's in turns of a piece, [E, D, 2F].
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import mosaic
from ultrajax_kernels.experts.gpu_float8 import Matrices, grouped_product
from ultrajax_kernels.mlp.gpu import WITH_SLOPE
from ultrajax_kernels.product import PIECE, TILE, Groups, Tile
from ultrajax_kernels.swiglu.gpu import fast_sigmoid, lean_activation, lean_gradients


class Form(NamedTuple):
    activation: str  # "silu", or a key of `WITH_SLOPE`
    gated: bool
    dtype: Any

    @property
    def is_lean(self) -> bool:
        """Only the gate is kept, and the rest divided out of the hidden units, as in `swiglu`."""
        return self.gated and self.activation == "silu" and self.dtype == jnp.bfloat16

    def with_slope(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        if self.activation != "silu":
            return WITH_SLOPE[self.activation](x)
        sigmoid = fast_sigmoid(x)
        return x * sigmoid, sigmoid + x * sigmoid * (1 - sigmoid)


@functools.partial(jax.jit, static_argnums=0)
def activate(
    form: Form, x: jax.Array, inward: Matrices, weights: jax.Array, groups: Groups
) -> list[jax.Array]:
    """x @ inward (if lean, its gate alone), and the hidden units times weights[S], [S, F].

    If lean, the weights must be results of `swiglu.gpu.divisor`.
    """

    def store(tile: Tile, values: list[jax.Array], pieces: list[Any]) -> None:
        for index, value in enumerate(values):
            tile.buffers[index] = value.astype(x.dtype)
        tile.store(pieces)

    def finish(product: jax.Array, tile: Tile, weights: Any, projected: Any, hidden: Any) -> None:
        halves, weight = [product[:, :PIECE], product[:, PIECE:]], tile.per_row(weights)[:, :PIECE]
        if form.is_lean:
            gate, units = lean_activation(*halves)
            targets = [tile.piece(ref, 0, 1) for ref in (projected, hidden)]
            store(tile, [gate, units * weight], targets)
            return
        store(tile, halves, [tile.piece(projected, index, 2) for index in range(2)])
        if form.gated:
            pieces = [form.with_slope(halves[0])[0] * halves[1] * weight]
        else:
            pieces = [form.with_slope(half)[0] * weight for half in halves]
        tile.wait_until_free()
        store(tile, pieces, [tile.piece(hidden, i, len(pieces)) for i in range(len(pieces))])

    units = inward.shape[-1] // (1 + form.gated)
    widths = units if form.is_lean else inward.shape[-1], units
    return grouped_product(
        x,
        inward,
        weights,
        transposed=False,
        finish=finish,
        out_type=[jax.ShapeDtypeStruct((len(x), width), x.dtype) for width in widths],
        name="experts_forward",
        groups=groups,
    )


@functools.partial(jax.jit, static_argnums=0)
def differentiate(
    form: Form,
    dy: jax.Array,
    down: Matrices,
    weights: jax.Array,
    projected: jax.Array,
    hidden: jax.Array,
    groups: Groups,
) -> tuple[jax.Array, jax.Array]:
    """The gradients of x @ inward and of the weights, from the results of `activate`."""
    units, rounds = down.shape[1], 1 + form.gated  # in each round the buffers are filled once

    def pair(tile: Tile, ref: Any, index: int) -> list[Any]:
        return [tile.piece(ref, 2 * index + half, 2 * rounds) for half in range(2)]

    def load(tile: Tile, saved: list[Any], index: int) -> None:
        own = [tile.piece(x, index, 2) for x in saved] if form.is_lean else None
        tile.load(own or pair(tile, saved[0], index))

    def finish(product: jax.Array, tile: Tile, saved: Any, weights: Any, *outputs: Any) -> None:
        weight, sums = tile.per_row(weights), dict[int, jax.Array]()
        for index in range(rounds):
            if index:
                load(tile, saved, index)
            plgpu.barrier_wait(tile.loaded)
            for top in range(0, len(product), PIECE):  # a few rows at a time, for the registers
                rows = slice(top, top + PIECE)
                dhidden = [product[rows, :PIECE], product[rows, PIECE:]]
                kept = [tile.buffers[half, rows].astype(jnp.float32) for half in range(2)]
                *gradients, terms = _gradients(form, dhidden, index, kept, weight[rows, :PIECE])
                for half, gradient in enumerate(gradients):
                    tile.buffers[half, rows] = gradient.astype(dy.dtype)
                sums[top] = terms.sum(1) + sums[top] if index else terms.sum(1)
            tile.store(pair(tile, outputs[0], index))
        for top, total in sums.items():
            mosaic.store(outputs[1].at[tile.column, pl.ds(tile.rows.start + top, PIECE)], total)

    dprojected, sums = grouped_product(
        dy,
        down,
        [projected, hidden] if form.is_lean else [projected],
        weights,
        transposed=True,
        prepare=lambda tile, saved, *_: load(tile, saved, 0),
        finish=finish,
        out_type=[
            jax.ShapeDtypeStruct((len(dy), rounds * units), dy.dtype),
            jax.ShapeDtypeStruct((units // TILE, len(dy)), jnp.float32),
        ],
        name="experts_backward",
        groups=groups,
    )
    return dprojected, sums.sum(0) / weights if form.is_lean else sums.sum(0)


def _gradients(
    form: Form, dhidden: list[jax.Array], index: int, kept: list[jax.Array], weight: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Those of two pieces of x @ inward, and the terms of the weight's (if lean, times itself)."""
    if form.is_lean:
        dgate, dup = lean_gradients(dhidden[index], *kept)  # the kept hidden units are weighted
        return dgate, dup * weight, dhidden[index] * kept[1]
    value, slope = form.with_slope(kept[0])
    if form.gated:
        dvalue = dhidden[index] * kept[1]
        return dvalue * slope * weight, dhidden[index] * value * weight, dvalue * value
    other_value, other_slope = form.with_slope(kept[1])
    terms = dhidden[0] * value + dhidden[1] * other_value
    return dhidden[0] * slope * weight, dhidden[1] * other_slope * weight, terms
