"""Hub datasets and URLs, against a loopback server."""

import io
import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.helpers import BYTE, join, scored_tokens, spell, take
from tests.data.hub_stand_in import CORPORA, RATE_LIMITS, HubStandIn, file_bytes
from tests.support import assert_same_run, logged, tiny_config
from ultrajax import remote, train
from ultrajax.data import hub as hub_module
from ultrajax.data import stream
from ultrajax.errors import InputError, UltrajaxError
from ultrajax.parallel.process_group import ProcessGroup

REPOSITORY = {"type": "hugging_face", "repo_id": "owner/data"}
GPT2_IDS = {"type": "pretokenized", "vocab_size": 50257, "eos_id": 50256}
TEXTS = [f"document number {index}" for index in range(24)]


def records(*texts):
    return [{"text": text} for text in texts]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "a.txt"])
def test_each_format_gives_lines(read, hub, name):
    hub.add("owner/data", name, records(" one, 1", "", "two"))
    kind = name[2:].replace("txt", "text")
    assert read(**REPOSITORY, format=kind, train_files=[name]) == " one, 1\ntwo\n"


def test_files_beyond_max_records_are_not_fetched(read, hub):
    for name in "abc":
        hub.add("owner/data", f"d/{name}.jsonl", records(f"{name}1", f"{name}2"))
    assert read(**REPOSITORY, train_files=["d/*.jsonl"], max_records=3) == "a1\na2\nb1\n"
    assert [name for name, _ in hub.downloads] == ["d/a.jsonl", "d/b.jsonl"]


def test_discovery_and_validation_files(read, open_dataset, hub):
    for name in [
        "x/train-2.json",
        "x/train-10.jsonl",
        "train-held.jsonl",
        "test.jsonl",
        "train.csv",
    ]:
        hub.add("owner/data", name, records(name))
    keys = dict(REPOSITORY, auto_discover_train_files=True, validation_files=["*-held.jsonl"])
    assert read(**keys) == "x/train-10.jsonl\nx/train-2.json\n"
    data = open_dataset(**keys, tokenizer=BYTE)
    assert spell(scored_tokens(data)) == "train-held.jsonl\n"
    assert data.summary() == {"documents": 3, "train_tokens": 32, "validation_tokens": 17}
    alone = dict(REPOSITORY, train_files=[], validation_files=["test.jsonl"])
    data = open_dataset(**keys, tokenizer=BYTE, validation=alone)
    assert spell(scored_tokens(data)) == "test.jsonl\n"


@pytest.mark.parametrize("name", CORPORA)
def test_named_corpora(read, open_dataset, hub, name):
    hub.add_corpus(name, TEXTS)
    _, train, validation = CORPORA[name]
    count, end = len(train + validation), "" if name.startswith("wikitext") else "¶"
    files = ["".join(text + end for text in TEXTS[index::count]) for index in range(count)]
    streamed = open_dataset(type=name, streaming=True, tokenizer=BYTE, split_by="tail")
    assert spell(scored_tokens(streamed)) == files[-1]
    assert spell(take(streamed, 1, 1)[0].inputs[0]).strip("\0") in "".join(files[:-1] * 2)
    assert read(type=name) == "".join(files[: len(train)])


def test_a_subset_chooses_the_folder(read, hub):
    hub.add("wikimedia/wikipedia", "20231101.de/train-00000-of-00020.parquet", records("Hallo"))
    assert read(type="wikipedia", subset="20231101.de") == "Hallo¶"
    with pytest.raises(InputError, match=r"no file that matches 20231101\.en/.*Check the subset"):
        read(type="wikipedia")


