"""Transformers with experts: Mixtral, Qwen2-MoE, Qwen3-MoE and GLM-4.5."""

from collections.abc import Sequence

from ultrajax.config.huggingface import llama
from ultrajax.config.huggingface.family import Family, Key, Rule, Table
from ultrajax.config.huggingface.rope import rope
from ultrajax.config.huggingface.rows import TRANSPOSED, Row, decoder, under

# As in transformers by default, tuning adds no loss for the router, and leaves its bias alone.
ROUTER = {
    "moe.enabled": True,
    "moe.load_balance_weight": 0.0,
    "moe.z_loss_weight": 0.0,
}
SIGMOID_ROUTER = ROUTER | {
    "moe.scoring": "sigmoid",
    "moe.bias_update_rate": 0.0,
    "moe.gate_shared": False,
}
_TRANSFORMER = {"architecture": "transformer"}


def sizes(count_key: str, count: int, top_k: int, hidden: int) -> tuple[Key, ...]:
    """With a class's defaults."""
    return (
        Key(count_key, "moe.num_experts", count),
        Key("num_experts_per_tok", "moe.top_k", top_k),
        Key("moe_intermediate_size", "moe.intermediate_size", hidden),
    )


def sigmoid_keys(groups: int = 1, chosen: int = 1, scale: float = 1.0) -> tuple[Key, ...]:
    return (
        Key("n_group", "moe.n_group", groups),
        Key("topk_group", "moe.topk_group", chosen),
        Key("routed_scaling_factor", "moe.routed_scaling_factor", scale),
        Key("norm_topk_prob", "moe.norm_topk_prob", True),
    )


def rows(
    name: str = "mlp.", matrices: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
) -> list[Row]:
    each = zip(matrices, ("gate", "up", "down"), strict=True)
    return under(
        name,
        "feed_forward.",
        Row("gate.weight", ("router",), TRANSPOSED),
        Row("gate.e_score_correction_bias", ("choice_bias",)),
        *(Row(f"experts.{{}}.{theirs}.weight", (ours,), TRANSPOSED) for theirs, ours in each),
    )


def _dense_layers(ours: Table) -> list[int]:
    return [index for index, layer in enumerate(ours["layers"]) if not layer["experts"]]


def _read_qwen_layers(theirs: Table) -> Table:
    return {
        "moe.every": theirs.get("decoder_sparse_step", 1),
        "moe.dense_layers": theirs.get("mlp_only_layers"),
    }


def _read_qwen_window(theirs: Table) -> Table:
    slides = theirs.get("use_sliding_window")
    return {"sliding_window": theirs.get("sliding_window", 4096) if slides else None}


def _write_qwen_window(ours: Table) -> Table:
    window = ours["sliding_window"]
    return {"use_sliding_window": bool(window), "sliding_window": window}


def _read_shared_and_dense(theirs: Table) -> Table:
    shared = theirs["n_shared_experts"] * theirs["moe_intermediate_size"]
    dense = list(range(min(theirs["first_k_dense_replace"], theirs["num_hidden_layers"])))
    return {"moe.shared_intermediate_size": shared, "moe.dense_layers": dense}


def _write_shared_and_dense(ours: Table) -> Table:
    shared = ours["moe.shared_intermediate_size"] // ours["moe.intermediate_size"]
    return {"n_shared_experts": shared or 1, "first_k_dense_replace": len(_dense_layers(ours))}


SHARED_AND_FIRST_DENSE = Rule(_read_shared_and_dense, _write_shared_and_dense)
QWEN_SHARED = Rule(  # These classes always have a shared expert.
    lambda theirs: {"moe.shared_intermediate_size": theirs["shared_expert_intermediate_size"]},
    lambda ours: {"shared_expert_intermediate_size": ours["moe.shared_intermediate_size"] or 1},
)
QWEN_SHARED_ROWS = (
    *llama.feed_forward("mlp.shared_expert.", "feed_forward.shared."),
    Row("mlp.shared_expert_gate.weight", ("feed_forward.shared_gate",), TRANSPOSED),
)
_QWEN_LAYERS = Rule(_read_qwen_layers, lambda ours: {"mlp_only_layers": _dense_layers(ours)})
_QWEN_KEYS = (llama.SWIGLU, Key("norm_topk_prob", "moe.norm_topk_prob", False))
_LAYER = (*llama.pre_norms(), *llama.attention(), *llama.feed_forward(), *rows())

MIXTRAL = Family(
    "mixtral",
    "MixtralForCausalLM",
    keys=(
        *llama.sizes(vocab=32000, kv_heads=8, hidden=14336, context=131072, eps=1e-5),
        llama.SWIGLU,
        Key("sliding_window", "sliding_window", None),
        Key("num_local_experts", "moe.num_experts", 8),
        Key("num_experts_per_tok", "moe.top_k", 2),
        Key("intermediate_size", "moe.intermediate_size", 14336),
    ),
    spellings={"num_experts": "num_local_experts"},
    implied=_TRANSFORMER | ROUTER | {"moe.norm_topk_prob": True},
    required={},
    rules=(rope(1e6),),
    tensors=decoder(
        *llama.pre_norms(), *llama.attention(), *rows("block_sparse_moe.", ("w1", "w3", "w2"))
    ),
)

QWEN2_MOE = Family(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    keys=(
        *llama.sizes(
            vocab=151936, width=2048, layers=24, heads=16, kv_heads=16, hidden=5632, context=32768
        ),
        *sizes("num_experts", 60, top_k=4, hidden=1408),
        *_QWEN_KEYS,
        Key("qkv_bias", "qkv_bias", True),
    ),
    defaults={"shared_expert_intermediate_size": 5632},
    implied=_TRANSFORMER | ROUTER,
    required={"use_sliding_window": False},
    rules=(rope(), _QWEN_LAYERS, QWEN_SHARED),
    tensors=decoder(*_LAYER, *QWEN_SHARED_ROWS),
)

QWEN3_MOE = Family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    keys=(
        *llama.sizes(vocab=151936, width=2048, layers=24, kv_heads=4, hidden=6144, context=32768),
        *sizes("num_experts", 128, top_k=8, hidden=768),
        *_QWEN_KEYS,
    ),
    spellings={"num_local_experts": "num_experts"},
    implied=_TRANSFORMER | ROUTER | {"qk_norm": True},
    required={"attention_bias": False},
    rules=(rope(), _QWEN_LAYERS, Rule(_read_qwen_window, _write_qwen_window)),
    tensors=decoder(*_LAYER),
)

GLM4_MOE = Family(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    keys=(
        *llama.sizes(
            vocab=151552, layers=46, heads=96, kv_heads=8, hidden=10944, context=131072, eps=1e-5
        ),
        *sizes("n_routed_experts", 128, top_k=8, hidden=1408),
        *sigmoid_keys(),
        llama.SWIGLU,
        Key("attention_bias", "qkv_bias", False),
        Key("use_qk_norm", "qk_norm", False, {False: False, True: True}),
    ),
    defaults={"n_shared_experts": 1, "first_k_dense_replace": 1},
    spellings={"num_local_experts": "n_routed_experts"},
    implied=_TRANSFORMER | SIGMOID_ROUTER,
    required={},
    rules=(rope(fraction=0.5), SHARED_AND_FIRST_DENSE),
    tensors=decoder(*_LAYER, *llama.feed_forward("mlp.shared_experts.", "feed_forward.shared.")),
)
