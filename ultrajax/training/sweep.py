"""Trains the runs of a sweep in one process. One that fails does not stop the others."""

import functools
import gc
import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from ultrajax.config import Config
from ultrajax.errors import Diverged, InputError, Interrupted, UltrajaxError
from ultrajax.loggers import naming_run
from ultrajax.training.overlap import Overlap
from ultrajax.training.program_cache import ProgramCache, compiled_keys
from ultrajax.training.trainer import train
from ultrajax.urls import redact

logger = logging.getLogger(__name__)


class Outcome(NamedTuple):
    status: Literal["finished", "diverged", "refused", "failed"]
    val_loss: float | None = None
    error: str | None = None


Record = Callable[[str, Outcome], None]  # called with a run's name as it ends


def compiling_groups(configs: Mapping[str, Config]) -> list[list[str]]:
    """The names of the runs that share their programs."""
    groups: dict[str, list[str]] = {}
    for name, config in configs.items():
        groups.setdefault(compiled_keys(config), []).append(name)
    return list(groups.values())


def train_in_process(configs: Mapping[str, Config], record: Record, overlaps: bool) -> None:
    cache, numbers = ProgramCache(), itertools.count(1)

    def job(name: str) -> None:
        shown = {"on_terminal": True}
        logger.info("Run %d of %d: %s", next(numbers), len(configs), name, extra=shown)
        record(name, outcome_of(name, configs[name], cache, overlap if overlaps else None))

    for group in compiling_groups(configs):
        overlap = Overlap([functools.partial(job, name) for name in group])
        overlap.run_all()


def outcome_of(
    name: str, config: Config, cache: ProgramCache, overlap: Overlap | None = None
) -> Outcome:
    gc.collect()  # The last run's arrays may still hang on reference cycles.
    try:
        with naming_run(name):
            loss = train(config, program_cache=cache, overlap=overlap).val_loss
    except Interrupted:
        raise
    except Diverged as error:
        return Outcome("diverged", error=str(error))
    except UltrajaxError as error:
        status: Literal["refused", "failed"] = (
            "refused" if isinstance(error, InputError) else "failed"
        )
        return Outcome(status, error=redact(str(error)))
    except Exception as error:
        logger.exception("%s: The run ended with an unexpected error.", name)
        return Outcome("failed", error=redact(f"{type(error).__name__}: {error}"))
    return Outcome("finished", loss)
