"""SwiGLU on a GPU: the activation and its derivative are epilogues of the products before them.

The gate's and the up projection's columns are interleaved a piece at a time, so that one tile
holds both halves of its hidden units. The other four products are cuBLAS's. That copy is free where
it also casts the weights. Where it would not be, Hopper reads wide matrices as they lie, apart.

In bfloat16 the up projection is never stored: the backward pass divides it out of the hidden units.
Float16 lacks the range for that.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import instructions, low_rank
from ultrajax_kernels.linear import weight_gradient
from ultrajax_kernels.low_rank.xla import joined
from ultrajax_kernels.product import PIECE, TILE, Tile, layers, tiled_product
from ultrajax_kernels.summable import summable
from ultrajax_kernels.swiglu.call import Call

_Saved = tuple[Any, ...]
LEAST_WIDTH_APART = 2048  # a pair takes the wide tiles, which need a long sum
_LEAST_DIVISOR = 2.0**-40  # something to divide by, where weights or inputs are zero


def unsupported(call: Call) -> str | None:
    return layers.unsupported(call.x, call.up, call.down, projections=2)


def swiglu(call: Call) -> jax.Array:
    x, projections, down = layers.padded(call.x, [call.gate, call.up], call.down)
    if _stay_apart(call):
        return _swiglu_apart(x, *projections, down)[: len(call.x), : call.down.shape[1]]
    first, second = layers.padded_factors(call.factors, projections=2)
    if first:
        first = dataclasses.replace(first, b=interleaved(*jnp.split(first.b, 2, axis=1)))
    both = low_rank.merged(projections, first, interleaves=True)
    y = _swiglu(x, both, low_rank.merged([down], second), (first, second))
    return y[: len(call.x), : call.down.shape[1]]


def interleaved(gate: jax.Array, up: jax.Array) -> jax.Array:
    """[..., D, 2F]."""
    return joined([gate, up], interleaves=True)


@jax.custom_vjp
def _swiglu(*operands: Any) -> jax.Array:
    return _forward(*operands)[0]


def _forward(
    x: jax.Array, both: jax.Array, down: jax.Array, factors: low_rank.LayerFactors
) -> tuple[jax.Array, _Saved]:
    projected, hidden = activate(x, both)
    return hidden @ down, (x, both, down, factors, projected, hidden)


def _backward(saved: _Saved, dy: jax.Array) -> tuple[Any, ...]:
    x, both, down, (first, second), projected, hidden = saved
    dprojected = differentiate(dy, down, projected, hidden)
    dfactors = low_rank.gradients(first, x, dprojected), low_rank.gradients(second, hidden, dy)
    dboth, ddown = weight_gradient(x, dprojected), weight_gradient(hidden, dy)
    return dprojected @ both.T, dboth, ddown, dfactors


_swiglu.defvjp(_forward, _backward)


def _stay_apart(call: Call) -> bool:
    """Whether to read the two projections where they lie, rather than copy them into one."""
    is_wide = instructions.is_hopper() and call.x.shape[1] >= LEAST_WIDTH_APART
    return is_wide and _is_lean(call.x) and not call.were_cast and not any(call.factors)


@jax.custom_vjp
def _swiglu_apart(*operands: jax.Array) -> jax.Array:
    return _forward_apart(*operands)[0]


def _forward_apart(
    x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array
) -> tuple[jax.Array, _Saved]:
    projected, hidden = activate(x, (gate, up))
    return hidden @ down, (x, gate, up, down, projected, hidden)


def _backward_apart(saved: _Saved, dy: jax.Array) -> tuple[jax.Array, ...]:
    x, gate, up, down, projected, hidden = saved
    dgate, dup = differentiate(dy, down, projected, hidden, apart=True)
    pairs = (x, dgate), (x, dup), (hidden, dy)
    return dgate @ gate.T + dup @ up.T, *(_weight_gradient(*pair) for pair in pairs)


_swiglu_apart.defvjp(_forward_apart, _backward_apart)
_weight_gradient = summable(weight_gradient)


def _is_lean(x: jax.Array) -> bool:
    """Whether its type has the range to divide the up projection out of the hidden units."""
    return x.dtype == jnp.bfloat16


def fast_sigmoid(x: jax.Array) -> jax.Array:
    return 0.5 * jnp.tanh(0.5 * x) + 0.5  # one special-function instruction rather than two


def divisor(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(x) < _LEAST_DIVISOR, _LEAST_DIVISOR, x)


def lean_activation(gate: jax.Array, up: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The gate to keep, and the hidden units."""
    gate = divisor(gate)
    return gate, gate * fast_sigmoid(gate) * up


