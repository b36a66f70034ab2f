"""Tiny `model` tables of the families and options; the recurrent ones have chunks of 4 tokens."""

import dataclasses

import jax
import numpy as np
from flax.core import FrozenDict

from tests.support import FLOAT32, TRANSFORMER, forward
from ultrajax.models.context import Carry

DRAGON = {
    "architecture": "dragon",
    "n_layer": 2,
    "n_embd": 8,
    "n_head": 2,
    "mlp_internal_dim_multiplier": 3,
    "block_size": 4,
    "dropout": 0.0,
}
_MAMBA = {"architecture": "mamba", "n_layer": 2, "n_embd": 8}
_HEADS = {"d_state": 6, "headdim": 4, "ngroups": 2, "chunk_size": 4}
MAMBA1 = _MAMBA | {"sequence_kernel": "mamba1_selective_scan", "mamba": {"d_state": 6}}
MAMBA2 = _MAMBA | {"sequence_kernel": "mamba2_state_space_duality", "mamba": _HEADS}
MAMBA3 = _MAMBA | {"sequence_kernel": "mamba3_state_space_duality", "mamba": _HEADS}
HYBRID = MAMBA2 | {"attention_layers": [1], "n_head": 2, "intermediate_size": 12}
DELTA = TRANSFORMER | {
    "layers": [{"mixer": "gated_delta"}, {}],
    "gated_delta": {"key_heads": 2, "value_heads": 4, "key_dim": 6, "value_dim": 4},
}
DRE = TRANSFORMER | {"dre": {"enabled": True, "burst": 1}}
MOE = TRANSFORMER | {"moe": {"enabled": True, "num_experts": 4, "shared_intermediate_size": 8}}
_SIGMOID = {"scoring": "sigmoid", "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
_MANY = {"num_experts": 16, "top_k": 3, "intermediate_size": 6, "latent_size": 12}
BALANCED = MOE | {"moe": MOE["moe"] | _SIGMOID | _MANY | {"gate_shared": False}}
DRE_MOE = DRE | {"moe": MOE["moe"] | {"every": 2}}


def split_logits(blueprint, params, tokens, axis, parts):
    """(split, whole): logits after a carried state, with a logical axis cut between `parts`."""
    carry = forward(blueprint)(params, tokens, blueprint.init_carry(len(tokens), 0, np.float32))[1]

    def cut(array, axes):
        array = np.asarray(array)
        pieces = np.split(array, parts, axes.index(axis)) if axis in axes else [array] * parts
        return np.stack(pieces)

    model = blueprint.bind(params)
    layers = tuple(model.layer(i).state_axes() for i in range(model.n_layer))
    carries = jax.tree.map(cut, carry, Carry(("rows",), ("rows",), layers))
    weights = {name: cut(params[name], weight.axes) for name, weight in blueprint.weights.items()}
    call = forward(blueprint, dataclasses.replace(FLOAT32, split_axes=FrozenDict({axis: "tensor"})))
    split = jax.jit(jax.vmap(call, (0, None, 0), axis_name="tensor"))(weights, tokens, carries)
    whole = forward(blueprint)(params, tokens, carry)
    return split[0], np.stack([whole[0]] * parts)
