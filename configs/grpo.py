"""Teaches a chat model to reach each record's numeric `answer`: see docs/align.md.

The model and the tokenizer are those of `training.init_checkpoint_path`. A step samples 8
completions of each of 8 prompts. Adapters want about ten times the rate.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.dataset = {
        "type": "custom",
        "path": "prompts.jsonl",
        "chat": True,
        "train_split_ratio": 0.95,
        "val_samples": 64,
    }
    config.training = {
        "task": {"type": "grpo", "rewards": ["numeric"], "group_size": 8, "kl": 0.01},
        "init_checkpoint_path": "runs/base",
        "block_size": 512,
        "rows_per_step": 64,
        "max_iters": 200,
        "checkpoint_interval_iters": 50,
        "log_frequency": 1,
    }
    config.optimizer = {
        "learning_rate": 5e-6,
        "weight_decay": 0.0,
        "grad_clip_norm": 1.0,
        "lr_schedule": {"type": "wsd", "warmup_steps": 5, "decay_fraction": 0.2},
    }
    config.logging = {"output_dir": "runs/grpo"}
    config.generation = {"max_tokens": 512, "temperature": 0.7, "top_p": 0.9}
    return config
