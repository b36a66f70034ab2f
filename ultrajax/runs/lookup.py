"""Finds the intact checkpoint that a path, step or epoch means."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from etils import epath

from ultrajax.errors import InputError
from ultrajax.runs import layout
from ultrajax.runs.checksums import ARRAYS
from ultrajax.runs.files import absolute
from ultrajax.runs.manifest import (
    FROZEN_CHECKSUM,
    MANIFEST,
    DamagedCheckpointError,
    Manifest,
    RemovedCheckpointError,
    manifest_checksum,
    read_manifest,
    saved_checkpoints,
    steps_by_loss,
    verify,
)
from ultrajax.runs.retention import in_use

logger = logging.getLogger(__name__)

T = TypeVar("T")
_ATTEMPTS = 10


@dataclasses.dataclass(frozen=True)
class CheckpointRef:
    """A checkpoint whose checksums were found to match."""

    path: epath.Path
    step: int
    meta: dict[str, Any]  # What was passed to `save`, with `epoch` and `val_loss` (or None).

    @property
    def run(self) -> epath.Path:
        return self.path.parent.parent

    @property
    def frozen(self) -> "CheckpointRef | None":
        """Where the run's frozen weights are, if it has any: its checkpoints leave them out."""
        if FROZEN_CHECKSUM not in self.meta:
            return None
        return CheckpointRef(self.run / layout.FROZEN / "0", 0, {})


def find_checkpoint(
    path: epath.PathLike,
    step: int | Literal["best"] | None = None,
    epoch: int | None = None,
    locks: contextlib.ExitStack | None = None,
) -> CheckpointRef:
    """`path` is a run directory, its checkpoint folder or one checkpoint.

    `step` or `epoch` selects within that run; with neither, the result is the checkpoint named,
    or else the newest. The newest and the best pass over damaged ones with a warning.
    Until `locks` is closed, a trainer on the same disk does not prune the result.
    """

    def held(checkpoint: CheckpointRef) -> CheckpointRef:
        if locks is not None:
            locks.enter_context(in_use(checkpoint.path))
        return checkpoint

    return read_checkpoint(held, path, step, epoch)


def read_checkpoint(
    read: Callable[[CheckpointRef], T],
    path: epath.PathLike,
    step: int | Literal["best"] | None = None,
    epoch: int | None = None,
) -> T:
    """Calls `read` on the result of `find_checkpoint`, in a run that may be training meanwhile.

    A lock keeps the trainer from pruning the checkpoint. Where no lock reaches the trainer, as
    in a bucket, a checkpoint that goes away is looked up again.
    """
    if step is not None and epoch is not None:
        raise InputError(f"Choose a checkpoint by step ({step}) or by epoch ({epoch}), not both.")

    def attempt() -> T:
        with contextlib.ExitStack() as locks:
            return read(_find(absolute(path), step, epoch, locks))

    for _ in range(_ATTEMPTS - 1):
        with contextlib.suppress(RemovedCheckpointError):
            return attempt()
    return attempt()


def _find(
    path: epath.Path,
    step: int | Literal["best"] | None,
    epoch: int | None,
    locks: contextlib.ExitStack,
) -> CheckpointRef:
    if _is_checkpoint(path):
        if step is None and epoch is None:
            return _verified(path, locks)
        path = path.parent
    run = path.parent if path.name == layout.CHECKPOINTS and not layout.is_run(path) else path
    layout.read_info(run)
    saved = saved_checkpoints(run / layout.CHECKPOINTS)
    if not saved:
        raise InputError(f"The run {run} has no checkpoint yet.")
    if epoch is not None:
        step = _step_of_epoch(run, saved, epoch)
    if step is None:
        return _first_intact(run, list(saved.values()), locks)
    if step == "best":
        ranked = steps_by_loss(_readable_manifests(saved))
        if not ranked:
            raise InputError(f"No checkpoint of {run} has a validation loss, so none is the best.")
        return _first_intact(run, [saved[step] for step in ranked if step in saved], locks)
    if step not in saved:
        raise InputError(f"{run} has no checkpoint at step {step}. Its steps: {sorted(saved)}.")
    return _verified(saved[step], locks)


def _is_checkpoint(path: epath.Path) -> bool:
    return not layout.is_run(path) and ((path / MANIFEST).exists() or (path / ARRAYS).exists())


def _verified(path: epath.Path, locks: contextlib.ExitStack) -> CheckpointRef:
    locks.enter_context(in_use(path))
    manifest = verify(path)
    checkpoint = CheckpointRef(path, manifest.step, manifest.meta)
    if frozen := checkpoint.frozen:
        try:
            verify(frozen.path)
        except (DamagedCheckpointError, RemovedCheckpointError) as error:
            # No other step can stand in, so none is to be passed over.
            cause = error if isinstance(error, InputError) else f"{frozen.path} is missing."
            message = f"Every checkpoint of {checkpoint.run} needs its frozen weights. {cause}"
            raise InputError(message) from error
        if manifest_checksum(frozen.path) != manifest.meta[FROZEN_CHECKSUM]:
            raise InputError(
                f"The checkpoint {path} was not saved with the frozen weights in {frozen.path}. "
                "One of them comes from another run, or from an earlier start of this one. "
                f"Put the checkpoint in a run that has its own {layout.FROZEN}/ folder."
            )
    return checkpoint


def _first_intact(
    run: epath.Path, candidates: list[epath.Path], locks: contextlib.ExitStack
) -> CheckpointRef:
    for candidate in candidates:
        try:
            return _verified(candidate, locks)
        except DamagedCheckpointError as error:
            logger.warning("%s Passing over it.", error)
    names = ", ".join(candidate.name for candidate in candidates)
    raise InputError(f"{run} has no intact checkpoint. Damaged steps: {names}.")


def _readable_manifests(saved: dict[int, epath.Path]) -> list[Manifest]:
    manifests = []
    for path in saved.values():
        try:
            manifests.append(read_manifest(path))
        except DamagedCheckpointError as error:
            logger.warning("%s Passing over it.", error)
    return manifests


def _step_of_epoch(run: epath.Path, saved: dict[int, epath.Path], epoch: int) -> int:
    steps = {
        manifest.meta["epoch"]: manifest.step
        for manifest in reversed(_readable_manifests(saved))
        if manifest.meta.get("epoch") is not None
    }
    if epoch not in steps:
        raise InputError(
            f"{run} has no checkpoint of epoch {epoch}. Its epochs: {sorted(steps) or 'none'}."
        )
    return steps[epoch]