def test_presets_of_text(read, hub):
    for index in range(10):
        name = f"data/train-{index:05d}-of-00010.parquet"
        hub.add("zwhe99/DeepMath-103K", name, [{"question": f"q{index}", "final_answer": "a"}])
    assert read(type="deep_math", max_records=1) == "Question:\nq0\n\nAnswer:\na\n"
    hub.add("starhopp3r/TinyChat", "tinychat.txt", records("hi", "bye"))
    assert read(type="tiny_chat") == "hi\nbye\n"
    for index in range(12):
        fields = {"question": "q", "answer": "a", "domain": "d", "persona": "p"}
        name = f"data/part-{index}.parquet"
        hub.add("Salesforce/Webscale-RL", name, [fields | {"pretrain_text": str(index)}])
    rest = "\n\nDomain: d\nPersona: p\n\nQuestion: q\nAnswer: a\n"
    assert read(type="webscale_rl", max_records=3) == "".join(f"Context:\n{i}{rest}" for i in "012")
    poems = [{"": 0, "Title": "T", "Poem": "a\nb", "Poet": "P"}]
    hub.add("suayptalha/Poetry-Foundation-Poems", "PoetryFoundationData.csv", poems)
    assert read(type="poetry_foundation") == "T\n\n\na\nb" + "\n" * 6


@pytest.mark.parametrize(
    ("name", "repository", "file", "field"),
    [
        ("openwebtext_gpt2", "chanind/openwebtext-gpt2", "data/train-0.parquet", "input_ids"),
        ("nemotron_climb_mix", "nvidia/Nemotron-ClimbMix", "part_0.tokenized.jsonl", "tokens"),
    ],
)
def test_presets_of_token_ids(read, hub, name, repository, file, field):
    lists = [b"ab", b"", b"c", b"de", b"fg"]
    hub.add(repository, file, [{field: list(ids)} for ids in lists])
    hub.add(repository, "climbmix_small/shard_0.tokenized.parquet", [{field: list(b"sample")}])
    assert read(type=name, tokenizer=GPT2_IDS, max_records=3) == "abde"
    with pytest.raises(InputError, match=r'needs dataset\.tokenizer\.type = "pretokenized"'):
        read(type=name)


def test_large_repositories_stream_unless_capped(open_dataset, hub, monkeypatch):
    monkeypatch.setattr(hub_module, "_STREAMED_FROM_BYTES", 10)
    hub.add_corpus("c4", TEXTS)
    assert open_dataset(type="c4", tokenizer=BYTE).summary()["train_tokens"] is None
    assert open_dataset(type="c4", tokenizer=BYTE, max_records=1).summary()["train_tokens"] == 18
    with pytest.raises(InputError, match='"char" is fitted on the whole corpus'):
        open_dataset(type="c4")


def test_a_changed_repository_is_read_again_and_an_absent_hub_is_not_needed(read, hub):
    for text in ("first", "other"):
        hub.add("owner/data", "train.jsonl", records(text))
        assert read(**REPOSITORY) == f"{text}\n"
    hub.shutdown()
    hub.server_close()
    assert read(**REPOSITORY, append_eos=True) == "other\n¶"


def test_a_run_resumes_at_its_commit_after_the_repository_has_changed(hub, tmp_path):
    def add_texts(word):
        hub.add("owner/texts", "train.jsonl", records(*(f"{word} {n}" for n in range(40))))

    def trained(name, steps):
        dataset = {"type": "hugging_face", "repo_id": "owner/texts", "streaming": True}
        dataset |= {"tokenizer": {"type": "byte"}, "cache_dir": str(tmp_path / "cache")}
        keys = {"logging.output_dir": str(tmp_path / name), "training.stop_at_step": steps}
        return train(tiny_config(keys | {"model.n_layer": 1}, layer={"dataset": dataset})).run_dir

    add_texts("old")
    unbroken, _ = trained("unbroken", 3), trained("run", 1)
    hub.add("owner/texts", "README.md", b"# A commit that replaces the whole history\n")
    trained("run", 2)
    hub.keep_commit("owner/texts")
    add_texts("new")
    assert_same_run(trained("run", 3), unbroken)
    assert logged(trained("new", 1), "loss")[1] != logged(unbroken, "loss")[1]


def test_a_hub_that_does_not_answer_is_no_fault_of_the_config(read, hub):
    hub.shutdown()
    hub.server_close()
    for keys in REPOSITORY, {"path": f"{hub.url}/files/a.jsonl"}:
        with pytest.raises(UltrajaxError, match="run the command again") as outage:
            read(**keys)
        assert outage.value.exit_status == 1


