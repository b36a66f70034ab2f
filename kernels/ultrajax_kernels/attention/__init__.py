"""Causal softmax attention with grouped heads."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike

from ultrajax_kernels import backends
from ultrajax_kernels.attention.call import Call
from ultrajax_kernels.attention.encoding import Encoding
from ultrajax_kernels.attention.ranking import fastest_first
from ultrajax_kernels.linear import linear
from ultrajax_kernels.low_rank import Factors, merged, with_gradients
from ultrajax_kernels.varying import checks_varying, vary_like


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    q_segments: jax.Array | None = None,
    k_segments: jax.Array | None = None,
    q_positions: jax.Array | None = None,
    k_positions: jax.Array | None = None,
    window: int | None = None,
    key_bias: jax.Array | None = None,
    dropout_rate: float = 0.0,
    dropout_seeds: jax.Array | None = None,
    first_head: ArrayLike = 0,
    scale: float | None = None,
    deterministic: bool = False,
    backend: str = "auto",
) -> jax.Array:
    """Attends from each query to its own key and those before it; returns [B, Tq, H, h].

    The queries line up with the last Tq keys. The softmax is in float32, and a query that sees no
    key gives zeros.

    Args:
        q: [B, Tq, H, h].
        k, v: [B, Tk, G, h], with Tk >= Tq. Query head i reads head i // (H / G).
        q_segments, k_segments: int32[B, Tq] and [B, Tk]; a query sees only keys of its segment.
            They never decrease along a row. A cache's empty slots have segment 0.
        q_positions, k_positions: int32[B, Tq] and [B, Tk], for the window; by default, indices.
        window: a query at position t sees only keys at positions above t - window.
        key_bias: float32[B, Tk], added to the logits of keys strictly before the query.
        dropout_rate: the share of probabilities that is dropped.
        dropout_seeds: uint32[B, Tq], from `ultrajax_kernels.dropout`.
        first_head: the index of q's first head among all heads, when devices split them.
        scale: multiplies the products of queries and keys; by default 1 / sqrt(h).
        deterministic: allows only back ends whose gradients repeat bit for bit.
        backend: one of `backends.NAMES`.
    """
    call = Call.of(
        q,
        k,
        v,
        q_segments=q_segments,
        k_segments=k_segments,
        q_positions=q_positions,
        k_positions=k_positions,
        window=window,
        key_bias=key_bias,
        dropout_rate=dropout_rate,
        dropout_seeds=dropout_seeds,
        first_head=first_head,
        scale=scale,
        deterministic=deterministic,
    )
    module = backends.choose("attention", backend, fastest_first(call), call)
    return module.attention(vary_like(call))


def self_attention(
    qkv: jax.Array,
    *,
    kv_heads: int,
    cos_sin: jax.Array | None = None,
    norm_scales: tuple[jax.Array, jax.Array] | None = None,
    norm_eps: float = 1e-6,
    backend: str = "auto",
    **options: Any,
) -> jax.Array:
    """`attention` over one joint projection, with q and k normed and rotated; returns [B, T, H, h].

    The GPU kernels read the heads where they lie, and write their gradients side by side.

    Args:
        qkv: [B, T, H + 2G, h]: the heads of q, then those of k, then those of v.
        kv_heads: G.
        cos_sin: float32[B or 1, T, r], from `rotary.cos_sin_of`. It gets no gradient.
        norm_scales: [h] and [h], of an RMS norm on each head of q and of k, before the rotation.
        options: the other arguments of `attention`.
    """
    encoding = Encoding.of(qkv, kv_heads, cos_sin, norm_scales, norm_eps)
    return _attend_jointly(qkv, encoding, backend, options)


def rotary_attention(
    x: jax.Array,
    weights: Sequence[jax.Array],
    cos_sin: jax.Array,
    *,
    factors: Factors | None = None,
    backend: str = "auto",
    **options: Any,
) -> jax.Array:
    """`self_attention` over three projections of x, with q and k rotated; returns [B, T, H, h].

    On Hopper the rotation happens as the projection ends.

    Args:
        x: [B, T, D].
        weights: [D, H h], [D, G h] and [D, G h], for q, k and v.
        cos_sin: float32[B or 1, T, h], from `rotary.cos_sin_of`. It gets no gradient.
        factors: of adapters in the three weights side by side; see `low_rank`.
        options: the other arguments of `attention`.
    """
    width = cos_sin.shape[-1]
    weight = merged([part.astype(x.dtype) for part in weights], factors)
    qkv = with_gradients(linear(x, weight), x, factors).reshape(*x.shape[:2], -1, width)
    encoding = Encoding.of(qkv, weights[1].shape[1] // width, cos_sin)
    return _attend_jointly(qkv, encoding, backend, options, projection=(x, weight, factors))


def _attend_jointly(
    qkv: jax.Array,
    encoding: Encoding,
    backend: str,
    options: dict[str, Any],
    projection: tuple[jax.Array, jax.Array, Factors | None] | None = None,
) -> jax.Array:
    """Takes the most fused form that fits. What that does for itself is dead code here."""
    call = Call.of(*encoding.split(qkv), **options)
    module = backends.choose("attention", backend, fastest_first(call), call)
    # The fused forms write in place, which JAX cannot do while it tracks what varies over a mesh.
    if module.__name__.endswith(".gpu") and not checks_varying():
        from ultrajax_kernels.attention import gpu_joint, gpu_projected  # not for an older JAX

        cos_sin = encoding.cos_sin
        if projection and cos_sin is not None and gpu_projected.fits(call, len(projection[1])):
            return gpu_projected.attention(call, *projection, cos_sin)
        if gpu_joint.fits(qkv, encoding):
            return gpu_joint.attention(call, qkv, encoding)
    return module.attention(vary_like(call))
