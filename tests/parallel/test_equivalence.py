"""Every layout gives one device's gradients, leaf by leaf, and its clipping norm and weights."""

import functools
import itertools

import pytest

from tests.inference import released
from tests.parallel.cases import (
    ALIGNED,
    BATCH,
    KEEP,
    MODELS,
    OFFLOAD,
    RECOMPUTE,
    ROUNDING,
    SCAN,
    assert_same_leaves,
    assert_same_training,
    gradients,
    layout,
    on_one_device,
    program_of,
    trained,
)
from tests.support import assert_trees_close, random_batch, tiny_program

GPIPE = {"schedule": "gpipe"}
VIRTUAL = {"virtual_stages_per_rank": 2}
UNROLLED = {"model.scan_layers": False}
SINGLE = {"parallel.mode": "single"}

# The fewest cases in which each two of architecture, mode and schedule meet. The references
# themselves are `single` without a pipeline.
PAIRWISE = {
    "transformer-ddp-1f1b-virtual": layout(2, stages=2, **VIRTUAL) | UNROLLED,
    "transformer-fsdp-gpipe": layout(4, fsdp=True, stages=2, microbatches=3, **GPIPE),
    "transformer-fsdp-padded": layout(3, 2, fsdp=True),
    "transformer-fsdp-padded-1f1b": layout(3, fsdp=True, stages=2) | OFFLOAD,
    "transformer-fsdp-groups": layout(4, 2, fsdp=True) | {"parallel.fsdp.group_size": 4},
    "transformer-tensor-plain": layout(1, 4),
    "transformer-hybrid-plain": layout(2, 4, fsdp=True, parts=2),
    "mamba-ddp-plain": layout(4),
    "mamba-fsdp-plain-offload": layout(4, fsdp=True) | KEEP | OFFLOAD | RECOMPUTE,
    "mamba-tensor-gpipe": layout(1, 2, stages=2, **GPIPE),
    "mamba-hybrid-1f1b-recomputed": layout(2, 2, stages=2, activation_checkpointing=True),
    "dragon-single-gpipe": layout(stages=2, **GPIPE) | SINGLE,
    "dragon-single-1f1b": layout(stages=2) | SINGLE,
    "dragon-ddp-gpipe-uneven": layout(2, stages=2, microbatches=4, **GPIPE),
    "dragon-fsdp-1f1b": layout(2, fsdp=True, stages=2, parts=2),
    "dragon-tensor-1f1b": layout(1, 4, stages=2),
    "dragon-hybrid-gpipe-aligned": layout(2, 2, fsdp=True, stages=2, **GPIPE) | ALIGNED,
}
QUICK = ("transformer-fsdp-gpipe", "transformer-fsdp-padded", "dragon-hybrid-gpipe-aligned")

MODES = {
    "single": {},
    "ddp": {"data": 2},
    "fsdp": {"data": 2, "fsdp": True},
    "tensor": {"tensor": 2},
    "hybrid": {"data": 2, "tensor": 2},
    "hybrid-fsdp": {"data": 2, "tensor": 2, "fsdp": True},
}
SCHEDULES = {
    "plain": {},
    "gpipe": {"stages": 2, **GPIPE},
    "1f1b": {"stages": 2, "microbatches": 3},
    "1f1b-virtual": {"stages": 2, **VIRTUAL},
}


@functools.cache
def reference(model):
    return gradients(program_of(model, layout() | SCAN), BATCH)


def check(model, overrides):
    assert_same_leaves(gradients(program_of(model, overrides), BATCH), reference(model), ROUNDING)


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in PAIRWISE],
)
def test_pairs_of_options(case):
    """Whole steps. A scan and a shared first state compile faster."""
    model = case.partition("-")[0]
    start, expected = on_one_device(model)
    actual, _ = trained(program_of(model, SCAN | PAIRWISE[case]), start=start)
    assert_same_training(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "mode", "schedule"), list(itertools.product(MODELS, MODES, SCHEDULES))
)
def test_every_combination(model, mode, schedule):
    keys = layout(parts=2, **MODES[mode], **SCHEDULES[schedule])
    check(model, keys | (SINGLE if mode == "single" else {}))


@pytest.mark.slow
@pytest.mark.parametrize("name", released.DISTINCT)
def test_an_imported_family_under_fsdp_and_a_tensor_split(name):
    split, whole = (
        gradients(tiny_program(keys, model=released.our_model(name)), BATCH)
        for keys in (layout(2, 2, fsdp=True), layout())
    )
    assert_same_leaves(split, whole, ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("stages", [3, 4])
def test_longer_pipelines(model, stages):
    """Three stages divide neither the layers nor the width."""
    check(model, layout(2, fsdp=True, stages=stages) | RECOMPUTE | ALIGNED)


@functools.cache
def on_42_rows(model, devices):
    keys = {"training.rows_per_step": 42, "training.batch_size": 42}
    keys |= {"parallel.data.size": devices, "parallel.fsdp.enabled": True} if devices > 1 else {}
    return gradients(program_of(model, keys), random_batch(42))


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("devices", [3, 6, 7])
def test_fsdp_on_devices_that_do_not_divide_the_width(model, devices):
    assert_same_leaves(on_42_rows(model, devices), on_42_rows(model, 1), ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.05), ("f16", 0.01)])
def test_weights_that_travel_in_16_bits_give_nearly_the_same_gradients(precision, tolerance):
    keys = layout(2, fsdp=True, stages=2) | {"parallel.fsdp.mixed_precision": precision}
    start, expected = on_one_device("transformer")
    actual, _ = trained(program_of("transformer", keys), start=start)
    assert actual["lines"] != expected["lines"]
    assert_trees_close(actual["lines"], expected["lines"], tolerance)
    assert_same_leaves(actual["grads"], expected["grads"], tolerance)
