"""Stochastic rounding to bfloat16, in a form that both XLA and a Pallas kernel can run."""

import jax
import jax.numpy as jnp
from jax.lax import bitcast_convert_type as bitcast


def round_by_draws(x: jax.Array, draws: jax.Array) -> jax.Array:
    """float32 -> one of its two bfloat16 neighbours. With uniform uint32 draws, x is the mean."""
    bits = (bitcast(x, jnp.uint32) + (draws >> 16)) >> 16 << 16
    # A NaN's payload could carry into the sign.
    return jnp.where(x == x, bitcast(bits, jnp.float32), x).astype(jnp.bfloat16)
