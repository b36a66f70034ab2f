"""Records that hold a prompt: alone, to be completed, or with a chosen and a rejected reply.

With `chat` a prompt and its replies are messages, which the template writes out. Without it they
are plain text, and are joined as they are.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ultrajax.data.chat.format import ChatFormat
from ultrajax.data.chat.messages import as_text, is_blank, parsed, replies
from ultrajax.data.chat.records import (
    AROUND_A_PROMPT,
    MORE_OF_A_PROMPT,
    SYSTEM_ROLES,
    RecordFields,
    listed_messages,
    lists_messages,
    note_unused,
    turns,
    vocabulary_text,
    with_context,
)
from ultrajax.data.documents import Message, Piece, Tools
from ultrajax.data.records.base import (
    FieldChoices,
    Record,
    listed_fields,
    plain_name,
    without_surrogates,
)
from ultrajax.data.tokenizers.base import Tokenizer, shared_length
from ultrajax.errors import InputError

_PROMPT_FIELDS = (
    *("prompt", "messages", "conversations", "conversation"),
    *("instruction", "question", "problem", "input"),
)
_REPLY_FIELDS = ("chosen", "rejected")
_FOR_THE_MODEL = {*map(plain_name, (*_PROMPT_FIELDS, *MORE_OF_A_PROMPT, *AROUND_A_PROMPT))}

Text = str | list[Message]


class Pair(NamedTuple):
    """Each side begins with the prompt."""

    chosen: Text
    rejected: Text
    prompt: str | None = None  # of plain text; None if it is whatever the sides have in common


class Question(NamedTuple):
    text: Text
    record: dict[str, Any]  # as rewards get it, with the text or messages under "prompt"


@dataclasses.dataclass(frozen=True)
class _TaskRecords:
    """A `Rendering`. `fields` replace the usual names."""

    chat: bool
    fields: tuple[str, ...] | None
    whole_records: ClassVar[bool] = True
    _noted: set[str] = dataclasses.field(default_factory=set, compare=False)

    @property
    def field_choices(self) -> FieldChoices:
        raise NotImplementedError

    @property
    def key(self) -> object:
        return [type(self).__name__, 3, self.chat, self.fields]

    def __call__(self, record: Record) -> Piece:
        place, fields = f"{record.origin} {record.number}", RecordFields(record.values[0])
        try:
            piece = self._piece(record.values[0], fields)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        if piece.task_record:
            note_unused(self._unused(fields), self._noted, place, "text that the model sees")
        return piece._replace(origin=record.origin, number=record.number)

    def _piece(self, record: dict[str, Any], fields: RecordFields) -> Piece:
        raise NotImplementedError

    def _unused(self, fields: RecordFields) -> list[str]:
        return [*map(str, fields.left)]

    def _require(self, record: dict[str, Any], what: str) -> None:
        choices, names = self.field_choices, {plain_name(str(name)) for name in record}
        if not any(names >= {*map(plain_name, choice)} for choice in choices):
            wanted = " or ".join(" and ".join(map(repr, choice)) for choice in choices)
            found = listed_fields(record)
            advice = "; name others in dataset.chat_fields" if self.chat else ""
            raise InputError(f"{what} needs {wanted}. Its fields are {found}{advice}.")

    def _plain(self, value: Any) -> str:
        if not isinstance(value, str):
            raise InputError("the record holds messages, which need dataset.chat = true.")
        return without_surrogates(value)


class Preferences(_TaskRecords):
    """TRL's records, with or without a `prompt`, and LLaMA-Factory's Alpaca and ShareGPT forms."""

    @property
    def field_choices(self) -> FieldChoices:
        return [self.fields[-2:] if self.fields else _REPLY_FIELDS]

    def _piece(self, record: dict[str, Any], fields: RecordFields) -> Piece:
        self._require(record, "a preference record")
        chosen, rejected = map(fields.take, self.field_choices[0])
        if chosen is None or rejected is None or chosen == rejected:
            return Piece("", "", 0)
        shared, sides = _divided(chosen, rejected) if self.chat else ([], [])
        prompt = _prompt(fields, self.fields and self.fields[:-2], shared)
        if not self.chat:
            prompt = None if prompt is None else self._plain(prompt)
            first, second = ((prompt or "") + self._plain(side) for side in (chosen, rejected))
            pair = Pair(first, second, prompt)
            return Piece(f"{first}\n{second}", "", 0, task_record=pair, group=prompt or first)
        asked = _joined([] if prompt is None else _messages("user", prompt), shared)
        if not asked:
            raise InputError(
                "the record has no prompt. If its sides are whole texts, set dataset.chat = false."
            )
        asked, tools = with_context(fields, asked)
        asked = [message | {"weight": 0} for message in asked]
        if not all(replies(asked + side) for side in sides):
            raise InputError(
                "the chosen and the rejected side must each end in a reply of its own."
            )
        text = vocabulary_text([*asked, *sides[0], *sides[1]], tools)
        pair, group = Pair(asked + sides[0], asked + sides[1]), vocabulary_text(asked, tools)
        return Piece(text, "", 0, tools=tools, task_record=pair, group=group)


class Prompts(_TaskRecords):
    """A conversation that ends with a reply is a prompt without it, and that is its `answer`."""

    @property
    def field_choices(self) -> FieldChoices:
        return [self.fields[:1]] if self.fields else [[name] for name in _PROMPT_FIELDS]

    def _unused(self, fields: RecordFields) -> list[str]:
        """Any other field is there for the rewards."""
        return [name for name in super()._unused(fields) if plain_name(name) in _FOR_THE_MODEL]

    def _piece(self, record: dict[str, Any], fields: RecordFields) -> Piece:
        self._require(record, "a prompt")
        if (prompt := _prompt(fields, self.fields)) is None:
            return Piece("", "", 0)
        if not self.chat:
            text = self._plain(prompt)
            return Piece(text, "", 0, task_record=Question(text, {**record, "prompt": text}))
        messages, tools = with_context(fields, _messages("user", prompt))
        if messages[-1]["role"] == "assistant":
            reply = messages.pop()["content"]
            record = record | {"answer": reply} if is_blank(record.get("answer")) else record
        if not messages or messages[-1]["role"] == "assistant":
            raise InputError("the prompt must end with a message for the assistant to answer.")
        shown = messages if lists_messages(parsed(prompt)) else as_text(prompt)
        question = Question(messages, {**record, "prompt": shown})
        return Piece(vocabulary_text(messages, tools), "", 0, tools=tools, task_record=question)


def encode_pair(
    pair: Pair, tools: Tools, tokenizer: Tokenizer, chat: ChatFormat | None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each side int32[n] ids, and bool[n]: those of its reply, with the token that ends it."""
    if chat is not None:
        return [chat.example(side, tools) for side in (pair.chosen, pair.rejected)]  # type: ignore[arg-type]
    sides = [encode_text(str(side), tokenizer) for side in (pair.chosen, pair.rejected)]
    asked = sides if pair.prompt is None else [*sides, encode_text(pair.prompt, tokenizer)]
    first = max(1, min(shared_length(asked[-1], side) for side in sides))
    end = np.array(tokenizer.stop_ids[:1], np.int32)
    return [(ids, np.arange(len(ids)) >= first) for ids in (np.append(s, end) for s in sides)]


