"""The commands of ULTRATHINK's Colab guide, of our notebook and of its page, as they stand."""

import inspect
import io
import json
import math
import re
import shlex
from pathlib import Path

import pytest

from tests.data.hub_stand_in import HubStandIn, file_bytes
from tests.inference.test_chat import TALKS, tuned  # noqa: F401 (a fixture)
from tests.runs.test_trackers import offline  # noqa: F401 (a fixture, used by every test)
from tests.support import logged
from ultrajax import load_config
from ultrajax.data import open_data
from ultrajax.main import main
from ultrajax.model_files import hub_model_file
from ultrajax.training.program import Program

ROOT = Path(__file__).parents[2]
SIZE = (
    "--vocab_size 50257 --hidden_size 384 --num_layers 4 --num_heads 6 --num_kv_heads 6 "
    "--intermediate_size 1536"
)
C4 = (
    "--dataset c4 --dataset_subset en --streaming --enable_dre --dre_warmup_steps 500 "
    f"--amp_warmup_steps 200 --tokenizer_name gpt2 {SIZE} --max_seq_length 512 --batch_size 1 "
    "--gradient_accumulation_steps 64 --learning_rate 5e-5 --weight_decay 0.1 --warmup_steps 2000 "
    "--use_amp --gradient_checkpointing --eval_frequency 1 "
    "--output_dir ./outputs/ultrathink_c4_seq512_sdpa_warmup"
)
GUIDE = {
    "dummy": (
        f"--dataset dummy --train_samples 2000 --val_samples 200 {SIZE} --max_seq_length 256 "
        "--batch_size 4 --gradient_accumulation_steps 8 --learning_rate 5e-4 --use_amp "
        "--gradient_checkpointing --num_epochs 1 --output_dir ./outputs/sanity_dummy"
    ),
    "c4": C4,
    "wandb": f"{C4} --use_wandb --run_name ultrathink_colab",
    "wikipedia": (
        "--dataset wikipedia --dataset_subset 20231101.en --streaming --tokenizer_name gpt2"
    ),
    "custom": (
        "--dataset custom --data_path /content/data.jsonl --text_column text --tokenizer_name gpt2"
    ),
    "mix": '--mix_datasets "wikitext:0.5,openwebtext:0.5" --tokenizer_name gpt2 --streaming',
}
SMALL = (
    "--hidden_size 8 --num_layers 2 --num_heads 2 --num_kv_heads 2 --intermediate_size 8 "
    "--max_seq_length 16 --batch_size 2 --gradient_accumulation_steps 1 --max_steps 12 "
    "--val_samples 2 --perf_log_interval 1 --learning_rate 0.2 --warmup_steps 1"
)
TEXTS = inspect.getsource(shlex).split("\n\n")  # enough for a tenth to be held out


@pytest.fixture(autouse=True, scope="module")
def hub(tmp_path_factory):
    hub_model_file("openai-community/gpt2", "tokenizer.json")  # the stand-in serves no models
    with HubStandIn(tmp_path_factory.mktemp("hub")) as hub, pytest.MonkeyPatch.context() as patch:
        for name, value in hub.environment.items():
            patch.setenv(name, value)
        for name in ("c4", "wikipedia", "wikitext", "openwebtext"):
            hub.add_corpus(name, [f"{name}: {text}" for text in TEXTS])
        yield


@pytest.fixture
def run(capsys):
    """Runs a command, with Colab's /content as the test's own folder, and returns its output."""

    def run_it(arguments):
        status = main(shlex.split(arguments.replace("/content/", "./")))
        shown = capsys.readouterr()
        assert status == 0, shown.err
        return shown.out

    return run_it


def trained_runs():
    """The runs under this folder, each of which has learned something of its text."""
    runs = [path.parent for path in Path().rglob("metrics.jsonl")]
    for run in runs:
        # In `dummy` no token is commoner than another, so a few steps teach nothing.
        if json.loads((run / "config.json").read_text())["dataset"]["type"] != "dummy":
            assert logged(run, "val_loss")[12] < math.log(50257) - 1
    return runs


