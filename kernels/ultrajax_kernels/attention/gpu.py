"""Flash attention for NVIDIA GPUs, in Mosaic GPU. Its gradients are bit-reproducible."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ultrajax_kernels import backends, cards, mosaic
from ultrajax_kernels.attention import gpu_kernels, gpu_tiles
from ultrajax_kernels.attention.call import Call
from ultrajax_kernels.attention.gpu_jobs import Heads, Inputs
from ultrajax_kernels.attention.gpu_kernels import Settings
from ultrajax_kernels.attention.gpu_spans import key_spans, query_spans
from ultrajax_kernels.attention.gpu_sweep import like, sweep
from ultrajax_kernels.padding import pad, round_up

MULTIPLE = 128  # lengths are padded to a multiple of every block size
WIDTH_MULTIPLE = 16  # and heads to one of the matrix units' depth
_SLACK = 1.15  # an idle share of the card that costs no more than adding up parts would


class Extras(NamedTuple):
    """The arrays that have no gradient."""

    segments: tuple[jax.Array, jax.Array] | None
    seeds: tuple[jax.Array, ...]  # one uint32[B, 1, Tq] with dropout, and none without
    first_head: jax.Array | None  # int32[1]


def unsupported(call: Call) -> str | None:
    oldest = cards.oldest_with(call.q.dtype)
    if reason := mosaic.unsupported(*map(padded_size, (call.q, call.k)), oldest=oldest):
        return reason
    if call.q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it needs bfloat16 or float16, not {call.q.dtype}"
    if call.q.shape[-1] > (widest := gpu_tiles.widest_head()):
        return f"the head width must be at most {widest}, not {call.q.shape[-1]}"
    if call.key_bias is not None:
        return "it takes no key_bias"
    if call.q_positions is not None:
        return "its window counts indices, not given positions"
    if call.scale <= 0:
        return f"the scale must be positive, not {call.scale}"
    return None


def attention(call: Call) -> jax.Array:
    settings, extras = prepare(call)
    # Padding keys lie after every real query, and padding queries get no cotangent.
    qkv = (pad(padded(x), 3, WIDTH_MULTIPLE) for x in (call.q, call.k, call.v))
    return _attend(settings, *qkv, extras)[:, : call.q.shape[1], :, : call.q.shape[3]]


def prepare(call: Call) -> tuple[Settings, Extras]:
    queries, keys = call.q.shape[1], call.k.shape[1]
    settings = Settings(
        tiling=gpu_tiles.choose(round_up(call.q.shape[-1], WIDTH_MULTIPLE), call.dropout_rate > 0),
        scale=call.scale,
        offset=keys - queries,
        window=call.window if call.window is not None and call.window < keys else None,
        dropout_rate=call.dropout_rate,
    )
    extras = Extras(None, (), None)
    if call.q_segments is not None and call.k_segments is not None:
        segments = padded(call.q_segments, "edge"), padded(call.k_segments, "edge")
        extras = extras._replace(segments=segments)
    if call.dropout_seeds is not None:
        first_head = jnp.asarray(call.first_head, jnp.int32).reshape(1)
        seeds = padded(call.dropout_seeds).astype(jnp.uint32)[:, None]
        extras = extras._replace(seeds=(seeds,), first_head=first_head)
    return settings, extras


def padded_size(x: jax.Array) -> int:
    batch, length, heads, width = x.shape
    return batch * round_up(length, MULTIPLE) * heads * round_up(width, WIDTH_MULTIPLE)


def padded(x: jax.Array, mode: str = "constant") -> jax.Array:
    missing = -x.shape[1] % MULTIPLE
    return jnp.pad(x, [(0, 0), (0, missing), *[(0, 0)] * (x.ndim - 2)], mode) if missing else x


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(
    settings: Settings, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras
) -> jax.Array:
    return _attend_forward(settings, q, k, v, extras)[0]


def _attend_forward(settings: Settings, *inputs: Any) -> tuple[jax.Array, Any]:
    q, k, v = map(Heads.of, inputs[:3])
    saved = forward(settings, q, k, v, inputs[3])
    return saved.out, saved


def _attend_backward(settings: Settings, saved: "Saved", dout: jax.Array) -> tuple[Any, ...]:
    return *backward(settings, saved, dout), None


_attend.defvjp(_attend_forward, _attend_backward)


class Saved(NamedTuple):
    """What the backward pass needs."""

    q: Heads
    k: Heads
    v: Heads
    extras: Extras
    out: jax.Array
    log_total: jax.Array  # float32[B, H, Tq], in base 2


def forward(settings: Settings, q: Heads, k: Heads, v: Heads, extras: Extras) -> Saved:
    return Saved(q, k, v, extras, *_forward(settings, q, k, v, extras))


# Jitted, so that a model's layers share one trace and one lowering of each kernel.
@functools.partial(jax.jit, static_argnums=0)
def _forward(settings: Settings, q: Heads, k: Heads, v: Heads, extras: Extras) -> Any:
    spans = key_spans(settings.offset, settings.window, extras.segments)
    return sweep(
        functools.partial(gpu_kernels.output, settings),
        Inputs(spans, [q, *extras.seeds], [[k], [v]], scalars=extras.first_head),
        [like(q), _per_query(q)],
        name="attention_forward",
        tiles=settings.tiling.forward,
    )


@functools.partial(jax.jit, static_argnums=0)
def backward(settings: Settings, saved: Saved, dout: jax.Array) -> list[jax.Array]:
    """dq, dk and dv."""
    dq, mean = _query_gradient(settings, saved, dout, like(saved.q), None)
    return [dq, *_key_gradients(settings, saved, dout, mean, None, None)]


@functools.partial(jax.jit, static_argnums=0)
def joint_backward(
    settings: Settings, saved: Saved, dout: jax.Array, cos_sin: jax.Array | None
) -> jax.Array:
    """dq, dk and dv in one array [B, T, H + 2G, h], the first two rotated back by `cos_sin`."""
    heads, groups = saved.q.count, saved.k.count
    first_heads = Heads(like(saved.q, heads + 2 * groups).array, 0, heads)
    dq, mean = _query_gradient(settings, saved, dout, first_heads, cos_sin)
    if _parts(settings, saved) > 1:
        sums = _key_gradients(settings, saved, dout, mean, cos_sin, None)
        return jax.lax.dynamic_update_slice_in_dim(dq, jnp.concatenate(sums, axis=2), heads, axis=2)
    joint = mosaic.in_place(dq)
    _key_gradients(settings, saved, dout, mean, cos_sin, joint)
    return mosaic.frozen(joint)


def _query_gradient(
    settings: Settings, saved: Saved, dout: jax.Array, output: Heads, cos_sin: jax.Array | None
) -> list[jax.Array]:
    q, k, v, extras, out, log_total = saved
    spans = key_spans(settings.offset, settings.window, extras.segments)
    own = [q, Heads.of(dout), log_total, *extras.seeds]
    return sweep(
        functools.partial(gpu_kernels.query_gradient, settings),
        Inputs(spans, own, [[k, v]], [Heads.of(out)], extras.first_head, cos_sin),
        [output, _per_query(q)],
        name="attention_dq",
        tiles=settings.tiling.queries,
    )


def _key_gradients(
    settings: Settings,
    saved: Saved,
    dout: jax.Array,
    mean: jax.Array,
    cos_sin: jax.Array | None,
    joint: Any,
) -> list[jax.Array]:
    """Returns dk and dv, or writes them to the last heads of the reference `joint`."""
    q, k, v, extras, _, log_total = saved
    spans = query_spans(settings.offset, settings.window, extras.segments)
    streams = [[q, Heads.of(dout), log_total, mean, *extras.seeds]]
    parts = _parts(settings, saved)

    def output(name: str) -> Heads:
        if joint is None:
            return like(k, k.count * parts)
        return Heads(joint, q.count + k.count * (name == "dv"), k.count)

    results = []
    for wanted in [("dk",), ("dv",)] if settings.tiling.keys_apart else [("dk", "dv")]:
        own, table = ([k, v], cos_sin) if "dk" in wanted else ([k], None)
        results += sweep(
            functools.partial(gpu_kernels.key_gradients, settings, wanted),
            Inputs(spans, own, streams, (), extras.first_head, table),
            list(map(output, wanted)),
            name="attention_d" + "".join(name[1] for name in wanted),
            tiles=settings.tiling.keys,
            rows_are_keys=True,
        )
    if parts == 1:
        return results
    return [x.reshape(*x.shape[:2], k.count, parts, -1).sum(axis=3) for x in results]


def _parts(settings: Settings, saved: Saved) -> int:
    """Among how many jobs a key's query heads are divided, so that few keys fill the card."""
    batch, keys = saved.k.array.shape[:2]
    tiles, ratio = settings.tiling.keys, saved.q.count // saved.k.count
    multiprocessors = backends.current_card().multiprocessors
    # A long tile and a short one make a pair, and all pairs take equally long.
    pairs = batch * saved.k.count * keys / (2 * tiles.rows * tiles.warpgroups)

    def duration(parts: int) -> float:
        return math.ceil(pairs * parts / multiprocessors) / parts

    divisors = [parts for parts in range(1, ratio + 1) if ratio % parts == 0]
    return next(parts for parts in divisors if duration(parts) <= _SLACK * duration(ratio))


def _per_query(q: Heads) -> jax.ShapeDtypeStruct:
    batch, length = q.array.shape[:2]
    return jax.ShapeDtypeStruct((batch, q.count, length), jnp.float32)
