"""Which documents of a source are held out for validation, when it names no files for that.

A document is held out if the seeded hash of its text reaches a threshold. So the held-out ones are
spread over the corpus, copies of a document stay together, and neither the tokenizer nor streaming
changes the choice. Stored runs rely on all this, so it must not change.
"""

import dataclasses
import functools
import itertools
import json
import math
import re
import zlib
from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ultrajax.data.cache import digest
from ultrajax.data.documents import Pieces, Source, SourceFile
from ultrajax.data.mirror import fetch_or_make
from ultrajax.data.store_part import TokenCache

_FEW_TEXTS = 10
_ENOUGH_HELD_OUT = 25  # documents: from there on, chance comes near enough to the ratio
_MOST_COUNTED = 100_000
_SEPARATOR = re.compile(r"[^\s,]{0,64}[\s,]")


class Holdout(NamedTuple):
    """The keys `train_split_ratio`, `split_by` and `split_seed`."""

    ratio: float
    by: str
    seed: int
    shared: str | None = None
    """`texts` or `documents`, if another source has some of them and must divide them alike."""


def with_holdout(source: Source, holdout: Holdout, cache: TokenCache) -> Source:
    """`source` with validation files, or with pieces that are marked, or else as it is."""
    if source.validation or holdout.ratio == 1 or holdout.by == "tail":
        return source
    if is_few_texts(source) and holdout.shared != "documents":
        files = source.train[: source.max_records]
        if len(files) == 1 and not (source.streaming or holdout.shared):
            return source  # its tokens are cut
        heads, tails = zip(*(_head_and_tail(file, holdout.ratio) for file in files), strict=True)
        return dataclasses.replace(source, train=heads, validation=tails)

    def choose() -> int | None:
        make = functools.partial(_threshold, source, holdout)
        if source.streaming:
            return make()
        note = cache.folder / "thresholds" / digest(source.key, *holdout)
        return json.loads(fetch_or_make(note, lambda: json.dumps(make()).encode()))  # type: ignore[no-any-return]

    threshold = cache.process_group.broadcast("threshold", choose)
    if threshold is None:
        return source
    marked = [_marked(file, holdout.seed, threshold) for file in source.train]
    return dataclasses.replace(source, train=marked, marks_held_out=True)


def is_few_texts(source: Source) -> bool:
    files = source.train[: source.max_records]
    return len(files) < _FEW_TEXTS and all(file.is_continuous for file in files)


def content_bytes(content: str | np.ndarray) -> bytes:
    if isinstance(content, str):
        return content.encode(errors="surrogatepass")
    # Objects are ids of over 64 bits, which are refused later.
    return b"" if content.dtype == object else content.astype("<i8").tobytes()


def with_last_file_held_out(source: Source, ratio: float) -> Source:
    """What `split_by = "tail"` means for a stream, whose length is not known."""
    if source.validation or ratio == 1:
        return source
    *train, last = source.train
    if train:
        return dataclasses.replace(source, train=train, validation=[last])
    train, validation = ([_evenly_spaced(last, ratio, training)] for training in (True, False))
    return dataclasses.replace(source, train=train, validation=validation)


def _threshold(source: Source, holdout: Holdout) -> int | None:
    """For a small corpus, the one that holds out the very share. None if no hash can divide it."""
    if holdout.shared:
        return int(holdout.ratio * 2**64)
    enough = min(math.ceil(_ENOUGH_HELD_OUT / (1 - holdout.ratio)), _MOST_COUNTED)
    with closing(_hashes(source, _hasher(holdout.seed))) as found:
        hashes = sorted(itertools.islice(found, min(enough, source.max_records or enough)))
    if len(hashes) == enough:
        return int(holdout.ratio * 2**64)
    trained = max(1, math.floor(holdout.ratio * len(hashes)))
    return next((value for value in hashes[trained:] if value > hashes[0]), None)


def _hashes(
    source: Source, hash_of: Callable[[str | np.ndarray], int]
) -> Generator[int, None, None]:
    for file in source.train:
        if file.is_continuous:
            yield hash_of(file.content_key)
            continue
        with closing(source.pieces([file])) as pieces:
            yield from (hash_of(piece.hashed) for piece in pieces if piece.completes_document)


def _hasher(seed: int) -> Callable[[str | np.ndarray], int]:
    """64 bits: a CRC of the content, spread by a multiplier that the seed chooses."""
    multiplier, offset = divmod(int(digest("held out", seed), 16), 2**64)
    multiplier |= 1

    def hash_of(content: str | np.ndarray) -> int:
        return (zlib.crc32(content_bytes(content)) * multiplier + offset) & (2**64 - 1)

    return hash_of


def _marked(file: SourceFile, seed: int, threshold: int) -> SourceFile:
    def pieces(skip: int) -> Pieces:
        hash_of = _hasher(seed)
        with closing(file.pieces(skip)) as own:
            for piece in own:
                content = file.content_key if file.is_continuous else piece.hashed
                is_held_out = len(content) and hash_of(content) >= threshold
                yield piece._replace(held_out=True) if is_held_out else piece

    return file._replace(key=digest(file.key, seed, threshold), pieces=pieces)


def _head_and_tail(file: SourceFile, ratio: float) -> tuple[SourceFile, SourceFile]:
    """A continuous text as two, cut at the end of a word."""

    @functools.cache
    def head_length() -> int:
        with closing(file.pieces(0)) as pieces:
            return int(ratio * sum(len(piece.content) for piece in pieces))

    def sides() -> Pieces:
        left: int | None = head_length()
        with closing(file.pieces(0)) as pieces:
            for piece in pieces:
                text = str(piece.content)
                if left is None:
                    yield piece._replace(held_out=True)
                    continue
                word = _SEPARATOR.match(text, left)
                if (cut := word.end() if word else left) >= len(text):
                    left = max(0, left - len(text))
                    yield piece
                    continue
                line, left = piece.number + text.count("\n", 0, cut), None
                yield piece._replace(content=text[:cut], ends=True)
                yield piece._replace(content=text[cut:], number=line, begins=True, held_out=True)

    def side(is_tail: bool) -> SourceFile:
        def pieces(skip: int) -> Pieces:
            with closing(sides()) as both:
                own = (p._replace(held_out=False) for p in both if p.held_out == is_tail)
                yield from itertools.islice(own, skip, None)

        return file._replace(key=digest(file.key, "tail", ratio, is_tail), pieces=pieces)

    return side(False), side(True)


def _evenly_spaced(file: SourceFile, ratio: float, training: bool) -> SourceFile:
    def pieces(skip: int) -> Pieces:
        with closing(file.pieces(0)) as all_pieces:
            own = (
                piece
                for index, piece in enumerate(all_pieces)
                if (math.ceil((index + 1) * ratio) > math.ceil(index * ratio)) == training
            )
            yield from itertools.islice(own, skip, None)

    former = file.former
    if former is not None:
        key = former.stream_key
        former = former._replace(stream_key=lambda: digest(key(), ratio, training))
    return file._replace(key=digest(file.key, ratio, training), pieces=pieces, former=former)
