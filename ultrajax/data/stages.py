"""The data of a run's stages, and how each source's place passes from one stage to the next.

Beside the keys of `Data`'s own, a position in a later stage holds `stage`, the `seeds` of its
sources, and under `paused` the places of the sources that it does not read. A source is known by
its number: the order in which the stages first name it. Saved positions rely on all this.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ultrajax.config.dataset import Dataset, Part
from ultrajax.config.staging import stage_configs
from ultrajax.data.batch import Batch
from ultrajax.data.cache import digest
from ultrajax.data.loader import Data, cache_faults
from ultrajax.data.opening import open_corpora
from ultrajax.errors import InputError
from ultrajax.parallel.process_group import SINGLE_PROCESS, ProcessGroup

if TYPE_CHECKING:
    from ultrajax.config import Config
    from ultrajax.data.readers import Position

    Steps = Generator[tuple[Batch, Position], None, None]

_OWN_KEYS = ("stage", "seeds", "paused")


class StagedData:
    """Stage 0 is the config's own, and stage i is `training.stages[i - 1]`."""

    def __init__(
        self,
        config: Config,
        first: Data,
        process_group: ProcessGroup = SINGLE_PROCESS,
        records: Sequence[Any] | None = None,
    ) -> None:
        """Prepares the data of every stage, with the tokenizer of the `first`."""
        self._training = config.training
        configs = [config, *stage_configs(config)]
        self._numbers = _source_numbers(configs)
        self._block_sizes = [each.training.block_size for each in configs]
        self.stages = [first]
        self.hub_commits = first.hub_commits
        for index, (before, own) in enumerate(itertools.pairwise(configs)):
            if (own.dataset, own.training.block_size) == (before.dataset, self._block_sizes[index]):
                self.stages.append(self.stages[-1])
                continue
            try:
                with cache_faults(own):
                    opened = open_corpora(
                        own,
                        first.tokenizer,
                        False,
                        process_group,
                        records,
                        config,
                        self.hub_commits,
                    )
            except InputError as error:
                raise InputError(f"training.stages[{index}]: {error}") from error
            self.stages.append(Data(opened, own, process_group))
            self.hub_commits = opened.hub_commits
        self.validation_sets = first.validation_sets | self._new_sources()
        """What validation scores beside `val_loss`: named sets, and the sources of later stages."""

    def batches(
        self, step: int, position: Position | None, read: Callable[[int, Position | None], Steps]
    ) -> Steps:
        """Those after `step`, where the run stands at `position`. Close it when done.

        `read` gives the batches of a stage, from a position in it.
        """
        for index, count in self._training.stage_lengths(step):
            position = self._entering(index, position)
            own = _own_keys(index, position)
            with contextlib.closing(read(index, position)) as steps:
                for batch, after in itertools.islice(steps, count):
                    position = after | own
                    yield batch, position

    def position_after(self, step: int, rows_per_step: Sequence[int]) -> Position | None:
        """Where a run stands after so many steps, given the rows of each stage's steps."""
        position = None
        for index, count in self._training.stage_lengths(0, step):
            position = self._entering(index, position)
            after = self.stages[index].skipped(rows_per_step[index], count, position)
            position = after | _own_keys(index, position)
        return position

    def _entering(self, index: int, position: Position | None) -> Position | None:
        """`position`, in the terms of stage `index`."""
        if position is None or (left := position.get("stage", 0)) == index:
            return position
        own = {key: value for key, value in position.items() if key not in ("stage", "paused")}
        numbers = map(str, self._numbers[left])
        known = position.get("paused", {}) | dict(
            zip(numbers, self.stages[left].places(own), strict=True)
        )
        places = [
            known.pop(str(number), {"seed": int(digest(self._training.seed, "source", number), 16)})
            for number in self._numbers[index]
        ]
        drawn = position["rows"] if "sources" in position else 0
        return self.stages[index].position_at(places, drawn) | {"stage": index, "paused": known}

    def _new_sources(self) -> dict[str, Callable[[int], Iterator[Batch]]]:
        sets: dict[str, Callable[[int], Iterator[Batch]]] = {}
        seen = set(self._numbers[0])
        for index, data in enumerate(self.stages):
            for number, name in zip(self._numbers[index], data.source_names, strict=True):
                if number not in seen and name and name in data.validation_parts:
                    share = self._block_sizes[0] / self._block_sizes[index]
                    batches = data.validation_parts[name][1]
                    sets[f"stage{index - 1}/{name}"] = functools.partial(_scaled, batches, share)
                seen.add(number)
        return sets


def _scaled(batches: Callable[[int], Iterator[Batch]], share: float, rows: int) -> Iterator[Batch]:
    """Longer rows go into smaller batches."""
    return batches(max(1, int(rows * share)))


def _own_keys(index: int, position: Position | None) -> Position:
    kept = {key: value for key, value in (position or {}).items() if key in _OWN_KEYS}
    return kept | {"stage": index} if index else {}


def _source_numbers(configs: Sequence[Config]) -> list[list[int]]:
    """For each stage, the number of each of its sources. Equal keys make the same source."""
    numbers: dict[tuple[str, int], int] = {}
    ratios: dict[str, float] = {}
    stages: list[list[int]] = []
    for index, config in enumerate(configs):
        repeats: collections.Counter[str] = collections.Counter()
        stages.append([])
        for source in config.dataset.sources().values():
            key = source.model_dump_json(exclude={*Dataset.model_fields, *Part.model_fields})
            ratio = getattr(source, "train_split_ratio", None) or config.dataset.train_split_ratio
            if (key, repeats[key]) in numbers and ratio > ratios[key]:
                raise InputError(
                    f"training.stages[{index - 1}].mix: train_split_ratio = {ratio} would train on "
                    f"what its {source.type} source held out before, at {ratios[key]}."
                )
            ratios[key] = max(ratio, ratios.get(key, 0))
            stages[-1].append(numbers.setdefault((key, repeats[key]), len(numbers)))
            repeats[key] += 1
    return stages
