"""Conversations as people save them, to the text that is learned."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.chat_templates import CHATML
from tests.data.small_tokenizers import byte_level
from ultrajax import InputError
from ultrajax.data.chat.messages import replies
from ultrajax.data.chat.records import Conversations
from ultrajax.data.preview import rows_of
from ultrajax.data.records.base import Record

ASK, BIRD = {"role": "user", "content": "Bird?"}, {"role": "assistant", "content": "Wren."}
EARLIER = [{"role": "user", "content": "Tree?"}, {"role": "assistant", "content": "Oak."}]
BRIEF = {"role": "system", "content": "Be brief."}
COUNT = {"name": "count", "arguments": {"wood": "Ash"}}
CALLS = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": COUNT}],
}
RESULT = {"role": "tool", "content": "12"}
SCHEMA = {"name": "count", "parameters": {"properties": {"wood": {"default": None}}}}
TOOLS = [{"type": "function", "function": SCHEMA}]


def read(record, fields=None):
    return Conversations(fields)(Record([record], "a.jsonl, line", 1))


def sharegpt(*turns):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in turns]}


def alpaca(**more):
    return {"instruction": "Bird?", "output": "Wren.", **more}


def unweighted(messages):
    return [{k: v for k, v in message.items() if k != "weight"} for message in messages]


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        (alpaca(), [ASK, BIRD]),
        (alpaca(input=None, system="", history=[], messages=None), [ASK, BIRD]),
        (alpaca(input=[12, 3, "é"]), [ASK | {"content": 'Bird?\n\n[12, 3, "é"]'}, BIRD]),
        (alpaca(system="Be brief.", history=[["Tree?", "Oak."]]), [BRIEF, *EARLIER, ASK, BIRD]),
        (alpaca(history=json.dumps(EARLIER)), [*EARLIER, ASK, BIRD]),
        (alpaca(reasoning="Small."), [ASK, BIRD | {"reasoning_content": "Small."}]),
        ({"Instruction": "", "Input": "Bird?", "Output": "Wren."}, [ASK, BIRD]),
        (
            {"system_prompt": "Be brief.", "question": "Bird?", "response": "Wren."},
            [BRIEF, ASK, BIRD],
        ),
        ({"system": "Be brief.", "messages": [BRIEF, ASK, BIRD]}, [BRIEF, ASK, BIRD]),
        (
            {"messages": [ASK | {"content": ["1", "2"]}, BIRD]},
            [ASK | {"content": '["1", "2"]'}, BIRD],
        ),
        ({"messages": [ASK, BIRD | {"content": "", "refusal": "Wren."}]}, [ASK, BIRD]),
        ({"messages": repr([ASK, BIRD])}, [ASK, BIRD]),
        ({"prompt": json.dumps([BRIEF, ASK]), "completion": repr([BIRD])}, [BRIEF, ASK, BIRD]),
        (alpaca(output=json.dumps([ASK])), [ASK, BIRD | {"content": json.dumps([ASK])}]),
        (alpaca(output={"type": "wren"}), [ASK, BIRD | {"content": '{"type": "wren"}'}]),
        ({"conversations": {"from": ["human", "model"], "value": ["Bird?", "Wren."]}}, [ASK, BIRD]),
        (
            sharegpt(("human", "Bird?"), ("function_call", json.dumps(COUNT)), ("observation", 12)),
            [ASK, CALLS, RESULT],
        ),
        (
            sharegpt(("human", "Bird?"), ("gpt", "Wren."), *[("function_call", COUNT)] * 2),
            [ASK, BIRD | {"tool_calls": CALLS["tool_calls"] * 2}],
        ),
        (
            {
                "messages": [
                    ASK,
                    {"role": "assistant", "function_call": COUNT},
                    RESULT | {"role": "ipython"},
                ]
            },
            [ASK, CALLS, RESULT],
        ),
        (
            {
                "messages": [
                    ASK,
                    CALLS | {"tool_calls": json.dumps([COUNT])},
                    RESULT | {"content": [1, 2]},
                ]
            },
            [ASK, CALLS, RESULT | {"content": "[1, 2]"}],
        ),
        (
            {
                "messages": [
                    ASK
                    | {
                        "content": [
                            {"type": "input_text", "text": "Bi"},
                            {"type": "text", "text": "rd?"},
                        ]
                    },
                    BIRD
                    | {
                        "content": [
                            {"type": "thinking", "thinking": "Hm."},
                            {"type": "text", "text": "Wren."},
                        ]
                    },
                ]
            },
            [ASK, BIRD | {"reasoning_content": "Hm."}],
        ),
    ],
)
def test_each_form_gives_its_messages(record, messages, caplog):
    assert unweighted(read(record).messages) == messages
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS},
        {"tools": json.dumps(TOOLS)},
        {"tools": [json.dumps(SCHEMA)]},
        {"functions": [SCHEMA]},
    ],
)
def test_each_form_gives_its_tools(fields):
    assert read(alpaca(**fields)).tools == TOOLS


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}, {"loss": False}])
def test_a_reply_can_be_left_unlearned(flag):
    assert replies(read({"messages": [ASK, BIRD | flag, ASK, BIRD]}).messages) == [3]


@pytest.mark.parametrize("fields", [None, ("prompt", "context", "completion")])
@pytest.mark.parametrize("prompt", [[ASK], ASK, json.dumps([ASK])])
def test_a_prompt_of_messages_stays_messages_beside_a_context(caplog, prompt, fields):
    record = {"prompt": prompt, "completion": [BIRD], "context": "A wood."}
    assert unweighted(read(record, fields).messages) == [ASK, BIRD]
    assert "no part of the conversations: 'context'." in caplog.text


def test_named_fields_keep_the_optional_ones_and_the_others_are_reported(caplog):
    record = {"task": "Bird?", "answer": "Wren.", "system": "Be brief.", "hint": "small"}
    assert unweighted(read(record, ("task", "input", "answer")).messages) == [BRIEF, ASK, BIRD]
    assert "line 1: these fields are no part of the conversations: 'hint'." in caplog.text


def test_a_member_that_the_template_leaves_out_is_reported(write, open_dataset, tmp_path, caplog):
    template = "{# a call's name #}{{ messages[0].mood }}" + CHATML
    tokenizer = byte_level(tmp_path / "tokenizer", ["<end>", "<turn>"], chat_template=template)
    path = write("a.jsonl", [{"messages": [ASK | {"name": "Ada", "mood": "calm"}, BIRD]}])
    open_dataset(block_size=99, type="custom", path=path, chat=True, tokenizer=tokenizer)
    assert "does not read the member 'name'" in caplog.text and "mood" not in caplog.text


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (alpaca(tools="count"), "expected a list of tools"),
        (alpaca(history=[["Tree?"]]), "in its history, message 1 must be an object"),
        (sharegpt(("human", "Bird?"), ("function_call", "count(")), "message 2 has tool_calls"),
        (alpaca(output=[{"type": "image_url", "image_url": {"url": "a.png"}}]), "not text"),
    ],
)
def test_what_cannot_be_read_is_refused(record, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        read(record)


def test_parquet_and_csv_give_the_rows_of_json_lines(write, open_dataset, tmp_path):
    def record(name, key, value):
        call = {"type": "function", "function": {"name": name, "arguments": {key: value}}}
        tool = {"name": name, "parameters": {"properties": {key: {"type": "string"}}}}
        return {"messages": [ASK, CALLS | {"tool_calls": [call]}, RESULT, BIRD], "tools": [tool]}

    records = [
        record("count", "wood", "Ash"),
        record("ring", "birds", [1, 2]),
        alpaca(system="Hush"),
    ]
    columns = dict.fromkeys(name for each in records for name in each)
    table = pa.Table.from_pylist([columns | each for each in records])
    assert (
        table["messages"][0][1]["tool_calls"][0]["function"]["arguments"]["birds"].as_py() is None
    )
    pq.write_table(table, tmp_path / "a.parquet")
    cells = [
        {k: v if isinstance(v := each.get(k, ""), str) else json.dumps(v) for k in columns}
        for each in records
    ]
    tokenizer = byte_level(tmp_path / "tokenizer", ["<end>", "<turn>"], chat_template=CHATML)

    def texts(path):
        keys = dict(type="custom", chat=True, tokenizer=tokenizer, train_split_ratio=1)
        data = open_dataset(block_size=600, path=path, **keys)
        (row,) = rows_of(data.batches(1), 1)
        return data.tokenizer.spell(row.ids), data.tokenizer.spell(row.ids[row.learned])

    text, learned = texts(write("a.jsonl", records))
    assert '"properties": {"wood": {"type": "string"}}' in text and "Hush" in text
    assert sorted(learned.split("<end>")[:-1]) == [
        *["Wren."] * 3,
        'count{"wood": "Ash"}',
        'ring{"birds": [1, 2]}',
    ]
    assert texts(str(tmp_path / "a.parquet")) == texts(write("a.csv", cells)) == (text, learned)
