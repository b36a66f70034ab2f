"""The definition of the loss: all logits at once, in float32."""

import jax
import jax.numpy as jnp

from ultrajax_kernels.cross_entropy.call import Call


def unsupported(call: Call) -> str | None:
    return None


def loss_share(call: Call) -> jax.Array:
    head = call.head.astype(jnp.float32)
    # The head's values are rounded to x's dtype, but its gradient is not.
    head += jax.lax.stop_gradient(head.astype(call.x.dtype) - head)
    products = jnp.matmul(call.x.astype(jnp.float32), head.T, precision="highest")
    logits = call.mask_padding(call.capped(products))
    logits -= call.largest(logits)[:, None]
    total = call.sum_over_vocab(jnp.exp(logits).sum(-1))
    rows, here = call.local_targets()
    losses = jnp.log(total) - jnp.take_along_axis(logits, rows[:, None], axis=-1)[:, 0]
    return (call.weights * jnp.where(here, losses, 0)).sum()
