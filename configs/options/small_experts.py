"""Over a transformer: 8 of 64 narrow experts, a shared one and a balancing bias (docs/routing.md).

Together they do the work of a dense layer of 2,304 hidden units.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    sizes = {"num_experts": 64, "top_k": 8, "intermediate_size": 256}
    shared = {"shared_intermediate_size": 256, "gate_shared": False}
    routing = {"scoring": "sigmoid", "routed_scaling_factor": 2.5}
    return ConfigDict({"model": {"moe": {"enabled": True, **sizes, **shared, **routing}}})
