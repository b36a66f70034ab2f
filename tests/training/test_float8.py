"""`training.precision = "float8"` in whole models, which are made to count as wide."""

import functools
import re

import jax
import numpy as np
import pytest

from tests.kernels.other_cards import targeting
from tests.kernels.support import H100, relative_error
from tests.parallel.cases import BATCH, layout
from tests.support import VOCAB, assert_same_run, logged, tiny_program
from tests.training.runs import STEPS, config_in
from ultrajax import InputError, load_config, load_run, runtime, train
from ultrajax.models import eight_bit
from ultrajax.models.blueprint import Blueprint
from ultrajax.training.program import Program
from ultrajax_kernels import backends
from ultrajax_kernels.cards import CARDS

FLOAT8, BFLOAT16 = ({"training.precision": name} for name in ("float8", "bfloat16"))
SIZES = {"n_layer": 2, "n_embd": 32, "scan_layers": True}
TRANSFORMER = {"architecture": "transformer", "n_head": 2, "intermediate_size": 48, **SIZES}
MODELS = {
    "llama": TRANSFORMER,
    "gpt2": TRANSFORMER | {"activation": "gelu", "bias": True},
    "lora": TRANSFORMER | {"lora": {"rank": 2}},
    "experts": TRANSFORMER | {"moe": {"enabled": True, "num_experts": 2, "top_k": 2}},
    "mamba": {"architecture": "mamba", "mamba": {"d_state": 4, "headdim": 8}, **SIZES},
}
V5E = "tpu", "TPU v5 lite"


@pytest.fixture
def all_is_wide(monkeypatch):
    for name in ("LEAST_WIDTH", "LEAST_WIDTH_IN_XLA", "LEAST_SIDE", "LEAST_EXPERT_SIDE"):
        monkeypatch.setattr(eight_bit, name, 16)


@pytest.fixture
def every_rounding(monkeypatch):
    """XLA skips some roundings to bfloat16, and which depends on what a layout lets it fuse."""
    options = {"xla_allow_excess_precision": False}
    monkeypatch.setattr(runtime, "compiler_options", lambda *_: options)


def gradients(model, overrides):
    program = tiny_program(layout() | overrides, model=MODELS[model])
    state = program.init_state()
    return jax.device_get(program.gradients(state, program.place(BATCH)))


@functools.cache
def on_one_device(model):
    return gradients(model, FLOAT8)


def worst(actual, expected):
    names = [name for name, x in expected.items() if x.any() and not name.endswith("key.bias")]
    return max(relative_error(actual[name], expected[name]) for name in names)


@pytest.mark.parametrize(
    "target",
    [
        *(
            ("gpu", CARDS[name].device_kind, CARDS[name].compute_capability)
            for name in ("t4", "a100")
        ),
        ("gpu", "AMD Instinct MI250X", "gfx90a"),
        ("tpu", "TPU v4"),
    ],
)
def test_a_device_without_the_formats_is_refused(target):
    with backends.target(*target), pytest.raises(InputError, match=f"8.9 or more.*not {target[1]}"):
        tiny_program(FLOAT8)


def test_dragon_is_refused():
    with pytest.raises(InputError, match=r"float8.*dragon"):
        load_config("bdh25m", overrides=FLOAT8)


def test_what_would_pass_over_float8_is_refused(tmp_path):
    with pytest.raises(InputError, match="mixed_precision would replace"):
        load_config("llama8b", overrides=FLOAT8 | {"parallel.fsdp.mixed_precision": "bf16"})
    with pytest.raises(InputError, match="for training only"):
        load_run(tmp_path, precision="float8")


def test_without_fused_kernels_no_product_takes_one(all_is_wide):
    keys = FLOAT8 | {"model.fused_kernels": False, "model.n_layer": 1}
    with backends.target(*H100):
        assert "mpmd_map" not in str(tiny_program(keys, model=TRANSFORMER).trace_step().jaxpr)


def test_a_narrow_model_gets_bfloat16s_step():
    programs = [
        tiny_program(keys, model=TRANSFORMER | {"n_layer": 1}) for keys in (FLOAT8, BFLOAT16)
    ]
    assert programs[0].precision == "bfloat16"
    assert programs[0].lower_step().as_text() == programs[1].lower_step().as_text()


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        ("llama1b", "query key value output gate up down"),
        ("mamba2_1b", "gate value output"),
    ],
)
def test_which_matrices_take_eight_bits(preset, expected):
    program = Program(load_config(preset, overrides=FLOAT8), vocab_size=VOCAB, train_tokens=10**9)
    found = [name for name, one in program.blueprint.declared.items() if eight_bit.pays(one)]
    assert program.precision == "float8"
    assert {name.split(".")[-2] for name in found} == set(expected.split())


