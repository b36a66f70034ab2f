"""A tiny config of each family, with the options of its released checkpoints, as they spell them.

A line in RELEASED joins the agreement with transformers, and one in DISTINCT the contract, batched
decoding and the splits. Windows and original contexts are shorter than those tests' rows.
"""

from ultrajax.config.huggingface.reading import describe

IDS = dict(vocab_size=37, bos_token_id=1, eos_token_id=2, pad_token_id=None)
SIZES = dict(hidden_size=16, num_hidden_layers=2, **IDS)
LLAMA = dict(num_attention_heads=4, num_key_value_heads=2, intermediate_size=24, **SIZES)
LLAMA3_ROPE = dict(
    rope_type="llama3",
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=8)
RAMPED = dict(YARN, beta_fast=1.0, beta_slow=0.1)  # so that the ramp spans several frequencies
STRETCHED = dict(LLAMA, head_dim=12, rope_theta=100.0, max_position_embeddings=32)
LONGROPE = dict(type="longrope", short_factor=[1.0, 1.1, 1.5], long_factor=[1.2, 3.0, 9.0])
PHI = dict(LLAMA, hidden_size=32, max_position_embeddings=64, original_max_position_embeddings=8)
SLIDING, FULL = "sliding_attention", "full_attention"
EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=8)
SIGMOID = dict(EXPERTS, n_routed_experts=8, n_group=4, topk_group=2, routed_scaling_factor=2.5)
GRANITE = dict(
    LLAMA,
    embedding_multiplier=12,
    attention_multiplier=0.3,
    residual_multiplier=0.22,
    logits_scaling=6,
    shared_intermediate_size=12,
    tie_word_embeddings=True,
    rms_norm_eps=1e-5,
    mamba_n_heads=4,
    mamba_d_state=4,
    mamba_chunk_size=4,
)
GRANITE_H = dict(GRANITE, layer_types=["mamba", "attention"], position_embedding_type="nope")
GEMMA = dict(
    LLAMA,
    num_hidden_layers=3,
    head_dim=8,
    query_pre_attn_scalar=6,
    sliding_window=4,
    sliding_window_pattern=2,
    rope_theta=1000.0,
    rope_local_base_freq=10.0,
    rope_scaling=dict(rope_type="linear", factor=8.0),
)
QWEN3_5 = dict(
    LLAMA,
    num_hidden_layers=3,
    head_dim=16,
    rms_norm_eps=1e-3,  # A head of 4 values is often near 0, where the norm magnifies rounding.
    full_attention_interval=2,
    attn_output_gate=True,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=6,
    linear_value_head_dim=4,
    rope_parameters=dict(
        rope_type="default",
        rope_theta=100.0,
        partial_rotary_factor=0.25,
        mrope_interleaved=True,
        mrope_section=[1, 1, 0],
    ),
)
NEMOTRON = dict(
    LLAMA,
    num_hidden_layers=4,
    head_dim=6,
    mamba_num_heads=4,
    mamba_head_dim=6,
    ssm_state_size=4,
    n_groups=2,
    chunk_size=4,
)
DEEPSEEK = dict(
    LLAMA,
    **SIGMOID,
    num_key_value_heads=4,
    kv_lora_rank=10,
    qk_nope_head_dim=6,
    qk_rope_head_dim=8,
    v_head_dim=6,
    first_k_dense_replace=1,
    rope_theta=100.0,
    max_position_embeddings=32,
)

