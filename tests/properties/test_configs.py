"""Configs drawn from the schema by a seeded random walk."""

import functools
import json
import random

import numpy as np
import pytest

from tests.models.families import DRAGON, HYBRID, MAMBA1
from tests.schema_keys import leaf_keys
from tests.support import TRANSFORMER, logged, text_layer, tiny_layer
from ultrajax import InputError, load_config
from ultrajax.config import schema
from ultrajax.config.layers import merge
from ultrajax.main import main

MODELS = [TRANSFORMER, DRAGON, HYBRID, MAMBA1]
NUMBERS = {bool: [True, True, False], int: [0, 1, 2, 3, 4, 8], float: [0.0, 0.01, 0.5, 1.0, 2.0]}
JUNK = [-1, "text", [], [1, 0], {"a": 1}, float("nan"), 1.5, True]
# Left out: what would download, join a cluster, or make the run longer than a step.
DRAWN = ("model.", "training.", "optimizer.", "generation.", "wgpu.training.")
DRAWN += ("parallel.data.size", "parallel.tensor.", "parallel.fsdp.", "parallel.pipeline.")
LENGTHS = ("max_iters", "epochs", "max_tokens", "max_flops", "continuous", "max_skipped_steps")


@functools.cache
def values_by_key():
    found = {
        key: schema.choices(types) + [value for kind in types for value in NUMBERS.get(kind, [])]
        for key, types in leaf_keys()
        if key.startswith(DRAWN) and "[]" not in key and key.partition(".")[2] not in LENGTHS
    }
    # One kernel that no CPU runs would have every config refused.
    found |= {key: ["auto", "xla", "reference"] for key in found if ".kernels." in key}
    return {key: values for key, values in found.items() if values}


def draw(generator):
    """A key and a value for it, which is now and then of the wrong type."""
    keys = values_by_key()
    weights = [6 if key.endswith(".enabled") else 1 for key in keys]
    (key,) = generator.choices(list(keys), weights)
    return key, generator.choice(JUNK if generator.random() < 0.1 else keys[key])


def walk(seed, base, proposals):
    """The overrides that the schema accepts one after another, and those that it refuses."""
    generator, accepted, refused = random.Random(seed), {}, []
    for _ in range(proposals):
        tried = accepted | dict([draw(generator)])
        try:
            load_config(base, overrides=tried)
            accepted = tried
        except InputError:
            refused.append(tried)
    return accepted, refused


def arguments(overrides):
    def spelt(value):
        return "{a = 1}" if isinstance(value, dict) else json.dumps(value).replace("NaN", "nan")

    return [f"--config.{key}={spelt(value)}" for key, value in overrides.items()]


@pytest.mark.parametrize(
    "seed",  # by default, one of each architecture
    [pytest.param(seed, marks=[pytest.mark.slow] * (seed not in (0, 1, 3))) for seed in range(200)],
)
def test_a_config_trains_a_step_or_is_refused(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = tiny_layer(MODELS[seed % len(MODELS)]) | text_layer(tmp_path)
    base["training"]["max_iters"] = 1
    (tmp_path / "base.json").write_text(json.dumps(base))
    accepted, refused = walk(seed, base, proposals=80)
    assert accepted and refused
    command = ["--config=base.json", "--config.logging.output_dir=run"]
    assert main([*command, *arguments(refused[-1])]) == 2

    status = main([*command, *arguments(accepted)])
    assert status in (0, 2), accepted
    if status == 0:
        assert np.isfinite(logged(tmp_path / "run", "loss")[1]), accepted
    else:
        assert not (tmp_path / "run").exists(), accepted


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model["architecture"])
def test_whatever_is_accepted_is_stored_and_read_back_unchanged(model):
    for seed in range(5):
        accepted, _ = walk(seed, tiny_layer(model), proposals=60)
        stored = load_config(tiny_layer(model), overrides=accepted).to_dict()
        assert load_config(json.loads(json.dumps(stored))).to_dict() == stored, accepted


def test_layering_is_associative_where_no_type_changes():
    generator = random.Random(0)

    def layer(depth=3):
        table = {"type": "same", "n": generator.random(), "array": [generator.random()]}
        table |= {name: layer(depth - 1) for name in "ab" if depth}
        kept = {key: value for key, value in table.items() if generator.random() < 0.7}
        return kept | {"type": "same"}

    for _ in range(200):
        first, second, third = layer(), layer(), layer()
        assert merge(merge(first, second), third) == merge(first, merge(second, third))
