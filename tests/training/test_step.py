import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.support import VOCAB, assert_trees_close, forward, random_batch, tiny_program
from ultrajax.training.state import LossScale
from ultrajax_kernels import backends

UNEVEN = random_batch(real=[8, 0, 3, 5])
DROPOUT = {"model.dropout": 0.2, "model.attention_dropout": 0.2}


def gradients(overrides, batch=UNEVEN):
    program = tiny_program(overrides)
    return jax.device_get(program.gradients(program.init_state(), batch))


@functools.cache
def unsplit():
    return gradients(DROPOUT)


def test_the_loss_is_the_mean_over_real_targets():
    program = tiny_program()
    state = program.init_state()

    def loss(params):
        logits, _ = forward(program.blueprint)(params, UNEVEN.inputs)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, UNEVEN.targets)
        return losses[UNEVEN.weights > 0].mean()

    expected = jax.jit(jax.value_and_grad(loss))(state.params)
    assert_trees_close(program.gradients(state, UNEVEN), expected, 1e-5)
    assert expected[0] == pytest.approx(math.log(VOCAB), abs=0.2)


@pytest.mark.parametrize(("rows", "parts"), [(2, 2), (1, 4)])
def test_any_split_gives_the_same_gradient(rows, parts):
    """At (1, 4) the second micro-batch is wholly masked."""
    split = {"training.batch_size": rows, "training.gradient_accumulation_steps": parts}
    assert_trees_close(gradients(DROPOUT | split), unsplit(), 1e-5)


def test_scanned_and_recomputed_layers_draw_the_same_dropout():
    keys = {"model.scan_layers": True, "training.gradient_checkpointing": True}
    assert_trees_close(gradients(DROPOUT | keys), unsplit(), 1e-5)


@pytest.mark.parametrize("key", DROPOUT)
def test_each_dropout_key_acts(key):
    program = tiny_program(DROPOUT | {key: 0.0})
    loss = jax.jit(lambda state: program.gradients(state, UNEVEN)[0])(program.init_state())
    assert float(loss) != pytest.approx(unsplit()[0], abs=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 4e-2), ("float16", 5e-3)])
def test_sixteen_bit_steps_follow_float32(precision, tolerance):
    program = tiny_program(DROPOUT | {"training.precision": precision})
    state, metrics = program.compile_step()(program.init_state(), UNEVEN)
    loss, grads = unsplit()
    norm = float(jax.jit(optax.tree.norm)(grads))
    assert metrics["grad_norm"] == pytest.approx(norm, rel=tolerance)
    assert 0 < abs(metrics["loss"] - loss) < tolerance
    first_moment = optax.tree.scale(0.1 / max(norm, 1), grads)
    assert_trees_close(state.optimizer["adam"].mu, first_moment, tolerance)


@pytest.mark.parametrize("target", [("cpu",), ("gpu", "NVIDIA H100", "9.0")])
def test_the_norm_covers_every_layer(target):
    optimizer, grads = tiny_program().optimizer, unsplit()[1]
    with backends.target(*target):
        norm = optimizer.norm(grads)
    every = np.concatenate([grad.ravel() for grad in grads.values()], dtype=np.float64)
    assert norm == pytest.approx(np.linalg.norm(every), rel=1e-5)


def test_a_wholly_masked_step_leaves_everything_finite():
    program = tiny_program()
    state, metrics = program.compile_step()(program.init_state(), random_batch(real=[0] * 4))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((state, metrics)))
    assert (metrics["loss"], metrics["skipped_steps"]) == (0, 0)


def test_a_non_finite_step_changes_nothing_but_the_counts():
    program = tiny_program()
    step = program.compile_step()
    state, _ = step(program.init_state(), UNEVEN)
    before = jax.tree.map(np.array, (state.params, state.optimizer))
    state, _ = step(state, UNEVEN._replace(weights=UNEVEN.weights * np.nan))
    jax.tree.map(np.testing.assert_array_equal, (state.params, state.optimizer), before)
    assert (state.step, state.skipped_steps, state.skipped_in_a_row) == (2, 1, 1)
    state, _ = step(state, UNEVEN)
    assert (state.step, state.skipped_steps, state.skipped_in_a_row) == (3, 1, 0)


def test_float16_overflow_skips_the_step_and_halves_the_scale():
    program = tiny_program(DROPOUT | {"training.precision": "float16"})
    state = program.init_state()._replace(loss_scale=LossScale(jnp.float32(2**24), jnp.int32(7)))
    state, _ = program.compile_step()(state, UNEVEN)
    assert (state.skipped_steps, *state.loss_scale) == (1, 2**23, 0)


def test_float16_gradients_for_checks_are_taken_under_the_loss_scale():
    program = tiny_program({"training.precision": "float16"})
    _, grads = program.gradients(state := program.init_state(), UNEVEN)
    np.testing.assert_allclose(*map(optax.tree.norm, (grads, gradients({})[1])), rtol=1e-2)
    too_large = state._replace(loss_scale=LossScale(jnp.float32(2**24), jnp.int32(0)))
    assert not np.isfinite(optax.tree.norm(program.gradients(too_large, UNEVEN)[1]))


def test_the_loss_scale_doubles_after_a_calm_stretch():
    calm = LossScale(jnp.float32(8), jnp.int32(1998)).adjusted(jnp.bool(True))
    assert (tuple(calm), tuple(calm.adjusted(jnp.bool(True)))) == ((8, 1999), (16, 0))


def test_a_second_trace_of_recomputed_layers_reports_their_kernels_too():
    for _ in range(2):
        program = tiny_program({"training.recompute": "full"})
        program.trace_step()
        assert {"attention", "swiglu", "rms_norm"} <= program.kernels.keys()
