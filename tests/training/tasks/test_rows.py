"""From preference and prompt records to the rows that `preview` shows, and each task's rules."""

import contextlib
import csv

import numpy as np
import pytest

from tests.data.small_tokenizers import byte_level
from tests.training.tasks.cases import GRPO, PAIRS, PROMPTS, config_of, written
from ultrajax import InputError
from ultrajax.config.tasks import GrpoConfig
from ultrajax.data import open_data
from ultrajax.data.preview import runs
from ultrajax.training.preview import training_rows
from ultrajax.training.tasks.rewards import Completion, Rewards

DPO = {"type": "dpo"}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<e>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def said(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [{keys[0]: roles[n % 2], keys[1]: text} for n, text in enumerate(texts)]


SHARE_GPT = {"keys": ("from", "value"), "roles": ("human", "gpt")}
YES, NO = (said("", text)[1:] for text in ("Y", "N"))
SYSTEM = [{"role": "system", "content": "S"}]


def whole(*turns, system=()):
    return {"chosen": [*system, *said(*turns, "Y")], "rejected": [*system, *said(*turns, "N")]}


def first_prompt(config):
    data = open_data(config)
    batches = data.batches(1)
    (prompt,) = data.prompts.of(next(batches)[0])
    batches.close()
    return prompt


@pytest.fixture
def config(tmp_path):
    tokenizer = byte_level(tmp_path, ["<e>"], chat_template=TEMPLATE)

    def make(task, records, block_size=64, **dataset):
        dataset = {"tokenizer": tokenizer, "chat": True, "train_split_ratio": 1.0} | dataset
        keys = {"dataset": dataset, "training.block_size": block_size}
        return config_of(tmp_path, task, keys, records)

    return make


def shown(config, count=1, step=None):
    tokenizer, rows = training_rows(config, step, count)
    return [
        "".join(
            f"[{tokenizer.spell(ids)}]" if on else tokenizer.spell(ids) for ids, on in runs(row)
        )
        for row in rows
    ]


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": said("Q"), "chosen": YES, "rejected": NO}, "u:Q<e>"),
        ({"Question": "Q", "system": "S", "chosen": "Y", "rejected": "N"}, "s:S<e>u:Q<e>"),
        (
            {
                "prompt": "Q",
                "chosen": said("P", "A", "Q", "Y"),
                "rejected": said("P", "A", "Q", "N"),
            },
            "u:P<e>a:A<e>u:Q<e>",
        ),
        (
            {
                "instruction": "Q",
                "input": "I",
                "history": [["P", "A"]],
                "chosen": "Y",
                "rejected": "N",
            },
            "u:P<e>a:A<e>u:Q\n\nI<e>",
        ),
        (
            {
                "conversations": said("P", "A", "Q", **SHARE_GPT),
                "chosen": {"from": "gpt", "value": "Y"},
                "rejected": {"from": "gpt", "value": "N"},
            },
            "u:P<e>a:A<e>u:Q<e>",
        ),
    ],
    ids=["trl", "texts", "whole conversations", "alpaca", "sharegpt"],
)
def test_a_row_holds_both_sides_and_learns_their_last_replies(config, record, prompt):
    assert shown(config(DPO, [record])) == [f"{prompt}a:[Y<e>]{prompt}a:[N<e>]"]


@pytest.mark.parametrize("name", ["prompt", "question", "instruction"])
def test_input_and_context_join_any_prompt(config, caplog, name):
    record, text = {name: "Q", "input": "I", "Context": "C"}, "u:Q\n\nI\n\nC<e>a:"
    pair = record | {"chosen": "Y", "rejected": "N"}
    assert shown(config(DPO, [pair])) == [f"{text}[Y<e>]{text}[N<e>]"]
    assert shown(config(GRPO, [record | {"answer": 1}])) == [text]
    assert "no part of" not in caplog.text


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"prompt": "Q\n"} | whole("Q"), "u:Q<e>"),
        ({"prompt": "P"} | whole("P", "A", "Q"), "u:P<e>a:A<e>u:Q<e>"),
        ({"prompt": SYSTEM} | whole("Q"), "s:S<e>u:Q<e>"),
        ({"prompt": SYSTEM + said("Q")} | whole("Q"), "s:S<e>u:Q<e>"),
        ({"prompt": SYSTEM + said("Q")} | whole("Q", system=SYSTEM), "s:S<e>u:Q<e>"),
        ({"prompt": said("Q")} | whole("Q", system=SYSTEM), "s:S<e>u:Q<e>"),
        ({"prompt": SYSTEM + said("Q")} | whole("P", "A", "Q"), "s:S<e>u:P<e>a:A<e>u:Q<e>"),
        ({"prompt": said("P", "A")} | whole("Q"), "u:P<e>a:A<e>u:Q<e>"),
        ({"prompt": said("P", "A", "Q")} | whole("Q"), "u:P<e>a:A<e>u:Q<e>"),
    ],
)
def test_whole_conversations_gain_what_only_their_prompt_holds(config, caplog, record, text):
    assert shown(config(DPO, [record])) == [f"{text}a:[Y<e>]{text}a:[N<e>]"]
    assert "no part of" not in caplog.text


