"""Nemotron-H and Nemotron 3: a layer is Mamba-2, attention, a feed-forward layer or experts."""

from ultrajax.config.huggingface import experts, llama, mamba
from ultrajax.config.huggingface.family import Family, Key, Rule, Table, layer_types
from ultrajax.config.huggingface.rows import linear, norm, under
from ultrajax.config.mamba_mixer import MAMBA2

_KINDS = mamba.MIXERS | {"mlp": "mlp", "moe": "moe"}
_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
_LAYERS: dict[str, Table] = {"mamba": {}, "mlp": {"mixer": "none"}, "moe": {"mixer": "none"}}
_LAYERS["attention"] = {"mixer": "attention", "feed_forward": False}
_EXPERT_KEYS = (
    *experts.sizes("n_routed_experts", 8, top_k=2, hidden=7688),
    *experts.sigmoid_keys(),
    Key("moe_shared_expert_intermediate_size", "moe.shared_intermediate_size", 7688),
    Key("moe_latent_size", "moe.latent_size", None),
)


def _read_layers(theirs: Table) -> Table:
    kinds = layer_types(theirs, _KINDS, "layers_block_type")
    kinds = kinds or layer_types(theirs, _LETTERS, "hybrid_override_pattern")
    ours = {"n_layer": len(kinds), "layers": [_LAYERS[kind] for kind in kinds]}
    ours["mamba.d_inner"] = theirs["mamba_num_heads"] * theirs["mamba_head_dim"]
    if "moe" in kinds:
        ours |= experts.SIGMOID_ROUTER
        ours |= {key.ours: theirs.get(key.theirs, key.default) for key in _EXPERT_KEYS}
        ours["moe.dense_layers"] = [index for index, kind in enumerate(kinds) if kind == "mlp"]
    return ours


def _write_layers(ours: Table) -> Table:
    mixers = {"mamba": "M", "attention": "*"}
    letters = (mixers.get(one["mixer"], "E" if one["experts"] else "-") for one in ours["layers"])
    theirs = {"hybrid_override_pattern": "".join(letters), "num_hidden_layers": ours["n_layer"]}
    theirs["mamba_num_heads"] = ours["mamba.d_inner"] // ours["mamba.headdim"]
    if ours["moe.enabled"]:
        theirs |= {key.theirs: ours[key.ours] for key in _EXPERT_KEYS}
        theirs["moe_shared_expert_intermediate_size"] = ours["moe.shared_intermediate_size"] or 1
    return theirs


_SIZES = llama.sizes(vocab=131072, kv_heads=8, head_dim=128, hidden=21504, context=4096)

NEMOTRON_H = Family(
    "nemotron_h",
    "NemotronHForCausalLM",
    keys=(
        *(key for key in _SIZES if key.ours not in ("n_layer", "norm_eps")),
        Key("layer_norm_epsilon", "norm_eps", 1e-5),
        Key("layer_norm_epsilon", "mamba.norm_eps", 1e-5),
        Key("mlp_hidden_act", "activation", "relu2", {"relu2": "relu2"}),
        Key("ssm_state_size", "mamba.d_state", 128),
        Key("mamba_head_dim", "mamba.headdim", 64),
        Key("n_groups", "mamba.ngroups", 8),
        Key("conv_kernel", "mamba.d_conv", 4),
        Key("use_conv_bias", "mamba.conv_bias", True),
    ),
    defaults={"hybrid_override_pattern": "ME*-", "mamba_num_heads": 128},
    spellings={"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel"}
    | {"mamba_conv_bias": "use_conv_bias", "mamba_dt_limit": "time_step_limit"}
    | {"layer_types": "layers_block_type", "num_local_experts": "n_routed_experts"},
    implied={"architecture": "mamba", "sequence_kernel": MAMBA2, "position": "none"},
    required={"use_bias": False, "mlp_bias": False, "attention_bias": False}
    | {"mamba_hidden_act": "silu", "sliding_window": None},
    rules=(Rule(_read_layers, _write_layers), mamba.NO_STEP_LIMIT),
    tensors=mamba.backbone(
        *norm("norm", "attention_norm"),
        *norm("norm", "feed_forward_norm"),
        *under("mixer.", "mixer.", *mamba.MAMBA2_ROWS),
        *llama.attention("mixer."),
        *llama.feed_forward("mixer."),
        *experts.rows("mixer."),
        *llama.feed_forward("mixer.shared_experts.", "feed_forward.shared."),
        *linear("mixer.fc1_latent_proj", "feed_forward.to_latent"),
        *linear("mixer.fc2_latent_proj", "feed_forward.from_latent"),
    ),
)
