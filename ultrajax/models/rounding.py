"""Stochastic rounding to bfloat16, and gradients that are summed in that type."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ultrajax_kernels.dropout import fold
from ultrajax_kernels.rounding import round_by_draws


def stochastic_round(x: jax.Array, key: jax.Array) -> jax.Array:
    """float32 -> one of the two nearest bfloat16 values, such that the mean is x.

    So a change of less than half a unit, which rounding to nearest would drop, is kept on average.
    The draw is a hash of `key` (uint32) and the element's index: no mesh or batch split alters it.
    """
    indices = (jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis) for axis in range(x.ndim))
    return round_by_draws(x, fold(key, *indices))


def stochastic_add(total: jax.Array, term: jax.Array, key: jax.Array) -> jax.Array:
    """In the type of `total`."""
    exact = total.astype(jnp.float32) + term.astype(jnp.float32)
    return stochastic_round(exact, key) if total.dtype == jnp.bfloat16 else exact


def widened(tree: Any) -> Any:
    """With float32 for bfloat16. XLA converts inside the kernels that read it."""
    return jax.tree.map(lambda a: a.astype(jnp.float32) if a.dtype == jnp.bfloat16 else a, tree)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RunningSum:
    """A pytree in a stacked weight's place, which `layer_loop` may read once.

    The gradient of `value` then comes out already added to `total`, a layer at a time and in
    place, so that the two are never held side by side.
    """

    value: jax.Array  # [layers, ...]
    total: jax.Array  # of the earlier micro-batches, like `value`
    keys: jax.Array  # uint32[layers, 1, ...], for the rounding
