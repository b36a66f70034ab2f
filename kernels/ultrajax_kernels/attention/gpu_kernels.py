"""The arithmetic of flash attention on every GPU: the output, dq, and dk with dv.

The backward pass is two kernels that each recompute the probabilities. That costs seven products
where one kernel needs five, but nothing is added atomically, so the gradients are reproducible, and
dq never passes through memory in float32. Logits are in base 2 throughout.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import dropout, instructions
from ultrajax_kernels.attention.call import dropout_elements
from ultrajax_kernels.attention.gpu_jobs import Job
from ultrajax_kernels.attention.gpu_spans import (
    PER_ROW,
    column_indices,
    per_column,
    per_row,
    row_indices,
)
from ultrajax_kernels.attention.gpu_tiles import Tiles, Tiling
from ultrajax_kernels.instructions import TILE, Accumulator, accumulate, product

# A row that has seen no key yet has this finite maximum, so that its probabilities are 0, not NaN.
NO_LOGIT = -1e30
_Reader = Callable[[], jax.Array]  # waits for a product


@dataclasses.dataclass(frozen=True)
class Settings:
    tiling: Tiling
    scale: float
    offset: int  # query i lines up with key i + offset
    window: int | None
    dropout_rate: float

    @property
    def scale_base2(self) -> float:
        return self.scale * math.log2(math.e)

    @property
    def boost(self) -> float:
        """What dropout multiplies its survivors by. It is applied to sums, not to every term."""
        return 1 / (1 - self.dropout_rate)


def output(settings: Settings, job: Job) -> Sequence[jax.Array]:
    """Owns q and the seeds; streams k, and v. Returns the output and the logits' log-sum-exp."""
    (q, *seeds), (keys, values) = job.own, job.rings
    tiles = settings.tiling.forward
    shape = tiles.rows, tiles.block

    def softmax(step: jax.Array, scores: jax.Array, top: Any, total: Any) -> tuple[Any, ...]:
        keys.free(step)
        scores = job.mask(step, scores, -math.inf)
        new_top = _at_least(instructions.row_maximum(scores) * settings.scale_base2, top)
        p = jnp.exp2(scores * settings.scale_base2 - per_row(new_top, scores))
        decay = jnp.exp2(top - new_top)
        total = total * decay + p.sum(axis=1)
        if seeds:
            p = jnp.where(_kept_by_query(settings, job, step, seeds[0], p), p, 0.0)
        return p, decay, new_top, total

    def scores_of(step: jax.Array) -> jax.Array:
        (k,) = keys.wait(step)
        return product(q, k.transpose((1, 0)))

    def add_values(step: jax.Array, out: jax.Array, p: jax.Array) -> jax.Array:
        (v,) = values.wait(step)
        out = product(p, v, out)
        values.free(step)
        return out

    def plain(step: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        out, top, total = carry
        p, decay, top, total = softmax(step, scores_of(step), top, total)
        return add_values(step, out * per_row(decay, out), p.astype(q.dtype)), top, total

    def await_next(step: jax.Array) -> None:
        @pl.when(step + 1 < job.stop)
        def _() -> None:
            keys.wait(step + 1)

    def overlapped(step: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        """On Hopper, this block's softmax runs while the last block's values are added."""
        out, last_p, decay, top, total = carry

        def run(scores: Any) -> Any:
            plgpu.wgmma(scores, q, keys.at(step)[0].transpose((1, 0)))

            def both(refs: Any) -> None:
                out, *state = refs
                (v,) = values.at(step - 1)
                plgpu.wgmma(out, last_p, v)
                ready = plgpu.wgmma_accumulator_load(scores, wait_n=1)
                new = lax.optimization_barrier(softmax(step, ready, top, total))
                await_next(step)
                for ref, value in zip(state, new, strict=True):
                    ref[...] = value

            decayed = plgpu.ACC.init(out * per_row(decay, out))
            return pl.run_state(both)((decayed, _full(shape, 0), decay, top, total))

        values.wait(step - 1)
        out, p, *state = pl.run_scoped(run, plgpu.ACC(shape))
        values.free(step - 1)
        return out, p.astype(q.dtype), *state

    out, top, total = _full(q.shape, 0), _full(shape[:1], NO_LOGIT), _full(shape[:1], 0)
    if tiles.overlap:
        p, *state = softmax(job.start, scores_of(job.start), top, total)
        await_next(job.start)
        carry = (out, p.astype(q.dtype), *state)
        out, p, decay, top, total = lax.fori_loop(job.start + 1, job.stop, overlapped, carry)
        out = add_values(job.stop - 1, out * per_row(decay, out), p)
    else:
        out, top, total = lax.fori_loop(job.start, job.stop, plain, (out, top, total))
    total = _at_least(total, 1e-30)
    return out * per_row(settings.boost / total, out), top + jnp.log2(total)


def query_gradient(settings: Settings, job: Job) -> Sequence[jax.Array]:
    """Owns q, the cotangent, the log-sum-exp and the seeds; reads the output; streams k with v.

    Returns dq, and each query's mean of dp under its probabilities, which `key_gradients` needs.
    """
    (q, dout, log_total, *seeds), (out,), (ring,) = job.own, job.once, job.rings
    tiles = settings.tiling.queries
    mean = (out.astype(jnp.float32) * dout[...].astype(jnp.float32)).sum(axis=1)
    mean *= 1 / settings.boost
    # Hopper's compiler clears dp's registers one by one. It may as well put the mean there.
    shape, is_centred = (tiles.rows, tiles.block), instructions.is_hopper() and not seeds
    starts = shape, per_row(-mean, _full(shape, 0)) if is_centred else shape

    def logit_gradient(step: jax.Array, scores: jax.Array, read_dp: _Reader) -> list[jax.Array]:
        p = jnp.exp2(scores * settings.scale_base2 - per_row(log_total, scores))
        p = job.mask(step, lax.optimization_barrier(p), 0.0)
        dp = read_dp()
        if seeds:
            dp = jnp.where(_kept_by_query(settings, job, step, seeds[0], p), dp, 0.0)
        return [p * (dp if is_centred else dp - per_row(mean, p))]

    def add(step: jax.Array, factors: Sequence[jax.Array], dq: Accumulator) -> None:
        dq.add(factors[0], ring.at(step)[0])

    (dq,) = _sums(job, tiles, starts, logit_gradient, add, [q.shape])
    return dq * (settings.scale * settings.boost), mean


def key_gradients(settings: Settings, wanted: Sequence[str], job: Job) -> Sequence[jax.Array]:
    """Owns k and v; streams q, the cotangent, the log-sum-exp, the means and the seeds together.

    Every tile here is transposed: keys by queries. Returns those `wanted` of "dk" and "dv".
    """
    k, (ring,), tiles = job.own[0], job.rings, settings.tiling.keys

    def weights(step: jax.Array, scores: jax.Array, read_dp: Any = None) -> list[jax.Array]:
        log_total, mean, *seeds = ring.at(step)[2:]
        p = jnp.exp2(scores * settings.scale_base2 - per_column(log_total, scores))
        p = job.mask(step, lax.optimization_barrier(p), 0.0)
        kept = _kept_by_key(settings, job, step, seeds[0], p) if seeds else None

        def dropped(x: jax.Array) -> jax.Array:
            return x if kept is None else jnp.where(kept, x, 0.0)

        found = {"dk": p * (dropped(read_dp()) - per_column(mean, p))} if read_dp else {}
        found["dv"] = dropped(p)
        return [found[name] for name in wanted]

    def add(step: jax.Array, factors: Sequence[jax.Array], *sums: Accumulator) -> None:
        q, dout = ring.at(step)[:2]
        for name, factor, total in reversed(list(zip(wanted, factors, sums, strict=True))):
            total.add(factor, q if name == "dk" else dout)

    starts = [(tiles.rows, tiles.block)] * len(job.own)  # only dk needs v
    sums = _sums(job, tiles, starts, weights, add, [k.shape] * len(wanted))
    scales = {"dk": settings.scale * settings.boost, "dv": settings.boost}
    return [total * scales[name] for name, total in zip(wanted, sums, strict=True)]


def _sums(
    job: Job, tiles: Tiles, starts: Sequence[Any], use: Any, add: Any, shapes: Sequence[Any]
) -> list[jax.Array]:
    """The loop of both backward kernels, which returns sums of these shapes.

    A step adds own[i] @ block[i].T to each of `starts`, a tile or the shape of zeros.
    `use(step, first result, *readers of the others)` makes factors of them, and
    `add(step, factors, *sums)` starts their products. With `overlap`, it does so a step late.
    """
    (ring,), dtype = job.rings, job.own[0].dtype

    def run(*sums: Accumulator) -> list[jax.Array]:
        def factors_of(step: jax.Array, last: Sequence[jax.Array] = ()) -> list[jax.Array]:
            blocks = ring.wait(step)

            def multiply(*results: Accumulator) -> Any:
                for result, own, block in zip(results, job.own_at(step), blocks, strict=False):
                    result.add(own, block.transpose((1, 0)))
                if last:
                    add(step - 1, last, *sums)
                readers = [functools.partial(other.read, len(last)) for other in results[1:]]
                return use(step, results[0].read(len(readers) + len(last)), *readers)

            factors = accumulate(multiply, *starts)
            if last:  # the new factors take its registers, once its products have ended
                factors = lax.optimization_barrier(factors)
                finish(step - 1)
            return [factor.astype(dtype) for factor in factors]

        def finish(step: jax.Array) -> None:
            instructions.wait_for_products()
            ring.free(step)

        def plain(step: jax.Array) -> None:
            add(step, factors_of(step), *sums)
            finish(step)

        if tiles.overlap:
            last = lax.fori_loop(job.start + 1, job.stop, factors_of, factors_of(job.start))
            add(job.stop - 1, last, *sums)
            finish(job.stop - 1)
        else:
            pl.loop(job.start, job.stop)(plain)
        return [total.read() for total in sums]

    return accumulate(run, *shapes)


def _kept_by_query(
    settings: Settings, job: Job, step: jax.Array, seeds: jax.Array, like: jax.Array
) -> jax.Array:
    ahead = job.first_row + settings.offset - job.place(step)[0] + row_indices(like.shape[0])
    distances = per_row(ahead, like) - column_indices(like.shape)
    elements = dropout_elements(job.scalars[0] + job.head, distances)
    return dropout.keep(per_row(seeds, like), elements, settings.dropout_rate)


def _kept_by_key(
    settings: Settings, job: Job, step: jax.Array, seeds: Any, like: jax.Array
) -> jax.Array:
    first_query, head = job.place(step)
    ahead = first_query + settings.offset - job.first_row - row_indices(like.shape[0])
    distances = per_row(ahead, like) + column_indices(like.shape)
    elements = dropout_elements(job.scalars[0] + head, distances)
    return dropout.keep(per_column(seeds, like), elements, settings.dropout_rate)


def _at_least(x: jax.Array, floor: Any) -> jax.Array:
    """`jnp.maximum`, which does not compile for Turing."""
    return jnp.where(x < floor, floor, x)


def _full(shape: tuple[int, ...], value: float) -> jax.Array:
    layout = TILE if len(shape) == 2 else PER_ROW
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)
