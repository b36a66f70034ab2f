"""A mixture of experts in the place of a feed-forward layer.

Capacity and the auxiliary losses are per row, so that no split of the batch changes them.
Shapes: B rows, T tokens, D model width, E experts, k of them for each token.
"""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
from flax import nnx

from ultrajax.models.context import Aux, Context, Mode
from ultrajax.models.initializers import INIT_STD, Initializer, constant, truncated_normal
from ultrajax.models.linear import Linear, experts, router_logits
from ultrajax.models.spec import ExpertsSpec
from ultrajax.models.split_rows import sum_of_earlier_spans
from ultrajax.models.transformer.expert_choice import choose, log_shares
from ultrajax.models.transformer.feed_forward import FeedForward
from ultrajax.models.weights import weight
from ultrajax_kernels.mlp import ACTIVATIONS

VISITS = "moe/visits"
"""The key in `Aux` of int32[layers, E]: how many real tokens chose each expert."""


class Experts(nnx.Module):
    """Tensor parallelism shards each expert's hidden units, and expert parallelism the experts."""

    def __init__(self, width: int, spec: ExpertsSpec) -> None:
        self.width, self.spec = width, spec
        moe = spec.routing
        init = truncated_normal(INIT_STD)
        sizes = {"embed": moe.latent_size or width, "mlp": spec.expert.hidden}

        def matrices(inputs: str, outputs: str, init: Initializer) -> nnx.Param:
            shape = (moe.num_experts, sizes[inputs], sizes[outputs])
            return weight(
                shape,
                ("experts", inputs, outputs),
                init,
                "projection",
                writes_residual=outputs == "embed" and not moe.latent_size,
            )

        def router(outputs: int) -> nnx.Param:
            # Without an `embed` axis FSDP does not shard it, so it is never cast to 16 bits.
            return weight((width, outputs), (None, None), init, "router")

        self.router = router(moe.num_experts)
        bias = weight((moe.num_experts,), (None,), constant(0), "choice_bias", trained=False)
        self.choice_bias = bias if moe.choice_bias else None
        self.gate = matrices("embed", "mlp", init) if spec.expert.activation == "swiglu" else None
        self.up = matrices("embed", "mlp", init)
        last = truncated_normal(spec.expert.output_std)
        self.down = matrices("mlp", "embed", init if moe.latent_size else last)
        self.shared = FeedForward(width, spec.shared) if spec.shared else None
        self.shared_gate = router(1) if spec.shared and moe.gate_shared else None
        latent = moe.latent_size
        self.to_latent = Linear((width, latent), ("embed", None), init) if latent else None
        self.from_latent = (
            Linear((latent, width), (None, "embed"), last, writes_residual=True) if latent else None
        )

    def __call__(self, x: jax.Array, ctx: Context) -> tuple[jax.Array, Aux]:
        expert, moe = self.spec.expert, self.spec.routing
        logits = router_logits(x, self.router)
        bias = None if self.choice_bias is None else self.choice_bias[...]
        choices, weights = choose(logits, bias, moe)
        chosen = choices[..., None] == jnp.arange(moe.num_experts)  # [B, T, k, E]
        dropped = (
            self._over_capacity(chosen, ctx.mode) if ctx.mode.training else jnp.zeros(choices.shape)
        )
        y = experts(
            x if self.to_latent is None else self.to_latent(x),
            jnp.where(dropped, moe.num_experts, choices),
            weights,
            (self.gate, self.up, self.down),
            ctx.mode,
            activation=jax.nn.silu
            if expert.activation == "swiglu"
            else ACTIVATIONS[expert.activation],
            backend=expert.backend,
        )
        if self.from_latent is not None:
            y = self.from_latent(y)
        if self.shared is not None:
            shared = self.shared(x, ctx)[0]
            if self.shared_gate is not None:
                shared = jax.nn.sigmoid(router_logits(x, self.shared_gate)) * shared
            y += shared.astype(x.dtype)
        return y, self._report(logits, chosen, dropped, ctx) if ctx.mode.training else {}

    def _over_capacity(self, chosen: jax.Array, mode: Mode) -> jax.Array:
        """bool[B, T, k]: the choices of an expert that the row has already filled."""
        moe = self.spec.routing
        if moe.capacity_factor is None:
            return jnp.zeros(chosen.shape[:-1], bool)
        length = chosen.shape[1] * mode.shards("length")
        even_share = Fraction(moe.top_k * length, moe.num_experts)
        capacity = min(math.ceil(Fraction(str(moe.capacity_factor)) * even_share), length)
        counts = jnp.cumsum(chosen.any(2, keepdims=True), axis=1)
        late = counts + sum_of_earlier_spans(counts[:, -1:], mode) > capacity
        return (chosen & late).any(-1)

    def _report(
        self, logits: jax.Array, chosen: jax.Array, dropped: jax.Array, ctx: Context
    ) -> Aux:
        """This layer's part of the means over the expert layers. A row of padding adds 0."""
        moe = self.spec.routing
        shares = log_shares(logits, moe)
        probabilities = jax.nn.softmax(shares)
        load = ctx.row_means(chosen.mean(2)) * moe.num_experts  # [B, E]; 1 is an even share
        mean_probability = ctx.row_means(probabilities)
        per_row = {
            "balance": (load * mean_probability).sum(-1),
            "z_loss": ctx.row_means(jnp.square(jax.nn.logsumexp(logits, -1))),
            "importance": mean_probability.var(-1) * moe.num_experts**2,  # their mean is 1 / E
            "max_load": load.max(-1),
            "router_entropy": ctx.row_means(-(probabilities * jax.nn.log_softmax(shares)).sum(-1)),
            "dropped": ctx.row_means(dropped.mean(-1)),
        }
        layers = self.spec.expert_layers
        terms = {f"moe/{name}": values.sum() / layers for name, values in per_row.items()}
        loss = (
            moe.load_balance_weight * terms["moe/balance"]
            + moe.z_loss_weight * terms["moe/z_loss"]
            + moe.importance_weight * terms["moe/importance"]
        )
        if moe.moves_bias:
            visits = (chosen & ctx.is_real()[..., None, None]).sum((0, 1, 2), jnp.int32)
            here = jnp.arange(self.spec.n_layer)[:, None] == ctx.layer
            terms[VISITS] = jnp.where(here, visits, 0)
        return terms | {"loss": loss}

    def flops_per_token(self) -> float:
        expert, moe = self.spec.expert, self.spec.routing
        each = (2 if self.gate is None else 3) * expert.hidden * (moe.latent_size or self.width)
        outputs = moe.num_experts + (self.shared_gate is not None) + 2 * (moe.latent_size or 0)
        shared = 0 if self.shared is None else self.shared.flops_per_token()
        return 2 * (self.width * outputs + moe.top_k * each) + shared
