"""Teaches a model the conversations in your file: see docs/tune.md.

The model and the tokenizer are those of the run in `training.init_checkpoint_path`, which
`ultrajax import` can make from a Hub model. The rate suits models of 100M to 500M parameters.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.dataset = {
        "type": "custom",
        "path": "conversations.jsonl",
        "chat": True,
        "train_split_ratio": 0.95,
        "val_samples": 200,
    }
    config.training = {
        "init_checkpoint_path": "runs/base",
        "block_size": 1024,
        "rows_per_step": 4,
        "batch_size": 4,
        "max_iters": 200,
        "checkpoint_interval_iters": 50,
    }
    config.optimizer = {
        "learning_rate": 1e-4,
        "weight_decay": 0.0,
        "beta2": 0.95,
        "grad_clip_norm": 1.0,
        "lr_schedule": {"type": "wsd", "warmup_steps": 5, "decay_fraction": 0.5},
    }
    config.logging = {"output_dir": "runs/tuned"}
    config.generation = {"max_tokens": 512, "temperature": 0.7, "top_p": 0.9}
    return config
