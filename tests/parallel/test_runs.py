"""Whole runs on a mesh: validation, samples, and resuming under another layout."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.parallel.cases import MODELS, layout, program_of
from tests.support import (
    assert_trees_close,
    logged,
    random_batch,
    saved_arrays,
    text_layer,
    tiny_config,
)
from ultrajax import InputError, load_run, train
from ultrajax.main import main
from ultrajax.runs.launch import find_checkpoint

PIPELINED = layout(2, 2, fsdp=True, stages=2)


def run(folder, name, keys):
    shared = {
        "logging.output_dir": str(folder / name),
        "model.dropout": 0.1,
        "optimizer.eps": 1e-3,
        "training.max_iters": 6,
    }
    return train(tiny_config(shared | keys, layer=text_layer(folder, words=400)))


@pytest.mark.slow
def test_a_run_moves_between_meshes_and_ends_as_on_one_device(tmp_path):
    expected = run(tmp_path, "one", layout() | {"generation.prompt": "to", "generation.top_k": 1})
    first = PIPELINED | {"training.stop_at_step": 2, "parallel.checkpoint.async_write": False}
    folder = run(tmp_path, "moved", first).run_dir
    assert json.loads((folder / "run.json").read_text())["layout"]["stages"] == 2

    # Six devices pad the width of 16 to 18, which a checkpoint does not show.
    run(tmp_path, "moved", layout(3, context=2, fsdp=True) | {"training.stop_at_step": 3})
    assert saved_arrays(folder)["params/embedding"].shape == (128, 16)

    # No size is set, so the run's 12 rows are shared between 6 of the 8 devices.
    with jax.default_device(None):
        run(tmp_path, "moved", {"training.batch_size": 4, "training.stop_at_step": 4})
    assert json.loads((folder / "run.json").read_text())["layout"]["replicas"] == 6
    assert find_checkpoint(folder).meta["batch_size"] == 2

    last = layout(6, fsdp=True) | {"parallel.fsdp.cpu_offload": True, "parallel.fsdp.group_size": 3}
    result = run(tmp_path, "moved", last | {"generation.prompt": "to", "generation.top_k": 1})
    assert logged(folder, "loss") == pytest.approx(logged(expected.run_dir, "loss"), rel=1e-5)
    assert result.val_loss == pytest.approx(expected.val_loss, rel=1e-5)
    assert result.sample == expected.sample
    assert_trees_close(saved_arrays(folder), saved_arrays(expected.run_dir), 1e-4)


@pytest.mark.slow
def test_fsdp_with_muon_resumes_on_seven_devices_and_then_on_three(tmp_path):
    """Seven pad the width to 21, so that one shard lies wholly past the 18 that three take."""
    keys = {
        "training.rows_per_step": 21,
        "training.batch_size": 21,
        "optimizer.name": "muon_hybrid_exp",
        "optimizer.muon.enabled": True,
    }
    expected = run(tmp_path, "one", keys).run_dir
    for devices, step in ((3, 2), (7, 4), (3, 6)):
        spread = {"parallel.data.size": devices, "parallel.fsdp.enabled": True}
        folder = run(tmp_path, "moved", keys | spread | {"training.stop_at_step": step}).run_dir
    assert_trees_close(saved_arrays(folder), saved_arrays(expected), 1e-4)
    texts = [load_run(one).generate("to", max_tokens=8, top_k=1) for one in (folder, expected)]
    assert texts[0] == texts[1]


@pytest.mark.slow
def test_adapters_on_four_bit_weights_train_sample_and_export_on_three_devices(tmp_path):
    """Three pad the 8 bytes of a row of codes, whose two halves hold different columns."""
    keys = {
        "training.init_checkpoint_path": str(run(tmp_path, "base", layout()).run_dir),
        "model.lora": {"rank": 2, "base_bits": 4},
        "generation.prompt": "to",
        "generation.top_k": 1,
    }
    one = run(tmp_path, "one", keys | layout())
    three = run(tmp_path, "three", keys | layout(3, fsdp=True))
    assert logged(three.run_dir, "loss") == pytest.approx(logged(one.run_dir, "loss"), rel=1e-5)
    assert three.sample == one.sample
    for result in (one, three):
        folder = result.run_dir
        assert main(["export", f"--run={folder}", f"--output_dir={folder}-hub"]) == 0
    exports = (load_file(tmp_path / f"{name}-hub/model.safetensors") for name in ("three", "one"))
    assert_trees_close(*exports, 1e-4)


@pytest.mark.slow
def test_initial_weights_of_a_near_size_do_not_pass_for_padded_ones(tmp_path):
    keys = {"model.intermediate_size": 23, "training.stop_at_step": 1}
    base = run(tmp_path, "base", layout() | keys).run_dir
    with pytest.raises(InputError, match=r"has shape \(2, 16, 23\), not \(2, 16, 24\)"):
        run(tmp_path, "split", layout(1, 2) | {"training.init_checkpoint_path": str(base)})


def test_validation_of_any_number_of_rows_is_that_of_one_device():
    plain, spread = (program_of("transformer", keys) for keys in (layout(), PIPELINED))
    params = plain.init_state().params
    placed = spread.init_state().params
    rows = random_batch(17, real=[8, 3] * 8 + [1])
    losses = np.array(plain.scorer.row_losses(params, rows))
    for count in (1, 7, 17):
        batch = jax.tree.map(lambda a, count=count: a[:count], rows)
        score = spread.scorer.score(placed, [batch])
        assert score.tokens == batch.weights.sum()
        assert score.nats == pytest.approx(losses[:count].sum(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model", [name for name in MODELS if name != "dre"])
def test_state_that_persists_across_steps_is_cut_with_its_rows_and_heads(model):
    """A budget that spans a row, DRE's or an expert's, is refused with truncation."""
    keys = {"training.tbptt_chunk_size": 4, "training.tbptt_persist_across_steps": True}
    keys |= {"model.n_layer": {"hybrid": 4, "gated_delta": 2}.get(model, 1)}
    keys |= {"model.moe.capacity_factor": None} if model == "moe" else {}
    keys |= {"model.sliding_window": 6} if "n_kv_head" in MODELS[model] else {}
    batch = random_batch(12)._replace(resets=np.arange(12) % 3 == 0)
    ends = []
    for program in (program_of(model, keys | one) for one in (layout(), layout(2, 2, parts=2))):
        state = program.init_state()
        for _ in range(2):
            state, metrics = program.compile_step()(state, program.place(batch))
        ends.append((state.carry, metrics["loss"], metrics["grad_norm"]))
    assert_trees_close(*ends, 1e-4)
    largest = max(jax.tree.leaves(state.carry), key=lambda leaf: leaf.size)
    assert largest.addressable_shards[0].data.size == largest.size // 4
