"""Weight products in float8: E4M3 for activations and weights, E5M2 for gradients.

Scales come from the values at hand, so there is no state. Inputs and results are bfloat16.
"""

from collections.abc import Sequence
from types import ModuleType

import jax
import jax.numpy as jnp

from ultrajax_kernels import backends
from ultrajax_kernels.cross_entropy import chunked
from ultrajax_kernels.cross_entropy.call import Call as LossCall
from ultrajax_kernels.float8 import layers, loss
from ultrajax_kernels.float8.call import Call
from ultrajax_kernels.float8.formats import Scaled, joined_matrices
from ultrajax_kernels.float8.reference import interleaved
from ultrajax_kernels.padding import pad
from ultrajax_kernels.varying import vary_like

MULTIPLE = 128  # to which every size is padded
_ORDER = ("pallas", "xla")


def linear(x: jax.Array, matrices: Sequence[jax.Array], *, backend: str = "auto") -> jax.Array:
    """x[..., D] times matrices [D, F] that stand side by side, in x's dtype."""
    rows, matrices = vary_like((_rows(x), matrices))
    rounded = joined_matrices(matrices, _side_by_side)
    exact = _side_by_side(*(matrix.astype(x.dtype) for matrix in matrices))
    weight = layers.Weight([exact], rounded, rounded.transposed())
    y = layers.linear(_form(backend, rows, rounded), rows, weight)
    return _like(x, y, sum(matrix.shape[-1] for matrix in matrices))


def swiglu(
    x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, *, backend: str = "auto"
) -> jax.Array:
    """`ultrajax_kernels.swiglu` in float8."""
    rows, gate, up, down = vary_like((_rows(x), gate, up, down))
    inward = joined_matrices([gate, up], lambda *parts: interleaved(*map(_padded, parts)))
    outward = joined_matrices([down], _padded)
    form = _form(backend, rows, inward, outward)

    def weight(rounded: Scaled, *matrices: jax.Array) -> layers.Weight:
        exact = [_padded(matrix.astype(x.dtype)) for matrix in matrices]
        if matrices[0].dtype != x.dtype:  # a second pass over wider weights would cost more
            return layers.Weight(exact, rounded, rounded.transposed())
        return layers.Weight(exact, rounded, form.transposed(jax.lax.stop_gradient(exact), rounded))

    y = layers.swiglu(form, rows, weight(inward, gate, up), weight(outward, down))
    return _like(x, y, down.shape[-1])


def cross_entropy(
    x: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    *,
    vocab_size: int,
    vocab_axis: str | None = None,
    cap: float | None = None,
    backend: str = "auto",
) -> jax.Array:
    """`ultrajax_kernels.cross_entropy` in float8."""
    call = LossCall.flatten(x, head, targets, weights, vocab_size, vocab_axis, cap)
    padded = call.padded(MULTIPLE, MULTIPLE, MULTIPLE)
    chunk = chunked.split(padded)[0][0]
    form = backends.choose("float8", backend, _ORDER, Call(chunk, len(padded.head), head.size))
    return call.sum_over_vocab(loss.loss_share(form, padded))


def _padded(matrix: jax.Array) -> jax.Array:
    return pad(pad(matrix, -2, MULTIPLE), -1, MULTIPLE)


def _rows(x: jax.Array) -> jax.Array:
    return _padded(x.reshape(-1, x.shape[-1]))


def _like(x: jax.Array, y: jax.Array, width: int) -> jax.Array:
    return y[: x.size // x.shape[-1], :width].reshape(*x.shape[:-1], width)


def _side_by_side(*matrices: jax.Array) -> jax.Array:
    return _padded(jnp.concatenate(matrices, axis=-1))


def _form(backend: str, rows: jax.Array, *weights: Scaled) -> ModuleType:
    widest = max(size for weight in weights for size in weight.shape[-2:])
    call = Call(rows, widest, max(weight.values.size for weight in weights))
    return backends.choose("float8", backend, _ORDER, call)
