"""The routers' thresholds and warm-up, as training moves them."""

import argparse
import inspect

import jax
import numpy as np
import pytest

from tests.models.families import DRE, DRE_MOE
from tests.support import assert_same_run, logged, saved_arrays, text_layer, tiny_config
from ultrajax import load_run, train
from ultrajax.data.rows import consecutive_batches
from ultrajax.engine.forward import Forward
from ultrajax.engine.score import Scorer
from ultrajax.models.context import Context, Mode
from ultrajax.models.transformer import admission
from ultrajax.training.program import Program

ROUTED = "blocks.routed_transformer."
ROWS, LENGTH, STEPS = 8, 32, 300


@pytest.fixture(scope="module")
def on_text():
    """A program, and batches of Python source as bytes, in a random order."""
    keys = {
        "model.n_embd": 32,
        "model.dre.burst": 4,
        "training.batch_size": ROWS // 2,
        "training.gradient_accumulation_steps": 2,
        "training.block_size": LENGTH,
        "training.max_iters": STEPS,
        "optimizer.lr_schedule": {"type": "linear", "final_lr": 0.0},
    }
    program = Program(tiny_config(keys, model=DRE), vocab_size=128, train_tokens=10**5)
    ids = np.frombuffer(inspect.getsource(argparse).encode("ascii", "ignore"), np.uint8)
    pieces = ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH).astype(np.int32)
    shuffled = np.random.default_rng(0).permutation(pieces).ravel()
    return program, list(consecutive_batches(shuffled, LENGTH, ROWS))


def test_a_threshold_follows_the_quantile_of_each_rows_real_tokens(on_text):
    program, (batch, *_) = on_text
    real = np.array([32, 0, 10, 32, 1, 20, 32, 32])
    weights = np.float32(np.arange(LENGTH) < real[:, None])
    weights[0, :5] = 0  # a prompt, which is no padding
    state = program.init_state()

    @jax.jit
    def entering(params):
        model, ctx = program.blueprint.bind(params), Context.of(batch.inputs, Mode(program.dtype))
        return model.layers(model.embed(ctx), [None], ctx, range(1))[0]

    x = np.float64(entering(state.params))
    scores = x @ np.array(state.params[ROUTED + "router"][0]) / np.sqrt((x**2).mean(-1) + 1e-6)
    quantiles = [
        np.quantile(row[:n], 1 - 0.9 * 0.5) for row, n in zip(scores, real, strict=True) if n
    ]
    state, _ = program.compile_step()(state, program.place(batch._replace(weights=weights)))
    moved = np.array(state.params[ROUTED + "threshold"])
    assert moved == pytest.approx([0.1 * np.mean(quantiles)], rel=1e-3)

    for useless in (0 * weights, np.nan * weights):  # all padding, and a skipped step
        state, _ = program.compile_step()(state, program.place(batch._replace(weights=useless)))
        np.testing.assert_array_equal(state.params[ROUTED + "threshold"], moved)


def test_a_router_learns_to_fill_its_block_and_beats_random_masks(on_text, monkeypatch):
    program, batches = on_text
    state, admitted = program.init_state(), []
    for batch in batches[:STEPS]:
        state, metrics = program.compile_step()(state, program.place(batch))
        admitted.append(float(metrics["dre/admitted/1"]))
    assert np.mean(admitted[-30:]) == pytest.approx(0.9 * 0.5, abs=0.07)
    assert metrics["dre/mean_depth"] == pytest.approx(1 + admitted[-1])

    held_out = batches[STEPS:]
    learned = program.scorer.score(state.params, held_out)
    low, high = sorted(learned.subsets[f"dre/loss_{kind}/1"] for kind in ("admitted", "skipped"))
    assert low < learned.loss < high

    def losses(scorer):
        return np.array([scorer.score(state.params, [batch]).loss for batch in held_out])

    routed, counts = losses(program.scorer), admission.running_counts
    order = np.random.default_rng(0).permutation(ROWS * LENGTH).reshape(ROWS, LENGTH)
    monkeypatch.setattr(
        admission, "running_counts", lambda u, *rest: counts(u.ravel()[order], *rest)
    )
    retraced = Scorer(Forward.for_inference(program.partitioner, program.dtype), False)
    # The gain is 0.01 to 0.03, by the seed and the CPU's rounding, so it is held to its own noise.
    gains = losses(retraced) - routed
    assert gains.mean() > 3 * gains.std(ddof=1) / np.sqrt(len(gains))


@pytest.mark.parametrize("model", [DRE, pytest.param(DRE_MOE, marks=pytest.mark.slow)])
def test_a_run_resumed_during_the_warm_up_changes_no_bit(tmp_path, model):
    def run(name, stop=None):
        keys = {
            "logging.output_dir": str(tmp_path / name),
            "model.dre.warmup_steps": 4,
            "training.stop_at_step": stop,
        }
        return train(tiny_config(keys, model=model, layer=text_layer(tmp_path))).run_dir

    unbroken = run("unbroken")
    run("resumed", stop=2)
    resumed = run("resumed")
    assert_same_run(resumed, unbroken)
    assert list(logged(resumed, "dre/alpha").values()) == [0, 0.25, 0.5, 0.75, 1, 1]
    assert logged(resumed, "dre/threshold/1") == logged(unbroken, "dre/threshold/1")
    assert [ratio < 1 for ratio in logged(resumed, "dre/flops_ratio").values()][3:5] == [
        False,
        True,
    ]
    assert list(logged(resumed, "dre/loss_admitted/1")) == [2, 6]

    loaded = load_run(resumed).params
    (name,) = (name for name in loaded if name.endswith("threshold"))
    assert loaded[name] == saved_arrays(resumed)[f"params/{name}"] != 0
