"""Settles what a config leaves to the devices: the layout, recomputation and the micro-batches."""

import dataclasses
import logging
from collections.abc import Sequence

from ultrajax.config import Config
from ultrajax.config.staging import stage_configs
from ultrajax.config.training import TrainingConfig
from ultrajax.errors import InputError
from ultrajax.optim.custom import OptimizerFactory
from ultrajax.parallel.layout import Layout
from ultrajax.parallel.mesh import Device
from ultrajax.runs.launch import CheckpointRef
from ultrajax.runs.layout import read_config, read_info
from ultrajax.training.autotune import largest_fit
from ultrajax.training.batch_split import (
    largest_divisor,
    layout_on,
    least_batch_size,
    micro_batch_size,
    with_most_replicas,
    with_training,
)
from ultrajax.training.layout_search import LayoutSearch, tries
from ultrajax.training.length import RunLength
from ultrajax.training.memory import bytes_per_parameter, step_memory
from ultrajax.training.program import Program
from ultrajax.training.program_cache import ProgramCache

logger = logging.getLogger(__name__)

_MIB = 2**20
_MOST_FUSED_TOKENS = 2**15  # on one device; a larger micro-batch is no faster
_FUSED_SHARE = 0.8  # of the device's memory; validation and samples need some too


@dataclasses.dataclass(frozen=True)
class Fitter:
    devices: Sequence[Device]
    memory: int | None  # bytes on each device, if known
    vocab_size: int
    train_tokens: int
    optimizer: OptimizerFactory | None = None
    cache: ProgramCache | None = None
    length: RunLength | None = None  # of the run, when a later stage of it is fitted

    def program(self, config: Config, resume: CheckpointRef | None = None) -> Program:
        """The program's own config holds the batch size and accumulation that were chosen."""
        layout = layout_on(config, self.devices)
        tuning = config.wgpu.training.startup_autotune
        if resume is None and tuning.enabled:
            return self._tuned(config, layout)
        if resume is not None:
            config, layout = _as_resumed(config, layout, resume)
        return self._fused(
            self._recomputing(self._within(self.memory, config, layout), self.memory)
        )

    def stage_programs(self, config: Config, first: Program) -> list[Program]:
        """`first`, and a program on its layout for each of `training.stages`."""
        if config.wgpu.training.startup_autotune.enabled:
            config = with_training(config, batch_size=first.config.training.batch_size)
        config = with_training(
            config, rows_per_step=first.rows_per_step, target_effective_batch_size=None
        )
        later, replicas = (
            dataclasses.replace(self, cache=None, length=first.length),
            first.layout.replicas,
        )
        programs = [first]
        alike = {_batch_shape(first.config, first.rows_per_step): first}
        for index, own in enumerate(stage_configs(config)):
            rows = own.training.rows_per_step
            if not (size := micro_batch_size(own, replicas)):
                raise InputError(
                    f"training.stages[{index}]: its {rows} rows per step cannot be divided between "
                    f"{replicas} data replicas, in micro-batches of {least_batch_size(own)} to "
                    f"{own.training.batch_size} rows."
                )
            shape = _batch_shape(with_training(own, batch_size=size), rows)
            if shape not in alike:
                alike[shape] = later._fused(
                    later._recomputing(later._build(own, first.layout), self.memory)
                )
            programs.append(alike[shape])
        return programs

    def _fused(self, program: Program) -> Program:
        """The program that joins the most micro-batches and still fits."""
        config, count = program.config, program.micro_batches
        training = config.training
        if self.memory is None or config.parallel.pipeline.enabled or not _may_fuse(config):
            return program
        room = _FUSED_SHARE * self.memory
        most = _MOST_FUSED_TOKENS // (training.batch_size * training.block_size)
        while (fused := largest_divisor(count, most)) > 1:
            larger = self._build(config, program.layout, fused)
            needed = step_memory(larger)
            if needed is not None and needed <= room:
                logger.info(
                    "Running %d of the %d micro-batches at a time (training.fuse_micro_batches).",
                    *(fused, count),
                )
                return larger
            # Each try is a compilation, so step down at least as far as the excess demands.
            most = fused // 2 if needed is None else min(int(fused * room / needed), fused // 2)
        return program

    def _within(self, memory: int | None, config: Config, layout: Layout) -> Program:
        """Under `auto`, takes the fastest layout that fits if the step is too large in this one."""
        program = self._build(config, layout)
        devices = config.parallel.world_size or len(self.devices)
        if config.parallel.mode != "auto" or devices == 1 or memory is None:
            return program
        state = program.blueprint.parameter_count * bytes_per_parameter(config)
        sharing = layout.devices if layout.fsdp else layout.stages * layout.tensor * layout.experts
        if state // sharing <= memory and _fits(program, memory):
            return program
        config = with_training(
            config, rows_per_step=program.rows_per_step, target_effective_batch_size=None
        )
        too_large = layout, config.training.recompute.replace("auto", "none")
        ranked = LayoutSearch(config, self.vocab_size, self.devices).ranked(memory)
        others = [one for one in ranked if (one.layout, one.recompute) != too_large]
        for candidate in tries(others):
            program = self._build(
                with_training(config, recompute=candidate.recompute), candidate.layout
            )
            if _fits(program, memory):
                logger.info("The step is too large on %s, so it takes %s.", layout, candidate)
                break
        return program

    def _recomputing(self, program: Program, memory: int | None) -> Program:
        """Under `training.recompute = "auto"`, the first level at which the step fits."""
        if program.config.training.recompute != "auto" or memory is None or _fits(program, memory):
            return program  # As it stands, it recomputes nothing.
        for level in ("selective", "full"):
            program = self._build(with_training(program.config, recompute=level), program.layout)
            if _fits(program, memory):
                break
        logger.info('The step is too large without recomputation, so it takes "%s".', level)
        return program

    def _build(self, config: Config, layout: Layout, fused: int = 1) -> Program:
        program = Program(
            config,
            vocab_size=self.vocab_size,
            train_tokens=self.train_tokens,
            devices=self.devices,
            layout=layout,
            fused=fused,
            optimizer=self.optimizer,
            length=self.length,
        )
        if self.cache:
            self.cache.share(program)
        return program

    def _tuned(self, config: Config, layout: Layout) -> Program:
        tuning = config.wgpu.training.startup_autotune
        target = tuning.target_device_memory_mb * _MIB
        memory = min(target, self.memory or target)
        least = max(tuning.min_batch_size, least_batch_size(config))
        most = max(tuning.max_batch_size or config.training.batch_size, least)
        # The smallest batch decides the layout and recomputation: a larger one is not worth them.
        first = self._within(memory, with_training(config, batch_size=least), layout)
        first = self._recomputing(first, memory)
        config = with_training(config, recompute=first.config.training.recompute)
        programs, probes = {least: first}, []

        def fits(size: int) -> bool:
            if size not in programs:
                programs[size] = self._build(with_training(config, batch_size=size), first.layout)
            needed = step_memory(programs[size])
            amount = "more than the device has" if needed is None else f"{needed / _MIB:,.1f} MiB"
            probes.append(f"training.batch_size = {size} needs {amount}")
            logger.info("Autotuning: %s.", probes[-1])
            return needed is not None and needed <= memory

        size = largest_fit(fits, least, most, tuning.binary_search)
        if size is None:
            limit = "" if memory == target else f", of which the device has {memory // _MIB}"
            raise InputError(
                "No batch fits wgpu.training.startup_autotune.target_device_memory_mb = "
                f"{tuning.target_device_memory_mb}{limit}: {'; '.join(probes)}."
            )
        logger.info("Autotuning chose training.batch_size = %d.", size)
        return programs[size]