@pytest.mark.parametrize("name", GUIDE)
def test_the_guides_commands_pass_check(name, capsys):
    assert main(["check", *shlex.split(GUIDE[name])]) == 0
    shown = capsys.readouterr()
    assert json.loads(shown.out)["dataset"]["type"] == name.replace("wandb", "c4")
    assert not shown.err


def test_their_lengths_and_warm_ups(run):
    def program(name):
        config = load_config(
            json.loads(run(f"check {GUIDE[name]} --config.training.precision=float16"))
        )
        data = open_data(config)
        return Program(config, vocab_size=data.vocab_size, train_tokens=data.epoch_tokens)

    dummy, c4 = program("dummy"), program("c4")
    assert (dummy.length.total_steps, dummy.blueprint.parameter_count) == (63, 48_038_016)
    assert c4.length.total_steps == 4689
    turns = [step for step in range(1, 4689) if c4.phase_at(step) != c4.phase_at(step - 1)]
    assert turns == [200, 500]
    rates = [float(c4.optimizer.rate(step - 1)) for step in (1000, 2000, 4000)]
    assert rates[0] < rates[1] == pytest.approx(5e-5)
    assert rates[2] < rates[1]


# The notebook's tests train on dummy data and stream C4, and so does the command for W&B.
REPEATED = ("dummy", "c4", "wikipedia")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in REPEATED)) for name in GUIDE]
)
def test_they_train_at_a_small_size(name, run):
    if name == "wandb":
        pytest.importorskip("wandb")
    records = [{"text": text} for text in TEXTS]
    Path("data.jsonl").write_bytes(file_bytes("data.jsonl", records))
    run(f"{GUIDE[name]} {SMALL}")
    (folder,) = trained_runs()
    assert bool(logged(folder, "dre/alpha")) == (name in ("c4", "wandb"))
    assert bool(logged(folder, "val_loss/openwebtext")) == (name == "mix")
    if name == "wandb":
        (journal,) = folder.glob("wandb/offline-*/*.wandb")
        assert b"ultrathink_colab" in journal.read_bytes()


def commands_in(text):
    return re.findall(r"^!?python -m ultrajax\.main (.*)", text.replace("\\\n", " "), re.MULTILINE)


def notebook_commands():
    cells = json.loads((ROOT / "launch" / "colab.ipynb").read_text())["cells"]
    return commands_in("\n".join("".join(cell["source"]) for cell in cells))


def test_the_notebook_trains_on_c4_and_samples(run):
    sanity, c4, sample = notebook_commands()[:3]
    assert json.loads(run(f"check {c4}"))["training"]["checkpoint_interval_minutes"] == 5
    run(f"{sanity} {SMALL}")
    run(f"{c4} {SMALL}")
    assert sorted(map(str, trained_runs())) == ["drive/MyDrive/ultrajax-runs/c4", "sanity"]
    assert re.match(r"(?s)The best way to learn.{5}", run(f"{sample} --max_tokens 4"))


@pytest.mark.slow
def test_the_notebook_tunes_a_model_and_talks_to_it(run, tuned, monkeypatch):  # noqa: F811
    fetch, tune, talk, export = notebook_commands()[3:]
    run(f"export --run {shlex.quote(str(tuned))} --output_dir published")
    run(f"{fetch} --source published")
    talks = [{"messages": talk} for talk in TALKS * 10]
    Path("talks.jsonl").write_bytes(file_bytes("talks.jsonl", talks))
    layer = {"dataset": {"path": "talks.jsonl"}, "training": {"max_iters": 2}}
    Path("yours.json").write_text(json.dumps(layer))
    run(f"{tune} --max_seq_length 32")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"hi\n")))
    assert run(f"{talk.partition('<')[0]} --top_k 1") == "yo\n"
    run(export)
    assert list(Path("drive/MyDrive/ultrajax-runs/served").glob("*.safetensors"))


def test_the_pages_command_continues_its_run(run):
    command = commands_in((ROOT / "docs" / "colab.md").read_text())[0]
    run(f"{command} {SMALL} --config.training.stop_at_step=1")
    run(f"{command} {SMALL}")
    (folder,) = trained_runs()
    assert "Resuming from step 1" in (folder / "training.log").read_text()
