"""What every model must do. An architecture or option joins by adding a line to MODELS."""

import contextlib
import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath

from tests.models.dragon_options import COMBINED, OPTIONS
from tests.models.families import DRAGON, DRE, DRE_MOE, HYBRID, MAMBA1, MAMBA2, MAMBA3, MOE
from tests.support import (
    FLOAT32,
    TRANSFORMER,
    assert_trees_close,
    forward,
    random_model,
    random_tokens,
)
from ultrajax.runs.checkpoints import Checkpoints, restore
from ultrajax.runs.lookup import CheckpointRef
from ultrajax.training.state import from_arrays, to_arrays

GPT2 = {"norm": "layer", "position": "learned", "max_positions": 16, "bias": True}
MODELS = {
    "llama": TRANSFORMER | {"n_kv_head": 1},
    "gpt2": TRANSFORMER | GPT2 | {"activation": "gelu_tanh", "tie_word_embeddings": True},
    "windowed": TRANSFORMER | {"sliding_window": 4, "qk_norm": True, "head_dim": 6},
    "dre": DRE,
    "moe": MOE,
    "dre_moe": DRE_MOE,
    "mamba1": MAMBA1,
    "mamba2": MAMBA2,
    "mamba3": MAMBA3,
    "hybrid": HYBRID,
    "dragon": DRAGON,
    "dragon_pope": DRAGON | {"rotary_embedding": "pope", "normalization": {"kind": "derf"}},
    "dragon_alibi": DRAGON | {"rotary_embedding": "alibi", "normalization": {"affine": True}},
    "dragon_mamba": DRAGON | {key: MAMBA2[key] for key in ("sequence_kernel", "mamba")},
    **{f"dragon_{name}": DRAGON | keys for name, keys in (OPTIONS | COMBINED).items()},
}
LENGTH = 13  # which no chunk size divides
TOKENS = random_tokens(2, LENGTH)

# Variants whose parts the other models cover, which the default suite leaves out.
SLOW = {"dre", "dre_moe", "mamba2", "dragon_pope", "dragon_alibi", "dragon_mamba"}
SLOW |= {f"dragon_{name}" for name in OPTIONS}


def for_each_model(slow=SLOW):
    names = [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in MODELS]
    return pytest.mark.parametrize("name", names)


# The time goes into compiling, so the tests of a model share as few programs as they can.
@functools.cache
def built(name):
    blueprint, params = random_model(MODELS[name])
    return blueprint, params, functools.partial(forward(blueprint), params)


@functools.cache
def differentiated(name, mode=FLOAT32):
    """(params, tokens) -> (gradients, logits)."""

    def loss(params, tokens):
        logits = forward(built(name)[0], mode)(params, tokens)[0]
        return jax.nn.logsumexp(logits, -1).mean(), logits

    return jax.jit(jax.grad(loss, has_aux=True))


def in_one_call(name, tokens=TOKENS):
    return np.asarray(differentiated(name)(built(name)[1], tokens)[1])


def in_pieces(name, cuts, tokens=TOKENS, starts=None, between=lambda carry, _: carry):
    """(logits, final state). `between` is given each call's state and the tokens read so far."""
    blueprint, _, call = built(name)
    shapes = jax.eval_shape(lambda: blueprint.init_carry(len(tokens), cuts[-1], jnp.float32))
    carry, pieces = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes), []
    for first, last in itertools.pairwise([0, *cuts]):
        piece_starts = None if starts is None else starts[:, first:last]
        logits, carry = call(tokens[:, first:last], carry, piece_starts)
        carry = between(carry, last)
        pieces.append(logits)
    return np.concatenate(pieces, axis=1), jax.device_get(carry)


