"""A trained model, loaded from its run directory alone."""

import copy
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, overload

import numpy as np

from ultrajax import runtime
from ultrajax.config import Config
from ultrajax.config.generation import GenerationConfig, SlidingContext
from ultrajax.config.loading import revised
from ultrajax.config.tasks import RECORD_TASKS
from ultrajax.data.evaluated import evaluated_batches
from ultrajax.data.rows import consecutive_batches
from ultrajax.data.tokenizers import Tokenizer, load_tokenizer
from ultrajax.engine.forward import Forward
from ultrajax.engine.scheduler import Scheduler
from ultrajax.engine.score import Scorer
from ultrajax.errors import InputError
from ultrajax.inference.chat import Chat
from ultrajax.inference.evaluation import ByteCounter, Evaluation, decoded_bytes, laid_over
from ultrajax.inference.generation import Completion, Generator, Tokenizers
from ultrajax.inference.likelihood import BATCH_TOKENS, Likelihood, likelihoods
from ultrajax.inference.loading import on_one_device, partitioner_for, restore_params
from ultrajax.inference.reader import Reader
from ultrajax.inference.text import encode_pair, printable
from ultrajax.models.blueprint import Blueprint
from ultrajax.models.weights import Params
from ultrajax.parallel.sharding import Partitioner
from ultrajax.runs.layout import read_config, read_info, tokenizer_dir
from ultrajax.runs.lookup import CheckpointRef, read_checkpoint

_LONGEST_REPLY = 1024  # unless generation.max_tokens is set

TextOrIds = str | Sequence[int]


