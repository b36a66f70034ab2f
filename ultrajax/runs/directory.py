"""The run directory of a live trainer."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.metadata
import itertools
import logging
import platform
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from etils import epath

from ultrajax import buckets
from ultrajax.errors import InputError, Interrupted, UltrajaxError, failure
from ultrajax.files import PARTIAL_SUFFIX, write_atomically
from ultrajax.parallel.process_group import SINGLE_PROCESS, ProcessGroup
from ultrajax.runs import layout, retention
from ultrajax.runs.checkpoints import Checkpoints
from ultrajax.runs.files import absolute, entries, remove, reporting_write_errors, write_json
from ultrajax.runs.launch import Launch, resolve_launch, saved_steps
from ultrajax.runs.layout import read_info, tokenizer_dir
from ultrajax.runs.lock import take_lock
from ultrajax.runs.logs import Logs
from ultrajax.runs.metrics import JsonLinesWriter, MetricWriters, TensorBoardWriter
from ultrajax.runs.migrations import FORMAT_VERSION, first_format
from ultrajax.runs.resume import config_changes
from ultrajax.runs.trackers import Trackers

if TYPE_CHECKING:
    from ultrajax.config import Config

logger = logging.getLogger(__name__)

_LIBRARIES = ("ultrajax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy")


@contextlib.contextmanager
def open_run(
    launch: Launch,
    config: Config,
    identity: Mapping[str, Any],
    info: Mapping[str, Any],
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> Iterator[RunDirectory]:
    """Takes the launch's directory for these processes, and rewinds it to the resumed step.

    Leaving the context waits for the pending save, and raises UltrajaxError if it failed.
    """
    with contextlib.ExitStack() as resources:
        run: RunDirectory
        if process_group.is_main:
            try:
                run = _OwnedRun(launch, config, identity, info, process_group, resources)
            except OSError as error:
                place = launch.directory or config.run_layout.root()
                raise failure(f"Cannot write a run in {place}: {error}.", error) from error
            process_group.gather(
                "run", dataclasses.replace(run.launch, directory=run.path).to_json()
            )
        else:
            run = RunDirectory(Launch.from_json(process_group.gather("run")[0]), process_group)
            resources.callback(run.checkpoints.close)
        try:
            yield run
        except BaseException as error:
            run.record_end(error)
            _close_after(error, resources)
            raise


class RunDirectory:
    """A run as every process but the leader has it: it writes checkpoints and nothing else."""

    def __init__(self, launch: Launch, process_group: ProcessGroup) -> None:
        assert launch.directory is not None
        if not layout.is_run(launch.directory):
            raise InputError(
                f"This process does not see {launch.directory}. With many processes, "
                "logging.output_dir must be on a disk that they share, or a gs:// URL."
            )
        self.launch = launch
        self.path = launch.directory
        self.checkpoints = Checkpoints(
            self.path / layout.CHECKPOINTS, keep=0, process_group=process_group
        )
        self.metrics = MetricWriters([])
        self.trace_dir: epath.Path | None = None  # Always local.

    def append_sample(self, step: int, text: str) -> None: ...

    def write_json(self, name: str, data: Mapping[str, Any]) -> None: ...

    def update_info(self, info: Mapping[str, Any]) -> None:
        """Adds or replaces top-level entries of run.json."""

    def record_end(self, error: BaseException) -> None:
        """Notes in training.log why the run ends."""

    def discard_if_unused(self) -> None:
        """Closes and undoes a run that this launch began, unless it has a checkpoint or metric."""


class _OwnedRun(RunDirectory):
    """The leader's. `open_run` closes `resources` at the end."""

    def __init__(
        self,
        launch: Launch,
        config: Config,
        identity: Mapping[str, Any],
        info: Mapping[str, Any],
        process_group: ProcessGroup,
        resources: contextlib.ExitStack,
    ) -> None:
        self._resources = resources
        self._latest: epath.Path | None = None
        self.path, self._created_folders = _make_folder(launch, config)
        self._lock = take_lock(self.path)
        resources.callback(self._lock.release)
        self.launch = launch = _up_to_date(launch, config, self.path)
        self._is_new = launch.found_steps is None
        for entry in entries(self.path):
            if entry.name.endswith(PARTIAL_SUFFIX) and not entry.is_dir():
                entry.unlink()  # A kill left it.
        self._found_entries = set(entries(self.path)) - {self.path / layout.LOCK}
        changes = config_changes(launch, config)

        # run.json comes first: it is what makes the folder a run that a later launch may take.
        before = read_info(launch.resume.run) if launch.resume else None
        self._info = {} if before is None or launch.branches else before
        own = {
            "format_version": FORMAT_VERSION,
            "first_format_version": first_format(before) if before else FORMAT_VERSION,
            "versions": _library_versions(),
        }
        self._info |= {**own, "identity": dict(identity), **info}
        write_json(self.path / layout.INFO, self._info)
        write_json(self.path / layout.CONFIG, config.to_dict())
        tokenizer_dir(self.path).mkdir(parents=True, exist_ok=True)
        self._logs = logs = Logs(self.path)
        resources.callback(self._close_logs)
        resources.enter_context(logs.recording_messages())
        self.trace_dir = logs.folder / layout.TENSORBOARD
        if changes:
            logger.info("Resuming with changes: %s.", "; ".join(changes.values()))

        # Checkpoints are rewound before the logs, so that none is ever ahead of its metrics.
        resumed_step = launch.resume.step if launch.resume and not launch.branches else None
        first_step = 0 if resumed_step is None else resumed_step + 1
        folder, keep = self.path / layout.CHECKPOINTS, config.training.keep_checkpoints
        retention.rewind(folder, resumed_step)
        if resumed_step is None:  # An earlier launch may have ended before its first checkpoint.
            remove(self.path / layout.FROZEN)
        self.checkpoints = Checkpoints(
            folder, keep, process_group, self._lock.confirm, self._persist_logs
        )
        logs.drop_samples(first_step)
        trackers = Trackers(config, logs.folder, self._info.get("trackers", {}))
        self.update_info({"trackers": trackers.run_ids})
        self.metrics = MetricWriters(
            [
                JsonLinesWriter(logs.folder / layout.METRICS, first_step),
                TensorBoardWriter(logs.folder / layout.TENSORBOARD, first_step),
                trackers,
            ]
        )
        resources.callback(self.metrics.close)
        resources.callback(self.checkpoints.close)

        self._previous_latest: bytes | None = None
        if launch.directory is None:
            self._latest = self.path.parent / layout.LATEST
            self._previous_latest = self._latest.read_bytes() if self._latest.exists() else None
            write_atomically(self._latest, self.path.name.encode())

    def append_sample(self, step: int, text: str) -> None:
        self._logs.append_sample(step, text)

    def write_json(self, name: str, data: Mapping[str, Any]) -> None:
        with reporting_write_errors(self.path / name):
            write_json(self.path / name, data)

    def update_info(self, info: Mapping[str, Any]) -> None:
        self._info |= info
        self.write_json(layout.INFO, self._info)

    def record_end(self, error: BaseException) -> None:
        self._logs.record_end(error)

    def discard_if_unused(self) -> None:
        traces = self._logs.folder / layout.METRICS, self.path / layout.CHECKPOINTS
        if not (self._is_new and self._is_still_ours()) or any(path.exists() for path in traces):
            return
        self._is_new = False
        self._restore_latest()
        # Closed first, since NFS cannot remove a folder that holds an open file.
        self._resources.close()
        for entry in set(entries(self.path)) - self._found_entries:
            remove(entry)
        with contextlib.suppress(OSError):  # Another run may have moved into a parent meanwhile.
            for folder in self._created_folders:
                folder.rmdir()

    def _is_still_ours(self) -> bool:
        try:
            self._lock.confirm()
        except (UltrajaxError, OSError):
            return False
        return True

    def _persist_logs(self) -> None:
        self._lock.confirm()
        self._logs.persist()

    def _close_logs(self) -> None:
        with contextlib.closing(self._logs):
            if self._is_still_ours():
                self._logs.persist()

    def _restore_latest(self) -> None:
        latest = self._latest
        if latest is None or not latest.exists() or latest.read_bytes() != self.path.name.encode():
            return
        if self._previous_latest is None:
            latest.unlink()
        else:
            write_atomically(latest, self._previous_latest)


