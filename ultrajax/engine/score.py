"""The one scorer: log-probabilities of given tokens. Each row starts from an empty state.

Shapes: R rows of T tokens, D model width, K picked tokens, L layers.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ultrajax.data.batch import Batch
from ultrajax.engine.forward import Forward
from ultrajax.models.base import LanguageModel
from ultrajax.models.context import Aux
from ultrajax.models.weights import Params
from ultrajax_kernels.padding import pad

_PICKED_AT_ONCE = 128  # all of a batch's logits could take gigabytes


class Score(NamedTuple):
    nats: float
    tokens: int
    subsets: Mapping[str, float]  # the mean loss of the tokens that each layer has marked

    @property
    def loss(self) -> float:
        return self.nats / max(self.tokens, 1)


class Scorer:
    """On a mesh, every process must score the same batches, all rows of them."""

    def __init__(self, forward: Forward, isolate_documents: bool = False) -> None:
        self.forward = forward
        self._isolates = isolate_documents
        rows, whole = forward.partitioner.rows, jax.P()

        def program(function: Any, in_specs: tuple[Any, ...], out_specs: Any) -> Any:
            sharded = forward.sharded(function, in_specs, out_specs)
            return forward.jit(sharded, out_shardings=forward.replicated)

        self._row_sums = forward.jit(self._sums, out_shardings=forward.replicated)
        self._features = program(lambda model, ids: forward(model, ids).features, (rows,), rows)
        self._picked = program(self._pick, (whole, whole), whole)

    def log_probs(
        self, params: Params, batch: Batch, parts: int = 1, temperature: float = 1
    ) -> jax.Array:
        """float32[R, T], of each target. For use inside a jitted function; it has a gradient.

        The rows are read in `parts`, one after another. All logits are never held at once.
        """

        def head(model: LanguageModel, features: jax.Array, targets: jax.Array) -> jax.Array:
            return -model.token_losses(features, targets, self.forward.mode, temperature)

        return self._in_parts(head, params, batch, parts)

    def features(self, params: Params, batch: Batch, parts: int = 1) -> jax.Array:
        """[R, T, D], ready for the head; otherwise as `log_probs`."""
        return self._in_parts(lambda model, features, targets: features, params, batch, parts)

    def row_losses(self, params: Params, batch: Batch) -> jax.Array:
        """float32[R]: the weighted sum of each row's losses."""
        return self._row_sums(params, self.placed(batch))[0][: len(batch.inputs)]

    def compile(self, params: Params, batch: Batch) -> None:
        """Spares `score` its compilation, for batches like this one. Nothing runs."""
        self._row_sums.lower(params, self.placed(batch)).compile()

    def score(self, params: Params, batches: Iterable[Batch]) -> Score:
        sums, tokens = [], 0
        for batch in batches:
            sums.append(self._row_sums(params, self.placed(batch)))
            tokens += int(np.count_nonzero(batch.weights))
        if not sums:
            return Score(0.0, 0, {})
        nats, marked = jax.tree.map(
            lambda *parts: np.concatenate(parts).sum(0, np.float64), *jax.device_get(sums)
        )
        subsets = {
            f"{name}/{layer}": float(part / weight)
            for name, totals in marked.items()
            for layer, (part, weight) in enumerate(totals.T)
            if weight
        }
        return Score(float(nats), tokens, subsets)

    def score_picks(self, params: Params, rows: np.ndarray, picks: np.ndarray) -> list[np.ndarray]:
        """Each pick's log-probability, float32[K], and whether it was the likeliest, bool[K].

        rows: int32[R, T]; picks: int32[K, 3], each a row, a column and a token to follow there.
        """
        features = self._features(params, self.placed(rows))
        padded = np.pad(picks, [(0, -len(picks) % _PICKED_AT_ONCE), (0, 0)])
        parts = padded.reshape(-1, _PICKED_AT_ONCE, 3)
        results = jax.device_get([self._picked(params, features, part) for part in parts])
        return [np.concatenate(each)[: len(picks)] for each in zip(*results, strict=True)]

    def _in_parts(
        self, head: Callable[..., jax.Array], params: Params, batch: Batch, parts: int
    ) -> jax.Array:
        """`head` maps (model, features, targets) to something of each token."""
        forward, partitioner = self.forward.splitting_rows(), self.forward.partitioner

        def on_device(model: LanguageModel, arrays: Any) -> jax.Array:
            def of_part(part: Any) -> jax.Array:
                inputs, targets, starts = part
                return head(model, forward(model, inputs, starts=starts).features, targets)

            split = jax.tree.map(lambda a: a.reshape(parts, -1, a.shape[1]), arrays)
            return jax.lax.collapse(jax.lax.map(of_part, split), 0, 2)

        arrays = batch.inputs, batch.targets, batch.starts if self._isolates else None
        arrays = jax.tree.map(lambda a: pad(a, 0, forward.row_multiple * parts), arrays)
        run = forward.sharded(on_device, (partitioner.tokens,), partitioner.tokens)
        rows, length = batch.inputs.shape
        return run(params, partitioner.in_even_spans(arrays))[:rows, :length]

    def _losses(self, params: Params, batch: Batch) -> tuple[jax.Array, Aux]:
        """Each target's loss, [R, T], and the subsets of tokens that layers mark, [L, R, T]."""
        forward, partitioner = self.forward.splitting_rows(), self.forward.partitioner

        def on_device(model: LanguageModel, inputs: Any, targets: Any, starts: Any) -> Any:
            features, _, aux = forward(model, inputs, starts=starts)
            marks = {name: value for name, value in aux.items() if jnp.ndim(value) == 3}
            return model.token_losses(features, targets, forward.mode), marks

        tokens = partitioner.tokens
        run = forward.sharded(on_device, (tokens,) * 3, (tokens, jax.P(None, *tokens)))
        arrays = batch.inputs, batch.targets, batch.starts if self._isolates else None
        results = run(params, *partitioner.in_even_spans(arrays))
        return jax.tree.map(lambda array: array[..., : batch.inputs.shape[1]], results)

    def _sums(self, params: Params, batch: Batch) -> tuple[jax.Array, Aux]:
        """`row_losses`, and for each subset of tokens [R, (nats, weight), L]."""
        losses, marks = self._losses(params, batch)
        both = jnp.stack([losses * batch.weights, batch.weights])
        marked = {name: jnp.einsum("lbt,sbt->bsl", mark, both) for name, mark in marks.items()}
        return both[0].sum(1), marked

    def _pick(
        self, model: LanguageModel, features: jax.Array, picks: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        row, column, target = picks.T
        logits = model.logits(features[row, column], self.forward.mode)
        chosen = logits[jnp.arange(len(picks)), target]
        return chosen - jax.nn.logsumexp(logits, axis=-1), logits.argmax(-1) == target

    def placed(self, rows: Any) -> Any:
        """Rows of zeros are added until all devices get equally many."""
        if self.forward.partitioner.mesh.size == 1:
            return rows
        count = len(jax.tree.leaves(rows)[0])
        extra = -count % self.forward.row_multiple
        rows = jax.tree.map(lambda a: np.pad(a, [(0, extra)] + [(0, 0)] * (a.ndim - 1)), rows)
        return self.forward.partitioner.put_rows(rows, count + extra)
