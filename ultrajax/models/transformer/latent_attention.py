"""Multi-head latent attention, MLA (arXiv:2405.04434): heads that come from narrow latents.

Keys and values are expanded before they attend, so the kernels and caches are the usual ones.
Shapes: B rows, T tokens, H heads, h the width of a query or key.
"""

from typing import Any

import jax
import jax.numpy as jnp

from ultrajax.models.context import Context
from ultrajax.models.initializers import INIT_STD, truncated_normal
from ultrajax.models.linear import Linear, project
from ultrajax.models.norm import Norm
from ultrajax.models.spec import AttentionSpec, NormSpec
from ultrajax.models.transformer.attention import Attention
from ultrajax_kernels.attention import attention
from ultrajax_kernels.attention.rotary import rotate

_LATENT_NORM = NormSpec(eps=1e-6)  # DeepSeek's, whatever the other norms have


def build_attention(width: int, spec: AttentionSpec) -> Attention:
    return LatentAttention(width, spec) if spec.latent else Attention(width, spec)


class LatentAttention(Attention):
    splits_length = True

    def __init__(self, width: int, spec: AttentionSpec) -> None:
        assert spec.latent is not None
        self.spec, self.sizes, self.gate = spec, spec.latent, None
        sizes, init = spec.latent, truncated_normal(INIT_STD)

        def down(outputs: int) -> Linear:
            return Linear((width, outputs), ("embed", None), init, "attention")

        def up(inputs: int, each: int) -> Linear:
            return Linear((inputs, spec.heads * each), ("embed", "heads"), init, "attention")

        rank, unrotated = sizes.query_rank, spec.head_dim - sizes.rope_dim
        self.query_down = down(rank) if rank else None
        self.query_latent_norm = Norm(rank, _LATENT_NORM, "attention") if rank else None
        self.query = up(rank or width, spec.head_dim)
        self.kv_down, self.shared_key = down(sizes.kv_rank), down(sizes.rope_dim)
        self.kv_latent_norm = Norm(sizes.kv_rank, _LATENT_NORM, "attention")
        self.kv_up = up(sizes.kv_rank, unrotated + sizes.value_dim)
        shape = spec.heads * sizes.value_dim, width
        self.output = Linear(shape, ("heads", "embed"), init, "attention", writes_residual=True)

    def _uncached(
        self, x: jax.Array, cos_sin: jax.Array | None, ctx: Context, **options: Any
    ) -> jax.Array:
        return attention(*self._heads(x, cos_sin, ctx), **options)

    def _heads(
        self, x: jax.Array, cos_sin: jax.Array | None, ctx: Context
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """q, k and v, each [B, T, H, h]. Zeros pad the values, since the kernels take one width."""
        assert cos_sin is not None
        width, value_dim = self.spec.head_dim, self.sizes.value_dim
        unrotated = width - self.sizes.rope_dim

        def rotated(part: jax.Array) -> jax.Array:
            """Pairs neighbours. Queries and keys are reordered alike, so no score changes."""
            halves = jnp.concatenate([part[..., 0::2], part[..., 1::2]], -1)
            return rotate(halves, cos_sin[:, :, None])

        latent, shared = project(x, self.kv_down, self.shared_key)
        kv = self.kv_up(self.kv_latent_norm(latent))
        kv = kv.reshape(*x.shape[:2], -1, unrotated + value_dim)
        if self.query_down is not None and self.query_latent_norm is not None:
            x = self.query_latent_norm(self.query_down(x))
        q = self.query(x).reshape(*x.shape[:2], -1, width)
        shared = jnp.repeat(rotated(shared[:, :, None]), q.shape[2], axis=2)
        return (
            jnp.concatenate([q[..., :unrotated], rotated(q[..., unrotated:])], -1),
            jnp.concatenate([kv[..., :unrotated], shared], -1),
            jnp.pad(kv[..., unrotated:], [(0, 0)] * 3 + [(0, width - value_dim)]),
        )
