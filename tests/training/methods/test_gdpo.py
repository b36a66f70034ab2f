import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.models.families import DRAGON, DRE_MOE, HYBRID, MAMBA1, MAMBA3
from tests.support import (
    TRANSFORMER,
    VOCAB,
    assert_trees_close,
    forward,
    random_batch,
    random_model,
    random_tokens,
    tiny_config,
    tiny_program,
)
from ultrajax import InputError
from ultrajax.config.methods import GdpoConfig
from ultrajax.engine.decode import Decoder
from ultrajax.engine.forward import Forward
from ultrajax.training.methods.gdpo import Statistics, advantages, policy_loss
from ultrajax.training.methods.rewards import agreement, find_reward

HARD, EASY = np.float32([[0, 1, 2, 3]]), np.float32([[4, 3, 2, 1]])


def advantage_of(hard, easy, before=None, **keys):
    config = GdpoConfig(enabled=True, **keys)
    compute = jax.jit(lambda *arrays: advantages(config, *arrays))
    return jax.device_get(compute(hard, easy, before or Statistics.initial()))


def standard(x, axis=None):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-6)


@pytest.mark.parametrize("scales", [(1, 1), (100, 1), (1, 100)])
def test_the_worked_example_at_any_scale_of_a_reward(scales):
    result, _ = advantage_of(HARD * scales[0], EASY * scales[1])
    np.testing.assert_allclose(result, [[-1.2275, -0.7387, 1.0683, 0.8980]], atol=1e-4)


@pytest.mark.parametrize(
    ("gate", "threshold"),
    [
        ({"type": "off"}, lambda hard: -np.inf),
        ({"type": "fixed", "threshold": 2.0}, lambda hard: 2),
        ({"type": "percentile", "quantile": 0.3}, lambda hard: np.quantile(hard, 0.3, 1)[:, None]),
    ],
)
def test_gates_weights_and_the_clip(gate, threshold):
    hard, easy = np.random.default_rng(0).integers(1, 5, (2, 6, 5)).astype(np.float32)
    hard[0, 0] = easy[1, 1] = np.nan
    keys = {"hard_weight": 2.0, "easy_weight": 0.5, "advantage_clip": 1.2}
    result, _ = advantage_of(hard, easy, hard_gate=gate, **keys)
    hard, easy = np.nan_to_num([hard, easy]).astype(np.float64)
    summed = 2 * standard(hard, 1) + 0.5 * standard(easy * (hard >= threshold(hard)), 1)
    np.testing.assert_allclose(result, standard(summed).clip(-1.2, 1.2), atol=1e-5)


def test_running_statistics_begin_at_the_first_values():
    _, first = advantage_of(HARD, HARD, advantage_ema_decay=0.75, hard_gate={"type": "off"})
    assert first.deviation == pytest.approx(2, 1e-5)
    result, second = advantage_of(HARD, 0 * EASY, first, advantage_ema_decay=0.75)
    assert second.deviation == pytest.approx(1.75, 1e-5)
    np.testing.assert_allclose(result, standard(HARD) / 1.75, rtol=1e-5)


def test_the_policy_loss_clips_the_ratio():
    logs, advantage = np.log(np.float32([2, 2, 0.5, 0.5])), np.float32([1, -1, 3, -1])
    clipped = policy_loss(GdpoConfig(policy_weight=2.0), logs, 0 * logs, advantage)
    assert clipped == pytest.approx(-2 * (1.2 - 2 + 1.5 - 0.8) / 4, 1e-5)
    plain = policy_loss(GdpoConfig(policy_clip_range=0.0), logs, logs, advantage)
    assert plain == pytest.approx(-(logs * advantage).mean())
    assert policy_loss(GdpoConfig(), logs + 200, logs, -np.ones(4)) == pytest.approx(np.exp(20))


def test_the_default_rewards():
    samples, references = np.random.default_rng(0).integers(4, size=(2, 20, 6))
    hard, easy = jax.jit(agreement)(None, samples, references)
    counts = (map(collections.Counter, rows.tolist()) for rows in (samples, references))
    shared = [(ours & theirs).total() for ours, theirs in zip(*counts, strict=True)]
    np.testing.assert_allclose(hard, (samples == references).mean(1), rtol=1e-6)
    np.testing.assert_allclose(easy, np.array(shared) / 6, rtol=1e-6)


def test_a_reward_comes_from_python_a_module_or_a_file(tmp_path):
    file = tmp_path / "my rewards.py"
    file.write_text("import jax.numpy as jnp\ndef ones(p, s, r): return jnp.ones((2, len(s)))\n")
    tokens = random_tokens(3, 2)
    for reward in (
        lambda p, s, r: np.ones((2, 3)),
        f"{agreement.__module__}:agreement",
        f"{file}:ones",
    ):
        config = tiny_config(
            {"training.gdpo": {"enabled": True, "group_size": 2, "reward": reward}}
        )
        assert ":" in config.to_dict()["training"]["gdpo"]["reward"]
        rewards = find_reward(config.training.gdpo.reward)(tokens, tokens, tokens)
        np.testing.assert_array_equal(rewards, np.ones((2, 3)))


