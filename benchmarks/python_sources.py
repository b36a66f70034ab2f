"""Real text with no download: the Python sources installed on this machine."""

import dataclasses
import hashlib
import os
import sysconfig
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np

from ultrajax.config.tokenizer import RustBpeConfig
from ultrajax.data.batch import Batch
from ultrajax.data.tokenizers.rust_bpe import RustBpeTokenizer, fit_merges
from ultrajax.user_cache import user_cache

TRAIN_TOKENS = 2**26  # at most; `llama124m` reads nearly as many
VALIDATION_TOKENS = 2**19
LARGEST_FILE = 2**18  # in bytes; most larger ones are generated tables
FITTED_FILES = 1500  # on which the tokenizer is fitted


@dataclasses.dataclass(frozen=True)
class Corpus:
    train: np.ndarray  # uint16[tokens]
    validation: np.ndarray  # from other files

    @classmethod
    def load(cls, vocab_size: int, roots: Sequence[Path] | None = None) -> "Corpus":
        """Distinct files, in the order of their hashes. The last id ends a file."""
        roots = roots or [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")]
        name = hashlib.sha256(repr((vocab_size, roots)).encode()).hexdigest()[:16]
        cached = user_cache() / f"python_sources_{name}.npy"
        with filelock.FileLock(f"{cached}.lock"):  # so that processes share the work
            if not cached.exists():
                np.save(partial := f"{cached}.partial.npy", _tokenized(_texts(roots), vocab_size))
                os.replace(partial, cached)
        ids = np.load(cached)
        ends = np.flatnonzero(ids == vocab_size - 1) + 1
        held_out = ends[np.searchsorted(ends, min(VALIDATION_TOKENS + 1, len(ids) // 10))]
        return cls(ids[held_out:], ids[: min(held_out, VALIDATION_TOKENS + 1)])

    def batches(self, rows: int, length: int, steps: int, seed: int) -> Iterator[Batch]:
        """No row comes twice until all have come."""
        order = np.random.default_rng(seed).permutation((len(self.train) - 1) // length)
        return (_batch(self.train, own, length) for own in np.resize(order, (steps, rows)))

    def validation_batches(self, rows: int, length: int) -> list[Batch]:
        count = (len(self.validation) - 1) // (rows * length)
        every = np.arange(count * rows).reshape(count, rows)
        return [_batch(self.validation, own, length) for own in every]


def _texts(roots: Sequence[Path]) -> list[str]:
    paths = {path for root in roots for path in root.rglob("*.py")}
    small = (path for path in paths if path.is_file() and 0 < path.stat().st_size <= LARGEST_FILE)
    distinct = {
        hashlib.sha256(content).digest(): content for content in map(Path.read_bytes, small)
    }
    return [distinct[key].decode(errors="replace") for key in sorted(distinct)]


def _tokenized(texts: Sequence[str], vocab_size: int) -> np.ndarray:
    keys = RustBpeConfig.model_validate({"mergeable_vocab_size": vocab_size - 1})
    merges = fit_merges(iter(texts[-FITTED_FILES:]), keys.mergeable_vocab_size, keys.pattern)
    tokenizer = RustBpeTokenizer.from_definition(merges, keys)
    parts, missing = [], TRAIN_TOKENS + 2 * VALIDATION_TOKENS
    with ThreadPoolExecutor() as pool:
        for ids in pool.map(tokenizer.encode, texts):
            parts.append(np.append(ids, vocab_size - 1).astype(np.uint16))
            if (missing := missing - len(parts[-1])) <= 0:
                pool.shutdown(cancel_futures=True)
                break
    return np.concatenate(parts)


def _batch(ids: np.ndarray, rows: np.ndarray, length: int) -> Batch:
    tokens = ids[rows[:, None] * length + np.arange(length + 1)].astype(np.int32)
    shape = len(rows), length
    weights, starts = np.ones(shape, np.float32), np.zeros(shape, bool)
    return Batch(tokens[:, :-1], tokens[:, 1:], weights, starts, np.ones(len(rows), bool))
