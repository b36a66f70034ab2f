"""Weight products in int8, for the TPUs whose matrix units do twice as many of them.

A token has one scale, and so has a column of a weight. The weight's gradient stays in 16 bits: its
scales would have to span the tokens, and so depend on how the batch is split.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ultrajax_kernels.float8.formats import OverShards, Scaled, bfloat16_values
from ultrajax_kernels.varying import vary_like

_MOST = 127


def linear(x: jax.Array, matrices: Sequence[jax.Array]) -> jax.Array:
    """x[..., D] times matrices [D, F] that stand side by side, all rounded to bfloat16."""
    return _linear(*vary_like((x, jnp.concatenate([one.astype(x.dtype) for one in matrices], 1))))


def rounded_matrix(matrix: jax.Array, over_shards: OverShards = lambda largest: largest) -> Scaled:
    """A weight [inputs, outputs], with scales [1, outputs]. See its namesake for float8."""
    return _rounded(bfloat16_values(matrix), 0, over_shards)


def _rounded(x: jax.Array, axis: int, over_shards: OverShards = lambda largest: largest) -> Scaled:
    scale = over_shards(jnp.abs(x).max(axis, keepdims=True)) / _MOST
    return Scaled(jnp.round(x / jnp.where(scale > 0, scale, 1)).astype(jnp.int8), scale)


def _product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    values, scale = _rounded(x, -1)
    return jnp.matmul(values, matrix, preferred_element_type=jnp.int32) * scale


@jax.custom_vjp
def _linear(x: jax.Array, matrix: jax.Array) -> jax.Array:
    return _forward(x, matrix)[0]


def _forward(x: jax.Array, matrix: jax.Array) -> tuple[jax.Array, tuple[jax.Array, Scaled]]:
    weight = rounded_matrix(matrix)
    y = _product(bfloat16_values(x), weight.values) * weight.scale[0]
    return bfloat16_values(y).astype(x.dtype), (x, weight)


def _backward(saved: tuple[jax.Array, Scaled], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weight = saved
    dx = _product(bfloat16_values(dy) * weight.scale[0], weight.values.T)
    return bfloat16_values(dx).astype(x.dtype), jnp.einsum("...d,...f->df", x, dy)


_linear.defvjp(_forward, _backward)
