"""Adapters in PEFT's layout, as files: what is read, and what is refused."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.inference.files import exported
from tests.support import TRANSFORMER, VOCAB, model_config
from ultrajax import load_config
from ultrajax.errors import InputError
from ultrajax.inference.huggingface import export_model, import_model
from ultrajax.models.blueprint import Blueprint

MODULE = "base_model.model.model.layers.1.mlp.up_proj"
A, B = (f"{MODULE}.lora_{factor}.weight" for factor in "AB")
NORMAL = np.random.default_rng(0).standard_normal
FACTORS = {A: NORMAL((2, 16), np.float32), B: NORMAL((24, 2), np.float32)}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder, blueprint = tmp_path_factory.mktemp("base"), Blueprint(model_config(TRANSFORMER), VOCAB)
    params = {name: NORMAL(like.shape, np.float32) for name, like in blueprint.shapes().items()}
    (folder / "config.json").write_text(json.dumps(exported(blueprint, params, folder)))
    return folder


def adapter_in(folder, base, factors=FACTORS, **keys):
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "base_model_name_or_path": str(base)}
    (folder := folder / "adapter").mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(settings | keys))
    save_file(factors, folder / "adapter_model.safetensors")
    return folder


def test_an_adapter_is_added_to_its_own_layer_and_comes_back_out(tmp_path, base):
    import_model(adapter_in(tmp_path, "/moved/away"), tmp_path / "run", base=base)
    export_model(tmp_path / "run", tmp_path / "merged")
    expected = load_file(base / "model.safetensors")
    expected["model.layers.1.mlp.up_proj.weight"] += 3 * FACTORS[B] @ FACTORS[A]
    merged = load_file(tmp_path / "merged/model.safetensors")
    assert merged.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(merged[name], values, atol=1e-5, err_msg=name)

    export_model(tmp_path / "run", tmp_path / "again", adapter=True)
    again = load_file(tmp_path / "again/adapter_model.safetensors")
    np.testing.assert_equal({name: one for name, one in again.items() if one.any()}, FACTORS)
    settings = json.loads((tmp_path / "again/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(base)
    assert (settings["r"], settings["lora_alpha"]) == (2, 6)
    keys = {"training.init_checkpoint_path": str(tmp_path / "run"), "dataset": {"type": "dummy"}}
    tuning = load_config("lora", overrides=keys)
    assert (tuning.model.lora.rank, tuning.model.lora.scale) == (2, 3)


def test_a_small_adapter_survives_a_merge_in_bfloat16(tmp_path, base):
    small = {A: np.ones((2, 16), np.float32), B: np.full((24, 2), 1e-4, np.float32)}
    import_model(base, tmp_path / "plain")
    export_model(tmp_path / "plain", tmp_path / "rounded", dtype="bfloat16")
    import_model(adapter_in(tmp_path, tmp_path / "rounded", small), tmp_path / "run")
    export_model(tmp_path / "run", tmp_path / "merged", dtype="bfloat16")
    before, after = (
        load_file(tmp_path / one / "model.safetensors")["model.layers.1.mlp.up_proj.weight"]
        for one in ("rounded", "merged")
    )
    # Rounding to the nearest would lose most of it.
    assert (after.astype(float) - before.astype(float)).mean() == pytest.approx(6e-4, rel=0.35)


@pytest.mark.parametrize(
    ("factors", "keys", "message"),
    [
        (FACTORS, {"use_dora": True}, "use_dora = true is not supported"),
        (FACTORS, {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        (FACTORS, {"a_future_variant": {"size": 2}}, "a_future_variant"),
        (FACTORS, {"init_lora_weights": "pissa"}, "init_lora_weights"),
        (FACTORS, {"peft_type": "IA3"}, "peft_type"),
        (FACTORS, {"revision": "v2"}, "revision v2.*--base"),
        (FACTORS, {"base_model_name_or_path": None}, "names no base model"),
        (FACTORS, {"base_model_name_or_path": "/moved/away"}, "/moved/away.*--base"),
        (FACTORS, {"r": 4}, "up_proj has shapes"),
        (FACTORS, {"lora_alpha": "6"}, "no positive number"),
        (FACTORS, {"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({A: FACTORS[A]}, {}, "up_proj has shapes"),
        (FACTORS | {B: np.nan * FACTORS[B]}, {}, "not finite"),
        ({A.replace("layers.1", "layers.2"): FACTORS[A]}, {}, "fits no projection"),
        (FACTORS | {"base_model.model.lm_head.weight": FACTORS[A]}, {}, "lm_head.weight is no"),
    ],
)
def test_what_we_would_compute_otherwise_is_refused(tmp_path, base, factors, keys, message):
    with pytest.raises(InputError, match=message):
        import_model(adapter_in(tmp_path, base, factors, **keys), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_an_adapter_beside_a_config_or_a_model_is_never_left_out(tmp_path, base):
    def tuning(start):
        keys = {"training.init_checkpoint_path": str(start), "dataset": {"type": "dummy"}}
        return load_config("finetune", overrides=keys)

    folder = adapter_in(tmp_path, base)
    shutil.copy(base / "config.json", folder)
    import_model(folder, tmp_path / "named")
    shutil.copy(base / "model.safetensors", folder)
    with pytest.raises(InputError, match=r"both a model and an adapter.*--base"):
        import_model(folder, tmp_path / "own")
    import_model(folder, tmp_path / "own", base=folder)
    assert [tuning(tmp_path / run).model.lora.rank for run in ("named", "own")] == [2, 2]
    with pytest.raises(InputError, match="is an adapter"):
        tuning(folder)
    with pytest.raises(InputError, match="is an adapter"):
        import_model(adapter_in(tmp_path / "own", folder), tmp_path / "stacked")


def test_a_model_and_an_adapter_are_not_taken_for_each_other(tmp_path, base):
    with pytest.raises(InputError, match="--base is for an adapter"):
        import_model(base, tmp_path / "run", base=base)
    import_model(base, tmp_path / "run")
    with pytest.raises(InputError, match="has no adapter"):
        export_model(tmp_path / "run", tmp_path / "out", adapter=True)
    adapter = str(adapter_in(tmp_path, base))
    with pytest.raises(InputError, match=r"is an adapter.*ultrajax import"):
        load_config("lora", overrides={"training.init_checkpoint_path": adapter})
