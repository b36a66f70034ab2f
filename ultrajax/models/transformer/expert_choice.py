"""From a router's logits to each token's experts and their weights.

Shapes: E experts, k of them for each token, G groups of experts.
"""

import jax
import jax.numpy as jnp

from ultrajax.config.routing import MoeConfig


def choose(
    logits: jax.Array, bias: jax.Array | None, moe: MoeConfig
) -> tuple[jax.Array, jax.Array]:
    """float32[..., E] -> int32[..., k] and float32[..., k]. The bias acts on the choice alone."""
    scores = jax.nn.softmax(logits) if moe.scoring == "softmax" else jax.nn.sigmoid(logits)
    merits = jax.lax.stop_gradient(scores if bias is None else scores + bias)
    if moe.topk_group < moe.n_group:
        merits = _within_best_groups(merits, moe)
    choices = _largest(merits, moe.top_k)
    weights = _take(scores, choices)
    if moe.norm_topk_prob and moe.scoring == "sigmoid":
        weights = jax.nn.softmax(jax.nn.log_sigmoid(_take(logits, choices)))  # never 0 / 0
    elif moe.norm_topk_prob:
        weights /= weights.sum(-1, keepdims=True)
    return choices, weights * moe.routed_scaling_factor


def log_shares(logits: jax.Array, moe: MoeConfig) -> jax.Array:
    """Logits whose softmax is each expert's share of the sum of a token's scores."""
    return logits if moe.scoring == "softmax" else jax.nn.log_sigmoid(logits)


def _within_best_groups(merits: jax.Array, moe: MoeConfig) -> jax.Array:
    """A group is as good as its two best experts together."""
    grouped = merits.reshape(*merits.shape[:-1], moe.n_group, -1)
    best = _largest(_take(grouped, _largest(grouped, 2)).sum(-1), moe.topk_group)
    is_open = (best[..., None] == jnp.arange(moe.n_group)).any(-2)
    return jnp.where(is_open[..., None], grouped, -jnp.inf).reshape(merits.shape)


def _largest(values: jax.Array, count: int) -> jax.Array:
    """int32[..., count], ties to the lower index. Faster than `top_k` for a small count."""
    choices = []
    for _ in range(count):
        choices.append(values.argmax(-1, keepdims=True))
        values = jnp.where(choices[-1] == jnp.arange(values.shape[-1]), -jnp.inf, values)
    return jnp.concatenate(choices, axis=-1)


def _take(values: jax.Array, indices: jax.Array) -> jax.Array:
    """`take_along_axis`, whose gradient would be a scatter."""
    is_taken = indices[..., None] == jnp.arange(values.shape[-1])
    return jnp.where(is_taken, values[..., None, :], 0).sum(-1)
