import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.kernels.dragon_support import (
    GATE_OPTIONS,
    errors,
    frequencies,
    gate_case,
    positions,
    random,
    read_case,
    results,
)
from tests.kernels.support import relative_error
from ultrajax_kernels.dragon import dragon_gate, dragon_read
from ultrajax_kernels.dragon.neurons import position_code
from ultrajax_kernels.phases import turn_fractions

SIZES = (2, 11, 8, 2, 6)
STARTS = [2, 4, 5]  # in chunks of four: inside one, on an edge, and after a one-token document


def recurrence(code, u, encoder, state, log_decay, threshold):
    """The read in float64, with complex numbers for the rotations."""
    rows, tokens, _ = u.shape
    r = np.maximum(np.einsum("btd,hdn->tbhn", u, encoder) - threshold, 0)
    turns = np.exp(1j * positions(rows, tokens).T[..., None, None] * frequencies(code, r.shape[-1]))
    if code == "rope":
        keys = (np.ascontiguousarray(r).view(complex) * turns).view(float)
    elif code == "pope":
        keys = np.concatenate([np.logaddexp(r, 0) * part for part in (turns.real, turns.imag)], -1)
    else:
        keys = r
    state, reads = state.copy(), []
    for t in range(tokens):
        if t in STARTS:
            state[0] = 0
        reads.append(np.einsum("bhk,bhkd->bhd", keys[t], state))
        state += np.einsum("bhk,bd->bhkd", keys[t], u[:, t])
        state *= np.exp(log_decay)[:, None, None]
    return np.stack(reads, axis=2), state


@pytest.mark.parametrize("backend", ["reference", "xla"])
@pytest.mark.parametrize("code", ["rope", "pope", "alibi"])
def test_the_read_and_its_gradients_match_a_float64_recurrence(code, backend):
    on, args = read_case(code, SIZES, starts=STARTS, threshold=0.1, chunk_size=4)
    exact = [x.astype(np.float64) for x in args]
    expected = recurrence(code, *exact, 0.1)
    cotangents = tuple(random(7, *x.shape) for x in expected)

    @jax.jit
    def run(*args):
        out, pull_back = jax.vjp(on(backend), *args)
        return out, pull_back(cotangents)

    out, gradients = run(*args)
    assert errors(out, expected).max() < 1e-5
    for index, gradient in enumerate(gradients):
        step = 1e-7 * random(8, *gradient.shape, dtype=np.float64)
        moved = recurrence(code, *(x + step if i == index else x for i, x in enumerate(exact)), 0.1)
        change = sum(np.vdot(c, b - a) for c, a, b in zip(cotangents, expected, moved, strict=True))
        assert np.vdot(gradient, step) == pytest.approx(change, rel=1e-3)


@pytest.mark.parametrize("chunk_size", [None, 3])
def test_a_read_without_state_returns_none(chunk_size):
    case = on, args = read_case("rope", SIZES, chunk_size=chunk_size)
    assert jax.eval_shape(on("xla"), *args)[1] is None
    assert errors(results(case, "xla"), results(case, "reference")).max() < 1e-5


def test_rope_keeps_the_length_of_the_activity():
    r, fractions = np.abs(random(0, 2, 3, 5, 6)), turn_fractions(frequencies("rope", 6))
    keys = jax.jit(lambda r: position_code(r, "rope", positions(2, 5), fractions))(r)
    assert np.abs(keys - r).max() > 1
    np.testing.assert_allclose(np.linalg.norm(keys, axis=-1), np.linalg.norm(r, axis=-1), 1e-5)


def test_decoding_token_by_token_equals_one_call():
    u, encoder, state = random(0, 2, 5, 8), random(1, 2, 8, 6), random(2, 2, 2, 6, 8)

    @jax.jit
    def read(u, state):
        return dragon_read(u, encoder, code="alibi", log_decay=np.array([-0.1, -1]), state=state)

    whole, last = read(u, state)
    for t in range(5):
        one, state = read(u[:, t : t + 1], state)
        assert relative_error(one, whole[:, :, t : t + 1]) < 1e-5
    assert relative_error(state, last) < 1e-5


def test_gradients_are_finite_under_extreme_decay():
    on, args = read_case("alibi", SIZES, starts=STARTS, chunk_size=4)
    args[-1] = np.array([-1e4, 0], np.float32)
    assert all(np.isfinite(x).all() for x in results((on, args), "xla"))


