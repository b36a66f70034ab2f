"""From a config to the batches of a run."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ultrajax.config.dataset import Dataset
from ultrajax.config.dataset_sources import SourceConfig
from ultrajax.config.loading import revised
from ultrajax.data.batch import Batch
from ultrajax.data.cache import cache_folder, digest
from ultrajax.data.corpus import Corpus, TokenSpan
from ultrajax.data.encoding import Encoder
from ultrajax.data.opening import Corpora, open_corpora
from ultrajax.data.prefetch import Prefetcher
from ultrajax.data.rows import Span, scoring_batches
from ultrajax.data.tokenizers import Tokenizer
from ultrajax.errors import InputError, failure
from ultrajax.parallel.process_group import SINGLE_PROCESS, ProcessGroup

if TYPE_CHECKING:
    from ultrajax.config import Config
    from ultrajax.data.readers import Position, Reader

logger = logging.getLogger(__name__)

_POSITION_VERSION = 1
_FINGERPRINT_PREFIX = "2:"  # those of format 1 have none
_STEPS_AHEAD = 4
_SKIPPED_AT_ONCE = 1 << 20  # rows


class Data:
    """The corpora of a run, and the rows that it reads from them."""

    def __init__(self, opened: Corpora, config: Config, process_group: ProcessGroup) -> None:
        self._process_group = process_group
        self._block_size = config.training.block_size
        self._seed = config.training.seed
        self._validation_rows = config.dataset.val_samples
        self._is_mix = config.dataset.type == "mix"
        self._weights = [weight for weight, _ in opened.trained.values()]
        self._corpora = [corpus for _, corpus in opened.trained.values()]
        self._validation_tokens, self._corrections = opened.validation_tokens, opened.corrections

        self.tokenizer = opened.tokenizer
        self.prompts = opened.prompts
        self.hub_commits = opened.hub_commits
        self.source_names = list(opened.trained)
        self.vocab_size: int = config.model.vocab_size or opened.tokenizer.vocab_size
        self.epoch_tokens = config.dataset.epoch_rows * self._block_size
        if not self._is_mix:
            self.epoch_tokens = self._corpora[0].epoch_tokens or self.epoch_tokens
        self.fingerprint = _FINGERPRINT_PREFIX + self._joined(
            [c.fingerprint for c in self._corpora]
        )
        self.validation_parts: dict[str, tuple[float, Callable[[int], Iterator[Batch]]]] = {
            name: (weight, functools.partial(self._scored, stored))
            for name, (weight, stored) in opened.validated.items()
        }
        """Each source of a mix by name, or else one named "": its weight, and its `validation`.

        A source of which nothing is held out is missing."""
        self.validation_sets: dict[str, Callable[[int], Iterator[Batch]]] = {
            name: functools.partial(self._scored, stored)
            for name, stored in opened.validation_sets.items()
        }

        self._followed: Span | None = None  # of a lone prepared corpus
        self._row_size = self._block_size  # of streams and mixes, whose rows may last some steps
        if config.training.tbptt_persist_across_steps:
            self._follow(config.training.min_logical_block_size or self._block_size)

    def continues(self, fingerprint: str) -> bool:
        """Whether a run that stored this fingerprint may go on with these rows.

        One of format 1 also does where its reading of the files was wrong, and is told so.
        """
        if fingerprint.startswith(_FINGERPRINT_PREFIX):
            return fingerprint == self.fingerprint
        former = [
            c.former_fingerprint() if c.former_fingerprint else c.fingerprint for c in self._corpora
        ]
        if fingerprint != self._joined(former) and self._corrections:
            reasons = "; ".join(dict.fromkeys(self._corrections))
            logger.warning("The run goes on with corrected rows: %s.", reasons)
        return fingerprint == self._joined(former) or bool(self._corrections)

    def summary(self) -> dict[str, int | None]:
        """Sizes, summed over a mix. Those of a stream are unknown."""

        def total(key: str) -> int | None:
            sizes = [corpus.summary.get(key, 0) for corpus in self._corpora]
            return None if None in sizes else sum(filter(None, sizes))

        keys = dict.fromkeys(key for corpus in self._corpora for key in corpus.summary)
        return {key: total(key) for key in keys} | {"validation_tokens": self._validation_tokens}

    def batches(
        self,
        rows_per_step: int,
        position: dict[str, Any] | None = None,
        local_rows: slice = slice(None),
    ) -> Generator[tuple[Batch, dict[str, Any]], None, None]:
        """Endlessly, each step's `local_rows` and the position after it. Close it when done.

        All the processes that opened the data must read it together.
        """
        if position is not None and position.get("version") != _POSITION_VERSION:
            raise InputError(f"The data position {position} needs a newer ultrajax.")
        wanted = np.arange(rows_per_step)[local_rows]

        def steps(
            reader: Reader, _: threading.Event
        ) -> Generator[tuple[Batch, Position], None, None]:
            while True:
                batch = reader.read(rows_per_step, wanted)
                yield batch, {"version": _POSITION_VERSION} | reader.position()

        def prefetched() -> Generator[tuple[Batch, Position], None, None]:
            # One thread is enough: more would compete with the one that launches the steps.
            reader = self._reader(position)
            ahead = Prefetcher(functools.partial(steps, reader), _STEPS_AHEAD)
            # The reader closes first, since the thread may be waiting for it.
            with contextlib.closing(ahead), contextlib.closing(reader):
                while True:
                    yield ahead.take()

        return prefetched()

    def skipped(self, rows_per_step: int, steps: int, position: Position | None) -> Position:
        """The position so many steps on. A stream is read up to there."""
        follows = self._followed or self._row_size > self._block_size
        at_once = 1 if follows else max(1, _SKIPPED_AT_ONCE // rows_per_step)
        with contextlib.closing(self._reader(position)) as reader:
            for done in range(0, steps, at_once):
                reader.read(min(at_once, steps - done) * rows_per_step, np.arange(0))
            return {"version": _POSITION_VERSION} | reader.position()

    def places(self, position: Position) -> list[Position]:
        """Where each source stands, in the form that `position_at` takes in any stage."""
        alone = {key: value for key, value in position.items() if key not in ("version", "seeds")}
        positions = position["sources"] if self._is_mix else [alone]
        places = []
        for corpus, seed, at in zip(self._corpora, self._seeds(position), positions, strict=True):
            place = {"seed": seed, "block_size": self._block_size, "at": at}
            if isinstance(corpus.train, TokenSpan):
                place["passes"] = -(-at["rows"] // self._rows_per_pass(corpus.train))
            places.append(place)
        return places

    def position_at(self, places: Sequence[Position], drawn: int) -> Position:
        """With each source at its place, after a mix has `drawn` so many rows.

        Rows of another length begin a prepared source's next pass, or a stream's window again.
        """
        positions = []
        for corpus, place in zip(self._corpora, places, strict=True):
            at = place.get("at")
            if at and place["block_size"] != self._block_size:
                if isinstance(corpus.train, TokenSpan):
                    at = {"rows": place["passes"] * self._rows_per_pass(corpus.train)}
                else:
                    at = at | {"row": 0}
            positions.append(at)
        own = {"rows": drawn, "sources": positions} if self._is_mix else positions[0] or {}
        return own | {"version": _POSITION_VERSION, "seeds": [place["seed"] for place in places]}

    def validation(self, rows: int) -> Iterator[Batch]:
        """The same batches at every call, each of exactly `rows` rows; a mix's source by source."""
        parts = self.validation_parts.values()
        return itertools.chain.from_iterable(batches(rows) for _, batches in parts)

    def _rows_per_pass(self, train: TokenSpan) -> int:
        from ultrajax.data.order import ShuffledRows

        return ShuffledRows(train.span, self._block_size, self._seed).rows_per_pass

    def _seeds(self, at: Position | None) -> list[int]:
        """Of each source. One keeps its seed from stage to stage, wherever it stands in a mix."""
        if at and "seeds" in at:
            return list(at["seeds"])
        if not self._is_mix:
            return [self._seed]
        return [int(digest(self._seed, index), 16) for index in range(len(self._corpora))]

    def _joined(self, fingerprints: list[str]) -> str:
        return digest(fingerprints, self._weights) if self._is_mix else fingerprints[0]

    def _scored(self, stored: TokenSpan, rows: int) -> Iterator[Batch]:
        limit = self._validation_rows
        return scoring_batches(stored.sequence, stored.span, self._block_size, rows, limit)

    def _follow(self, wanted_length: int) -> None:
        """Chooses the documents along which rows carry their state from step to step."""
        block_size, train = self._block_size, self._corpora[0].train
        blocks = math.ceil(wanted_length / block_size)
        if self._is_mix or isinstance(train, Encoder):
            spans = [each.train.span for each in self._corpora if isinstance(each.train, TokenSpan)]
            blocks = min([blocks, *((span.length - 1) // block_size for span in spans)])
            self._row_size = blocks * block_size
        elif train.span.segments == 1 and not train.pass_stride:  # no fixed documents, so cut some
            blocks = min(blocks, (train.span.tokens - 1) // block_size)
            length = blocks * block_size + 1
            self._followed = Span(train.span.offset, train.span.tokens // length, length)
        else:
            self._followed, blocks = train.span, train.span.blocks_per_segment(block_size)
        if blocks == 1:
            logger.warning(
                "training.tbptt_persist_across_steps carries nothing, since each document is a"
                " single block. Set training.min_logical_block_size above training.block_size."
            )

    def _reader(self, at: Position | None) -> Reader:
        # These import Grain, and so JAX, which a launch error should not have to wait for.
        from ultrajax.data.readers import FollowingReader, MixReader

        seeds = self._seeds(at)
        if self._is_mix:
            positions = at["sources"] if at else [None] * len(self._corpora)
            readers = list(map(self._source_reader, self._corpora, seeds, positions))
            reader: Reader = MixReader(readers, self._weights, self._seed, at["rows"] if at else 0)
        else:
            reader = self._source_reader(self._corpora[0], seeds[0], at)
        if self._row_size > self._block_size:
            return FollowingReader(reader, self._block_size, at["block"] if at else 0)
        return reader

    def _source_reader(self, corpus: Corpus, seed: int, at: Position | None) -> Reader:
        from ultrajax.data.order import FollowedDocuments, ShuffledRows
        from ultrajax.data.readers import PreparedReader
        from ultrajax.data.stream import StreamReader

        train, size = corpus.train, self._row_size
        if isinstance(train, Encoder):
            return StreamReader(train, size, seed, at, self._process_group)
        order = (
            FollowedDocuments(self._followed, size, seed, train.pass_stride)
            if self._followed
            else ShuffledRows(train.span, size, seed, train.pass_stride)
        )
        return PreparedReader(train.sequence, order, at)


def open_data(
    config: Config,
    process_group: ProcessGroup = SINGLE_PROCESS,
    records: Sequence[Any] | None = None,
    tokenizer: Tokenizer | None = None,
    hub_commits: Mapping[str, str] | None = None,
) -> Data:
    """Downloads, fits and tokenizes whatever the cache lacks. Every process must call it.

    `records`, strings or mappings, replace the config's source, and `tokenizer` its tokenizer.
    A run that continues gives its `hub_commits`, so that its Hub datasets stay as they were.
    """
    if records is not None:
        config = for_records(config)
    with cache_faults(config):
        opened = open_corpora(
            config, tokenizer, process_group=process_group, records=records, hub_commits=hub_commits
        )
    return Data(opened, config, process_group)


def for_records(config: Config) -> Config:
    """`config` with a `custom` source without a path, which says that a program gave the data."""
    shared = {*Dataset.model_fields, *SourceConfig.model_fields}
    table = config.dataset.model_dump(include=shared, exclude_unset=True)
    return revised(config, {"dataset": table | {"type": "custom", "path": None}})


@contextlib.contextmanager
def cache_faults(config: Config) -> Iterator[None]:
    try:
        yield
    except OSError as error:  # sources and downloads report their own
        folder = cache_folder(config.dataset.cache_dir)
        raise failure(f"dataset.cache_dir: cannot use {folder}: {error}", error) from error
