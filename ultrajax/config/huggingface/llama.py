"""Llama, whose keys and names most other families share, and Mistral."""

import dataclasses

from ultrajax.config.huggingface import windows
from ultrajax.config.huggingface.family import Family, Key, Rule, Table
from ultrajax.config.huggingface.rope import rope
from ultrajax.config.huggingface.rows import SAME, Form, Row, decoder, linear, norm, under
from ultrajax.errors import InputError

SWIGLU = Key("hidden_act", "activation", "silu", {"silu": "swiglu", "swish": "swiglu"})


def sizes(
    *,
    vocab: int,
    width: int = 4096,
    layers: int = 32,
    heads: int = 32,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    hidden: int,
    context: int,
    eps: float = 1e-6,
    tied: bool = False,
) -> tuple[Key, ...]:
    """The keys that nearly every class has, with that class's defaults."""
    return (
        Key("vocab_size", "vocab_size", vocab),
        Key("hidden_size", "n_embd", width),
        Key("num_hidden_layers", "n_layer", layers),
        Key("num_attention_heads", "n_head", heads),
        Key("num_key_value_heads", "n_kv_head", kv_heads),
        Key("head_dim", "head_dim", head_dim),
        Key("intermediate_size", "intermediate_size", hidden),
        Key("max_position_embeddings", "max_positions", context),
        Key("rms_norm_eps", "norm_eps", eps),
        Key("tie_word_embeddings", "tie_word_embeddings", tied),
        Key("attention_dropout", "attention_dropout", 0.0),
    )


def attention(name: str = "self_attn.", gains: Form = SAME) -> list[Row]:
    return under(
        name,
        "attention.",
        *linear("q_proj", "query"),
        *linear("k_proj", "key"),
        *linear("v_proj", "value"),
        *linear("o_proj", "output"),
        *norm("q_norm", "query_norm", gains),
        *norm("k_norm", "key_norm", gains),
    )


def feed_forward(name: str = "mlp.", module: str = "feed_forward.") -> list[Row]:
    rows = (row for part in ("gate", "up", "down") for row in linear(f"{part}_proj", part))
    return under(name, module, *rows)


def pre_norms(gains: Form = SAME) -> list[Row]:
    """Before a mixer of either kind, and before the feed-forward layer."""
    return [
        *norm("input_layernorm", "attention_norm", gains),
        *norm("input_layernorm", "norm", gains),
        *norm("post_attention_layernorm", "feed_forward_norm", gains),
    ]


def _require_whole_heads(theirs: Table) -> Table:
    """transformers refuses such a model even if it has a `head_dim`."""
    if theirs["num_attention_heads"] and theirs["hidden_size"] % theirs["num_attention_heads"]:
        raise InputError("num_attention_heads must divide hidden_size")
    return {}


def _read_windows(theirs: Table) -> Table:
    return windows.read_windows(theirs["sliding_window"], windows.sliding_layers(theirs) or [True])


WHOLE_HEADS = Rule(_require_whole_heads)
TENSORS = decoder(*pre_norms(), *attention(), *feed_forward())

LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    keys=(
        *sizes(vocab=32000, hidden=11008, context=2048),
        SWIGLU,
        Key("attention_bias", "bias", False),
        Key("mlp_bias", "bias", False),
    ),
    implied={"architecture": "transformer"},
    required={},
    rules=(rope(), WHOLE_HEADS),
    tensors=TENSORS,
)

MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    keys=(*sizes(vocab=32000, kv_heads=8, hidden=14336, context=131072), SWIGLU),
    defaults={"sliding_window": 4096},
    implied={"architecture": "transformer"},
    required={},
    rules=(rope(), Rule(_read_windows, lambda ours: {"sliding_window": ours["sliding_window"]})),
    tensors=TENSORS,
    wrappers=("mistral3",),
)

MINISTRAL = dataclasses.replace(
    MISTRAL,
    model_type="ministral",
    class_name="MinistralForCausalLM",
    rules=(rope(), Rule(_read_windows, windows.write_windows)),
    wrappers=(),
)
