import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

from tests.models.families import DRAGON, DRE_MOE, HYBRID, MAMBA2
from tests.support import VOCAB, tiny_config
from ultrajax.models.blueprint import Blueprint
from ultrajax.models.recompute import POLICIES
from ultrajax.runtime import seed_words


def blueprint_of(model):
    return Blueprint(tiny_config(model=model).model, VOCAB)


@pytest.mark.parametrize(
    ("model", "name", "role", "fan_in", "writes_residual"),
    [
        (HYBRID, "embedding", "embedding", 1, False),
        (HYBRID, "output", "head", 8, False),
        (HYBRID, "blocks.mamba.mixer.output.kernel", "projection", 16, True),
        (HYBRID, "blocks.mamba.mixer.value_conv.kernel", "convolution", 4, False),
        (HYBRID, "blocks.transformer.feed_forward.down.kernel", "projection", 12, True),
        (DRE_MOE, "blocks.routed_experts.block.feed_forward.down", "projection", 24, True),
        (DRE_MOE, "blocks.routed_experts.block.feed_forward.router", "router", 16, False),
        (DRAGON, "block.encoder", "projection", 8, False),
        (DRAGON, "block.decoder", "projection", 24, True),  # the sum runs over all heads
        (
            DRAGON | {key: MAMBA2[key] for key in ("sequence_kernel", "mamba")},
            *("block.memory.mixer.output.kernel", "projection", 16, False),
        ),
    ],
)
def test_a_weight_declares_what_it_is(model, name, role, fan_in, writes_residual):
    weight = blueprint_of(model).weights[name]
    assert (weight.role, weight.fan_in, weight.writes_residual) == (role, fan_in, writes_residual)


def test_a_weight_is_made_in_its_declared_type():
    blueprint = blueprint_of(DRAGON)
    frozen = {"dtype": jnp.dtype("bfloat16"), "trained": False}
    blueprint.weights["output"] = dataclasses.replace(blueprint.weights["output"], **frozen)
    made = jax.eval_shape(blueprint.init, seed_words(0))
    assert made == blueprint.shapes()
    assert (made["output"].dtype, made["embedding"].dtype) == (jnp.bfloat16, jnp.float32)


def test_fsdp_keeps_kernels_and_projections_but_no_copy_of_a_weight():
    def copy(source, target):
        target[...] = source[...]

    def kept(function):
        x = jnp.zeros((128, 128), jnp.bfloat16)
        equations = jax.make_jaxpr(function)(x).eqns
        return any(POLICIES["none"](one.primitive, **one.params) for one in equations)

    assert kept(lambda x: x @ x)
    assert kept(lambda x: pl.pallas_call(copy, jax.ShapeDtypeStruct(x.shape, x.dtype))(x))
    assert not kept(lambda w: jax.lax.split(w.astype(jnp.float32), (64, 64)))
    assert not kept(jax.lax.optimization_barrier)
