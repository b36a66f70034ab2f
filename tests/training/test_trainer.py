import json
import logging
import math
import shutil

import jax
import numpy as np
import pytest

from tests.support import assert_same_run, logged, saved_arrays, tiny_config
from tests.training.runs import STEPS, config_in
from ultrajax import Diverged, InputError, UltrajaxError, train
from ultrajax.data import open_data
from ultrajax.engine.score import Score
from ultrajax.training.hooks import Validate
from ultrajax.training.program import Program


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return train(config_in(folder, "run", {"generation.prompt": "to be"}))


def test_a_run_learns_and_fills_its_directory(unbroken):
    run, losses = unbroken.run_dir, logged(unbroken.run_dir, "loss")
    assert list(losses) == list(range(1, STEPS + 1))
    assert losses[STEPS] < losses[1] - 0.3
    assert logged(run, "tokens")[STEPS] == STEPS * 32
    assert list(logged(run, "val_loss")) == [6, STEPS]
    assert (unbroken.loss, unbroken.val_loss) == (losses[STEPS], logged(run, "val_loss")[STEPS])
    assert unbroken.sample.startswith("to be")
    assert unbroken.sample in (run / "samples.txt").read_text()
    kernels = json.loads((run / "run.json").read_text())["kernels"]
    assert kernels == dict.fromkeys(["attention", "cross_entropy", "rms_norm", "swiglu"], "xla")


def test_three_stops_across_a_pass_change_no_bit(unbroken, tmp_path):
    assert 4 < open_data(config_in(tmp_path, "run")).epoch_tokens / 32 < 7
    for stop in (3, 4, 9, None):
        result = train(config_in(tmp_path, "run", {"training.stop_at_step": stop}))
        assert result.step == (stop or STEPS)
    assert_same_run(result.run_dir, unbroken.run_dir)


def test_a_finished_run_says_so_and_stays_as_it_is(unbroken, caplog):
    before = (unbroken.run_dir / "metrics.jsonl").read_text()
    with caplog.at_level(logging.INFO):
        result = train(config_in(unbroken.run_dir.parent, "run"))
    assert "is finished" in caplog.text
    assert (result.step, result.val_loss) == (STEPS, unbroken.val_loss)
    assert (unbroken.run_dir / "metrics.jsonl").read_text() == before


def test_a_resume_refuses_other_rows_per_step(unbroken):
    with pytest.raises(InputError, match="batch_size"):
        train(config_in(unbroken.run_dir.parent, "run", {"training.batch_size": 2}))


def test_a_resume_by_name_may_switch_to_muon(unbroken, tmp_path):
    run = shutil.copytree(unbroken.run_dir, tmp_path / "run")
    keys = {
        "training.launch_mode": "resume_exact_run",
        "training.resume_run_dir": str(run),
        "training.max_iters": STEPS + 1,
        "training.allow_rate_jump": True,
        "optimizer": {"name": "muon_hybrid_exp", "muon": {"enabled": True}},
    }
    train(config_in(unbroken.run_dir.parent, "run", keys | {"logging.output_dir": str(run)}))
    arrays = saved_arrays(run)
    assert arrays["optimizer/adam/count"] == STEPS + 1
    assert arrays["optimizer/muon/blocks.transformer.attention.query.kernel"].any()


def test_initial_weights_are_validated_before_the_first_step(unbroken, tmp_path):
    keys = {"training.init_checkpoint_path": str(unbroken.run_dir), "training.stop_at_step": 1}
    run = train(config_in(tmp_path, "run", keys)).run_dir
    before = json.loads((run / "pre_step_validation.json").read_text())
    assert before["val_loss"] == unbroken.val_loss
    assert saved_arrays(run)["optimizer/adam/count"] == 1


