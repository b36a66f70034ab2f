"""A mixture of feed-forward experts, of which each token visits a few."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from ultrajax_kernels import backends
from ultrajax_kernels.experts.call import Call
from ultrajax_kernels.experts.passes import in_passes
from ultrajax_kernels.varying import vary_like


def experts(
    x: jax.Array,
    choices: jax.Array,
    weights: jax.Array,
    gate: jax.Array | None,
    up: jax.Array,
    down: jax.Array,
    *,
    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu,
    visits_per_pass: int | None = None,
    float8: bool = False,
    backend: str = "auto",
) -> jax.Array:
    """The weighted sum of each token's chosen experts, in x's dtype. No token is dropped.

    Expert e gives `(activation(x @ gate[e]) * (x @ up[e])) @ down[e]`, or without a gate,
    `activation(x @ up[e]) @ down[e]`.

    Args:
        x: [..., D].
        choices: int32[..., k], each below E, or E for a choice that adds nothing.
        weights: [..., k].
        gate, up: [E, D, F].
        down: [E, F, D].
        activation: elementwise.
        visits_per_pass: for calls in which most choices add nothing. The buffers hold this many
            of the others. Any more take further passes, which the backward pass repeats.
        float8: rounds the factors of the products to E4M3, except for the matrices' gradients.
            Only the kernel gains by that; the other back ends emulate it.
        backend: one of `backends.NAMES`.
    """
    if not choices.shape == weights.shape == (*x.shape[:-1], choices.shape[-1]):
        raise ValueError(
            "experts takes x[..., D] with choices[..., k] and weights[..., k], "
            f"not {x.shape}, {choices.shape} and {weights.shape}"
        )
    if visits_per_pass is not None and visits_per_pass < 1:
        raise ValueError(f"experts takes a positive visits_per_pass, not {visits_per_pass}")
    per_token = (x, choices.astype(jnp.int32), weights.astype(jnp.float32))
    x_rows, choices, weights = (array.reshape(-1, array.shape[-1]) for array in per_token)
    gate, up, down = jax.tree.map(lambda matrices: matrices.astype(x.dtype), (gate, up, down))
    most = min(visits_per_pass or choices.size, choices.size)
    call = vary_like(Call(x_rows, choices, weights, gate, up, down, activation, most, float8))
    module = backends.choose("experts", backend, ("pallas", "xla"), call)
    return in_passes(module.experts, call).reshape(x.shape)
