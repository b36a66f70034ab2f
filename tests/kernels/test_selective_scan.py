"""Every back end of the selective scan against a float64 recurrence; the kernels interpreted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.float64 import assert_matches_float64, differentiated
from tests.kernels.scan_support import forms, in_form, running
from tests.kernels.support import assert_same, interpreting_gpu, needs_pallas, with_gradients
from ultrajax_kernels import backends
from ultrajax_kernels.selective_scan import selective_scan, xla

OPTIONS = ("step_bias", "skip", "gate", "state")


def make_inputs(rows, length, channels, entries, options=OPTIONS, dtype=np.float32):
    rng = np.random.default_rng(0)

    def normal(*shape, dtype=np.float32):
        return rng.standard_normal(shape, np.float32).astype(dtype)

    step = normal(rows, length, channels)
    inputs = {
        "v": normal(rows, length, channels, dtype=dtype),
        "step": (step if "step_bias" in options else 0.05 * abs(step)).astype(dtype),
        "decay_rate": -np.exp(normal(channels, entries)),
        "write": normal(rows, length, entries, dtype=dtype),
        "read": normal(rows, length, entries, dtype=dtype),
        "step_bias": normal(channels) - 3,
        "skip": normal(channels),
        "gate": normal(rows, length, channels, dtype=dtype),
        "state": normal(rows, channels, entries),
    }
    return {name: x for name, x in inputs.items() if name in options or name not in OPTIONS}


def make_starts(rows, length):
    """The last row has boundaries inside a chunk, on its edge, and around one token."""
    starts = np.zeros((rows, length), bool)
    starts[-1, [t for t in (5, 16, 17, 128) if t < length]] = True
    return starts


def op(inputs, **options):
    return selective_scan(**inputs, **options)


scan = functools.partial(in_form, op)


def recurrence(x, starts):
    sizes = np.logaddexp(0, x["step"] + x["step_bias"])
    y, last = x["skip"] * x["v"], x["state"].copy()
    for row, t in np.ndindex(starts.shape):
        h = 0 if starts[row, t] else last[row]
        written = np.outer(sizes[row, t] * x["v"][row, t], x["write"][row, t])
        last[row] = np.exp(sizes[row, t, :, None] * x["decay_rate"]) * h + written
        y[row, t] += last[row] @ x["read"][row, t]
    return y * x["gate"] / (1 + np.exp(-x["gate"])), last


SIZES = {"reference": (2, 71, 5, 3), "xla": (2, 71, 5, 3), "gpu": (2, 21, 5, 3)}
SIZES["tpu"] = SIZES["gpu"]


@functools.cache
def program(form):
    """One compiled program for each back end, which the tests share."""
    return differentiated(scan(form, make_starts(*SIZES[form][:2])))


@pytest.mark.parametrize("form", forms())
def test_values_and_gradients_match_float64(form):
    inputs, starts = make_inputs(*SIZES[form]), make_starts(*SIZES[form][:2])
    with running(form):
        assert_matches_float64(program(form), lambda x: recurrence(x, starts), inputs, 1e-5)


@pytest.mark.parametrize("form", forms(pytest.mark.slow))
def test_extreme_steps_gates_and_decays_stay_finite(form):
    inputs = make_inputs(*SIZES[form])
    inputs["step"] *= 1e3
    inputs["gate"] *= 1e3
    inputs["decay_rate"][:] = [0, -1e-12, -1e12]
    with running(form):
        results = jax.device_get(program(form)(inputs, (inputs["v"], inputs["state"])))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(results))


@pytest.mark.parametrize("form", forms(pytest.mark.slow)[1:])
def test_without_options_in_bfloat16(form):
    inputs = make_inputs(1, 16, 128, 16, options=(), dtype=jnp.bfloat16)
    with running(form):
        assert_same(scan(form), scan("reference"), inputs, tolerance=5e-3)
        y, state = jax.eval_shape(scan(form), inputs)
    assert y.dtype == jnp.bfloat16
    assert state is None


def test_xla_form_split_over_time_on_a_gpu(monkeypatch):
    monkeypatch.setattr(xla, "CHUNK", 2)
    monkeypatch.setattr(xla, "FEWEST_SEGMENTS", 4)
    monkeypatch.setattr(xla, "MOST_SEGMENTS", 4)
    inputs, starts = make_inputs(2, 13, 5, 3), np.zeros((2, 13), bool)
    starts[1, [5, 8]] = True
    with backends.target("gpu", "Tesla T4", "7.5"):
        split = differentiated(scan("xla", starts))
        assert_matches_float64(split, lambda x: recurrence(x, starts), inputs, 1e-5)
        inputs["state"][1] = np.inf
        y, state = jax.jit(scan("xla", starts))(inputs)
    assert np.isfinite(y[1, 5:]).all(), "a boundary must empty even a state that has overflowed"
    assert np.isfinite(state).all()


@pytest.mark.slow
@needs_pallas
def test_gpu_kernel_split_over_time(monkeypatch):
    from ultrajax_kernels.selective_scan import gpu

    monkeypatch.setattr(gpu, "SHORTEST_SEGMENT", 12)
    inputs, starts = make_inputs(2, 40, 3, 16), np.zeros((2, 40), bool)
    starts[1, 20] = True
    with running("gpu"):
        assert_same(scan("gpu", starts), scan("reference", starts), inputs, tolerance=1e-5)


@pytest.mark.slow
@needs_pallas
def test_tpu_kernel_over_several_chunks_and_blocks(monkeypatch):
    from ultrajax_kernels.selective_scan import tpu

    monkeypatch.setattr(tpu, "CHUNK", 16)
    monkeypatch.setattr(tpu, "WIDEST_BLOCK", 256)
    inputs, starts = make_inputs(1, 21, 500, 3), make_starts(1, 21)
    starts[0, 16:] = False
    with running("tpu"):
        assert_same(scan("tpu", starts), scan("reference", starts), inputs, tolerance=1e-5)


@pytest.mark.slow
@needs_pallas
@pytest.mark.parametrize("entries", [16, 20, 64])
def test_each_gpu_tile_over_several_blocks(entries):
    inputs, starts = make_inputs(1, 19, 130, entries), make_starts(1, 19)
    with running("gpu"):
        assert_same(scan("gpu", starts), scan("reference", starts), inputs, tolerance=1e-5)


@pytest.mark.slow
@needs_pallas
@pytest.mark.parametrize("card", ["t4", "a100"])
def test_gpu_kernel_with_plain_loads_and_a_state_in_parts(card):
    inputs, starts = make_inputs(1, 40, 70, 20 if card == "t4" else 16), make_starts(1, 40)
    with interpreting_gpu(card):
        assert_same(scan("gpu", starts), scan("reference", starts), inputs, tolerance=1e-5)


def test_decoding_in_a_rematerialised_loop_equals_one_call():
    inputs, starts = make_inputs(2, 19, 5, 3), make_starts(2, 19)

    def decode(inputs):
        @jax.checkpoint
        def token(state, arrays):
            y, state = selective_scan(**inputs | arrays | {"state": state})
            return state, y[:, 0]

        arrays = {name: inputs[name] for name in ("v", "step", "write", "read", "gate")}
        arrays = jax.tree.map(lambda x: x.swapaxes(0, 1)[:, :, None], arrays | {"starts": starts})
        state, y = jax.lax.scan(token, inputs["state"], arrays)
        return y.swapaxes(0, 1), state

    assert_same(decode, scan("reference", starts), inputs, tolerance=1e-5)


@pytest.mark.parametrize("check_vma", [True, False])
def test_rows_split_by_shard_map(check_vma):
    inputs = make_inputs(2, 9, 5, 3, options=("step_bias", "skip"))
    split = jax.shard_map(
        scan("xla"),
        mesh=jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",)),
        in_specs=({name: jax.P("x") if x.ndim == 3 else jax.P() for name, x in inputs.items()},),
        out_specs=jax.P("x"),
        check_vma=check_vma,
    )
    assert_same(split, scan("reference"), inputs, tolerance=1e-5)


def test_xla_form_keeps_no_state_per_token():
    length, channels, entries = 4096, 64, 64
    inputs = make_inputs(1, length, channels, entries, options=())
    compiled = jax.jit(with_gradients(scan("xla"))).lower(inputs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * length * channels * entries / 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"read": np.zeros((1, 4, 2))}, r"read must have shape \(1, 4, 3\), not \(1, 4, 2\)"),
        ({"state": np.zeros((1, 3, 5))}, "state must have shape"),
        ({"v": np.zeros((4, 5))}, "needs v"),
        ({"starts": np.zeros((1, 4), np.int32)}, "starts must be bool"),
    ],
)
def test_wrong_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        selective_scan(**make_inputs(1, 4, 5, 3) | change)
