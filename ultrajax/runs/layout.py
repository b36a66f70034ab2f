"""The names inside a run directory, and how its records are read."""

from collections.abc import Mapping
from typing import Any

from etils import epath

from ultrajax.config import Config, load_stored_config
from ultrajax.errors import InputError
from ultrajax.files import PARTIAL_SUFFIX
from ultrajax.runs.files import absolute, entries, read_json
from ultrajax.runs.migrations import FORMAT_VERSION, migrated

CONFIG = "config.json"
INFO = "run.json"
TOKENIZER = "tokenizer"
CHECKPOINTS = "checkpoint"
FROZEN = "frozen"  # A checkpoint folder with one step, 0, of the weights that never change.
METRICS = "metrics.jsonl"
TENSORBOARD = "tensorboard"
LOG = "training.log"
SAMPLES = "samples.txt"
LOCK = ".lock"
LATEST = "latest"  # In the run root, beside the runs.
AVERAGE = "methods/ema/"  # In a checkpoint, before the names of the moving average's arrays.
HUB_COMMITS = "hub_commits"  # An entry of run.json.

_LEFT_BY_SYSTEM = {"lost+found", ".DS_Store"}


def is_run(path: epath.Path) -> bool:
    return (path / INFO).exists()


def is_vacant(path: epath.Path) -> bool:
    """Whether a new run may take this path. A launch killed before its first file leaves it so."""
    if not path.exists():
        return True
    return path.is_dir() and all(
        entry.name in _LEFT_BY_SYSTEM
        or entry.name == LOCK
        or (entry.name.startswith((".", INFO)) and entry.name.endswith(PARTIAL_SUFFIX))
        for entry in entries(path)
    )


def require_known_format(record: Mapping[str, Any], path: epath.Path) -> None:
    version = record.get("format_version")
    if not isinstance(version, int):
        raise InputError(f"{path} has no format_version, so ultrajax did not write it.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this ultrajax reads versions up to "
            f"{FORMAT_VERSION}. Upgrade ultrajax to open it."
        )


def read_info(run: epath.PathLike) -> dict[str, Any]:
    """The contents of run.json. Raises InputError unless `run` is a run of a known format."""
    run = absolute(run)
    if not is_run(run):
        cause = f"it has no {INFO}" if run.exists() else "it does not exist"
        has_weights = run.is_dir() and any(e.suffix == ".safetensors" for e in entries(run))
        advice = " `ultrajax import` makes one from Hugging Face weights." if has_weights else ""
        raise InputError(f"{run} is not a run directory: {cause}.{advice}")
    info = read_json(run / INFO)
    require_known_format(info, run / INFO)
    return info


def read_config(run: epath.PathLike) -> Config:
    """The config of the run's last launch. Keys added since say how it ran."""
    info = read_info(run)
    return migrated(load_stored_config(absolute(run) / CONFIG), info)


def read_hub_commits(run: epath.PathLike | None) -> dict[str, str]:
    """The commit of each Hub dataset that the run reads. Earlier releases recorded none."""
    return read_info(run).get(HUB_COMMITS, {}) if run else {}


def tokenizer_dir(run: epath.PathLike) -> epath.Path:
    return absolute(run) / TOKENIZER
