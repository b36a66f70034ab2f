import http.server
import json
import logging
import subprocess
import sys
import sysconfig

import numpy as np
import pytest

from tests.data.helpers import join, scored_tokens, take
from tests.loopback import LoopbackServer
from ultrajax import registry
from ultrajax.data import encoding, text_files
from ultrajax.errors import InputError, UltrajaxError

PLAY = b"To be, or not to be.\n" * 20


def test_lines_are_trimmed_and_ended(read, write):
    assert (
        read(type="local_text", path=write("a.txt", b"ab\n\n  cd \n"), documents="line") == "ab¶cd¶"
    )


@pytest.mark.parametrize(("append_eos", "end"), [(True, [257]), (False, [])])
def test_paragraphs(open_text, append_eos, end):
    text = "first one\n\n a\nb \n \t\n\ncde"
    keys = dict(documents="paragraph", block_size=2, train_split_ratio=0.4, append_eos=append_eos)
    keys["split_by"] = "tail"
    assert scored_tokens(open_text(text, **keys)) == [*b"a\nb", *end, *b"cde", *end]


@pytest.mark.parametrize("tokenizer", ["char", "byte", "tiktoken"])
def test_a_file_read_in_pieces_has_the_tokens_of_the_whole(open_text, monkeypatch, tokenizer):
    monkeypatch.setattr(text_files, "CHUNK_BYTES", 11)
    monkeypatch.setattr(encoding, "_GROUP_PIECES", 5)
    text = "It's 12345,  isn't it?\n\n\n    déjà_vu = '語。'  \n" * 150
    data = open_text(text, tokenizer, train_split_ratio=1e-6)
    assert scored_tokens(data) == data.tokenizer.encode(text)[9:].tolist()
    assert data.summary()["documents"] == 1


def test_a_bad_id_is_reported_with_its_line(open_text):
    for documents in ("line", "paragraph", "file"):
        with pytest.raises(InputError, match=r"corpus\.txt, line 4: id 77 is outside"):
            open_text(
                "1 2\n\n3\n4 77\n", {"type": "pretokenized", "vocab_size": 9}, documents=documents
            )


@pytest.mark.parametrize("name", ["absent.txt", "."])
def test_a_wrong_path_is_named(open_dataset, tmp_path, name):
    with pytest.raises(InputError, match=r"dataset\.path"):
        open_dataset(type="local_text", path=str(tmp_path / name))


def test_python_stdlib(open_dataset, tmp_path, monkeypatch, caplog):
    files = {"a.py": b"first = 1", "z.py": b"z", "m/b.py": b"b = 2\r\n", "latin.py": b"\xe9t\xe9"}
    files |= {"empty.py": b"", "site-packages/x.py": b"x", "__pycache__/a.pyc": b"x"}
    for name, content in files.items():
        (tmp_path / "lib" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "lib" / name).write_bytes(content)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path / "lib"))
    caplog.set_level(logging.INFO)
    data = open_dataset(
        type="python_stdlib",
        tokenizer={"type": "byte"},
        block_size=4,
        train_split_ratio=0.4,
        split_by="tail",
    )
    assert scored_tokens(data) == [*b"b = 2\n", 257, *b"z", 257]
    assert "Skipped 2 " in caplog.text


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests += 1
            self.send_response(404 if self.path == "/absent" else 200)
            self.send_header("Content-Length", str(len(PLAY)))
            self.end_headers()
            self.wfile.write(PLAY[:50] if self.path == "/cut" else PLAY)

    with LoopbackServer(Handler) as instance:
        instance.requests = 0
        yield instance


def test_shakespeare_is_downloaded_once(open_dataset, server):
    for _ in range(2):
        data = open_dataset(type="shakespeare", url=f"{server.url}/play")
        assert data.tokenizer.decode(scored_tokens(data)) == PLAY[-42:].decode()
    assert server.requests == 1


@pytest.mark.parametrize(("path", "status"), [("cut", 1), ("absent", 2)])
def test_a_failed_download_leaves_no_file(open_dataset, server, tmp_path, path, status):
    with pytest.raises(UltrajaxError, match=f"dataset.url: cannot get .*{path}") as failure:
        open_dataset(type="shakespeare", url=f"{server.url}/{path}")
    assert failure.value.exit_status == status
    assert not list((tmp_path / "cache").iterdir())


