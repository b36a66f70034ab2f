"""Turns a launch mode into the directory to train in and the checkpoint to start from."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from etils import epath

from ultrajax.config.huggingface.reading import names_model
from ultrajax.errors import InputError, UltrajaxError, failure
from ultrajax.runs import layout
from ultrajax.runs.files import absolute
from ultrajax.runs.lock import require_unlocked
from ultrajax.runs.lookup import CheckpointRef, find_checkpoint
from ultrajax.runs.manifest import saved_checkpoints
from ultrajax.runs.migrations import migrated
from ultrajax.runs.trackers import require_trackers

if TYPE_CHECKING:
    from ultrajax.config import Config

__all__ = ["CheckpointRef", "Launch", "find_checkpoint", "resolve_launch"]


@dataclasses.dataclass(frozen=True)
class Launch:
    directory: epath.Path | None = None  # None: a new folder under the run root.
    resume: CheckpointRef | None = None
    init: CheckpointRef | None = None  # Never set together with `resume`.
    # What `saved_steps` gave for `directory`, to notice a trainer that came and went since.
    found_steps: tuple[int, ...] | None = None
    branches: bool = False  # `resume` is a checkpoint of another run, which stays as it is.

    def to_json(self) -> list[Any]:
        refs = [ref and [str(ref.path), ref.step, ref.meta] for ref in (self.resume, self.init)]
        return [self.directory and str(self.directory), *refs, self.found_steps, self.branches]

    @classmethod
    def from_json(cls, values: list[Any]) -> Launch:
        directory, *refs, steps, branches = values
        resume, init = (ref and CheckpointRef(absolute(ref[0]), *ref[1:]) for ref in refs)
        found_steps = None if steps is None else tuple(steps)
        return cls(directory and absolute(directory), resume, init, found_steps, branches)


def resolve_launch(config: Config, locks: contextlib.ExitStack | None = None) -> Launch:
    """Changes nothing on disk. Raises InputError if the launch cannot go ahead.

    Another run's checkpoint to start from is kept from its pruning until `locks` is closed.
    """
    require_trackers(config)
    if config.training.launch_mode == "resume_exact_run":
        return _resume_exact(config)
    if config.logging.output_dir is not None:
        with _prefixing_errors("logging.output_dir"):
            launch = _in_output_dir(config, absolute(config.logging.output_dir))
    else:
        launch = _under_run_root(config)
    training = config.training
    if launch.resume is None and training.branch_from is not None:
        with _prefixing_errors("training.branch_from"):
            parent = find_checkpoint(training.branch_from, locks=locks)
            if "data_position" not in parent.meta:
                raise InputError(
                    f"{parent.run} holds weights alone. Use training.init_checkpoint_path."
                )
        return dataclasses.replace(launch, resume=parent, branches=True)
    if launch.resume is not None or training.init_checkpoint_path is None:
        return launch
    if names_model(training.init_checkpoint_path):
        return launch  # Every host imports it for itself, once nothing else can be refused.
    with _prefixing_errors("training.init_checkpoint_path"):
        init = find_checkpoint(
            training.init_checkpoint_path, epoch=training.init_checkpoint_epoch, locks=locks
        )
    return dataclasses.replace(launch, init=init)


def launch_config(launch: Launch, config: Config) -> Config:
    """`config`, with the defaults that the resumed run began with."""
    if launch.resume is None:
        return config
    return migrated(config, layout.read_info(launch.resume.run))


def saved_steps(directory: epath.Path) -> tuple[int, ...] | None:
    """The steps of a run's checkpoints, or None if there is no run."""
    if not layout.is_run(directory):
        return None
    return tuple(saved_checkpoints(directory / layout.CHECKPOINTS))


def _resume_exact(config: Config) -> Launch:
    training, output_dir = config.training, config.logging.output_dir
    assert training.resume_run_dir is not None  # The schema requires it in this mode.
    with _prefixing_errors("training.resume_run_dir"):
        run = absolute(training.resume_run_dir)
        if output_dir is not None and absolute(output_dir).resolve() != run.resolve():
            raise InputError(
                f"A resumed run stays in {run}, but logging.output_dir is {output_dir}. Unset it, "
                "or use training.init_checkpoint_path to start a new run from these weights."
            )
        return _resume(run, training.resume_checkpoint_epoch)


def _resume(run: epath.Path, epoch: int | None = None) -> Launch:
    layout.read_info(run)
    require_unlocked(run)
    found_steps = saved_steps(run)
    return Launch(run, resume=find_checkpoint(run, epoch=epoch), found_steps=found_steps)


def _in_output_dir(config: Config, directory: epath.Path) -> Launch:
    require_unlocked(directory)
    if layout.is_vacant(directory):
        return Launch(directory)
    if not layout.is_run(directory):
        kind = "a folder that is neither empty nor a run" if directory.is_dir() else "a file"
        raise InputError(f"{directory} is {kind}. Choose a new or empty folder.")
    layout.read_info(directory)
    if config.training.launch_mode != "resume_latest_checkpoint_if_present":
        raise InputError(
            f"{directory} already holds a run, which training.launch_mode = "
            f"{config.training.launch_mode!r} never overwrites. Choose another folder, or "
            "continue the run with 'resume_latest_checkpoint_if_present'."
        )
    return _resume(directory) if saved_steps(directory) else Launch(directory, found_steps=())


def _under_run_root(config: Config) -> Launch:
    root = absolute(config.run_layout.root())
    pointer = root / layout.LATEST
    if config.training.launch_mode != "resume_latest_checkpoint_if_present" or not pointer.exists():
        return Launch()
    with _prefixing_errors(str(pointer)):
        name = pointer.read_bytes().decode("utf-8-sig", errors="replace").strip()
        if "/" in name or "\0" in name or name == "..":
            raise InputError(f"It must hold the name of a run in {root}, not {name!r}.")
        return _resume(root / name) if saved_steps(root / name) else Launch()


@contextlib.contextmanager
def _prefixing_errors(key: str) -> Iterator[None]:
    try:
        yield
    except (UltrajaxError, OSError) as error:
        raise failure(f"{key}: {error}", error) from error
