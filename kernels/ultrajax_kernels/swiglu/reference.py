"""The definition of SwiGLU, in float32."""

import jax
import jax.numpy as jnp

from ultrajax_kernels.low_rank import reference_product
from ultrajax_kernels.swiglu.call import Call


def unsupported(call: Call) -> str | None:
    return None


def swiglu(call: Call) -> jax.Array:
    x, gate, up, down = (a.astype(jnp.float32) for a in (call.x, call.gate, call.up, call.down))
    with jax.default_matmul_precision("highest"):
        both = reference_product(x, jnp.concatenate([gate, up], axis=1), call.factors[0])
        gates, values = jnp.split(both, 2, axis=1)
        y = reference_product(jax.nn.silu(gates) * values, down, call.factors[1])
        return y.astype(call.x.dtype)
