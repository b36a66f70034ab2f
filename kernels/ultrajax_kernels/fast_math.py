"""Activations inside GPU kernels, made of the few instructions that are fast there."""

import math

import jax
import jax.numpy as jnp

LOG2_E = math.log2(math.e)


def sigmoid(x: jax.Array) -> jax.Array:
    root = jax.lax.rsqrt(1 + jnp.exp2(-LOG2_E * x))  # one instruction, unlike a division
    return root * root


def silu(x: jax.Array) -> jax.Array:
    return x * sigmoid(x)


def softplus(x: jax.Array) -> jax.Array:
    z = jnp.exp2(-LOG2_E * jnp.abs(x))
    # The fast logarithm has an absolute error, which would swamp small step sizes.
    series = z * (1 + z * (z * (1 / 3) - 0.5))
    positive = jnp.where(x > 0, x, 0)  # Mosaic's maximum is an instruction that Turing lacks
    return positive + jnp.where(z < 0.02, series, jnp.log(1 + z))


def soft_cap(x: jax.Array, cap: float) -> jax.Array:
    """`cap * tanh(x / cap)`. The card's own tanh is good to three digits only."""
    return cap - 2 * cap / (jnp.exp2(x * (2 * LOG2_E / cap)) + 1)
