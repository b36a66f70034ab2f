"""The losses against their formulas, and the same gradients under any split."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from tests.models.families import BALANCED, DELTA, DRAGON, HYBRID, MAMBA1
from tests.support import FLOAT32, TRANSFORMER, assert_trees_close, forward
from tests.training.tasks.cases import (
    GRPO,
    ROWS,
    config_of,
    first_batch,
    first_inputs,
    moved,
    opened,
)
from ultrajax import InputError, train
from ultrajax.config.methods import GdpoConfig
from ultrajax.config.tasks import DpoConfig
from ultrajax.training.methods import gdpo
from ultrajax.training.tasks.distill import Chunk, divergence_and_cross_entropy
from ultrajax.training.tasks.dpo import Given, pair_figures
from ultrajax.training.tasks.grpo import group_advantages
from ultrajax.training.tasks.rollouts import rows_of

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("dpo", np.log1p(np.exp(-0.5 * (2 - -1)))),
        ("ipo", (2 / 2 - -1 / 1 - 1 / (2 * 0.5)) ** 2),
        ("simpo", np.log1p(np.exp(-(0.5 * (2 / 2 - -1 / 1) - 0.25)))),
    ],
)
def test_a_pairs_loss(loss, expected):
    """The chosen reply has two tokens that gained 2 nats, and the rejected one lost 1."""
    sides = np.float32([[[0, 0], [1, 0], [1, 0], [0, 0], [0, 1]]])
    reference = np.float32([[-1, -3, -2, -7, -1]])
    keys = DpoConfig(loss=loss, beta=0.5, margin=0.25)
    figures = jax.jit(lambda *arrays: pair_figures(keys, *arrays, FLOAT32))(
        reference + np.float32([9, 1.5, 0.5, 9, -1]), Given(sides, reference)
    )
    assert figures["loss"][0] == pytest.approx(expected, rel=1e-6)
    assert figures["accuracy"][0] == 1


def test_advantages_leave_out_what_is_not_valid():
    rewards = np.float32([[1, 99, 3, 5], [0.1, 0.1, 0.1, 7], [4, 5, 6, 7], [1, 2, 3, 4]])
    valid = np.array([[1, 0, 1, 1], [1, 1, 1, 0], [0, 0, 1, 0], [0, 0, 0, 0]], bool)
    expected = np.zeros((4, 4))
    expected[0] = [-2, 0, 0, 2]
    for scales, divisor in [(False, 1), (True, 2 + 1e-4)]:
        found = jax.jit(group_advantages, static_argnums=2)(rewards, valid, scales)
        np.testing.assert_allclose(found, expected / divisor, rtol=1e-6, atol=0)


def test_gdpo_leaves_out_what_is_not_valid_and_takes_several_easy_rewards():
    hard, easy = np.random.default_rng(0).standard_normal((2, 3, 6), np.float32)
    valid = np.tile(np.arange(6) >= 2, (3, 1))
    before = gdpo.Statistics(np.float32(0), np.float32(0))

    def advantages(config, *arrays, **keys):
        return jax.jit(functools.partial(gdpo.advantages, config, **keys))(*arrays)[0]

    arrays = hard, np.stack([easy, easy]), before, valid
    found = advantages(GdpoConfig(easy_weight=0.5), *arrays, factors=(2, 1, 3))
    expected = advantages(GdpoConfig(), hard[:, 2:], easy[:, 2:], before)
    np.testing.assert_allclose(found, np.pad(expected, [(0, 0), (2, 0)]), atol=1e-5)


def test_the_divergence_in_chunks_is_that_of_all_logits():
    rng = np.random.default_rng(0)
    x, y, head, teacher_head = (
        rng.standard_normal(shape, np.float32) for shape in [(300, 3), (300, 4), (3, 6), (4, 5)]
    )
    targets, weights = rng.integers(5, size=300), rng.random(300, np.float32)

    def sums(x):
        heads = lambda x: x @ head, lambda y: y @ teacher_head
        return divergence_and_cross_entropy(*heads, Chunk(x, y, targets, weights), 2.0, 2**30)

    logits = np.float64(x) @ head
    log_q, log_p = log_softmax(logits / 2, 1), log_softmax(np.float64(y) @ teacher_head / 2, 1)
    divergence = (np.exp(log_p) * (log_p - log_q[:, :5])).sum(1)
    losses = -log_softmax(logits, 1)[np.arange(300), targets]
    slopes = weights[:, None] * (np.exp(log_q) - np.pad(np.exp(log_p), [(0, 0), (0, 1)])) / 2
    found, gradient = jax.jit(lambda x: (sums(x), jax.grad(lambda x: sums(x)[0])(x)))(x)
    np.testing.assert_allclose(found, [weights @ divergence, weights @ losses], rtol=1e-5)
    np.testing.assert_allclose(gradient, slopes @ head.T, atol=1e-5)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    keys = {"logging.output_dir": str(folder / "run"), "training.max_iters": 2}
    model = TRANSFORMER | {"n_embd": 8, "n_layer": 1, "logit_cap": 2.0}
    return str(train(config_of(folder, {"type": "next_token"}, keys, model=model)).run_dir)


def test_distillation_weighs_the_divergence_against_the_text(tmp_path, teacher):
    task = {"type": "distill", "teacher": teacher, "temperature": 3.0, "text_weight": 0.25}
    program, data = opened(config_of(tmp_path, task, {"model.n_layer": 1}))
    state = moved(program)
    figures = jax.device_get(program.compile_step()(state, first_inputs(program, data, state))[1])
    assert figures["kl"] > 1e-3
    expected = 0.75 * 3**2 * figures["kl"] + 0.25 * figures["text_loss"]
    assert figures["loss"] == pytest.approx(expected, rel=1e-5)


@slow
def test_distillation_never_holds_all_logits(tmp_path, teacher):
    sizes = {"model.vocab_size": 2**16, "training.block_size": 128, "training.batch_size": 64}
    program, _ = opened(config_of(tmp_path, {"type": "distill", "teacher": teacher}, sizes))
    all_logits = 2**16 * 128 * 64 * 4
    assert program.compile_gradients().memory_analysis().temp_size_in_bytes < all_logits / 4


_PIPELINE = {"enabled": True, "stage_count": 2, "microbatches": 2}
SPLITS = {
    "data": {"parallel.data.size": 4, "training.batch_size": 1},
    "fsdp and tensor": {"parallel.data.size": 2, "parallel.tensor.size": 2},
    "pipeline and context": {"parallel.pipeline": _PIPELINE, "parallel.context.size": 2},
}
SPLITS["fsdp and tensor"]["parallel.fsdp.enabled"] = True


@slow
@pytest.mark.parametrize("kind", ["dpo", "grpo", "distill"])
def test_four_devices_give_the_gradients_of_one(tmp_path, teacher, kind):
    task = {
        "dpo": {"type": "dpo", "loss": "ipo"},
        "grpo": GRPO | {"kl": 0.3, "rollout_rows": 4},
        "distill": {"type": "distill", "teacher": teacher, "text_weight": 0.3},
    }[kind]

    def gradients(keys):
        program, data = opened(config_of(tmp_path, task, {"training.rows_per_step": ROWS} | keys))
        assert program.layout.devices == (4 if keys else 1)
        state = moved(program)
        return jax.device_get(program.gradients(state, first_inputs(program, data, state)))

    expected = gradients({})
    for keys in SPLITS.values():
        assert_trees_close(gradients(keys), expected, 1e-4)


def starting_from(run):
    return {"training.init_checkpoint_path": run, "training.launch_mode": "init_from_checkpoint"}


SAMPLED = {
    "transformer": TRANSFORMER | {"logit_cap": 1.0},
    "mamba": MAMBA1,
    "hybrid": HYBRID,
    "dragon": DRAGON,
    "delta": DELTA,
    "experts": BALANCED,
    "lora": TRANSFORMER | {"lora": {"rank": 2}},
    "qlora": TRANSFORMER | {"lora": {"rank": 2, "base_bits": 4}},
}


@slow
@pytest.mark.parametrize("name", SAMPLED)
def test_the_sampler_and_the_learner_agree(tmp_path, teacher, name):
    keys = starting_from(teacher) if "lora" in name else {}
    config = config_of(tmp_path, GRPO | {"temperature": 0.7}, keys, model=SAMPLED[name])
    program, data = opened(config)
    state, task, stops = moved(program), program.task, data.tokenizer.stop_ids
    groups = task.sampler.groups(state.params, first_batch(program, data), stops, state.seed, 0)
    rows = rows_of(groups, 32)
    sampled = np.concatenate([each for group in groups for each in group.log_probs])

    learner = jax.jit(program.scorer.log_probs, static_argnums=(2, 3))(state.params, rows, 2, 0.7)
    np.testing.assert_allclose(np.array(learner)[rows.weights > 0], sampled, atol=1e-4)
    logits = np.float64(forward(program.blueprint)(state.params, jnp.array(rows.inputs))[0])
    plain = np.take_along_axis(log_softmax(logits / 0.7, -1), rows.targets[..., None], -1)
    np.testing.assert_allclose(plain[rows.weights > 0, 0], sampled, atol=1e-4)


@slow
def test_under_lora_the_reference_is_the_base_and_has_no_copy(tmp_path, teacher):
    keys = {"model.lora.rank": 2} | starting_from(teacher)
    model = TRANSFORMER | {"n_embd": 8, "n_layer": 1}
    program, data = opened(config_of(tmp_path, GRPO | {"kl": 0.1}, keys, model=model))
    state = moved(program)
    assert all(".lora_" in name for name in state.methods["reference"])
    inputs = first_inputs(program, data, state)
    given = jax.jit(program.task.completed, static_argnums=2)(state, inputs, 1)[0].given
    log_probs = jax.jit(program.scorer.log_probs)
    base = log_probs(program.blueprint.without_adapters(state.params), inputs.batch)
    np.testing.assert_allclose(given.reference, base, atol=1e-6)
    assert np.abs(log_probs(state.params, inputs.batch) - base).max() > 1e-3


def test_gdpo_takes_the_tasks_groups_and_never_cuts_a_conversation(tmp_path):
    keys = {"training.gdpo.enabled": True, "dataset.chat": True}
    assert config_of(tmp_path, GRPO, keys).training.gdpo.enabled
    with pytest.raises(InputError, match=r'conversations\. Set training\.task\.type = "grpo"'):
        config_of(tmp_path, {"type": "next_token"}, keys | {"training.gdpo.group_size": 2})


def test_a_step_holds_whole_groups(tmp_path):
    with pytest.raises(InputError, match="group_size = 3 must divide the 8 rows"):
        opened(config_of(tmp_path, GRPO | {"group_size": 3}))
