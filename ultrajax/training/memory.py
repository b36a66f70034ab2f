"""How much memory a step needs and a device has, and advice for a run that does not fit."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from ultrajax import runtime
from ultrajax.config import Config
from ultrajax.config.staging import stage_configs
from ultrajax.errors import InputError, UltrajaxError
from ultrajax.models.blueprint import Blueprint
from ultrajax.parallel.layout import Layout
from ultrajax.parallel.mesh import Device
from ultrajax.training.batch_split import largest_divisor, layout_on, least_batch_size, split_batch
from ultrajax.training.program import Phase, Program

logger = logging.getLogger(__name__)

MOST_LAYERS = 1024  # the time to trace a model grows with them, however narrow they are


def bytes_per_parameter(config: Config, moments: int = 2) -> int:
    """Of a weight, its gradient and so many moments."""
    keys = config.optimizer
    return 2 * (4 if keys.master_weights else 2) + moments * jnp.dtype(keys.state_dtype).itemsize


def device_memory(devices: Sequence[Device]) -> int | None:
    """The bytes that JAX may use on each device; None for a CPU."""
    local = [device for device in devices if device in jax.local_devices()]
    # An allocator that reserves nothing reports a limit of 0.
    return ((local[0].memory_stats() or {}).get("bytes_limit") or None) if local else None


def usable_memory(devices: Sequence[Device]) -> int | None:
    """As `device_memory`, but a CPU has all of the host's."""
    return runtime.host_memory() if devices[0].platform == "cpu" else device_memory(devices)


def require_room(config: Config, devices: Sequence[Device]) -> None:
    """Refuses what is plainly too large for the devices, without data or compiling."""
    layout = layout_on(config, devices, quiet=True)
    if fault := plain_excess(config, layout, len(devices), usable_memory(devices)):
        raise InputError(fault)
    for index, stage in enumerate(stage_configs(config)):
        try:
            require_room(stage, devices)
        except InputError as error:
            raise InputError(f"Under training.stages[{index}]: {error}") from None


def plain_excess(config: Config, layout: Layout, devices: int, memory: int | None) -> str | None:
    """What cannot fit in `memory` bytes on each device under any setting, if anything."""
    model, training = config.model, split_batch(config, layout.replicas).training
    if model.n_layer > MOST_LAYERS:
        raise InputError(f"model.n_layer = {model.n_layer:,} is past the limit of {MOST_LAYERS:,}.")
    if memory is None:
        return None
    limit = f"The limit is a device's {memory / 2**30:,.1f} GiB."
    is_auto = config.parallel.mode == "auto"  # which may use the devices in another way
    devices = (config.parallel.world_size or devices) if is_auto else layout.devices
    blueprint = Blueprint(model, model.vocab_size or 1, training.frozen, jnp.dtype("bfloat16"))
    parameters = blueprint.parameter_count
    keeps_moments = not (config.optimizer.is_custom or config.parallel.fsdp.cpu_offload)
    state = parameters * bytes_per_parameter(config, int(keeps_moments))
    state = (state + blueprint.frozen_bytes) // devices
    if state > memory:
        return (
            f"A model of {parameters:,} parameters (model.n_layer = {model.n_layer:,}, "
            f"model.n_embd = {model.n_embd:,}) needs over {state / 2**30:,.1f} GiB on each of "
            f"{devices} devices to train. {limit}"
            + "".join(f"\nTry {remedy}" for remedy in _narrower_state(config))
        )
    # Even with recomputation, the input of each layer is kept, in 16 bits at the least.
    tokens = training.batch_size * (training.tbptt_chunk_size or training.block_size)
    sharing = (devices if is_auto else layout.stages * layout.context) * least_batch_size(config)
    kept = tokens * model.n_embd * model.n_layer * 2 // sharing
    if kept > memory and not config.wgpu.training.startup_autotune.enabled:
        return (
            f"The activations of training.batch_size = {training.batch_size:,} rows of "
            f"training.block_size = {training.block_size:,} need over {kept / 2**30:,.1f} GiB. "
            f"{limit} Use a smaller batch size; training.rows_per_step keeps the gradient."
        )
    return None


def require_fit(program: Program, phase: Phase) -> None:
    """Refuses a compiled step that needs more than a device has, before the system kills it."""
    needed = _phase_memory(program, phase)
    memory = usable_memory(program.partitioner.mesh.local_devices)
    if needed and memory and needed > memory:
        sizes = f"needs {needed / 2**30:,.1f} GiB, and the limit is {memory / 2**30:,.1f} GiB"
        raise InputError(_advice(program, f"The step does not fit on a device: it {sizes}."))


def step_memory(program: Program) -> int | None:
    """The compiled step's peak bytes on each device; None if the compiler finds it too large."""
    # A warm-up, in float32 or with no token skipped, takes more than the steps after it.
    needs = [_phase_memory(program, phase) for phase in (program.phase_at(0), None)]
    return None if None in needs else max(filter(None, needs))


def _phase_memory(program: Program, phase: Phase | None) -> int | None:
    try:
        analysis = program.compile_step(phase).memory_analysis()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not _is_out_of_memory(error):
            raise
        logger.info("The compiler refuses this step: %s", str(error).splitlines()[0])
        return None
    assert analysis is not None, "XLA gives one for every CPU, GPU and TPU"
    arrays = analysis.argument_size_in_bytes + analysis.output_size_in_bytes
    return arrays - analysis.alias_size_in_bytes + analysis.temp_size_in_bytes


def _is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)


@contextlib.contextmanager
def out_of_memory_advice(program: Program) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # JAX raises either type, depending on where the allocation failed.
        if not _is_out_of_memory(error):
            raise
        cause = f"The device ran out of memory ({str(error).splitlines()[0]})"
        raise UltrajaxError(_advice(program, cause)) from error


def _narrower_state(config: Config) -> Iterator[str]:
    keys = config.optimizer
    if keys.state_dtype == "float32" and not keys.is_custom:
        yield "moments of half the size: --config.optimizer.state_dtype=bfloat16"
    if keys.master_weights:
        yield "weights and gradients of half the size: --config.optimizer.master_weights=false"


def _advice(program: Program, cause: str) -> str:
    training, layout = program.config.training, program.layout
    remedies = []
    if program.fused > 1:
        remedies.append("one micro-batch at a time: --config.training.fuse_micro_batches=false")
    if training.batch_size > 1:
        smaller = largest_divisor(training.batch_size, training.batch_size - 1)
        parts = program.rows_per_step // (layout.replicas * smaller)
        remedies.append(
            "a smaller batch with more accumulation, which gives the same gradient: "
            f"--config.training.batch_size={smaller} "
            f"--config.training.gradient_accumulation_steps={parts}"
        )
    if training.recompute in ("none", "selective"):
        remedies.append("recomputation: --config.training.recompute=auto")
    remedies += _narrower_state(program.config)
    if layout.weight_shards > 1 and not layout.fsdp:
        mode = "hybrid_2d" if layout.tensor > 1 else "fsdp"
        keys = "" if program.config.parallel.mode == "auto" else f" --config.parallel.mode={mode}"
        remedies.append(f"sharding the weights: --config.parallel.fsdp.enabled=true{keys}")
    fixed = program.blueprint.parameter_count * bytes_per_parameter(program.config) / 2**30
    remedies.append(
        f"a shorter training.block_size, or a smaller model: its weights, gradients and moments "
        f"take {fixed:.1f} GiB at any batch size"
    )
    listed = "".join(f"\n  - {remedy}" for remedy in remedies)
    return f"{cause}\nTry:{listed}"
