"""Whole conversations, packed into rows. Saved positions rely on how: it must not change."""

import bisect
import collections
import functools
import logging
import math

import numpy as np

from ultrajax.data.cache import digest
from ultrajax.data.corpus import Corpus, TokenSpan, prepare_splits, summarize
from ultrajax.data.encoding import Encoder
from ultrajax.data.holdout import Holdout
from ultrajax.data.rows import Span
from ultrajax.data.sequence import TokenSequence
from ultrajax.data.store import TokenStore
from ultrajax.data.store_part import TokenCache
from ultrajax.errors import InputError

logger = logging.getLogger(__name__)


class PackedRows(TokenSequence):
    """A view of the store as rows of `width` tokens, each some conversations and then padding."""

    def __init__(
        self, store: TokenStore, spans: np.ndarray, places: np.ndarray, width: int
    ) -> None:
        """spans: int64[conversations, 2], the offset and the length of each in the store.

        places: int64[conversations], where each begins in the rows.
        """
        order = np.argsort(places)
        self._store, self._places, self._spans = store, places[order], spans[order]
        self.span = Span(0, int(places.max(initial=-1)) // width + 1, width)
        self.real_tokens = int(spans[:, 1].sum())

    def __len__(self) -> int:
        return self.span.tokens

    def gather(self, offsets: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        places = offsets[:, None] + np.arange(width)
        which = np.searchsorted(self._places, places, side="right") - 1
        within = places - self._places[which]
        real = within < self._spans[which, 1]
        sources = np.where(real, self._spans[which, 0] + within, len(self._store))
        ids, _, mask = self._store.gather(sources.ravel(), 1)
        return ids.reshape(places.shape), within == 0, mask.reshape(places.shape)


def best_fit(lengths: np.ndarray, width: int) -> np.ndarray:
    """Each item's offset, when the longest go first and each into the fullest row with room."""
    places = np.zeros(len(lengths), np.int64)
    rooms: list[int] = []  # ascending: the keys of `rows_with`
    rows_with: dict[int, collections.deque[int]] = {}
    rows = 0
    order = np.argsort(-lengths, kind="stable")
    for item, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        at = bisect.bisect_left(rooms, length)
        if at == len(rooms):
            row, room, rows = rows, width, rows + 1
        else:
            room = rooms[at]
            row = rows_with[room].popleft()
            if not rows_with[room]:
                del rows_with[room], rooms[at]
        places[item] = (row + 1) * width - room
        if room - length not in rows_with:
            bisect.insort(rooms, room - length)
        rows_with.setdefault(room - length, collections.deque()).append(row)
    return places


def chat_corpus(
    encoder: Encoder,
    holdout: Holdout,
    block_size: int,
    packed: bool,
    cache: TokenCache,
    first_block_size: int,
) -> Corpus:
    """Unless `packed`, each conversation has a row to itself.

    `first_block_size`, that of a run's first stage, decides what is held out.
    """
    source, width = encoder.source, block_size + 1
    cut = source.long_conversations == "cut"

    @functools.cache
    def fitted(store: TokenStore, width: int) -> tuple[np.ndarray, dict[str, int]]:
        counts = {"cut_conversations": 0, "dropped_conversations": 0}
        return _fitted(store, width, cut, counts), counts

    store, apart, bad = prepare_splits(
        encoder, holdout, cache, lambda side: len(fitted(side, first_block_size + 1)[0]) > 0
    )
    (spans, counts), (held_out, more) = fitted(store, width), fitted(apart, width)
    counts = {key: count + more[key] for key, count in counts.items()}
    if any(counts.values()):
        logger.warning(
            "%s has conversations too long for training.block_size = %d: %d are cut, %d dropped.",
            source.name,
            block_size,
            *counts.values(),
        )
    if not len(spans if source.train else held_out):
        fitting = f" within training.block_size = {block_size}" if any(counts.values()) else ""
        raise InputError(f"dataset: {source.name} holds no assistant's reply{fitting}.")
    documents = len(spans) + len(held_out)
    if holdout.by == "tail" and not source.validation:
        if holdout.ratio < 1 and not np.array_equal(
            spans[:, 0], fitted(store, first_block_size + 1)[0][:, 0]
        ):
            raise InputError(
                f"block_size = {block_size} keeps other conversations of {source.name}, and so "
                'would move the tail that dataset.split_by = "tail" holds out.'
            )
        apart, (spans, held_out) = (
            store,
            np.split(spans, [max(1, math.floor(holdout.ratio * documents))]),
        )

    def rows(store: TokenStore, spans: np.ndarray) -> PackedRows:
        places = best_fit(spans[:, 1], width) if packed else np.arange(len(spans)) * width
        return PackedRows(store, spans, places, width)

    train, rest = rows(store, spans), rows(apart, held_out)
    return Corpus(
        TokenSpan(train, train.span),
        TokenSpan(rest, rest.span) if len(rest) else None,
        digest(store.fingerprint, len(spans), train.real_tokens, train.span.segments),
        summarize(documents, train.real_tokens, rest.real_tokens, bad) | counts,
        train.span.segments * block_size,
    )


def _fitted(store: TokenStore, width: int, cut: bool, counts: dict[str, int]) -> np.ndarray:
    """The spans that go into rows. One that a cut would leave without a target is dropped."""
    offsets = store.document_starts()
    lengths = np.diff(offsets, append=len(store))
    kept = lengths <= width
    for index in np.flatnonzero(~kept).tolist():
        kept[index] = cut and store.gather(offsets[index : index + 1], width)[2].any()
        counts["cut_conversations" if kept[index] else "dropped_conversations"] += 1
    return np.stack([offsets, np.minimum(lengths, width)], axis=1)[kept]
