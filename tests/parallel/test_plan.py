"""`plan`, and meshes on devices that are not there."""

import importlib.util
import json
import re

import jax
import numpy as np
import pytest

from tests.kernels.support import h100_devices, needs_pallas
from tests.parallel.cases import OFFLOAD, layout
from tests.support import tiny_config, tiny_layer
from ultrajax import load_config
from ultrajax.errors import InputError
from ultrajax.main import main
from ultrajax.parallel import topologies
from ultrajax.parallel.layout import Layout
from ultrajax.parallel.mesh import build_mesh
from ultrajax.parallel.topologies import absent_devices
from ultrajax.training.planning import plan
from ultrajax.training.program import Program

# The least that the Pallas kernels take.
SMALL = {
    "model": {"n_layer": 1, "n_embd": 128, "intermediate_size": 128, "vocab_size": 256},
    "training": {"block_size": 128, "batch_size": 1},
}


def needs_compiler(topology):
    if topology.startswith("h"):
        h100_devices()
    elif importlib.util.find_spec("libtpu") is None:
        pytest.skip("needs libtpu")


def test_the_command_prints_the_needs_of_the_step(tmp_path, capsys):
    (tmp_path / "tiny.json").write_text(json.dumps(tiny_layer()))
    keys = ["model.vocab_size=128", "model.tie_word_embeddings=true", "parallel.data.size=2"]
    assert (
        main(["plan", f"--config={tmp_path / 'tiny.json'}", *(f"--config.{k}" for k in keys)]) == 0
    )
    report = json.loads(capsys.readouterr().out)
    matrices = 128 * 16 + 2 * (4 * 16 * 16 + 3 * 16 * 24)
    parameters = matrices + 5 * 16
    assert report["parameters"] == parameters
    assert report["flops_per_token"] == 6 * matrices + 2 * 6 * 8 * 16
    assert 16 * parameters < report["bytes_per_device"] < 2**20
    assert report["sent_bytes_per_device"] == {"data": pytest.approx(4 * parameters, abs=8)}
    assert (report["fits"], report["rows_per_step"]) == (True, 8)
    assert report["kernels"]["cross_entropy"] == "xla"
    parts = report["bytes_by_part"]
    assert parts["weights"] == parts["gradients"] == 4 * parameters
    assert parts["moments"] == pytest.approx(8 * parameters, abs=32)
    assert sum(parts.values()) == report["bytes_per_device"]
    assert report["estimate"] is None  # no speed is known for a CPU


@pytest.mark.slow
def test_the_suggested_arguments_give_the_suggested_plans(tmp_path, capsys):
    (tmp_path / "tiny.json").write_text(json.dumps(tiny_layer()))
    command = ["plan", f"--config={tmp_path / 'tiny.json'}", "--config.model.vocab_size=128"]
    with jax.default_device(None):
        assert main([*command, "--suggest"]) == 0
        suggestions = json.loads(capsys.readouterr().out)
        assert len({json.dumps(one["layout"]) for one in suggestions}) == 3
        for suggestion in suggestions:
            assert main([*command, *suggestion.pop("arguments").split()]) == 0
            report = json.loads(capsys.readouterr().out)
            for field in ("layout", "batch_size", "bytes_per_device", "sent_bytes_per_device"):
                assert report[field] == suggestion[field]
            assert (report["fits"], report["rows_per_step"]) == (True, 32)


@pytest.mark.parametrize(
    ("name", "grid"),
    [
        ("v5e-256", "16x16"),
        ("v6e-32", "4x8"),
        ("v4-8", "2x2x1"),
        ("v5p-64", "2x4x4"),
        ("v5p-128", "4x4x4"),
        ("v5p-512", "4x8x8"),
        ("v5p-2048", "8x8x16"),
        ("v5p-12288", "16x16x24"),
    ],
)
def test_a_tpu_has_the_grid_that_the_cloud_sells_by_that_name(monkeypatch, name, grid):
    monkeypatch.setattr(topologies, "_tpus", lambda _, *described: described)
    assert absent_devices(name) == (name.partition("-")[0], grid, 1)


@pytest.mark.parametrize("name", ["v5p-4", "v5p-9", "v4-96"])
def test_a_tpu_that_is_not_sold_is_refused(name):
    with pytest.raises(InputError, match="multiple of 128"):
        absent_devices(name)


@pytest.mark.parametrize("name", ["", "v5e", "v9:2x2", "h100:2x2", "h100:0", "v5p-", "h100:8*2"])
def test_an_unknown_topology_is_refused_with_examples(name):
    with pytest.raises(InputError, match="v5e:4x4"):
        absent_devices(name)


@needs_pallas
@pytest.mark.compiles
@pytest.mark.filterwarnings("error:.*compilation cache")
@pytest.mark.parametrize("topology", ["v5e:1", "h100:2"])
def test_absent_devices_get_their_own_kernels_and_precision(topology):
    needs_compiler(topology)
    report = plan(tiny_config(layer=SMALL), topology)
    assert (report["fits"], report["precision"]) == (True, "bfloat16")
    assert report["kernels"]["attention"] == "pallas"
    assert report["layout"]["replicas"] == int(topology[-1])
    estimate = report["estimate"]
    parts = sum(estimate["step_seconds_by_part"].values())
    assert estimate["step_seconds"] == pytest.approx(parts, rel=0.01)
    assert estimate["hours_to_finish"] == pytest.approx(6 * parts / 3600, rel=0.01)


