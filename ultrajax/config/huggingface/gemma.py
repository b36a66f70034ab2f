"""Gemma 3."""

from ultrajax.config.huggingface import llama
from ultrajax.config.huggingface.family import Family, Key, Rule, Table
from ultrajax.config.huggingface.rows import ZERO_CENTRED, decoder, norm
from ultrajax.config.huggingface.windows import local_and_global


def _read_scales(theirs: Table) -> Table:
    return {
        "embedding_scale": theirs["hidden_size"] ** 0.5,
        "attention_scale": theirs["query_pre_attn_scalar"] ** -0.5,
    }


def _write_scales(ours: Table) -> Table:
    return {"query_pre_attn_scalar": max(round(ours["attention_scale"] ** -2), 1)}


GEMMA3 = Family(
    "gemma3_text",
    "Gemma3ForCausalLM",
    keys=(
        *llama.sizes(
            vocab=262208,
            width=2304,
            layers=26,
            heads=8,
            kv_heads=4,
            head_dim=256,
            hidden=9216,
            context=131072,
            tied=True,
        ),
        Key("hidden_activation", "activation", "gelu_pytorch_tanh", {"gelu_pytorch_tanh": "geglu"}),
        Key("final_logit_softcapping", "logit_cap", None),
    ),
    defaults={"query_pre_attn_scalar": 256},
    implied={"architecture": "transformer", "norm_placement": "both", "qk_norm": True},
    required={
        "attention_bias": False,
        "attn_logit_softcapping": None,
        "use_bidirectional_attention": False,
    },
    rules=(
        Rule(_read_scales, _write_scales),
        local_and_global(6, 1e6, "rope_local_base_freq", 1e4),
        llama.WHOLE_HEADS,
    ),
    tensors=decoder(
        *norm("input_layernorm", "attention_norm", ZERO_CENTRED),
        *llama.attention(gains=ZERO_CENTRED),
        *norm("post_attention_layernorm", "mixer_post_norm", ZERO_CENTRED),
        *norm("pre_feedforward_layernorm", "feed_forward_norm", ZERO_CENTRED),
        *llama.feed_forward(),
        *norm("post_feedforward_layernorm", "feed_forward_post_norm", ZERO_CENTRED),
        gains=ZERO_CENTRED,
    ),
    wrappers=("gemma3",),
)
