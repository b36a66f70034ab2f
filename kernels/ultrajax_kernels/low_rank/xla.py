"""The sum and the narrow products in plain JAX."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.lax import bitcast_convert_type as bitcast

from ultrajax_kernels.low_rank.call import TURN, Merge, Products
from ultrajax_kernels.rounding import round_by_draws


def unsupported(call: Merge | Products) -> str | None:
    return None


def merged(call: Merge) -> jax.Array:
    return added(joined(call.matrices, call.interleaves), call.a, call.b)


def gradients(call: Products) -> tuple[jax.Array, jax.Array]:
    x, dy, a, b = call
    da = jnp.matmul(x.T, dy @ b.T, preferred_element_type=jnp.float32)
    return da, jnp.matmul((x @ a).T, dy, preferred_element_type=jnp.float32)


def joined(matrices: Sequence[jax.Array], interleaves: bool) -> jax.Array:
    """Along the last axis."""
    if not interleaves:
        return jnp.concatenate(matrices, axis=-1)
    leading = matrices[0].shape[:-1]
    turns = [matrix.reshape(*leading, -1, TURN) for matrix in matrices]
    return jnp.concatenate(turns, axis=-1).reshape(*leading, -1)


def added(base: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """base[..., D, F] + a[..., D, R] @ b[..., R, F], in the dtype of base, with all gradients."""
    # As a batch of products, which recomputation does not take for an activation to keep.
    a, b = (one.astype(base.dtype).reshape(-1, *one.shape[-2:]) for one in (a, b))
    change = jax.lax.batch_matmul(a, b, precision="highest").reshape(base.shape)
    return _bfloat16_sum(base, change) if base.dtype == jnp.bfloat16 else base + change


@jax.custom_jvp
def _bfloat16_sum(base: jax.Array, change: jax.Array) -> jax.Array:
    # Through integers, or XLA could skip the rounding of a base that it has just computed.
    wide = bitcast(bitcast(base, jnp.uint16).astype(jnp.uint32) << 16, jnp.float32)
    return dithered_sum(wide, change.astype(jnp.float32))


_bfloat16_sum.defjvps(lambda tangent, *_: tangent, lambda tangent, *_: tangent)


def dithered_sum(base: jax.Array, change: jax.Array) -> jax.Array:
    """The sum in bfloat16 of two such values, which are given in float32.

    Rounded to the nearest, it would lose every change below 0.2% of its base. So it is rounded
    stochastically, which keeps the mean. The random bits are a hash of the base's own, which are
    alike in every step and on any mesh. A change of zero leaves the base.
    """
    draws = bitcast(base, jnp.uint32) * 40503  # 2^16 over the golden ratio
    return round_by_draws(base + change, draws)
