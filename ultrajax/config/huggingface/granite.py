"""Granite 4: Mamba-2 or attention in each layer, and then a feed-forward layer or experts."""

from ultrajax.config.huggingface import experts, llama, mamba
from ultrajax.config.huggingface.family import Family, Key, Rule, Table, layer_types
from ultrajax.config.huggingface.rope import rope
from ultrajax.config.huggingface.rows import TRANSPOSED, Row, decoder, linear, under
from ultrajax.config.mamba_mixer import MAMBA2

_MAMBA_KEYS = (
    Key("mamba_n_groups", "mamba.ngroups", 1),
    Key("mamba_d_state", "mamba.d_state", 256),
    Key("mamba_d_conv", "mamba.d_conv", 4),
    Key("mamba_expand", "mamba.expand", 2),
    Key("mamba_conv_bias", "mamba.conv_bias", True),
)
_ROPE = rope()


def _read_mixers(theirs: Table) -> Table:
    mixers = layer_types(theirs, mamba.MIXERS) or ["mamba"]
    if "mamba" not in mixers:
        return {"architecture": "transformer"}
    return {key.ours: theirs.get(key.theirs, key.default) for key in _MAMBA_KEYS} | {
        "architecture": "mamba",
        "sequence_kernel": MAMBA2,
        "mamba.headdim": theirs["mamba_expand"] * theirs["hidden_size"] // theirs["mamba_n_heads"],
        "mamba.norm_eps": theirs["rms_norm_eps"],
        "layers": [{"mixer": mixer, "feed_forward": True} for mixer in mixers],
    }


def _write_mixers(ours: Table) -> Table:
    kinds = ["mamba" if one["mixer"] == "mamba" else "attention" for one in ours["layers"]]
    if "mamba" not in kinds:  # The class checks the sizes of a mixer that it does not use.
        return {"layer_types": kinds, "mamba_n_heads": 1}
    return {key.theirs: ours[key.ours] for key in _MAMBA_KEYS} | {
        "layer_types": kinds,
        "mamba_n_heads": ours["mamba.d_inner"] // ours["mamba.headdim"],
        "mamba_d_head": ours["mamba.headdim"],
    }


def _read_feed_forward(theirs: Table) -> Table:
    if not theirs["num_local_experts"]:
        return {"intermediate_size": theirs["shared_intermediate_size"]}
    return experts.ROUTER | {
        "moe.num_experts": theirs["num_local_experts"],
        "moe.top_k": theirs["num_experts_per_tok"],
        "moe.norm_topk_prob": True,
        "moe.shared_intermediate_size": theirs["shared_intermediate_size"],
        "moe.gate_shared": False,
    }


def _write_feed_forward(ours: Table) -> Table:
    if not ours["moe.enabled"]:
        none = {"num_local_experts": 0, "num_experts_per_tok": 0}
        return none | {"shared_intermediate_size": ours["intermediate_size"]}
    return {
        "num_local_experts": ours["moe.num_experts"],
        "num_experts_per_tok": ours["moe.top_k"],
        "intermediate_size": ours["moe.intermediate_size"],
        "shared_intermediate_size": ours["moe.shared_intermediate_size"] or 1,  # it always has one
    }


def _mlp(module: str) -> list[Row]:
    rows = (*linear("input_linear", "gate", "up"), *linear("output_linear", "down"))
    return under("shared_mlp.", module, *rows)


GRANITE = Family(
    "granitemoehybrid",
    "GraniteMoeHybridForCausalLM",
    keys=(
        *llama.sizes(vocab=32000, hidden=11008, context=2048),
        llama.SWIGLU,
        Key(
            "position_embedding_type",
            "position",
            None,
            {"rope": "rope", "nope": "none", None: "none"},
        ),
        Key("embedding_multiplier", "embedding_scale", 1.0),
        Key("attention_multiplier", "attention_scale", 1.0),
        Key("residual_multiplier", "residual_scale", 1.0),
        Key("logits_scaling", "logit_divisor", 1.0),
    ),
    defaults={"mamba_n_heads": 128, "mamba_expand": 2, "shared_intermediate_size": 1024}
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    spellings={"layers_block_type": "layer_types"},
    implied={},
    required={"attention_bias": False, "mamba_proj_bias": False},
    rules=(
        Rule(
            lambda theirs: (
                _ROPE.read(theirs) if theirs["position_embedding_type"] == "rope" else {}
            ),
            _ROPE.write,
        ),
        Rule(_read_mixers, _write_mixers),
        Rule(_read_feed_forward, _write_feed_forward),
        mamba.NO_STEP_LIMIT,
    ),
    tensors=decoder(
        *llama.pre_norms(),
        *llama.attention(),
        *under("mamba.", "mixer.", *mamba.MAMBA2_ROWS),
        *_mlp("feed_forward."),
        *_mlp("feed_forward.shared."),
        *under(
            "block_sparse_moe.",
            "feed_forward.",
            Row("router.layer.weight", ("router",), TRANSPOSED),
            Row("input_linear.weight", ("gate", "up"), TRANSPOSED),
            Row("output_linear.weight", ("down",), TRANSPOSED),
        ),
    ),
)
