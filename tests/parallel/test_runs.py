"""Whole runs on a mesh: validation, samples, and resuming under another layout."""

import json

import jax
import numpy as np
import pytest

from tests.parallel.cases import MODELS, layout, program_of
from tests.support import (
    assert_trees_close,
    logged,
    random_batch,
    saved_arrays,
    text_layer,
    tiny_config,
)
from ultrajax import train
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

    # No size is set, so the run's 12 rows are shared between 6 of the 8 devices.
    with jax.default_device(None):
        run(tmp_path, "moved", {"training.batch_size": 6, "training.stop_at_step": 4})
    assert json.loads((folder / "run.json").read_text())["layout"]["replicas"] == 6
    assert find_checkpoint(folder).meta["batch_size"] == 2

    last = layout(2, fsdp=True) | {"parallel.fsdp.cpu_offload": True}
    result = run(tmp_path, "moved", last | {"generation.prompt": "to", "generation.top_k": 1})
    assert logged(folder, "loss") == pytest.approx(logged(expected.run_dir, "loss"), rel=1e-5)
    assert result.val_loss == pytest.approx(expected.val_loss, rel=1e-5)
    assert result.sample == expected.sample
    assert_trees_close(saved_arrays(folder), saved_arrays(expected.run_dir), 1e-4)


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
    keys |= {"model.n_layer": 1} if model != "hybrid" else {}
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
