"""Weight products in float8: E4M3 for activations and weights, E5M2 for gradients.

Scales come from the values at hand, so there is no state. Inputs and results are bfloat16.
"""

from collections.abc import Callable, Sequence
from types import ModuleType

import jax
import jax.numpy as jnp

from ultrajax_kernels import backends
from ultrajax_kernels.cross_entropy import chunked
from ultrajax_kernels.cross_entropy.call import Call as LossCall
from ultrajax_kernels.float8 import layers, loss
from ultrajax_kernels.float8.call import Call
from ultrajax_kernels.float8.formats import joined_matrices
from ultrajax_kernels.float8.reference import interleaved
from ultrajax_kernels.padding import pad
from ultrajax_kernels.varying import vary_like

MULTIPLE = 128  # to which every size is padded
_ORDER = ("pallas", "xla")


def linear(x: jax.Array, matrices: Sequence[jax.Array], *, backend: str = "auto") -> jax.Array:
    """x[..., D] times matrices [D, F] that stand side by side, in x's dtype."""
    rows, matrices = vary_like((_rows(x), matrices))
    weight = _weight(matrices, lambda *parts: _padded(jnp.concatenate(parts, axis=-1)), x)
    y = layers.linear(_form(backend, rows, weight), rows, weight)
    return _like(x, y, sum(matrix.shape[-1] for matrix in matrices))


def swiglu(
    x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array, *, backend: str = "auto"
) -> jax.Array:
    """`ultrajax_kernels.swiglu` in float8."""
    rows, gate, up, down = vary_like((_rows(x), gate, up, down))
    both = _weight([gate, up], lambda *parts: interleaved(*map(_padded, parts)), x)
    weights = both, _weight([down], _padded, x)
    y = layers.swiglu(_form(backend, rows, *weights), rows, *weights)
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


def _weight(
    matrices: Sequence[jax.Array], join: Callable[..., jax.Array], x: jax.Array
) -> layers.Weight:
    exact = join(*(matrix.astype(x.dtype) for matrix in matrices))
    return layers.Weight(exact, joined_matrices(matrices, join))


def _form(backend: str, rows: jax.Array, *weights: layers.Weight) -> ModuleType:
    widest = max(size for weight in weights for size in weight.exact.shape[-2:])
    call = Call(rows, widest, max(weight.exact.size for weight in weights))
    return backends.choose("float8", backend, _ORDER, call)
