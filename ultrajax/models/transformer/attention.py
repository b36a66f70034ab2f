"""Causal self-attention with grouped heads, and its key-value cache.

Shapes: B rows, T new tokens, C cached tokens, H query heads, G key-value heads, h head width.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ultrajax.models.context import Context
from ultrajax.models.initializers import INIT_STD, truncated_normal
from ultrajax.models.linear import Linear, project, project_jointly, rotary_attention
from ultrajax.models.mixer import Mixer
from ultrajax.models.norm import Norm, ShardedNorm
from ultrajax.models.spec import AttentionSpec
from ultrajax.models.split_rows import is_split
from ultrajax.models.stored import local_shape
from ultrajax.models.transformer import rotary
from ultrajax.models.transformer.kv_cache import KVCache
from ultrajax.models.transformer.split_attention import split_attention
from ultrajax.models.transformer.value_embedding import ValueEmbedding
from ultrajax_kernels.attention import attention, self_attention
from ultrajax_kernels.attention.rotary import rotate

_DROPOUT_SITE = 3


class Cache(NamedTuple):
    """The last C tokens, oldest first, so that training's causal mask serves a carried state."""

    keys: jax.Array  # [B, C, G, h]
    values: jax.Array  # [B, C, G, h]
    segments: jax.Array  # int32[B, C]; 0 marks an empty slot

    def joined(self, *new: Any) -> tuple["Cache", "Cache"]:
        """With T new keys, values and segments: all C + T of them, and the last C."""
        every = [
            jnp.concatenate([old, added.astype(old.dtype)], axis=1)
            for old, added in zip(self, new, strict=True)
        ]
        return Cache(*every), Cache(*(part[:, new[0].shape[1] :] for part in every))