def test_a_cache_filled_by_hand(read, write, hub):
    write("cache/huggingface/datasets--owner--data/refs/main", b"abc")
    write("cache/huggingface/datasets--owner--data/snapshots/abc/a.jsonl", ["one", "two"])
    assert read(**REPOSITORY, train_files=["a.jsonl", "b.jsonl"], max_records=2) == "one\ntwo\n"
    assert read(**REPOSITORY, auto_discover_train_files=True) == "one\ntwo\n"


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet"])
def test_a_stream_outlasts_cuts_and_refusals(open_dataset, hub, waits, monkeypatch, name):
    hub.add("owner/data", name, records(*TEXTS))
    monkeypatch.setattr(remote, "BLOCK_BYTES", 64)
    kind = "parquet" if "parquet" in name else "jsonl"
    data = open_dataset(
        **REPOSITORY, format=kind, train_files=[name], streaming=True, tokenizer=BYTE
    )
    clean, _ = take(data, 1, 20)
    hub.faults = [429, "cut", 503, "cut", 500]
    assert (take(data, 1, 20)[0].inputs == clean.inputs).all()
    assert not hub.faults and (kind == "parquet" or any(first for _, first in hub.downloads))
    hub.faults = [503] * 1000
    with pytest.raises(UltrajaxError, match=r"HTTP 503.*run the command again") as outage:
        take(data, 1, 20)
    assert outage.value.exit_status == 1


def test_a_failed_download_leaves_nothing_in_use(read, hub, waits, tmp_path):
    hub.add("owner/data", "train.jsonl", records(*TEXTS))
    hub.faults = ["cut"] + [500] * 100
    with pytest.raises(UltrajaxError, match=r"train\.jsonl from the Hub \(HTTP 500\)") as outage:
        read(**REPOSITORY)
    assert outage.value.exit_status == 1
    assert not list(tmp_path.glob("cache/prepared/*/*"))
    hub.faults = [429, "cut", 503]
    assert read(**REPOSITORY) == "".join(f"{text}\n" for text in TEXTS)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"repo_id": "owner/absent"}, r"HTTP 404\)\. Check the name"),
        ({"revision": "v9"}, r"HTTP 404.*revision \(v9\)"),
        ({"train_files": ["b.jsonl"]}, r"no file that matches b\.jsonl.*it has a\.jsonl"),
    ],
)
def test_what_is_missing_is_named(read, hub, keys, message):
    hub.add("owner/data", "a.jsonl", records("one"))
    with pytest.raises(InputError, match=message):
        read(**REPOSITORY | keys)


