import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import command, logged, saved_arrays, text_layer, tiny_layer
from ultrajax.main import main

PRESETS = Path(__file__).parents[2] / "configs"


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tiny.json").write_text(json.dumps(tiny_layer() | text_layer(tmp_path)))
    return "--config=tiny.json"


def test_train_then_generate_and_eval(config, capsys):
    assert (
        main([config, "--config.logging.output_dir", "my run", "--config.generation.prompt=to"])
        == 0
    )
    shown = capsys.readouterr()
    assert shown.out.startswith("to")
    assert "step 6/6" in shown.err
    assert "step 6/6" in Path("my run/training.log").read_text()
    assert main(["generate", "--run=my run", "--prompt=be", "--max_tokens=4", "--top_k=1"]) == 0
    assert capsys.readouterr().out.startswith("be")
    assert main(["import", "--source=my run", "--output_dir=again"]) == 2
    assert "my run is a run already" in capsys.readouterr().err
    assert main(["eval", "--run=my run", "--step=best", "--text=text.txt"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == len(Path("text.txt").read_text()) - 1


def test_prepare_counts_the_tokens(config, capsys):
    assert main(["prepare", config]) == 0
    counts = json.loads(capsys.readouterr().out)
    assert counts["train_tokens"] + counts["validation_tokens"] == len(Path("text.txt").read_text())


@pytest.mark.parametrize(
    ("argument", "named"),
    [
        ("--config.training.batch_sise=2", "batch_size"),
        ("--config.training.batch_size=-2", "training.batch_size"),
        ("--config.training.batch_size", "needs a value"),
        ("--config=missing.toml", "missing.toml"),
        ("--config.dataset.path=missing.txt", "missing.txt"),
        ("--config.model.kernels.attention=cudnn", "cudnn"),
        ("--config.model.vocab_size=3", "model.vocab_size"),
        ("--config.generation.prompt=", "generation.prompt"),
        ("--confg=x", "--confg"),
        ("--training.max_iters=3", "did you mean --config.training.max_iters?"),
        ("--config.optimizer.lr=1", "did you mean optimizer.learning_rate?"),
    ],
)
def test_wrong_input_exits_2_and_leaves_no_run(config, capsys, argument, named):
    assert main([config, argument]) == 2
    shown = capsys.readouterr()
    assert named in shown.err
    assert not shown.out
    assert not Path("runs").exists()


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.py")))
def test_every_preset_passes_check(preset, capsys):
    assert main(["check", f"--config={preset}"]) == 0
    assert json.loads(capsys.readouterr().out)["training"]["block_size"] > 0


@pytest.mark.parametrize("name", ["preview", "prepare", "plan", "check"])
@pytest.mark.parametrize(
    "given", [["--config=finetune", "--config.model.dropout=0.1"], ["--init_from_model_dir=runs/a"]]
)
def test_no_default_passes_for_the_model_of_a_missing_run(config, capsys, name, given):
    Path("conversations.jsonl").write_text('{"prompt": "Bird?", "completion": "Wren"}')
    assert main([name, *given]) == (0 if name == "check" else 2)
    assert "there is no run in runs/" in capsys.readouterr().err


def test_data_can_be_prepared_before_the_run_that_gives_only_the_weights(config):
    start = "--config.training.init_checkpoint_path=runs/later"
    assert main(["prepare", config, start, "--output_dir=run"]) == 0


def test_the_version_is_that_of_the_package(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    name, version = capsys.readouterr().out.split()
    assert f"name = {name}\nversion = {version}\n" in (PRESETS.parent / "setup.cfg").read_text()


def test_check_does_not_import_jax():
    script = "import sys; from ultrajax.main import main; main(sys.argv[1:]); print(*sys.modules)"
    arguments = [sys.executable, "-c", script, "check", "--config=quickstart"]
    modules = subprocess.check_output(arguments, text=True).split()
    assert "pydantic" in modules
    assert "jax" not in modules


@pytest.mark.slow  # tests/runs/test_faults.py signals trainers that start faster
def test_sigterm_saves_and_exits(config):
    keys = ["--config.logging.output_dir=run", "--config.training.max_iters=100000"]
    with subprocess.Popen(command(config, *keys), stderr=subprocess.PIPE, text=True) as trainer:
        next(line for line in trainer.stderr if line.startswith("step 3/"))
        trainer.terminate()
        trainer.communicate()
    assert trainer.returncode == 128 + signal.SIGTERM
    assert saved_arrays(Path("run"))["step"] == max(logged(Path("run"), "loss"))
