import json

import pytest

from tests.runs.helpers import (
    IDENTITY,
    checkpoint_names,
    launched,
    make_config,
    make_run,
    snapshot,
    state,
)
from ultrajax.errors import InputError
from ultrajax.runs.launch import Launch, resolve_launch
from ultrajax.runs.layout import read_config
from ultrajax.runs.resume import check_resume

IF_PRESENT = "resume_latest_checkpoint_if_present"


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path / "run", {4: 2.0, 8: 1.0})


def exact(run, **training):
    return {"launch_mode": "resume_exact_run", "resume_run_dir": str(run), **training}


def test_an_output_dir_is_started_and_then_continued(tmp_path, run):
    launch = resolve_launch(make_config(tmp_path / "new"))
    assert (str(launch.directory), launch.resume) == (str(tmp_path / "new"), None)
    assert not (tmp_path / "new").exists()
    before = snapshot(run)
    assert resolve_launch(make_config(run)).resume.step == 8
    assert snapshot(run) == before


def test_a_run_killed_before_its_first_checkpoint_starts_again(tmp_path):
    (tmp_path / ".lock").touch()
    (tmp_path / "run.json.77.partial").write_text("{")
    with launched(make_config(tmp_path)) as run:
        run.metrics.write(0, {"val_loss": 5.0})
    with launched(make_config(tmp_path, model={"n_layer": 2})):
        assert (tmp_path / "metrics.jsonl").read_text() == ""
    assert read_config(tmp_path).model.n_layer == 2


def test_launches_that_would_lose_something_are_refused(tmp_path, run):
    refused = {
        "neither empty nor a run": make_config(tmp_path),
        "is a file": make_config(run / "config.json"),
        "never overwrites": make_config(run, training={"launch_mode": "fresh"}),
        "training.resume_run_dir.*does not exist": make_config(training=exact(tmp_path / "x")),
        "no checkpoint of epoch 7": make_config(training=exact(run, resume_checkpoint_epoch=7)),
        "logging.output_dir is": make_config(tmp_path / "x", training=exact(run)),
        "training.init_checkpoint_path": make_config(
            tmp_path / "x", training={"init_checkpoint_path": str(tmp_path / "y")}
        ),
    }
    before = snapshot(tmp_path)
    for message, config in refused.items():
        with pytest.raises(InputError, match=message):
            resolve_launch(config)
    assert snapshot(tmp_path) == before


def test_a_newer_run_format_is_refused(run):
    (run / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        resolve_launch(make_config(run))


def test_resuming_an_earlier_epoch_sets_later_checkpoints_aside(run):
    with launched(make_config(training=exact(run, resume_checkpoint_epoch=1))):
        assert checkpoint_names(run) == {"4", "8.set-aside-1"}


def test_init_keys_apply_until_the_run_has_a_checkpoint(tmp_path, run):
    init = {"init_checkpoint_path": str(run), "init_checkpoint_epoch": 1}
    config = make_config(tmp_path / "tuned", training=init)
    assert resolve_launch(config).init.step == 4
    with launched(config) as tuned:
        tuned.checkpoints.save(1, state(1), {})
    launch = resolve_launch(config)
    assert (launch.resume.step, launch.init) == (1, None)


def test_latest_names_the_run_to_continue(tmp_path):
    layout = {"base_dir": str(tmp_path)}
    config = make_config(run_layout=layout, training={"launch_mode": IF_PRESENT})
    assert resolve_launch(config) == Launch()
    with launched(config) as run:
        run.checkpoints.save(3, state(3), {})
    assert resolve_launch(config).directory == run.path
    assert resolve_launch(make_config(run_layout=layout)) == Launch()
    (tmp_path / "language/latest").write_text("../elsewhere")
    with pytest.raises(InputError, match="name of a run"):
        resolve_launch(config)


def test_a_resume_names_every_change_that_it_refuses(run):
    config = make_config(
        run,
        model={"n_layer": 2},
        dataset={"train_split_ratio": 0.5},
        training={"seed": 5, "block_size": 4},
        optimizer={"learning_rate": 0.5},
    )
    identity = {"tokenizer": "t2", "data": "d2", "rows_per_step": 8}
    with pytest.raises(InputError) as refusal:
        check_resume(resolve_launch(config), config, identity)
    for expected in (
        "model.n_layer: 1 -> 2",
        "dataset.train_split_ratio: 0.9 -> 0.5",
        "training.seed: 1337 -> 5",
        "training.block_size: 8 -> 4",
        "optimizer.learning_rate: 0.001 -> 0.5",
        "dataset.tokenizer: its vocabulary",
        "dataset: its contents",
        "gradient_accumulation_steps): 4 -> 8",
    ):
        assert expected in str(refusal.value)


def test_a_resume_accepts_and_logs_speed_split_length_and_location(run):
    config = make_config(
        run,
        model={"scan_layers": True, "kernels": {"attention": "xla"}},
        dataset={"path": "moved.txt", "cache_dir": "cache"},
        training={"batch_size": 2, "gradient_accumulation_steps": 2, "max_iters": 99},
    )
    with launched(config):
        assert "training.max_iters: 10 -> 99" in (run / "training.log").read_text()
    assert read_config(run).training.max_iters == 99


def test_only_a_resume_by_name_may_change_the_optimizer(run):
    with launched(make_config(training=exact(run), optimizer={"learning_rate": 0.5})):
        assert "optimizer.learning_rate: 0.001 -> 0.5" in (run / "training.log").read_text()


def test_a_key_added_since_the_run_began_counts_as_its_default(run):
    stored = json.loads((run / "config.json").read_text())
    del stored["dataset"]["train_split_ratio"]
    (run / "config.json").write_text(json.dumps(stored))
    with launched(make_config(run), IDENTITY):
        assert "Resuming with changes" not in (run / "training.log").read_text()
