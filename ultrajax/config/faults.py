"""Validation, with pydantic's errors retold in the config's own keys and words."""

import difflib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import SecretStr, ValidationError
from pydantic_core import ErrorDetails

from ultrajax.config import schema
from ultrajax.config.base import Section
from ultrajax.errors import InputError
from ultrajax.urls import redact

SectionT = TypeVar("SectionT", bound=Section)

_SCALARS = {int: "an integer", float: "a number", str: "a string", SecretStr: "a string"}


def validate(root: type[SectionT], table: dict[str, Any], origin: str) -> SectionT:
    """Build `root` from plain data, or raise an `InputError` with a line per fault."""
    try:
        return root.model_validate(table)
    except ValidationError as failure:
        errors = [e for e in failure.errors() if e["type"] != "default_factory_not_called"]
    found = [(_find(root, error["loc"]), error) for error in errors]
    lines = [
        line
        for place, error in found
        if not _is_superseded(place, error, found)
        for line in _explain(root, place, error)
    ]
    raise InputError("\n  ".join([f"{origin} is not valid:", *dict.fromkeys(lines)]))


@dataclass(frozen=True)
class _Place:
    path: str  # dotted, as users write it
    key: str  # the last key of the path
    types: schema.Types  # what belongs here
    table: schema.Types  # the table around it, narrowed by its tag
    any_table: schema.Types  # the same, under any tag


def _find(root: type[Section], location: tuple[int | str, ...]) -> _Place:
    """Follow pydantic's location, in which the label of a union's member precedes its keys."""
    place = _Place("", "", [root], [], [])
    steps = list(location)
    while steps:
        types = place.types
        while steps and _is_label(steps[0], types, first=types is place.types):
            label = steps.pop(0)
            types = [s for s in schema.sections(types) if _is_named(s, label)] or list(types)
        if not steps:
            break
        step = steps.pop(0)
        if isinstance(step, int):
            place = _Place(f"{place.path}[{step}]", place.key, schema.item_types(types), [], [])
        else:
            key = schema.canonical_key(types, step)
            place = _Place(
                _join(place.path, key), key, schema.key_types(types, key), types, place.types
            )
    return place


def _is_label(step: int | str, types: schema.Types, first: bool) -> bool:
    if isinstance(step, int):
        return False
    named = any(_is_named(section, step) for section in schema.sections(types))
    if len(types) > 1:
        return first or named
    return first and named


def _is_named(section: type[Section], label: int | str) -> bool:
    return label == section.__name__ or any(label == tag for _, tag in schema.tags(section))


def _is_mismatch(error: ErrorDetails) -> bool:
    return error["type"].endswith("_type") or error["type"] == "literal_error"


def _is_superseded(
    place: _Place, error: ErrorDetails, found: list[tuple[_Place, ErrorDetails]]
) -> bool:
    """Whether another error says better what is wrong here.

    Each member of an untagged union objects, but only the one that got furthest matters. And
    pydantic leaves faulty items out when it checks an array's length.
    """
    inside = any(other.path.startswith((f"{place.path}.", f"{place.path}[")) for other, _ in found)
    if _is_mismatch(error):
        return inside or any(other.path == place.path and not _is_mismatch(e) for other, e in found)
    return inside and error["type"] == "too_short"


def _explain(root: type[Section], place: _Place, error: ErrorDetails) -> Iterator[str]:
    kind, value, path = error["type"], error["input"], place.path
    if kind in ("union_tag_invalid", "union_tag_not_found"):
        yield _explain_tag(place, value)
    elif kind == "missing":
        yield f"{path} is required"
    elif kind == "extra_forbidden":
        yield _explain_unknown_key(root, place, value)
    elif kind == "value_error":
        for rule in error["msg"].removeprefix("Value error, ").splitlines():
            if rule.startswith(path):
                yield rule
            else:
                yield f"{path if isinstance(value, dict) else _setting(place, value)}: {rule}"
    elif _is_mismatch(error):
        hint = _suggestion(value, schema.choices(place.types))
        yield f"{_setting(place, value)}: expected {_expectation(place.types)}{hint}"
    else:
        reason = error["msg"].replace(" after validation", "").partition("should ")[2]
        yield f"{_setting(place, value)}: {f'must {reason}' if reason else error['msg']}"


