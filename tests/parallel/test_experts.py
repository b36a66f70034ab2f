"""Experts that devices share give one device's results, leaf by leaf, and drop no token."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from flax.core import FrozenDict

from tests.kernels.support import assert_same
from tests.kernels.test_experts import inputs
from tests.parallel.cases import (
    MODELS,
    RECOMPUTE,
    ROUNDING,
    SCAN,
    assert_same_leaves,
    gradients,
    layout,
)
from tests.parallel.test_context import BATCH, LENGTH, ROWS
from tests.runs.test_processes import finished
from tests.support import (
    FLOAT32,
    assert_trees_close,
    logged,
    saved_arrays,
    text_layer,
    tiny_config,
    tiny_program,
)
from ultrajax import train
from ultrajax.models.expert_exchange import across_devices
from ultrajax_kernels import experts

# Random biases on the choice load the devices very unevenly.
_TABLE = {"enabled": True, "num_experts": 8, "shared_intermediate_size": 8, "scoring": "sigmoid"}
MODEL = MODELS["moe"] | {"n_layer": 2, "moe": _TABLE}
_LATENT = _TABLE | {"latent_size": 12, "top_k": 3, "n_group": 2, "topk_group": 1}
FAMILIES = {
    "transformer": MODEL,
    "gated_delta": MODELS["gated_delta"] | {"n_layer": 2, "moe": _TABLE | {"scoring": "softmax"}},
    "hybrid": MODELS["hybrid"]
    | {"n_layer": 2, "attention_layers": [1], "activation": "relu2", "moe": _LATENT},
}
PAIRS = {
    "alone": layout(expert=4) | {"model.scan_layers": False},
    "data": layout(2, expert=2),
    "fsdp": layout(2, expert=2, fsdp=True) | RECOMPUTE,
    "tensor": layout(1, 2, expert=4, fsdp=True),
    "pipeline": layout(expert=2, stages=2),
    "context": layout(expert=2, context=4),
}


@pytest.mark.parametrize("busy", [8, pytest.param(2, marks=pytest.mark.slow)])
def test_no_visit_is_lost_even_if_one_device_gets_them_all(busy):
    x, _, weights, *matrices = inputs(24, 6, 7, 8)
    choices = np.random.default_rng(0).integers(busy, size=(24, 2), dtype=np.int32)
    choices[:15] %= 2  # over half go to the first device, whose even share is a quarter
    mode = dataclasses.replace(FLOAT32, split_axes=FrozenDict(experts="expert"))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("expert",))

    def on_device(x, choices, weights, *own):
        def op(x, choices, weights, room):
            return experts(x, choices, weights, *own, visits_per_pass=room)

        return across_devices(op, x, choices, weights, 2, mode)

    split = jax.shard_map(
        on_device, mesh=mesh, in_specs=jax.P("expert"), out_specs=jax.P("expert"), check_vma=False
    )
    whole = functools.partial(experts, backend="reference")
    assert_same(split, whole, x, choices, weights, *matrices, tolerance=1e-5)


def program(family, keys):
    replicas = keys["parallel.data.size"] * keys["parallel.expert.size"]
    sizes = {"training.block_size": LENGTH, "training.batch_size": ROWS // replicas}
    keys = SCAN | keys | sizes | {"training.isolate_documents": True}
    return tiny_program(keys, model=FAMILIES[family])


@functools.cache
def on_one_device(family):
    return gradients(program(family, layout()), BATCH)


@pytest.mark.slow
@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_gradient_with_each_other_axis(family, pair):
    actual = gradients(program(family, PAIRS[pair]), BATCH)
    assert_same_leaves(actual, on_one_device(family), ROUNDING)


def test_a_device_holds_its_own_experts_and_under_fsdp_a_shard_of_those():
    up = "blocks.experts.feed_forward.up"
    shapes = program("transformer", layout(2, expert=2, fsdp=True)).state_shapes()
    for leaf in (shapes.params[up], shapes.optimizer["adam"].nu[up]):
        assert leaf.sharding.shard_shape(leaf.shape) == (2, 8 // 2, 16 // 2, 24)


@pytest.mark.slow
def test_a_run_moves_between_meshes_and_ends_as_on_one_device(tmp_path):
    """With routed blocks, where decoding runs a block only if some row needs it."""

    def run(name, keys):
        shared = {
            "logging.output_dir": str(tmp_path / name),
            "model.dre": {"enabled": True, "burst": 1},
            "model.moe.every": 2,
            "optimizer.eps": 1e-3,
            "training.max_iters": 4,
        }
        return train(tiny_config(shared | keys, model=MODEL, layer=text_layer(tmp_path, 400)))

    sample = {"generation.prompt": "to", "generation.top_k": 1, "generation.max_tokens": 6}
    expected = run("one", layout() | sample)
    run("moved", layout(expert=4, fsdp=True) | {"training.stop_at_step": 2})
    result = run("moved", layout(1, 2, expert=2) | sample)
    losses = (logged(one.run_dir, "loss") for one in (result, expected))
    assert next(losses) == pytest.approx(next(losses), rel=1e-5)
    assert result.val_loss == pytest.approx(expected.val_loss, rel=1e-5)
    assert result.sample == expected.sample
    assert_trees_close(saved_arrays(result.run_dir), saved_arrays(expected.run_dir), 1e-4)


@pytest.mark.slow
def test_muon_and_then_adapters_on_four_bits_train_as_on_one_device(tmp_path):
    def run(name, keys):
        shared = {"logging.output_dir": str(tmp_path / name), "model.n_layer": 1}
        shared |= SCAN | {"optimizer.eps": 1e-3, "training.max_iters": 3}
        config = tiny_config(shared | keys, model=MODEL, layer=text_layer(tmp_path, 400))
        return train(config).run_dir

    muon = {"optimizer.name": "muon_hybrid_exp", "optimizer.muon.enabled": True}
    lora = {"model.lora": {"rank": 2, "base_bits": 4}}
    lora |= {"training.init_checkpoint_path": str(tmp_path / "muon")}
    for name, keys in {"muon": muon, "lora": lora}.items():
        expected = run(name, layout() | keys)
        split = run(f"{name}-split", layout(2, expert=2, fsdp=True) | keys)
        assert_trees_close(saved_arrays(split), saved_arrays(expected), 1e-4)


@pytest.mark.slow
def test_two_processes_have_one_devices_gradients(tmp_path):
    """After one step, Adam's first moment is a multiple of the gradient."""
    keys = {"training.max_iters": 1, "training.isolate_documents": True, "optimizer.eps": 1e-3}
    whole = tiny_config(keys, model=MODEL, layer=text_layer(tmp_path, 400)).to_dict()
    del whole["parallel"], whole["training"]["launch_mode"]
    (config := tmp_path / "config.json").write_text(json.dumps(whole))
    finished([0], config, tmp_path / "one", 1)
    split = {"parallel.expert.size": 2, "training.batch_size": 2}
    finished([0, 0], config, tmp_path / "two", 2, split)
    assert_trees_close(saved_arrays(tmp_path / "two"), saved_arrays(tmp_path / "one"), 2e-5)
