"""Qwen3-30B-A3B's sizes on rows of 4,096 tokens: 128 experts, of which a token visits 8.

Each 8 devices share the experts, and FSDP shards the weights over all. It takes 16 H100s as it
stands; `ultrajax plan` checks any other.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.extends = "llama8b.py"
    config.model = {
        "n_layer": 48,
        "n_embd": 2048,
        "n_head": 32,
        "n_kv_head": 4,
        "head_dim": 128,
        "qk_norm": True,
        "intermediate_size": 768,
        "vocab_size": 151_936,
        "rope_theta": 1_000_000,
        "scan_layers": True,
        "moe": {"enabled": True, "num_experts": 128, "top_k": 8},
    }
    config.training = {"rows_per_step": 256, "batch_size": 2}
    config.parallel = {"mode": "auto", "expert": {"size": 8}}
    return config
