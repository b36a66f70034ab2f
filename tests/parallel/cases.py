"""Models and layouts, and the comparison of a mesh with one device."""

import functools

import jax
import numpy as np

from tests.parallel.widening import in_float64
from tests.support import assert_trees_close, random_batch, tiny_program

ROWS = 12
STEPS = 3
# As a share of a leaf's largest entry. A widened trace keeps its constants' float32 rounding, and
# that of 2 pi moves Mamba-3's gradients by 1e-7.
ROUNDING = 1e-6
# Rows that are wholly masked, partly masked and whole fall on different devices and slices.
BATCH = random_batch(ROWS, real=[8, 0, 3, 5, 8, 8, 0, 0, 0, 1, 7, 8])

_MIXER = {"d_state": 4, "headdim": 8, "chunk_size": 4}
_ATTENTION = {"n_head": 4, "n_kv_head": 2, "intermediate_size": 24, "attention_dropout": 0.1}
_SHARED = {"n_layer": 4, "n_embd": 16, "dropout": 0.1}
_TRANSFORMER = {"architecture": "transformer", **_SHARED, **_ATTENTION}
_EXPERTS = {"num_experts": 4, "shared_intermediate_size": 8, "capacity_factor": 1.0}
MODELS = {
    "transformer": _TRANSFORMER | {"bias": True},
    "dre": _TRANSFORMER | {"dre": {"enabled": True, "burst": 1}},
    "moe": _TRANSFORMER | {"moe": {"enabled": True, "importance_weight": 0.1, **_EXPERTS}},
    "dragon": {"architecture": "dragon", **_SHARED, "mlp_internal_dim_multiplier": 2},
    "mamba": {"architecture": "mamba", **_SHARED, "mamba": _MIXER, "tie_word_embeddings": True},
    "mamba3": {
        "architecture": "mamba",
        **_SHARED,
        "sequence_kernel": "mamba3_state_space_duality",
        "mamba": _MIXER | {"ngroups": 2},
    },
    "gated_delta": {
        **_TRANSFORMER,
        "layers": [{"mixer": "gated_delta"}, {}],
        "gated_delta": {"key_heads": 2, "value_heads": 4, "key_dim": 6, "value_dim": 4},
    },
    "hybrid": {
        "architecture": "mamba",
        **_SHARED,
        **_ATTENTION,
        "sequence_kernel": "mamba1_selective_scan",
        "mamba": {"d_state": 4},
        "attention_layers": [2],
    },
}

SCAN = {"model.scan_layers": True}
ALIGNED = {"parallel.tensor.partition": "head_aligned"}
KEEP = {"parallel.fsdp.reshard_after_forward": False}
OFFLOAD = {"parallel.fsdp.cpu_offload": True}
RECOMPUTE = {"training.gradient_checkpointing": True}


def layout(data=1, tensor=1, *, context=1, expert=1, fsdp=False, stages=0, parts=1, **keys):
    """Overrides that spread ROWS rows over a mesh, in `parts` micro-batches on each replica."""
    overrides = {
        "training.batch_size": ROWS // (data * expert * parts),
        "training.gradient_accumulation_steps": parts,
        "parallel.data.size": data,
        "parallel.tensor.size": tensor,
        "parallel.context.size": context,
        "parallel.expert.size": expert,
        "parallel.fsdp.enabled": fsdp,
    }
    if stages:
        pipeline = {"enabled": True, "stage_count": stages, "microbatches": stages} | keys
        return overrides | {"parallel.pipeline": pipeline}
    return overrides


def program_of(model, overrides):
    # Adam would blow up the rounding errors of gradients that should be zero.
    keys = {"optimizer.eps": 1e-3, "optimizer.grad_clip_norm": 0.1}
    return tiny_program(keys | overrides, model=MODELS[model])


def trained(program, batch=BATCH, start=None):
    """What a few steps give. The raw gradients follow from Adam's first moment and the norm.

    `start`, a state on the host, saves compiling the program's own initialisation.
    """
    if start is None:
        state = program.init_state()
    else:
        state = jax.tree.map(_placed, start, program.state_shapes())
    step, lines = program.compile_step(), []
    for index in range(STEPS):
        state, metrics = step(state, program.place(batch))
        lines.append(jax.device_get({name: metrics[name] for name in ("loss", "grad_norm")}))
        if index == 0:
            assert lines[0]["grad_norm"] > 0.1, "the clipping must act"
            factor = lines[0]["grad_norm"] / 0.1 / (1 - program.config.optimizer.beta1)
            grads = {k: np.array(mu) * factor for k, mu in state.optimizer["adam"].mu.items()}
    grads, params = map(program.partitioner.trimmed, (grads, jax.device_get(state.params)))
    return {"lines": lines, "grads": grads, "params": params}, state


def _placed(array, like):
    whole = np.zeros(like.shape, like.dtype)
    whole[tuple(map(slice, array.shape))] = array
    return jax.device_put(whole, like.sharding)


@functools.cache
def on_one_device(model):
    """(the first state, what training makes of it)."""
    program = program_of(model, layout() | SCAN)
    start = jax.device_get(program.init_state())
    return start, trained(program, start=start)[0]


def assert_same_training(actual, expected, tolerance=1e-4):
    assert_trees_close(actual["lines"], expected["lines"], tolerance)
    for kind in ("grads", "params"):
        # A key's bias has no gradient but rounding error, which sets no scale of its own.
        floor = 1e-3 * max(np.abs(leaf).max() for leaf in expected[kind].values())
        for name, want in expected[kind].items():
            limit = tolerance * max(np.abs(want).max(), floor)
            np.testing.assert_allclose(actual[kind][name], want, 0, limit, False, f"{kind} {name}")


def shaken_state(program):
    """A state of random weights, made on the host, which spares a compilation."""
    rng, shapes = np.random.default_rng(0), program.state_shapes()
    state = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
    for name, weight in program.blueprint.weights.items():
        center = {"gain": 1, "bias": -2 * name.endswith("step_bias")}.get(weight.role, 0)
        values = center + 0.3 * rng.standard_normal(weight.shape)
        state.params[name][tuple(map(slice, weight.shape))] = values
    return jax.tree.map(_placed, state, shapes)


def gradients(program, batch):
    """In float64, as in float32 the weights' last bit can move a gradient by 4e-4."""
    loss, grads = in_float64(program.gradients, shaken_state(program), program.place(batch))
    return grads | {"loss": loss}


def assert_same_leaves(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    # A key's bias has no gradient but rounding error, which sets no scale of its own.
    floor = max(np.abs(leaf).max() for name, leaf in expected.items() if name != "loss")
    for name, want in expected.items():
        scale = floor if name.endswith("key.bias") else np.abs(want).max()
        np.testing.assert_allclose(actual[name], want, 0, tolerance * scale, False, name)