RELEASED = {
    "llama3": ("llama", dict(LLAMA, head_dim=8, rope_theta=100.0, rope_scaling=LLAMA3_ROPE)),
    "biased llama": (
        "llama",
        dict(LLAMA, attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    ),
    "qwen2": ("qwen2", dict(LLAMA, use_sliding_window=True, sliding_window=4, max_window_layers=1)),
    "qwen3": ("qwen3", dict(STRETCHED, tie_word_embeddings=True, rope_scaling=YARN)),
    "gpt2": ("gpt2", dict(n_embd=16, n_layer=2, n_head=2, n_positions=32, **IDS)),
    "mamba": ("mamba", dict(SIZES, state_size=4, time_step_rank=3)),
    "mamba2": (
        "mamba2",
        dict(SIZES, state_size=4, head_dim=8, num_heads=4, n_groups=1, chunk_size=4),
    ),
    "grouped mamba2": (
        "mamba2",
        dict(SIZES, state_size=4, head_dim=8, num_heads=4, n_groups=2, use_conv_bias=False),
    ),
    "mistral": ("mistral", dict(LLAMA, head_dim=6, sliding_window=4)),
    "ministral": (
        "ministral",
        dict(
            STRETCHED,
            sliding_window=4,
            layer_types=[FULL, SLIDING],
            rope_scaling=dict(RAMPED, truncate=False, mscale=2.0, mscale_all_dim=0.7),
        ),
    ),
    "phi3": (
        "phi3",
        dict(PHI, partial_rotary_factor=0.75, rope_scaling=LONGROPE, sliding_window=4),
    ),
    "phi3 within its context": (
        "phi3",
        dict(
            PHI,
            partial_rotary_factor=0.75,
            rope_scaling=LONGROPE,
            original_max_position_embeddings=256,
            max_position_embeddings=1024,
            sliding_window=2048,
            tie_word_embeddings=True,
        ),
    ),
    "gemma3": ("gemma3_text", dict(GEMMA, final_logit_softcapping=3.0)),
    "olmo2": ("olmo2", dict(LLAMA, rope_theta=100.0)),
    "olmo3": (
        "olmo3",
        dict(
            STRETCHED,
            rope_theta=5e5,
            sliding_window=4,
            layer_types=[SLIDING, FULL],
            rope_scaling=dict(RAMPED, attention_factor=1.3),
        ),
    ),
    "mixtral": ("mixtral", dict(LLAMA, num_local_experts=4, sliding_window=4)),
    "qwen2_moe": (
        "qwen2_moe",
        dict(
            LLAMA,
            **EXPERTS,
            num_experts=4,
            shared_expert_intermediate_size=12,
            decoder_sparse_step=2,
        ),
    ),
    "qwen3_moe": (
        "qwen3_moe",
        dict(
            STRETCHED,
            **EXPERTS,
            num_experts=12,
            norm_topk_prob=True,
            mlp_only_layers=[0],
            rope_scaling=RAMPED,
        ),
    ),
    "glm4_moe": (
        "glm4_moe",
        dict(LLAMA, **SIGMOID, head_dim=8, attention_bias=True, use_qk_norm=True),
    ),
    "granite": ("granitemoehybrid", dict(GRANITE_H, num_local_experts=4, num_experts_per_tok=2)),
    "dense granite": (
        "granitemoehybrid",
        dict(GRANITE_H, num_local_experts=0, num_experts_per_tok=0),
    ),
    "granite without mamba": (
        "granitemoehybrid",
        dict(
            GRANITE,
            layer_types=["attention"] * 2,
            position_embedding_type="rope",
            num_local_experts=0,
        ),
    ),
    "qwen3_5": ("qwen3_5_text", dict(QWEN3_5, tie_word_embeddings=True)),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        dict(QWEN3_5, **EXPERTS, num_experts=4, shared_expert_intermediate_size=12),
    ),
    "nemotron_h": ("nemotron_h", dict(NEMOTRON, hybrid_override_pattern="M-*-")),
    "nemotron_h with experts": (
        "nemotron_h",
        dict(NEMOTRON, **SIGMOID, hybrid_override_pattern="ME*-")
        | dict(n_group=1, topk_group=1, moe_shared_expert_intermediate_size=20, moe_latent_size=12),
    ),
    "deepseek_v3": (
        "deepseek_v3",
        dict(DEEPSEEK, q_lora_rank=12, rope_scaling=dict(RAMPED, mscale=1.0, mscale_all_dim=1.0)),
    ),
    "moonlight": (
        "deepseek_v3",
        dict(
            DEEPSEEK,
            q_lora_rank=None,
            n_shared_experts=2,
            n_group=1,
            topk_group=1,
            rms_norm_eps=1e-2,
        ),
    ),
}
# The others are made of the same parts.
DISTINCT = ["mistral", "phi3", "gemma3", "olmo2", "olmo3", "qwen3_moe", "granite", "qwen3_5"]
DISTINCT += ["nemotron_h with experts", "deepseek_v3"]


def settings(name):
    """The config.json."""
    model_type, keys = RELEASED[name]
    return {"model_type": model_type} | keys


def our_model(name):
    """The `model` table that it is imported as, for a vocabulary of any size."""
    return describe(settings(name), name).config.model.model_dump(exclude={"vocab_size", "dre"})
