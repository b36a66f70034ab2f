"""Mamba-2 1.3B's sizes on rows of 4,096 tokens, for one to eight 80 GB GPUs.

It reads the standard library as bytes, so that it needs no download. The vocabulary has room for
GPT-2's tokenizer: lay your own `dataset` over it.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.dataset = {"type": "python_stdlib", "tokenizer": {"type": "byte"}}
    config.model = {
        "architecture": "mamba",
        "n_layer": 48,
        "n_embd": 2048,
        "vocab_size": 50_304,
        "tie_word_embeddings": True,
        "scan_layers": True,
    }
    config.training = {
        "block_size": 4096,
        "rows_per_step": 8,
        "batch_size": 4,
        "max_iters": 2000,
        "recompute": "full",
    }
    config.optimizer = {
        "learning_rate": 3e-4,
        "weight_decay": 0.1,
        "beta2": 0.95,
        "grad_clip_norm": 1.0,
        "lr_schedule": {"type": "cosine", "warmup_steps": 100, "min_lr": 3e-5},
    }
    config.generation = {"prompt": "def ", "max_tokens": 256, "temperature": 0.8, "top_k": 40}
    return config
