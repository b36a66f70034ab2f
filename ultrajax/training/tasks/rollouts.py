"""Groups of completions of whole prompts, and the rows that learn from them.

Shapes: P prompts, G completions of each, N tokens at most in a completion, T tokens in a row.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ultrajax.config.tasks import GrpoConfig
from ultrajax.data.batch import Batch
from ultrajax.data.prompts import Prompt
from ultrajax.engine.decode import Decoder, Drawn
from ultrajax.engine.forward import Forward
from ultrajax.engine.sampling import Sampling
from ultrajax.models.weights import Params
from ultrajax_kernels import dropout


class Group(NamedTuple):
    prompt: Prompt
    completions: list[np.ndarray]  # G of int32[n], with the id that stopped it, if one did
    log_probs: list[np.ndarray]  # G of float32[n], as the sampler found them


class Sampler:
    """Its one program always takes `prompts` prompts, padded on the left to the same length."""

    def __init__(self, keys: GrpoConfig, inference: Forward, prompts: int, block_size: int) -> None:
        self._keys, self._prompts = keys, prompts
        self._steps = keys.completion_tokens(block_size)
        self._width = block_size - self._steps
        blueprint, mode = inference.partitioner.blueprint.for_inference(), inference.mode
        partitioner = inference.partitioner.without_pipeline(blueprint)
        forward = Forward.for_inference(partitioner, mode.dtype, mode.deterministic)
        self._decoder = Decoder(forward)
        self._program = forward.jit(self._rollouts, out_shardings=forward.replicated)

    def compile(self, params: Params, stop_ids: Sequence[int], seed: jax.Array) -> None:
        """Spares `groups` its compilation. Of the arrays only the shapes count."""
        tokens = np.zeros((self._prompts, self._width), np.int32)
        stops = np.array(stop_ids, np.int32)
        self._program.lower(params, tokens, tokens[:, 0], stops, seed, np.int32(0)).compile()

    def groups(
        self,
        params: Params,
        prompts: Sequence[Prompt],
        stop_ids: Sequence[int],
        seed: jax.Array,
        step: int,
    ) -> list[Group]:
        """The run's `seed`, the `step` and a prompt's place decide its completions."""
        tokens = np.zeros((self._prompts, self._width), np.int32)
        first = np.zeros(self._prompts, np.int32)
        for row in range(self._prompts):
            ids = prompts[row % len(prompts)].ids  # spare rows repeat, and so stop as soon
            first[row] = self._width - len(ids)
            tokens[row, first[row] :] = ids
        stops = np.array(stop_ids, np.int32)
        drawn = jax.device_get(self._program(params, tokens, first, stops, seed, np.int32(step)))

        def cut(values: np.ndarray, row: int) -> list[np.ndarray]:
            return [each[:n] for each, n in zip(values[row], drawn.counts[row], strict=True)]

        return [
            Group(prompt, cut(drawn.tokens, row), cut(drawn.log_probs, row))
            for row, prompt in enumerate(prompts)
        ]

    def _rollouts(
        self,
        params: Params,
        tokens: jax.Array,
        first: jax.Array,
        stop_ids: jax.Array,
        seed: jax.Array,
        step: jax.Array,
    ) -> Drawn:
        size = self._keys.group_size
        rows, columns = jnp.arange(self._prompts * size), jnp.arange(self._steps)
        seeds = dropout.token_seeds(seed, step, rows, columns).reshape(self._prompts, size, -1)
        at_once = max(1, self._keys.rollout_rows // size) * self._decoder.forward.row_multiple
        rules = Sampling(temperature=self._keys.temperature, stop_ids=stop_ids)
        parts = math.ceil(self._prompts / at_once)
        return self._decoder.rollouts(params, tokens, first, seeds, rules, parts)


def rows_of(groups: Sequence[Group], block_size: int) -> Batch:
    """A row for each completion, after its prompt. Only the completion has weight."""
    pairs = [(group.prompt.ids, each) for group in groups for each in group.completions]
    ids = np.zeros((len(pairs), block_size + 1), np.int32)
    weights = np.zeros((len(pairs), block_size), np.float32)
    for row, (prompt, completion) in enumerate(pairs):
        end = len(prompt) + len(completion)
        ids[row, :end] = np.append(prompt, completion)
        weights[row, len(prompt) - 1 : end - 1] = 1
    starts = np.zeros(weights.shape, bool)
    starts[:, 0] = True
    return Batch(ids[:, :-1], ids[:, 1:], weights, starts, np.ones(len(pairs), bool))
