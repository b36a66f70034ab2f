"""Compares a back end of an op with its reference, on the few small calls of the op's `samples`.

As a program, this is the process in which `first_use` checks a kernel.
"""

import contextlib
import faulthandler
import functools
import importlib
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ultrajax_kernels import backends, cards, first_use
from ultrajax_kernels.first_use import Verdict
from ultrajax_kernels.sample import Sample

HANG_SECONDS = 60  # for one run of a compiled sample, which takes milliseconds
_RUNS = 3  # a race may not show the first time


def samples(op: str) -> list[Sample]:
    """In the 16-bit type that the target computes in."""
    capability = backends.current_target().compute_capability
    dtype = jnp.float16 if capability and capability < cards.AMPERE else jnp.bfloat16
    return importlib.import_module(f"{__package__}.{op}.samples").samples(dtype)


def refusal(sample: Sample, backend: str) -> str | None:
    try:
        jax.eval_shape(functools.partial(sample.op, backend=backend), *sample.arguments)
    except backends.UnsupportedBackend as error:
        return str(error)
    return None


def results(sample: Sample, backend: str) -> Callable[..., dict[str, jax.Array]]:
    """Maps the sample's arguments to its outputs and gradients, by name."""

    def run(*arguments: Any) -> dict[str, jax.Array]:
        op = functools.partial(sample.op, backend=backend)
        if sample.has_gradients:
            output, backward = jax.vjp(op, *arguments)
            found = {"output": output, "gradient": backward(jax.tree.map(_cotangent, output))}
        else:
            found = {"output": op(*arguments)}
        leaves = jax.tree.leaves_with_path(found)
        return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}

    return run


def compare(
    op: str,
    backend: str,
    starting: Callable[[], None] = lambda: None,
    running: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
) -> Verdict:
    """Calls `starting` once the references are known, and runs the back end inside `running`."""
    every = samples(op)
    expected = [_expected(sample) for sample in every]
    starting()
    errors, refusals = {}, []
    for number, (sample, true) in enumerate(zip(every, expected, strict=True), start=1):
        try:
            compiled = _compile(results(sample, backend), sample.arguments)
        except backends.UnsupportedBackend as refusal:
            refusals.append(str(refusal))
            continue
        with running():
            runs = [jax.device_get(compiled(*sample.arguments)) for _ in range(_RUNS)]
        for name, x in true.items():
            error = max(_error(run[name], x) for run in runs)
            errors[f"{name} of sample {number}"] = error, sample.tolerance
    if not errors:
        return Verdict("refused", refusals[0])
    worst = max(errors, key=lambda name: errors[name][0] / errors[name][1])
    error, limit = errors[worst]
    finding = f"{worst} is off by {error:.1e} (limit {limit:.1e})"
    return Verdict("passed" if error <= limit else "failed", finding)


def _expected(sample: Sample) -> dict[str, np.ndarray]:
    widened = jax.tree.map(lambda x: np.asarray(x, np.float32), sample.arguments)
    with jax.default_matmul_precision("highest"):
        return jax.device_get(_compile(results(sample, "reference"), widened)(*widened))


def _compile(function: Callable[..., Any], arguments: Any) -> Any:
    # XLA's search for the fastest products would take minutes.
    quick: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    options = quick if jax.default_backend() == "gpu" else {}
    return jax.jit(function, compiler_options=options).lower(*arguments).compile()


def _cotangent(like: jax.Array) -> np.ndarray:
    """Odd eighths, which every float type holds exactly."""
    eighths = 2 * np.random.default_rng(like.size).integers(-4, 4, like.shape) + 1
    return np.asarray(eighths / 8).astype(like.dtype)


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    error = np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1)
    return float(error) if np.isfinite(error) else np.inf


@contextlib.contextmanager
def _ended_if_it_hangs() -> Iterator[None]:
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def main() -> None:
    request = json.loads(sys.argv[1])
    if request["ordinal"] is not None:
        jax.config.update("jax_cuda_visible_devices", str(request["ordinal"]))
        jax.config.update("jax_platforms", "cuda")  # or JAX would go on with the CPU
    jax.config.update("jax_enable_compilation_cache", False)
    aim = request["target"] | {"compute_capability": tuple(request["target"]["compute_capability"])}
    is_this_card = backends.Target(**aim) == backends.current_target()
    with contextlib.nullcontext() if is_this_card else backends.target(**aim):
        starting = functools.partial(print, first_use.STARTED, flush=True)
        verdict = compare(request["op"], "pallas", starting, _ended_if_it_hangs)
    print(first_use.VERDICT + json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
