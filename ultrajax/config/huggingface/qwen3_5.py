"""Qwen3.5: Gated DeltaNet in most layers, and gated attention in the others."""

import dataclasses

from ultrajax.config.huggingface import experts, llama
from ultrajax.config.huggingface.family import Family, Key, Rule, Table, layer_types
from ultrajax.config.huggingface.rope import rope
from ultrajax.config.huggingface.rows import (
    CONVOLUTION,
    ZERO_CENTRED,
    Row,
    decoder,
    head_by_head,
    linear,
    under,
)
from ultrajax.config.transformer import TransformerConfig

_LINEAR, _FULL = "linear_attention", "full_attention"
_DELTA_ROWS = under(
    "linear_attn.",
    "mixer.",
    *linear("in_proj_qkv", "query", "key", "value"),
    *linear("conv1d", "query_conv", "key_conv", "value_conv", form=CONVOLUTION),
    *linear("in_proj_z", "gate"),
    *linear("in_proj_a", "step"),
    *linear("in_proj_b", "beta"),
    Row("dt_bias", ("step_bias",)),
    Row("A_log", ("log_decay_rate",)),
    Row("norm.weight", ("norm_gain",)),
    *linear("out_proj", "output"),
)


def _read_mixers(theirs: Table) -> Table:
    every, layers = theirs["full_attention_interval"], range(theirs["num_hidden_layers"])
    are_linear = layer_types(theirs, {_LINEAR: True, _FULL: False})
    are_linear = are_linear or [(index + 1) % every > 0 for index in layers]
    return {"layers": [{"mixer": "gated_delta"} if one else {} for one in are_linear]}


def _write_mixers(ours: Table) -> Table:
    kinds = [_LINEAR if layer["mixer"] == "gated_delta" else _FULL for layer in ours["layers"]]
    return {"layer_types": kinds}


def _tensors(model: TransformerConfig) -> list[Row]:
    _, _, *attention = llama.attention(gains=ZERO_CENTRED)  # without the queries' weight and bias
    queries_and_gates = "attention.query", "attention.gate"
    return decoder(
        *llama.pre_norms(ZERO_CENTRED),
        *linear("self_attn.q_proj", *queries_and_gates, form=head_by_head(model.n_head)),
        *attention,
        *_DELTA_ROWS,
        *llama.feed_forward(),
        *experts.rows(),
        *experts.QWEN_SHARED_ROWS,
        gains=ZERO_CENTRED,
    )


_KEYS = (
    llama.SWIGLU,
    Key("linear_num_key_heads", "gated_delta.key_heads", 16),
    Key("linear_num_value_heads", "gated_delta.value_heads", 32),
    Key("linear_key_head_dim", "gated_delta.key_dim", 128),
    Key("linear_value_head_dim", "gated_delta.value_dim", 128),
    Key("linear_conv_kernel_dim", "gated_delta.d_conv", 4),
)

QWEN3_5 = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    keys=(
        *llama.sizes(vocab=248320, heads=16, kv_heads=4, head_dim=256, hidden=12288, context=32768),
        *_KEYS,
    ),
    defaults={"full_attention_interval": 4},
    implied={"architecture": "transformer", "qk_norm": True, "attention_gate": True},
    required={"attention_bias": False, "attn_output_gate": True},
    # Its rotary code has three axes for images. In text, all three count the tokens.
    rules=(rope(fraction=0.25), Rule(_read_mixers, _write_mixers)),
    tensors=_tensors,
    wrappers=("qwen3_5",),
)

_MOE_SIZES = llama.sizes(
    vocab=248320,
    width=2048,
    layers=40,
    heads=16,
    kv_heads=2,
    head_dim=256,
    hidden=512,
    context=32768,
)

QWEN3_5_MOE = dataclasses.replace(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    class_name="Qwen3_5MoeForCausalLM",
    keys=(*_MOE_SIZES, *_KEYS, *experts.sizes("num_experts", 256, top_k=8, hidden=512)),
    defaults=QWEN3_5.defaults | {"shared_expert_intermediate_size": 512},
    implied=QWEN3_5.implied | experts.ROUTER | {"moe.norm_topk_prob": True},
    rules=(*QWEN3_5.rules, experts.QWEN_SHARED),
    wrappers=("qwen3_5_moe",),
)
