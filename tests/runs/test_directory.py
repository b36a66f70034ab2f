import errno
import logging
import subprocess
import sys
from unittest import mock

import jax
import pytest

from tests.runs.helpers import IDENTITY, launched, make_config, make_run, snapshot, state
from ultrajax.errors import InputError, UltrajaxError
from ultrajax.runs.directory import open_run
from ultrajax.runs.launch import resolve_launch
from ultrajax.runs.layout import read_config, read_info
from ultrajax.runs.lock import take_lock


def test_a_run_describes_itself(tmp_path):
    config = make_config(tmp_path)
    with launched(config) as run:
        run.update_info({"kernels": {"attention": "xla"}})
        run.write_json("pre_step_validation.json", {"val_loss": 1.0})
        logging.getLogger("ultrajax.training").info("während")
    logging.getLogger("ultrajax.training").warning("afterwards")
    info = read_info(tmp_path)
    assert (info["format_version"], info["identity"], info["devices"]) == (2, IDENTITY, ["cpu"])
    assert (info["versions"]["jax"], info["kernels"]) == (jax.__version__, {"attention": "xla"})
    assert read_config(tmp_path).to_dict() == config.to_dict()
    assert (tmp_path / "pre_step_validation.json").exists()
    assert (tmp_path / "training.log").read_text("utf-8").endswith("INFO während\n")


def test_launches_in_the_same_second_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "now")
    config = make_config(run_layout={"base_dir": str(tmp_path)})
    with launched(config) as first, launched(config) as second:
        assert (first.path.name, second.path.name) == ("now", "now-2")
    assert (tmp_path / "language/latest").read_text() == "now-2"


def test_a_second_trainer_is_refused_and_changes_nothing(tmp_path):
    config = make_config(make_run(tmp_path, {1: None}), training={"max_iters": 50})
    resolved_earlier = resolve_launch(config)
    with launched(make_config(tmp_path)):
        before = snapshot(tmp_path)
        with pytest.raises(InputError, match="in use by another trainer"):
            resolve_launch(config)
        with pytest.raises(InputError, match="in use"), open_run(resolved_earlier, config, {}, {}):
            pass
        assert snapshot(tmp_path) == before


def test_a_launch_overtaken_by_another_trainer_is_refused(tmp_path):
    config = make_config(tmp_path)
    stale = resolve_launch(config)
    make_run(tmp_path, {1: None})
    with pytest.raises(UltrajaxError, match="Launch again"), open_run(stale, config, IDENTITY, {}):
        pass
    assert resolve_launch(config).resume.step == 1


def test_the_lock_dies_with_its_process_even_if_a_forked_worker_lives(tmp_path):
    script = """
import os, sys
from etils import epath
from ultrajax.runs.lock import RunLock
RunLock(epath.Path(sys.argv[1]))
if os.fork() == 0:
    print("forked", flush=True)
sys.stdin.read()
"""
    command = [sys.executable, "-c", script, str(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        assert trainer.stdout.readline() == b"forked\n"
        with pytest.raises(InputError, match=f"process {trainer.pid}"):
            resolve_launch(make_config(tmp_path))
        trainer.kill()
        trainer.wait()
        with launched(make_config(tmp_path)):
            assert read_info(tmp_path)["identity"] == IDENTITY


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_without_flock_nothing_waits_and_the_newest_trainer_takes_over(tmp_path, monkeypatch, code):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(code, "no locks")))
    run = make_run(tmp_path / "run", {1: None, 2: None, 3: None})
    assert sorted(path.name for path in (run / "checkpoint").iterdir()) == ["2", "3"]
    older, newer = take_lock(run), take_lock(run)
    newer.confirm()
    with pytest.raises(UltrajaxError, match="A newer trainer"):
        older.confirm()


def test_an_unused_run_is_discarded_with_the_folders_made_for_it(tmp_path):
    for config in (
        make_config(tmp_path),
        make_config(tmp_path / "a/b"),
        make_config(run_layout={"base_dir": str(tmp_path / "runs")}),
    ):
        with launched(config) as run:
            (run.path / "tokenizer" / "tokenizer.json").write_text("{}")
            run.discard_if_unused()
        assert list(tmp_path.iterdir()) == []


def test_discarding_restores_latest_and_spares_used_or_older_runs(tmp_path):
    config = make_config(run_layout={"base_dir": str(tmp_path)})
    with launched(config) as used:
        used.metrics.write(1, {"loss": 1.0})
        used.discard_if_unused()
    with launched(config) as unused:
        unused.discard_if_unused()
    assert (used.path.exists(), unused.path.exists()) == (True, False)
    assert (tmp_path / "language/latest").read_text() == used.path.name
    with launched(make_config(tmp_path / "older")):
        pass
    with launched(make_config(tmp_path / "older")) as older:
        older.discard_if_unused()
    assert read_info(older.path)["identity"] == IDENTITY


def test_samples_after_the_resumed_step_are_dropped(tmp_path):
    with launched(make_config(tmp_path)) as run:
        run.append_sample(2, "kept\nwhole")
        run.checkpoints.save(2, state(2), {})
        run.append_sample(3, "lost")
    with launched(make_config(tmp_path)):
        assert (tmp_path / "samples.txt").read_text() == "===== step 2 =====\nkept\nwhole\n\n"


def test_a_place_that_cannot_be_written_is_an_input_error(tmp_path):
    (tmp_path / "file").touch()
    config = make_config(tmp_path / "file/run")
    with pytest.raises(InputError, match="file/run"), launched(config):
        pass


def test_opening_a_run_imports_nothing_heavy():
    script = "import sys, ultrajax.runs.directory; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"jax", "orbax", "tensorboardX"} & set(modules)
