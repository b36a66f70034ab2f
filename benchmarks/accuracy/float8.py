"""Float8 is several percent from float32, so the kernels are held to the XLA form's distance."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks.checks import Check, accuracy_check, normal
from ultrajax_kernels import cross_entropy, experts, float8, swiglu

NEEDS_HOPPER = True
TOLERANCE = 0.13  # one product of E5M2 and E4M3 values is off by 6%, and SwiGLU chains three
TIMES_XLA = 1.2


def check(name: str, op: Any, exact: Any, inputs: Any) -> Check:
    def either(*arguments: Any, backend: str) -> Any:
        return (exact if backend == "reference" else op)(*arguments, backend=backend)

    return accuracy_check(name, either, inputs, tolerance=TOLERANCE, times_xla=TIMES_XLA)


def layer_inputs(tokens: int, *shapes: tuple[int, ...]) -> list[np.ndarray]:
    sizes = np.exp2(np.arange(tokens) % 4 - 2)[:, None]  # so that the tokens' scales differ
    weights = [normal(seed, *shape) / shape[0] ** 0.5 for seed, shape in enumerate(shapes, 1)]
    return [(normal(0, tokens, shapes[0][0]) * sizes).astype(jnp.bfloat16), *weights]


def linear_check(tokens: int, *shape: int) -> Check:
    return check(
        f"linear {tokens} x {shape[0]} x {shape[1]}",
        lambda x, matrix, backend: float8.linear(x, [matrix], backend=backend),
        lambda x, matrix, backend: x @ matrix,
        functools.partial(layer_inputs, tokens, shape),
    )


def swiglu_check(tokens: int, width: int, hidden: int, stored: Any = np.float32) -> Check:
    def inputs() -> list[np.ndarray]:
        x, *matrices = layer_inputs(tokens, (width, hidden), (width, hidden), (hidden, width))
        return [x, *(matrix.astype(stored) for matrix in matrices)]

    name = f"swiglu {tokens} x {width} x {hidden}, weights in {np.dtype(stored)}"
    return check(name, float8.swiglu, swiglu, inputs)


def loss_check(tokens: int, width: int, vocab_size: int, cap: float | None = None) -> Check:
    targets = np.random.default_rng(0).integers(vocab_size, size=tokens)

    def loss(op: Any, x: Any, head: Any, backend: str) -> Any:
        labels = jnp.asarray(targets), jnp.ones(tokens)
        return op(x, head.T, *labels, vocab_size=vocab_size, cap=cap, backend=backend)

    return check(
        f"loss {tokens} x {width} x {vocab_size}, cap {cap}",
        functools.partial(loss, float8.cross_entropy),
        functools.partial(loss, cross_entropy),
        functools.partial(layer_inputs, tokens, (width, vocab_size)),
    )


def experts_check(tokens: int, width: int, hidden: int, count: int) -> Check:
    choices = np.random.default_rng(0).integers(count + 1, size=(tokens, 2))

    def inputs() -> list[np.ndarray]:
        x, *matrices = layer_inputs(tokens, (width, hidden), (width, hidden), (hidden, width))
        stacks = [np.stack([np.roll(one, e) / (1 + e) for e in range(count)]) for one in matrices]
        return [x, normal(4, tokens, 2), *stacks]

    def op(x: Any, *rest: Any, backend: str) -> Any:
        is_rounded = backend != "reference"
        return experts(x, jnp.asarray(choices), *rest, float8=is_rounded, backend=backend)

    return check(f"experts {tokens} x {width} x {hidden}", op, op, inputs)


CHECKS = [
    experts_check(1001, 200, 328, 5),
    experts_check(1024, 2048, 4096, 2),
    linear_check(1001, 200, 808),
    linear_check(2304, 2048, 1280),
    swiglu_check(128 * 9, 384, 128 * 11),
    swiglu_check(4096, 2048, 4608),
    swiglu_check(128 * 9, 384, 128 * 11, jnp.bfloat16),
    swiglu_check(512, 6144, 512),  # in Hopper's wide tiles
    loss_check(1001, 200, 5003, cap=5.0),
    loss_check(2304, 2048, 8192),
]
