"""SwiGLU in plain JAX, with the gate and the up projection as one product."""

import jax
import jax.numpy as jnp

from ultrajax_kernels import low_rank
from ultrajax_kernels.swiglu.call import Call


def unsupported(call: Call) -> str | None:
    return None


def swiglu(call: Call) -> jax.Array:
    both = low_rank.product(call.x, [call.gate, call.up], call.factors[0])
    gate, up = jnp.split(both, 2, axis=1)
    return low_rank.product(jax.nn.silu(gate) * up, [call.down], call.factors[1])
