"""Saves and restores named arrays with Orbax.

Every process writes its own shards, and the leader then publishes the checkpoint (`retention`).
Orbax's CheckpointManager is not used because it publishes before it syncs, stores no checksums,
and counts a damaged or half-deleted step as one to keep.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from etils import epath

from ultrajax import buckets
from ultrajax.errors import InputError, UltrajaxError
from ultrajax.loggers import run_threads
from ultrajax.parallel.process_group import SINGLE_PROCESS, PeerFailed, ProcessGroup
from ultrajax.runs import layout, retention
from ultrajax.runs.arrays import plainly_named, readable, require_openable, save_arguments
from ultrajax.runs.checksums import sync_and_checksum
from ultrajax.runs.lookup import CheckpointRef
from ultrajax.runs.manifest import (
    MANIFEST,
    Manifest,
    manifest_checksum,
    read_manifest,
    require_present,
    write_manifest,
)
from ultrajax.runs.orbax_noise import cause_of, hide_repeated_failures

if TYPE_CHECKING:
    import jax

_SAVE_TIMEOUT_S = 3600  # Orbax's default is too short for a large model on a slow disk.


class Checkpoints:
    """Writes a run's checkpoint folder, keeping the `keep` newest and the best.

    All processes make the same saves. Process 0 calls `confirm_lock` before it changes
    the folder, and `before_publishing` once the arrays are written.
    """

    def __init__(
        self,
        folder: epath.Path,
        keep: int,
        process_group: ProcessGroup = SINGLE_PROCESS,
        confirm_lock: Callable[[], None] = lambda: None,
        before_publishing: Callable[[], None] = lambda: None,
    ) -> None:
        self._folder = folder
        self._keep = keep
        self._process_group = process_group
        self._confirm_lock = confirm_lock
        self._before_publishing = before_publishing
        self._thread = run_threads(1, "checkpoint")
        self._pending: Future[None] | None = None
        self._checkpointer: Any = None
        self._links = contextlib.ExitStack()  # What the pending save's folder is reached through.

    def get_ready(self) -> None:
        """Loads Orbax, which takes a second or two that the first save would otherwise wait."""
        import orbax.checkpoint as ocp

        if self._checkpointer is None:
            hide_repeated_failures()
            self._checkpointer = ocp.AsyncCheckpointer(
                # Weights hardly compress, and trying takes cores from training.
                ocp.PyTreeCheckpointHandler(use_compression=False),
                async_options=ocp.options.AsyncOptions(timeout_secs=_SAVE_TIMEOUT_S),
            )

    def save(
        self,
        step: int,
        arrays: Mapping[str, jax.Array],
        meta: Mapping[str, Any],
        val_loss: float | None = None,
        epoch: int | None = None,
        unpadded: Mapping[str, jax.ShapeDtypeStruct] | None = None,
    ) -> None:
        """Returns once the arrays are in host memory; the caller may then donate them.

        A step has one state, so saving it again replaces only `meta`, `val_loss` and `epoch`.
        `unpadded` has the arrays' shapes without the zeros that make their shards even.
        """
        self.wait()
        loss = float(val_loss) if val_loss is not None and math.isfinite(val_loss) else None
        # The round trip detaches `meta` from the caller, and refuses now what JSON cannot hold.
        record = json.loads(json.dumps({**meta, "epoch": epoch, "val_loss": loss}))
        shapes = {name: _entry(array, (unpadded or arrays)[name]) for name, array in arrays.items()}
        path = self._folder / str(step)
        try:
            self._confirm_lock()
            if (path / MANIFEST).exists():
                if self._process_group.is_main:
                    write_manifest(path, dataclasses.replace(read_manifest(path), meta=record))
                return
            if self._process_group.is_main:
                retention.clear_staging(path)
            folder = self._start_writing(retention.staging_path(path), arrays)
        except Exception as error:
            raise self._abandon(path, error) from error
        manifest = Manifest(int(step), record, shapes, files={})
        self._pending = self._thread.submit(self._finish, path, folder, manifest)

    def save_frozen(
        self,
        arrays: Mapping[str, jax.Array],
        unpadded: Mapping[str, jax.ShapeDtypeStruct] | None = None,
    ) -> int:
        """Once, before the first checkpoint. Returns their manifest's checksum, when durable."""
        folder = self._folder.parent / layout.FROZEN
        own = Checkpoints(folder, 1, self._process_group, self._confirm_lock)
        with contextlib.closing(own):
            own.save(0, arrays, meta={}, unpadded=unpadded)
        return self._process_group.broadcast("frozen", lambda: manifest_checksum(folder / "0"))

    def check(self) -> None:
        """Raises UltrajaxError if the background save has failed. Never blocks."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Blocks until the last save is durable. Raises UltrajaxError if it failed."""
        if self._pending is None:
            return
        error = self._pending.exception()
        self._pending = None
        if error is not None:
            raise error

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._thread.shutdown()
            if self._checkpointer is not None:
                self._checkpointer.close()
                self._checkpointer = None

    def _start_writing(self, staging: epath.Path, arrays: Mapping[str, jax.Array]) -> epath.Path:
        import orbax.checkpoint as ocp

        self.get_ready()
        # Orbax refuses an array with no elements; its entry in the manifest says it all.
        tree = {name: array for name, array in arrays.items() if array.size}
        if self._process_group.is_main and not buckets.is_url(staging):
            staging.mkdir(parents=True, exist_ok=True)  # A link to it must lead somewhere.
        folder = self._links.enter_context(plainly_named(staging))
        chunks = {name: save_arguments(name, array) for name, array in tree.items()}
        self._checkpointer.save(folder, args=ocp.args.PyTreeSave(tree, save_args=chunks))
        return folder

    def _finish(self, path: epath.Path, folder: epath.Path, manifest: Manifest) -> None:
        process_group = self._process_group
        try:
            self._checkpointer.wait_until_finished()
            parts = process_group.gather(
                "checksums", sync_and_checksum(retention.staging_path(path), process_group.rank)
            )
            if process_group.is_main:
                require_openable(folder, manifest.arrays)
                self._before_publishing()
                self._confirm_lock()
                files = {name: sums for part in parts for name, sums in part.items()}
                retention.publish(path, dataclasses.replace(manifest, files=files))
            process_group.gather("published")
        except Exception as error:
            raise self._abandon(path, error) from error
        self._links.close()
        if process_group.is_main:
            retention.prune(self._folder, self._keep)

    def _abandon(self, path: epath.Path, error: Exception) -> UltrajaxError:
        self._links.close()
        self._checkpointer = None  # Orbax would raise the same error again at its next use.
        if self._process_group.is_main:
            with contextlib.suppress(Exception):  # The next launch clears it too.
                self._confirm_lock()
                retention.clear_staging(path)
        if isinstance(error, PeerFailed):
            return error
        failure = UltrajaxError(
            f"Saving the checkpoint {path} failed: {cause_of(error)}. Earlier checkpoints are kept."
        )
        self._process_group.announce(failure)  # Now, since the others are waiting for this save.
        return failure