def _batch_shape(config: Config, rows: int | None) -> tuple[int | None, int, int]:
    return rows, config.training.batch_size, config.training.block_size


def _may_fuse(config: Config) -> bool:
    """A tuned batch already fills the memory that the user allows."""
    return config.training.fuse_micro_batches and not config.wgpu.training.startup_autotune.enabled


def _fits(program: Program, memory: int) -> bool:
    needed = step_memory(program)
    return needed is not None and needed <= memory


def _as_resumed(config: Config, layout: Layout, resume: CheckpointRef) -> tuple[Config, Layout]:
    """Keeps a tuned batch size, and under `auto` the rows per step.

    If the user has changed the batch keys they stand, and the resume is then refused or not.
    """
    stored = read_config(resume.run).training
    is_unchanged = _batch_asked_for(config.training) == _batch_asked_for(stored)
    if config.wgpu.training.startup_autotune.enabled:
        config = with_training(config, batch_size=resume.meta["batch_size"])
    if config.training.rows_per_step or not is_unchanged:
        return config, layout
    rows = read_info(resume.run)["identity"]["rows_per_step"]
    kept = with_training(config, rows_per_step=rows, target_effective_batch_size=None)
    fitting = with_most_replicas(kept, layout)
    if fitting is None:
        return config, layout
    if fitting.replicas < layout.replicas:
        message = "The run's %d rows per step suit only %d of the %d replicas at hand."
        logger.warning(message, rows, fitting.replicas, layout.replicas)
    return kept, fitting


def _batch_asked_for(training: TrainingConfig) -> int:
    target = training.target_effective_batch_size
    return target or training.batch_size * training.gradient_accumulation_steps
