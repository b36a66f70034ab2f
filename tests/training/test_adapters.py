"""Runs with `model.lora` or `training.frozen`: what they store, and what they start from."""

import json
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

from tests.models import families
from tests.support import (
    assert_same_run,
    assert_trees_close,
    forward,
    logged,
    random_tokens,
    saved_arrays,
    text_layer,
    tiny_config,
    tiny_layer,
)
from tests.training.tasks.test_runs import KILLED_AFTER_STEP_5
from ultrajax import load_config, load_run, train
from ultrajax.config.loading import revised
from ultrajax.errors import InputError
from ultrajax.inference.huggingface import export_model, import_model
from ultrajax.runs.manifest import read_manifest

pytestmark = pytest.mark.slow
LORA = {"rank": 2, "alpha": 6}
STILL = {"optimizer": {"learning_rate": 1e-12}}
QUERY = "params/blocks.transformer.attention.query"


def config(folder, name, start=None, lora=None, **training):
    """A run that starts from another describes no model of its own."""
    layer = tiny_layer() | text_layer(folder) | {"logging": {"output_dir": str(folder / name)}}
    layer["training"] |= {"checkpoint_interval_iters": 3, **training}
    if start:
        layer["training"]["init_checkpoint_path"] = str(folder / start)
        layer["model"] = {"lora": lora}
    return load_config(layer)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    train(config(folder, "base"))
    train(config(folder, "tuned", "base", LORA))
    return folder


def logits(run, ema=False):
    model = load_run(run, ema=ema)
    return forward(model.blueprint)(model.params, random_tokens(2, 8) % 10)[0]


def test_checkpoints_hold_the_adapters_and_their_moments_alone(folder):
    names = read_manifest(folder / "tuned/checkpoint/6").arrays
    assert {name.rpartition(".")[2] for name in names if "." in name} == {"lora_a", "lora_b"}
    base, tuned = saved_arrays(folder / "base"), saved_arrays(folder / "tuned")
    for name in (name for name in base if name.startswith("params/")):
        np.testing.assert_array_equal(tuned[name], base[name])
    assert tuned[f"{QUERY}.lora_b"].any()


@pytest.mark.parametrize("bits", [16, 4])
def test_a_killed_run_resumes_exactly_and_opens_after_its_base_is_deleted(folder, bits):
    lora, whole, parts = LORA | {"base_bits": bits}, f"whole{bits}", f"parts{bits}"
    shutil.copytree(folder / "base", folder / "copy", dirs_exist_ok=True)
    train(config(folder, whole, "copy", lora, ema_decay=0.5))
    table = config(folder, parts, "copy", lora, ema_decay=0.5).to_dict()
    command = [sys.executable, "-c", KILLED_AFTER_STEP_5, json.dumps(table)]
    killed = subprocess.run(command, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    shutil.rmtree(folder / "copy")
    train(config(folder, parts, "copy", lora, ema_decay=0.5))
    assert "Resuming from step 3" in (folder / parts / "training.log").read_text()
    assert_same_run(folder / parts, folder / whole)
    names = read_manifest(folder / parts / "checkpoint/6").arrays
    assert all("lora" in name for name in names if "." in name or "embedding" in name)
    export_model(folder / parts, folder / f"merged{bits}", ema=True)
    import_model(folder / f"merged{bits}", folder / f"plain{bits}")
    assert_trees_close(logits(folder / f"plain{bits}"), logits(folder / parts, ema=True), 1e-5)


def test_decoding_with_the_adapters_apart_equals_decoding_with_them_added_in(folder):
    model = load_run(folder / "tuned")
    ids = np.array([model.tokenizer.encode("to be or")], np.int32)
    arrays = saved_arrays(folder / "tuned")
    apart = jax.device_put({name: arrays[f"params/{name}"] for name in model.params})
    expected = forward(model.blueprint)(apart, ids)[0]
    assert_trees_close(forward(model.blueprint)(model.params, ids)[0], expected, 1e-5)
    texts = [model.generate("to be or", max_tokens=6, seed=0)]
    model.params = apart
    assert texts == [model.generate("to be or", max_tokens=6, seed=0)]


@pytest.mark.parametrize(
    ("name", "lora", "continues"),
    [("same", LORA, True), ("other", {"rank": 3}, False), ("full", None, False)],
)
def test_a_run_that_starts_from_adapters_begins_as_their_model(folder, name, lora, continues):
    result = train(revised(config(folder, name, "tuned", lora, max_iters=1), STILL))
    assert_trees_close(logits(result.run_dir), logits(folder / "tuned"), 1e-5)
    ours, base = saved_arrays(folder / name), saved_arrays(folder / "base")
    assert np.array_equal(ours[f"{QUERY}.kernel"], base[f"{QUERY}.kernel"]) == continues


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.01), (4, 0.16)])
def test_a_base_is_quantised_as_it_is_read_and_can_be_read_back(folder, bits, tolerance):
    name, back = f"bits{bits}", f"back{bits}"
    train(revised(config(folder, name, "base", LORA | {"base_bits": bits}, max_iters=1), STILL))
    train(revised(config(folder, back, name, max_iters=1), STILL))
    assert f"{QUERY}.kernel" not in saved_arrays(folder / name)
    read, base = (saved_arrays(folder / one)[f"{QUERY}.kernel"] for one in (back, "base"))
    assert_trees_close(read, base, tolerance)
    assert_trees_close(logits(folder / back), logits(folder / name), 1e-5)
    with pytest.raises(InputError, match="would be rounded away"):
        train(config(folder, "again", name, {"rank": 3, "base_bits": bits}))


