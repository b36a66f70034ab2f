"""What a benchmark case is, the two usual kinds, and how cases are found."""

import importlib
import logging
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchmarks.timing import Measurement

logger = logging.getLogger(__name__)

Measure = Callable[[bool], Measurement]
"""Checks and times ours; prints a profile if given True."""


@dataclass(frozen=True)
class Peer:
    """The rival of a case. Its figures on an H100 stand in wherever it cannot run."""

    name: str
    recorded_ms: float | None = None
    recorded_gib: float | None = None
    function: str | None = None  # "module:name" of a `(device, **arguments) -> Measurement`
    arguments: Mapping[str, Any] = field(default_factory=dict)  # plain JSON
    case: str | None = None  # instead of a function: another of our cases, measured with this one


@dataclass(frozen=True)
class Case:
    """A case with no peer is the peer of others, and has no entry of its own in the results."""

    name: str
    prepare: Callable[[], Measure]  # compiles, perhaps beside other cases; holds little memory
    peer: Peer | None
    step: tuple[str, Mapping[str, Any]] | None = None  # its preset and overrides, if it times one


def step_case(
    name: str,
    peer: Peer | None,
    *,
    preset: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    checked_with: Mapping[str, Any] | None = None,
    card: str | None = None,
) -> Case:
    """The trainer's own step under `preset` (by default `name`), with overrides by dotted key.

    `checked_with` holds further overrides, for the comparison with the reference alone.
    With a `card`, "sm80" or "sm75", the device runs the code that such a card would get.
    """

    def prepare() -> Measure:
        from benchmarks.steps import prepare_step  # slow to import, and only a worker needs it

        return prepare_step(preset or name, overrides or {}, checked_with or {}, card)

    return Case(name, prepare, peer, None if card else (preset or name, overrides or {}))


def op_case(
    name: str, peer: Peer, *, op: Callable[..., Any], inputs: Callable[[], Sequence[Any]]
) -> Case:
    """The forward and backward pass of `op(*inputs(), backend=...)`, with a gradient per input."""

    def prepare() -> Measure:
        from benchmarks.ops import prepare_op

        return prepare_op(op, inputs())

    return Case(name, prepare, peer)


def find_cases(package: str) -> tuple[dict[str, Case], list[str]]:
    """The `CASES` of every module in `package` by name, and the modules that failed to import.

    A module must make no array when it is imported: that would take the GPU out of turn.
    """
    cases: dict[str, Case] = {}
    broken = []
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        try:
            listed = importlib.import_module(module.name).CASES
        except Exception:
            logger.exception("Cannot load the cases of %s", module.name)
            broken.append(module.name)
            continue
        for case in listed:
            if cases.setdefault(case.name, case) is not case:
                raise ValueError(f"{module.name} repeats the case name {case.name!r}.")
    return cases, broken
