"""The key reference, made from the schema: `python -m ultrajax.config.reference > docs/keys.md`."""

import ast
import collections
import functools
import inspect
import itertools
import json
import sys
import textwrap
from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import SecretStr
from pydantic.fields import FieldInfo

from ultrajax.config import schema
from ultrajax.config.base import Section
from ultrajax.config.root import Config

_INTRODUCTION = """\
# Configuration keys

Generated from the schema by `python -m ultrajax.config.reference > docs/keys.md`.
[Configuration](configuration.md) explains how to set these keys. An int is never negative, and a
float is always finite."""
_HEADER = "| key | type | default | meaning |\n|---|---|---|---|\n"
_LEAST_REPEATED = 3  # fewer rows are quicker to read again than to look up
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_NAMES = {str: "string", SecretStr: "secret string"}

_Kinds = dict[tuple[str, str, str], str]  # a union member's heading, summary and table -> its path


def render(root: type[Section] = Config) -> str:
    """Markdown with a table of keys for every section under `root`."""
    blocks = [_INTRODUCTION, *_without_repeats(_describe([root], "", {}, {}))]
    return "\n\n".join(block for block in blocks if block) + "\n"


def _without_repeats(blocks: Iterator[str]) -> Iterator[str]:
    """Where a table shares several rows with an earlier one, it only names their keys."""
    first_seen: dict[str, str] = {}
    table = place = "the top level"
    for block in blocks:
        if block.startswith("## "):
            table = place = block.removeprefix("## ")
        elif block.startswith("### "):
            place = f"{table} with {block.removeprefix('### ').split(', ')[0]}"
        if not block.startswith(_HEADER):
            yield block
            continue
        rows = block.removeprefix(_HEADER).splitlines()
        origins = [first_seen.setdefault(row, place) for row in rows]
        repeated = {
            origin: [row for row in rows if first_seen[row] == origin]
            for origin in origins
            if origin != place and origins.count(origin) >= _LEAST_REPEATED
        }
        own = [row for row in rows if first_seen[row] not in repeated]
        yield _HEADER + "\n".join(own) if own else ""
        for origin, shared in repeated.items():
            keys = ", ".join(row.split(" | ")[0].removeprefix("| ") for row in shared)
            yield f"As under {origin}: {keys}."


def _describe(
    members: list[type[Section]], path: str, seen: dict[type[Section], str], kinds: _Kinds
) -> Iterator[str]:
    """One table of the config, which is a tagged union if it has several members; then its own."""
    if path:
        yield f"## `{path}`"
    if all(member in seen for member in members):
        yield f"Takes the keys of `{seen[members[0]]}`."
        return
    seen.update({member: path for member in members if member not in seen})
    for member in members:
        _read_descriptions(member)

    if len(members) == 1 and not schema.tags(members[0]):
        yield _summary(members[0]) if path else ""
        yield _table(members[0].model_fields)
    else:
        yield from _describe_union(members, path, kinds)

    for key in dict.fromkeys(key for member in members for key in member.model_fields):
        types = schema.key_types(members, key)
        inner = f"{path}.{key}".removeprefix(".")
        for name, held in ((inner, types), (f"{inner}[]", schema.item_types(types))):
            if tables := schema.sections(held):
                yield from _describe(tables, name, seen, kinds)


def _read_descriptions(section: type[Section]) -> None:
    """Pydantic can do this as a class is defined, but that costs every command half a second."""
    for key, field in section.model_fields.items():
        owner = next(base for base in section.__mro__ if key in inspect.get_annotations(base))
        field.description = _docstrings(owner).get(key, field.description)


@functools.cache
def _docstrings(section: type) -> dict[str, str]:
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(section))).body[0]
    found = {}
    for statements in itertools.pairwise(definition.body):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=key)), ast.Expr(ast.Constant(str(text))):
                found[key] = text
    return found


def _describe_union(members: list[type[Section]], path: str, kinds: _Kinds) -> Iterator[str]:
    """A member that an earlier union has too is only named."""
    shared = {
        key: field
        for key, field in members[0].model_fields.items()
        if all(key in member.model_fields for member in members)
        and sum(_has_row(member, key, field) for member in members) > max(1, len(members) / 2)
    }
    if shared:
        yield "Keys of every kind, unless it lists its own:"
        yield _table(shared)
    new: list[str] = []
    known = collections.defaultdict(list)
    for member in members:
        tags = schema.tags(member)
        own = {
            key: field
            for key, field in member.model_fields.items()
            if key not in dict(tags) and not (key in shared and _has_row(member, key, shared[key]))
        }
        name = ", ".join(f'`{key} = "{tag}"`' for key, tag in tags)
        kind = name and f"### {name}", _summary(member), _table(own)
        if kinds.setdefault(kind, path) == path:
            new += kind
        else:
            known[kinds[kind]].append(name)
    for origin, names in known.items():
        yield f"These kinds are as under `{origin}`: {', '.join(names)}."
    yield from new


def _has_row(section: type[Section], key: str, field: FieldInfo) -> bool:
    own = section.model_fields.get(key)
    return own is not None and _row(key, own) == _row(key, field)


def _summary(section: type[Section]) -> str:
    return " ".join((section.__doc__ or "").split())


def _table(fields: dict[str, FieldInfo]) -> str:
    return _HEADER + "\n".join(_row(*item) for item in fields.items()) if fields else ""


def _row(key: str, field: FieldInfo) -> str:
    names = dict.fromkeys([key, *schema.aliases(field)])
    cells = [
        " or ".join(f"`{name}`" for name in names),
        _type(field.annotation, field.metadata),
        _default(field),
        " ".join((field.description or "").split()),
    ]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _type(annotation: Any, constraints: list[Any]) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        for extra in arguments[1:]:
            constraints = constraints + getattr(extra, "metadata", [extra])
        return _type(arguments[0], constraints)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin in (Union, UnionType, tuple, list):
        inherited = [] if origin in (tuple, list) else constraints
        parts = [_type(one, inherited) for one in arguments if schema.alternatives(one)]
        if origin in (tuple, list):
            return f"[{', '.join(parts)}{', …' if len(parts) == 1 else ''}]"
        return " or ".join(dict.fromkeys(parts))
    if schema.sections([annotation]):
        return "table"
    bounds = [
        f"{sign} {_number(getattr(constraint, name))}"
        for name, sign in _BOUNDS.items()
        for constraint in constraints
        if hasattr(constraint, name)
    ]
    return f"{_NAMES.get(annotation, annotation.__name__)} {', '.join(bounds)}".strip()


def _number(bound: float) -> str:
    power = int(bound).bit_length() - 1
    return f"2^{power}" if power > 16 and bound == 2**power else str(bound)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default_factory_takes_validated_data:
        return "derived"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, Section):
        tags = [f'`{key} = "{getattr(value, key)}"`' for key, _ in schema.tags(type(value))]
        return tags[0] if tags else ""
    return "unset" if value is None else f"`{json.dumps(value, default=dict)}`"


if __name__ == "__main__":
    sys.stdout.buffer.write(render().encode())
