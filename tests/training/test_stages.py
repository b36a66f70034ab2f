"""Stages and branches, against the unbroken run and against counts made by hand."""

import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.support import assert_same_run, logged, saved_arrays, tiny_program
from tests.training.runs import STEPS, config_in
from ultrajax import Callback, InputError, load_run, train
from ultrajax.runs.layout import read_info
from ultrajax.runs.report import rows_of
from ultrajax.training.planning import plan
from ultrajax.training.preview import training_rows
from ultrajax.training.program import Program


def staged(folder, name, overrides=None, stages=2):
    """Steps of 4 x 8 tokens; after step 4 of 6 x 8, from a mix; after step 8 of 6 x 24."""
    (folder / "other.txt").write_text("not to be is that\n" * 30)
    mix = [{"type": "local_text", "path": str(folder / file)} for file in ("other.txt", "text.txt")]
    both = [
        {"from_step": 4, "rows_per_step": 6, "mix": mix},
        {"from_step": 8, "block_size": 24, "weights": [1, 3]},
    ]
    keys = {
        "training.stages": both[:stages],
        "training.eval_interval_iters": 3,
        "training.keep_checkpoints": STEPS,
    }
    return config_in(folder, name, keys | (overrides or {}))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """With a checkpoint at every step, and the batches that the steps were given."""
    folder, batches, place = tmp_path_factory.mktemp("stages"), [], Program.place
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Program, "place", lambda self, b: batches.append(b) or place(self, b))
        run = train(staged(folder, "run", {"training.checkpoint_interval_iters": 1})).run_dir
    return folder, run, batches


def as_killed(run, folder, step):
    """A copy whose log is ahead of its last checkpoint."""
    copy = shutil.copytree(run, folder)
    for later in range(step + 1, STEPS + 1):
        shutil.rmtree(copy / "checkpoint" / str(later))
    return copy


@pytest.mark.parametrize(
    "step", [8, *(pytest.param(step, marks=pytest.mark.slow) for step in (3, 4, 5, 7, 9))]
)
def test_a_resume_near_a_boundary_equals_the_unbroken_run(unbroken, step):
    folder, run, _ = unbroken
    copy = as_killed(run, folder / f"killed{step}", step)
    train(staged(folder, copy.name))
    assert_same_run(copy, run)
    for name in ("tokens", "val_loss"):
        assert logged(copy, name) == logged(run, name)


_KILLED = """
import os, signal, sys, ultrajax
class Kill(ultrajax.Callback):
    def on_log(self, step, metrics):
        if step == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)
ultrajax.train(ultrajax.load_config(sys.argv[1]), [Kill()])
"""


@pytest.mark.slow
def test_a_run_killed_at_and_around_each_boundary_equals_the_unbroken_one(unbroken):
    folder, run, _ = unbroken
    keys = {"training.checkpoint_interval_iters": 1, "parallel.checkpoint.async_write": False}
    config = staged(folder, "sigkill", keys)
    (file := folder / "sigkill.json").write_text(json.dumps(config.to_dict()))
    for saved in (3, 4, 5, 7, 8, 9):
        ended = subprocess.run([sys.executable, "-c", _KILLED, file, str(saved + 1)])
        assert ended.returncode == -signal.SIGKILL
    assert_same_run(train(config).run_dir, run)


def test_tokens_and_flops_count_each_stage_at_its_own_size(unbroken):
    _, run, batches = unbroken
    assert [batch.inputs.shape for batch in batches] == [(4, 8)] * 4 + [(6, 8)] * 4 + [(6, 24)] * 4
    tokens = np.cumsum([batch.inputs.size for batch in batches]).tolist()
    assert list(logged(run, "tokens").values()) == [row["tokens"] for row in rows_of(run)] == tokens
    flops = load_run(run).blueprint.flops_per_token
    assert rows_of(run)[-1]["flops"] == pytest.approx(320 * flops(8) + 576 * flops(24))


def test_a_budget_ends_the_run_at_the_first_step_that_spends_it():
    stages = [{"from_step": 2, "rows_per_step": 8}, {"from_step": 5, "block_size": 16}]

    def steps(key, amount):
        return tiny_program({"training.stages": stages, key: amount}).length.total_steps

    # Two steps of 32 tokens, three of 64, and then steps of 128.
    for tokens, expected in {1: 1, 64: 2, 65: 3, 256: 5, 257: 6, 513: 8}.items():
        assert steps("training.max_tokens", tokens) == expected
    flops = tiny_program().blueprint.flops_per_token
    spent = float(256 * flops(8) + 256 * flops(16))
    assert [steps("training.max_flops", spent + extra) for extra in (0, 1)] == [7, 8]


def test_validation_scores_the_same_rows_in_every_stage(unbroken):
    _, run, _ = unbroken
    model = load_run(run)
    assert logged(run, "val_loss")[STEPS] == pytest.approx(model.evaluate_dataset().loss, 1e-5)
    assert list(logged(run, "val_loss/stage0/local_text_0")) == [3, 6, 9, 12]
    assert (load_run(run, 8).context_length, model.context_length) == (8, 24)


def test_preview_shows_the_rows_that_each_step_was_given(unbroken):
    folder, _, batches = unbroken
    for step, batch in enumerate(batches, start=1):
        _, rows = training_rows(staged(folder, "unused"), step, None)
        np.testing.assert_equal([row.ids[1:] for row in rows], batch.targets)
    with pytest.raises(InputError, match="the run has 12 steps"):
        training_rows(staged(folder, "unused"), STEPS + 1, None)


