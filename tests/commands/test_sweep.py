import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import jax
import pytest

from tests.support import (
    TRANSFORMER,
    assert_same_run,
    command,
    logged,
    tiny_config,
    tiny_layer,
    tiny_program,
)
from ultrajax import InputError, train
from ultrajax.config.grid import combinations
from ultrajax.data.prefetch import Prefetcher
from ultrajax.loggers import naming_run, run_name, run_threads
from ultrajax.main import main
from ultrajax.runs import retention
from ultrajax.training import overlap
from ultrajax.training.program_cache import compiled_keys
from ultrajax.training.sweep_workers import device_shares, train_side_by_side

RATE = "optimizer.learning_rate"
SMALL = TRANSFORMER | {"n_layer": 1, "vocab_size": 128}
SWEEP = ["sweep", "--config=tiny.json", "--output_dir=grid"]


@pytest.fixture(autouse=True)
def in_a_folder_with_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tiny.json").write_text(json.dumps(tiny_layer(SMALL)))


def printed(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_runs_share_one_step_and_equal_those_made_alone(capsys, monkeypatch):
    lower, lowered = jax.stages.Traced.lower, []
    monkeypatch.setattr(
        jax.stages.Traced, "lower", lambda self: lowered.append(self.fun_name) or lower(self)
    )
    grid = [*SWEEP, f"--vary={RATE}=[1e30,1e-4,0.02]", "--vary=training.seed=[1,2]"]
    blocked = Path(f"grid/{RATE}=0.0001,training.seed=2")
    blocked.mkdir(parents=True)
    (blocked / "notes.txt").touch()
    assert main([*grid, "--config.training.max_skipped_steps=2"]) == 2
    lines = printed(capsys)
    assert lowered.count("train_step") == 1
    assert [(line["values"][RATE], line["status"]) for line in lines] == [
        *[(0.02, "finished")] * 2,
        (1e-4, "finished"),
        *[(1e30, "diverged")] * 2,
        (1e-4, "refused"),
    ]
    keys = {"logging.output_dir": "alone", "training.max_skipped_steps": 2}
    alone = train(tiny_config(lines[0]["values"] | keys, model=SMALL))
    assert_same_run(lines[0]["run"], "alone")
    for line in lines[:3]:
        log = Path(line["run"], "training.log").read_text()
        assert (log.count("Run directory"), log.count("step 6/6"), log.count("Run 2")) == (1, 1, 0)
    assert lines[0]["val_loss"] == alone.val_loss < lines[1]["val_loss"]

    # A finished run is only looked up, wherever it stands in the grid.
    log = Path(lines[2]["run"], "training.log").read_text()
    assert main([*grid, "--index=2"]) == 0
    assert printed(capsys) == [lines[2]]
    assert Path(lines[2]["run"], "training.log").read_text() == log


def test_keys_that_are_said_to_be_arguments_leave_the_step_as_it_is():
    muon = {"name": "muon_hybrid_exp", "muon": {"enabled": True}}
    numbers = {"learning_rate": 0.3, "weight_decay": 0.0, "weight_decay_final": 0.5, "eps": 1e-3}
    numbers |= {"beta1": 0.5, "beta2": 0.6, "grad_clip_norm": 7.0, "muon": {"momentum": 0.7}}
    numbers |= {"lr_schedule": {"type": "cosine", "warmup_steps": 2}}
    other = {f"optimizer.{key}": value for key, value in numbers.items()} | {"training.seed": 5}
    one, two = (tiny_program({"optimizer": muon, "model.n_layer": 1} | k) for k in ({}, other))
    assert compiled_keys(one.config) == compiled_keys(two.config)
    assert one.lower_step().as_text() == two.lower_step().as_text()
    unclipped = tiny_config({"optimizer.grad_clip_norm": None})
    assert compiled_keys(unclipped) != compiled_keys(tiny_config())


def test_values_are_read_as_overrides_are_and_give_safe_distinct_names():
    texts = ['"a,]"', "../x", "A", "a", "None", "12", "https://me:secret@host/x", "é" * 300]
    grid = combinations([f"generation.prompt=[{', '.join(texts)}]", "training.max_iters=[1e3]"])
    configs = [tiny_config(one.overrides) for one in grid]
    assert [c.generation.prompt for c in configs] == ["a,]", *texts[1:4], None, *texts[5:]]
    assert grid[3].name == "generation.prompt=a,training.max_iters=1000"
    assert len({one.name.lower() for one in grid}) == len(texts)
    assert all("/" not in one.name and len(one.name.encode()) < 255 for one in grid)
    assert "secret" not in grid[6].name + str(grid[6].values)
    tables = combinations(["model=[{n_embd=8,n_head=1}, {n_embd=32,n_head=4}]"])
    assert [tiny_config(one.overrides).model.n_head for one in tables] == [1, 4]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([f"--vary={RATE}=0.1"], "is not KEY=[A,B,...]"),
        ([f"--vary={RATE}=[]"], "is not KEY=[A,B,...]"),
        ([f"--vary={RATE}=[0.001,1e-3]"], "1e-3 twice"),
        ([f"--vary={RATE}=[1]", f"--vary={RATE}=[2]"], f"{RATE} twice"),
        (["--vary=model.n_head=[2,3]"], "With model.n_head=3"),
        (["--vary=training.sead=[1]"], "did you mean training.seed"),
        (["--vary=logging.output_dir=[a,b]"], "sets for each run"),
        ([f"--vary={RATE}=[1,2]", "--index=2"], "from 0 to 1"),
        ([f"--vary={RATE}=[1,2]", "--output_dir=tiny.json"], "a folder for runs"),
        ([f"--vary=k{n}={list(range(30))}" for n in range(9)], "10,000 at most"),
    ],
)
def test_a_faulty_grid_is_refused_before_anything_is_written(arguments, cause, capsys):
    assert main([*SWEEP, *arguments]) == 2
    assert cause in capsys.readouterr().err
    assert os.listdir() == ["tiny.json"]


