"""The rows that a step of a run trains on, without training."""

import contextlib
import itertools

import numpy as np
from etils import epath

from ultrajax.config import Config
from ultrajax.config.tasks import GrpoConfig
from ultrajax.data import Data, open_data
from ultrajax.data.preview import Row, rows_of
from ultrajax.data.stages import StagedData
from ultrajax.data.tokenizers import Tokenizer
from ultrajax.errors import InputError
from ultrajax.models.blueprint import Blueprint
from ultrajax.parallel.mesh import available_devices
from ultrajax.runs.files import absolute
from ultrajax.runs.launch import find_checkpoint, saved_steps
from ultrajax.runs.layout import read_hub_commits, read_info
from ultrajax.runs.migrations import migrated
from ultrajax.training.batch_split import layout_on, split_batch
from ultrajax.training.length import RunLength
from ultrajax.training.resuming import fitted_tokenizer
from ultrajax.training.tasks.checkable import require_answers


def training_rows(
    config: Config, step: int | None, count: int | None
) -> tuple[Tokenizer, list[Row]]:
    """At most `count` rows of `step`, which counts from 1; without a step, the run's first."""
    if run := _stored_run(config):
        config = migrated(config, read_info(run))
    first = open_data(
        config, tokenizer=fitted_tokenizer(config, run), hub_commits=read_hub_commits(run)
    )
    data = StagedData(config, first)
    sizes = [_rows_per_step(config, run, exact=step is not None)]
    for stage in config.training.stages:
        sizes.append(stage.rows_per_step or sizes[-1])
    done = step - 1 if step else 0
    if step:
        _require_within_run(config, first, sizes[0], step)
    if isinstance(task := config.training.task, GrpoConfig):
        assert first.prompts is not None
        require_answers(task, first.prompts)
        sizes = [max(1, sizes[0] // task.group_size)]
    batches = data.batches(
        done,
        data.position_after(done, sizes),
        lambda index, at: data.stages[index].batches(sizes[index], at),
    )
    own = sizes[config.training.stage_at(done)]
    count = min(count or own, own) if step else count or own
    if (prompts := first.prompts) is None:
        return first.tokenizer, rows_of(batches, count)
    with contextlib.closing(batches):  # What is learned is only drawn as the run trains.
        found = itertools.islice((p for batch, _ in batches for p in prompts.of(batch)), count)
        return first.tokenizer, [Row(p.ids, np.zeros(len(p.ids), bool)) for p in found]


def _stored_run(config: Config) -> epath.Path | None:
    """The one that `train` would continue."""
    training = config.training
    folder = training.resume_run_dir or config.logging.output_dir
    if folder and saved_steps(absolute(folder)):
        return absolute(folder)
    return find_checkpoint(training.branch_from).run if training.branch_from else None


def _rows_per_step(config: Config, run: epath.Path | None, exact: bool) -> int:
    """The first rows hardly depend on it, so only an `exact` one may look for devices."""
    if stored := run and read_info(run).get("identity", {}).get("rows_per_step"):
        return int(stored)
    if config.training.rows_per_step:
        return config.training.rows_per_step
    replicas = layout_on(config, available_devices(config.parallel)).replicas if exact else 1
    if exact and config.wgpu.training.startup_autotune.enabled:
        raise InputError("--step needs training.rows_per_step, until a run has tuned its batch.")
    training = split_batch(config, replicas).training
    return training.batch_size * training.gradient_accumulation_steps * replicas


def _require_within_run(config: Config, data: Data, rows_per_step: int, step: int) -> None:
    length = RunLength.of(
        config.training,
        rows_per_step=rows_per_step,
        train_tokens=data.epoch_tokens,
        flops_per_token=Blueprint(config.model, data.vocab_size).flops_per_token,
    )
    if step > length.total_steps:
        raise InputError(f"--step {step}: the run has {length.total_steps:,} steps.")
