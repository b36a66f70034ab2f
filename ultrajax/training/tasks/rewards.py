"""Calls reward functions as TRL does, and keeps their failures away from the weights.

Shapes: N completions, K reward functions.
"""

import asyncio
import collections
import copy
import functools
import inspect
import itertools
import math
import threading
import types
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ultrajax import registry
from ultrajax.config.tasks import GrpoConfig
from ultrajax.data.prompts import Prompt
from ultrajax.errors import InputError
from ultrajax.training.methods.rewards import load_function
from ultrajax.training.tasks.checkable import shipped_rewards

_SHOWN_CHARACTERS = 300
_LARGEST = 1e18  # its square must be a float32


class Completion(NamedTuple):
    prompt: Prompt
    text: str
    ids: list[int]


class Scores(NamedTuple):
    """Plain lists, so that processes can exchange them."""

    values: list[list[float | None]]  # [N][K]; None where a reward does not apply, or failed
    faults: list[str | None]  # [N]: why a completion is left out
    figures: dict[str, list[float]]  # what the functions gave to `log_metric`

    @property
    def valid(self) -> np.ndarray:
        """bool[N]: False for a completion that is left out."""
        return np.array([fault is None for fault in self.faults])


class Rewards:
    def __init__(self, keys: GrpoConfig) -> None:
        shipped = shipped_rewards(keys)
        self._functions = [shipped.get(name) or _found(name) for name in keys.rewards]
        wants_thought = "<think>" in keys.format_pattern
        self._sees_opening = [name == "format" and wants_thought for name in keys.rewards]
        short = [_own_name(name) for name in keys.rewards]
        self.names = [f"{n}_{i}" if short.count(n) > 1 else n for i, n in enumerate(short)]

    def __call__(self, completions: Sequence[Completion], step: int) -> Scores:
        figures: dict[str, list[float]] = collections.defaultdict(list)
        trainer = {
            "trainer_state": types.SimpleNamespace(global_step=step),
            "log_metric": lambda name, value: figures[str(name)].append(float(value)),
        }
        opened = [each._replace(text=each.prompt.opening + each.text) for each in completions]
        columns = [
            _outcomes(function, opened if sees_opening else completions, trainer)
            for function, sees_opening in zip(self._functions, self._sees_opening, strict=True)
        ]
        scores = Scores([], [], figures)
        for completion, row in zip(completions, zip(*columns, strict=True), strict=True):
            named = zip(self.names, row, strict=True)
            faults = [f"The reward {name} {each}" for name, each in named if isinstance(each, str)]
            if all(each is None for each in row):
                faults = ["Every reward returned None"]
            scores.values.append([None if isinstance(each, str) else each for each in row])
            scores.faults.append(_described(faults[0], completion) if faults else None)
        return scores


def _own_name(name: str) -> str:
    """The function's own name, without its module or file."""
    return name.rpartition(":")[2].rpartition(".")[2].strip("<>")


def _found(name: str) -> Callable[..., Any]:
    key = f'training.task.rewards: "{name}"'
    if ":" not in name and name not in registry.names("reward"):
        raise InputError(
            f'{key} is not "exact_match", "numeric", "format", a registered reward, '
            '"file.py:function" or "package.module:function".'
        )
    function = load_function(name, key) if ":" in name else registry.lookup("reward", name)
    if not callable(function):
        raise InputError(f"{key} is a {type(function).__name__}, not a function.")
    return function


def _outcomes(
    function: Callable[..., Any], completions: Sequence[Completion], trainer: dict[str, Any]
) -> list[float | str | None]:
    """A reward or None for each, or else what went wrong.

    After an exception each prompt's group is tried alone, and then each completion, so that one
    bad record costs no other its reward.
    """
    if not completions:
        return []
    try:
        found = list(_called(function, _arguments(completions) | trainer))
        if len(found) != len(completions):
            fault = f"returned {len(found)} values for {len(completions)} completions"
            return [fault] * len(completions)
        return [*map(_checked, found)]
    except (Exception, SystemExit) as error:  # A reward may run a completion that calls exit().
        if len(completions) == 1:
            return [f"raised {type(error).__name__}: {str(error).rstrip('.')}"]
    groups = [[*same] for _, same in itertools.groupby(completions, lambda one: id(one.prompt))]
    parts = groups if len(groups) > 1 else [[one] for one in completions]
    return [outcome for part in parts for outcome in _outcomes(function, part, trainer)]


def _arguments(completions: Sequence[Completion]) -> dict[str, list[Any]]:
    """A list for each field. They are copies, since a record comes again in the next epoch."""
    records = [copy.deepcopy(each.prompt.record) for each in completions]
    names = dict.fromkeys(name for record in records for name in record if name != "prompt")
    return {str(name): [record.get(name) for record in records] for name in names} | {
        "prompts": [record["prompt"] for record in records],
        "completions": [
            each.text
            if isinstance(record["prompt"], str)
            else [{"role": "assistant", "content": each.text}]
            for each, record in zip(completions, records, strict=True)
        ],
        "completion_ids": [[*each.ids] for each in completions],
    }


def _called(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """A function without `**kwargs` gets only what it names."""
    parameters = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    result = function(**arguments)
    if inspect.iscoroutine(result):
        return asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop()).result()
    return result


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except SystemExit as error:  # It would end the loop, and leave its caller waiting.
        raise RuntimeError(repr(error)) from error


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, since clients bind to theirs. A notebook's thread already runs another."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="ultrajax-rewards", daemon=True).start()
    return loop


def _checked(value: Any) -> float | str | None:
    if value is None:
        return None
    try:
        number = math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    return number if abs(number) <= _LARGEST else f"returned {repr(value)[:60]}"


def _described(fault: str, completion: Completion) -> str:
    prompt = completion.prompt
    record, text = (repr(x)[:_SHOWN_CHARACTERS] for x in (prompt.record, completion.text))
    return f"{fault}, for {prompt.origin}: {record}, and the completion {text}."
