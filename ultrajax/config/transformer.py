"""The `model` table of a transformer."""

import json
from collections.abc import Iterator
from typing import Literal

from pydantic import Field, JsonValue, PositiveFloat, PositiveInt

from ultrajax.config.architecture import ArchitectureConfig
from ultrajax.config.base import Section, Span
from ultrajax.config.gated_delta import GatedDeltaConfig
from ultrajax.config.mla import MlaConfig
from ultrajax.config.rope import RopeScalingConfig
from ultrajax.config.routing import DreConfig, MoeConfig
from ultrajax.config.training import TrainingConfig


class LayerConfig(Section):
    """What sets a layer apart. An unset key follows the model's own."""

    mixer: str | None = Field(default=None, pattern=r"^[A-Za-z][A-Za-z0-9_]*$")
    """`attention`, `gated_delta`, `mamba` (in a Mamba model), `none`, or a plug-in's name."""
    options: dict[str, JsonValue] = {}  # noqa: RUF012
    """A plug-in's keyword arguments."""
    feed_forward: bool | None = None
    """Whether a feed-forward layer follows. By default it does, except in a Mamba model after a
    mixer other than `attention` and `none`."""
    sliding_window: int | None = Field(default=None, lt=2**31)
    """In the place of `model.sliding_window`; 0 for none."""
    rope_theta: PositiveFloat | None = None
    """In the place of `model.rope_theta`."""
    value_embedding: bool = False
    """Add a learned row for each token to the attention's values."""
    scale_rope: bool = True
    """If false, `model.rope_scaling` leaves this layer alone."""

    @property
    def is_plugin(self) -> bool:
        return self.mixer not in (None, "attention", "gated_delta", "mamba", "none")


