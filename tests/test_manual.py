"""The commands of the README and the docs run, in the order of their page, on a tiny model."""

import importlib.util
import io
import itertools
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from benchmarks.case import find_cases
from tests.schema_keys import leaf_keys
from ultrajax.config import Config
from ultrajax.main import main

ROOT = Path(__file__).parents[1]
PAGES = [str(path.relative_to(ROOT)) for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]]
SHORT = ["training.max_iters=2", "training.block_size=32", "training.batch_size=2"]
SHORT += ["dataset.val_samples=2", "generation.prompt=None"]
TEXT = ["dataset.type=local_text", "dataset.path=notes.txt", "dataset.tokenizer.type=byte"]
SIZES = {
    "transformer": ["n_embd=16", "n_head=2", "n_kv_head=2", "intermediate_size=16"],
    "dragon": ["n_embd=16", "mlp_internal_dim_multiplier=2"],
}
TASK_SIZES = {
    "dpo": ["training.block_size=64"],
    "grpo": ["training.task.group_size=2", "training.task.max_completion_tokens=4"],
}
NOT_KEYS = {"training.log", "model.stream", "model.safetensors"}
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
USERS_FILES = {
    "notes.txt": "To be, or not to be: that is the question.\n" * 40,
    "conversations.jsonl": (json.dumps({"messages": TURNS}) + "\n") * 40,
    "preferences.jsonl": "".join(
        json.dumps({"prompt": f"{n}?", "chosen": "Ho", "rejected": "No"}) + "\n" for n in range(40)
    ),
    "prompts.jsonl": "".join(
        json.dumps({"prompt": f"{n}?", "answer": n}) + "\n" for n in range(40)
    ),
    "corpus/notes.txt": "To be, or not to be: that is the question.\n" * 400,
    "questions.txt": "Who?\n",
    "wide.toml": "model.n_embd = 256",
    "text.toml": 'extends = "quickstart"',
    "tune.toml": """
        dataset = { type = "custom", path = "notes.txt" }
        training = { block_size = 512, batch_size = 8, max_iters = 100 }
        optimizer.learning_rate = 1e-4
    """,
}


def shell_lines(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def our_commands(page):
    """Those that begin with `python -m ultrajax.main` are Colab's, and have their own tests."""
    return [words[1:] for words in shell_lines(page) if words[0] == "ultrajax"]


def overrides(*keys):
    return [f"--config.{key}" for key in keys]


def tiny_model(architecture, layers=1):
    return overrides(*(f"model.{key}" for key in [f"n_layer={layers}", *SIZES[architecture]]))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A user's files, a run in `trained`, and in `hub` what stands for any model of the Hub."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("home"))
        for name, text in USERS_FILES.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(text)
        small = [*tiny_model("transformer"), *overrides(*SHORT, *TEXT)]
        assert main(["--config=quickstart", *small, "--output_dir=trained"]) == 0
        assert main(["export", "--run=trained", "--output_dir=hub"]) == 0
        return Path.cwd()


def shrunk(command, arguments, capsys):
    """Checks the config as it is written, then returns arguments that make it tiny."""
    if command == "plan":
        arguments = arguments[: arguments.index("--topology")]
    checked = list(itertools.takewhile(lambda word: word not in ("--vary", "--suggest"), arguments))
    assert main(["check", *checked]) == 0, capsys.readouterr().err
    config = json.loads(capsys.readouterr().out)
    is_imported = config["dataset"]["tokenizer"]["type"] == "run"
    model = config["model"]
    routes = model.get("dre", {}).get("enabled", False)  # which the first layer never does
    sizes = [] if is_imported else tiny_model(model["architecture"], 1 + routes)
    text = [] if config["dataset"]["type"] == "custom" else TEXT
    task = TASK_SIZES.get(config["training"]["task"]["type"], [])
    return [*arguments, *sizes, *overrides(*SHORT, *text, *task)]


@pytest.mark.parametrize("page", sorted(filter(our_commands, PAGES)))
def test_a_pages_commands_run(page, home, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "home"))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Hi\n")))
    shown_files = r"Save this as `(\S+)`:\n\n```\w+\n(.*?)^```"
    for name, text in re.findall(shown_files, (ROOT / page).read_text(), re.MULTILINE | re.DOTALL):
        Path(name).write_text(text)
    for words in our_commands(page):
        command, *arguments = ["train", *words] if words[0].startswith("-") else words
        for run in re.findall(
            r"(?:--run |init_checkpoint_path=|teacher=)(\S+)", " ".join(arguments)
        ):
            if not Path(run).exists():
                shutil.copytree("trained" if run.startswith("runs/") else "hub", run)
        if command in ("train", "sweep", "plan"):
            arguments = shrunk(command, arguments, capsys)
        elif command == "import":
            arguments += ["--source", "hub"]
        elif command in ("generate", "chat"):
            arguments += ["--max_tokens", "2"]
        status = main([command, *arguments])
        shown = capsys.readouterr()
        assert status == 0, f"{shlex.join(words)}\n{shown.err}"


@pytest.mark.parametrize("page", ["docs/tune.md", "docs/align.md"])
def test_the_records_that_a_how_to_shows_are_read(page, home, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "home"))
    shutil.copytree("trained", "runs/base")
    shown = r"on each line of `(\S+)`.*?```json\n(.*?)```"
    records = re.findall(shown, (ROOT / page).read_text(), re.DOTALL)
    previews = [words for words in our_commands(page) if words[0] == "preview"]
    assert previews
    for (name, record), words in zip(records, previews, strict=True):
        Path(name).write_text(record)
        assert main(words) == 0, capsys.readouterr().err
        assert re.search("Name the boat|6 times 7", capsys.readouterr().out)


def test_the_keys_that_the_manual_names_exist():
    parts = [key.replace("[]", "").split(".") for key, _ in leaf_keys()]
    known = {".".join(names[:end]) for names in parts for end in range(1, len(names) + 1)}
    key = rf"(?:`|--config\.)((?:{'|'.join(Config.model_fields)})(?:\.\w+)+)(?![\w*(])"
    for page in PAGES:
        assert set(re.findall(key, (ROOT / page).read_text())) - known <= NOT_KEYS, page


@pytest.mark.parametrize("page", sorted(PAGES))
def test_what_a_page_points_to_exists(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / page).read_text()):
        assert (ROOT / page).parent.joinpath(target).exists(), target
    for words in shell_lines(page):
        if words[:2] == ["python", "-m"]:
            assert importlib.util.find_spec(words[2]), words
        if words[:3] == ["python", "-m", "benchmarks"]:
            cases, _ = find_cases("benchmarks.cases")
            assert all(word in cases for word in words[3:] if not word.startswith("-")), words
        if words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text(), words