class TrainedModel:
    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer,
        blueprint: Blueprint,
        params: Params,
        step: int,
        partitioner: Partitioner | None = None,
    ) -> None:
        """`partitioner` says how the weights are sharded, if they are."""
        self.config = config
        self.tokenizer = tokenizer
        self.blueprint = blueprint = blueprint.for_inference()
        self.params = params
        self.step = step
        partitioner = (partitioner or on_one_device(blueprint)).without_pipeline(blueprint)
        dtype = runtime.compute_dtype(config.training.precision)
        forward = Forward.for_inference(partitioner, dtype)
        self.scheduler = Scheduler(forward)
        self._scorer = functools.cache(functools.partial(Scorer, forward))

    @property
    def context_length(self) -> int:
        """The most tokens that the model is known to have read at once."""
        stated = getattr(self.config.model, "max_positions", None) or 0
        return max(stated, self.config.training.longest_row(self.step))

    @overload
    def generate(self, prompt: str | None = None, *, n: Literal[1] = 1, **keys: Any) -> str: ...

    @overload
    def generate(self, prompt: Iterable[str] | None, *, n: int = 1, **keys: Any) -> Any: ...

    def generate(self, prompt: Iterable[str] | None = None, *, n: int = 1, **keys: Any) -> Any:
        """The prompt and its continuation; with `n` above 1, a list of that many.

        A list of prompts gives a list of such results. `keys` are `seed`, and those that replace
        the run's `generation` keys.
        """
        is_single = prompt is None or isinstance(prompt, str)
        found = self.complete(prompt, n=n, **keys)
        texts: list[Any] = [printable(each.prompt + each.completion) for each in found]
        results = texts if n == 1 else [texts[at : at + n] for at in range(0, len(texts), n)]
        return results[0] if is_single else results

    def complete(
        self, prompts: Iterable[str] | None, *, n: int = 1, seed: int | None = None, **keys: Any
    ) -> Iterator[Completion]:
        """`generate` as records, `n` for each prompt, in order and as they finish."""
        if not isinstance(n, int) or n < 1:
            raise InputError(f"n = {n!r} must be a whole number from 1.")
        generator, encoded = self._prepared(prompts, seed, keys)
        completions = generator.complete(ids for _, ids in encoded for _ in range(n))
        shown = (text for text, _ in encoded for _ in range(n))
        return (Completion(text, *found) for text, found in zip(shown, completions, strict=True))

    def stream(
        self, prompt: str | None = None, *, seed: int | None = None, **keys: Any
    ) -> Iterator[str]:
        """`generate` for one prompt, a piece at a time."""
        if not isinstance(prompt, str | None) or keys.pop("n", 1) != 1:
            raise InputError("stream writes one text. For several, use generate or complete.")
        generator, [(shown, ids)] = self._prepared(prompt, seed, keys)
        return map(printable, itertools.chain([shown], generator.stream(ids)))

    def continuations(self, prompts: Sequence[Sequence[int]], seed: int, **keys: Any) -> list[str]:
        """The text after each list of ids. `keys` are of `generation`; the run's are not used."""
        unset = dict.fromkeys(GenerationConfig.model_fields)
        options = revised(self.config, {"generation": unset | keys}).generation
        found = self._generator(options, seed, self.tokenizer).complete(prompts)
        return [text for text, _ in found]

    def chat(self, system: str | None = None, *, seed: int | None = None, **keys: Any) -> Chat:
        """A new conversation. `keys` are as for `generate`, and `max_tokens` limits each reply."""
        options = self._with_generation(keys).generation
        limits = {"max_tokens": options.max_tokens or _LONGEST_REPLY, "max_chars": None}
        generator = self._generator(options.model_copy(update=limits), seed, self.tokenizer)
        chat = Chat(self.tokenizer, generator)
        if system is not None:
            chat.messages.append({"role": "system", "content": system})
        return chat

    def evaluate(self, text: str, block_size: int | None = None) -> Evaluation:
        """Scores every token but the first, in consecutive rows that each start afresh."""
        if block_size is None:
            block_size = self.config.training.block_size
        longest = self.blueprint.max_positions or math.inf
        if not 0 < block_size <= longest:
            raise InputError(f"block_size = {block_size} must be between 1 and {longest}.")
        ids = np.concatenate([self.tokenizer.prefix_ids, self.tokenizer.encode(text)]).astype(
            np.int32
        )
        if len(ids) < 2:
            raise InputError(f"The text has {len(ids)} tokens; at least 2 are needed to score it.")
        block_size = min(block_size, len(ids) - 1)
        rows = math.ceil(min(len(ids) - 1, BATCH_TOKENS) / block_size)
        score = self._scorer(False).score(self.params, consecutive_batches(ids, block_size, rows))
        # The first token is not predicted, so its bytes do not count.
        scored_bytes = max(len(text.encode()) - decoded_bytes(self.tokenizer, ids[:1]), 1)
        return Evaluation.of(score.nats, score.tokens, scored_bytes)

    def evaluate_dataset(
        self, *layers: Any, overrides: Sequence[str] | Mapping[str, Any] = (), whole: bool = False
    ) -> Evaluation:
        """Scores the validation rows, or the `whole`, of the dataset that the layers describe.

        Layers and overrides are those of `load_config`. Of the layers only `dataset` is read.
        """
        config = laid_over(self.config, layers, overrides)
        if config.dataset.type == "dummy" and self.tokenizer.is_textual:
            raise InputError(
                "An imported run has no dataset of its own. Give eval --text FILE, or a dataset"
                " with --config."
            )
        task = self.config.training.task.type
        # Read as text, its records would be held out otherwise than in training.
        if task in RECORD_TASKS and config.dataset == laid_over(self.config, (), ()).dataset:
            raise InputError(
                f"This run's dataset holds records for {task}, not text to score: its val_ figures"
                " are in its log. Give eval --text FILE, or another dataset with --config."
            )
        own = config.dataset.tokenizer == self.config.dataset.tokenizer
        rows = math.ceil(BATCH_TOKENS / config.training.block_size)
        given = copy.copy(self.tokenizer) if own else None  # the dataset may bring a template
        tokenizer, sources = evaluated_batches(config, given, whole, rows)
        if tokenizer.fingerprint != self.tokenizer.fingerprint:
            raise InputError(
                "dataset.tokenizer is not the one that the weights were trained with. Leave it"
                " out, or add --config.dataset.tokenizer=None, and the run's own is used."
            )
        scorer, totals = self._scorer(config.training.isolate_documents), {}
        for name, batches in sources.items():
            counter = ByteCounter(tokenizer)
            score = scorer.score(self.params, counter.counted(batches))
            totals[name] = score.nats, score.tokens, counter.total
        nats, tokens, text_bytes = map(sum, zip(*totals.values(), strict=True))
        parts = {name: Evaluation.of(*total) for name, total in totals.items() if name}
        return dataclasses.replace(Evaluation.of(nats, tokens, text_bytes), sources=parts)

    def log_likelihood(
        self,
        pairs: Iterable[tuple[TextOrIds, TextOrIds]],
        window: int | None = None,
        batch_tokens: int = BATCH_TOKENS,
    ) -> list[Likelihood]:
        """Of each continuation after its context. Two texts are encoded as one.

        An empty context stands for BOS or else EOS. Tokens before the last `window` are not read.
        """
        encoded = [encode_pair(self.tokenizer, *pair) for pair in pairs]
        scorer = self._scorer(False)
        return likelihoods(scorer, self.params, encoded, self.window(window), batch_tokens)

    def window(self, wanted: int | None) -> int | None:
        """`wanted`, or less if the model has a shorter table of positions."""
        if wanted is not None and wanted < 0:
            raise InputError(f"window = {wanted} must be a number of tokens.")
        return min(filter(None, (wanted, self.blueprint.max_positions)), default=None)

    def reader(self, window: int | None = None, expected_tokens: int = 0) -> Reader:
        """Next-token logits, for a sampling loop of one's own."""
        first = self.tokenizer.first_id
        return Reader(self.scheduler, self.params, self.window(window), expected_tokens, first)

    def _with_generation(self, keys: dict[str, Any]) -> Config:
        given = {
            name: value.model_dump() if hasattr(value, "model_dump") else value
            for name, value in keys.items()
            if value is not None
        }
        return revised(self.config, {"generation": given})

    def _prepared(
        self, prompts: Iterable[str] | None, seed: int | None, keys: dict[str, Any]
    ) -> tuple[Generator, list[tuple[str, list[int]]]]:
        """With each prompt as it is shown, and its ids."""
        config = self._with_generation(keys)
        options = config.generation
        prompts = options.prompt if prompts is None else prompts
        if prompts is None:
            raise InputError("A prompt is needed: the run has no generation.prompt.")
        tokenizers = Tokenizers(config, self.tokenizer, self.blueprint.vocab_size)
        output, form = tokenizers.output, options.output_format
        as_text = form == "decoded_text" or (form == "auto" and output.is_textual)

        def encoded(prompt: str, name: str) -> tuple[str, list[int]]:
            ids = tokenizers.encode(prompt, name)
            if not as_text:
                prompt = " ".join(map(str, ids))
            elif tokenizers.prompt is not output:
                prompt = output.decode_all(ids)
            return prompt, [*self.tokenizer.prefix_ids, *ids]

        generator = self._generator(options, seed, output, as_text)
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            return generator, [encoded(prompts, "generation.prompt")]
        return generator, [encoded(text, f"prompts[{at}]") for at, text in enumerate(prompts)]

    def _generator(
        self, options: GenerationConfig, seed: int | None, output: Tokenizer, as_text: bool = True
    ) -> Generator:
        window = None
        if isinstance(options.context_strategy, SlidingContext):
            window = options.context_strategy.window or self.config.training.block_size
        if not as_text:
            options = options.model_copy(update={"max_chars": None})
        return Generator(
            self.scheduler,
            self.params,
            options,
            decode=output.decode_all if as_text else _spaced,
            vocab_size=output.vocab_size,
            stop_ids=output.stop_ids if options.max_chars is None else (),
            window=self.window(window),
            seed=seed,
        )


