"""Llama 3 8B's sizes on rows of 4,096 tokens, with the weights cut over all devices.

It takes 8 H100s, a v6e-64 or a v5e-256 as it stands; `ultrajax plan` checks any other.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.extends = "llama1b.py"
    config.model = {
        "n_layer": 32,
        "n_embd": 4096,
        "intermediate_size": 14_336,
        "tie_word_embeddings": False,
    }
    config.training = {"rows_per_step": 256, "batch_size": 1, "recompute": "full"}
    config.parallel = {"fsdp": {"enabled": True}}
    return config
