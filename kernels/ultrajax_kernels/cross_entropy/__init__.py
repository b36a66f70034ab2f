"""The output head and the softmax cross-entropy loss as one op, which never holds all logits."""

import jax
import jax.numpy as jnp

from ultrajax_kernels import backends, fusing
from ultrajax_kernels.cross_entropy import xla
from ultrajax_kernels.cross_entropy.call import Call


def cross_entropy(
    x: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    *,
    vocab_size: int,
    vocab_axis: str | None = None,
    cap: float | None = None,
    backend: str = "auto",
) -> jax.Array:
    """The weighted sum of the tokens' losses under the logits `x @ head.T`, a float32 scalar.

    Args:
        x: [..., D], whose dtype the products use.
        head: [Vp, D]. Pass the float32 master weight: its gradient is then never rounded.
        targets: int32[...], below `vocab_size`. Where the weight is 0, any value will do.
        weights: float32[...].
        vocab_size: rows of `head` from here on are padding, with no probability and no gradient.
        vocab_axis: the `shard_map` axis that splits the rows of `head`, if one does. Every device
            along it gets the whole loss.
        cap: if set, the logits are `cap * tanh(x @ head.T / cap)`.
        backend: one of `backends.NAMES`.
    """
    call = Call.flatten(x, head, targets, weights, vocab_size, vocab_axis, cap)
    order = ("xla",) if len(call.x) < fusing.FEWEST_TOKENS else ("pallas", "xla")
    module = backends.choose("cross_entropy", backend, order, call)
    return call.sum_over_vocab(module.loss_share(call))


def token_losses(
    x: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    *,
    vocab_size: int,
    vocab_axis: str | None = None,
    cap: float | None = None,
) -> jax.Array:
    """Each token's loss, float32[...], with the arguments of `cross_entropy`.

    Its gradient recomputes the logits, so `cross_entropy` is the faster way to train.
    """
    weights = jnp.ones_like(targets, jnp.float32)
    call = Call.flatten(x, head, targets, weights, vocab_size, vocab_axis, cap)
    return call.sum_over_vocab(xla.token_loss_shares(call)).reshape(targets.shape)
