"""Tiny records and configs for each task, and the inputs of a run's first step."""

import contextlib
import json

import jax
import numpy as np

from tests.support import TRANSFORMER, tiny_config
from ultrajax.data import open_data
from ultrajax.parallel.process_group import SINGLE_PROCESS
from ultrajax.training.program import Program

WORDS = ["a", "be", "cab", "dace", "ace", "bad", "de", "bead", "cad", "dab", "ebb", "add"]
PAIRS = [
    {"prompt": f"{a} {b}:", "chosen": a, "rejected": b * 2}
    for a, b in zip(WORDS * 2, WORDS[1:] + WORDS[::-1], strict=False)
]
PROMPTS = [{"prompt": f"{word}:", "letter": word[0]} for word in WORDS]
TEXTS = [{"text": " ".join(WORDS[n:] + WORDS[:n])} for n in range(len(WORDS))]
RECORDS = {"dpo": PAIRS, "grpo": PROMPTS, "distill": TEXTS, "next_token": TEXTS}
ROWS = 8


def letters(completions, letter, **_):
    return [text.count(own) + len(text) / 7 for text, own in zip(completions, letter, strict=True)]


def brevity(completion_ids):
    return [1 / len(ids) + ids[0] % 3 for ids in completion_ids]


_REWARDS = [f"{__name__}:letters", f"{__name__}:brevity"]
GRPO = {"type": "grpo", "rewards": _REWARDS, "group_size": 4, "max_completion_tokens": 6}


def written(folder, records, name="records"):
    path = folder / f"{name}.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def config_of(folder, task, overrides=None, records=None, model=TRANSFORMER):
    path = written(folder, records or RECORDS[task["type"]], task["type"])
    layer = {
        "dataset": {"type": "custom", "path": path, "train_split_ratio": 0.75},
        "training": {"task": task, "block_size": 32, "batch_size": ROWS},
    }
    return tiny_config(overrides or {}, layer=layer, model=model)


def opened(config):
    data = open_data(config)
    program = Program(config, vocab_size=data.vocab_size, train_tokens=data.epoch_tokens)
    program.task.open(data, SINGLE_PROCESS)
    return program, data


def first_batch(program, data):
    rows = program.rows_per_step
    with contextlib.closing(program.task.batches(data, rows, None, program.local_rows)) as batches:
        return next(batches)[0]


def first_inputs(program, data, state):
    batch = first_batch(program, data)
    return program.task.inputs(batch, state, 0, program.place, program.local_rows)[0]


def moved(program, params=None):
    """A state whose weights have left those that it began with, which are the reference."""
    state, rng = program.init_state(params), np.random.default_rng(0)

    def shaken(name, value):
        weight = program.blueprint.weights[name]
        if not weight.trained:
            return value
        noise = weight.pad(0.1 * rng.standard_normal(weight.shape, np.float32))
        return jax.device_put(np.asarray(value) + np.asarray(noise), value.sharding)

    return state._replace(params={name: shaken(name, x) for name, x in state.params.items()})
