"""Rows that devices share give one device's loss and gradients, leaf by leaf."""

import functools

import numpy as np
import pytest

from tests.parallel.cases import (
    MODELS,
    RECOMPUTE,
    ROUNDING,
    SCAN,
    assert_same_leaves,
    gradients,
    layout,
    shaken_state,
)
from tests.support import random_batch, tiny_program

ROWS, LENGTH = 4, 24
# Devices' edges are at multiples of 3. Documents start on them, beside them, and not at all.
STARTS = [[0, 6, 12], [0, 5, 7, 11, 13], [0], [0, 1, 17, 23]]
BATCH = random_batch(ROWS, LENGTH, real=[24, 19, 24, 5])._replace(
    starts=np.array([np.isin(np.arange(LENGTH), row) for row in STARTS])
)

_SHALLOW = {name: model | {"n_layer": 2} for name, model in MODELS.items()}
_DRAGON = _SHALLOW["dragon"]
FAMILIES = {
    name: _SHALLOW[name] for name in ("transformer", "dragon", "mamba", "mamba3", "gated_delta")
}
FAMILIES["hybrid"] = _SHALLOW["hybrid"] | {"attention_layers": [1]}
FAMILIES["moe"] = _SHALLOW["moe"] | {"moe": MODELS["moe"]["moe"] | {"capacity_factor": None}}
OPTIONS = {
    "capacity": _SHALLOW["moe"],
    "window": _SHALLOW["transformer"] | {"sliding_window": 5},
    "learned-positions": _SHALLOW["transformer"] | {"position": "learned"},
    "three-heads": _SHALLOW["transformer"] | {"n_head": 3, "n_kv_head": 1, "head_dim": 4},
    "dre": _SHALLOW["dre"] | {"moe": FAMILIES["moe"]["moe"]},
    "wide-convolution": _SHALLOW["mamba"] | {"mamba": MODELS["mamba"]["mamba"] | {"d_conv": 8}},
    "alibi": _DRAGON | {"rotary_embedding": "alibi", "rollout_fast_steps_per_slow_step": 2},
    "pope": _DRAGON | {"rotary_embedding": "pope"},
    "dragon-mamba": _DRAGON
    | {"sequence_kernel": "mamba2_state_space_duality", "mamba": MODELS["mamba"]["mamba"]},
    "slow-memory": _DRAGON | {"clocked_slow_memory": {"enabled": True, "chunk_tokens": 4}},
    "summary-memory": _DRAGON | {"summary_memory": {"enabled": True, "chunk_tokens": 4}},
    "neuron-recurrence": _DRAGON | {"y_neuron_recurrence": {"enabled": True, "chunk_tokens": 4}},
}
BUDGETED = ("capacity", "dre")  # a budget spans the row, which rules out isolated documents
PAIRS = {
    "alone": layout(context=4),
    "data": layout(2, context=2),
    "fsdp": layout(2, context=3, fsdp=True) | RECOMPUTE,
    "tensor": layout(1, 2, context=4),
    "pipeline": layout(context=2, stages=2),
}


def program(model, keys, documents=True):
    replicas = keys["parallel.data.size"] * keys["parallel.expert.size"]
    sizes = {"training.block_size": LENGTH, "training.batch_size": ROWS // replicas}
    keys = SCAN | keys | sizes | {"training.isolate_documents": documents and model not in BUDGETED}
    return tiny_program(keys, model=(FAMILIES | OPTIONS)[model])


@functools.cache
def on_one_device(model, documents=True):
    return gradients(program(model, layout(), documents), BATCH)


def check(model, keys, documents=True):
    actual = gradients(program(model, keys, documents), BATCH)
    assert_same_leaves(actual, on_one_device(model, documents), ROUNDING)


def test_attention_and_a_scan_with_more_devices_than_heads():
    check("hybrid", layout(context=8, fsdp=True))


@pytest.mark.slow
@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("model", FAMILIES)
def test_each_family_with_each_other_axis(model, pair):
    check(model, PAIRS[pair])


@pytest.mark.slow
@pytest.mark.parametrize("model", FAMILIES)
def test_rows_that_are_one_document(model):
    check(model, layout(context=8), documents=False)


@pytest.mark.slow
@pytest.mark.parametrize("model", OPTIONS)
def test_options_that_look_along_a_row(model):
    check(model, layout(context=8 if model in ("window", "wide-convolution") else 4))


@pytest.mark.slow
def test_experts_and_rows_are_split_together():
    check("moe", layout(context=2, expert=2, fsdp=True))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["hybrid", "dre"])
def test_validation_splits_rows_of_any_length(model):
    batch = BATCH._make(array[:3, :22] if array.ndim == 2 else array[:3] for array in BATCH)
    programs = [program(model, keys) for keys in (layout(), layout(2, context=4))]
    whole, split = (one.scorer.score(shaken_state(one).params, [batch]) for one in programs)
    assert split.nats == pytest.approx(whole.nats, rel=1e-6)
    assert split.subsets == pytest.approx(whole.subsets, rel=1e-5)
