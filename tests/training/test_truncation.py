"""Truncated backpropagation, and state that persists from step to step."""

import functools

import jax
import numpy as np
import optax
import pytest

from tests.models.families import DRAGON, HYBRID, MAMBA1, MAMBA2, MAMBA3
from tests.support import (
    TRANSFORMER,
    assert_same_run,
    assert_trees_close,
    forward,
    random_batch,
    saved_arrays,
    text_layer,
    tiny_config,
    tiny_program,
)
from ultrajax import train

ONE_LAYER = {"n_layer": 1}
WINDOW = {"sliding_window": 5}
PERSIST = {"training.tbptt_chunk_size": 8, "training.tbptt_persist_across_steps": True}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def token_losses(logits, targets):
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets)


@pytest.mark.parametrize("model", [DRAGON, slow(MAMBA1), slow(MAMBA3), slow(HYBRID)])
def test_chunks_keep_the_loss_and_stop_the_gradient_at_their_edges(model):
    """Chunks of 3, 3 and 2 tokens, in two micro-batches with unequal numbers of targets."""
    model = model if "attention_layers" in model else model | ONE_LAYER
    split = {"training.batch_size": 2, "training.gradient_accumulation_steps": 2}
    program = tiny_program(split | {"training.tbptt_chunk_size": 3}, model=model)
    state, batch = program.init_state(), random_batch(real=[8, 0, 4, 7])
    call = forward(program.blueprint)

    def loss(params, cuts):
        carry, pieces = program.blueprint.init_carry(4, 8, np.float32), []
        for tokens in np.split(batch.inputs, cuts, axis=1):
            logits, carry = call(params, tokens, jax.lax.stop_gradient(carry))
            pieces.append(logits)
        losses = token_losses(jax.numpy.concatenate(pieces, axis=1), batch.targets)
        return losses[batch.weights > 0].mean()

    whole, truncated = (
        jax.jit(jax.value_and_grad(functools.partial(loss, cuts=cuts)))(state.params)
        for cuts in ([], [3, 6])
    )
    actual = program.gradients(state, batch)
    assert_trees_close(actual, (whole[0], truncated[1]), 1e-4)
    with pytest.raises(AssertionError):
        assert_trees_close(actual[1], whole[1], 1e-2)


@pytest.mark.parametrize("model", [MAMBA1 | ONE_LAYER, slow(DRAGON), slow(TRANSFORMER | WINDOW)])
def test_two_persisted_blocks_equal_one_pass_except_in_a_lane_that_is_reset(model):
    split = {"training.batch_size": 2, "training.gradient_accumulation_steps": 2}
    program = tiny_program(PERSIST | split, model=model)
    long = random_batch(length=16)
    first, second = (
        type(long)(*(part[:, columns] for part in long[:4]), np.array(resets))
        for columns, resets in [(slice(8), [True] * 4), (slice(8, 16), [False, False, True, False])]
    )
    step, call = program.compile_step(), forward(program.blueprint)
    params = jax.tree.map(lambda weight: 4 * np.array(weight), program.init_state().params)
    state, _ = step(program.init_state()._replace(params=jax.device_put(params)), first)
    _, metrics = step(state._replace(params=jax.device_put(params)), second)
    logits = np.array(call(params, long.inputs)[0])[:, 8:]
    unbroken = float(token_losses(logits, second.targets).mean())
    logits[2] = call(params, np.roll(long.inputs, 8, axis=1))[0][2, :8]
    expected = float(token_losses(logits, second.targets).mean())
    assert float(metrics["loss"]) == pytest.approx(expected, abs=5e-6)
    assert expected != pytest.approx(unbroken, abs=1e-4)


@pytest.mark.parametrize(
    "model",
    # By default, test_dragon_options.py does this to a Dragon.
    [HYBRID | WINDOW, *map(slow, (DRAGON | ONE_LAYER, TRANSFORMER | WINDOW, MAMBA1, MAMBA3))],
)
def test_a_resume_in_mid_document_changes_no_bit(model, tmp_path):
    def run(name, stop=None):
        keys = PERSIST | {
            "logging.output_dir": str(tmp_path / name),
            "model.dropout": 0.1,
            "training.min_logical_block_size": 24,
            "training.max_iters": 5,
            "training.stop_at_step": stop,
        }
        return train(tiny_config(keys, model=model, layer=text_layer(tmp_path))).run_dir

    stopped = saved_arrays(run("resumed", stop=2))
    carried = [value for name, value in stopped.items() if name.startswith("carry/layers")]
    assert carried
    assert all(value.any() for value in carried)
    assert stopped["carry/position"].tolist() == [16] * 4
    assert_same_run(run("resumed"), run("unbroken"))


def test_a_state_with_an_empty_part_is_cut_into_micro_batches():
    """A convolution of one tap keeps no inputs."""
    keys = {"tbptt_chunk_size": 8, "tbptt_persist_across_steps": True}
    keys |= {"gradient_accumulation_steps": 2}
    model = MAMBA2 | {"n_layer": 1, "mamba": MAMBA2["mamba"] | {"d_conv": 1}}
    program = tiny_program({f"training.{key}": value for key, value in keys.items()}, model=model)
    after, _ = program.trace_step().out_info
    assert after.carry.layers[0]["value"].shape == (8, 0, 16)