@pytest.mark.parametrize(
    ("key", "imported"),
    [("init_checkpoint_path", False), ("init_checkpoint_path", True), ("branch_from", False)],
)
def test_a_resume_tells_when_other_weights_have_replaced_its_first(tmp_path, caplog, key, imported):
    def make_base(seed):
        shutil.rmtree(tmp_path / "base", ignore_errors=True)
        keys = {"training.seed": seed, "training.stop_at_step": 1}
        info = train(config_in(tmp_path, "base", keys)).run_dir / "run.json"
        if imported:
            info.write_text(
                json.dumps(json.loads(info.read_text()) | {"imported_from": f"a/{seed}"})
            )

    def warns():
        caplog.clear()
        keys = {f"training.{key}": str(tmp_path / "base"), "training.stop_at_step": 2}
        train(config_in(tmp_path, "tuned", keys | {"training.seed": 1}))
        return "This run began from" in caplog.text

    make_base(1)
    assert not warns() and not warns()
    if imported:
        make_base(1)
    else:
        train(config_in(tmp_path, "base", {"training.seed": 1}))  # It trains on.
    assert not warns()
    make_base(2)
    assert warns()
    shutil.rmtree(tmp_path / "base")
    assert not warns()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"dataset.tokenizer.type": "byte"}, "tokenizer"), ({"model.n_embd": 32}, "shape")],
)
def test_unfitting_initial_weights_leave_no_run(unbroken, tmp_path, keys, cause):
    keys = keys | {"training.init_checkpoint_path": str(unbroken.run_dir)}
    with pytest.raises(InputError, match=cause):
        train(config_in(tmp_path, "run", keys))
    assert not (tmp_path / "run").exists()


def test_sixteen_bit_steps_start_after_their_warm_up(unbroken, tmp_path):
    keys = {"training.precision": "bfloat16", "training.amp_warmup_steps": 2}
    mixed = logged(train(config_in(tmp_path, "run", keys)).run_dir, "loss")
    plain = logged(unbroken.run_dir, "loss")
    assert [mixed[step] == plain[step] for step in (1, 2, 3)] == [True, True, False]
    assert mixed[STEPS] == pytest.approx(plain[STEPS], abs=0.05)


def test_the_timer_saves_and_the_profiler_traces(tmp_path):
    keys = {"training.checkpoint_interval_minutes": 1e-9, "logging.profile_steps": [2, 2]}
    run = train(config_in(tmp_path, "run", keys | {"training.stop_at_step": 3})).run_dir
    assert saved_arrays(run, 2)["step"] == 2
    assert list((tmp_path / "run" / "tensorboard").rglob("*.xplane.pb"))


def test_a_diverged_run_ends_with_advice(tmp_path):
    keys = {"optimizer.learning_rate": 1e30, "training.max_skipped_steps": 2}
    with pytest.raises(UltrajaxError, match=r"not finite for 2 steps.*learning_rate"):
        train(config_in(tmp_path, "run", keys | {"training.log_frequency": 100}))


def test_a_run_that_ends_with_no_finite_validation_loss_has_diverged(tmp_path, monkeypatch):
    monkeypatch.setattr(Validate, "_scored", lambda *_: Score(math.nan, 1, {}))
    config = config_in(tmp_path, "run")
    for _ in range(2):
        with pytest.raises(Diverged, match="validation loss is not finite"):
            train(config)
    assert saved_arrays(tmp_path / "run")["step"] == STEPS


def test_a_program_that_sets_up_no_logging_sees_each_warning_once(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging, "basicConfig", lambda: None)  # as absl calls it
    keys = {"optimizer.lr_schedule.warmup_steps": 100, "training.stop_at_step": 1}
    train(config_in(tmp_path, "run", keys))
    assert capsys.readouterr().err.count("would outlast the run") == 1
    assert (tmp_path / "run" / "training.log").read_text().count("would outlast the run") == 1


def test_running_out_of_memory_gets_advice(tmp_path, monkeypatch):
    # A real failed allocation: no machine has a pebibyte.
    monkeypatch.setattr(
        Program, "init_state", lambda *_: jax.block_until_ready(jax.numpy.ones(2**50, np.int8))
    )
    with pytest.raises(UltrajaxError) as failure:
        train(config_in(tmp_path, "run"))
    for remedy in ("batch_size=2", "gradient_accumulation_steps=2", "recompute=auto"):
        assert remedy in str(failure.value)
    assert not (tmp_path / "run").exists()


def test_the_markov_chain_is_learnt_but_never_beaten(tmp_path):
    keys = {
        "logging.output_dir": str(tmp_path),
        "model.vocab_size": 16,
        "training.max_iters": 150,
        "training.log_frequency": 50,
        "dataset.val_samples": 200,
    }
    assert math.log(4) - 0.01 < train(tiny_config(keys)).val_loss < math.log(4) + 0.25


def test_a_failed_validation_costs_no_training(unbroken, tmp_path, monkeypatch):
    def outage(*_):
        raise UltrajaxError("The bucket is down.")

    monkeypatch.setattr("ultrajax.engine.score.Scorer.score", outage)
    with pytest.raises(UltrajaxError, match="bucket is down"):
        train(config_in(tmp_path, "run"))
    np.testing.assert_equal(saved_arrays(tmp_path / "run", 6), saved_arrays(unbroken.run_dir, 6))
