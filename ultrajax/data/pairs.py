"""Preference pairs as rows: the chosen side, and after it the rejected one as a new document.

So a pair is never parted, however the rows are divided between devices and micro-batches.
"""

import functools
import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ultrajax.data.cache import digest
from ultrajax.data.chat.packing import PackedRows
from ultrajax.data.corpus import Corpus, RecordPrompts, TokenSpan, prepare_splits, summarize
from ultrajax.data.encoding import Encoder
from ultrajax.data.holdout import Holdout
from ultrajax.data.store import TokenStore
from ultrajax.data.store_part import TokenCache
from ultrajax.errors import InputError

logger = logging.getLogger(__name__)

_READ_AT_ONCE = 256  # pairs


def pair_corpus(encoder: Encoder, holdout: Holdout, block_size: int, cache: TokenCache) -> Corpus:
    source, width = encoder.source, block_size + 1
    fitted = functools.cache(
        functools.partial(_fitted, width=width, cuts=source.long_conversations != "drop")
    )
    store, apart, bad = prepare_splits(encoder, holdout, cache, lambda s: len(fitted(s)[0]) > 0)
    (spans, cut), (held_out, more) = fitted(store), fitted(apart)
    pairs, cut = len(spans) + len(held_out), cut + more
    dropped = (store.documents + apart.documents) // 2 - pairs
    if cut or dropped:
        message = (
            "%s has pairs too long for training.block_size = %d, which holds both sides and the "
            "prompt of each: %d are cut, %d dropped."
        )
        logger.warning(message, source.name, block_size, cut, dropped)
    if not len(spans if source.train else held_out):
        fitting = f" within training.block_size = {block_size}" if dropped else ""
        raise InputError(f"dataset: {source.name} holds no pair of different replies{fitting}.")
    if holdout.by == "tail" and not source.validation:
        apart = store
        spans, held_out = np.split(spans, [max(1, math.floor(holdout.ratio * pairs))])
    train, rest = _rows(store, spans, width), _rows(apart, held_out, width)

    def chosen(numbers: Sequence[int]) -> tuple[TokenSpan, int]:
        rows = _rows(apart, held_out[numbers], width)
        return TokenSpan(rows, rows.span), rows.real_tokens

    return Corpus(
        TokenSpan(train, train.span),
        TokenSpan(rest, rest.span) if len(rest) else None,
        digest(store.fingerprint, len(spans), train.real_tokens),
        summarize(pairs, train.real_tokens, rest.real_tokens, bad)
        | {"cut_pairs": cut, "dropped_pairs": dropped},
        len(spans) * block_size,
        prompts=RecordPrompts(
            lambda: _prompts(store, spans), lambda: _prompts(apart, held_out), chosen
        ),
    )


def _prompts(store: TokenStore, spans: np.ndarray) -> Iterator[bytes]:
    """Two texts that differ from their start have no prompt, and the chosen one stands for it."""
    for first in range(0, len(spans), _READ_AT_ONCE):
        offsets, lengths = spans[first : first + _READ_AT_ONCE, 0].T
        ids, _, is_reply = store.gather(offsets, int(lengths.max()))
        ends = is_reply.argmax(1)
        for row, end in zip(ids, np.where(ends > 1, ends, lengths), strict=True):
            yield row[:end].tobytes()


def _fitted(store: TokenStore, width: int, cuts: bool) -> tuple[np.ndarray, int]:
    """int64[pairs, 2 sides, (offset, length)], and how many of those pairs were cut.

    Both sides are cut to one length, so that a cut favours neither. A pair is dropped if that
    leaves a side without a target, or the two alike.
    """
    offsets = store.document_starts()
    lengths = np.diff(offsets, append=len(store)).reshape(-1, 2)
    longest = np.maximum(width // 2, width - lengths.min(1, keepdims=True))
    spans = np.stack([offsets.reshape(-1, 2), np.minimum(lengths, longest)], axis=-1)
    is_long = lengths.sum(1) > width
    kept = ~is_long
    for index in np.flatnonzero(is_long & cuts).tolist():
        first, second = (store.gather(np.array([at]), size) for at, size in spans[index])
        kept[index] = first[2].any() and second[2].any() and not np.array_equal(first[0], second[0])
    return spans[kept], int((kept & is_long).sum())


def _rows(store: TokenStore, spans: np.ndarray, width: int) -> PackedRows:
    first = np.arange(len(spans)) * width
    places = np.stack([first, first + spans[:, 0, 1]], axis=1)
    return PackedRows(store, spans.reshape(-1, 2), places.ravel(), width)
