"""Weights that never change during a run, and the patterns that choose weights by name."""

import dataclasses
import fnmatch
from collections.abc import Collection, Iterable

import jax.numpy as jnp

from ultrajax.errors import InputError
from ultrajax.models.weights import Weight


def matching(patterns: Iterable[str], names: Collection[str], key: str) -> set[str]:
    """A pattern matches whole parts of a dotted name. One that is a name means that name alone."""
    found = set()
    for pattern in patterns:
        own = [name for name in names if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not own:
            raise InputError(f"{key}: {pattern!r} matches none of {', '.join(names)}.")
        found.update([pattern] if pattern in names else own)
    return found


def freeze(weight: Weight, dtype: jnp.dtype) -> Weight:
    """No update needs a float32 copy of it, so a matrix is held in the type it is multiplied in."""
    if not weight.trained:  # A training method moves it, or it is frozen already.
        return weight
    held = dtype if weight.is_castable else weight.dtype
    return dataclasses.replace(weight, trained=False, frozen=True, dtype=held)