def lean_gradients(dhidden: jax.Array, gate: jax.Array, hidden: jax.Array) -> list[jax.Array]:
    """Those of the gate and the up projection, from the results of `lean_activation`."""
    sigmoid, inverse = fast_sigmoid(gate), instructions.reciprocal(gate)
    return [dhidden * hidden * (inverse + (1 - sigmoid)), dhidden * gate * sigmoid]


def _gradients(dhidden: jax.Array, gate: jax.Array, up: jax.Array) -> list[jax.Array]:
    sigmoid = fast_sigmoid(gate)
    silu = gate * sigmoid
    return [dhidden * up * (sigmoid + silu * (1 - sigmoid)), dhidden * silu]


@jax.jit
def activate(x: jax.Array, both: Any) -> list[jax.Array]:
    """x @ both, [N, 2F], or in bfloat16 only its gate, [N, F]; and the hidden units, [N, F].

    In bfloat16 on Hopper, `both` may also be the pair of the two projections.
    """
    apart = isinstance(both, tuple)

    def keep_gate(product: Any, tile: Tile, *outputs: Any) -> None:
        halves = product if apart else (product[:, :PIECE], product[:, PIECE:])
        gate, hidden = lean_activation(*halves)
        activated = hidden.astype(x.dtype)
        tile.buffers[0] = gate.astype(x.dtype)
        tile.buffers[1] = activated
        tile.store([tile.piece(output, 0, 1) for output in outputs])

    def keep_both(product: jax.Array, tile: Tile, projected: Any, hidden: Any) -> None:
        gate, up = product[:, :PIECE], product[:, PIECE:]
        tile.buffers[0], tile.buffers[1] = gate.astype(x.dtype), up.astype(x.dtype)
        tile.store([tile.piece(projected, index, 2) for index in range(2)])
        activated = (gate * fast_sigmoid(gate) * up).astype(x.dtype)
        tile.wait_until_free()
        tile.buffers[0] = activated
        tile.store([tile.piece(hidden, 0, 1)])

    units, lean = both[0].shape[-1] if apart else both.shape[-1] // 2, _is_lean(x)
    widths = (units if lean else 2 * units, units)
    return tiled_product(
        x,
        both,
        transposed=False,
        finish=keep_gate if lean else keep_both,
        out_type=[jax.ShapeDtypeStruct((len(x), width), x.dtype) for width in widths],
        name="swiglu_forward",
    )


@functools.partial(jax.jit, static_argnames="apart")
def differentiate(
    dy: jax.Array, down: jax.Array, projected: jax.Array, hidden: jax.Array, apart: bool = False
) -> Any:
    """The gradient of x @ both, [N, 2F]. That of the hidden units never leaves the chip.

    `projected` and `hidden` are the results of `activate`. If `apart`, it returns two of [N, F].
    """
    units, lean = down.shape[-2], _is_lean(dy)

    def pair(tile: Tile, refs: Any, half: int) -> list[Any]:
        """Of two arrays, or of one that interleaves them."""
        if len(refs) == 2:
            return [tile.piece(ref, half, 2) for ref in refs]
        return [tile.piece(refs[0], 2 * half + index, 4) for index in range(2)]

    def load(tile: Tile, saved: list[Any], half: int) -> None:
        tile.load(pair(tile, saved, half))
        if half == 0 and tile.rows.size < TILE:  # in Hopper's wide tiles no product hides the wait
            for piece in pair(tile, saved, 1):
                plgpu.async_prefetch(piece)

    def finish(product: jax.Array, tile: Tile, saved: list[Any], *dprojected: Any) -> None:
        for half in range(2):
            if half:
                load(tile, saved, half)
            plgpu.barrier_wait(tile.loaded)
            for top in range(0, len(product), PIECE):  # a few rows at a time, for the registers
                rows = slice(top, top + PIECE)
                dhidden = product[rows, half * PIECE : (half + 1) * PIECE]
                gate, kept = (tile.buffers[index, rows].astype(jnp.float32) for index in range(2))
                dgate, dup = (lean_gradients if lean else _gradients)(dhidden, gate, kept)
                tile.buffers[0, rows] = dgate.astype(dy.dtype)
                tile.buffers[1, rows] = dup.astype(dy.dtype)
            tile.store(pair(tile, dprojected, half))

    widths = [units, units] if apart else [2 * units]
    results = tiled_product(
        dy,
        down,
        [projected, hidden] if lean else [projected],
        transposed=True,
        prepare=lambda tile, saved, *_: load(tile, saved, 0),
        finish=finish,
        out_type=[jax.ShapeDtypeStruct((len(dy), width), dy.dtype) for width in widths],
        name="swiglu_backward",
    )
    return results if apart else results[0]