@pytest.mark.parametrize(
    "reward", ["no_such_module:f", "absent.py:f", "math:absent", "math:pi", "operator:add"]
)
def test_a_faulty_reward_is_named(reward):
    with pytest.raises(InputError, match=f'training.gdpo.reward = "{reward}"'):
        find_reward(reward)(*random_tokens(3, 2, 2))


def test_samples_follow_the_models_distribution():
    blueprint, params = random_model(TRANSFORMER, noise=0.4)
    decoder = Decoder(Forward.for_inference(tiny_program().partitioner, jnp.dtype("float32")))
    prompt, count = random_tokens(1, 3), 20_000
    seeds = np.arange(2 * count, dtype=np.uint32).reshape(1, count, 2)
    drawn = jax.device_get(jax.jit(decoder.rollouts)(params, prompt, np.zeros(1, np.int32), seeds))
    samples = drawn.tokens[0]
    rows = np.c_[prompt.repeat(VOCAB, 0), np.arange(VOCAB, dtype=np.int32)]
    chances = np.asarray(jax.nn.softmax(forward(blueprint)(params, rows)[0]))
    joint = chances[0, 2, :, None] * chances[:, 3]
    found = np.bincount(samples @ [VOCAB, 1], minlength=VOCAB**2).reshape(joint.shape)
    assert (np.abs(found - count * joint) <= 4.5 * np.sqrt(count * joint) + 2).all()
    np.testing.assert_allclose(drawn.log_probs[0].sum(1), np.log(joint[*samples.T]), atol=1e-4)


@pytest.mark.parametrize(
    "model",
    [
        TRANSFORMER | {"dropout": 0.2, "n_layer": 1},
        *(
            pytest.param(m, marks=pytest.mark.slow)
            for m in (DRAGON, HYBRID, MAMBA1, MAMBA3, DRE_MOE)
        ),
    ],
)
def test_the_step_adds_the_policy_gradient(model):
    """Against the formula, differentiated through whole logits without dropout."""
    seen = {}

    def reward(prompts, samples, references):
        jax.debug.callback(lambda **arrays: seen.update(arrays), p=prompts, s=samples, r=references)
        return (samples % 2).mean(1), samples.max(1)

    keys = {"enabled": True, "group_size": 3, "policy_weight": 0.7, "reward": reward}
    program = tiny_program({"training.gdpo": keys}, model=model)
    blueprint, params = random_model(model)
    state, batch = program.init_state(params), random_batch(real=[8, 8, 5, 8])
    loss, grads = program.gradients(state, batch)
    others = {name: own for name, own in state.methods.items() if name != "gdpo"}
    plain_loss, plain = tiny_program(model=model).gradients(state._replace(methods=others), batch)
    jax.effects_barrier()
    prompts, samples, references = (np.asarray(seen[name]) for name in "psr")
    np.testing.assert_array_equal(prompts, batch.inputs[:, :4].repeat(3, 0))
    masked = np.where(batch.weights, batch.targets, -1)
    np.testing.assert_array_equal(references, masked[:, 3:].repeat(3, 0))
    rewards = np.float32([(samples % 2).mean(1), samples.max(1)]).reshape(2, 4, 3)
    advantage = advantage_of(*rewards)[0].ravel()

    def objective(params):
        logits, _ = forward(blueprint)(params, np.c_[prompts, samples[:, :-1]])
        logs = jnp.take_along_axis(jax.nn.log_softmax(logits[:, 3:]), samples[..., None], 2)
        return -0.7 * (logs.mean((1, 2)) * advantage).mean()

    expected = jax.tree.map(np.add, plain, jax.jit(jax.grad(objective))(state.params))
    assert loss == pytest.approx(float(plain_loss), 1e-6)
    assert np.abs(expected["embedding"] - plain["embedding"]).max() > 1e-3
    assert_trees_close(grads, expected, 1e-4)


def test_a_policy_weight_of_zero_is_plain_training():
    def trained(overrides):
        program = tiny_program(overrides | {"model.n_layer": 1})
        state = program.init_state()
        for seed in range(3):
            state, _ = program.compile_step()(state, random_batch(seed=seed))
        return jax.device_get(state.params)

    keys = {"enabled": True, "group_size": 2, "policy_weight": 0.0}
    assert_trees_close(trained({"training.gdpo": keys}), trained({}), 1e-6)


@pytest.mark.parametrize("rho", [{"precision": "bf16"}, {"compression": "int8_block_exp"}])
def test_samples_are_scored_in_windows_of_a_rounded_memory(rho):
    keys = {"training.gdpo": {"enabled": True, "group_size": 2}, "training.tbptt_chunk_size": 4}
    program = tiny_program(keys, model=DRAGON | {"n_layer": 1, "rho": rho})
    _, metrics = program.trace_step().out_info
    assert {"gdpo/loss", "rho/0/rms"} <= metrics.keys()