def _make_folder(launch: Launch, config: Config) -> tuple[epath.Path, list[epath.Path]]:
    """Returns the run's folder, and the folders made for it, innermost first."""
    base = launch.directory or absolute(config.run_layout.root())
    if buckets.is_url(base):
        return base, []
    created = [folder for folder in (base, *base.parents) if not folder.exists()]
    base.mkdir(parents=True, exist_ok=True)
    if launch.directory is not None:
        return base, created
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = itertools.chain([stamp], (f"{stamp}-{n}" for n in itertools.count(2)))
    while True:
        path = base / next(names)
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            return path, [path, *created]


def _up_to_date(launch: Launch, config: Config, path: epath.Path) -> Launch:
    """Another trainer may have saved between `resolve_launch` and our taking the lock."""
    if saved_steps(path) == launch.found_steps:
        return launch
    if buckets.is_url(path) and launch.resume is not None:
        return resolve_launch(config)  # That trainer is now stopped, so this one must go on.
    raise UltrajaxError(f"Another trainer changed {path} just now. Launch again.")


def _close_after(ending: BaseException, resources: contextlib.ExitStack) -> None:
    """Reports a failed save without letting it hide the crash that ended the run."""
    try:
        resources.close()
    except UltrajaxError as error:
        if isinstance(ending, Interrupted):
            raise  # An interruption would claim that its step is saved.
        logger.error("%s", error)


def _library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