def test_scores_beyond_the_range_of_float16_stay_finite():
    u, encoder = np.ones((1, 3, 8), np.float16), np.full((1, 8, 16), 16, np.float32)
    reads, _ = jax.jit(lambda: dragon_read(u, encoder, code="alibi"))()
    np.testing.assert_array_equal(np.asarray(reads)[0, 0, :, 0], np.arange(3) * 16 * 128**2)


def test_memory_grows_linearly_with_the_length():
    def bytes_for(tokens):
        on, args = read_case("alibi", (1, tokens, 64, 1, 128))
        gradient = jax.jit(jax.grad(lambda *args: jnp.square(on("xla")(*args)[0]).sum()))
        return gradient.lower(*args).compile().memory_analysis().temp_size_in_bytes

    assert bytes_for(40_000) < 11 * bytes_for(4_000)


@pytest.mark.parametrize(
    "case", [read_case("rope", (2, 64, 8, 2, 96)), gate_case((2, 64, 8, 2, 96))]
)
def test_no_neurons_are_kept_for_the_backward_pass(case):
    on, args = case
    kept = jax.eval_shape(lambda *args: jax.vjp(on("xla"), *args)[1], *args)
    assert max(x.size for x in jax.tree.leaves(kept)) < 64 * 96


@pytest.mark.parametrize("shared_read", [False, True])
def test_the_gate_matches_its_formula(shared_read):
    on, args = gate_case(SIZES, shared_read=shared_read, thresholds=(0.3, -0.2))
    u, read, encoder, encoder_v, decoder = (x.astype(np.float64) for x in args)
    y = np.maximum(u[:, None] @ encoder - 0.3, 0) * np.maximum(read @ encoder_v + 0.2, 0)
    for backend in ("reference", "xla"):
        assert relative_error(jax.jit(on(backend))(*args), (y @ decoder).sum(axis=1)) < 1e-5


def test_the_gate_in_bfloat16_matches_the_reference():
    case = gate_case((2, 24, 16, 2, 32), dtype=jnp.bfloat16, dropout_rate=0.25)
    assert errors(results(case, "xla"), results(case, "reference")).max() < 1e-2


def test_dropout_drops_its_share_and_keeps_the_mean():
    ones, weights = np.ones((4, 64, 1), np.float32), np.ones((1, 1, 1024), np.float32)
    seeds = np.arange(256, dtype=np.uint32).reshape(4, 64)
    out = dragon_gate(
        ones, ones[:, None], weights, weights, weights.mT, dropout_rate=0.25, dropout_seeds=seeds
    )
    assert np.mean(out) == pytest.approx(1024, rel=5e-3)
    assert np.var(out) == pytest.approx(1024 * 0.25 / 0.75, rel=0.3)


def test_devices_that_split_heads_and_neurons_draw_the_same_mask():
    _, (u, read, *weights) = gate_case(SIZES)
    seeds = np.arange(22, dtype=np.uint32).reshape(2, 11)

    @jax.jit
    def part(read, encoder, encoder_v, decoder, head, neuron):
        options = {"dropout_rate": 0.5, "first_head": head, "first_neuron": neuron}
        return dragon_gate(u, read, encoder, encoder_v, decoder, dropout_seeds=seeds, **options)

    total = 0
    for head, neuron in [(0, 0), (0, 3), (1, 0), (1, 3)]:
        heads, neurons = slice(head, head + 1), slice(neuron, neuron + 3)
        encoders = [w[heads, :, neurons] for w in weights[:2]]
        total += np.asarray(
            part(read[:, heads], *encoders, weights[2][heads, neurons], head, neuron)
        )
    assert relative_error(total, part(read, *weights, 0, 0)) < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"code": "nope"}, "code must be one of"),
        ({"code": "rope"}, "needs positions and fractions"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"state": np.zeros((2, 2, 6, 7))}, r"state must have shape \(2, 2, 6, 8\)"),
        ({"starts": np.zeros((11,), bool)}, "starts must have shape"),
        ({"backend": "pallas"}, "it has none for a CPU"),
    ],
)
def test_a_wrong_read_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        dragon_read(*read_case("alibi", SIZES)[1], **{"code": "alibi", **changes})


def test_dropout_without_seeds_is_refused():
    with pytest.raises(ValueError, match="needs dropout_seeds"):
        dragon_gate(*gate_case(SIZES)[1], **GATE_OPTIONS)