@pytest.mark.parametrize(
    ("task", "record", "chat", "names"),
    [
        (DPO, PAIRS[0] | {"hint": "H"}, True, "'hint'"),
        (DPO, PAIRS[0] | {"system": "S"}, False, "'system'"),
        (DPO, {"prompt": "Q", "context": "C"} | whole("Q"), True, "'context'"),
        (DPO, {"prompt": "P"} | whole("Q"), True, "'prompt'"),
        (GRPO, {"prompt": said("Q"), "context": "C", "answer": 1}, True, "'context'"),
        (GRPO, {"prompt": "Q", "system": "S", "answer": 1}, False, "'system'"),
    ],
)
def test_unused_fields_are_named(config, caplog, task, record, chat, names):
    open_data(config(task, [record], chat=chat))
    assert (
        f"line 1: these fields are no part of the text that the model sees: {names}." in caplog.text
    )


@pytest.mark.parametrize("special", [[], ["<think>", "</think>"]])
@pytest.mark.parametrize(
    ("opening", "right", "wrong"),
    [
        ("", "<think>a</think>4", "a</think>4"),
        ("<think>\n", "a</think>4", "4"),
        ("<think>\n\n</think>\n\n", "4", " "),
    ],
)
def test_format_counts_a_thought_that_the_template_begins(
    config, tmp_path, special, opening, right, wrong
):
    (folder := tmp_path / "thinking").mkdir()
    template = TEMPLATE.replace("a:", f"a:{{{{ {opening!r} }}}}")
    tokenizer = byte_level(folder, ["<e>", *special], chat_template=template)
    keys = config(GRPO, [{"prompt": "Q <think>"}], tokenizer=tokenizer)
    completions = [Completion(first_prompt(keys), text, [1]) for text in (right, wrong)]
    assert Rewards(GrpoConfig(rewards=["format"]))(completions, 0).values == [[1], [0]]
    own = GrpoConfig(rewards=["format"], format_pattern=right[-1])
    assert Rewards(own)([completions[0]._replace(text="4")], 0).values == [[1]]


def test_a_table_of_pairs_under_other_names(config, tmp_path):
    with open(tmp_path / "pairs.csv", "w", newline="") as file:
        csv.writer(file).writerows([["ask", "good", "bad"], [said("Q"), YES, NO]])
    keys = {"path": str(tmp_path / "pairs.csv"), "chat_fields": ["ask", "good", "bad"]}
    assert shown(config(DPO, None, **keys)) == ["u:Q<e>a:[Y<e>]u:Q<e>a:[N<e>]"]


def test_plain_pairs_are_joined_as_they_are(config):
    explicit = {"prompt": "It is", "chosen": " a cat", "rejected": " a dog"}
    implicit = {"chosen": "It is a cat", "rejected": "It is a dog"}
    assert shown(config(DPO, [explicit], chat=False)) == ["It is[ a cat<e>]It is[ a dog<e>]"]
    assert shown(config(DPO, [implicit], chat=False)) == ["It is a [cat<e>]It is a [dog<e>]"]


def test_long_pairs_are_cut_alike_or_dropped(config, caplog):
    records = [
        {"prompt": "Q", "chosen": "Y" * 20, "rejected": "N" * 9},
        {"prompt": "Q", "chosen": "Y", "rejected": "N" * 20},
        {"prompt": "Q" * 20, "chosen": "Y", "rejected": "N"},
        {"prompt": "Q", "chosen": "same so far, Y", "rejected": "same so far, N"},
        {"prompt": "Q", "chosen": "Y", "rejected": "Y"},
    ]
    assert sorted(shown(config(DPO, records, 17), 2)) == [
        "u:Q<e>a:[Y<e>]u:Q<e>a:[NNNN]",
        "u:Q<e>a:[YYY]u:Q<e>a:[NNN]",
    ]
    assert "2 are cut, 2 dropped" in caplog.text
    with pytest.raises(InputError, match=r"no pair .* within training\.block_size = 17"):
        shown(config(DPO, records, 17, long_conversations="drop"))