def _spaced(ids: Sequence[int]) -> str:
    return "".join(f" {token}" for token in ids)


def load_run(
    run: str | os.PathLike[str],
    step: int | Literal["best"] | None = None,
    *,
    precision: str | None = None,
    devices: int | None = None,
    ema: bool = False,
) -> TrainedModel:
    """The run's newest checkpoint, that of `step`, or that with the lowest validation loss.

    `precision` replaces the run's `training.precision`, and the matrices are held in it. The
    weights are sharded over `devices`: by default one, or all if they are too large for one.
    With `ema` they are the moving average that `training.ema_decay` keeps.
    """
    if precision == "float8":
        raise InputError("Float8 is for training only. Use bfloat16.")

    def read(checkpoint: CheckpointRef) -> TrainedModel:
        config = read_config(checkpoint.run)
        if precision is not None:
            config = revised(config, {"training": {"precision": precision}})
        runtime.configure()
        dtype = runtime.compute_dtype(config.training.precision)
        blueprint = Blueprint(config.model, read_info(checkpoint.run)["vocab_size"])
        partitioner = partitioner_for(blueprint, dtype, devices)
        tokenizer = load_tokenizer(tokenizer_dir(checkpoint.run))
        params = restore_params(checkpoint, partitioner, dtype, ema)
        if blueprint.lora:
            blueprint.lora.fold(params)
        return TrainedModel(config, tokenizer, blueprint, params, checkpoint.step, partitioner)

    return read_checkpoint(read, run, step)
