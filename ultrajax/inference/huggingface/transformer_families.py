"""Llama, Qwen2, Qwen3 and GPT-2."""

from ultrajax.config.rope import SCALING_KEYS
from ultrajax.errors import InputError
from ultrajax.inference.huggingface.family import HEAD, Family, Key, Rule, Table, unsupported
from ultrajax.inference.huggingface.tensors import SAME, Row, linear, norm, under

_SCALING = ("rope_type", "factor", *SCALING_KEYS["llama3"])
_BLOCK = "blocks.transformer."


def _read_rope(theirs: Table) -> Table:
    """transformers 4 has `rope_theta` and `rope_scaling`; 5 joins them in `rope_parameters`."""
    name = "rope_scaling" if theirs.get("rope_scaling") else "rope_parameters"
    given = theirs.get(name) or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise InputError(f"{name} must be one table for all layers")
    rope = theirs | given
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise InputError(unsupported(f"{name}.rope_type", kind, "default", "llama3"))
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise InputError(unsupported("partial_rotary_factor", rope["partial_rotary_factor"], 1))
    scaling = {key: rope.get(key) for key in _SCALING} | {"rope_type": kind}
    return {
        "rope_theta": rope.get("rope_theta") or 10_000.0,
        "rope_scaling": scaling if kind == "llama3" else None,
    }


def _write_rope(ours: Table) -> Table:
    theta = {"rope_theta": ours["rope_theta"]}
    scaling = {key: ours.get(f"rope_scaling.{key}") for key in _SCALING}
    if scaling["rope_type"] is None:
        return theta | {"rope_parameters": theta | {"rope_type": "default"}}
    return theta | {"rope_scaling": scaling, "rope_parameters": theta | scaling}


def _read_window(theirs: Table) -> Table:
    """Qwen can give a window to some of its layers."""
    window = theirs.get("sliding_window", 4096) if theirs.get("use_sliding_window") else None
    if window is None:
        return {}
    if kinds := theirs.get("layer_types"):
        slides = [kind == "sliding_attention" for kind in kinds]
    else:
        first = theirs.get("max_window_layers", 28)
        slides = [index >= first for index in range(theirs["num_hidden_layers"])]
    if len(set(slides)) > 1:
        return {"layers": [{"sliding_window": window if one else 0} for one in slides]}
    return {"sliding_window": window} if any(slides) else {}


def _write_window(ours: Table) -> Table:
    windows = [layer["sliding_window"] for layer in ours["layers"]]
    windows = windows or [ours["sliding_window"]] * ours["n_layer"]
    window = next(filter(None, windows), None)
    return {
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "max_window_layers": ours["n_layer"] if window is None else windows.index(window),
        "layer_types": ["sliding_attention" if one else "full_attention" for one in windows],
    }


def _require_whole_heads(theirs: Table) -> Table:
    """transformers refuses such a Llama even if it has a `head_dim`."""
    if theirs["num_attention_heads"] and theirs["hidden_size"] % theirs["num_attention_heads"]:
        raise InputError("num_attention_heads must divide hidden_size")
    return {}


_ROPE = Rule(_read_rope, _write_rope)
_WINDOW = Rule(_read_window, _write_window)