def _explain_tag(place: _Place, table: Any) -> str:
    if not isinstance(table, dict):
        return f"{_setting(place, table)}: expected {_expectation(place.types)}"
    tags = [tag for section in schema.sections(place.types) for tag in schema.tags(section)]
    key, names = tags[0][0], [name for _, name in tags]
    options = _either(map(_show, names))
    if key not in table:
        close = difflib.get_close_matches(key, table, n=1)
        hint = f"; is {place.path}.{close[0]} a misspelling of it?" if close else ""
        return f"{place.path}.{key} is required: {options}{hint}"
    hint = _suggestion(table[key], names)
    return f"{place.path}.{key} = {_show(table[key])}: expected {options}{hint}"


def _explain_unknown_key(root: type[Section], place: _Place, value: Any) -> str:
    prefix = place.path.removesuffix(place.key)
    keys = [key for section in schema.sections(place.table) for key in section.model_fields]
    abbreviated = [key for key in keys if "_" in key and _initials(key) == place.key]  # as `lr`
    close = abbreviated[:1] or difflib.get_close_matches(place.key, keys, n=1)
    owners = [s for s in schema.sections(place.any_table) if place.key in s.model_fields]
    meant = schema.key_types(owners, place.key) or schema.key_types(place.table, "".join(close))
    setting = place.path if SecretStr in meant else f"{place.path} = {_show(value)}"
    if tags := [tag for owner in owners for tag in schema.tags(owner)]:
        names = _either(_show(name) for _, name in tags)
        return f"{setting}: this key needs {prefix}{tags[0][0]} = {names}"
    if "." in place.key:
        return f"{setting}: unknown key; in a layer, nest tables rather than put dots in a key"
    elsewhere = [path for path in _paths([root], "", ()) if path.split(".")[-1] == place.key]
    guesses = [prefix + key for key in close]
    if elsewhere and not difflib.get_close_matches(place.key, keys, cutoff=0.85):
        guesses = list(dict.fromkeys(elsewhere))[:3]
    return f"{setting}: unknown key" + (f"; did you mean {_either(guesses)}?" if guesses else "")


def _initials(key: str) -> str:
    return "".join(word[:1] for word in key.split("_"))


def _paths(types: schema.Types, prefix: str, above: tuple[type[Section], ...]) -> Iterator[str]:
    for section in schema.sections(types):
        if section not in above:
            for key in section.model_fields:
                yield prefix + key
                inner = schema.key_types([section], key)
                yield from _paths(inner, f"{prefix}{key}.", (*above, section))


def _expectation(types: schema.Types) -> str:
    words = [_show(choice) for choice in schema.choices(types)]
    words += ["true", "false"] if bool in types else []
    words += [word for kind, word in _SCALARS.items() if kind in types]
    if schema.arrays(types):
        words.append("an array")
    if tables := schema.sections(types):
        tags = schema.tags(tables[0])
        words.append(f'a table such as {{{tags[0][0]} = "{tags[0][1]}"}}' if tags else "a table")
    return _either(words) or "another type of value"


def _suggestion(value: Any, choices: list[Any]) -> str:
    names = [choice for choice in choices if isinstance(choice, str)]
    close = difflib.get_close_matches(str(value).lower(), names, n=1, cutoff=0.5)
    return f'; did you mean "{close[0]}"?' if close and isinstance(value, str) else ""


def _setting(place: _Place, value: Any) -> str:
    return place.path if SecretStr in place.types else f"{place.path} = {_show(value)}"


def _show(value: Any) -> str:
    """A value as TOML spells it. Tables are elided, as they may hold secrets."""
    if isinstance(value, dict):
        return "{...}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_show, value))}]"
    if isinstance(value, str):
        return json.dumps(redact(value), ensure_ascii=False)
    return json.dumps(value) if isinstance(value, bool) else repr(value)


def _either(words: Iterable[str]) -> str:
    unique = list(dict.fromkeys(words))
    return " or ".join(filter(None, [", ".join(unique[:-1]), *unique[-1:]]))


def _join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