@pytest.mark.parametrize(
    ("card", "hidden", "expected"), [("h100", 2048, 3), ("h100", 1024, 0), ("l4", 2048, 0)]
)
def test_only_large_experts_on_hopper_take_eight_bits(card, hidden, expected):
    moe = {"enabled": True, "intermediate_size": hidden}
    blueprint = Blueprint(load_config("llama1b", overrides={"model.moe": moe}).model, VOCAB)
    stacks = [weight for weight in blueprint.declared.values() if len(weight.shape) == 4]
    with targeting(card):
        assert sum(map(eight_bit.pays, stacks)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_every_family_is_within_float8s_rounding_of_bfloat16(model, all_is_wide):
    (loss, grads), (expected_loss, expected) = on_one_device(model), gradients(model, BFLOAT16)
    assert abs(loss - expected_loss) < 2e-3 * expected_loss
    assert 0.05 < worst(grads, expected) < 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    "split",
    [
        layout(parts=4) | {"training.recompute": "full"},
        layout(2, parts=2) | {"training.recompute": "selective"},
        layout(2, fsdp=True),
        layout(stages=2),
    ],
    ids=["accumulated", "data", "fsdp", "pipeline"],
)
def test_a_split_changes_no_eight_bit_value(split, all_is_wide, every_rounding):
    """Or the gradients would be 5% or more apart. Each part's is rounded to bfloat16."""
    (loss, grads), (expected_loss, expected) = (
        gradients("llama", FLOAT8 | split),
        gradients("llama", FLOAT8),
    )
    assert abs(loss - expected_loss) < 1e-6 * expected_loss
    assert worst(grads, expected) < 6e-3


@pytest.mark.slow
def test_fsdp_changes_no_eight_bit_value_of_the_experts(all_is_wide):
    loss, grads = gradients("experts", FLOAT8 | layout(2, fsdp=True))
    expected_loss, expected = on_one_device("experts")
    assert abs(loss - expected_loss) < 1e-6 * expected_loss
    assert worst(grads, expected) < 6e-3


@pytest.mark.slow
@pytest.mark.parametrize("split", [layout(1, 2), layout(context=2)], ids=["tensor", "context"])
def test_a_split_within_rows_stays_within_float8s_rounding(split, all_is_wide):
    """It rounds partial sums, which moves some values to the next float8."""
    (loss, grads), (expected_loss, expected) = (
        gradients("llama", FLOAT8 | split),
        on_one_device("llama"),
    )
    assert abs(loss - expected_loss) < 1e-3 * expected_loss
    assert worst(grads, expected) < 0.15


@pytest.mark.slow
def test_int8_is_near_bfloat16_and_the_same_under_fsdp(all_is_wide, monkeypatch, request):
    monkeypatch.setattr(eight_bit, "takes_float8", lambda: False)
    jax.clear_caches()  # JAX would reuse a gather that was traced in the other format
    request.addfinalizer(jax.clear_caches)
    loss, grads = gradients("llama", FLOAT8)
    assert worst(grads, gradients("llama", BFLOAT16)[1]) < 0.05
    split_loss, split = gradients("llama", FLOAT8 | layout(2, fsdp=True))
    assert abs(loss - split_loss) < 1e-6 * loss and worst(split, grads) < 6e-3


@pytest.mark.parametrize(("target", "kind"), [(("cpu",), "f8E4M3FN"), (V5E, "i8")])
def test_fsdp_gathers_a_byte_for_each_value_of_a_layer(target, kind, all_is_wide):
    keys = FLOAT8 | layout(2, fsdp=True) | {"model.kernels.attention": "xla"}
    with backends.target(*target):
        traced = tiny_program(keys, model=TRANSFORMER).trace_step()
        text = traced.lower(lowering_platforms=target[:1]).as_text()
    gathered = re.findall(r"stablehlo.all_gather.*-> tensor<(\d+)x\d+x(\w+)>", text)
    assert {dtype for rows, dtype in gathered if rows in ("32", "48")} == {"ui8"}
    assert re.search(rf"optimization_barrier.*{kind}>|dot_general.*x{kind}>\) -> .*xi32>", text)


@pytest.mark.slow
def test_a_resume_is_exact_and_may_change_the_precision(tmp_path, all_is_wide):
    keys, stop = FLOAT8 | {"model.n_layer": 1}, {"training.stop_at_step": 6}
    whole = train(config_in(tmp_path, "whole", keys)).run_dir
    for name, later in (("same", FLOAT8), ("changed", BFLOAT16)):
        train(config_in(tmp_path, name, keys | stop))
        train(config_in(tmp_path, name, keys | later))
    assert_same_run(tmp_path / "same", whole)
    changed, expected = (logged(run, "loss") for run in (tmp_path / "changed", whole))
    assert changed[6] == expected[6] and changed[STEPS] != expected[STEPS]
    np.testing.assert_allclose(changed[STEPS], expected[STEPS], rtol=0.02)
