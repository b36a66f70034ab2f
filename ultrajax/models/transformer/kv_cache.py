"""The key-value cache of decoding, which is updated in place.

Shapes: B rows, T new tokens, C slots, H query heads, G key-value heads, h head width.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ultrajax.models.context import Context
from ultrajax.models.spec import AttentionSpec
from ultrajax_kernels.attention import attention
from ultrajax_kernels.decode_attention import decode_attention


class KVCache(NamedTuple):
    """A ring: the token at position p lies in slot p % C, so a row's position says what is filled.

    A row may outgrow it only if C is the layer's window. Where a router leaves gaps between
    positions, `ctx.cache_indices` takes their place.
    """

    keys: jax.Array  # [B, G, C, h]
    values: jax.Array  # [B, G, C, h]

    def attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        ctx: Context,
        spec: AttentionSpec,
        only_head: jax.Array | int | None = None,
    ) -> tuple[jax.Array, "KVCache"]:
        """The output for q[B, T, H, h], and the cache with k and v, [B, T, G, h], added.

        With `only_head`, all the queries read that one key-value head.
        """
        assert ctx.segments is not None
        slots, real = self.keys.shape[2], ctx.is_real()
        indices = ctx.positions if ctx.cache_indices is None else ctx.cache_indices
        last = jnp.where(real, indices, -1).max(1, keepdims=True)
        kept = real & (ctx.segments == ctx.segments[:, -1:]) & (indices > last - slots)
        after = self._written(
            k, v, jnp.where(kept, indices % slots, slots + jnp.arange(q.shape[1]))
        )

        def own(x: jax.Array, axis: int) -> jax.Array:
            return x if only_head is None else jax.lax.dynamic_slice_in_dim(x, only_head, 1, axis)

        # With gaps, a window holds fewer keys than the ring does.
        if q.shape[1] == 1 and not (spec.window and ctx.key_positions is not None):
            lengths = jnp.minimum(indices[:, 0] + 1, slots)
            keys, values = (own(part, 1) for part in after)
            y = decode_attention(
                q[:, 0], keys, values, lengths, scale=spec.scale, backend=spec.backend
            )
            return y[:, None], after

        # Several tokens use training's kernels, which want the earlier keys in order, just before.
        earlier = indices[:, :1] + jnp.arange(-slots, 0)
        keys, values = (
            own(jnp.concatenate([old[_places(old, earlier % slots)], new], axis=1), 2)
            for old, new in zip(self, (k, v), strict=True)
        )
        segments = jnp.where(earlier >= 0, ctx.segments[:, :1], 0)
        y = attention(
            q,
            keys,
            values,
            q_segments=ctx.segments,
            k_segments=jnp.concatenate([segments, ctx.segments], axis=1),
            q_positions=None if ctx.key_positions is None else ctx.positions,
            k_positions=ctx.key_positions,
            window=spec.window,
            scale=spec.scale,
            backend=spec.backend,
        )
        return y, after

    def _written(self, k: jax.Array, v: jax.Array, slots: jax.Array) -> "KVCache":
        """slots: int32[B, T], distinct within a row. Those from C on are dropped."""
        parts = (
            old.at[_places(old, slots)].set(new, mode="drop", unique_indices=True)
            for old, new in zip(self, (k, v), strict=True)
        )
        return KVCache(*parts)


def _places(cached: jax.Array, slots: jax.Array) -> tuple[Any, ...]:
    """The index that takes [B, G, C, h] to [B, T, G, h], given slots int32[B, T]."""
    rows, heads = cached.shape[:2]
    return jnp.arange(rows)[:, None, None], jnp.arange(heads), slots[:, :, None]
