"""The folder of arrays that Orbax writes: naming it so that Orbax copes, and checking it opens."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from ultrajax import buckets
from ultrajax.runs.checksums import ARRAYS

# Each of TensorStore's threads leaves a few chunks with malloc, which an export's peak includes.
CHUNK_BYTES = 2**23

_INDEX = "manifest.ocdbt"  # Joins what each process wrote into one store.
_PLAIN = re.compile(r"(?!.*\.__lock)[\w/ .,=+@~-]*", re.ASCII)


@contextlib.contextmanager
def plainly_named(checkpoint: epath.Path) -> Iterator[epath.Path]:
    """The folder of a checkpoint's arrays, through a symbolic link if its path is unusual.

    Orbax takes a path for a glob pattern and rewrites `gs:/` in it. TensorStore needs UTF-8, and
    keeps the ending `.__lock` for itself.
    """
    if buckets.is_url(checkpoint) or _PLAIN.fullmatch(str(checkpoint)):
        yield checkpoint / ARRAYS
        return
    with _scratch_folder() as scratch:
        os.symlink(checkpoint, scratch / "checkpoint")
        yield scratch / "checkpoint" / ARRAYS


@contextlib.contextmanager
def readable(checkpoint: epath.Path) -> Iterator[epath.Path]:
    """A folder from which Orbax can restore the checkpoint's arrays.

    Format 1 has no index if the run's path held a square bracket. All the data is there, so the
    index is built in a scratch folder of links, which leaves the checkpoint as it is.
    """
    if buckets.is_url(checkpoint) or (checkpoint / ARRAYS / _INDEX).exists():
        with plainly_named(checkpoint) as folder:
            yield folder
        return
    import orbax.checkpoint as ocp

    with _scratch_folder() as scratch:
        for entry in (checkpoint / ARRAYS).iterdir():
            os.symlink(entry, scratch / entry.name)
        with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
            handler.finalize(scratch)
        yield scratch


def key_value_store(folder: epath.Path, array: str = "") -> dict[str, Any]:
    """TensorStore's spec for the keys of a folder of arrays, or of one of them."""
    base = f"{folder}/" if buckets.is_url(folder) else {"driver": "file", "path": f"{folder}/"}
    return {"driver": "ocdbt", "base": base, "path": array and f"{array}/"}


def save_arguments(name: str, array: Any) -> Any:
    """Large weights are stored in chunks of one layer at most, since a chunk is read whole."""
    import orbax.checkpoint as ocp

    if "params/" not in name or array.size * array.dtype.itemsize <= CHUNK_BYTES:
        return ocp.SaveArgs()
    return ocp.SaveArgs(chunk_byte_size=CHUNK_BYTES, shard_axes=tuple(range(array.ndim - 2)))


def require_openable(folder: epath.Path, arrays: Mapping[str, Mapping[str, Any]]) -> None:
    """Raises unless each of a manifest's `arrays` opens whole. It reads the index, and no data."""
    import orbax.checkpoint as ocp
    import tensorstore

    shapes = {
        name: tuple(entry.get("padded_shape", entry["shape"]))
        for name, entry in arrays.items()
        if all(entry["shape"])
    }
    with contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
        found = handler.metadata(folder).tree
    for name, shape in shapes.items():
        if name not in found or tuple(found[name].shape) != shape:
            raise OSError(f"the array {name} does not open")
    if buckets.is_url(folder):
        return
    # A network disk may list a folder late, and so hide another host's shards from the index.
    store = tensorstore.KvStore.open(key_value_store(folder)).result()
    for name in shapes:
        array = tensorstore.open({"driver": "zarr"}, kvstore=store / f"{name}/", read=True).result()
        if not array.storage_statistics(query_fully_stored=True).result().fully_stored:
            raise OSError(f"a part of the array {name} is missing")


@contextlib.contextmanager
def _scratch_folder() -> Iterator[epath.Path]:
    parent = tempfile.gettempdir() if _PLAIN.fullmatch(tempfile.gettempdir()) else "/tmp"
    with tempfile.TemporaryDirectory(prefix="ultrajax-", dir=parent) as folder:
        yield epath.Path(folder)
