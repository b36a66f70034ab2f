"""DeepSeek-V3 and Moonlight: latent attention, and experts with sigmoid scores."""

import math

from ultrajax.config.huggingface import experts, llama
from ultrajax.config.huggingface.family import Family, Key, Rule, Table
from ultrajax.config.huggingface.rope import rope, yarn_gain
from ultrajax.config.huggingface.rows import Row, decoder, linear, norm, under
from ultrajax.config.transformer import TransformerConfig

_ROPE = rope()


def _read_heads(theirs: Table) -> Table:
    """YaRN's `mscale_all_dim` also scales the elements that are not rotated."""
    ours = _ROPE.read(theirs)
    ours["head_dim"] = theirs["qk_nope_head_dim"] + theirs["qk_rope_head_dim"]
    given = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    if ours["rope_scaling"] and given.get("mscale_all_dim"):
        gain = yarn_gain(ours["rope_scaling"]["factor"], given["mscale_all_dim"])
        ours["attention_scale"] = gain**2 * ours["head_dim"] ** -0.5
    return ours


def _write_heads(ours: Table) -> Table:
    scaling = dict(ours["rope_scaling"] or {})
    gain = math.sqrt(ours["attention_scale"] / ours["head_dim"] ** -0.5)
    if gain != 1 and (step := math.log(scaling.get("factor", 1)) / 10):
        scaling["mscale_all_dim"] = (gain - 1) / step
        if "attention_factor" in scaling:  # DeepSeek's own code derives it from these two
            scaling["mscale"] = (gain * scaling["attention_factor"] - 1) / step
    unrotated = ours["head_dim"] - ours.get("mla.rope_dim", 0)
    theirs = _ROPE.write(ours | {"rope_scaling": scaling})
    return theirs | {"qk_nope_head_dim": unrotated, "num_nextn_predict_layers": 0}


def _tensors(model: TransformerConfig) -> list[Row]:
    return decoder(
        *llama.pre_norms(),
        *under(
            "self_attn.",
            "attention.",
            *linear("q_a_proj", "query_down"),
            *norm("q_a_layernorm", "query_latent_norm"),
            *linear("q_b_proj" if model.mla and model.mla.query_rank else "q_proj", "query"),
            *linear("kv_a_proj_with_mqa", "kv_down", "shared_key"),
            *norm("kv_a_layernorm", "kv_latent_norm"),
            *linear("kv_b_proj", "kv_up"),
            *linear("o_proj", "output"),
        ),
        *llama.feed_forward(),
        *experts.rows(),
        *llama.feed_forward("mlp.shared_experts.", "feed_forward.shared."),
    )


_SIZES = llama.sizes(
    vocab=129280, width=7168, layers=61, heads=128, kv_heads=128, hidden=18432, context=4096
)

DEEPSEEK_V3 = Family(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    keys=(
        *(key for key in _SIZES if key.ours != "head_dim"),
        *experts.sizes("n_routed_experts", 256, top_k=8, hidden=2048),
        *experts.sigmoid_keys(groups=8, chosen=4, scale=2.5),
        llama.SWIGLU,
        Key("q_lora_rank", "mla.query_rank", 1536),
        Key("kv_lora_rank", "mla.kv_rank", 512),
        Key("qk_rope_head_dim", "mla.rope_dim", 64),
        Key("v_head_dim", "mla.value_dim", 128),
    ),
    defaults={"qk_nope_head_dim": 128, "n_shared_experts": 1, "first_k_dense_replace": 3},
    spellings={"num_local_experts": "n_routed_experts"},
    implied={"architecture": "transformer"} | experts.SIGMOID_ROUTER,
    required={"attention_bias": False, "rope_interleave": True, "moe_layer_freq": 1}
    | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
    rules=(Rule(_read_heads, _write_heads), experts.SHARED_AND_FIRST_DENSE),
    tensors=_tensors,
)
