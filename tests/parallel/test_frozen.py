"""Adapters and partly frozen models get the gradients of one device under any split."""

import functools

import jax
import numpy as np
import pytest

from tests.parallel.cases import BATCH, ROUNDING, SCAN, assert_same_leaves, layout, program_of
from tests.parallel.widening import in_float64

RUNS = {
    "lora": ("transformer", {"model.lora.rank": 2}),
    "4 bits": ("transformer", {"model.lora": {"rank": 2, "base_bits": 4}}),
    "frozen": ("transformer", {"training.frozen": ["embedding", "attention"]}),
    "mamba": ("mamba", {"model.lora": {"rank": 2, "base_bits": 8}}),
    "experts": ("moe", {"model.lora": {"rank": 2, "base_bits": 8}}),
    "dragon": ("dragon", {"model.lora": {"rank": 2, "base_bits": 4}}),
}
SPLITS = {
    "data": layout(4),
    "fsdp and tensor": layout(2, 2, fsdp=True, parts=2),
    "fsdp and pipeline": layout(2, fsdp=True, stages=2),
    "context and tensor": layout(1, 2, context=2),
}
CASES = [("lora", split) for split in SPLITS] + [
    ("4 bits", "fsdp and tensor"),
    ("4 bits", "fsdp and pipeline"),
    ("frozen", "fsdp and pipeline"),
    ("mamba", "fsdp and tensor"),
    ("experts", "fsdp and tensor"),
    ("dragon", "fsdp and tensor"),
]


def gradients(run, split):
    """At random weights and codes, which are made on the host."""
    model, keys = RUNS[run]
    program = program_of(model, SCAN | split | keys)
    rng, shapes = np.random.default_rng(0), program.state_shapes()
    state = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
    for array in state.params.values():
        is_codes = array.dtype.itemsize == 1
        array[...] = (
            rng.integers(256, size=array.shape) if is_codes else rng.normal(0, 0.3, array.shape)
        )
    state = jax.tree.map(lambda array, like: jax.device_put(array, like.sharding), state, shapes)
    loss, grads = in_float64(program.gradients, state, program.place(BATCH))
    assert grads.keys() == {
        name for name, one in program.blueprint.weights.items() if not one.frozen
    }
    return grads | {"loss": loss}


@functools.cache
def on_one_device(run):
    return gradients(run, layout())


@pytest.mark.slow
@pytest.mark.parametrize(("run", "split"), CASES)
def test_four_devices_give_the_gradients_of_one(run, split):
    assert_same_leaves(gradients(run, SPLITS[split]), on_one_device(run), ROUNDING)
