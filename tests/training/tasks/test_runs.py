"""Each task in the loop: what it logs, its resume, and its failures."""

import json
import math
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.data.small_tokenizers import byte_level
from tests.launch.scripts import LAUNCH
from tests.models.families import DRAGON, MAMBA1
from tests.support import TRANSFORMER, assert_same_run, assert_trees_close, logged, saved_arrays
from tests.training.runs import by_name
from tests.training.tasks.cases import GRPO, TEXTS, config_of, written
from ultrajax import InputError, load_run, train
from ultrajax.errors import UltrajaxError
from ultrajax.inference.huggingface import export_model

slow = pytest.mark.slow
KILLED_AFTER_STEP_5 = """
import json, os, signal, sys
import ultrajax

class Kill(ultrajax.Callback):
    def on_save(self, step, path):
        pass  # so that the save is waited for

    def on_log(self, step, metrics):
        if step == 5:
            os.kill(os.getpid(), signal.SIGKILL)

ultrajax.train(ultrajax.load_config(json.loads(sys.argv[1])), [Kill()])
"""


def run_in(folder, name, task, keys=None, **more):
    keys = {"logging.output_dir": str(folder / name)} | (keys or {})
    return config_of(folder, task, {"training.checkpoint_interval_iters": 3} | keys, **more)


def teacher_in(folder, name="teacher", keys=None, model=MAMBA1):
    keys = {"training.max_iters": 2} | (keys or {})
    return str(train(run_in(folder, name, {"type": "next_token"}, keys, model=model)).run_dir)


def test_grpo_logs_what_it_samples_and_resumes_bit_for_bit(tmp_path):
    task = GRPO | {"kl": 0.1}
    unbroken = train(run_in(tmp_path, "unbroken", task)).run_dir
    train(run_in(tmp_path, "broken", task, {"training.stop_at_step": 3}))
    resumed = train(run_in(tmp_path, "broken", task)).run_dir

    assert_same_run(resumed, unbroken)
    samples = (unbroken / "samples.txt").read_text()
    assert samples == (resumed / "samples.txt").read_text()
    assert samples.count("--- reward ") == 6 * GRPO["group_size"]
    kl, letters, brevity = (logged(unbroken, n) for n in ("kl", "reward/letters", "reward/brevity"))
    assert kl[1] < 1e-9 and kl[6] > 1e-4
    assert logged(unbroken, "reward") == pytest.approx({n: letters[n] + brevity[n] for n in kl})
    assert all(1 <= n <= 6 for n in logged(unbroken, "completion_tokens").values())
    assert logged(unbroken, "val_loss")[6] == -logged(unbroken, "val_reward")[6]


