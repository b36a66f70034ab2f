"""Tagged unions whose members take further keys, according to where in the config they stand."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, create_model

from ultrajax.config.base import Section


def any_of(
    kinds: Iterable[type[Section]], role: type[Section], prepare: Callable[[Any], Any]
) -> Any:
    """One of the `kinds`, by its `type`, with the keys of `role`. `prepare` runs first."""
    union = functools.reduce(operator.or_, (_in_role(kind, role) for kind in kinds))
    return Annotated[union, Field(discriminator="type"), BeforeValidator(prepare)]


@functools.cache
def _in_role(kind: type[Section], role: type[Section]) -> type[Section]:
    name = kind.__name__
    member = create_model(
        name, __base__=(role, kind), __doc__=kind.__doc__, __module__=role.__module__
    )
    # Pickle finds a class by its name, so this one lives inside its role.
    member.__qualname__ = f"{role.__qualname__}.{name}"
    setattr(role, name, member)
    return member
