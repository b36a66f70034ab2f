"""The definition of the layer, in float32."""

import jax
import jax.numpy as jnp

from ultrajax_kernels.low_rank import reference_product
from ultrajax_kernels.mlp.call import ACTIVATIONS, Call


def unsupported(call: Call) -> str | None:
    return None


def mlp(call: Call) -> jax.Array:
    x, up, down = (array.astype(jnp.float32) for array in (call.x, call.up, call.down))
    with jax.default_matmul_precision("highest"):
        projected = reference_product(x, up, call.factors[0])
        hidden = ACTIVATIONS[call.activation](projected + (0 if call.bias is None else call.bias))
        return reference_product(hidden, down, call.factors[1]).astype(call.x.dtype)
