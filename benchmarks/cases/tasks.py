"""A whole GRPO step of `llama1b`: sampling, rewards on the host, and the update."""

import contextlib
import functools
import time
from typing import Any

import ultrajax
from benchmarks.case import Case, Measure, Peer
from benchmarks.cases.decoding import llama_sizes
from benchmarks.timing import Measurement, median_ms

# Random weights hardly ever draw the stop token, so the completions run to their limit.
SHAPE = {"prompts": 8, "group_size": 8, "prompt_tokens": 128, "completion_tokens": 256}
MOST_GAP = 0.05  # mean, between the sampler's log-probabilities and the learner's, in bfloat16


def odd_share(completion_ids: list[list[int]]) -> list[float]:
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def prepare(
    model: dict[str, Any], prompts: int, group_size: int, prompt_tokens: int, completion_tokens: int
) -> Measure:
    import jax
    import numpy as np

    from benchmarks.memory import peak_gib
    from benchmarks.profiling import print_profile
    from ultrajax.data import open_data
    from ultrajax.parallel.process_group import SINGLE_PROCESS
    from ultrajax.training.fitting import Fitter
    from ultrajax.training.memory import device_memory
    from ultrajax.training.tasks.rollouts import rows_of

    ours = ultrajax.load_config("llama1b", {"model": model}).model
    tokenizer = {"type": "pretokenized", "vocab_size": ours.vocab_size, "eos_id": 0}
    task = {"type": "grpo", "rewards": [odd_share], "group_size": group_size}
    training = {
        "task": task | {"max_completion_tokens": completion_tokens},
        "block_size": prompt_tokens + completion_tokens,
        "batch_size": prompts * group_size,
        "max_iters": 1000,
    }
    config = ultrajax.load_config(
        {
            "dataset": {"type": "custom", "tokenizer": tokenizer, "train_split_ratio": 1.0},
            "model": ours.model_dump(exclude_unset=True),
            "training": training,
            "optimizer": {"learning_rate": 1e-6, "grad_clip_norm": 1.0},
        }
    )
    ids = np.random.default_rng(0).integers(1, ours.vocab_size, (prompts, prompt_tokens))
    data = open_data(config, records=[{"prompt": " ".join(map(str, row))} for row in ids])
    start, devices = time.perf_counter(), jax.devices()[:1]
    fitter = Fitter(devices, device_memory(devices), data.vocab_size, data.epoch_tokens)
    program = fitter.program(config)
    grpo: Any = program.task
    grpo.open(data, SINGLE_PROCESS)
    update, shapes = program.compile_step(), program.state_shapes()
    grpo.sampler.compile(shapes.params, data.tokenizer.stop_ids, shapes.seed)
    compile_s = time.perf_counter() - start
    program.compile_init()
    forward = program.scorer.forward
    scored = forward.jit(program.scorer.log_probs).lower(shapes.params, program.batch_shapes())
    log_probs = scored.compile()
    with contextlib.closing(grpo.batches(data, program.rows_per_step, None, slice(None))) as steps:
        batch = next(steps)[0]

    def gap(state: Any) -> float:
        groups = grpo.sampler.groups(state.params, batch, data.tokenizer.stop_ids, state.seed, 0)
        rows = rows_of(groups, config.training.block_size)
        learner = np.asarray(log_probs(state.params, rows))[rows.weights > 0]
        sampler = np.concatenate([each for group in groups for each in group.log_probs])
        return float(np.abs(learner - sampler).mean())

    def measure(profile: bool) -> Measurement:
        state, done = program.init_state(), 0

        def step() -> Any:
            nonlocal state, done
            inputs, _ = grpo.inputs(batch, state, done, program.place, slice(None))
            state, metrics = update(state, inputs)
            done += 1
            return metrics

        found = gap(state)
        fault = None if found <= MOST_GAP else f"the learner is {found:.3f} nats from the sampler"
        gib = peak_gib(step)
        ms = median_ms(step, jax.block_until_ready, 1)
        if not 0 < step()["grad_norm"] < np.inf:
            fault = fault or "the timed step's gradient is 0 or not finite"
        if profile:
            print_profile(step)
        tokens_per_s = prompts * group_size * completion_tokens / ms * 1e3
        platform, kind = devices[0].platform, devices[0].device_kind
        return Measurement(ms, gib, compile_s, platform, kind, tokens_per_s, disagreement=fault)

    return measure


def grpo_case(name: str, shape: dict[str, int], **model: Any) -> Case:
    """With other `model` keys on both sides."""
    arguments = shape | llama_sizes(model)
    arguments["num_hidden_layers"] = arguments.pop("layers")  # TRL compiles nothing: no rehearsal
    peer = Peer("TRL", function="benchmarks.peers.grpo:measure", arguments=arguments)
    return Case(name, functools.partial(prepare, model, **shape), peer)


CASES = [grpo_case("grpo_1b", SHAPE)]
