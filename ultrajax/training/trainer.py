"""Starts or resumes a run. Whatever can be refused is refused before anything is written."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

from etils import epath

from ultrajax import runtime
from ultrajax.callback import Callback
from ultrajax.config import Config
from ultrajax.config.loading import revised
from ultrajax.config.optimizer import GIVEN
from ultrajax.data import Data, open_data
from ultrajax.data.loader import for_records
from ultrajax.data.stages import StagedData
from ultrajax.errors import Diverged, InputError
from ultrajax.inference.generation import Tokenizers
from ultrajax.loggers import run_threads
from ultrajax.models import eight_bit
from ultrajax.optim.custom import OptimizerFactory
from ultrajax.optim.schedules import announce_shortened_warmup
from ultrajax.parallel.mesh import available_devices
from ultrajax.parallel.process_group import ProcessGroup
from ultrajax.parallel.processes import joined, require_alike
from ultrajax.runs.directory import RunDirectory, open_run
from ultrajax.runs.launch import Launch, launch_config, resolve_launch
from ultrajax.runs.layout import HUB_COMMITS, read_hub_commits, tokenizer_dir
from ultrajax.runs.logs import keeping_early_messages
from ultrajax.runs.metrics import metrics_by_step
from ultrajax.runs.origin import origin, warn_of_replaced_origin
from ultrajax.runs.pinning import pinning_for_saves
from ultrajax.runs.resume import check_resume, history
from ultrajax.training import hooks, resuming
from ultrajax.training.callbacks import Callbacks
from ultrajax.training.fitting import Fitter
from ultrajax.training.harness import Harness, HarnessTasks, require_harness
from ultrajax.training.initial_weights import base_model
from ultrajax.training.loop import Hook, LoopState, run_loop
from ultrajax.training.memory import device_memory, out_of_memory_advice, require_room
from ultrajax.training.monitor import Monitor
from ultrajax.training.overlap import Overlap
from ultrajax.training.program import Program
from ultrajax.training.program_cache import ProgramCache
from ultrajax.training.rate_jump import without_rate_jump
from ultrajax.training.stages import Stages
from ultrajax.training.transfer import Transfer, with_imported_weights
from ultrajax.training.trigger import with_encoded_trigger
from ultrajax_kernels import first_use

logger = logging.getLogger(__name__)

_DIVERGED = "The last validation loss is not finite. Try a lower optimizer.learning_rate."


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """`loss` and `sample` are None if the run was already finished; only process 0 has a sample.

    `val_loss` is the latest, or None if nothing was validated.
    """

    run_dir: epath.Path
    step: int
    val_loss: float | None
    loss: float | None = None
    sample: str | None = None


def train(
    config: Config,
    callbacks: Sequence[Callback] = (),
    optimizer: OptimizerFactory | None = None,
    data: Sequence[Any] | None = None,
    *,
    program_cache: ProgramCache | None = None,
    overlap: Overlap | None = None,
) -> TrainResult:
    """Trains to the end of the run, to `training.stop_at_step`, or until a callback stops it.

    Args:
        config: from `load_config`.
        callbacks: instances of `ultrajax.Callback`.
        optimizer: a function from the learning-rate schedule to an optax transformation, which
            replaces AdamW and its weight decay. Clipping and `training.module_lr_scales` apply.
        data: strings or records, such as a list or a `datasets.Dataset`, which are read as a
            `custom` source's would be.
        program_cache: how `ultrajax sweep` shares compiled programs between its runs.
        overlap: how it overlaps their steps.

    A run made with `optimizer` or `data` resumes only when it is given them again.
    """
    runtime.configure()
    if optimizer is not None:
        config = revised(config, {"optimizer": {"name": GIVEN}})
    if data is not None:
        config = for_records(config)
    with (
        keeping_early_messages(),
        joined(config) as process_group,
        contextlib.ExitStack() as source_locks,
    ):
        if process_group.size > 1:
            runtime.compile_alike()
            first_use.agree(lambda failures: process_group.gather("kernels", failures))
        return _train(
            config,
            Callbacks(callbacks, process_group),
            optimizer,
            data,
            program_cache,
            overlap,
            process_group,
            source_locks,
        )


def _train(
    config: Config,
    callbacks: Callbacks,
    optimizer: OptimizerFactory | None,
    records: Sequence[Any] | None,
    cache: ProgramCache | None,
    overlap: Overlap | None,
    process_group: ProcessGroup,
    source_locks: contextlib.ExitStack,
) -> TrainResult:
    """`source_locks` keeps a live run from pruning the checkpoint that this one starts from."""
    require_harness(config.training.harness)
    launch = Launch.from_json(
        process_group.broadcast("launch", lambda: resolve_launch(config, source_locks).to_json())
    )
    config = launch_config(launch, config)
    if launch.resume is not None:
        config = resuming.with_rows_of_run(config, launch.resume)
    devices = available_devices(config.parallel)
    require_room(config, devices)  # before any data is prepared
    resumed = launch.resume and launch.resume.run
    tokenizer = resuming.fitted_tokenizer(config, resumed)
    data = open_data(config, process_group, records, tokenizer, read_hub_commits(resumed))
    config = with_encoded_trigger(config, lambda: data.tokenizer)
    fitter = Fitter(
        devices, device_memory(devices), data.vocab_size, data.epoch_tokens, optimizer, cache
    )
    program = fitter.program(config, launch.resume)
    staged = StagedData(config, data, process_group, records)
    stages = Stages(fitter.stage_programs(config, program), staged)
    identity = _identity(program, staged) | program.task.open(data, process_group)
    fused = [each.fused for each in stages.programs]
    fitted = {"layout": str(program.layout), "fused micro-batches": fused}
    require_alike(process_group, program.config.to_dict() | identity | fitted)
    check_resume(launch, config, identity, data.continues)
    if process_group.is_main:
        warn_of_replaced_origin(launch, config)
    if launch.resume is not None and launch.resume.step >= program.length.last_step:
        return _already_done(launch, program)
    launch = Launch.from_json(
        process_group.broadcast("from", lambda: without_rate_jump(launch, program).to_json())
    )
    if config.generation.prompt is not None:
        Tokenizers(config, data.tokenizer, data.vocab_size).encode(config.generation.prompt)
    harness = config.training.harness
    tasks = HarnessTasks(harness, data.tokenizer) if harness.tasks else None
    launch = with_imported_weights(launch, config)
    transfer = (
        None
        if launch.init is None
        else Transfer(program, launch.init, data.tokenizer, source_locks)
    )
    # Lowering leaves the devices alone; pinning would hold up whatever ran on them.
    with pinning_for_saves(program.state_shapes(), devices[: program.layout.devices]):
        program.lower_step(program.dtype)

    info = _describe(program) | history(launch, config) | base_model(launch, program.blueprint)
    info |= origin(launch) | {HUB_COMMITS: staged.hub_commits}
    with open_run(launch, config, identity, info, process_group) as run:
        try:
            process_group.gather("opened")
            with out_of_memory_advice(program):
                result = _run(
                    stages, run, transfer, tasks, callbacks, overlap, process_group, source_locks
                )
        except BaseException:
            run.discard_if_unused()
            raise
    logger.info("Step %d is saved in %s", result.step, run.path)
    if not math.isfinite(result.val_loss or 0.0):
        raise Diverged(_DIVERGED)
    return result


def _run(
    stages: Stages,
    run: RunDirectory,
    transfer: Transfer | None,
    tasks: HarnessTasks | None,
    callbacks: Callbacks,
    overlap: Overlap | None,
    process_group: ProcessGroup,
    source_locks: contextlib.ExitStack,
) -> TrainResult:
    program, data = stages.programs[0], stages.data.stages[0]
    _announce(program, run)
    stages.announce()
    validate = hooks.Validate(program, stages.data, run, callbacks, process_group)
    save = hooks.Save(program, run, validate, callbacks)
    step = run.launch.resume.step if run.launch.resume else 0
    current = stages.program_at(step)
    phase = current.phase_at(step)
    current.lower_step(phase)
    # The step takes longest to compile, and leaves Python free to do the rest meanwhile.
    # No model may run before it is done: cuDNN cannot capture a graph while XLA is tuning.
    with run_threads(1, "compiling") as pool:
        compiled = pool.submit(current.compile_step, phase)
        loop = _first_state(program, data, run, transfer, process_group)
        source_locks.close()
        save.compile(loop.state.params)
        validate.compile(loop.state.params)
    compiled.result()
    stages.require_fit(step)

    monitor = Monitor(program, run, callbacks, shown=process_group.is_main)
    sample = hooks.Sample(program, data, run, loop.state.params)
    profile = hooks.Profile(program.config.logging.profile_steps, run)
    harness: list[Hook] = [Harness(program, tasks, run, loop)] if tasks else []
    in_order = [monitor, profile, validate, *harness, save, sample]
    if overlap:
        overlap.admit(stages.programs)
        in_order.append(overlap)
    with contextlib.closing(stages.batches(loop.step, loop.position)) as batches:
        run_loop(stages.program_at, program.task, loop, batches, in_order, callbacks, process_group)
    text = sample.text if process_group.is_main else None
    return TrainResult(run.path, loop.step, validate.loss, monitor.last_line.get("loss"), text)


def _first_state(
    program: Program,
    data: Data,
    run: RunDirectory,
    transfer: Transfer | None,
    process_group: ProcessGroup,
) -> LoopState:
    resume, branches = run.launch.resume, run.launch.branches
    if process_group.is_main and (resume is None or branches):
        data.tokenizer.save(tokenizer_dir(run.path))
    if resume is not None:
        origin = f"Branching from {resume.run}, at" if branches else "Resuming from"
        logger.info("%s step %d.", origin, resume.step)
        state = resuming.restored(resume, program.state_shapes())
        return LoopState(resume.step, state, resume.meta["data_position"])
    return LoopState(0, program.init_state(transfer.weights() if transfer else None), None)


def _identity(program: Program, staged: StagedData) -> dict[str, Any]:
    """What a resume compares beside the config."""
    data, *later = staged.stages
    identity = {
        "tokenizer": data.tokenizer.fingerprint,
        "data": data.fingerprint,
        "rows_per_step": program.rows_per_step,
    }
    if later:
        identity["stage_data"] = [each.fingerprint for each in later]
    if program.optimizer.custom:
        identity["optimizer"] = program.optimizer.state_fields(program.state_shapes().optimizer)
    return identity


def _already_done(launch: Launch, program: Program) -> TrainResult:
    checkpoint = launch.resume
    assert checkpoint is not None
    if launch.branches:
        raise InputError(
            f"A branch from step {checkpoint.step} of {checkpoint.run} has no step to take: its "
            f"config ends at step {program.length.last_step}. A length counts from the parent's "
            "first step."
        )
    last = metrics_by_step(checkpoint.run).get(checkpoint.step, {})
    if last.get("val_loss", 0.0) is None:  # as JSON holds NaN
        raise Diverged(_DIVERGED)
    finished = checkpoint.step >= program.length.total_steps
    reason = "is finished" if finished else "has reached training.stop_at_step"
    logger.info("The run in %s %s: step %d.", checkpoint.run, reason, checkpoint.step)
    return TrainResult(checkpoint.run, checkpoint.step, checkpoint.meta.get("val_loss"))


def _describe(program: Program) -> dict[str, Any]:
    return {
        "devices": [program.device.device_kind] * program.layout.devices,
        "layout": dataclasses.asdict(program.layout),
        "batch_size": program.config.training.batch_size,
        "gradient_accumulation_steps": program.micro_batches,
        "precision": program.precision,
        "kernels": program.kernels,
        "last_step": program.length.last_step,
        "parameters": program.blueprint.parameter_count,
        "flops_per_token": program.flops_per_token,
        "step_costs": program.length.spending.to_json(),
        "vocab_size": program.blueprint.vocab_size,
    }


def _announce(program: Program, run: RunDirectory) -> None:
    logger.info(
        "Training %s parameters in %s on %s, for %s steps of %d x %d tokens.",
        f"{program.blueprint.parameter_count:,}",
        program.precision,
        f"{program.device.device_kind} ({program.layout})",
        f"{program.length.total_steps:,}",
        program.rows_per_step,
        program.config.training.block_size,
    )
    if frozen := program.blueprint.frozen_bytes:
        logger.info("The frozen weights take %.2f GiB.", frozen / 2**30)
        if not (run.launch.init or run.launch.resume):
            logger.warning("They stay random, since training.init_checkpoint_path is not set.")
    if program.config.training.precision == "float8" != program.precision:
        logger.info(
            "Float8 is not in use: here it pays from a width of %d.", eight_bit.least_width()
        )
    announce_shortened_warmup(program.config, program.length.total_steps)
    logger.info("Kernels: %s.", ", ".join(f"{op} {name}" for op, name in program.kernels.items()))
    logger.info("Run directory: %s", run.path)
