"""Finds runs, and ranks their settings by the final loss, with the seeds of each taken together."""

import dataclasses
import json
import logging
import math
import os
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from ultrajax.config import changed_keys
from ultrajax.runs.files import absolute, entries
from ultrajax.runs.layout import is_run, read_config, read_info
from ultrajax.runs.metrics import metrics_by_step
from ultrajax.runs.spending import Spending

logger = logging.getLogger(__name__)

_DEEPEST = 8  # folders above a run
# Runs that differ only in these are repeats of one setting.
_NOT_A_SETTING = (
    "training.seed",
    "training.launch_mode",
    "training.resume_",
    "dataset.cache_dir",
    "dataset.num_workers",
    "logging.",
    "run_layout.",
)


@dataclasses.dataclass(frozen=True)
class Setting:
    """The runs that differ only in their seeds, and have come equally far."""

    keys: dict[str, Any]  # dotted; those that are unset are left out
    step: int
    is_finished: bool
    parameters: int | None
    tokens: int
    flops: float
    runs: list[str] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)  # of each run, or of none

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.losses) if self.losses else None

    @property
    def deviation(self) -> float | None:
        return statistics.stdev(self.losses) if len(self.losses) > 1 else None


@dataclasses.dataclass(frozen=True)
class Ranking:
    metric: str  # `val_loss`, or `loss` if no run was validated
    settings: list[Setting]  # the finished ones first, and of those the best

    @property
    def differing_keys(self) -> list[str]:
        first = self.settings[0].keys
        return sorted({key for one in self.settings for key in changed_keys(first, one.keys)})

    @property
    def finished(self) -> list[Setting]:
        """Those that can be compared: one that was never validated may have no such loss."""
        return [one for one in self.settings if one.is_finished and one.losses]

    def rows(self) -> list[dict[str, Any]]:
        keys = self.differing_keys
        return [
            {
                self.metric: one.mean,
                "deviation": one.deviation,
                "runs": len(one.runs),
                "step": one.step,
                "finished": one.is_finished,
                **{key: one.keys.get(key) for key in keys},
                "run": one.runs[0],
            }
            for one in self.settings
        ]


def find_runs(paths: Sequence[epath.PathLike]) -> list[str]:
    """Each path is a run or a folder of runs. Others, as a shell's `*` gives them, are left out."""
    runs: dict[epath.Path, str] = {}
    others = []
    for path in map(os.fspath, paths):
        if not absolute(path).exists():
            read_info(path)  # raises
        found = list(_runs_under(path, _DEEPEST))
        others += [] if found else [path]
        for run in found:
            runs.setdefault(absolute(run), run)
    if not runs:
        read_info(others[0])  # says why it is no run
    if others:
        logger.info("These hold no run: %s.", ", ".join(others))
    return list(runs.values())


def _runs_under(path: str, depth: int) -> Iterator[str]:
    folder = absolute(path)
    if is_run(folder):
        yield path
    elif depth and folder.is_dir():
        for name in sorted(entry.name for entry in entries(folder)):
            if not name.startswith(".") and name != "lost+found":
                yield from _runs_under(os.path.join(path, name), depth - 1)


def rank(runs: Sequence[str]) -> Ranking:
    ends = {run: _last_step(run) for run in runs}
    metric = "val_loss" if any(validated for _, validated in ends.values()) else "loss"
    settings: dict[str, Setting] = {}
    for run, (line, validated) in ends.items():
        info, config, step = read_info(run), read_config(run), line["step"]
        has_loss = _is_finite(line.get(metric))
        is_sound = _is_finite(line.get("val_loss" if validated else "loss"))
        leaves = changed_keys({}, config.to_dict()).items()
        keys = {key: value for key, (_, value) in leaves if not key.startswith(_NOT_A_SETTING)}
        is_finished = is_sound and step >= info.get("last_step", 0)  # which format 1 lacks
        spending = Spending.of_run(run)
        tokens, flops = spending.tokens(step), spending.flops(step)
        new = Setting(keys, step, is_finished, info.get("parameters"), tokens, flops)
        setting = settings.setdefault(json.dumps([keys, tokens, step, is_finished, has_loss]), new)
        setting.runs.append(run)
        setting.losses.extend([line[metric]] if has_loss else [])

    def order(one: Setting) -> tuple[bool, float]:
        return not one.is_finished, math.inf if one.mean is None else one.mean

    return Ranking(metric, sorted(settings.values(), key=order))


def _is_finite(loss: float | None) -> bool:
    return loss is not None and math.isfinite(loss)


def _last_step(run: str) -> tuple[dict[str, Any], bool]:
    """Its metrics, and whether the run was ever validated. Earlier losses may hide a divergence."""
    by_step = metrics_by_step(run)
    last = by_step[max(by_step)] if by_step else {"step": 0}
    return last, any("val_loss" in line for line in by_step.values())