class Attention(Mixer):
    stored_names = "attention_norm", "attention"
    splits_length = True

    def __init__(self, width: int, spec: AttentionSpec) -> None:
        self.spec = spec
        init = truncated_normal(INIT_STD)

        def into(heads: int, axis: str) -> Linear:
            shape = (width, heads * spec.head_dim)
            return Linear(shape, ("embed", axis), init, "attention", bias=spec.qkv_bias)

        def norm(heads: int, axis: str) -> Any:
            if spec.qk_norm and spec.norms_all_heads:
                return ShardedNorm(heads * spec.head_dim, axis, spec.qk_norm.eps, "attention")
            return spec.qk_norm and Norm(spec.head_dim, spec.qk_norm, "attention")

        self.query = into(spec.heads, "heads")
        self.key = into(spec.kv_heads, "kv_heads")
        self.value = into(spec.kv_heads, "kv_heads")
        values = spec.kv_heads * spec.head_dim
        self.value_embedding = ValueEmbedding(spec.value_rows, values) if spec.value_rows else None
        self.query_norm = norm(spec.heads, "heads")
        self.key_norm = norm(spec.kv_heads, "kv_heads")
        self.gate = into(spec.heads, "heads") if spec.gated else None
        shape = (spec.heads * spec.head_dim, width)
        self.output = Linear(
            shape,
            ("heads", "embed"),
            init,
            "attention",
            bias=spec.output_bias,
            writes_residual=True,
        )

    def __call__(
        self, x: jax.Array, cache: Cache | KVCache | None, ctx: Context
    ) -> tuple[jax.Array, Cache | KVCache | None]:
        spec, mode = self.spec, ctx.mode
        heads = local_shape(self.query.kernel)[1] // spec.head_dim  # on this device
        first_head = mode.first_index("heads", heads)
        seeds = ctx.dropout_seeds(_DROPOUT_SITE) if spec.dropout else None
        options: dict[str, Any] = {
            "q_segments": ctx.segments,
            "q_positions": None if ctx.key_positions is None else ctx.positions,
            "k_positions": ctx.key_positions,
            "window": spec.window,
            "scale": spec.scale,
            "key_bias": ctx.key_bias,
            "dropout_rate": 0.0 if seeds is None else spec.dropout,
            "dropout_seeds": seeds,
            "first_head": first_head,
            "deterministic": mode.deterministic,
            "backend": spec.backend,
        }
        # With fewer key-value heads than devices, this one's queries share one.
        shares_one = "heads" in mode.split_axes and "kv_heads" not in mode.split_axes
        shared = first_head // (spec.heads // spec.kv_heads) if shares_one else None
        cos_sin = self._cos_sin(cache, ctx)
        if isinstance(cache, KVCache):
            y, cache = cache.attend(*self._heads(x, cos_sin, ctx), ctx, spec, only_head=shared)
        elif cache is None and not (shares_one or spec.norms_all_heads or is_split(mode)):
            y = self._uncached(x, cos_sin, ctx, k_segments=ctx.segments, **options)
        else:
            q, k, v = self._heads(x, cos_sin, ctx)
            k_segments = ctx.segments
            if cache is not None:
                (k, v, k_segments), cache = cache.joined(k, v, ctx.segments)
            if shared is not None:
                k, v = (jax.lax.dynamic_slice_in_dim(u, shared, 1, axis=2) for u in (k, v))
            attend = functools.partial(split_attention, mode=mode) if is_split(mode) else attention
            y = attend(q, k.astype(q.dtype), v.astype(q.dtype), k_segments=k_segments, **options)
        if spec.latent:  # whose values were padded
            y = y[..., : spec.latent.value_dim]
        y = y.reshape(*x.shape[:2], -1)
        if self.gate is not None:
            y = (y * jax.nn.sigmoid(self.gate(x).astype(jnp.float32))).astype(y.dtype)
        return self.output.row_parallel(y, mode), cache

    def _uncached(
        self, x: jax.Array, cos_sin: jax.Array | None, ctx: Context, **options: Any
    ) -> jax.Array:
        """As `_heads` and `attention` together, which the kernels fuse."""
        projections, width = (self.query, self.key, self.value), self.spec.head_dim
        is_plain = self.query.bias is None and self.value_embedding is None
        if self.query_norm is not None and self.key_norm is not None:
            gains = self.query_norm.gain[...], self.key_norm.gain[...]
            options |= {"norm_scales": gains, "norm_eps": self.query_norm.spec.eps}
        elif cos_sin is not None and cos_sin.shape[-1] == width and is_plain:
            return rotary_attention(x, projections, cos_sin, **options)
        qkv = project_jointly(x, *projections)
        if self.value_embedding is not None:
            rows = self.value_embedding(ctx)
            qkv += jnp.pad(rows, [(0, 0), (0, 0), (qkv.shape[-1] - rows.shape[-1], 0)])
        qkv = qkv.reshape(*x.shape[:2], -1, width)
        kv_heads = local_shape(self.key.kernel)[1] // width
        return self_attention(qkv, kv_heads=kv_heads, cos_sin=cos_sin, **options)

    def _heads(
        self, x: jax.Array, cos_sin: jax.Array | None, ctx: Context
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """q [B, T, H, h], and k and v [B, T, G, h]."""
        spec = self.spec
        q, k, v = project(x, self.query, self.key, self.value)
        if self.value_embedding is not None:
            v += self.value_embedding(ctx)
        if spec.norms_all_heads:
            q, k = self.query_norm(q, ctx.mode), self.key_norm(k, ctx.mode)
        q, k, v = (part.reshape(*x.shape[:2], -1, spec.head_dim) for part in (q, k, v))
        if spec.qk_norm and not spec.norms_all_heads:
            q, k = self.query_norm(q), self.key_norm(k)
        if cos_sin is not None:
            q, k = (rotate(u, cos_sin[:, :, None]) for u in (q, k))
        return q, k, v

    def _cos_sin(self, cache: Cache | KVCache | None, ctx: Context) -> jax.Array | None:
        if self.spec.rotary is None:
            return None
        reach: float = ctx.tokens.shape[1] * ctx.mode.shards("length")
        if cache is not None:  # One that holds a whole window serves a text of any length.
            slots = cache.keys.shape[2 if isinstance(cache, KVCache) else 1]
            reach = math.inf if slots == self.spec.window else slots
        return rotary.cos_sin(self.spec.rotary, ctx.positions, reach)

    def init_state(self, rows: int, capacity: int, dtype: jnp.dtype) -> Cache:
        spec = self.spec
        slots = min(capacity, spec.window or capacity)
        shape = (rows, slots, spec.kv_heads, spec.head_dim)
        return Cache(
            jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.zeros((rows, slots), jnp.int32)
        )

    def state_axes(self) -> Any:
        heads: Any = ("rows", None, "kv_heads", None)
        return Cache(heads, heads, heads[:2])

    def flops_per_token(self, block_size: int) -> float:
        spec = self.spec
        window = min(block_size, spec.window or block_size)
        mean_keys = window * (1 - window / (2 * block_size))
        return 4 * mean_keys * spec.heads * spec.head_dim + super().flops_per_token(block_size)