class TransformerConfig(ArchitectureConfig):
    """A decoder: Llama's by default, with options that give GPT-2's, Qwen's, Gemma's and more."""

    architecture: Literal["transformer"] = "transformer"
    """The family of model."""
    n_layer: PositiveInt = 4
    """Number of blocks."""
    n_embd: PositiveInt = 384
    """Width of the residual stream."""
    n_head: PositiveInt = 6
    """Number of query heads."""
    n_kv_head: PositiveInt = Field(default_factory=lambda keys: keys["n_head"])
    """Number of key and value heads, a divisor of `n_head`; by default `n_head`."""
    head_dim: PositiveInt = Field(default_factory=lambda keys: keys["n_embd"] // keys["n_head"])
    """Width of a head, even under rotary positions; by default `n_embd` / `n_head`."""
    intermediate_size: PositiveInt = Field(default_factory=lambda keys: 4 * keys["n_embd"])
    """Hidden width of the feed-forward layers; by default 4 * `n_embd`."""
    activation: Literal["swiglu", "geglu", "gelu", "gelu_tanh", "relu", "relu2"] = "swiglu"
    """Feed-forward activation. The first two have a gate matrix; `relu2` is the ReLU squared."""
    norm: Literal["rms", "layer"] = "rms"
    """RMS norm or layer norm."""
    norm_eps: PositiveFloat = 1e-6
    """Added to the mean square or variance in each norm."""
    norm_placement: Literal["pre", "post", "both"] = "pre"
    """Norm each residual branch's input, its output (as OLMo 2 does), or both (as Gemma does)."""
    position: Literal["rope", "learned", "none"] = "rope"
    """Rotary positions, a learned table added to the embeddings, or no position code."""
    max_positions: PositiveInt | None = None
    """Rows of a learned position table, by default `training.block_size`; an export's context."""
    rope_theta: PositiveFloat = 500_000.0
    """Base of the rotary frequencies."""
    rope_scaling: RopeScalingConfig | None = None
    """Stretches rotary positions over a longer context."""
    rope_fraction: float = Field(default=1.0, gt=0, le=1)
    """The share of each head that is rotated, from its first element on."""
    bias: bool = False
    """Give the blocks' projections and the layer norms a bias, as GPT-2 does."""
    qkv_bias: bool = False
    """Give the query, key and value projections a bias, even without `bias`."""
    qk_norm: Literal["all_heads"] | bool = False
    """Apply an RMS norm to queries and keys before rotation: to each head, or over `all_heads`."""
    attention_gate: bool = False
    """Multiply the heads' outputs by a sigmoid of one more projection of the input."""
    attention_scale: PositiveFloat | None = None
    """Multiplies the products of queries and keys; by default 1 / sqrt(`head_dim`)."""
    embedding_scale: PositiveFloat = 1.0
    """Multiplies the token embeddings."""
    residual_scale: PositiveFloat = 1.0
    """Multiplies each branch's output as it joins the residual stream."""
    logit_divisor: PositiveFloat = 1.0
    """Divides the logits."""
    logit_cap: PositiveFloat | None = None
    """Bounds the logits softly, as cap * tanh(logits / cap)."""
    tie_word_embeddings: bool = False
    """Use the embedding matrix as the output head."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout rate of the embeddings and of each attention and feed-forward output."""
    attention_dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout rate of the attention weights."""
    sliding_window: Span | None = None
    """A token attends to this many tokens at most, itself included."""
    layers: tuple[LayerConfig, ...] = ()
    """A pattern of layers that differ, repeated from the bottom up to `n_layer`."""
    mla: MlaConfig | None = None
    """Makes attention multi-head latent attention, as DeepSeek's is."""
    gated_delta: GatedDeltaConfig = GatedDeltaConfig()
    """The mixer of the layers whose `mixer` is `gated_delta`."""
    dre: DreConfig = DreConfig()
    """Lets tokens skip blocks."""
    moe: MoeConfig = MoeConfig()
    """Replaces feed-forward layers with mixtures of experts."""

    @property
    def expert_size(self) -> int:
        return self.moe.intermediate_size or self.intermediate_size

    @property
    def rotated_width(self) -> int:
        return self.mla.rope_dim if self.mla else int(self.head_dim * self.rope_fraction)

    def layer(self, index: int) -> LayerConfig:
        """With `mixer`, `feed_forward` and `sliding_window` filled in."""
        own = self.layers[index % len(self.layers)] if self.layers else LayerConfig()
        mixer = own.mixer or self._default_mixer(index)
        defaults = {
            "mixer": mixer,
            "feed_forward": self.architecture == "transformer" or mixer in ("attention", "none"),
            "sliding_window": self.sliding_window,
        }
        return own.model_copy(update={k: v for k, v in defaults.items() if getattr(own, k) is None})

    def kinds_of_layer(self) -> list[LayerConfig]:
        """Every result of `layer`, without going through a deep model."""
        return [self.layer(index) for index in range(len(self.layers) or 1)]

    def _default_mixer(self, index: int) -> str:
        return "attention"

    def broken_rules(self) -> Iterator[str]:
        yield from self._broken_layer_rules()
        if any(layer.mixer == "attention" for layer in self.kinds_of_layer()):
            yield from self._broken_attention_rules()

    def _broken_layer_rules(self) -> Iterator[str]:
        if len(self.layers) > self.n_layer:
            yield f"model.layers has {len(self.layers)} entries, but model.n_layer = {self.n_layer}"
        for index, own in enumerate(self.layers):
            layer, name = self.layer(index), f"model.layers[{index}]"
            if layer.mixer == "mamba" and self.architecture != "mamba":
                yield f'{name}.mixer = "mamba" needs model.architecture = "mamba"'
            if layer.mixer == "none" and not layer.feed_forward:
                yield f"{name} has neither a mixer nor a feed-forward layer"
            if own.options and not layer.is_plugin:
                yield f"{name}.options needs a plug-in as {name}.mixer"
            if own.value_embedding and layer.mixer != "attention":
                yield f'{name}.value_embedding needs {name}.mixer = "attention"'
            if layer.mixer != "attention":
                if own.sliding_window or own.rope_theta or not own.scale_rope:
                    yield (
                        f"{name}.sliding_window, rope_theta and scale_rope need "
                        f'{name}.mixer = "attention"'
                    )
                if self.dre.enabled:
                    yield f'model.dre.enabled needs {name}.mixer = "attention"'
            elif own.rope_theta and self.position != "rope":
                yield f'{name}.rope_theta needs model.position = "rope"'
            elif not own.scale_rope and not self.rope_scaling:
                yield f"{name}.scale_rope = false needs model.rope_scaling"

    def _broken_attention_rules(self) -> Iterator[str]:
        if self.n_head % self.n_kv_head:
            yield f"model.n_kv_head = {self.n_kv_head} must divide model.n_head = {self.n_head}"
        derived = "head_dim" not in self.model_fields_set
        if derived and self.n_embd % self.n_head:
            yield (
                f"model.n_head = {self.n_head} must divide model.n_embd = {self.n_embd}, "
                "unless model.head_dim is set"
            )
        elif self.mla and (faults := list(self._broken_latent_rules(self.mla))):
            yield from faults
        elif self.position == "rope":
            yield from self._broken_rotary_rules(derived)

    def _broken_latent_rules(self, mla: MlaConfig) -> Iterator[str]:
        needed = {"position": "rope", "rope_fraction": 1, "n_kv_head": self.n_head}
        needed |= dict.fromkeys(("bias", "qkv_bias", "qk_norm", "attention_gate"), False)
        for key, value in needed.items():
            if getattr(self, key) != value:
                yield f"model.mla needs model.{key} = {json.dumps(value)}"
        if any(layer.value_embedding for layer in self.layers):
            yield "model.mla does not go with a value_embedding in model.layers"
        head = f"model.head_dim = {self.head_dim}"
        if mla.rope_dim % 2 or mla.rope_dim >= self.head_dim:
            yield f"model.mla.rope_dim = {mla.rope_dim} must be even, and below {head}"
        if mla.value_dim > self.head_dim:
            yield f"model.mla.value_dim = {mla.value_dim} must not exceed {head}"

    def _broken_rotary_rules(self, derived: bool) -> Iterator[str]:
        scaling = self.rope_scaling
        if self.rotated_width % 2 or not self.rotated_width:
            size = f"model.head_dim = {self.head_dim}"
            if derived:
                size += f" (model.n_embd = {self.n_embd} over model.n_head = {self.n_head})"
            if self.rope_fraction < 1:
                size += f" times model.rope_fraction = {self.rope_fraction}"
            yield f'{size} must be even under model.position = "rope"'
        elif scaling:
            yield from scaling.broken_rules_for(self.rotated_width)
        if scaling and scaling.rope_type == "longrope" and self.dre.enabled:
            yield 'model.rope_scaling.rope_type = "longrope" does not go with model.dre.enabled'
        if scaling and scaling.rope_type == "yarn":
            for theta in {one.rope_theta or self.rope_theta for one in self.kinds_of_layer()}:
                if theta <= 1:
                    yield f'model.rope_theta = {theta} must exceed 1 under rope_type = "yarn"'

    def broken_rules_with(self, training: TrainingConfig) -> Iterator[str]:
        """The routers' rules, which also hold for the architectures that inherit their keys."""
        for name, table in (("dre", self.dre), ("moe", self.moe)):
            if not table.enabled:
                continue
            if table.every > self.n_layer:
                yield (
                    f"model.{name}.every = {table.every} must not exceed "
                    f"model.n_layer = {self.n_layer}"
                )
            yield from table.broken_rules_with(training)
        yield from self.moe.broken_rules_with_depth(self.n_layer)
        if self.dre.enabled and self.architecture != "transformer":
            yield 'model.dre.enabled needs model.architecture = "transformer"'
        if self.moe.enabled and not any(one.feed_forward for one in self.kinds_of_layer()):
            yield (
                "model.moe.enabled needs feed-forward layers, which model.layers must add under "
                f'model.architecture = "{self.architecture}"'
            )
        if self.moe.enabled and self.activation == "geglu":
            yield 'model.moe.enabled does not go with model.activation = "geglu"'
        if self.moe.enabled and self.bias:
            yield "model.moe.enabled does not go with model.bias: experts have no biases"
        if self.dre.fading_steps and self.kernels.attention in ("pallas", "cudnn"):
            yield (
                f"model.dre.warmup_steps = {self.dre.warmup_steps} needs a bias on the keys, "
                f'which model.kernels.attention = "{self.kernels.attention}" does not take'
            )
