"""A chunk's softmax in plain JAX.

It takes two passes over the logits: one finds each token's largest, and one writes the
exponentials and sums them.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from ultrajax_kernels import backends
from ultrajax_kernels.cross_entropy import chunked
from ultrajax_kernels.cross_entropy.call import Call
from ultrajax_kernels.cross_entropy.chunked import FLOAT16_GAIN, Softmax

GROUP_SIZES = range(64, 2049, 64)


def unsupported(call: Call) -> str | None:
    return None


def loss_share(call: Call) -> jax.Array:
    return chunked.loss_share(_softmax, call)


def token_loss_shares(call: Call) -> jax.Array:
    return chunked.token_loss_shares(_softmax, call)


def _softmax(chunk: Call) -> Softmax:
    dtype = chunk.x.dtype
    products = chunk.x @ chunk.head.T
    logits = chunk.mask_padding(chunk.capped(products))
    top = chunk.largest(by_groups(jnp.max, logits))
    exponentials = jnp.exp(logits - top[:, None])
    total = chunk.sum_over_vocab(by_groups(jnp.sum, exponentials).sum(-1))

    tokens = jnp.arange(len(products))
    rows, here = chunk.local_targets()
    target_logits = chunk.capped(products[tokens, rows])
    losses = jnp.where(here, jnp.log(total) - (target_logits - top), 0)
    target_errors = chunk.through_cap(jnp.exp(target_logits - top) - total, target_logits)
    exponentials = chunk.through_cap(exponentials, logits)
    if dtype == jnp.float16:  # Its range is too narrow for the sum to be left as it comes.
        gain = FLOAT16_GAIN / total
        exponentials, target_errors = exponentials * gain[:, None], target_errors * gain
        total = jnp.full_like(total, FLOAT16_GAIN)
    errors = chunked.with_targets(chunk, exponentials.astype(dtype), target_errors)
    return Softmax(losses, total, errors)


def by_groups(reduce: Callable[..., jax.Array], values: jax.Array) -> jax.Array:
    """On a GPU, the first stage of reducing [N, V] along V: [N, groups].

    XLA splits so long a row itself, but into pieces of any length (50,304 into 128 x 393), and it
    loads pieces of odd length one element at a time.
    """
    sizes = [size for size in GROUP_SIZES if values.shape[-1] % size == 0]
    if not sizes or backends.current_target().platform != "gpu":
        return values
    partial = reduce(values.reshape(len(values), -1, sizes[-1]), axis=-1)
    return jax.lax.optimization_barrier(partial)  # or XLA merges the two stages again
