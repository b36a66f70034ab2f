"""Drawing tokens one after another, and the tokenizers around them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import cast

import jax
import numpy as np

from ultrajax import runtime
from ultrajax.config import Config
from ultrajax.config.generation import GenerationConfig
from ultrajax.config.tokenizer import TokenizerConfig
from ultrajax.data.cache import cache_folder
from ultrajax.data.tokenizers import Tokenizer
from ultrajax.data.tokenizers.build import build_tokenizer
from ultrajax.errors import InputError
from ultrajax.inference.decoding import Reader
from ultrajax.inference.sampling import sample


class Sampler:
    """Each draw has randomness of its own, from the seed and the number of draws before it."""

    def __init__(
        self, options: GenerationConfig, seed: int, vocab_size: int, decodable: int
    ) -> None:
        """Of the model's `vocab_size` ids, only the first `decodable` are drawn."""
        self._options = options
        self._words = jax.device_put(runtime.seed_words(seed))
        self._banned = jax.device_put(np.arange(vocab_size) >= decodable)
        self._draws = itertools.count()

    def draw(self, logits: jax.Array) -> int:
        options, index = self._options, next(self._draws)
        cuts = {"top_k": options.top_k, "top_p": options.top_p}
        return int(sample(logits, self._words, index, options.temperature, self._banned, **cuts))

    def tokens(self, reader: Reader, unread: Sequence[int]) -> Iterator[int]:
        """Endlessly. A token is fed to `reader` only when the next one is asked for."""
        while True:
            unread = [self.draw(reader.feed(unread))]
            yield unread[0]


class Tokenizers:
    """Those that `generation` names for the prompt and for the output, or else the run's own."""

    def __init__(self, config: Config, own: Tokenizer, vocab_size: int) -> None:
        self.prompt = _chosen(config, "prompt_tokenizer") or own
        self.output = _chosen(config, "decode_tokenizer") or own
        self._vocab_size = vocab_size

    def encode(self, prompt: str) -> list[int]:
        ids: list[int] = self.prompt.encode(prompt).tolist()
        if not ids:
            raise InputError(f"generation.prompt = {prompt!r} encodes to no token.")
        if max(ids) >= self._vocab_size:
            raise InputError(
                f"generation.prompt_tokenizer gives the id {max(ids)} for generation.prompt, but"
                f" the weights have model.vocab_size = {self._vocab_size}."
            )
        return ids


def _chosen(config: Config, key: str) -> Tokenizer | None:
    table = getattr(config.generation, key)
    if table.source == "dataset":
        return None
    cache = cache_folder(table.cache_dir or config.dataset.cache_dir)
    return build_tokenizer(cast(TokenizerConfig, table), None, cache, f"generation.{key}")
