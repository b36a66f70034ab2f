"""A checkpoint's arrays a slice at a time, for models that host memory cannot hold.

Orbax moves whole arrays only, so these go straight to the TensorStore arrays that it keeps.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from etils import epath

from ultrajax import buckets
from ultrajax.errors import UltrajaxError
from ultrajax.runs import retention
from ultrajax.runs.arrays import (
    CHUNK_BYTES,
    key_value_store,
    plainly_named,
    readable,
    require_openable,
)
from ultrajax.runs.checksums import sync_and_checksum
from ultrajax.runs.lookup import CheckpointRef
from ultrajax.runs.manifest import Manifest, read_manifest, require_present
from ultrajax.runs.orbax_noise import cause_of

_BLOCK_SIZE = CHUNK_BYTES // 4  # elements


def blocks(shape: tuple[int, ...]) -> list[Any]:
    """Indices that cut an array into a few megabytes each, along its first axis."""
    if not shape:
        return [...]
    count = min(math.ceil(math.prod(shape) / _BLOCK_SIZE), shape[0])
    rows = math.ceil(shape[0] / max(count, 1))
    return [slice(first, min(first + rows, shape[0])) for first in range(0, shape[0], rows or 1)]


def tiles(array: Any) -> Iterator[Any]:
    """As `blocks`. A stored array is gone through chunk by chunk, so that each is read once."""
    if not (array.shape and hasattr(array, "chunk_layout")):
        yield from blocks(array.shape)
        return
    spans = (
        [slice(first, min(first + step, size)) for first in range(0, size, step)]
        for size, step in zip(array.shape, array.chunk_layout.read_chunk.shape, strict=True)
    )
    for rows, *others in itertools.product(*spans):
        for block in blocks(tuple(span.stop - span.start for span in (rows, *others))):
            yield slice(rows.start + block.start, rows.start + block.stop), *others


@contextlib.contextmanager
def stored_arrays(
    checkpoint: CheckpointRef, names: Mapping[str, str]
) -> Iterator[Mapping[str, Any]]:
    """`names` gives each array's name in the checkpoint. `np.asarray` of a slice reads it."""
    with contextlib.ExitStack() as folders:
        places: dict[str, Any] = {}
        for part in filter(None, (checkpoint, checkpoint.frozen)):
            folder = folders.enter_context(readable(part.path))
            entries = read_manifest(part.path).arrays
            places |= {name: (folder, name, entry) for name, entry in entries.items()}
        try:
            yield _StoredArrays({name: places[stored] for name, stored in names.items()})
        except ValueError as error:  # as TensorStore reports every failure
            require_present(checkpoint.path)
            if not buckets.is_url(checkpoint.path):
                raise
            message = f"Cannot read the checkpoint {checkpoint.path}: {cause_of(error)}."
            raise UltrajaxError(message) from error


class _StoredArrays(Mapping[str, Any]):
    def __init__(self, places: Mapping[str, tuple[epath.Path, str, Mapping[str, Any]]]) -> None:
        """Each array's folder, its name there, and its entry in the manifest."""
        self._places = places

    def __getitem__(self, name: str) -> Any:
        """It keeps its last chunk for the next slice, so drop it after use."""
        import tensorstore

        folder, stored, entry = self._places[name]
        if not all(entry["shape"]):  # Orbax stores no array that has no elements.
            return np.zeros(entry["shape"], entry["dtype"])
        store = key_value_store(folder, stored)
        array = tensorstore.open({"driver": "zarr", "kvstore": store}, read=True).result()
        chunk: Any = array.chunk_layout.read_chunk.shape or ()
        limit = math.prod(chunk) * array.dtype.numpy_dtype.itemsize * 3 // 2  # room for one
        spec = {
            "driver": "zarr",
            "kvstore": store,
            "context": {"cache_pool": {"total_bytes_limit": limit}},
        }
        # FSDP may have padded it.
        return tensorstore.open(spec, read=True).result()[*map(slice, entry["shape"])]

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class SliceWriter:
    """Every index of an array must be given once, all of one length."""

    def __init__(self, folder: epath.Path, like: Mapping[str, Any]) -> None:
        self._folder, self._like = folder, like
        self._arrays: dict[str, Any] = {}

    def write(self, name: str, index: tuple[int, ...], values: np.ndarray) -> None:
        """Sets array[index]. Where `values` is smaller, zeros pad it."""
        like = self._like[name]
        if not like.size:
            return
        shape = like.shape[len(index) :]
        parts = blocks(shape)
        if name not in self._arrays:
            # A chunk for each block: one that is written twice would stay on the disk twice.
            chunk = [*[1] * len(index), *([parts[0].stop, *shape[1:]] if shape else [])]
            self._arrays[name] = self._created(name, chunk)
        for rows in parts:
            target, given = self._arrays[name][index][rows], values[rows]
            block: Any = np.zeros(target.shape, like.dtype)
            block[*map(slice, given.shape), ...] = given
            try:
                target.write(block).result()
            except ValueError as error:  # as TensorStore reports a full disk
                raise OSError(cause_of(error)) from error

    def _created(self, name: str, chunk: list[int]) -> Any:
        import tensorstore

        like = self._like[name]
        spec = {
            "driver": "zarr",
            "kvstore": key_value_store(self._folder, name),
            "metadata": {"chunks": chunk, "compressor": None},
            "store_data_equal_to_fill_value": True,
        }
        options = {
            "shape": like.shape,
            "dtype": like.dtype,
            "create": True,
            "delete_existing": True,
        }
        return tensorstore.open(spec, **options).result()


@contextlib.contextmanager
def new_checkpoint(path: epath.Path, like: Mapping[str, Any]) -> Iterator[SliceWriter]:
    """Step 0 on a local disk, with arrays of these shapes and types. It is published at the end."""
    import orbax.checkpoint as ocp

    staging = retention.staging_path(path)
    staging.mkdir(parents=True)
    entries = {
        name: {"shape": list(one.shape), "dtype": one.dtype.name} for name, one in like.items()
    }
    with plainly_named(staging) as folder:
        # Orbax lays the folder out for stand-ins, which the real arrays then replace.
        stand_ins = {name: np.zeros(1, one.dtype) for name, one in like.items() if one.size}
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False)) as checkpointer:
            checkpointer.save(folder, args=ocp.args.PyTreeSave(stand_ins))
        yield SliceWriter(folder, like)
        require_openable(folder, entries)
    meta = {"epoch": None, "val_loss": None}
    retention.publish(path, Manifest(0, meta, entries, sync_and_checksum(staging, 0)))
