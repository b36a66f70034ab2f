import json
from pathlib import Path

import numpy as np
import pytest

from tests.data.helpers import BYTE, take
from ultrajax import load_config
from ultrajax.data import open_data
from ultrajax.main import main

TEXT = {"type": "custom", "path": "text.jsonl"}
CHAT = {"type": "custom", "path": "chat.jsonl", "chat": True}


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.jsonl").write_text('{"text": "a rook, a wren and a coot"}\n' * 20)
    (tmp_path / "chat.jsonl").write_text('{"prompt": "Bird?", "completion": "Wr\\u00e9n\\u001b"}')

    def write(dataset):
        layer = {
            "dataset": {"tokenizer": BYTE, "cache_dir": "cache", "train_split_ratio": 1} | dataset,
            "training": {"block_size": 40, "batch_size": 2, "max_iters": 1},
            "optimizer": {"learning_rate": 1e-3},
        }
        (tmp_path / "run.json").write_text(json.dumps(layer))
        return "run.json"

    return write


@pytest.mark.parametrize(
    "dataset",
    [
        TEXT,
        TEXT | {"streaming": True},
        CHAT,
        {"type": "mix", "mix": [TEXT, CHAT]},
        {"type": "dummy", "train_samples": 9},
    ],
)
def test_the_rows_are_the_trainers(config, capsys, dataset):
    assert main(["preview", f"--config={config(dataset)}", "--rows=5", "--json"]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    batch = take(open_data(load_config("run.json")), 3, 2)[0]
    assert len(rows) == 5
    for row, inputs, targets, weights in zip(rows, *batch[:3], strict=False):
        padding = (0, 41 - len(row["ids"]))
        assert np.pad(row["ids"], padding).tolist() == [inputs[0], *targets]
        assert np.pad(row["learned"], padding).tolist() == [False, *(weights > 0)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}'),
        ("a.csv", "chosen,rejected\nb,c"),
    ],
)
def test_advice_on_a_conversations_fields_can_be_followed(config, capsys, name, text):
    Path(name).write_text(text)
    assert main(["preview", f"--config={config(CHAT | {'path': name})}"]) == 2
    error = capsys.readouterr().err
    assert "dataset.chat_fields" in error and '"dpo"' in error and "text_fields" not in error


@pytest.mark.parametrize("command", ["preview", "train"])
def test_prompts_without_any_answer_are_refused_before_training(config, capsys, command):
    task = '--config.training.task={type="grpo",group_size=2,rewards=["exact_match"]}'
    arguments = [f"--config={config(CHAT)}", task, "--config.training.block_size=64"]
    assert main([command, *arguments]) == 2
    assert "no record has the field 'answer'" in capsys.readouterr().err
    assert main(["preview", *arguments, "--config.training.task.answer_field=completion"]) == 0


def shown(capsys, *arguments):
    assert main(["preview", "--config=run.json", "--json", *arguments]) == 0
    return capsys.readouterr().out.splitlines()


def test_a_step_shows_its_own_rows(config, capsys):
    config(TEXT)
    longer = "--config.training.max_iters=3"
    assert shown(capsys, longer, "--step=3") == shown(capsys, "--rows=6")[4:]


def test_a_stored_run_keeps_the_defaults_that_it_began_with(config, capsys):
    config(TEXT | {"train_split_ratio": 0.5})
    Path("text.jsonl").write_text("".join(f'{{"text": "bird {n}"}}\n' for n in range(99)))
    stored = Path(__file__).parents[1] / "compatibility" / "format_1" / "transformer"
    rows = shown(capsys, f"--output_dir={stored}")
    assert rows == shown(capsys, "--config.dataset.split_by=tail") != shown(capsys)


def test_learned_text_is_marked_and_special_tokens_are_spelled(config, capsys):
    assert main(["preview", f"--config={config(CHAT)}", "--rows=1"]) == 0
    assert capsys.readouterr().out.endswith("User:\nBird?\n\nAssistant:\n⟦Wrén\\x1b<|eos|>⟧\n\n")
    main(["preview", "--config=run.json", "--rows=1", "--json"])
    row = json.loads(capsys.readouterr().out)
    assert row["learned_text"] == "Wrén\x1b<|eos|>"
    assert row["text"] == f"User:\nBird?\n\nAssistant:\n{row['learned_text']}\n"
    assert main(["preview", "--config=run.json", "--rows=0"]) == 2


@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        (["--dataset=wikitext"], "byte"),
        (["--mix_datasets=c4:1"], "byte"),
        (["--tokenizer_name=gpt2", "--dataset=wikitext"], "tiktoken"),
    ],
)
def test_another_dataset_keeps_the_configured_tokenizer(config, capsys, flags, kind):
    assert main(["check", f"--config={config(TEXT)}", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["dataset"]["tokenizer"]["type"] == kind
