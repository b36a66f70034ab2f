"""The keys of `recipe124m`, together."""

import jax
import numpy as np
import pytest

import ultrajax
from tests.parallel.cases import SCAN, assert_same_training, layout, program_of, trained
from tests.support import assert_same_run, tiny_config
from tests.training.runs import by_name, config_in
from ultrajax.errors import InputError
from ultrajax.inference.huggingface.exporting import export_model
from ultrajax.inference.huggingface.importing import import_model

MODEL = {"model.layers": [{"sliding_window": 3}, {"value_embedding": True}]}
MUON = {"optimizer.name": "muon_hybrid_exp", "optimizer.muon.enabled": True}
REFINED = MUON | {"optimizer.muon.polar_express": True, "optimizer.muon.variance_decay": 0.9}


def test_only_attention_takes_a_value_embedding():
    with pytest.raises(InputError, match=r"layers\[0\].value_embedding needs"):
        tiny_config({"model.layers": [{"mixer": "none", "value_embedding": True}]})


@pytest.fixture(scope="module")
def keys():
    return MODEL | REFINED | {"model.bias": False}


@pytest.fixture(scope="module")
def on_one_device(keys):
    program = program_of("transformer", keys | layout())
    start = jax.device_get(program.init_state())
    return start, trained(program, start=start)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "split",
    [
        layout(2, 2, fsdp=True, parts=2) | SCAN,
        layout(1, 4),  # more devices than key-value heads
        layout(context=2, stages=2),
    ],
)
def test_any_split_trains_alike(keys, on_one_device, split):
    start, expected = on_one_device
    assert_same_training(trained(program_of("transformer", keys | split), start=start)[0], expected)


@pytest.mark.slow
def test_a_run_resumes_exactly_and_survives_an_export(tmp_path):
    keys = MODEL | REFINED | {"optimizer.cautious_decay": True}
    whole = ultrajax.train(config_in(tmp_path, "whole", keys)).run_dir
    ultrajax.train(config_in(tmp_path, "parts", keys | {"training.stop_at_step": 5}))
    assert_same_run(ultrajax.train(config_in(tmp_path, "parts", keys)).run_dir, whole)

    export_model(whole, tmp_path / "export")
    import_model(tmp_path / "export", tmp_path / "again")
    before, after = (ultrajax.load_run(run).params for run in (whole, tmp_path / "again"))
    np.testing.assert_equal(jax.device_get(after), jax.device_get(before))


@pytest.mark.slow
def test_a_muon_run_can_take_up_the_refinements(tmp_path):
    run = ultrajax.train(config_in(tmp_path, "run", MUON | {"training.stop_at_step": 5})).run_dir
    assert ultrajax.train(config_in(tmp_path, "run", REFINED | by_name(run))).step > 5
