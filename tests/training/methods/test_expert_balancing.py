"""The bias on the experts' choice, as training moves it."""

from fractions import Fraction

import jax
import numpy as np
import pytest

from tests.models.families import BALANCED
from tests.support import (
    assert_same_run,
    random_batch,
    saved_arrays,
    text_layer,
    tiny_config,
    tiny_program,
)
from ultrajax import load_run, train
from ultrajax.training.methods import Setting
from ultrajax.training.methods.expert_balancing import ExpertBalancing
from ultrajax.training.state import TrainState

BIAS = "blocks.experts.feed_forward.choice_bias"
BATCH = random_batch(8, real=[8, 0, 3, 5, 8, 8, 1, 7])


def test_a_bias_moves_against_the_load_of_its_own_layer():
    keys = {"model.n_layer": 3, "model.moe.dense_layers": [0], "model.moe.bias_update_rate": 0.5}
    program = tiny_program(keys, model=BALANCED)
    method = ExpertBalancing(Setting(program.config, program.partitioner, None))
    # Float32 could not tell these counts from their mean, nor int32 hold 16 times the largest.
    visits = np.int32([[0] * 16, [2**26] * 15 + [2**26 + 1], [0, 2**29] + [2**25] * 14])
    state = TrainState(*[None] * 9)._replace(params={BIAS: np.ones((2, 16), np.float32)})
    state, metrics = jax.jit(method.after_update)(state, {"moe/visits": visits})
    signs = [[np.sign(Fraction(sum(row), 16) - n) for n in row] for row in visits[1:].tolist()]
    np.testing.assert_array_equal(state.params[BIAS], 1 + 0.5 * np.array(signs))
    assert metrics["moe/max_step_load"] == pytest.approx(16 * 2**29 / sum(visits[2].tolist()))


def biases(keys, steps, batch=BATCH):
    program = tiny_program({"training.batch_size": 8} | keys, model=BALANCED)
    state, loads = program.init_state(), []
    for _ in range(steps):
        state, metrics = program.compile_step()(state, program.place(batch))
        loads.append(float(metrics["moe/max_step_load"]))
    return np.array(state.params[BIAS]), loads


@pytest.mark.slow
def test_the_bias_is_the_same_under_any_split():
    expected, _ = biases({}, 3)
    assert len(np.unique(expected)) > 2
    pipeline = {"enabled": True, "stage_count": 2, "microbatches": 2}
    for keys in (
        {"training.gradient_accumulation_steps": 2, "model.scan_layers": True},
        {"parallel.pipeline": pipeline, "parallel.tensor.size": 2, "training.batch_size": 4},
    ):
        shared = {"training.batch_size": 2, "parallel.data.size": 2}
        np.testing.assert_array_equal(biases(shared | keys, 3)[0], expected)


@pytest.mark.slow
def test_the_bias_alone_evens_out_the_loads():
    keys = {"optimizer.learning_rate": 1e-9, "training.block_size": 64, "training.max_iters": 60}
    _, loads = biases(keys, 60, random_batch(8, 64))
    assert np.mean(loads[-10:]) - 1 < (loads[0] - 1) / 2


@pytest.mark.slow
def test_a_resumed_run_changes_no_bit(tmp_path):
    def run(name, stop=None):
        keys = {"logging.output_dir": str(tmp_path / name), "training.stop_at_step": stop}
        return train(tiny_config(keys, model=BALANCED, layer=text_layer(tmp_path))).run_dir

    run("resumed", stop=2)
    resumed = run("resumed")
    assert_same_run(resumed, run("unbroken"))
    np.testing.assert_array_equal(
        load_run(resumed).params[BIAS], saved_arrays(resumed)[f"params/{BIAS}"]
    )
    assert load_run(resumed).params[BIAS].any()