@pytest.mark.slow
def test_a_resume_accepts_only_the_stages_that_lie_ahead(unbroken):
    folder, run, _ = unbroken
    grown = train(staged(folder, "grown", {"training.stop_at_step": 4}, stages=0)).run_dir
    late = {"training.stages": [{"from_step": 3, "rows_per_step": 6}]}
    with pytest.raises(InputError, match=r"stages\[0\].from_step: unset -> 3, too late at step 4"):
        train(staged(folder, "grown", late))
    train(staged(folder, "grown"))
    assert_same_run(grown, run)


def test_a_stage_that_has_begun_stays_as_it_is(unbroken):
    folder, _, _ = unbroken
    with pytest.raises(InputError, match=r"stages\[1\].block_size: 24 -> unset"):
        train(staged(folder, "run", stages=1))
    config = staged(folder, "run")
    (folder / "other.txt").write_text("to be\n" * 99)
    with pytest.raises(InputError, match="contents of a stage's data"):
        train(config)


@pytest.mark.parametrize("resumed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_branch_with_nothing_changed_equals_its_parent(unbroken, resumed):
    (folder, run, _), name = unbroken, f"branch_{resumed}"
    files = {path: path.stat().st_mtime_ns for path in (folder / "run").rglob("*")}
    keys = {"training.branch_from": str(run / "checkpoint" / "9")}

    class Stop(Callback):
        def on_log(self, step, metrics):
            return step == 10

    if resumed:
        train(staged(folder, name, keys), [Stop()])
    branch = train(staged(folder, name, keys)).run_dir
    assert logged(branch, "loss") == {k: v for k, v in logged(run, "loss").items() if k > 9}
    np.testing.assert_equal(saved_arrays(branch), saved_arrays(run))
    assert read_info(branch)["branched_from"]["step"] == 9
    assert load_run(branch).tokenizer.fingerprint == load_run(run).tokenizer.fingerprint
    assert files == {path: path.stat().st_mtime_ns for path in (folder / "run").rglob("*")}


def test_a_branch_cools_down_on_new_data_with_its_parents_moments(unbroken):
    folder, run, _ = unbroken
    only = [{"type": "local_text", "path": str(folder / "other.txt")}]
    keys = {
        "training.branch_from": str(run / "checkpoint" / "2"),
        "training.stages": [{"from_step": 2, "mix": only}],
        "training.max_iters": 4,
        "optimizer.lr_schedule": {"type": "wsd", "warmup_steps": 2, "decay_fraction": 0.5},
    }
    branch = train(staged(folder, "cool", keys)).run_dir
    assert logged(branch, "lr") == pytest.approx({3: 1e-2, 4: 5e-3})
    assert logged(branch, "loss")[3] != logged(run, "loss")[3]
    counts = [array for name, array in saved_arrays(branch).items() if name.endswith("count")]
    assert counts and all(count == 4 for count in counts)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("new", {"training.block_size": 16}, "Cannot branch.*\n.*block_size: 8 -> 16"),
        ("new", {"training.max_iters": 6}, "no step to take"),
        ("new", {"training.max_iters": 600}, "would jump"),
        ("run", {}, "a folder of its own"),
    ],
)
def test_a_branch_that_cannot_be_is_refused(unbroken, name, keys, message):
    folder, run, _ = unbroken
    with pytest.raises(InputError, match=message):
        train(staged(folder, name, keys | {"training.branch_from": str(run / "checkpoint/7")}))
    assert not (folder / "new").exists()


@pytest.mark.parametrize(
    ("stages", "keys", "message"),
    [
        ([{"from_step": 2}], {}, "must set mix"),
        ([{"from_step": 2, "block_size": 4}] * 2, {}, "must be above"),
        ([{"from_step": 2, "weights": [1]}], {}, "needs dataset.mix"),
        ([{"from_step": 2, "block_size": 4}], {"training.epochs": 1}, "training.epochs"),
        (
            [{"from_step": 2, "block_size": 16}],
            {"model.position": "learned", "model.max_positions": 8},
            r"stages\[0\].*\n.*max_positions = 8",
        ),
    ],
)
def test_a_stage_that_cannot_be_is_refused(tmp_path, stages, keys, message):
    with pytest.raises(InputError, match=message):
        config_in(tmp_path, "run", keys | {"training.stages": stages})


@pytest.mark.slow
def test_stages_on_several_devices_learn_what_they_do_on_one(unbroken):
    folder, run, _ = unbroken
    keys = {"parallel.mode": "fsdp", "parallel.data.size": 2, "training.rows_per_step": 4}
    keys |= {"parallel.fsdp.enabled": True, "training.ema_decay": 0.9}
    sharded = train(staged(folder, "sharded", keys)).run_dir
    for name in ("loss", "val_loss", "tokens"):
        assert logged(sharded, name) == pytest.approx(logged(run, name), rel=1e-4)
    with pytest.raises(InputError, match=r"stages\[0\].* 6 cannot be divided"):
        train(staged(folder, "undivided", keys | {"parallel.data.size": 4}))


@pytest.mark.slow
def test_plan_gives_the_needs_of_the_largest_stage(unbroken):
    found = plan(staged(unbroken[0], "unused"))
    sizes = [(s["from_step"], s["rows_per_step"], s["block_size"]) for s in found["stages"]]
    assert sizes == [(0, 4, 8), (4, 6, 8), (8, 6, 24)]
    assert found["bytes_per_device"] == max(s["bytes_per_device"] for s in found["stages"])
