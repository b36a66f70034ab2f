"""Qwen2.5-7B's sizes on rows of 1,024 tokens, with every weight trained on one 80 GB GPU.

Weights, gradients and moments are all bfloat16: 8 bytes a parameter (docs/memory.md).
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.extends = "llama124m.py"
    config.model = {
        "n_layer": 28,
        "n_embd": 3584,
        "n_head": 28,
        "n_kv_head": 4,
        "intermediate_size": 18_944,
        "vocab_size": 152_064,
        "qkv_bias": True,
        "tie_word_embeddings": False,
        "rope_theta": 1_000_000,
        "scan_layers": True,
    }
    config.training = {
        "rows_per_step": 32,
        "batch_size": 4,
        "fuse_micro_batches": False,
        "recompute": "selective",
    }
    config.optimizer = {
        "learning_rate": 1e-4,
        "lr_schedule": {"min_lr": 1e-5},
        "state_dtype": "bfloat16",
        "master_weights": False,
    }
    return config
