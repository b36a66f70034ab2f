"""A checkpoint's manifest: what it holds, and the checksums that show it is intact."""

import dataclasses
import json
import re
import zlib
from collections.abc import Iterable
from typing import Any

from etils import epath

from ultrajax import buckets
from ultrajax.errors import InputError, UltrajaxError, failure
from ultrajax.runs import layout
from ultrajax.runs.checksums import Sums, first_fault
from ultrajax.runs.files import entries, read_json, write_json

MANIFEST = "manifest.json"
FROZEN_CHECKSUM = "frozen_crc32"  # In `meta`: that of the manifest of the weights left out.


class DamagedCheckpointError(InputError):
    def __init__(self, path: epath.Path, cause: str) -> None:
        super().__init__(f"The checkpoint {path} is damaged: {cause.rstrip('.')}.")


class RemovedCheckpointError(UltrajaxError):
    def __init__(self, path: epath.Path) -> None:
        super().__init__(f"The checkpoint {path} was removed while it was being read. Try again.")


@dataclasses.dataclass(frozen=True)
class Manifest:
    step: int
    meta: dict[str, Any]
    arrays: dict[str, dict[str, Any]]  # Array name -> shape, dtype and perhaps padded_shape.
    files: Sums


def write_manifest(checkpoint: epath.Path, manifest: Manifest) -> None:
    record = {"format_version": layout.FORMAT_VERSION, **dataclasses.asdict(manifest)}
    write_json(checkpoint / MANIFEST, {**record, "crc32": _record_checksum(record)})


def read_manifest(checkpoint: epath.Path) -> Manifest:
    record = _intact_record(checkpoint)
    try:
        return Manifest(record["step"], record["meta"], record["arrays"], record["files"])
    except KeyError as error:
        raise DamagedCheckpointError(checkpoint, f"{MANIFEST} lacks {error}") from error


def manifest_checksum(checkpoint: epath.Path) -> int:
    """It covers the checksums of the files, so it tells one checkpoint from another."""
    return _record_checksum(_intact_record(checkpoint))


def files_checksum(checkpoint: epath.Path) -> int:
    """Unlike the manifest's, it stays when the step is saved again with other `meta`."""
    return _record_checksum(dict(read_manifest(checkpoint).files))


def _intact_record(checkpoint: epath.Path) -> dict[str, Any]:
    try:
        record = read_json(checkpoint / MANIFEST)
    except UltrajaxError as error:
        if _is_outage(checkpoint, error.__cause__):
            raise
        require_present(checkpoint)
        raise DamagedCheckpointError(checkpoint, str(error)) from error
    # The checksum comes first: a flipped digit in the version is damage, not a newer format.
    if record.pop("crc32", None) != _record_checksum(record):
        raise DamagedCheckpointError(checkpoint, f"{MANIFEST} does not match its checksum")
    layout.require_known_format(record, checkpoint / MANIFEST)
    return record


def verify(checkpoint: epath.Path) -> Manifest:
    """Checks every file of a checkpoint. Raises DamagedCheckpointError at the first fault."""
    manifest = read_manifest(checkpoint)
    try:
        fault = first_fault(checkpoint, manifest.files)
    except OSError as error:
        if _is_outage(checkpoint, error):
            raise failure(f"Cannot read {error}.", error) from error
        fault = str(error)
    if fault:
        require_present(checkpoint)
        raise DamagedCheckpointError(checkpoint, fault)
    return manifest


def require_present(checkpoint: epath.Path) -> None:
    """After a failed read: a live trainer may have pruned the checkpoint, which is no damage."""
    if not (checkpoint.exists() and is_complete(checkpoint)):
        raise RemovedCheckpointError(checkpoint)


def step_folders(folder: epath.Path) -> dict[int, epath.Path]:
    """What is named as a step in a run's checkpoint folder, newest first."""
    if not folder.exists():  # In a bucket, `is_dir` takes a failed request for a no.
        return {}
    found = {int(path.name): path for path in entries(folder) if re.fullmatch("[0-9]+", path.name)}
    return dict(sorted(found.items(), reverse=True))


def saved_checkpoints(folder: epath.Path) -> dict[int, epath.Path]:
    return {step: path for step, path in step_folders(folder).items() if is_complete(path)}


def is_complete(step_folder: epath.Path) -> bool:
    """On a disk its name says so, and in a bucket its manifest."""
    return not buckets.is_url(step_folder) or (step_folder / MANIFEST).exists()


def steps_by_loss(manifests: Iterable[Manifest]) -> list[int]:
    """The steps that have a validation loss, best first; the later one wins a tie."""
    scored = [manifest for manifest in manifests if manifest.meta.get("val_loss") is not None]
    scored.sort(key=lambda manifest: (manifest.meta["val_loss"], -manifest.step))
    return [manifest.step for manifest in scored]


def _is_outage(checkpoint: epath.Path, error: BaseException | None) -> bool:
    """A bucket that does not answer says nothing about the checkpoint, which must not be left."""
    is_failed_request = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
    return buckets.is_url(checkpoint) and is_failed_request


def _record_checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())
