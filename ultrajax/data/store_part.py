"""One folder of the token store: writing it, keeping it in a bucket, and mending it.

A folder of shards becomes a part of a store when its `manifest.json` appears, which comes last.
"""

import contextlib
import dataclasses
import json
import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ultrajax import buckets, files
from ultrajax.data import mirror
from ultrajax.data.cache import digest, mirror_root, mirror_url, save
from ultrajax.data.checksums import block_count, compute_checksums
from ultrajax.data.shards import Shard
from ultrajax.errors import UltrajaxError
from ultrajax.parallel.process_group import SINGLE_PROCESS, ProcessGroup

logger = logging.getLogger(__name__)

# Raise it when the layout changes, or when the same source would now give other tokens.
FORMAT_VERSION = 1
_MANIFEST = "manifest.json"


class Contents(NamedTuple):
    """What was written into a part's folder."""

    shards: Sequence[Shard]
    counts: Mapping[str, int]
    held_out: Sequence[Shard] = ()
    bad_records: Sequence[str] = ()


Writer = Callable[[Path], Contents]


@dataclasses.dataclass
class TokenCache:
    """Where token stores are kept."""

    folder: Path
    process_group: ProcessGroup = SINGLE_PROCESS  # whose processes divide the writing
    max_local_bytes: float = math.inf  # of the shards that this machine copies from buckets
    # "repository@revision" -> the commit at which a Hub dataset is read. Opening one adds it.
    hub_commits: dict[str, str] = dataclasses.field(default_factory=dict)
    _least_refused: float = math.inf

    def has_room(self, size: int) -> bool:
        if size < self._least_refused and _local_bytes() + size > self.max_local_bytes:
            self._least_refused = size  # nothing is evicted, so there is no need to look again
        return size < self._least_refused