@pytest.mark.parametrize("split_by", ["hash", "tail"])
@pytest.mark.parametrize(("task", "records"), [(DPO, PAIRS[:12]), (GRPO, PROMPTS)])
def test_each_record_is_whole_on_one_side_of_the_split(config, task, records, split_by):
    data = open_data(config(task, records, train_split_ratio=0.75, split_by=split_by))
    batches = data.batches(9)
    trained, held_out = next(batches)[0], next(data.validation(3))
    batches.close()
    assert len({row.tobytes() for row in [*trained.inputs, *held_out.inputs]}) == 12
    if task is DPO:
        assert {*trained.starts.sum(1), *held_out.starts.sum(1)} == {2}


@pytest.mark.parametrize("form", ["chat", "plain", "whole texts"])
def test_the_pairs_of_a_prompt_are_held_out_together(config, form):
    prompts = [(letter, worse) for letter in "ABCDEFGH" for worse in "xyz"]
    records = [{"prompt": letter, "chosen": "w", "rejected": worse} for letter, worse in prompts]
    if form == "whole texts":
        records = [{"chosen": letter + "w", "rejected": letter + x} for letter, x in prompts]
    data = open_data(config(DPO, records, chat=form == "chat", train_split_ratio=0.75))
    batches = data.batches(24)
    sides = next(batches)[0], next(data.validation(6))
    batches.close()
    trained, held_out = (
        {*data.tokenizer.spell(side.inputs[side.inputs > 0])} & {*"ABCDEFGH"} for side in sides
    )
    assert (len(trained), len(held_out)) == (6, 2) and trained.isdisjoint(held_out)


@pytest.mark.parametrize("held_by", ["tail", "file", "file and tail", "set", "mix"])
@pytest.mark.parametrize(("task", "chat"), [(DPO, True), (DPO, False), (GRPO, True)])
def test_no_prompt_is_both_trained_on_and_scored(config, tmp_path, task, chat, held_by):
    def records(letters, worse):
        return [{"prompt": f"{x}?", "chosen": "w", "rejected": worse} for x in letters]

    def source(name, records):
        return {"type": "custom", "chat": chat, "path": written(tmp_path, records, name)}

    trained, later = records("ABCD", "x"), records("DEAF", "y")
    halves = {"split_by": "tail", "train_split_ratio": 0.5}
    others = [source("a", trained[:2] + later[:2]), source("b", trained[2:] + later[2:])]
    dataset = {"chat": chat} | {
        "tail": halves,
        "file": {"validation": source("later", later)},
        "file and tail": {"validation": source("later", later), "split_by": "tail"},
        "set": {"validation_sets": [{"name": "later", "source": source("later", later)}]},
        "mix": {"type": "mix", "mix": others, "path": None, "chat": None} | halves,
    }[held_by]
    data = open_data(config(task, trained + later * (held_by == "tail"), **dataset))

    def letters(batch):
        ids = [p.ids for p in data.prompts.of(batch)] if task is GRPO else batch.inputs
        return {*data.tokenizer.spell(np.concatenate(ids))} & {*"ABCDEF"}

    with contextlib.closing(data.batches(32)) as batches:
        seen = letters(next(batches)[0])
    parts = data.validation_parts.values()
    scored = {letter for _, rows in parts for batch in rows(4) for letter in letters(batch)}
    assert seen.isdisjoint(scored) and seen | scored == {*"ABCDEF"} and scored >= {*"EF"}


def test_a_set_whose_prompts_are_all_trained_on_is_left_out(config, tmp_path, caplog):
    def records(worse):
        return [{"prompt": f"{x}?", "chosen": "w", "rejected": worse} for x in "ABCD"]

    source = {"type": "custom", "chat": True, "path": written(tmp_path, records("y"), "again")}
    sets = [{"name": "again", "source": source}]
    data = open_data(config(DPO, records("x"), validation_sets=sets, train_split_ratio=1.0))
    assert not data.validation_sets and not data.validation_parts
    assert "4 of the 4 held-out records" in caplog.text


