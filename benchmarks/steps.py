"""Checks and times the trainer's own step."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

import ultrajax
from benchmarks.case import Measure
from benchmarks.compare import disagreement
from benchmarks.memory import peak_gib
from benchmarks.profiling import print_profile
from benchmarks.stepping import Stepper, random_batch
from benchmarks.threads import compilers
from benchmarks.timing import Measurement
from ultrajax.models.lora import factor_names
from ultrajax.training.chips import peak_flops
from ultrajax.training.fitting import Fitter
from ultrajax.training.memory import device_memory
from ultrajax.training.program import Program
from ultrajax_kernels import backends

logger = logging.getLogger(__name__)

CARDS = {"sm80": ("NVIDIA A100", "8.0"), "sm75": ("Tesla T4", "7.5")}
LOSS_TOLERANCE = 2e-3
GRADIENT_TOLERANCE = 5e-2  # of any one weight's gradient, after bfloat16 through every layer
FLOAT8_GRADIENT_TOLERANCE = 0.3  # one product of E5M2 and E4M3 values is off by 6%
LONGEST_PROFILED_MS = 1000  # a longer step has so many kernels that its trace takes minutes
ONE_ROW = {"training.batch_size": 1, "training.gradient_accumulation_steps": 1}
# Scanning keeps the reference quick to compile, and recomputing keeps its attention in memory.
REFERENCE = {
    "training.precision": "float32",
    "training.recompute": "full",
    "model.scan_layers": True,
}


def prepare_step(
    preset: str,
    overrides: Mapping[str, Any],
    checked_with: Mapping[str, Any],
    card: str | None = None,
) -> Measure:
    def for_card(function: Callable[..., Any], *arguments: Any) -> Any:
        """A target holds for one thread."""
        with backends.target("gpu", *CARDS[card]) if card else contextlib.nullcontext():
            return function(*arguments)

    start = time.perf_counter()
    program = for_card(preset_program, preset, overrides)
    checked = {**overrides, **ONE_ROW, **checked_with}
    kernels = {f"model.kernels.{op}": "reference" for op, _ in program.config.model.kernels}
    sides = [
        for_card(preset_program, preset, keys)
        for keys in (checked, {**checked, **REFERENCE, **kernels})
    ]
    for_card(program.lower_step)
    # Compiling is most of a case's time, so the other programs compile meanwhile.
    with compilers() as pool:
        initial = [pool.submit(one.compile_init) for one in (program, sides[0])]
        gradients = [pool.submit(for_card, side.compile_gradients) for side in sides]
        for_card(program.compile_step)
        compile_s = time.perf_counter() - start
    for future in initial:
        future.result()
    checks = [(side, compiled.result()) for side, compiled in zip(sides, gradients, strict=True)]
    return partial(_measure, program, checks, compile_s)


def _measure(
    program: Program, checks: Sequence[tuple[Program, Any]], compile_s: float, profile: bool
) -> Measurement:
    logger.info("  kernels: %s", program.kernels)
    fault = _check(checks)
    stepper, batch = Stepper(program), random_batch(program)
    call = partial(stepper.step, batch)
    gib = peak_gib(call)
    ms = stepper.step_ms(batch)
    if profile and ms < LONGEST_PROFILED_MS:
        print_profile(call)
    elif profile:
        logger.info("  not profiled: the step takes over %d ms", LONGEST_PROFILED_MS)
    # A step that is skipped as non-finite is not the step that we mean to time.
    if not np.isfinite(call()["grad_norm"]):
        fault = fault or "the timed step's gradient is not finite"

    device = jax.devices()[0]
    peak = peak_flops(device.device_kind)
    tokens_per_s = program.rows_per_step * program.config.training.block_size / ms * 1e3
    return Measurement(
        ms,
        gib,
        compile_s,
        device.platform,
        device.device_kind,
        tokens_per_s=tokens_per_s,
        mfu=tokens_per_s * program.flops_per_token / peak if peak else None,
        disagreement=fault,
    )


def preset_program(preset: str, overrides: Mapping[str, Any]) -> Program:
    config = ultrajax.load_config(preset, overrides=dict(overrides))
    if config.model.vocab_size is None:
        raise ValueError(f"A step case loads no tokenizer, so {preset} needs model.vocab_size.")
    devices = jax.devices()[:1]
    return Fitter(devices, device_memory(devices), config.model.vocab_size, 10**9).program(config)


def _check(sides: Sequence[tuple[Program, Any]]) -> str | None:
    state = sides[0][0].init_state()
    if lora := sides[0][0].blueprint.lora:  # While B is zero, so is the gradient of A.
        normal = np.random.default_rng(0).standard_normal
        for name in (factor_names(target)[1] for target in lora.targets):
            state.params[name] += 0.01 * normal(state.params[name].shape, np.float32)

    def held_by(side: Program) -> Any:
        """The reference has its frozen weights in float32."""
        return jax.tree.map(lambda one, like: one.astype(like.dtype), state, side.state_shapes())

    ours, reference = (gradients(held_by(side), random_batch(side)) for side, gradients in sides)
    in_float8 = sides[0][0].precision == "float8"
    return disagreement("loss", ours[0], reference[0], LOSS_TOLERANCE) or disagreement(
        "gradient",
        ours[1],
        reference[1],
        FLOAT8_GRADIENT_TOLERANCE if in_float8 else GRADIENT_TOLERANCE,
    )
