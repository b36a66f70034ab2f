"""The token store: one long sequence of ids, cut into shards that are read as rows need them.

Shards may differ in length, and a document may run on into the next one.
"""

import collections
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from ultrajax.data.cache import digest
from ultrajax.data.checksums import BLOCK_TOKENS, block_count
from ultrajax.data.sequence import TokenSequence
from ultrajax.data.shard_reader import ShardReader
from ultrajax.data.shards import Shard, Tokens
from ultrajax.data.store_part import StorePart, TokenCache, Writer
from ultrajax.errors import failure
from ultrajax.loggers import run_threads

_MAPPED_SHARDS = 64  # each mapping holds a file descriptor
_PARALLEL_REQUESTS = 64


class TokenStore(TokenSequence):
    """Finished parts, read as one. `counts` sums what their writers counted."""

    def __init__(self, parts: Sequence[StorePart], held_out: bool = False) -> None:
        @functools.lru_cache(_MAPPED_SHARDS)
        def mapper(shard: Shard, folder: Path, version: int) -> Tokens:
            return shard.map(folder)

        self._parts = parts
        self._readers = [
            ShardReader(part, shard, mapper)
            for part in parts
            for shard in (part.contents.held_out if held_out else part.contents.shards)
        ]
        shards = [reader.shard for reader in self._readers]
        self._bounds = np.cumsum([0, *(shard.tokens for shard in shards)], dtype=np.int64)
        self.documents = sum(shard.documents for shard in shards)
        self.fingerprint = digest([shard.digest for shard in shards])
        self.bad_records = [fault for part in parts for fault in part.contents.bad_records]
        self.counts: collections.Counter[str] = collections.Counter()
        for part in parts:
            self.counts.update(part.contents.counts)

    @classmethod
    def cached(cls, cache: TokenCache, writers: Sequence[tuple[object, Writer]]) -> Self:
        """The parts that the keys name, joined. A writer is called if its part is missing.

        A key is a JSON value that holds everything that determines the part's tokens.
        """
        parts = [StorePart(cache, key, write) for key, write in writers]
        group = cache.process_group
        for part in parts[group.rank :: group.size]:
            part.fill(wait=False)  # unless a process of another run is filling it
        group.gather("prepared")
        for part in parts:
            part.fill(wait=True)
        return cls(parts)

    def held_out(self) -> "TokenStore":
        """The documents that were set apart as the parts were written."""
        return TokenStore(self._parts, held_out=True)

    def document_start(self, document: int) -> int:
        """Where a document begins; the end of the sequence for one beyond the last."""
        for bound, reader in zip(self._bounds, self._readers, strict=False):
            if document < reader.shard.documents:
                return int(bound + reader.starts()[document])
            document -= reader.shard.documents
        return len(self)

    def document_starts(self) -> np.ndarray:
        """int64[documents]."""
        pairs = zip(self._bounds, self._readers, strict=False)
        return np.concatenate([np.empty(0, np.int64), *(at + each.starts() for at, each in pairs)])

    def common_document_length(self) -> int | None:
        """The length of the documents, if they all have the same."""
        length = self.document_start(1)
        if length * self.documents != len(self):
            return None
        return length if (np.diff(self.document_starts()) == length).all() else None

    def _covering(self, offsets: np.ndarray, width: int) -> list[tuple[int, Tokens]]:
        try:
            return list(self._verified(offsets, width))
        except OSError as error:
            raise failure(f"Cannot read the prepared tokens: {error}", error) from error

    def _verified(self, offsets: np.ndarray, width: int) -> Iterator[tuple[int, Tokens]]:
        # Rows are drawn from all over the store, so a shard that finds no room on this machine
        # would push out another at every step. Only the blocks that its rows need are fetched.
        remote: list[tuple[int, ShardReader, int]] = []
        probes = np.append(np.arange(0, width, BLOCK_TOKENS), width - 1)  # a token of each block
        for index in self._touched(offsets, width):
            reader, begin = self._readers[index], int(self._bounds[index])
            own = offsets[(offsets + width > begin) & (offsets < self._bounds[index + 1])] - begin
            blocks = ((own[:, None] + probes) // BLOCK_TOKENS).clip(
                0, block_count(reader.shard) - 1
            )
            if reader.is_local():
                yield begin, reader.mapped(blocks)
            else:
                remote += [(begin, reader, block) for block in np.unique(blocks).tolist()]
        if remote:
            with run_threads(_PARALLEL_REQUESTS, "ultrajax-blocks") as pool:
                yield from pool.map(_fetched, *zip(*remote, strict=True))


def _fetched(begin: int, reader: ShardReader, block: int) -> tuple[int, Tokens]:
    return begin + block * BLOCK_TOKENS, reader.block(block)
