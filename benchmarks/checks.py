"""What a check of benchmarks/accuracy/ is, and the two usual kinds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from ultrajax import runtime
from ultrajax_kernels.backends import UnsupportedBackend

TOLERANCE = 1e-2  # of any output or gradient, relative by norm
TIMES_XLA = 2  # how many times the XLA form's error is allowed
# A float32 result has no rounding to compare: the fast exponential bounds it instead.
ALWAYS_ALLOWED = 1e-5

Op = Callable[..., Any]


class Verdict(NamedTuple):
    passed: bool
    finding: str


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[], Verdict]


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def accuracy_check(
    name: str,
    op: Op,
    inputs: Callable[[], Sequence[Any]],
    gradients: bool = True,
    tolerance: float = TOLERANCE,
    times_xla: float = TIMES_XLA,
) -> Check:
    """Every output and gradient of `op(*inputs(), backend="pallas")` is near the reference's, no
    more than `times_xla` as far from it as the XLA form's, and has the same bits when repeated.

    The inputs are trees of float arrays; `op` closes over the rest.
    """

    def run() -> Verdict:
        arguments = inputs()
        kernel = _results(op, "pallas", gradients)
        shapes = jax.eval_shape(partial(op, backend="xla"), *arguments)
        generator = np.random.default_rng(0)
        cotangent = jax.tree.map(
            lambda y: generator.standard_normal(y.shape, np.float32).astype(y.dtype), shapes
        )
        ours, again = kernel(arguments, cotangent), kernel(arguments, cotangent)
        plain = _results(op, "xla", gradients)(arguments, cotangent)
        widened = jax.tree.map(lambda x: np.asarray(x, np.float32), (arguments, cotangent))
        with jax.default_matmul_precision("highest"):
            true = _results(op, "reference", gradients)(*widened)
        if not all(np.array_equal(ours[key], again[key], equal_nan=True) for key in ours):
            return Verdict(False, "two calls gave different bits")
        errors = {key: (_error(ours[key], x), _error(plain[key], x)) for key, x in true.items()}
        return _judge(errors, tolerance, times_xla)

    return Check(name, run)


def refusal_check(name: str, op: Op, shapes: Sequence[Any]) -> Check:
    """The kernel refuses inputs like these ShapeDtypeStructs, and `auto` takes another back end."""

    def run() -> Verdict:
        jax.eval_shape(partial(op, backend="auto"), *shapes)
        try:
            jax.eval_shape(partial(op, backend="pallas"), *shapes)
        except UnsupportedBackend as refusal:
            return Verdict(True, str(refusal))
        return Verdict(False, "the kernel accepted them")

    return Check(name, run)


def _results(op: Op, backend: str, gradients: bool) -> Callable[[Any, Any], dict[str, np.ndarray]]:
    # With XLA's autotuning, compiling would take minutes.
    @partial(jax.jit, compiler_options=runtime.compiler_options(jax.default_backend()))
    def both_passes(arguments: Any, cotangent: Any) -> dict[str, Any]:
        if gradients:
            output, backward = jax.vjp(partial(op, backend=backend), *arguments)
            results = {"output": output, "gradient": backward(cotangent)}
        else:
            results = {"output": op(*arguments, backend=backend)}
        leaves = jax.tree.leaves_with_path(results)
        return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}

    return lambda *arguments: {
        key: np.asarray(x).astype(np.float64) for key, x in both_passes(*arguments).items()
    }


def _error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1))


def _judge(errors: dict[str, tuple[float, float]], tolerance: float, times_xla: float) -> Verdict:
    """Takes the kernel's and the XLA form's error by array. Names the faults, or else the worst."""
    faults = [
        key
        for key, (ours, plain) in errors.items()
        if not ours <= min(tolerance, max(ALWAYS_ALLOWED, times_xla * plain))
    ]
    named = faults or [max(errors, key=lambda key: errors[key][0])]
    findings = ("{} is off by {:.1e} (XLA: {:.1e})".format(key, *errors[key]) for key in named)
    return Verdict(not faults, "; ".join(findings))
