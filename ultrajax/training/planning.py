"""What a config would need on some devices, from compiling its real step for them."""

import contextlib
import dataclasses
import json
import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from ultrajax import runtime
from ultrajax.config import Config
from ultrajax.config.loading import revised
from ultrajax.data import open_data
from ultrajax.parallel.mesh import available_devices
from ultrajax.parallel.topologies import absent_devices
from ultrajax.parallel.traffic import sent_bytes
from ultrajax.training.batch_split import layout_on
from ultrajax.training.estimates import memory_parts, time_estimate
from ultrajax.training.fitting import Fitter
from ultrajax.training.layout_search import LayoutSearch, tries
from ultrajax.training.memory import device_memory, plain_excess, step_memory, usable_memory
from ultrajax.training.trigger import with_encoded_trigger

logger = logging.getLogger(__name__)

_SUGGESTIONS = 3
_ANY_CORPUS_TOKENS = 10**9  # sets the length of an epoch, on which no figure here depends


def plan(config: Config, topology: str | None = None) -> dict[str, Any]:
    """Reads no data, unless only the tokenizer can tell the size of the vocabulary."""
    with _fitter(config, topology) as (config, fitter, room):
        layout = layout_on(config, fitter.devices, quiet=True)
        if excess := plain_excess(config, layout, len(fitter.devices), room):
            logger.warning("%s", excess)
        return _report(config, fitter, room)


def suggest(config: Config, topology: str | None = None) -> list[dict[str, Any]]:
    """The plans of the best few layouts that fit, fastest first, each with its `arguments`."""
    found: dict[Any, dict[str, Any]] = {}
    with _fitter(config, topology) as (config, fitter, room):
        ranked = LayoutSearch(config, fitter.vocab_size, fitter.devices).ranked(room)
        # `Fitter` settles the recomputation, so each layout is tried once.
        layouts = [one.layout for one in ranked]
        ranked = [one for index, one in enumerate(ranked) if one.layout not in layouts[:index]]
        for candidate in tries(ranked, _SUGGESTIONS):
            logger.info("Compiling %s.", candidate.layout)
            keys = candidate.keys
            report = _report(revised(config, keys), fitter, room)
            if report["fits"] is not False:
                found[candidate.layout] = {"arguments": " ".join(_arguments(keys, config))} | report
            if len(found) == _SUGGESTIONS:
                break
    if not found:
        logger.warning(
            'No layout fits on these %d devices. Try training.recompute = "auto", a smaller '
            "training.batch_size, or more devices.",
            len(fitter.devices),
        )
    return sorted(found.values(), key=lambda one: (one["estimate"] or {}).get("step_seconds", 0))


@contextlib.contextmanager
def _fitter(config: Config, topology: str | None) -> Iterator[tuple[Config, Fitter, int | None]]:
    """With the config that it takes, and the bytes that a program may use of a device."""
    runtime.configure()
    target: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if topology is None:
        devices = available_devices(config.parallel)
        memory, room = device_memory(devices), usable_memory(devices)
    else:
        if not jax.config.jax_platforms:
            jax.config.update("jax_platforms", "cpu")  # leaves this machine's accelerators alone
        absent = absent_devices(topology)
        devices, memory, target = absent.devices, absent.memory, absent.targeted()
        room = memory
    vocab_size = config.model.vocab_size or open_data(config).vocab_size
    encoded = with_encoded_trigger(config, lambda: open_data(config).tokenizer)
    with target:
        yield encoded, Fitter(devices, memory, vocab_size, _ANY_CORPUS_TOKENS), room


def _report(config: Config, fitter: Fitter, room: int | None) -> dict[str, Any]:
    started = time.perf_counter()
    program = fitter.program(config)
    programs = fitter.stage_programs(config, program)
    needs = [step_memory(each) for each in programs]
    needed = None if None in needs else max(filter(None, needs))
    seconds = time.perf_counter() - started
    if program.layout.devices < (found := len(fitter.devices)):
        logger.warning("The config uses %d of %d devices.", program.layout.devices, found)
    stages = [
        {
            "from_step": cost.from_step,
            "block_size": each.config.training.block_size,
            "batch_size": each.config.training.batch_size,
            "rows_per_step": each.rows_per_step,
            "flops_per_token": each.flops_per_token,
            "bytes_per_device": need,
        }
        for cost, each, need in zip(program.length.spending.costs, programs, needs, strict=True)
    ]
    return {
        "parameters": program.blueprint.parameter_count,
        "flops_per_token": program.flops_per_token,
        "bytes_per_device": needed,
        "bytes_by_part": memory_parts(program, needed),
        "device_bytes": room,
        "fits": None if needed and room is None else bool(needed and room and needed <= room),
        "estimate": time_estimate(programs, fitter.devices),
        "kernels": program.kernels,
        "precision": program.precision,
        "layout": dataclasses.asdict(program.layout),
        "recompute": program.config.training.recompute.replace("auto", "none"),
        "batch_size": program.config.training.batch_size,
        "rows_per_step": program.rows_per_step,
        "sent_bytes_per_device": sent_bytes(program.trace_step().jaxpr, program.partitioner.mesh),
        "compile_seconds": round(seconds, 1),
    } | ({"stages": stages} if config.training.stages else {})


def _arguments(keys: Mapping[str, Any], given: Any, path: str = "--config") -> Iterator[str]:
    """The flags that lay `keys` over `given`."""
    for key, value in keys.items():
        if isinstance(value, Mapping):
            yield from _arguments(value, getattr(given, key), f"{path}.{key}")
        elif value != getattr(given, key) or key in ("mode", "world_size"):  # else they may follow
            yield f"{path}.{key}={value if isinstance(value, str) else json.dumps(value)}"
