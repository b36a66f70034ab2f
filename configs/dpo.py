"""Teaches a chat model to prefer each record's `chosen` reply: see docs/align.md.

The model and the tokenizer are those of `training.init_checkpoint_path`. The rate suits training
all the weights of 100M to 1B parameters; adapters want about ten times as much.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.dataset = {
        "type": "custom",
        "path": "preferences.jsonl",
        "chat": True,
        "train_split_ratio": 0.95,
        "val_samples": 200,
    }
    config.training = {
        "task": {"type": "dpo"},
        "init_checkpoint_path": "runs/base",
        "block_size": 2048,
        "rows_per_step": 16,
        "max_iters": 200,
        "checkpoint_interval_iters": 50,
    }
    config.optimizer = {
        "learning_rate": 2e-6,
        "weight_decay": 0.0,
        "grad_clip_norm": 1.0,
        "lr_schedule": {"type": "wsd", "warmup_steps": 10, "decay_fraction": 0.5},
    }
    config.logging = {"output_dir": "runs/dpo"}
    config.generation = {"max_tokens": 512, "temperature": 0.7, "top_p": 0.9}
    return config