def test_jobs_divide_the_gpus_that_are_visible():
    assert device_shares("gpu", 4, 4, None) == ["0", "1", "2", "3"]
    assert device_shares("gpu", 4, 2, "7,2,GPU-a,5") == ["7,2", "GPU-a,5"]
    with pytest.raises(InputError, match="must divide"):
        device_shares("gpu", 4, 3, None)


def test_only_small_runs_on_one_cpu_overlap(monkeypatch):
    def at_once(size, keys=()):
        monkeypatch.setattr(overlap, "step_memory", lambda _: size)
        return overlap.runs_at_once([tiny_program(keys)])

    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    assert [at_once(size) for size in (2**20, 2**29, 2**31, None)] == [4, 2, 1, 1]
    assert at_once(1, {"logging.profile_steps": [1, 2]}) == 1
    assert (
        at_once(1, {"parallel.mode": "ddp", "parallel.world_size": 2, "parallel.data.size": 2}) == 1
    )


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [[], ["--jobs=2"]], ids=["threads", "processes"])
def test_runs_side_by_side_survive_a_stop_and_a_kill(jobs):
    keys = {"training.max_iters": 600, "training.checkpoint_interval_iters": 200}
    grid = [*SWEEP, f"--vary={RATE}=[0.01,0.02,0.03]", *jobs]
    grid += [f"--config.{key}={value}" for key, value in keys.items()]
    runs = [Path(f"grid/{RATE}={rate}") for rate in (0.01, 0.02, 0.03)]

    def ended_by(number, mark):
        with subprocess.Popen(command(*grid), stdout=subprocess.PIPE) as process:
            while not mark.exists():
                assert process.poll() is None
                time.sleep(0.01)
            process.send_signal(number)
            process.communicate()  # The pipe closes once no worker is left.
        return process.returncode

    assert ended_by(signal.SIGTERM, runs[1] / "checkpoint" / "200") == 128 + signal.SIGTERM
    for run in runs[:2]:
        assert (run / "checkpoint" / str(max(logged(run, "loss")))).exists()
    assert jobs or max(logged(runs[0], "loss")) < 600  # the second began before the first ended
    assert ended_by(signal.SIGKILL, runs[2] / "checkpoint" / "200") == -signal.SIGKILL
    subprocess.run(command(*grid), check=True)
    for run, rate in zip(runs, (0.01, 0.02, 0.03), strict=True):
        own = {RATE: rate, "logging.output_dir": f"alone-{rate}"}
        alone = train(tiny_config(keys | own, model=SMALL))
        assert_same_run(run, alone.run_dir)


@pytest.mark.parametrize("jobs", [[], pytest.param(["--jobs=2"], marks=pytest.mark.slow)])
def test_a_warning_names_its_run(jobs, capfd):
    skipping = [f"--vary={RATE}=[1e30,0.02]", "--config.training.max_skipped_steps=100"]
    main([*SWEEP, *skipping, *jobs])
    warnings = [line for line in capfd.readouterr().err.splitlines() if "non-finite" in line]
    assert warnings and all(line.startswith(f"warning: {RATE}=1e+30: ") for line in warnings)


def test_a_warning_from_a_helper_thread_belongs_to_its_run_alone(capsys, monkeypatch):
    def delete(path):
        raise OSError(f"{path} is stuck")

    monkeypatch.setattr(retention, "_delete", delete)
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    saving = [
        "--config.training.checkpoint_interval_iters=1",
        "--config.training.keep_checkpoints=1",
    ]
    assert main([*SWEEP, "--vary=training.seed=[1,2]", *saving]) == 0
    shown = capsys.readouterr().err
    for name in ("training.seed=1", "training.seed=2"):
        log = Path("grid", name, "training.log").read_text()
        own = [line for line in log.splitlines() if "is stuck" in line]
        assert own and all(name in line for line in own)
        assert shown.count(f"warning: {name}: Cannot remove") == len(own)


class InterruptsWhoeverUnpicklesIt:
    def __reduce__(self):
        return interrupted_setup, ()


def interrupted_setup():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(0.1)
    return int


@pytest.mark.slow
def test_ctrl_c_does_not_break_into_a_worker_that_is_starting(capfd):
    outcomes = {}
    configs = {"run": tiny_config({"logging.output_dir": "run"}, model=SMALL)}
    train_side_by_side(configs, outcomes.__setitem__, 2, InterruptsWhoeverUnpicklesIt())
    assert outcomes["run"].status == "finished"
    assert "Traceback" not in capfd.readouterr().err


def test_a_data_thread_knows_its_run():
    def names(stopped):
        with run_threads(1, "helper") as pool:
            yield pool.submit(run_name).result()

    with naming_run("first"), contextlib.closing(Prefetcher(names, 1)) as ahead:
        assert ahead.take() == "first"
    assert run_name() is None