class StorePart:
    contents: Contents

    def __init__(self, cache: TokenCache, key: object, write: Writer) -> None:
        """`key` is a JSON value that holds everything that determines what `write` writes."""
        self.folder = cache.folder.absolute() / "prepared" / digest(FORMAT_VERSION, key)
        self.url = mirror_url(self.folder)
        self._cache, self._writer = cache, write

    def fill(self, wait: bool) -> None:
        """Writes it, unless it is there or, without `wait`, another process is writing it."""
        if hasattr(self, "contents") or self._load():
            return
        with self._locked(wait) as is_free:
            if not is_free or self._load():
                return
            if self._load_local():  # the bucket lacks what this machine has
                self._upload()
                return
            if (self.folder / _MANIFEST).exists():
                logger.warning(
                    "The tokens in %s are incomplete; preparing them again.", self.folder
                )
            self._write()

    def checksums(self, shard: Shard) -> np.ndarray | None:
        """None if they are missing, as in a store from before there were any."""
        content = mirror.fetch(self._checksums_path(shard)) or b""
        is_whole = len(content) == 8 * (block_count(shard) + 1)
        return np.frombuffer(content, "<u4").reshape(-1, 2) if is_whole else None

    def copy_here(self, shard: Shard) -> None:
        """Fetches a shard from the bucket, if this machine has room for it."""
        if self.url is None or shard.is_in(self.folder):
            return
        with files.locked(mirror_root(), wait=True):  # one at a time, or several would see room
            if not shard.is_in(self.folder) and self._cache.has_room(shard.bytes):
                logger.info("Fetching the tokens in %s/%s", self.url, shard.name)
                with self._locked(wait=True), self._scratch() as scratch:
                    self._download(shard, scratch)
                    self._move_in(scratch)

    def mend(self, shard: Shard) -> np.ndarray:
        """Checks a whole shard, and prepares it again if it is damaged. Gives its checksums."""
        if shard.is_intact_in(self.folder):  # needs no lock, which a read-only cache cannot give
            return self._save_checksums(shard, self.folder)
        with self._locked(wait=True):
            if shard.is_intact_in(self.folder):  # another process has mended it
                return self._save_checksums(shard, self.folder)
            if self.url:
                was_here = shard.is_in(self.folder)
                with self._scratch() as scratch:
                    self._download(shard, scratch)
                    if shard.is_intact_in(scratch):
                        table = self._save_checksums(shard, scratch)
                        if was_here:
                            self._move_in(scratch)
                        return table
            place, before = self.url or self.folder, self.contents
            logger.warning("The tokens in %s are damaged; preparing them again.", place)
            tables = self._write()
        if _shards(before) != _shards(self.contents):
            raise UltrajaxError(f"The tokens in {place} came out differently. Start again.")
        return tables[shard]

    def _load(self) -> bool:
        if self.url is None:
            return self._load_local()
        contents = _parse_manifest(buckets.read(f"{self.url}/{_MANIFEST}"))
        if contents is not None:
            mirror_root().mkdir(parents=True, exist_ok=True)
            self.contents = contents
        return contents is not None

    def _load_local(self) -> bool:
        path = self.folder / _MANIFEST
        contents = _parse_manifest(path.read_bytes() if path.exists() else None)
        if contents is None or not all(shard.is_in(self.folder) for shard in _shards(contents)):
            return False
        self.contents = contents
        return True

    def _write(self) -> dict[Shard, np.ndarray]:
        """Files are replaced and never rewritten, since other processes may have mapped them."""
        for killed in self.folder.parent.glob(f"{self.folder.name}.*{files.PARTIAL_SUFFIX}"):
            shutil.rmtree(killed, ignore_errors=True)
        with self._scratch() as scratch:
            contents = self._writer(scratch)
            tables = {shard: self._save_checksums(shard, scratch) for shard in _shards(contents)}
            new = [shard for shard in tables if not shard.is_in(self.folder)]
            self._move_in(scratch)
        save(self.folder / _MANIFEST, _manifest(contents))
        self.contents = contents
        if self.url:
            self._upload()
            if _local_bytes() > self._cache.max_local_bytes:
                for name in [_MANIFEST, *(name for shard in new for name, _, _ in shard.arrays)]:
                    (self.folder / name).unlink()
        return tables

    def _upload(self) -> None:
        names = [name for shard in _shards(self.contents) for name, _, _ in shard.arrays]
        for name in [*names, _MANIFEST]:
            buckets.upload(self.folder / name, f"{self.url}/{name}")

    def _download(self, shard: Shard, folder: Path) -> None:
        with contextlib.suppress(FileNotFoundError):  # that is damage, and found as such
            for name, _, _ in shard.arrays:
                buckets.download(f"{self.url}/{name}", folder / name)

    def _move_in(self, scratch: Path) -> None:
        self.folder.mkdir(exist_ok=True)
        for path in list(scratch.iterdir()):
            files.sync(path)
            path.replace(self.folder / path.name)

    def _save_checksums(self, shard: Shard, folder: Path) -> np.ndarray:
        table = compute_checksums(shard, folder)
        with contextlib.suppress(OSError):  # they can be computed again, as from a read-only cache
            mirror.publish(self._checksums_path(shard), table.tobytes())
        return table

    def _checksums_path(self, shard: Shard) -> Path:
        return self._cache.folder / "checksums" / shard.digest

    @contextlib.contextmanager
    def _locked(self, wait: bool) -> Iterator[bool]:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with files.locked(self.folder.with_suffix(".lock"), wait=wait) as is_free:
            yield is_free

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        suffix, prefix = files.PARTIAL_SUFFIX, f"{self.folder.name}."
        with tempfile.TemporaryDirectory(suffix, prefix, self.folder.parent) as scratch:
            yield Path(scratch)


def _local_bytes() -> int:
    size = 0
    for path in mirror_root().rglob("prepared/*/*"):
        with contextlib.suppress(FileNotFoundError):  # another process has just moved it
            size += path.stat().st_size
    return size


def _shards(contents: Contents) -> list[Shard]:
    return [*contents.shards, *contents.held_out]


def _manifest(contents: Contents) -> bytes:
    manifest = {"version": FORMAT_VERSION, **contents._asdict()}
    for key in ("shards", "held_out"):
        manifest[key] = [*map(dataclasses.asdict, getattr(contents, key))]
    return json.dumps(manifest | {"checksum": digest(manifest)}, indent=1).encode()


def _parse_manifest(text: bytes | None) -> Contents | None:
    """None if it is missing or damaged. The first manifests had only `shards` and `counts`."""
    try:
        manifest = json.loads(text or b"")
        checksum = manifest.pop("checksum", None)
        if manifest.pop("version") != FORMAT_VERSION:
            return None
        if checksum not in (None, digest(manifest | {"version": FORMAT_VERSION})):
            return None
        for key in ("shards", "held_out"):
            manifest[key] = [Shard(**entry) for entry in manifest.get(key, [])]
        return Contents(**manifest)
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
