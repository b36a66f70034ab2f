"""Chooses the back end that runs a call of an op.

An op is a package beside this file, with a module for each back end: `reference`, `xla`, `cudnn`,
and `gpu` or `tpu` for Pallas. Each defines `unsupported(call)`, which returns the reason why it
cannot run that call, or None. An op with a `gpu` module also has `samples`, for `first_use`.
"""

import contextlib
import contextvars
import functools
import importlib
import importlib.util
import logging
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax

from ultrajax_kernels import first_use
from ultrajax_kernels.targets import (
    OLDEST_JAX_FOR_PALLAS,
    Target,
    current_card,
    current_target,
    target,
)

__all__ = [
    "NAMES",
    "OLDEST_JAX_FOR_PALLAS",
    "Target",
    "UnsupportedBackend",
    "choose",
    "current_card",
    "current_target",
    "record_choices",
    "recordable",
    "target",
]

logger = logging.getLogger(__name__)

NAMES = ("auto", "pallas", "cudnn", "xla", "reference")
_ADVICE = "Results stay right, but may come slower. Please report the output of `ultrajax doctor`."


class UnsupportedBackend(ValueError):
    """A back end that was asked for by name cannot run the call."""


class _Recorder(NamedTuple):
    choices: dict[str, str]
    aliases: dict[Callable[..., Any], Callable[..., Any]]


_recorders: contextvars.ContextVar[tuple[_Recorder, ...]] = contextvars.ContextVar(
    "recorders", default=()
)


@contextlib.contextmanager
def record_choices() -> Iterator[dict[str, str]]:
    """Collects op -> back end for calls traced inside; a trace that JAX has cached adds none."""
    choices: dict[str, str] = {}
    token = _recorders.set((*_recorders.get(), _Recorder(choices, {})))
    try:
        yield choices
    finally:
        _recorders.reset(token)


def recordable(function: Callable[..., Any]) -> Callable[..., Any]:
    """An alias of `function`, whose traces JAX caches only within the current recording."""
    if not (recorders := _recorders.get()):
        return function
    return recorders[-1].aliases.setdefault(function, functools.partial(function))


def choose(op: str, backend: str, order: Sequence[str], call: object) -> ModuleType:
    """Returns the module of the back end that is to run `call`.

    Args:
        op: the name of the op's package.
        backend: one of NAMES.
        order: the back ends that `auto` tries, the fastest for this call first.
        call: the op's arguments, as its back ends' `unsupported` takes them.
    """
    if backend not in NAMES:
        raise UnsupportedBackend(f"{op}: back end {backend!r} is not one of {', '.join(NAMES)}")
    reasons = []
    for name in order if backend == "auto" else (backend,):
        module = _load(op, name, automatic=backend == "auto")
        reason = module if isinstance(module, str) else module.unsupported(call)
        if reason is None and name == "pallas" and (failure := first_use.failure(op)):
            reason = f"it did not pass its check on this card: {failure}"
            if backend == "auto":
                _warn_once(f"{op} does without its Pallas kernel, since {reason}. {_ADVICE}")
        if reason is None:
            assert isinstance(module, ModuleType)
            for recorder in _recorders.get():
                recorder.choices[op] = name
            return module
        reasons.append(f"{op} cannot use the {name} back end: {reason}")
        logger.debug(reasons[-1])
    raise UnsupportedBackend("; ".join(reasons))


def _load(op: str, name: str, *, automatic: bool) -> ModuleType | str:
    """Imports a back end, or says why there is none to import."""
    platform = current_target().platform
    path = f"{__package__}.{op}.{platform if name == 'pallas' else name}"
    if importlib.util.find_spec(path) is None:
        return f"it has none for a {platform.upper()}"
    if name == "pallas" and jax.__version_info__ < OLDEST_JAX_FOR_PALLAS:
        oldest = ".".join(map(str, OLDEST_JAX_FOR_PALLAS))
        reason = f"Pallas kernels need JAX {oldest} or later, and this is {jax.__version__}"
        if automatic:
            _warn_once(f"{reason}: using other back ends, which may be slower.")
        return reason
    return importlib.import_module(path)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)