def _entry(array: jax.Array, unpadded: Any) -> dict[str, Any]:
    entry = {"shape": list(unpadded.shape), "dtype": array.dtype.name}
    return entry if array.shape == unpadded.shape else entry | {"padded_shape": list(array.shape)}


def stored_shapes(ref: CheckpointRef) -> dict[str, jax.ShapeDtypeStruct]:
    """Of its arrays, and of the run's frozen weights."""
    return {name: like for part in _parts(ref) for name, like in _own_shapes(part).items()}


def _parts(ref: CheckpointRef) -> list[CheckpointRef]:
    return [ref, ref.frozen] if ref.frozen else [ref]


def _own_shapes(ref: CheckpointRef) -> dict[str, jax.ShapeDtypeStruct]:
    import jax
    import jax.numpy as jnp

    return {
        name: jax.ShapeDtypeStruct(tuple(entry["shape"]), jnp.dtype(entry["dtype"]))
        for name, entry in read_manifest(ref.path).arrays.items()
    }


def restore(
    ref: CheckpointRef,
    like: Mapping[str, jax.ShapeDtypeStruct],
    optional: Collection[str] = (),
) -> dict[str, jax.Array]:
    """Reads the arrays named in `like`, in its dtypes and onto its shardings.

    A name in `optional` that the checkpoint lacks is left out of the result. A shape in `like` may
    be padded for its sharding.
    """
    import jax
    import jax.numpy as jnp
    import orbax.checkpoint as ocp

    from ultrajax.parallel.padding import trimmed

    stored = stored_shapes(ref)
    wanted = {name: want for name, want in like.items() if name in stored or name not in optional}
    require_shapes(ref, wanted)
    default = jnp.zeros(()).sharding if any(w.sharding is None for w in wanted.values()) else None
    arguments = {
        name: ocp.ArrayRestoreArgs(
            restore_type=jax.Array,
            sharding=want.sharding or default,
            global_shape=want.shape,
            dtype=want.dtype,
            strict=False,  # the two layouts may pad differently
        )
        for name, want in wanted.items()
        if want.size
    }
    arrays: dict[str, Any] = {}
    for part in _parts(ref):
        if own := {name: arguments[name] for name in _own_shapes(part) if name in arguments}:
            item = {name: wanted[name] for name in own}
            request = ocp.args.PyTreeRestore(item, restore_args=own, partial_restore=True)
            arrays |= _read(part, request)
    return {
        name: trimmed(arrays[name], want)
        if want.size
        else jnp.zeros(want.shape, want.dtype, device=want.sharding)
        for name, want in wanted.items()
    }


def _read(ref: CheckpointRef, request: Any) -> dict[str, jax.Array]:
    import jax
    import orbax.checkpoint as ocp

    hide_repeated_failures()
    try:
        with (
            readable(ref.path) as folder,
            ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as reader,
        ):
            return reader.restore(folder, args=request)
    except Exception as error:  # Orbax raises a bare one.
        require_present(ref.path)
        # On a disk every byte has just been read, so only a bucket's failures are to be expected.
        if not buckets.is_url(ref.path) or isinstance(error, jax.errors.JaxRuntimeError):
            raise
        raise UltrajaxError(f"Cannot read the checkpoint {ref.path}: {cause_of(error)}.") from error


def require_shapes(ref: CheckpointRef, wanted: Mapping[str, jax.ShapeDtypeStruct]) -> None:
    from ultrajax.parallel.padding import padded_shape

    stored, faults = stored_shapes(ref), []
    for name, want in wanted.items():
        if name not in stored:
            faults.append(f"{name} is missing")
        elif padded_shape(stored[name].shape, want.sharding) != want.shape:
            faults.append(f"{name} has shape {stored[name].shape}, not {want.shape}")
    if faults:
        raise InputError("\n  ".join([f"The checkpoint {ref.path} does not fit:", *faults]))
