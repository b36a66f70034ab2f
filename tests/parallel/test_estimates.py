"""The estimate of a step's time, and the rough figures by which layouts are ranked."""

import types

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

from tests.parallel.cases import MODELS, RECOMPUTE, layout, program_of
from tests.support import TRANSFORMER, VOCAB, tiny_config, tiny_program
from ultrajax import load_config
from ultrajax.parallel.layout import Layout
from ultrajax.parallel.traffic import Route, sent_by_route
from ultrajax.training import estimates
from ultrajax.training.chips import Chip
from ultrajax.training.layout_search import LayoutSearch
from ultrajax.training.memory_traffic import moved_bytes
from ultrajax.training.step_time import Cluster

MATRIX = jax.ShapeDtypeStruct((64, 64), jnp.float32)
CHIP = Chip(flops=1e9, memory=1e6, link=1e4, network=1e3)


def h100s(count):
    card = {"platform": "gpu", "device_kind": "NVIDIA H100 80GB HBM3", "process_index": 0}
    return [type("Card", (), card)() for _ in range(count)]


def copy_kernel(x):
    def body(source, target):
        target[...] = source[...]

    return pl.pallas_call(body, x, interpret=True)(x)


@pytest.mark.parametrize(
    ("function", "matrices"),
    [
        (lambda x, y: (x @ y).T @ y, 0),
        (lambda x, y: jax.nn.silu(x) * y + x, 3),  # one fusion
        (lambda x, y: jnp.tanh(x @ y) @ y, 2),
        (lambda x, y: (x[:16] ** 2).sum(), 0.25),
        (lambda x, y: copy_kernel(jnp.exp(x)), 4),
        (lambda x, y: jax.lax.scan(lambda x, _: (jnp.sin(x @ y), None), x, length=5)[0], 10),
    ],
)
def test_arrays_pass_through_memory_only_between_fusions(function, matrices):
    moved = moved_bytes(jax.make_jaxpr(function)(MATRIX, MATRIX))
    assert moved == pytest.approx(matrices * 64 * 64 * 4, abs=4)


def step_time(sent, on=None, keys=(), model=TRANSFORMER):
    program, on = tiny_program(keys, model=model), on or Layout()
    cluster = Cluster(CHIP, h100s(on.devices))
    return cluster.step_time(program.config, program.blueprint, on, sent, moved=9e5)


def test_a_step_takes_its_flops_and_its_memory_traffic():
    tokens, layers, attention = 4 * 8, 2 * (4 * 16 * 16 + 3 * 16 * 24), 2 * 2 * 16
    # The attention of a token to itself counts among the products.
    products = tokens * (6 * (layers + VOCAB * 16) + 3 * attention) / 0.7e9
    plain = step_time({})
    assert plain == pytest.approx((products, tokens * 3 * attention * 7 / 0.4e9, 0, 1, 0, 0))
    again = step_time({}, keys=RECOMPUTE)
    assert again.products - plain.products == pytest.approx(
        tokens * (2 * layers + attention) / 0.7e9
    )
    assert again.attention == pytest.approx(plain.attention * 4 / 3)


@pytest.mark.parametrize(
    ("kernel", "share"),
    [("mamba1_selective_scan", 0.0075), ("mamba2_state_space_duality", 0.12)],
)
def test_a_scan_runs_at_the_rate_of_its_kernel(kernel, share):
    model = {"architecture": "mamba", "sequence_kernel": kernel, "n_layer": 2, "n_embd": 64}
    model |= {"mamba": {"d_state": 8}}
    time, flops = step_time({}, model=model), 4 * 8 * 2 * 3 * 4 * 128 * 8
    assert time.scans == pytest.approx(flops / (share * 1e9))
    whole = 4 * 8 * tiny_program(model=model).flops_per_token
    assert time.products == pytest.approx((whole - flops) / 0.7e9)
    assert step_time({}, keys=RECOMPUTE, model=model).scans == pytest.approx(time.scans * 4 / 3)


@pytest.mark.parametrize(
    ("on", "route", "seconds"),
    [
        (Layout(replicas=4, tensor=4), Route("sum", ("tensor",)), 10),
        (Layout(replicas=4, tensor=4), Route("sum", ("data",)), 50),  # two network cards
        (Layout(context=16), Route("exchange", ("context",)), 100),
        (Layout(replicas=8, fsdp=True), Route("gather", ("data",)), 9),  # the step hides one
        (Layout(replicas=8, experts=8), Route("gather", ("expert",)), 10),
    ],
)
def test_a_collective_takes_its_slowest_link(on, route, seconds):
    assert step_time({route: 8e4}, on).collectives == pytest.approx(seconds, rel=1e-3)


def test_the_time_to_finish_adds_up_the_stages(monkeypatch):
    monkeypatch.setattr(estimates, "chip_of", lambda _: CHIP)
    monkeypatch.setattr(estimates, "_step_time", lambda own, _: estimates.StepTime(own.s, *[0] * 5))
    keys = {
        "training.precision": "bfloat16",
        "training.stages": [{"from_step": 4, "block_size": 16}],
    }
    first = tiny_program(keys)
    first.s = 3600
    estimate = estimates.time_estimate([first, types.SimpleNamespace(s=1800)], h100s(1))
    assert (estimate["step_seconds"], estimate["hours_to_finish"]) == (3600, 4 + 2 / 2)


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("transformer", layout(2, 2, context=2, fsdp=True, parts=2)),
        pytest.param("moe", layout(2, expert=2), marks=pytest.mark.slow),
        pytest.param("mamba", layout(2, 2), marks=pytest.mark.slow),
    ],
)
def test_the_rough_traffic_is_near_that_of_the_traced_step(model, keys):
    sizes = {"n_layer": 32, "n_embd": 512, "n_head": 4, "n_kv_head": 4, "scan_layers": True}
    keys = keys | {
        f"model.{k}": v for k, v in sizes.items() if k in {*MODELS[model], "scan_layers"}
    }
    program = program_of(model, keys | {"training.block_size": 256})
    traced = sent_by_route(program.trace_step().jaxpr, program.partitioner.mesh)
    rough = LayoutSearch(program.config, VOCAB, jax.devices()).sent(
        program.config, program.partitioner
    )
    for route, size in traced.items():
        if size > 0.01 * sum(traced.values()):
            assert rough[route] == pytest.approx(size, rel=0.15), route


def best(preset, devices, keys=()):
    config = load_config(preset, overrides={"training.precision": "bfloat16", **dict(keys)})
    search = LayoutSearch(config, config.model.vocab_size, h100s(devices))
    return search.ranked(73 * 2**30)[0]


@pytest.mark.slow
def test_the_best_layout_splits_only_what_it_must():
    assert best("llama8b", 8).layout == Layout(replicas=8, fsdp=True)
    assert best("llama8b", 7, {"training.rows_per_step": 14}).layout.replicas == 7
    long = {"training.block_size": 2**20, "training.batch_size": 1, "training.rows_per_step": 8}
    assert best("mamba2_1b", 8, long).layout.context >= 4


def test_a_search_keeps_the_rows_and_the_splits_that_are_asked_for():
    keys = {"parallel.mode": "auto", "parallel.tensor.size": 2, "training.batch_size": 3}
    ranked = LayoutSearch(tiny_config(keys), VOCAB, jax.devices()).ranked(None)
    assert {one.layout.context for one in ranked} == {1, 2, 4}
    assert {
        (one.layout.tensor, one.layout.devices, one.config.training.rows_per_step) for one in ranked
    } == {(2, 8, 12)}