@needs_pallas
@pytest.mark.compiles
def test_a_plan_with_cudnn_compiles_or_says_why_it_cannot():
    needs_compiler("h100:1")
    config = tiny_config({"model.kernels.attention": "cudnn"}, layer=SMALL)
    if jax.__version_info__ < (0, 12):
        assert plan(config, "h100:1")["kernels"]["attention"] == "cudnn"
    else:
        with pytest.raises(InputError, match="only for a GPU that is there"):
            plan(config, "h100:1")


@needs_pallas
@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("topology", ["v5e:2x4", "h100:8"])
def test_every_split_at_once_compiles_with_the_kernels(topology):
    needs_compiler(topology)
    keys = layout(2, 2, fsdp=True, stages=2) | OFFLOAD | {"model.n_layer": 2}
    report = plan(tiny_config(keys, layer=SMALL), topology)
    assert (report["fits"], report["kernels"]["attention"]) == (True, "pallas")
    assert {"data", "stage", "tensor"} <= set(report["sent_bytes_per_device"])


@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("topology", ["v5e:1", "h100:1"])
def test_a_step_that_is_too_large_does_not_fit(topology):
    needs_compiler(topology)
    assert not plan(tiny_config({"model.vocab_size": 2**25}, layer=SMALL), topology)["fits"]


@pytest.mark.compiles
def test_a_mesh_follows_the_links_between_chips_and_slices():
    needs_compiler("v5e")
    devices = absent_devices("v5e:4x4*2").devices
    mesh = build_mesh(Layout(replicas=8, tensor=4), devices)
    for group in mesh.devices.reshape(8, 4):
        assert len({device.slice_index for device in group}) == 1
        steps = np.abs(np.diff([device.coords for device in group], axis=0)).sum(1)
        assert steps.tolist() == [1, 1, 1]
    stages = build_mesh(Layout(stages=2, replicas=16), devices).devices
    assert [{device.slice_index for device in stage.flat} for stage in stages] == [{0}, {1}]
    with pytest.raises(InputError, match=r"parallel.tensor.size = 32 cannot span"):
        build_mesh(Layout(tensor=32), devices)


@needs_pallas
@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("preset", "topology", "op"),
    [
        ("llama1b", "h100:1", "attention"),
        ("llama8b", "h100:8", "attention"),
        ("llama8b", "v6e-64", "attention"),
        ("llama8b", "v5e-256", "attention"),
        ("mamba2_1b", "h100:8", "ssd"),
        ("moe30b", "h100:16", "experts"),
        ("moe30b", "v5p-64", "attention"),
    ],
)
def test_the_presets_fit(preset, topology, op):
    needs_compiler(topology)
    report = plan(load_config(preset), topology)
    assert (report["fits"], report["kernels"][op]) == (True, "pallas")


def one_row(length, context=8):
    keys = {"training.block_size": length, "training.rows_per_step": 1}
    return keys | {"parallel.context.size": context, "parallel.fsdp.enabled": True}


LLAMA_70B = {
    "model.n_layer": 80,
    "model.n_embd": 8192,
    "model.n_head": 64,
    "model.intermediate_size": 28_672,
    "training.fuse_micro_batches": False,
}


@needs_pallas
@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("preset", "keys", "topology", "op"),
    [
        ("llama8b", one_row(2**17), "h100:8", "attention"),
        ("mamba2_1b", one_row(2**20), "h100:8", "ssd"),
        ("llama8b", LLAMA_70B, "h100:64", "attention"),
        ("llama8b", LLAMA_70B, "v5p-128", "attention"),
    ],
)
def test_long_rows_and_large_models_fit(preset, keys, topology, op):
    needs_compiler(topology)
    report = plan(load_config(preset, overrides=keys | {f"model.kernels.{op}": "pallas"}), topology)
    assert (report["fits"], report["kernels"][op]) == (True, "pallas")


@needs_pallas
@pytest.mark.slow
@pytest.mark.compiles
@pytest.mark.parametrize("preset", ["llama1b", "mamba2_1b"])
def test_activations_fall_in_proportion_to_the_context_size(preset):
    needs_compiler("h100:8")

    def activations(context):
        keys = {"model.n_layer": 16, "model.vocab_size": 256, "training.recompute": "none"}
        config = load_config(preset, overrides=keys | one_row(2**17, context))
        return plan(config, "h100:8")["bytes_by_part"]["activations"]

    assert activations(2) / activations(8) == pytest.approx(4, rel=0.1)


@needs_pallas
@pytest.mark.slow
@pytest.mark.compiles
def test_products_run_while_each_layer_is_gathered_and_scattered():
    needs_compiler("h100:8")
    config = load_config("llama8b", overrides={"model.n_layer": 4, "training.rows_per_step": 8})
    absent = absent_devices("h100:8")
    with absent.targeted():
        program = Program(config, vocab_size=256, train_tokens=10**9, devices=absent.devices)
        scheduled = program.compile_step().as_text().partition("\nENTRY")[0]  # the loops
    events = re.findall(r" ((?:all-gather|reduce-scatter)[-a-z]*)\(|(__cublas)", scheduled)
    order = re.sub(r"(__cublas )+", "products ", " ".join(map("".join, events)) + " ")
    spans = re.findall(r"(\S+)-start products \1-done", order)
    assert sorted(spans) == ["all-gather", "all-gather", "reduce-scatter"], order
    assert len(re.findall("gather|scatter", order)) == 2 * len(spans), order
