"""Three Gated DeltaNet layers to each of attention, with `llama124m`'s size, data and recipe."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.extends = "llama124m.py"
    config.model = {
        "layers": [*[{"mixer": "gated_delta"}] * 3, {"mixer": "attention"}],
        "gated_delta": {"key_heads": 6, "key_dim": 128, "value_dim": 128},
        "intermediate_size": 1792,
    }
    return config
