"""`llama124m`'s width and depth, with a recipe that reaches its loss sooner (docs/recipe.md)."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.extends = "llama124m.py"
    config.model = {
        "activation": "relu2",
        "intermediate_size": 3072,
        "qk_norm": True,
        "tie_word_embeddings": False,
        "embedding_scale": 25.0,
        "logit_cap": 15.0,
        "layers": [{"sliding_window": 256}, {"value_embedding": True}],
    }
    config.training = {"max_iters": 800}
    config.optimizer = {
        "name": "muon_hybrid_exp",
        "learning_rate": 6e-3,
        "beta1": 0.8,
        "beta2": 0.99,
        "cautious_decay": True,
        "lr_schedule": {"type": "wsd", "warmup_steps": 20, "decay_fraction": 0.6},
        "muon": {"enabled": True, "momentum": 0.9, "polar_express": True, "variance_decay": 0.95},
    }
    return config