def encode_text(text: str, tokenizer: Tokenizer) -> np.ndarray:
    return np.append(np.array(tokenizer.prefix_ids, np.int32), tokenizer.encode(text))


def _prompt(
    fields: RecordFields, names: Sequence[str] | None, sides: Sequence[Message] = ()
) -> Any:
    """Text, messages or None. Several parts, such as an instruction and its input, are one text.

    `sides` are the messages that begin two whole conversations. Text can only repeat those, and
    any other stays in `fields`, to be named as unused.
    """
    usual = [next(filter(fields.holds, _PROMPT_FIELDS), "prompt"), *MORE_OF_A_PROMPT]
    parts: list[Any] = []
    for name in usual if names is None else names:
        before = dict(fields.left)
        if (part := fields.take(name)) is None:
            continue
        if listed_messages(part) and not parts:
            return part
        if not sides:
            parts.append(part)
        elif not any(as_text(part).strip() in message["content"] for message in sides):
            fields.left = before
    return "\n\n".join(map(as_text, parts)) if len(parts) > 1 else next(iter(parts), None)


def _messages(role: str, value: Any) -> list[Message]:
    return turns(role, listed_messages(value) or value)


def _divided(*given: Any) -> tuple[list[Message], list[list[Message]]]:
    """The messages that begin both sides, if those are whole conversations, and each one's own."""
    chosen, rejected = (_messages("assistant", side) for side in given)
    if chosen[0]["role"] == "assistant":
        return [], [chosen, rejected]
    same = [first == second for first, second in zip(chosen, rejected, strict=False)]
    shared = [*same, False].index(False)
    sides = [chosen[shared:], rejected[shared:]]
    if any(side[0]["role"] != "assistant" for side in sides if side):
        raise InputError("the chosen and the rejected side must begin with the same prompt.")
    return chosen[:shared], sides


def _joined(prompt: list[Message], shared: list[Message]) -> list[Message]:
    """The `shared` messages of the sides, with those that only the `prompt` holds before them."""
    if not (prompt and shared):
        return prompt or shared
    (system, earlier), (own_system, own) = map(_system_and_turns, (prompt, shared))
    first, second = _spoken(earlier), _spoken(own)
    repeated = [n for n in range(1, len(second) + 1) if first[-n:] == second[:n]]
    if any(second[at : at + len(first)] == first for at in range(len(second))):
        earlier = []
    elif repeated:
        earlier = earlier[: -repeated[-1]]
    differ = system and own_system and _spoken(system) != _spoken(own_system)
    if differ or (own and earlier and earlier[-1]["role"] == own[0]["role"]):
        raise InputError("the prompt differs from the one that its sides begin with.")
    return (own_system or system) + earlier + own


def _system_and_turns(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    count = [*(message["role"] in SYSTEM_ROLES for message in messages), False].index(False)
    return messages[:count], messages[count:]


def _spoken(messages: Sequence[Message]) -> list[Message]:
    """To compare messages, whatever their weights and the white space around them."""
    return [each | {"content": each["content"].strip(), "weight": 0} for each in messages]
