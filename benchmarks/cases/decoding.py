"""Greedy decoding of `llama1b` in bfloat16, in milliseconds a step, with 1,024 tokens cached."""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import ultrajax
from benchmarks.case import Case, Measure, Peer
from benchmarks.timing import ROUNDS, WARM_UP_CALLS, Measurement, median_ms

CONTEXT = 1024  # in the middle of the timed steps
STEPS = 64  # in one timed call, as `generate` takes them
CALLS = 1 + WARM_UP_CALLS + ROUNDS  # the first comes with the prefill
PROMPT = CONTEXT - STEPS * (CALLS - ROUNDS) - STEPS * ROUNDS // 2
# Random weights leave the two likeliest tokens within bfloat16's error now and then.
LEAST_AGREEMENT = 0.75


def prepare(rows: int, model: dict[str, Any]) -> Measure:
    import jax
    import jax.numpy as jnp
    import numpy as np

    from benchmarks.memory import peak_gib
    from benchmarks.profiling import print_profile
    from ultrajax import runtime
    from ultrajax.engine.forward import Forward
    from ultrajax.engine.sampling import Sampling
    from ultrajax.engine.scheduler import Request, Scheduler
    from ultrajax.engine.score import Scorer
    from ultrajax.inference.loading import on_one_device
    from ultrajax.models.blueprint import Blueprint

    config = _config(model)
    blueprint = Blueprint(config, config.vocab_size)
    forward = Forward.for_inference(on_one_device(blueprint), jnp.dtype("bfloat16"))
    scheduler, scorer = Scheduler(forward), Scorer(forward)
    init = jax.jit(lambda seed: scheduler.decoder.cast(blueprint.init(seed)))
    prompts = np.random.default_rng(0).integers(config.vocab_size, size=(rows, PROMPT)).tolist()
    rules = Sampling(config.vocab_size, temperature=None, stop_ids=np.array([-1], np.int32))

    def started(params: Any) -> tuple[list[Request], Callable[[], object]]:
        """Requests that are prefilled, and a function that takes all of them STEPS further."""
        requests = [Request(prompt, CALLS * STEPS) for prompt in prompts]
        updates = scheduler.run(params, requests, rules, batch_size=rows, steps=STEPS)

        def advance() -> object:
            return list(itertools.islice(updates, rows))

        advance()
        return requests, advance

    def agreement(params: Any) -> float:
        """The share of the last row's tokens that training's forward pass finds likeliest too."""
        requests, advance = started(params)
        advance()
        ids = np.array(requests[-1].ids, np.int32)
        picks = [(0, column, ids[column + 1]) for column in range(PROMPT - 1, len(ids) - 1)]
        row = np.pad(ids, (0, CONTEXT - len(ids)))[None]
        return float(scorer.score_picks(params, row, np.array(picks, np.int32))[1].mean())

    start = time.perf_counter()
    share = agreement(init(runtime.seed_words(0)))
    compile_s = time.perf_counter() - start
    fault = (
        None if share >= LEAST_AGREEMENT else f"only {share:.0%} of its tokens are the likeliest"
    )

    def measure(profile: bool) -> Measurement:
        params = init(runtime.seed_words(0))
        gib = peak_gib(lambda: started(params)[1]() and None)
        ms = median_ms(started(params)[1], lambda _: None, 1) / STEPS
        if profile:
            print_profile(started(params)[1])
        device = jax.devices()[0]
        platform, kind = device.platform, device.device_kind
        return Measurement(ms, gib, compile_s, platform, kind, rows * 1e3 / ms, disagreement=fault)

    return measure


def _config(model: dict[str, Any]) -> Any:
    return ultrajax.load_config("llama1b", {"model": model}).model


def llama_sizes(model: dict[str, Any]) -> dict[str, Any]:
    """Those of `llama1b` with other `model` keys, by transformers' names."""
    ours = _config(model)
    return {
        "layers": ours.n_layer,
        "hidden_size": ours.n_embd,
        "num_attention_heads": ours.n_head,
        "num_key_value_heads": ours.n_kv_head,
        "head_dim": ours.head_dim,
        "intermediate_size": ours.intermediate_size,
        "vocab_size": ours.vocab_size,
    }


def decoding_case(name: str, rows: int, **model: Any) -> Case:
    """With other `model` keys on both sides."""
    sizes = llama_sizes(model)
    peer = Peer(
        "transformers, static cache",
        function="benchmarks.peers.decoding:measure",
        arguments={"rows": rows, "prompt": PROMPT, "steps": STEPS, "calls": CALLS, **sizes},
    )
    return Case(name, functools.partial(prepare, rows, model), peer)


CASES = [decoding_case("decode_1b", 1), decoding_case("decode_1b_64", 64)]
