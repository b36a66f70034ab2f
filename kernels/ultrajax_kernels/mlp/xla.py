"""The layer in plain JAX."""

import jax

from ultrajax_kernels.linear import linear
from ultrajax_kernels.low_rank import with_gradients
from ultrajax_kernels.mlp.call import ACTIVATIONS, Call


def unsupported(call: Call) -> str | None:
    return None


def mlp(call: Call) -> jax.Array:
    projected = with_gradients(linear(call.x, call.up), call.x, call.factors[0])
    if call.bias is not None:
        projected += call.bias.astype(projected.dtype)
    hidden = ACTIVATIONS[call.activation](projected)
    return with_gradients(linear(hidden, call.down), hidden, call.factors[1])
