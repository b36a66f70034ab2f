"""Teaches low-rank adapters the conversations in your file: see docs/tune.md.

As `finetune`, but the model stays frozen. Adapters, of rank 16 by default, take about ten times
its learning rate.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.extends = "finetune.py"
    config.model = {"lora": {}}
    config.optimizer = {"learning_rate": 1e-3}
    return config
