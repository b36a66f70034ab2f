import time
import types

import numpy as np
import pytest

from tests.data.helpers import BYTE, spell
from tests.data.hub_stand_in import HubStandIn, file_bytes
from ultrajax import remote
from ultrajax.config import load_config
from ultrajax.data import open_data


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(remote, "FIRST_WAIT_SECONDS", 0)


@pytest.fixture
def waits(monkeypatch):
    """The seconds for which the Hub's client and we would have slept before trying again."""
    asked = []
    clock = types.SimpleNamespace(**vars(time) | {"sleep": asked.append})
    for module in ("huggingface_hub.utils._http", "huggingface_hub.file_download", remote.__name__):
        monkeypatch.setattr(f"{module}.time", clock)
    return asked


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HubStandIn(tmp_path / "hub") as stand_in:
        for name, value in stand_in.environment.items():
            monkeypatch.setenv(name, value)
        yield stand_in


@pytest.fixture
def open_dataset(tmp_path):
    """Opens the `dataset` table given as keywords, with a cache of the test's own.

    `given` holds further arguments of `open_data`.
    """

    def open_it(block_size=8, seed=0, vocab_size=None, followed=None, given=(), **dataset):
        config = load_config(
            {
                "dataset": {"cache_dir": str(tmp_path / "cache"), **dataset},
                "training": dict(block_size=block_size, batch_size=1, max_iters=1, seed=seed),
                "model": {"architecture": "transformer"}
                | ({"vocab_size": vocab_size} if vocab_size else {}),
                "optimizer": {"learning_rate": 1e-3, "weight_decay": 0.0},
            }
        )
        if followed:
            keys = {"tbptt_persist_across_steps": True, "min_logical_block_size": followed}
            config = config.model_copy(update={"training": config.training.model_copy(update=keys)})
        return open_data(config, **dict(given))

    return open_it


@pytest.fixture
def open_text(tmp_path, open_dataset):
    """Opens a text as `local_text`."""

    def open_it(text, tokenizer="byte", name="corpus.txt", **keys):
        path = tmp_path / name
        path.write_bytes(text.encode())
        table = {"type": tokenizer} if isinstance(tokenizer, str) else tokenizer
        return open_dataset(type="local_text", path=str(path), tokenizer=table, **keys)

    return open_it


@pytest.fixture
def open_counting(open_text):
    """Opens the sequence 0, 1, 2, ..., in which an id is its own offset."""

    def open_it(tokens, document=None, **keys):
        ends = (
            "\n" if document and (token + 1) % document == 0 else " " for token in range(tokens)
        )
        text = "".join(f"{token}{end}" for token, end in enumerate(ends))
        tokenizer = {"type": "pretokenized", "vocab_size": tokens}
        return open_text(text, tokenizer, documents="line" if document else "file", **keys)

    return open_it


@pytest.fixture
def write(tmp_path):
    """Saves bytes as they are, or records or texts in the format that the name stands for."""

    def write_it(name, content):
        if not isinstance(content, bytes):
            records = [each if isinstance(each, dict) else {"text": each} for each in content]
            content = file_bytes(name, records)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return str(path)

    return write_it


@pytest.fixture
def read(open_dataset):
    """All of a source's text, by way of its tokens, with a pilcrow for each EOS."""

    def read_it(type="custom", **keys):
        keys = dict(tokenizer=BYTE, block_size=1, train_split_ratio=1.0) | keys
        train = open_dataset(type=type, **keys)._corpora[0].train.sequence
        return spell(train.gather(np.zeros(1, int), len(train))[0][0])

    return read_it