@pytest.mark.parametrize(
    ("record", "text", "fields"),
    [
        ({"prompt": said("P", "A", "Q"), "n": 1}, "u:P<e>a:A<e>u:Q<e>a:", {}),
        (
            {"question": "Q", "system": "S", "input": "x"},
            "s:S<e>u:Q\n\nx<e>a:",
            {"prompt": "Q\n\nx"},
        ),
        ({"messages": said("Q", "A")}, "u:Q<e>a:", {"prompt": said("Q"), "answer": "A"}),
        (
            {"messages": said("Q", "A"), "answer": None},
            "u:Q<e>a:",
            {"prompt": said("Q"), "answer": "A"},
        ),
    ],
)
def test_a_prompt_is_whole_and_keeps_its_record(config, record, text, fields):
    assert shown(config(GRPO, [record])) == [text]
    prompt = first_prompt(config(GRPO, [record]))
    assert prompt.record == record | fields and prompt.origin.endswith("grpo.jsonl, line 1")


def test_a_long_prompt_is_dropped_and_a_step_takes_a_prompt_for_each_group(config, caplog):
    records = [{"prompt": "Q" * n} for n in (4, 5, 6)]
    assert sorted(shown(config(GRPO, records, 16), None, step=1)) == ["u:QQQQ<e>a:", "u:QQQQQ<e>a:"]
    assert "1 prompts of" in caplog.text and "exceed the 10 tokens" in caplog.text


def test_a_mix_of_prompts_names_those_of_each_source(tmp_path):
    paths = [written(tmp_path, [{"prompt": name}], name) for name in "xy"]
    mix = {"type": "mix", "mix": [{"type": "custom", "path": path} for path in paths], "path": None}
    assert set(shown(config_of(tmp_path, GRPO, {"dataset": mix}), 20)) == {"x", "y"}


@pytest.mark.parametrize(
    ("task", "record", "chat", "fault"),
    [
        (DPO, {"prompt": "Q", "completion": "Y"}, True, "needs 'chosen' and 'rejected'"),
        (DPO, {"chosen": "Y", "rejected": "N"}, True, "has no prompt"),
        (DPO, {"chosen": said("P", "Y"), "rejected": said("Q", "N")}, True, "same prompt"),
        (DPO, {"chosen": said("Q", "Y"), "rejected": said("Q")}, True, "a reply of its own"),
        (DPO, {"prompt": said("Q"), "chosen": YES, "rejected": NO}, False, "dataset.chat = true"),
        (DPO, {"prompt": said("P")} | whole("Q"), True, "the prompt differs"),
        (
            DPO,
            {"prompt": SYSTEM} | whole("Q", system=[SYSTEM[0] | {"content": "T"}]),
            True,
            "differs",
        ),
        (GRPO, {"text": "Q"}, True, "a prompt needs 'prompt' or"),
        (GRPO, {"prompt": YES}, True, "for the assistant to answer"),
    ],
)
def test_a_bad_record_is_named_or_skipped(config, task, record, chat, fault):
    records = [PAIRS[0], record]
    with pytest.raises(InputError, match=f"line 2: .*{fault}"):
        open_data(config(task, records, chat=chat))
    data = open_data(config(task, records, chat=chat, skip_bad_records=1))
    assert (data.summary()["documents"], data.summary()["bad_records"]) == (1, 1)


@pytest.mark.parametrize(
    ("task", "keys", "fault"),
    [
        (DPO, {"training.isolate_documents": False}, "needs training.isolate_documents"),
        (DPO, {"training.tbptt_chunk_size": 4}, "does not go with training.tbptt_chunk_size"),
        (DPO, {"training.gdpo.enabled": True}, "does not go with training.gdpo.enabled"),
        (DPO, {"dataset.streaming": True}, "does not go with dataset.streaming"),
        (GRPO, {"dataset.validation.type": "dummy"}, "needs records"),
        (GRPO, {"training.block_size": 6}, "no room for a prompt"),
        (GRPO | {"reward_weights": [1.0]}, {}, "reward_weights has 1 entries"),
        (GRPO | {"format_pattern": "("}, {}, "no regular expression"),
        (GRPO | {"group_size": 1}, {}, "group_size"),
        (GRPO | {"loss": "ppo"}, {}, "training.task.loss"),
        (DPO | {"loss": "kto"}, {}, "training.task.loss"),
        ({"type": "distill"}, {}, "training.task.teacher"),
    ],
)
def test_what_a_task_cannot_do_is_refused(tmp_path, task, keys, fault):
    with pytest.raises(InputError, match=fault):
        config_of(tmp_path, task, keys)
