"""From a record to its conversation, whichever fields hold it."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from ultrajax.data.chat.messages import (
    REASONING,
    REASONING_MEMBERS,
    as_text,
    is_blank,
    parsed,
    read_messages,
    read_tools,
    replies,
)
from ultrajax.data.documents import Message, Piece, Tools
from ultrajax.data.records.base import FieldChoices, Record, find_columns, plain_name
from ultrajax.errors import InputError

logger = logging.getLogger(__name__)

# The field of the messages, or those of a prompt and of its reply.
_USUAL_FIELDS = (
    ("messages",),
    ("prompt", "completion"),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("input", "output"),
)
MORE_OF_A_PROMPT = ("input", "context")
AROUND_A_PROMPT = ("system", "system_prompt", "history", "tools", "functions")
SYSTEM_ROLES = ("system", "developer")
_PART_TYPES = ("text", "thinking", "input_", "output_", "image", "audio", "video")
_MOST_NOTES = 20


class RecordFields:
    """A record's fields, by names that are spelt alike. What is taken is gone."""

    def __init__(self, record: dict[str, Any]) -> None:
        self.left = {name: value for name, value in record.items() if not is_blank(value)}

    def holds(self, field: str) -> bool:
        return field in self.left or any(_plain(name) == _plain(field) for name in self.left)

    def take(self, *fields: str) -> Any:
        """The first of them that is not blank, or None."""
        if not self.left or fields[0] in self.left:
            return self.left.pop(fields[0], None)
        wanted = [*map(_plain, fields)]
        names = [name for name in self.left if _plain(name) in wanted]
        if not names:
            return None
        return self.left.pop(min(names, key=lambda n: (wanted.index(_plain(n)), n not in fields)))


_plain = functools.lru_cache(1024)(plain_name)


def note_unused(names: Iterable[str], noted: set[str], place: str, what: str) -> None:
    """Warns of the fields that are not yet `noted`, and adds them."""
    if len(noted) < _MOST_NOTES and (unused := {*names} - noted):
        noted.update(unused)
        listed = ", ".join(repr(name[:40]) for name in sorted(unused)[:_MOST_NOTES])
        logger.warning("%s: these fields are no part of the %s: %s.", place, what, listed)


@dataclasses.dataclass(frozen=True)
class Conversations:
    """The `Rendering` of a chat source. `fields` are the messages', or a prompt's and a reply's."""

    fields: tuple[str, ...] | None
    whole_records: ClassVar[bool] = True
    _noted: set[str] = dataclasses.field(default_factory=set, compare=False)

    @property
    def field_choices(self) -> FieldChoices:
        if not self.fields:
            return _USUAL_FIELDS
        *prompt, last = self.fields
        return [[*prompt[:1], *(f for f in prompt[1:] if f not in MORE_OF_A_PROMPT), last]]

    @property
    def key(self) -> object:
        return ["conversations", 3, self.fields]

    def __call__(self, record: Record) -> Piece:
        place, fields = f"{record.origin} {record.number}", RecordFields(record.values[0])
        chosen = next((each for each in self.field_choices if all(map(fields.holds, each))), None)
        if chosen is None:  # a field is blank, or else missing
            find_columns(self.field_choices, record.values[0], place, whole=True)
            return Piece("", record.origin, record.number)
        try:
            messages, tools = self._conversation(fields, chosen)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        except RecursionError:
            raise InputError(f"{place}: the record is nested too deeply.") from None
        note_unused(fields.left, self._noted, place, "conversations")
        if not replies(messages):
            return Piece("", record.origin, record.number)
        text = vocabulary_text(messages, tools)
        return Piece(text, record.origin, record.number, messages=messages, tools=tools)

    def _conversation(
        self, fields: RecordFields, chosen: Sequence[str]
    ) -> tuple[list[Message], Tools]:
        *names, reply = self.fields or chosen
        last = fields.take(reply)
        if names:
            more = () if self.fields else MORE_OF_A_PROMPT
            messages = _exchange(_prompt(fields, [*names, *more]), last)
            if REASONING not in messages[-1] and (thought := fields.take(*REASONING_MEMBERS)):
                messages[-1] = read_messages([messages[-1] | {REASONING: thought}])[0]
        else:
            messages = read_messages(last)
        return with_context(fields, messages)


def with_context(fields: RecordFields, messages: list[Message]) -> tuple[list[Message], Tools]:
    """Inserts the record's system prompt and history, and gives its tools."""
    leading = int(bool(messages) and messages[0]["role"] in SYSTEM_ROLES)
    messages[leading:leading] = _history(fields.take("history"))
    if (system := fields.take("system", "system_prompt")) is not None:
        (message,) = read_messages([{"role": "system", "content": system}])
        if not (leading and messages[0]["content"] == message["content"]):
            messages.insert(0, message)
    return messages, read_tools(fields.take("tools", "functions"))


def _prompt(fields: RecordFields, names: Sequence[str]) -> Any:
    """Several parts, such as an instruction and its input, are one text.

    Messages are a whole prompt, so the parts after them stay in `fields`, to be named as unused.
    """
    parts: list[Any] = []
    for name in names:
        if (part := fields.take(name)) is not None:
            if not parts and listed_messages(part):
                return part
            parts.append(part)
    return parts[0] if len(parts) == 1 else "\n\n".join(map(as_text, parts))


def _exchange(prompt: Any, completion: Any) -> list[Message]:
    # Both are text in a table's cells. One alone may be a text about messages.
    if lists_messages(parsed(prompt)) and lists_messages(parsed(completion)):
        prompt, completion = parsed(prompt), parsed(completion)
    asked = [message | {"weight": 0} for message in turns("user", prompt)]
    return asked + turns("assistant", completion)


def turns(role: str, value: Any) -> list[Message]:
    """The messages that `value` lists, or else one message of that role."""
    listed = value if isinstance(value, list) else [value]
    if lists_messages(listed):
        return read_messages(listed)
    content = listed if all(map(_is_content_part, listed)) else as_text(value)
    return read_messages([{"role": role, "content": content}])


def lists_messages(value: Any) -> bool:
    match value:
        case [{"role": _, "content": _} | {"role": "assistant"} | {"from": _, "value": _}, *_]:
            return True
    return False


def listed_messages(value: Any) -> list[Any] | None:
    """The messages that `value` holds, if any. A table's cell holds them as their text."""
    found = parsed(value)
    listed = found if isinstance(found, list) else [found]
    return listed if lists_messages(listed) else None


def _is_content_part(value: Any) -> bool:
    return isinstance(value, dict) and str(value.get("type")).startswith(_PART_TYPES)


def _history(value: Any) -> list[Message]:
    """Alpaca's earlier exchanges, as pairs of texts or as messages. Their replies are learned."""
    if (history := parsed(value)) is None:
        return []
    if isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history):
        history = [
            {"role": role, "content": text}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    try:
        return read_messages(history)
    except InputError as error:
        raise InputError(f"in its history, {error}") from None


def vocabulary_text(messages: Sequence[Message], tools: Tools) -> str:
    """Near enough to what the default template writes to fit a vocabulary on."""
    lines = [f"{each['role'].capitalize()}:\n{each['content']}\n" for each in messages]
    more = [tools, *(each.get(key) for each in messages for key in (REASONING, "tool_calls"))]
    return "".join([*lines, *map(as_text, filter(None, more))])
