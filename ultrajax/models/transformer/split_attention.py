"""Attention over rows that devices share, with the same work on each device.

An all-to-all trades each device's span of all heads for whole rows of some heads (Ulysses,
arXiv:2309.14509), so the usual kernels run. Devices that must share their heads divide the
queries: each takes an early piece and the late piece that mirrors it.

Shapes: B rows, T tokens in a span, L in a row, H query heads, G key-value heads, h head width.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from ultrajax.models.context import Mode
from ultrajax.models.split_rows import LENGTH, whole_rows
from ultrajax_kernels.attention import attention
from ultrajax_kernels.attention.call import PER_KEY, PER_QUERY
from ultrajax_kernels.padding import round_up

_KERNEL_TILE = 128


def split_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mode: Mode, *, first_head: Any, **options: Any
) -> jax.Array:
    """`attention` of q[B, T, H, h] to k, v[B, T, G, h] and to those of the earlier spans."""
    axis, (rows, span, heads, _) = mode.split_axes[LENGTH], q.shape
    groups = math.gcd(heads, mode.shards(LENGTH))
    sharers = mode.shards(LENGTH) // groups
    sharer, group = jnp.divmod(jax.lax.axis_index(axis), groups)

    def of_own_heads(x: jax.Array) -> jax.Array:
        x = jnp.repeat(x, math.lcm(x.shape[2], groups) // x.shape[2], axis=2)
        return jax.lax.all_to_all(jnp.tile(x, (1, 1, sharers, 1)), axis, 2, 1, tiled=True)

    q, k, v = map(of_own_heads, (q, k, v))
    per_token = {name: options[name] for name in (*PER_QUERY, *PER_KEY)}
    options |= whole_rows(per_token, mode) | {"first_head": first_head + group * q.shape[2]}
    if sharers == 1:
        return jax.lax.all_to_all(attention(q, k, v, **options), axis, 1, 2, tiled=True)
    y = _mirrored_pieces(q, k, v, sharer, sharers, **options)
    y = jax.lax.all_to_all(y, axis, 1, 2, tiled=True)
    return y.reshape(rows, span, sharers, heads, -1).sum(2)


def _mirrored_pieces(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    sharer: jax.Array,
    sharers: int,
    *,
    q_segments: jax.Array | None,
    k_segments: jax.Array | None,
    dropout_seeds: jax.Array | None,
    window: int | None,
    **options: Any,
) -> jax.Array:
    """[B, L, H, h]: the results of this device's two pieces of the queries, and zeros elsewhere.

    A piece lines up with the end of its keys. Before the row's start those are empty slots, whose
    blocks the GPU kernel skips, so all devices run one program.
    """
    rows, length = q.shape[:2]
    if q_segments is None or k_segments is None:
        q_segments = k_segments = jnp.ones((rows, length), jnp.int32)
    size = -(-length // (2 * sharers))
    padded = 2 * sharers * size
    seen = padded if window is None else min(size + round_up(window, _KERNEL_TILE), padded)
    firsts = sharer * size, padded - (sharer + 1) * size

    def pieces(x: jax.Array, count: int) -> jax.Array:
        """[B, L, ...] -> [2 B, count, ...]: the tokens up to the end of each piece."""
        rest = [(0, 0)] * (x.ndim - 2)
        x = jnp.pad(x, [(0, 0), (0, padded - length), *rest], "edge")
        x = jnp.pad(x, [(0, 0), (count - size, 0), *rest])
        return jnp.concatenate([jax.lax.dynamic_slice_in_dim(x, at, count, 1) for at in firsts])

    y = attention(
        pieces(q, size),
        pieces(k, seen),
        pieces(v, seen),
        q_segments=pieces(q_segments, size),
        k_segments=pieces(k_segments, seen),
        dropout_seeds=None if dropout_seeds is None else pieces(dropout_seeds, size),
        window=window,
        **options,
    )
    whole = jnp.zeros((rows, padded, *y.shape[2:]), y.dtype)
    for first, piece in zip(firsts, jnp.split(y, 2), strict=True):
        whole = jax.lax.dynamic_update_slice_in_dim(whole, piece, first, axis=1)
    return whole[:, :length]