@slow
@pytest.mark.parametrize("kind", ["dpo", "grpo", "gdpo", "distill"])
def test_a_killed_run_continues_bit_for_bit(tmp_path, kind):
    task = {"dpo": {"type": "dpo"}, "grpo": GRPO | {"kl": 0.1}, "gdpo": GRPO}.get(kind)
    task = task or {"type": "distill", "teacher": teacher_in(tmp_path)}
    keys = (
        {"training.gdpo": {"enabled": True, "advantage_ema_decay": 0.5}} if kind == "gdpo" else {}
    )
    config = run_in(tmp_path, "killed", task, keys)
    command = [sys.executable, "-c", KILLED_AFTER_STEP_5, json.dumps(config.to_dict())]
    killed = subprocess.run(command, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr

    resumed = train(config).run_dir
    assert "Resuming from step 3" in (resumed / "training.log").read_text()
    assert_same_run(resumed, train(run_in(tmp_path, "unbroken", task, keys)).run_dir)
    assert load_run(resumed).generate("a", max_tokens=2).startswith("a")


@slow
@pytest.mark.parametrize("kind", ["dpo", "grpo", "distill"])
def test_three_processes_with_sharded_weights_end_as_one_device(tmp_path, kind):
    """Three do not divide the model's width, nor the step's four prompts."""
    task = {"dpo": {"type": "dpo"}, "grpo": GRPO | {"kl": 0.1, "group_size": 3}}.get(kind)
    task = task or {"type": "distill", "teacher": teacher_in(tmp_path)}
    keys = {"training.rows_per_step": 12, "training.max_iters": 2, "optimizer.eps": 1e-3}
    one = train(run_in(tmp_path, "one", task, keys)).run_dir
    keys |= {"parallel.data.size": 3, "parallel.fsdp.enabled": True}
    config = tmp_path / "three.json"
    config.write_text(json.dumps(run_in(tmp_path, "three", task, keys).to_dict()))
    launch = [sys.executable, LAUNCH / "local.py", "--processes=3", "--", f"--config={config}"]
    subprocess.run(launch, cwd=LAUNCH.parent, check=True, timeout=900)

    three = tmp_path / "three"
    assert logged(three, "val_loss") == pytest.approx(logged(one, "val_loss"), rel=1e-4)
    assert_trees_close(saved_arrays(three), saved_arrays(one), 1e-4)


@slow
def test_dpo_begins_at_its_reference_whatever_the_dropout(tmp_path):
    keys = {"model.dropout": 0.5, "dataset.val_samples": 3}
    run = train(run_in(tmp_path, "run", {"type": "dpo"}, keys)).run_dir
    assert logged(run, "loss")[1] == pytest.approx(math.log(2), abs=1e-6)
    assert logged(run, "margin")[6] > 0
    assert 3 * logged(run, "val_accuracy")[6] in (0, 1, 2, 3)  # padding rows are no pairs

    model, text = load_run(run), {"type": "custom", "path": written(tmp_path, TEXTS)}
    with pytest.raises(InputError, match="holds records for dpo, not text"):
        model.evaluate_dataset()
    assert model.evaluate_dataset({"dataset": text}, whole=True).tokens


def never(completions):
    return [math.nan] * len(completions)


@slow
def test_a_reward_that_always_fails_moves_no_weight_and_ends_the_run(tmp_path):
    task = GRPO | {"rewards": [never, GRPO["rewards"][0]]}
    with pytest.raises(UltrajaxError, match=r"never returned nan, for .*grpo.jsonl, line \d+: \{"):
        train(
            run_in(
                tmp_path,
                "run",
                task,
                {"dataset.train_split_ratio": 1, "training.checkpoint_interval_iters": 2},
            )
        )
    np.testing.assert_equal(
        *(
            {k: v for k, v in saved_arrays(tmp_path / "run", step).items() if "/" in k}
            for step in (2, 3)
        )
    )


@slow
def test_a_resume_keeps_its_task(tmp_path):
    run = train(run_in(tmp_path, "run", GRPO, {"training.stop_at_step": 1})).run_dir
    for key, value in [("loss", "grpo"), ("temperature", 0.5), ("rewards", ["format"])]:
        with pytest.raises(InputError, match=f"training.task.{key}"):
            train(run_in(tmp_path, "run", GRPO | {key: value}))
    with pytest.raises(InputError, match="kept no reference"):
        train(run_in(tmp_path, "run", GRPO | {"kl": 0.1}, by_name(run)))


@slow
def test_a_teacher_may_be_a_models_files_and_end_its_texts_otherwise(tmp_path, monkeypatch):
    def tokenizer(eos):
        (folder := tmp_path / eos).mkdir(exist_ok=True)
        byte_level(folder, ["<end>", "<turn>"], eos_token=f"<{eos}>")
        return {"type": "hugging_face", "name": str(folder)}

    run = teacher_in(tmp_path, keys={"dataset.tokenizer": tokenizer("end")}, model=TRANSFORMER)
    export_model(run, tmp_path / "files")
    task = {"type": "distill", "teacher": str(tmp_path / "files")}
    for step in (1, 2):  # and a resume may have to import it anew
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache{step}"))
        keys = {"dataset.tokenizer": tokenizer("turn"), "training.stop_at_step": step}
        assert train(run_in(tmp_path, "student", task, keys)).step == step


@slow
def test_a_teacher_must_have_the_tokenizer_and_stay_the_same_but_may_move(tmp_path):
    def student(teacher, keys):
        return train(run_in(tmp_path, "student", {"type": "distill", "teacher": teacher}, keys))

    teacher = teacher_in(tmp_path, model=DRAGON)
    with pytest.raises(InputError, match=r"training\.task\.teacher: .* another tokenizer"):
        student(teacher, {"dataset.tokenizer.type": "byte"})
    with pytest.raises(InputError, match=r"training\.task\.teacher: .*nowhere"):
        student(str(tmp_path / "nowhere"), {})
    assert not (tmp_path / "student").exists()
    student(teacher, {"training.stop_at_step": 2})
    with pytest.raises(InputError, match=r"training\.task\.teacher: the run learned from"):
        student(teacher_in(tmp_path, "other", {"training.seed": 1}, DRAGON), {})
    assert student(str((tmp_path / "teacher").rename(tmp_path / "moved")), {}).step == 6
