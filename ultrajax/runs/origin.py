"""Which weights a run began from, so that a resume can tell when others have taken their place."""

import contextlib
import logging
from typing import Any

from etils import epath

from ultrajax.config import Config
from ultrajax.config.inherited import run_around
from ultrajax.errors import UltrajaxError
from ultrajax.runs import layout
from ultrajax.runs.launch import Launch
from ultrajax.runs.manifest import files_checksum

logger = logging.getLogger(__name__)

_KEY = "first_weights"


def origin(launch: Launch) -> dict[str, Any]:
    """An entry of run.json."""
    first = launch.resume if launch.branches else launch.init
    return {_KEY: {"step": first.step, "name": _name(first.run, first.path)}} if first else {}


def warn_of_replaced_origin(launch: Launch, config: Config) -> None:
    """No refusal: the run has its own weights, and the others may only have been made again."""
    if launch.resume is None or launch.branches:
        return
    info, training = layout.read_info(launch.resume.run), config.training
    first = info.get(_KEY)
    source = training.branch_from if "branched_from" in info else training.init_checkpoint_path
    with contextlib.suppress(UltrajaxError, OSError):  # It may be gone, or have trained on.
        if first and source and (run := run_around(source)):
            now = _name(run, run / layout.CHECKPOINTS / str(first["step"]))
            if now != first["name"]:
                logger.warning(
                    "This run began from %s, and %s now holds %s. To start from those weights, "
                    "choose another logging.output_dir.",
                    first["name"],
                    source,
                    now,
                )


def _name(run: epath.Path, checkpoint: epath.Path) -> str:
    """An import goes by its source, since importing the same model again writes other files."""
    if source := layout.read_info(run).get("imported_from"):
        return str(source)
    return f"step {checkpoint.name} with checksum {files_checksum(checkpoint):08x}"
