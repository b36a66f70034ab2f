"""What happens to queries and keys between a joint projection and attention: a norm, a rotation."""

import dataclasses

import jax
import jax.numpy as jnp

from ultrajax_kernels.attention.rotary import rotate

ROTATED = "rotated"  # tells a checkpoint policy a joint projection that was rotated in place


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Encoding:
    """See `self_attention`."""

    cos_sin: jax.Array | None
    scales: jax.Array | None  # float32[2, h], for q and for k
    heads: int = dataclasses.field(metadata={"static": True})
    kv_heads: int = dataclasses.field(metadata={"static": True})
    eps: float = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        qkv: jax.Array,
        kv_heads: int,
        cos_sin: jax.Array | None,
        scales: tuple[jax.Array, jax.Array] | None = None,
        eps: float = 0.0,
    ) -> "Encoding":
        """Raises ValueError unless the arguments fit one another."""
        if qkv.ndim != 4 or not 0 < 3 * kv_heads <= qkv.shape[2]:
            raise ValueError(f"qkv must be [B, T, H + 2G, h] with G = {kv_heads}, not {qkv.shape}")
        batch, length, all_heads, width = qkv.shape
        if cos_sin is not None:
            *leading, rotated = cos_sin.shape
            if leading not in ([1, length], [batch, length]) or rotated % 2 or rotated > width:
                raise ValueError(
                    f"cos_sin must be [{batch} or 1, {length}, an even number up to {width}], "
                    f"not {cos_sin.shape}"
                )
            cos_sin = jax.lax.stop_gradient(cos_sin).astype(jnp.float32)
        if scales is not None and (shapes := [x.shape for x in scales]) != [(width,)] * 2:
            raise ValueError(f"norm_scales must be two arrays of shape {(width,)}, not {shapes}")
        stacked = None if scales is None else jnp.stack(scales).astype(jnp.float32)
        return cls(cos_sin, stacked, all_heads - 2 * kv_heads, kv_heads, eps)

    def split(self, qkv: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The encoded q and k, and v."""

        def encode(x: jax.Array, side: int) -> jax.Array:
            y = x
            if self.scales is not None:
                y = x.astype(jnp.float32)
                y *= jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + self.eps) * self.scales[side]
            if self.cos_sin is not None:
                y = rotate(y, self.cos_sin[:, :, None])
            return y.astype(x.dtype)

        q, k, v = jnp.split(qkv, [self.heads, self.heads + self.kv_heads], axis=2)
        return encode(q, 0), encode(k, 1), v
