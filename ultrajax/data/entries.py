"""Which files each source of a config trains on and holds out, so that none is on both sides."""

from __future__ import annotations

import dataclasses
import logging
from typing import TYPE_CHECKING, Any, NamedTuple

from ultrajax.config.dataset import DEFAULT_SPLIT_RATIO, Part
from ultrajax.config.dataset_sources import (
    HubPresetConfig,
    NamedCorpusConfig,
    SourceConfig,
)
from ultrajax.config.staging import stage_configs
from ultrajax.config.tasks import RECORD_TASKS
from ultrajax.data.cache import cache_folder
from ultrajax.data.documents import Source
from ultrajax.data.holdout import Holdout
from ultrajax.data.overlap import agreed_holdouts, without_copies
from ultrajax.data.sources import open_source
from ultrajax.data.store_part import TokenCache
from ultrajax.errors import InputError

if TYPE_CHECKING:
    from ultrajax.config import Config

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    """A source's keys, completed from the `dataset` table, and its files if it has text."""

    table: str
    keys: SourceConfig
    cache: TokenCache
    holdout: Holdout
    source: Source | None

    def with_source(self, **fields: Any) -> Entry:
        return self._replace(source=self.source and dataclasses.replace(self.source, **fields))

    def with_ratio(self, ratio: float) -> Entry:
        return self._replace(holdout=self.holdout._replace(ratio=ratio))

    @property
    def name(self) -> str:
        return self.source.name if self.source else self.table

    @property
    def content_keys(self) -> set[str]:
        return {file.content_key for file in self.source.train} if self.source else set()


def open_entry(
    config: Config, table: str, keys: SourceConfig, cache: TokenCache, records: Any = None
) -> Entry:
    dataset, ratio = config.dataset, config.dataset.train_split_ratio
    if isinstance(keys, Part):
        if keys.cache_dir:
            cache = dataclasses.replace(cache, folder=cache_folder(keys.cache_dir))
        ratio = keys.train_split_ratio or ratio
    if dataset.type == "mix" and not table.startswith("dataset.validation"):
        defaults = SourceConfig.model_fields
        unset = [key for key in dataset.used_keys if getattr(keys, key) is defaults[key].default]
        keys = keys.model_copy(update={key: getattr(dataset, key) for key in unset})
    task = config.training.task.type
    if keys.is_chat() or task in RECORD_TASKS:
        keys = keys.model_copy(update={"streaming": False})
    given = None if dataset.type == "mix" else records
    source = open_source(keys, dataset.tokenizer, cache, table, given, task)
    return Entry(table, keys, cache, Holdout(ratio, dataset.split_by, dataset.split_seed), source)


def undivided(entry: Entry) -> Entry:
    if entry.source is None:
        return entry
    files = [*entry.source.train, *entry.source.test]
    return entry.with_source(train=files, test=())._replace(holdout=Holdout(1, "hash", 0))


def separated(entries: list[Entry], apart: Entry) -> tuple[list[Entry], Entry]:
    """The sources to train on and `dataset.validation`, so that no file is in both."""
    if apart.source is None:
        return entries, apart
    ratio = apart.keys.train_split_ratio if isinstance(apart.keys, Part) else None
    for index, entry in enumerate(entries):
        if entry.content_keys == apart.content_keys and not apart.source.validation:
            # The same source twice: both must draw the line at the same documents.
            same = (
                entry if entry.holdout.ratio < 1 else entry.with_ratio(ratio or DEFAULT_SPLIT_RATIO)
            )
            return [*entries[:index], same, *entries[index + 1 :]], same
    files = apart.source.validation or apart.source.train
    for entry in entries:
        if entry.content_keys < {file.content_key for file in files}:  # as a folder that holds it
            files = [file for file in files if file.content_key not in entry.content_keys]
    keys = {file.content_key for file in files}
    entries = [
        _without(entry, keys, apart.table) if entry.content_keys & keys else entry
        for entry in entries
    ]
    if ratio and ratio < 1 and not apart.source.validation:
        return entries, apart.with_source(train=files)
    return entries, apart.with_source(train=(), validation=files)


def _without(entry: Entry, content_keys: set[str], holder: str) -> Entry:
    assert entry.source is not None
    files = [file for file in entry.source.train if file.content_key not in content_keys]
    if not files:
        raise InputError(f"{entry.table} has only files that {holder} holds out.")
    logger.info("The files of %s are left out of %s.", holder, entry.table)
    return entry.with_source(train=files, correction="the validation's files are not trained on")


def of_other_stages(run: Config, own: list[Entry], cache: TokenCache, records: Any) -> list[Entry]:
    """The sources that the run trains on, and this stage does not."""

    def identity(keys: SourceConfig) -> str:
        return keys.model_dump_json(exclude={"weight"})

    entries, seen = [], {identity(entry.keys) for entry in own}
    for stage in [run, *stage_configs(run)]:
        for prefix, keys in stage.dataset.sources().items():
            if identity(keys) not in seen:
                seen.add(identity(keys))
                entries.append(
                    open_entry(stage, f"dataset.{prefix}".rstrip("."), keys, cache, records)
                )
    known = {(entry.source.key, entry.holdout) for entry in own if entry.source}
    return [e for e in entries if e.source and (e.source.key, e.holdout) not in known]


def without_leaks(
    entries: list[Entry], scored: list[Entry | None], elsewhere: list[Entry], cache: TokenCache
) -> tuple[list[Entry], list[Entry | None]]:
    """The sources to train on and those that are only `scored`, with no document on both sides."""
    trained = [*entries, *elsewhere]
    validated = [e.source for e in [*trained, *scored] if e and e.source and e.source.validation]
    sources = []
    for entry in trained:
        # A published corpus keeps its own splits, as WikiText does the headings that they share.
        is_published = isinstance(entry.keys, HubPresetConfig | NamedCorpusConfig)
        own = entry.source.key if entry.source and is_published else None
        others = [source for source in validated if source.key != own]
        sources.append(entry.source and without_copies(entry.source, others, cache))
    holdouts = agreed_holdouts(sources, [entry.holdout for entry in trained], cache)
    mended = {
        id(entry): entry._replace(source=source, holdout=holdout)
        for entry, source, holdout in zip(trained, sources, holdouts, strict=True)
    }
    return [mended[id(e)] for e in entries], [mended.get(id(e), e) for e in scored]