@for_each_model()
def test_a_token_reaches_neither_earlier_tokens_nor_other_rows(name):
    before = in_one_call(name)
    for column in range(1, LENGTH - 1):
        changed = TOKENS.copy()
        changed[0, column] = (changed[0, column] + 1) % 20
        after = in_one_call(name, changed)
        np.testing.assert_array_equal(after[0, :column], before[0, :column])
        np.testing.assert_array_equal(after[1], before[1])
        assert not np.array_equal(after[0, column + 1 :], before[0, column + 1 :])


@for_each_model()
def test_calls_with_carried_state_equal_one_call(name):
    uneven, by_token = (in_pieces(name, cuts) for cuts in ([6, 7, LENGTH], range(1, LENGTH + 1)))
    assert_trees_close((uneven[0], by_token[0]), (in_one_call(name),) * 2, 2e-5)
    if "dre" not in MODELS[name]:  # whose caches differ in the slots that hold no token
        assert_trees_close(uneven[1], by_token[1], 2e-5)


@for_each_model()
def test_a_state_from_a_checkpoint_continues_bit_for_bit(name, tmp_path):
    def reloaded(carry, read):
        if read != 7:  # within a chunk of every size
            return carry
        with contextlib.closing(Checkpoints(epath.Path(tmp_path), keep=1)) as checkpoints:
            checkpoints.save(read, to_arrays(carry), meta={})
        like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), carry)
        arrays = restore(CheckpointRef(epath.Path(tmp_path / str(read)), read, {}), to_arrays(like))
        return from_arrays(jax.device_get(arrays), like)

    cuts = [6, 7, LENGTH]
    np.testing.assert_equal(in_pieces(name, cuts, between=reloaded), in_pieces(name, cuts))


@for_each_model()
def test_isolated_documents_score_as_they_do_alone(name):
    if "dre" in MODELS[name]:
        pytest.skip("the config refuses it with isolated documents")
    # With chunks of 4: inside a chunk, on an edge, and one-token documents, one at a call's edge.
    bounds = [[0, 3, 8, 9, LENGTH], [0, 6, 7, LENGTH]]
    starts = np.array([np.isin(np.arange(LENGTH), row) for row in bounds])
    alone = np.zeros_like(in_one_call(name))
    for row, cuts in enumerate(bounds):
        for first, last in itertools.pairwise(cuts):
            moved = np.roll(TOKENS, -first, 1)
            alone[row, first:last] = in_one_call(name, moved)[row, : last - first]
    assert_trees_close(built(name)[2](TOKENS, None, starts)[0], alone, 2e-5)
    padded = (np.pad(array, ((0, 0), (0, 1))) for array in (TOKENS, starts))
    assert_trees_close(in_pieces(name, [7, 14], *padded)[0][:, :LENGTH], alone, 2e-5)


def joined(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(jax.device_get(tree))])


@for_each_model(SLOW | {f"dragon_{name}" for name in COMBINED})  # no two of their layers are alike
def test_scanning_and_recomputation_change_no_gradient(name):
    params = built(name)[1]
    plain = jax.device_get(differentiated(name)(params, TOKENS)[0])
    trained = (key for key, weight in built(name)[0].weights.items() if weight.trained)
    assert all(plain[key].any() for key in trained), "a weight is never used"
    mode = dataclasses.replace(FLOAT32, scan_layers=True, rematerialize=True)
    assert_trees_close(joined(differentiated(name, mode)(params, TOKENS)[0]), joined(plain), 2e-5)


@for_each_model()
def test_gradients_are_finite_at_extreme_step_sizes_decays_and_activations(name):
    params = jax.device_get(built(name)[1])
    cases = [{key: factor * value for key, value in params.items()} for factor in (0, 10)]
    for step, decay in itertools.product((-100, 1e4), (-30, 15)):
        extremes = {"step_bias": step, "log_decay_rate": decay}
        cases.append({k: v + extremes.get(k.split(".")[-1], 0) for k, v in params.items()})
    for case in cases:
        assert np.isfinite(joined(differentiated(name)(jax.device_put(case), TOKENS)[0])).all()
