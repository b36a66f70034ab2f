"""The tables of the transformer's two routers: past blocks (`dre`), and to experts (`moe`)."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ultrajax.config.base import Section
from ultrajax.config.training import TrainingConfig


class _Routing(Section):
    enabled: bool
    every: int

    def applies_to(self, layer: int) -> bool:
        return self.enabled and layer % self.every == self.every - 1


class DreConfig(_Routing):
    """The Dynamic Reasoning Engine: in some blocks a causal router lets tokens skip the block."""

    enabled: bool = False
    """Route tokens past some of the blocks."""
    every: int = Field(default=2, ge=2)
    """The last of every this many blocks is routed; at most `model.n_layer`."""
    warmup_steps: int = Field(default=0, lt=2**31)
    """Steps over which skipped tokens fade out. Until then every block runs on all tokens."""
    capacity: float = Field(default=0.5, gt=0, le=1)
    """The share of any prefix of a row that a routed block may admit."""
    burst: int = Field(default=16, le=2**30)
    """Tokens that it may admit beyond that share."""
    fill: float = Field(default=0.9, gt=0, le=1)
    """The share of the capacity that the router's threshold aims for."""
    threshold_decay: float = Field(default=0.9, ge=0, lt=1)
    """The weight of the old threshold in its moving average."""
    force: Literal["all", "none"] | None = None
    """For debugging: routed blocks admit all tokens, or none."""

    @property
    def fading_steps(self) -> int:
        """The length of the warm-up in effect."""
        return self.warmup_steps if self.enabled and not self.force else 0

    def broken_rules_with(self, training: TrainingConfig) -> Iterator[str]:
        yield from _needs_whole_rows("model.dre.enabled", training)


class MoeConfig(_Routing):
    """A mixture of experts in place of the feed-forward layer."""

    enabled: bool = False
    """Give some of the blocks experts."""
    every: PositiveInt = 1
    """The last of every this many blocks has experts; at most `model.n_layer`."""
    dense_layers: tuple[int, ...] = ()
    """Blocks, counted from 0, that keep a dense feed-forward layer whatever `every` says."""
    num_experts: PositiveInt = 8
    """Experts in a block."""
    top_k: PositiveInt = 2
    """Experts that a token visits; at most `num_experts`."""
    intermediate_size: PositiveInt | None = None
    """Hidden width of an expert; by default `model.intermediate_size`."""
    shared_intermediate_size: int = 0
    """Hidden width of a further expert that every token visits; 0 for none."""
    gate_shared: bool = True
    """Multiply the shared expert's output by a learned sigmoid gate, as Qwen does."""
    latent_size: PositiveInt | None = None
    """The routed experts work at this width, between two projections that they share."""
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    """How the router's logits become the experts' scores."""
    choice_bias: bool = Field(default_factory=lambda keys: keys["scoring"] == "sigmoid")
    """Add a bias to each score for the choice alone, to even out loads; by default with sigmoid."""
    bias_update_rate: NonNegativeFloat = 0.001
    """How far each step moves that bias; 0 holds it still."""
    n_group: PositiveInt = 1
    """The experts form this many groups of neighbours; a divisor of `num_experts`."""
    topk_group: PositiveInt = Field(default_factory=lambda keys: keys["n_group"])
    """A token chooses within this many of the best groups; by default all."""
    routed_scaling_factor: PositiveFloat = 1.0
    """Multiplies the weights of a token's experts, after `norm_topk_prob`."""
    norm_topk_prob: bool = Field(default_factory=lambda keys: keys["top_k"] > 1)
    """Make the weights of a token's experts add up to 1; by default if `top_k` is above 1."""
    load_balance_weight: NonNegativeFloat = Field(
        default_factory=lambda keys: 0.0001 if keys["choice_bias"] else 0.01
    )
    """Weight of the Switch Transformer's balancing loss; 0.01, or 0.0001 with `choice_bias`."""
    z_loss_weight: NonNegativeFloat = Field(
        default_factory=lambda keys: 0.001 if keys["scoring"] == "softmax" else 0.0
    )
    """Weight of the mean squared log-sum-exp of the router's logits; 0.001, or 0 with sigmoid."""
    importance_weight: NonNegativeFloat = 0.0
    """Weight of the squared coefficient of variation of the experts' mean probabilities."""
    capacity_factor: PositiveFloat | None = None
    """In training, an expert drops what exceeds this many even shares of a row. Unset: no limit."""

    @property
    def moves_bias(self) -> bool:
        return self.enabled and self.choice_bias and self.bias_update_rate > 0

    def applies_to(self, layer: int) -> bool:
        return super().applies_to(layer) and layer not in self.dense_layers

    def broken_rules(self) -> Iterator[str]:
        yield from self._broken_group_rules()
        if self.top_k > self.num_experts:
            yield (
                f"model.moe.top_k = {self.top_k} must not exceed "
                f"model.moe.num_experts = {self.num_experts}"
            )
        if self.norm_topk_prob and self.top_k == 1:
            yield (
                "model.moe.norm_topk_prob = true needs model.moe.top_k above 1: a lone weight "
                "would always be 1, and the language loss would not reach the router"
            )

    def _broken_group_rules(self) -> Iterator[str]:
        groups = f"model.moe.n_group = {self.n_group}"
        experts = f"model.moe.num_experts = {self.num_experts}"
        each, rest = divmod(self.num_experts, self.n_group)
        if rest:
            yield f"{groups} must divide {experts}"
        elif self.topk_group > self.n_group:
            yield f"model.moe.topk_group = {self.topk_group} must not exceed {groups}"
        elif self.topk_group < self.n_group and each < 2:
            yield f"{groups} must be below {experts}: a group is scored by its two best experts"
        elif self.topk_group * each < self.top_k <= self.num_experts:
            yield (
                f"model.moe.top_k = {self.top_k} must not exceed the {self.topk_group * each} "
                f"experts in model.moe.topk_group = {self.topk_group} groups ({experts}, {groups})"
            )

    def broken_rules_with_depth(self, n_layer: int) -> Iterator[str]:
        if self.enabled and max(self.dense_layers, default=0) >= n_layer:
            yield (
                f"model.moe.dense_layers has {max(self.dense_layers)}, but blocks are counted "
                f"from 0, and model.n_layer = {n_layer}"
            )
        elif self.enabled and 0 < n_layer // self.every == len(
            {layer for layer in self.dense_layers if _Routing.applies_to(self, layer)}
        ):
            yield f"model.moe.dense_layers leaves no experts in model.n_layer = {n_layer} blocks"

    def broken_rules_with(self, training: TrainingConfig) -> Iterator[str]:
        if self.capacity_factor:
            yield from _needs_whole_rows("model.moe.capacity_factor", training)


def _needs_whole_rows(key: str, training: TrainingConfig) -> Iterator[str]:
    for other in ("isolate_documents", "tbptt_chunk_size"):
        if getattr(training, other):
            yield f"{key} does not go with training.{other}: its budget spans a whole row"
