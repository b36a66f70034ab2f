"""Every class of head width, at odd lengths, with every option, alone and in each fused form."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.checks import Check, Verdict, accuracy_check, normal, refusal_check
from ultrajax.runtime import compute_dtype
from ultrajax_kernels import backends, cards
from ultrajax_kernels.attention import attention, rotary_attention, self_attention
from ultrajax_kernels.attention.rotary import cos_sin_of


def options(queries: int, keys: int, packed: bool, window: int | None, rate: float) -> Any:
    generator = np.random.default_rng(0)
    segments = np.cumsum(generator.random((2, keys)) < 0.01, axis=1, dtype=np.int32)
    seeds = generator.integers(0, 2**32, (2, queries), np.uint32)
    chosen = {"window": window, "dropout_rate": rate, "dropout_seeds": seeds}
    documents = {"q_segments": segments[:, -queries:], "k_segments": segments}
    return chosen | documents if packed else chosen


def narrowed(*arrays: np.ndarray, dtype: Any = None) -> list[np.ndarray]:
    """By default in the type that the card trains in."""
    return [array.astype(dtype or compute_dtype("auto")) for array in arrays]


def plain_check(queries: int, keys: int, width: int, *given: Any, dtype: Any = None) -> Check:
    shapes = [(2, queries, 6, width), (2, keys, 2, width), (2, keys, 2, width)]
    return accuracy_check(
        f"{queries} x {keys} x {width} {given}",
        lambda *qkv, backend: attention(*qkv, backend=backend, **options(queries, keys, *given)),
        lambda: narrowed(*(normal(seed, *shape) for seed, shape in enumerate(shapes)), dtype=dtype),
    )


def joint_check(shape: tuple[int, ...], rotated: int, normed: bool, *given: Any) -> Check:
    length, heads, kv_heads, width = shape

    def op(qkv: jax.Array, *scales: Any, backend: str) -> jax.Array:
        return self_attention(
            qkv,
            kv_heads=kv_heads,
            cos_sin=cos_sin_of(3 * normal(4, 2, length, rotated // 2)) if rotated else None,
            norm_scales=scales if normed else None,
            backend=backend,
            **options(length, length, *given),
        )

    def inputs() -> list[np.ndarray]:
        scales = [1 + normal(seed, width) / 4 for seed in (1, 2) if normed]
        return [*narrowed(normal(0, 2, length, heads + 2 * kv_heads, width)), *scales]

    return accuracy_check(f"joint {shape}, {rotated} rotated, {normed=} {given}", op, inputs)


def rotary_check(length: int, width: int, position_rows: int, *given: Any) -> Check:
    def op(x: jax.Array, *weights: jax.Array, backend: str) -> jax.Array:
        cos_sin = cos_sin_of(jnp.asarray(3 * normal(4, position_rows, length, width // 2)))
        chosen = options(length, length, *given)
        return rotary_attention(x, weights, cos_sin, backend=backend, **chosen)

    def inputs() -> list[np.ndarray]:
        weights = [normal(seed, 192, n * width) / 16 for seed, n in enumerate((6, 2, 2), start=1)]
        return narrowed(normal(0, 2, length, 192), *weights)

    return accuracy_check(f"rotary {length} x {width} {given}", op, inputs)


def isolation_check(backend: str) -> Check:
    """Changing one packed document leaves every bit of the others' outputs and gradients."""

    def run() -> Verdict:
        chosen = options(512, 512, True, None, 0)
        changed = chosen["q_segments"] == 2

        @jax.jit
        def both_passes(*qkv: jax.Array) -> list[jax.Array]:
            out, backward = jax.vjp(partial(attention, backend=backend, **chosen), *qkv)
            return [out, *backward(out)]

        qkv = narrowed(*(normal(seed, 2, 512, 2, 64) for seed in range(3)))
        others = [np.where(changed[..., None, None], -x, x) for x in qkv]
        results = zip(*jax.device_get((both_passes(*qkv), both_passes(*others))), strict=True)
        moved = sum(int((a != b)[~changed].sum()) for a, b in results)
        return Verdict(changed.any() and not moved, f"{moved} elements of other documents moved")

    return Check(f"isolation on {backend}", run)


def from_ampere(check: Check) -> Check:
    def run() -> Verdict:
        is_older = backends.current_card().compute_capability < cards.AMPERE
        return Verdict(True, "not for this card") if is_older else check.run()

    return Check(check.name, run)


_HUGE = jax.ShapeDtypeStruct((130, 4096, 32, 128), jnp.bfloat16)

CHECKS = [
    rotary_check(640, 64, 1, False, None, 0),
    rotary_check(384, 128, 2, True, 200, 0),
    plain_check(1001, 1001, 64, True, 300, 0.1),
    plain_check(901, 1203, 64, True, 300, 0),
    plain_check(333, 777, 128, True, None, 0.1),
    plain_check(515, 515, 128, False, None, 0, dtype=jnp.float16),
    plain_check(515, 600, 24, False, 100, 0),
    plain_check(515, 600, 112, True, None, 0),
    from_ampere(plain_check(515, 600, 192, True, None, 0.1)),
    joint_check((1024, 3, 3, 64), 0, False, False, None, 0),
    joint_check((700, 9, 3, 64), 64, False, True, None, 0),
    joint_check((700, 2, 2, 80), 32, False, False, 300, 0),
    joint_check((700, 4, 4, 96), 96, True, True, None, 0),
    joint_check((700, 4, 2, 128), 128, True, False, None, 0),
    joint_check((1100, 8, 2, 128), 128, False, True, 300, 0),  # in Hopper's clusters
    from_ampere(joint_check((700, 8, 1, 256), 64, True, True, None, 0)),
    *map(isolation_check, ("pallas", "xla")),
    from_ampere(isolation_check("cudnn")),
    refusal_check("over 2^31 elements", attention, [_HUGE] * 3),
]
