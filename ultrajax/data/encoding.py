"""Pieces to tokens: on several threads, in order, and with little in memory at a time."""

import collections
import dataclasses
import operator
import os
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from ultrajax.data.chat.format import ChatFormat
from ultrajax.data.chat.task_records import encode_pair
from ultrajax.data.documents import Piece, Source
from ultrajax.data.shards import Tokens
from ultrajax.data.tokenizers.base import Tokenizer, UnencodableText
from ultrajax.errors import InputError
from ultrajax.loggers import run_threads

_GROUP_CHARACTERS = 1 << 18
_GROUP_PIECES = 1 << 11


class Encoded(NamedTuple):
    """Some consecutive pieces."""

    tokens: Tokens
    lengths: np.ndarray  # int64[pieces]: the tokens of each, with its EOS; 0 if it was skipped
    held_out: np.ndarray  # bool[pieces]
    faults: dict[int, str]  # of the malformed ones, by index

    @property
    def skipped(self) -> int:
        """The pieces that are empty or too short."""
        return int(np.count_nonzero(self.lengths == 0)) - len(self.faults)


@dataclasses.dataclass(frozen=True)
class Encoder:
    source: Source
    tokenizer: Tokenizer
    workers: int | None
    chat: ChatFormat | None = None  # if the source holds conversations

    @property
    def key(self) -> list[object]:
        """With the files' keys, everything that determines the tokens."""
        source = self.source
        key = [self.tokenizer.fingerprint, self._eos_id, source.min_tokens, source.max_records]
        if self.chat:
            return [*key, self.chat.key]
        prefixes = {"bos": self._prefix_ids, "space": self.tokenizer.adds_prefix_space}
        return [*key, prefixes] if any(prefixes.values()) else [*key]

    @property
    def _prefix_ids(self) -> list[int]:
        return [] if self.chat else self.tokenizer.prefix_ids  # a chat template writes its own

    @property
    def threads(self) -> int:
        return _cores() if self.workers is None else max(1, self.workers)

    @property
    def _eos_id(self) -> int | None:
        return self.tokenizer.eos_id if self.source.append_eos else None

    def encode(self, pieces: Iterable[Piece]) -> Generator[Encoded, None, None]:
        threads = self.threads
        pending: collections.deque[Future[Encoded]] = collections.deque()
        pool = run_threads(threads, "ultrajax-tokenizer")
        try:
            for group in _groups(pieces):
                pending.append(pool.submit(self._encode_group, group))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _encode_group(self, group: list[Piece]) -> Encoded:
        try:
            return self._encode_all(group)
        except InputError:
            if not self.source.skip_bad_records:
                raise
            return self._encode_all([*map(self._or_fault, group)])

    def _or_fault(self, piece: Piece) -> Piece:
        """A record that cannot be encoded is a bad record. A slice of a text cannot be skipped."""
        try:
            self._encode_all([piece])
        except InputError as error:
            if not (piece.begins and piece.ends):
                raise
            return Piece("", piece.origin, piece.number, fault=str(error))
        return piece

    def _encode_all(self, group: list[Piece]) -> Encoded:
        group = [*map(self._rendered, group)] if self.chat or self.source.holds_pairs else group
        encoded = self._ids(group)
        sizes = np.fromiter(map(len, encoded), np.int64, len(group))
        begins, ends, held_out = (
            np.fromiter(map(operator.attrgetter(flag), group), bool, len(group))
            for flag in ("begins", "ends", "held_out")
        )
        kept = (sizes >= self.source.min_tokens) | ~(begins & ends)
        for index in np.flatnonzero(begins & kept).tolist() if self._prefix_ids else ():
            if encoded[index][:1].tolist() != self._prefix_ids:  # token ids may bring it
                encoded[index] = np.append(np.int32(self._prefix_ids[0]), encoded[index])
                sizes[index] += 1
        sizes *= kept
        ended = ends & kept & (self._eos_id is not None)
        narrow = (
            np.uint16 if self.tokenizer.vocab_size <= 1 << 16 else np.int32
        )  # as they are stored
        eos = np.array([self._eos_id or 0], narrow)
        parts = [eos[:0]]
        for own, size, has_eos in zip(encoded, sizes.tolist(), ended.tolist(), strict=True):
            if size:
                parts.append(own)
            if has_eos:
                parts.append(eos)
        mask = None
        if any(piece.mask is not None for piece in group):
            chosen, cuts = np.flatnonzero(sizes).tolist(), np.cumsum(sizes)[ended]
            masks = [(group[index].mask, sizes[index]) for index in chosen]
            filled = [np.ones(size, bool) if own is None else own for own, size in masks]
            mask = np.concatenate([np.empty(0, bool), *filled])
            mask = np.insert(mask, cuts, mask[cuts - 1])  # EOS counts if the last token does
        lengths = sizes + ended
        offsets = np.cumsum(lengths) - lengths
        starts = offsets[begins & (lengths > 0)]
        if self.source.holds_pairs:
            seconds = [
                at + p.second_start for at, p in zip(offsets, group, strict=True) if p.second_start
            ]
            starts = np.sort(np.append(starts, np.array(seconds, starts.dtype)))
        tokens = Tokens(np.concatenate(parts), starts, mask)
        faults = {index: piece.fault for index, piece in enumerate(group) if piece.fault}
        return Encoded(tokens, lengths, held_out, faults)

    def _rendered(self, piece: Piece) -> Piece:
        try:
            if piece.task_record:
                sides = encode_pair(piece.task_record, piece.tools, self.tokenizer, self.chat)
                ids, mask = map(np.concatenate, zip(*sides, strict=True))
                return piece._replace(content=ids, mask=mask, second_start=len(sides[0][0]))
            if self.chat is None or piece.messages is None:
                return piece
            ids, mask = self.chat.example(piece.messages, piece.tools)
        except InputError as error:
            raise InputError(f"{piece.origin} {piece.number}: {error}") from error
        return piece._replace(content=ids, mask=mask)

    def _ids(self, group: list[Piece]) -> list[np.ndarray]:
        def encode(tokenizer: Tokenizer, begins: bool) -> Iterator[np.ndarray]:
            texts = [p.content for p in group if isinstance(p.content, str) and p.begins == begins]
            return iter(tokenizer.encode_batch(texts))

        try:
            first, later = (
                encode(self.tokenizer, True),
                encode(self.tokenizer.without_prefix_space, False),
            )
        except UnencodableText as error:
            piece = next(p for p in group if isinstance(p.content, str) and p.content == error.text)
            number = piece.number + piece.verbatim * error.text.count("\n", 0, error.offset)
            raise InputError(f"{piece.origin} {number}: {error}") from error
        return [
            next(first if piece.begins else later)
            if isinstance(piece.content, str)
            else self._checked(piece.content, piece)
            for piece in group
        ]

    def _checked(self, ids: np.ndarray, piece: Piece) -> np.ndarray:
        size = self.tokenizer.vocab_size
        if len(outside := ids[(ids < 0) | (ids >= size)]):
            raise InputError(
                f"{piece.origin} {piece.number}: id {outside[0]} is outside the vocabulary"
                f" (vocab_size = {size})."
            )
        return ids.astype(np.int32)


def _groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """Enough for a thread to be worth waking."""
    group: list[Piece] = []
    size = 0
    for piece in pieces:
        group.append(piece)
        size += len(piece.content)
        if size >= _GROUP_CHARACTERS or len(group) >= _GROUP_PIECES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _cores() -> int:
    allowed = getattr(os, "sched_getaffinity", None)  # a cluster's job may own only a few
    return min(len(allowed(0)) if allowed else os.cpu_count() or 1, 32)