def test_the_token_reaches_the_hub_alone(read, open_dataset, hub, tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    hub.add("owner/data", "train.jsonl", records(*TEXTS))
    hub.token = "hf_secret"
    with pytest.raises(InputError, match=r"HTTP 401.*HF_TOKEN") as refusal:
        read(**REPOSITORY, token="hf_secret_misspelt")
    with HubStandIn(hub.root) as storage:
        hub.redirect = storage.url
        take(open_dataset(**REPOSITORY, token="hf_secret", streaming=True, tokenizer=BYTE), 1, 1)
    assert storage.credentials == {None}
    hub.redirect = None
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert read(**REPOSITORY, token=" ").startswith(TEXTS[0])
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert "hf_secret" not in f"{caplog.text}{refusal.value}{written}"


def test_a_url_is_downloaded_again_only_if_it_changed(read, open_dataset, hub, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    url = f"{hub.url}/files/site/a.csv.gz?signature=private"
    hub.add("site", "a.csv.gz", records("one"))
    hub.faults = [502, "cut"]
    assert read(path=url) == read(path=url) == "one¶"
    hub.add("site", "a.csv.gz", file_bytes("a.csv.gz", records(*TEXTS)))
    assert read(path=url).startswith(TEXTS[0])
    assert caplog.text.count("Downloading") == 2 and "private" not in caplog.text
    streamed = open_dataset(
        type="custom", path=url, streaming=True, tokenizer=BYTE, split_by="tail"
    )
    assert spell(scored_tokens(streamed)) == f"{TEXTS[9]}¶{TEXTS[19]}¶"
    hub.add("site", "a.csv.gz", records(*reversed(TEXTS)))
    with pytest.raises(InputError, match="changed while it was being read"):
        take(streamed, 1, 1)
    hub.serves_ranges = False  # so it is downloaded
    take(open_dataset(type="custom", path=url, streaming=True, tokenizer=BYTE), 1, 1)
    assert caplog.text.count("Downloading") == 3
    with pytest.raises(InputError, match=r"dataset\.path: cannot get .*b\.csv \(HTTP 404\)"):
        read(path=f"{hub.url}/files/b.csv")


@pytest.mark.parametrize("kind", ["api", "resolvers"])
def test_a_spent_rate_limit_is_waited_out(open_dataset, hub, monkeypatch, kind):
    def sleep(seconds):
        slept.append(seconds)
        hub.requests.clear()

    slept = []
    monkeypatch.setattr("time.sleep", sleep)
    hub.add("owner/data", "train.jsonl", records(*TEXTS))
    hub.requests[kind] = RATE_LIMITS[kind]
    open_dataset(**REPOSITORY, streaming=True, tokenizer=BYTE)
    assert slept == [124] and hub.limited == 1


class SharedStore:
    """The part of `jax.distributed`'s store that a process group uses."""

    def __init__(self):
        self.values = {}

    def key_value_set(self, key, value, allow_overwrite):
        self.values[key] = value

    def key_value_dir_get(self, folder):
        return [entry for entry in list(self.values.items()) if entry[0].startswith(folder)]

    def key_value_delete(self, key):
        del self.values[key]


def test_eight_processes_divide_a_stream_within_the_limits(open_dataset, hub, monkeypatch):
    """Threads stand for the processes. Row by row group, one pass would take 8 x 3,600 requests."""
    monkeypatch.setattr(stream, "WINDOW_TOKENS", 1 << 14)
    for file in range(12):
        sink, numbers = io.BytesIO(), range(file * 600, (file + 1) * 600)
        table = pa.table({"title": [f"{n}" for n in numbers], "body": ["text"] * 600})
        pq.write_table(table, sink, row_group_size=2)
        hub.add("owner/data", f"data/train-{file}.parquet", sink.getvalue())
    keys = dict(REPOSITORY, format="parquet", auto_discover_train_files=True, streaming=True)
    keys |= dict(text_fields=["title", "body"], tokenizer=BYTE, block_size=64)
    alone, position = take(open_dataset(**keys), 30, 32)
    assert position["passes"] == 0 and min(lane[0] for lane in position["lanes"] if lane) == 1
    requests, store = hub.requests.copy(), SharedStore()
    hub.requests.clear()

    def process(rank):
        data = open_dataset(**keys, given={"process_group": ProcessGroup(rank, 8, store)})
        own = slice(4 * rank, 4 * rank + 4)
        first, middle = take(data, 10, 32, None, own)
        rest, last = take(data, 20, 32, middle, own)
        assert last == position
        return join([first, rest]).inputs.reshape(30, 4, 64)

    with ThreadPoolExecutor(8) as pool:
        rows = np.concatenate(list(pool.map(process, range(8))), axis=1)
    np.testing.assert_array_equal(rows.reshape(alone.inputs.shape), alone.inputs)
    assert not hub.limited and hub.requests["api"] <= requests["api"] + 2 * 7
    assert hub.requests["resolvers"] <= 2 * requests["resolvers"] < 200  # with a resume


@pytest.mark.parametrize("name", ["pile", "slim-pajama", "bookcorpus", "oscar"])
def test_a_withdrawn_corpus_names_its_alternative(open_dataset, name):
    with pytest.raises(InputError, match=f'"{name}" .*; use '):
        open_dataset(type="mix", mix=[{"type": name, "weight": 1}])
