"""The specs that a `model` table stands for."""

import json
import math

from ultrajax.config.dragon import DragonConfig
from ultrajax.config.mamba import MambaConfig
from ultrajax.config.mamba_mixer import MAMBA1
from ultrajax.config.model import has_position_table
from ultrajax.config.transformer import LayerConfig, TransformerConfig
from ultrajax.models.initializers import INIT_STD
from ultrajax.models.spec import (
    AttentionSpec,
    ExpertsSpec,
    FeedForwardSpec,
    GatedDeltaSpec,
    LayerSpec,
    MambaSpec,
    MixerSpec,
    ModelSpec,
    NormSpec,
    PluginSpec,
    RotarySpec,
    SkipSpec,
)


def model_spec(config: TransformerConfig, vocab_size: int) -> ModelSpec:
    return ModelSpec(
        vocab_size,
        config.n_embd,
        layers=tuple(_layer(config, index, vocab_size) for index in range(config.n_layer)),
        final_norm=_norm(config, attends=False),
        tied=config.tie_word_embeddings,
        max_positions=config.max_positions if has_position_table(config) else None,
        dropout=config.dropout,
        loss_backend=config.backend("cross_entropy"),
        embedding_scale=config.embedding_scale,
        logit_divisor=config.logit_divisor,
        logit_cap=config.logit_cap,
    )


def mamba_spec(config: MambaConfig | DragonConfig, axis: str | None = "inner") -> MambaSpec:
    op = "selective_scan" if config.memory_system == MAMBA1 else "ssd"
    by_token = getattr(config.kernels, op) == "auto" and not config.mamba.use_fast_path
    backend = "reference" if by_token else config.backend(op)
    return MambaSpec(
        config.memory_system, config.mamba, axis, backend, config.backend("causal_conv")
    )


def _layer(config: TransformerConfig, index: int, vocab_size: int) -> LayerSpec:
    layer = config.layer(index)
    feed_forward: FeedForwardSpec | ExpertsSpec | None = None
    if layer.feed_forward:
        dense = _feed_forward(config, config.intermediate_size)
        feed_forward = _experts(config) if config.moe.applies_to(index) else dense
    skip = SkipSpec(config.dre, config.n_layer) if config.dre.applies_to(index) else None
    prefix = "routed_" * bool(skip) + "valued_" * layer.value_embedding
    return LayerSpec(
        prefix + _stack_name(config, layer, isinstance(feed_forward, ExpertsSpec)),
        _mixer(config, layer, vocab_size),
        feed_forward,
        _norm(config, attends=layer.mixer == "attention"),
        config.dropout,
        skip,
        pre_norm=config.norm_placement != "post",
        post_norm=config.norm_placement != "pre",
        residual_scale=config.residual_scale,
    )


def _stack_name(config: TransformerConfig, layer: LayerConfig, has_experts: bool) -> str:
    """Checkpoints hold these names."""
    if layer.mixer == "attention" and layer.feed_forward:
        return "experts" if has_experts else "transformer"
    parts = [] if layer.mixer == "none" else [str(layer.mixer)]
    if layer.is_plugin:
        # Other options may mean other shapes, so each set of them has its own stack.
        options = [other.options for other in config.layers if other.mixer == layer.mixer]
        parts.append(str(options.index(layer.options)))
    if layer.feed_forward:
        parts.append("moe" if has_experts else "mlp")
    return "_".join(parts)


def _mixer(config: TransformerConfig, layer: LayerConfig, vocab_size: int) -> MixerSpec | None:
    if layer.is_plugin:
        return PluginSpec(str(layer.mixer), json.dumps(layer.options, sort_keys=True))
    if layer.mixer == "none":
        return None
    if layer.mixer == "mamba":
        assert isinstance(config, MambaConfig)
        return mamba_spec(config)
    if layer.mixer == "gated_delta":
        backends = config.backend("gated_delta"), config.backend("causal_conv")
        return GatedDeltaSpec(config.gated_delta, config.norm_eps, *backends)
    scaling = config.rope_scaling if layer.scale_rope else None
    rotary = RotarySpec(layer.rope_theta or config.rope_theta, config.rotated_width, scaling)
    return AttentionSpec(
        config.n_head,
        config.n_kv_head,
        config.head_dim,
        rotary=rotary if config.position == "rope" else None,
        window=layer.sliding_window or None,
        qk_norm=NormSpec(config.norm_eps) if config.qk_norm else None,
        norms_all_heads=config.qk_norm == "all_heads",
        scale=config.attention_scale,
        gated=config.attention_gate,
        latent=config.mla,
        value_rows=vocab_size if layer.value_embedding else 0,
        qkv_bias=config.bias or config.qkv_bias,
        output_bias=config.bias,
        dropout=config.attention_dropout,
        backend=config.backend("attention"),
    )


def _norm(config: TransformerConfig, attends: bool) -> NormSpec:
    """In a Mamba model, `model.norm` holds for the attention layers alone."""
    center = config.norm == "layer" and (attends or config.architecture == "transformer")
    return NormSpec(config.norm_eps, center, center and config.bias, config.backend("rms_norm"))


def _feed_forward(config: TransformerConfig, hidden: int, op: str = "") -> FeedForwardSpec:
    op = op or ("swiglu" if config.activation == "swiglu" else "mlp")
    output_std = INIT_STD / math.sqrt(2 * config.n_layer)
    return FeedForwardSpec(hidden, config.activation, output_std, config.bias, config.backend(op))


def _experts(config: TransformerConfig) -> ExpertsSpec:
    moe, shared = config.moe, config.moe.shared_intermediate_size
    layers = (
        i for i in range(config.n_layer) if moe.applies_to(i) and config.layer(i).feed_forward
    )
    return ExpertsSpec(
        moe,
        _feed_forward(config, config.expert_size, "experts"),
        _feed_forward(config, shared) if shared else None,
        len(list(layers)),
        config.n_layer,
    )
