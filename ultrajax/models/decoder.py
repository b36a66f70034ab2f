"""A residual decoder: an embedding, a stack of layers, a norm and a head."""

from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from ultrajax.models.base import LanguageModel, Layer
from ultrajax.models.block import build_layer
from ultrajax.models.context import Aux, Context
from ultrajax.models.initializers import INIT_STD, normal, truncated_normal
from ultrajax.models.linear import embed_positions, embed_tokens
from ultrajax.models.norm import Norm, scaled
from ultrajax.models.spec import ModelSpec
from ultrajax.models.stack import LayerStack
from ultrajax.models.weights import redeclared, weight


class Decoder(LanguageModel):
    """Its activations are the residual stream, [B, T, D]."""

    def __init__(self, spec: ModelSpec) -> None:
        self.vocab_size, self.width = spec.vocab_size, spec.width
        self.n_layer = len(spec.layers)
        self.max_positions = spec.max_positions
        self.loss_backend = spec.loss_backend
        self.dropout = spec.dropout
        self.embedding_scale = spec.embedding_scale
        self.logit_divisor, self.logit_cap = spec.logit_divisor, spec.logit_cap
        self.blocks = LayerStack(spec.layers, lambda layer: build_layer(spec.width, layer))
        self.final_norm = Norm(spec.width, spec.final_norm)
        if spec.tied:  # The table must stay an input, so its gain scales the logits instead.
            self.final_norm = redeclared(self.final_norm, mup="readout")

        def table(rows: int, axis: str | None) -> nnx.Param:
            shape, axes = (rows, spec.width), (axis, "embed")
            return weight(shape, axes, normal(INIT_STD), "embedding", group="embedding")

        self.embedding = table(spec.vocab_size, "vocab")
        self.position_table = table(spec.max_positions, None) if spec.max_positions else None
        head = (spec.vocab_size, spec.width), ("vocab", "embed"), truncated_normal(INIT_STD)
        self.output = None if spec.tied else weight(*head, "head", group="output_head")

    def embed(self, ctx: Context) -> jax.Array:
        x = scaled(embed_tokens(self.embedding, ctx.tokens, ctx.mode), self.embedding_scale)
        if self.position_table is not None:
            x += embed_positions(self.position_table, ctx.positions)
        return ctx.dropout(x.astype(ctx.mode.dtype), self.dropout, site=0)

    def layers(
        self, x: jax.Array, states: Sequence[Any], ctx: Context, which: range
    ) -> tuple[jax.Array, list[Any], Aux]:
        return self.blocks(x, states, ctx, which)

    def features(self, x: jax.Array) -> jax.Array:
        return scaled(self.final_norm(x), 1 / self.logit_divisor)

    def head(self) -> nnx.Param:
        return self.embedding if self.output is None else self.output

    def layer(self, index: int) -> Layer:
        return self.blocks.of_layer(index)
