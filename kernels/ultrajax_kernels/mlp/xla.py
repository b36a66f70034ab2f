"""The layer in plain JAX."""

import jax

from ultrajax_kernels import low_rank
from ultrajax_kernels.mlp.call import ACTIVATIONS, Call


def unsupported(call: Call) -> str | None:
    return None


def mlp(call: Call) -> jax.Array:
    projected = low_rank.product(call.x, [call.up], call.factors[0])
    if call.bias is not None:
        projected += call.bias.astype(projected.dtype)
    hidden = ACTIVATIONS[call.activation](projected)
    return low_rank.product(hidden, [call.down], call.factors[1])
