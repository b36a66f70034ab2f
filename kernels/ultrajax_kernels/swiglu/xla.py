"""SwiGLU in plain JAX, with the gate and the up projection as one product."""

import jax
import jax.numpy as jnp

from ultrajax_kernels.linear import linear
from ultrajax_kernels.low_rank import with_gradients
from ultrajax_kernels.swiglu.call import Call


def unsupported(call: Call) -> str | None:
    return None


def swiglu(call: Call) -> jax.Array:
    both = linear(call.x, jnp.concatenate([call.gate, call.up], axis=1))
    gate, up = jnp.split(with_gradients(both, call.x, call.factors[0]), 2, axis=1)
    hidden = jax.nn.silu(gate) * up
    return with_gradients(linear(hidden, call.down), hidden, call.factors[1])