_LLAMA_KEYS = (
    Key("hidden_size", "n_embd", 4096),
    Key("num_hidden_layers", "n_layer", 32),
    Key("num_attention_heads", "n_head", 32),
    Key("hidden_act", "activation", "silu", {"silu": "swiglu", "swish": "swiglu"}),
    Key("rms_norm_eps", "norm_eps", 1e-6),
    Key("tie_word_embeddings", "tie_word_embeddings", False),
    Key("attention_dropout", "attention_dropout", 0.0),
)
_QWEN_KEYS = (
    *_LLAMA_KEYS,
    Key("vocab_size", "vocab_size", 151936),
    Key("intermediate_size", "intermediate_size", 22016),
    Key("num_key_value_heads", "n_kv_head", 32),
    Key("max_position_embeddings", "max_positions", 32768),
)
_LLAMA_TENSORS = (
    Row("model.embed_tokens.weight", ("embedding",)),
    *under(
        "model.layers.{}.",
        _BLOCK,
        *norm("input_layernorm", "attention_norm"),
        *linear("self_attn.q_proj", "attention.query"),
        *linear("self_attn.k_proj", "attention.key"),
        *linear("self_attn.v_proj", "attention.value"),
        *linear("self_attn.o_proj", "attention.output"),
        *norm("self_attn.q_norm", "attention.query_norm"),
        *norm("self_attn.k_norm", "attention.key_norm"),
        *norm("post_attention_layernorm", "feed_forward_norm"),
        *linear("mlp.gate_proj", "feed_forward.gate"),
        *linear("mlp.up_proj", "feed_forward.up"),
        *linear("mlp.down_proj", "feed_forward.down"),
    ),
    *norm("model.norm", "final_norm"),
    Row(HEAD, ("output",)),
)

LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    keys=(
        *_LLAMA_KEYS,
        Key("vocab_size", "vocab_size", 32000),
        Key("intermediate_size", "intermediate_size", 11008),
        Key("num_key_value_heads", "n_kv_head", None),
        Key("head_dim", "head_dim", None),
        Key("max_position_embeddings", "max_positions", 2048),
        Key("attention_bias", "bias", False),
        Key("mlp_bias", "bias", False),
    ),
    implied={"architecture": "transformer"},
    required={},
    rules=(_ROPE, Rule(_require_whole_heads, lambda _: {})),
    tensors=_LLAMA_TENSORS,
)

QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    keys=(*_QWEN_KEYS, Key("head_dim", "head_dim", None)),
    implied={"architecture": "transformer", "qkv_bias": True},
    required={},
    rules=(_ROPE, _WINDOW),
    tensors=_LLAMA_TENSORS,
)

QWEN3 = Family(
    "qwen3",
    "Qwen3ForCausalLM",
    keys=(*_QWEN_KEYS, Key("head_dim", "head_dim", 128)),
    implied={"architecture": "transformer", "qk_norm": True},
    required={"attention_bias": False},
    rules=(_ROPE, _WINDOW),
    tensors=_LLAMA_TENSORS,
)

GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    keys=(
        Key("vocab_size", "vocab_size", 50257),
        Key("n_positions", "max_positions", 1024),
        Key("n_embd", "n_embd", 768),
        Key("n_layer", "n_layer", 12),
        Key("n_head", "n_head", 12),
        Key("n_inner", "intermediate_size", None),
        Key(
            "activation_function",
            "activation",
            "gelu_new",
            dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh")
            | {"gelu": "gelu", "relu": "relu"},
        ),
        Key("layer_norm_epsilon", "norm_eps", 1e-5),
        Key("tie_word_embeddings", "tie_word_embeddings", True),
        Key("resid_pdrop", "dropout", 0.1),
        Key("attn_pdrop", "attention_dropout", 0.1),
    ),
    implied={"architecture": "transformer", "norm": "layer", "position": "learned", "bias": True},
    required={
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    },
    rules=(Rule(lambda _: {}, lambda ours: {"embd_pdrop": ours["dropout"]}),),
    tensors=(
        Row("transformer.wte.weight", ("embedding",)),
        Row("transformer.wpe.weight", ("position_table",)),
        *under(
            "transformer.h.{}.",
            _BLOCK,
            *norm("ln_1", "attention_norm"),
            *linear(
                "attn.c_attn", "attention.query", "attention.key", "attention.value", form=SAME
            ),
            *linear("attn.c_proj", "attention.output", form=SAME),
            *norm("ln_2", "feed_forward_norm"),
            *linear("mlp.c_fc", "feed_forward.up", form=SAME),
            *linear("mlp.c_proj", "feed_forward.down", form=SAME),
        ),
        *norm("transformer.ln_f", "final_norm"),
        Row(HEAD, ("output",)),
    ),
)
