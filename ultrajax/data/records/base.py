"""A record, and finding its fields under the names that people give them."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ultrajax.errors import InputError

FieldChoices = Sequence[Sequence[str]]
"""The sets of fields that a record may bring, the preferred one first."""


class Record(NamedTuple):
    values: Sequence[Any]  # one for each field of the choice that was found
    origin: str  # such as "a.csv, line", which `number` follows
    number: int


Records = Iterator[Record | InputError]
"""An error stands in the place of a malformed record, so that a reader can go on past it."""


class Fields(NamedTuple):
    """What is taken of each record."""

    choices: FieldChoices
    whole: bool = False  # the one value is a dict of all the record's columns

    def columns(self, names: Collection[str], place: str) -> list[str]:
        """Those of a table's columns that must be read."""
        found = find_columns(self.choices, names, place, self.whole)
        return list(names) if self.whole else found

    def values(self, columns: Sequence[str], cells: Sequence[Any]) -> Sequence[Any]:
        return [dict(zip(columns, cells, strict=True))] if self.whole else cells

    def record(self, item: Any, origin: str, number: int) -> Record | InputError:
        """Of a mapping. Any other `item` is the value of the one field."""
        if type(item) is not dict and not isinstance(item, Mapping):
            item = {self.choices[0][0]: item}
        if self.whole:
            return Record([item], origin, number)
        try:
            return Record([item[field] for field in self.choices[0]], origin, number)
        except KeyError:
            pass
        try:
            columns = find_columns(self.choices, item, f"{origin} {number}")
        except InputError as error:
            return error
        return Record([item[column] for column in columns], origin, number)


def plain_name(name: str) -> str:
    """A name without regard to letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def listed_fields(names: Collection[object]) -> str:
    """For an error, which stays short however many and long they are."""
    return ", ".join(repr(str(name)[:40]) for name in list(names)[:40]) or "none"


def find_columns(
    choices: FieldChoices, columns: Collection[str], place: str, whole: bool = False
) -> list[str]:
    """The columns of the first choice of fields that are all there, or else an error.

    Its advice depends on `whole`, as in `Fields`.
    """
    matches = [{field: _alike(field, columns) for field in fields} for fields in choices]
    for fields, match in zip(choices, matches, strict=True):
        if all(len(alike) == 1 for alike in match.values()):
            return [match[field][0] for field in fields]
    nearest = max(matches, key=lambda match: any(match.values()))
    field, alike = next(entry for entry in nearest.items() if len(entry[1]) != 1)
    advice = (
        "the right ones of a conversation in dataset.chat_fields."
        if whole
        else "the right one in dataset.text_fields, or in dataset.sequence_field for token ids."
        " Conversations need dataset.chat = true, and take dataset.chat_fields."
    )
    if _alike("chosen", columns) and _alike("rejected", columns):
        advice += ' Chosen and rejected replies need training.task.type = "dpo".'
    raise InputError(
        f"{place}: {'more than one' if alike else 'no'} column is named {field!r}. The columns are"
        f" {listed_fields(columns)}; name {advice}"
    )


def _alike(field: str, columns: Collection[str]) -> list[str]:
    """The columns so named, or else those that are spelt alike."""
    same = [column for column in columns if column == field]
    return same or [column for column in columns if plain_name(column) == plain_name(field)]


def without_surrogates(text: str) -> str:
    """JSON can spell half an emoji, as crawled text often does, but no tokenizer takes one."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text
