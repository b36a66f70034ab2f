"""What every model must do. An architecture or option joins by adding a line to MODELS."""

import contextlib
import functools
import itertools

import jax
import numpy as np
import pytest
from etils import epath

from tests.inference import released
from tests.models.dragon_options import COMBINED, OPTIONS
from tests.models.families import (
    BALANCED,
    DELTA,
    DRAGON,
    DRE,
    DRE_MOE,
    HYBRID,
    MAMBA1,
    MAMBA2,
    MAMBA3,
    MOE,
)
from tests.support import TRANSFORMER
from ultrajax.runs.checkpoints import Checkpoints, restore
from ultrajax.runs.lookup import CheckpointRef
from ultrajax.testing import LENGTH, TOKENS, Contract
from ultrajax.training.state import from_arrays, to_arrays

GPT2 = {"norm": "layer", "position": "learned", "max_positions": 16, "bias": True}
PATTERN = [
    {"sliding_window": 3, "rope_theta": 10.0},
    {"mixer": "none"},
    {"feed_forward": False},
    {},
]
MODELS = {
    "llama": TRANSFORMER | {"n_kv_head": 1},
    "gpt2": TRANSFORMER | GPT2 | {"activation": "gelu_tanh", "tie_word_embeddings": True},
    "windowed": TRANSFORMER | {"sliding_window": 4, "qk_norm": True, "head_dim": 6},
    "pattern": TRANSFORMER | {"n_layer": 4, "layers": PATTERN},
    "valued": TRANSFORMER | {"n_kv_head": 1, "layers": [{}, {"value_embedding": True}]},
    "mamba_pattern": MAMBA2 | {"layers": [{"feed_forward": True}, {"mixer": "none"}]},
    "dre": DRE,
    "moe": MOE,
    "balanced_moe": BALANCED,
    "dre_moe": DRE_MOE,
    "mamba1": MAMBA1,
    "mamba2": MAMBA2,
    "mamba3": MAMBA3,
    "hybrid": HYBRID,
    "gated_delta": DELTA,
    "dragon": DRAGON,
    "dragon_pope": DRAGON | {"rotary_embedding": "pope", "normalization": {"kind": "derf"}},
    "dragon_alibi": DRAGON | {"rotary_embedding": "alibi", "normalization": {"affine": True}},
    "dragon_mamba": DRAGON | {key: MAMBA2[key] for key in ("sequence_kernel", "mamba")},
    **{f"dragon_{name}": DRAGON | keys for name, keys in (OPTIONS | COMBINED).items()},
    **{name: released.our_model(name) for name in released.DISTINCT},
}

# Variants whose parts the other models cover, which the default suite leaves out.
SLOW = {"dre", "dre_moe", "mamba2", "dragon_pope", "dragon_alibi", "dragon_mamba"}
SLOW |= {"pattern", "valued", "mamba_pattern", "gated_delta", "balanced_moe"}
SLOW |= {f"dragon_{name}" for name in OPTIONS} | set(released.DISTINCT)


def for_each_model(slow=SLOW):
    names = [pytest.param(name, marks=[pytest.mark.slow] * (name in slow)) for name in MODELS]
    return pytest.mark.parametrize("name", names)


@functools.cache
def contract(name):
    return Contract(MODELS[name])


@for_each_model({f"dragon_{name}" for name in OPTIONS} - {"dragon_bitnet", "dragon_dynamic_mhc"})
def test_no_projection_bypasses_the_linear_seam(name):
    contract(name).check_linear_seam()


@for_each_model()
def test_a_token_reaches_neither_earlier_tokens_nor_other_rows(name):
    contract(name).check_causality()


@for_each_model()
def test_calls_with_carried_state_equal_one_call(name):
    # A routed block's caches differ in the slots that hold no token.
    contract(name).check_carried_state(same_state="dre" not in MODELS[name])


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

    ends, in_pieces = [6, 7, LENGTH], contract(name).in_pieces
    np.testing.assert_equal(in_pieces(ends, between=reloaded), in_pieces(ends))


@for_each_model()
def test_isolated_documents_score_as_they_do_alone(name):
    if "dre" in MODELS[name]:
        pytest.skip("the config refuses it with isolated documents")
    contract(name).check_isolated_documents()


@for_each_model(SLOW | {f"dragon_{name}" for name in COMBINED})  # no two of their layers are alike
def test_scanning_and_recomputation_change_no_gradient(name):
    contract(name).check_gradients()


@for_each_model()
def test_gradients_are_finite_at_extreme_step_sizes_decays_and_activations(name):
    params = jax.device_get(contract(name).params)
    cases = [{key: factor * value for key, value in params.items()} for factor in (0, 10)]
    for step, decay in itertools.product((-100, 1e4), (-30, 15)):
        extremes = {"step_bias": step, "log_decay_rate": decay}
        cases.append({k: v + extremes.get(k.split(".")[-1], 0) for k, v in params.items()})
    for case in cases:
        gradients = contract(name).gradients(jax.device_put(case), TOKENS)[0]
        assert all(np.isfinite(gradient).all() for gradient in gradients.values())
