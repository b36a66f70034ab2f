"""Questions about the schema's type annotations, for code that must not know its sections."""

import functools
from collections.abc import Iterable
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AliasChoices
from pydantic.fields import FieldInfo

from ultrajax.config.base import Section

# The types that one place in a config may hold. A layer alone may not say which member of a
# union it fills, so a place stands for all of them.
Types = list[Any]

TAG_KEYS = ("type", "architecture")


def alternatives(annotation: Any) -> Types:
    """The members of a union, without None and without `Annotated`."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return alternatives(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return _flatten(get_args(annotation))
    return [] if annotation in (NoneType, Ellipsis) else [annotation]


def sections(types: Types) -> list[type[Section]]:
    return [kind for kind in types if isinstance(kind, type) and issubclass(kind, Section)]


def arrays(types: Types) -> Types:
    return [kind for kind in types if get_origin(kind) in (tuple, list)]


def choices(types: Types) -> list[Any]:
    """The values of the `Literal`s among the types."""
    return [value for kind in types if get_origin(kind) is Literal for value in get_args(kind)]


def key_types(types: Types, key: str) -> Types:
    """What `key` may hold in a table of these types; nothing if it is unknown."""
    return list(_types_by_key(tuple(types)).get(key, ()))


@functools.cache  # Every key of every layer asks.
def _types_by_key(types: tuple[Any, ...]) -> dict[str, Types]:
    annotations: dict[str, list[Any]] = {}
    for section in sections(list(types)):
        for key, field in section.model_fields.items():
            annotations.setdefault(key, []).append(field.annotation)
    return {key: _flatten(held) for key, held in annotations.items()}


def item_types(types: Types) -> Types:
    """What an array of these types may hold."""
    return _flatten(item for array in arrays(types) for item in get_args(array))


def aliases(field: FieldInfo) -> list[str]:
    alias = field.validation_alias
    names = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return [name for name in names if isinstance(name, str)]


def canonical_key(types: Types, key: str) -> str:
    """The name of the key that `key` is an alias of, or else `key` itself."""
    if not key_types(types, key):
        for section in sections(types):
            for name, field in section.model_fields.items():
                if key in aliases(field):
                    return name
    return key


def tags(section: type[Section]) -> list[tuple[str, str]]:
    """Each (key, value) that selects this member of a tagged union."""
    return [(key, value) for key in TAG_KEYS for value in choices(key_types([section], key))]


def _flatten(annotations: Iterable[Any]) -> Types:
    return list(dict.fromkeys(kind for one in annotations for kind in alternatives(one)))