@pytest.mark.parametrize(
    "model",
    [families.MOE, families.MAMBA3, families.DRAGON],
    ids=["experts", "mamba3", "dragon"],
)
def test_any_family_is_exported_merged_and_says_why_peft_cannot_take_it(tmp_path, model):
    layer = text_layer(tmp_path) | {"logging": {"output_dir": str(tmp_path / "run")}}
    train(tiny_config(model=model | {"lora": LORA | {"base_bits": 8}}, layer=layer))
    export_model(tmp_path / "run", tmp_path / "merged")
    import_model(tmp_path / "merged", tmp_path / "plain")
    assert_trees_close(logits(tmp_path / "plain"), logits(tmp_path / "run"), 1e-4)
    with pytest.raises(InputError, match=r"PEFT .* Export the merged model instead"):
        export_model(tmp_path / "run", tmp_path / "adapter", adapter=True)
    assert not (tmp_path / "adapter").exists()


def test_frozen_weights_stay_as_they_were_and_have_no_moments(folder):
    train(config(folder, "partly", "base", frozen=["embedding", "attention"]))
    base, ours = saved_arrays(folder / "base"), saved_arrays(folder / "partly")
    own = read_manifest(folder / "partly/checkpoint/6").arrays
    for name in (name.removeprefix("params/") for name in base if name.startswith("params/")):
        frozen = name == "embedding" or ".attention." in name
        assert np.array_equal(ours[f"params/{name}"], base[f"params/{name}"]) == frozen
        assert (f"params/{name}" in own) == (f"optimizer/adam/mu/{name}" in own) != frozen
    with pytest.raises(InputError, match=r"training\.frozen"):
        train(config(folder, "partly", "base", frozen=["embedding"], max_iters=7))


def test_a_branch_has_frozen_weights_of_its_own(folder):
    shutil.copytree(folder / "tuned", folder / "parent")
    keys = {"init_checkpoint_path": None, "branch_from": str(folder / "parent/checkpoint/3")}
    train(revised(config(folder, "branch", "base", LORA), {"training": keys}))
    shutil.rmtree(folder / "parent")
    np.testing.assert_equal(saved_arrays(folder / "branch"), saved_arrays(folder / "tuned"))
    assert logged(folder / "branch", "loss")[6] == logged(folder / "tuned", "loss")[6]


def test_damaged_or_missing_frozen_weights_are_named_and_nothing_is_set_aside(folder):
    run = shutil.copytree(folder / "tuned", folder / "damaged")
    files = (path for path in (run / "frozen/0/arrays").rglob("*") if path.is_file())
    largest = max(files, key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[::-1])
    with pytest.raises(InputError, match=r"needs its frozen weights.*checksum"):
        train(config(folder, "damaged", "base", LORA, max_iters=7))
    shutil.rmtree(run / "frozen")
    with pytest.raises(InputError, match=r"needs its frozen weights.*is missing"):
        load_run(run)
    assert sorted(path.name for path in (run / "checkpoint").iterdir()) == ["3", "6"]


def test_a_launch_that_ended_before_its_first_checkpoint_leaves_no_stale_weights(folder):
    run = shutil.copytree(folder / "tuned", folder / "stale")
    shutil.rmtree(run / "checkpoint")
    train(config(folder, "stale", "tuned", LORA | {"alpha": 2}, max_iters=1))
    stale, ours = (saved_arrays(folder / one)[f"{QUERY}.kernel"] for one in ("tuned", "stale"))
    assert not np.array_equal(ours, stale)