def test_shakespeare_put_in_the_cache_needs_no_download(open_dataset, tmp_path, monkeypatch):
    monkeypatch.delattr("ultrajax.data.sources.download")
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/tinyshakespeare.txt").write_bytes(PLAY)
    assert open_dataset(type="shakespeare").summary()["train_tokens"] == 378


def test_records_in_memory_are_read_as_their_file_would_be(open_dataset, write):
    texts = [f"text number {index}" for index in range(40)]
    filed = open_dataset(type="custom", path=write("a.jsonl", texts))
    for records in texts, iter(texts), [{"id": 1, "Text": text} for text in texts]:
        data = open_dataset(type="python_stdlib", given={"records": records})
        assert data.fingerprint == filed.fingerprint
        assert scored_tokens(data) == scored_tokens(filed)
    edited = open_dataset(type="custom", given={"records": [*texts[:-1], "text number 93"]})
    assert edited.fingerprint != filed.fingerprint
    for records, message in [
        (None, r"dataset\.path is required, unless"),
        ("some text", "sequence of strings or records, not a str"),
        ([{"text": "a"}, {"body": "b"}], "data, record 2: no column is named 'text'"),
    ]:
        with pytest.raises(InputError, match=message):
            open_dataset(type="custom", given={"records": records})


def test_a_registered_source(read, monkeypatch):
    monkeypatch.setitem(registry._registered, "source", {})

    @registry.register("source", "squares")
    def squares(count):
        return ({"n": n, "square": n * n} for n in range(count))

    keys = dict(text_fields=["n", "square"], field_separator=":", options={"count": 3})
    expected = "0:0¶1:1¶2:4¶"
    assert read(type="squares", **keys) == read(type="plugin", name="squares", **keys) == expected
    with pytest.raises(InputError, match=r"dataset\.options do not fit .*count"):
        read(type="squares")
    with pytest.raises(InputError, match="No source is registered as 'cubes'"):
        read(type="plugin", name="cubes")


def test_dummy_rows_follow_one_chain_with_four_equal_successors(open_dataset):
    data = open_dataset(
        type="dummy", train_samples=500, val_samples=20, block_size=64, vocab_size=9
    )
    assert data.epoch_tokens == 500 * 64 and not data.tokenizer.is_textual
    train, validation = take(data, 1, 500)[0], join(data.validation(20))
    counts = np.zeros((9, 9))
    np.add.at(counts, (train.inputs, train.targets), 1)
    common = counts[counts.sum(axis=1) > 1000]
    assert len(common) >= 4 and set((common > 0).sum(axis=1)) == {4}
    shares = common / common.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(shares[common > 0], 0.25, atol=0.05)
    assert counts[validation.inputs, validation.targets].all()
    assert len({*map(bytes, train.inputs), *map(bytes, validation.inputs)}) == 520


def test_dummy_has_the_vocabulary_of_gpt2_by_default(open_dataset):
    data = open_dataset(type="dummy", train_samples=200)
    assert data.vocab_size == 50257 and take(data, 1, 200)[0].targets.max() < 256


def test_automata_are_new_in_each_pass_and_prepare_writes_the_first(open_dataset, write, tmp_path):
    corpus = f"""
        output_dir = {json.dumps(str(tmp_path / "out"))}
        train_samples = 3
        validation_samples = 1
        [[families]]
        kind = "cyclic"
        grid_size = {{ min = 4, max = 4 }}
        steps = {{ min = 2, max = 2 }}
    """
    path = write("corpus.toml", corpus.encode())
    keys = dict(tokenizer={"type": "pretokenized", "vocab_size": 50257, "eos_id": 50256})
    generated = open_dataset(type="universality_nca", config=path, block_size=12, **keys)
    rows = take(generated, 2, 3)[0].inputs
    assert len({*map(bytes, rows)}) == 6
    settings = ["dataset.type=universality_nca", f"dataset.config={path}"]
    settings += [f"dataset.tokenizer.{key}={value}" for key, value in keys["tokenizer"].items()]
    command = [sys.executable, "-m", "ultrajax.main", "prepare", "--config", "quickstart"]
    printed = subprocess.check_output(command + [f"--config.{each}" for each in settings])
    manifest = str(tmp_path / "out/manifest.json")
    written = open_dataset(type="universality_manifest", manifest=manifest, block_size=12, **keys)
    assert json.loads(printed) == written.summary() == generated.summary()
    np.testing.assert_array_equal(take(written, 1, 3)[0].inputs, rows[:3])
