"""Value embeddings, after modded-nanogpt: a row for each token, added to a layer's values.

They add parameters and next to no arithmetic.
"""

import jax
from flax import nnx

from ultrajax.models.context import Context
from ultrajax.models.initializers import INIT_STD, normal
from ultrajax.models.linear import embed_tokens
from ultrajax.models.weights import weight

# The table starts as small as other weights, so that one rate suits all. Its rows are then scaled
# to the size of the values that they join.
SCALE = 0.5 / INIT_STD


class ValueEmbedding(nnx.Module):
    def __init__(self, vocab_size: int, width: int) -> None:
        """`width` is that of all key-value heads."""
        shape, axes = (vocab_size, width), ("vocab", "embed")
        # Exact, since the gradients of a token's repeats must add up in float32.
        self.table = weight(
            shape, axes, normal(INIT_STD), "embedding", group="embedding", exact=True
        )

    def __call__(self, ctx: Context) -> jax.Array:
        """[B, T, this device's share of the width]."""
        mode = ctx.mode
        rows = (SCALE * embed_tokens(self.table, ctx.tokens, mode)).astype(mode.dtype)
        own = rows.shape[-1] // mode.shards("kv_heads")
        return jax.lax.dynamic_slice_in_dim(rows, mode.first_index("kv_heads", own), own, axis=-1)
