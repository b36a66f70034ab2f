import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import assert_trees_close
from ultrajax.models.layer_loop import layer_loop
from ultrajax.models.rounding import RunningSum
from ultrajax.models.stack import repeating_runs

RNG = np.random.default_rng(0)
X, SHIFT = RNG.standard_normal((2, 4, 6), np.float32)
WEIGHTS, FIXED = RNG.standard_normal((2, 3, 6, 6), np.float32)


def body(x, layer, shared):
    weight, fixed, index = layer
    hidden = jax.jit(jnp.tanh)(x @ weight + shared).reshape(2, 2, 6)
    return x + (hidden * hidden).reshape(4, 6) @ fixed / (index + 5), (hidden.sum(), index)


def unrolled(body, x, layers, shared):
    outputs = []
    for layer in zip(*layers, strict=True):
        x, output = body(x, layer, shared)
        outputs.append(output)
    return x, jax.tree.map(lambda *each: jnp.stack(each), *outputs)


def loss(loop, body, x, weights, shift, wrap=lambda weights: weights):
    y, (sums, indices) = loop(body, x, (wrap(weights), FIXED, jnp.arange(3)), shift)
    return jnp.sin(y).sum() + sums @ indices


def gradients(*arguments, **options):
    function = functools.partial(loss, *arguments, **options)
    return jax.jit(jax.value_and_grad(function, (0, 1, 2)))(X, WEIGHTS, SHIFT)


@pytest.mark.parametrize("policy", ["everything_saveable", "dots_saveable"])
def test_the_loop_has_the_gradients_of_unrolled_layers(policy):
    recomputed = jax.checkpoint(body, policy=getattr(jax.checkpoint_policies, policy))
    assert_trees_close(gradients(layer_loop, recomputed), gradients(unrolled, body), 1e-5)


@pytest.mark.parametrize("layer", [body, jax.checkpoint(body, prevent_cse=False)])
def test_a_running_sum_is_added_to_the_gradient(layer):
    keys = np.zeros((3, 1, 1), np.uint32)
    _, (_, summed, _) = gradients(layer_loop, layer, wrap=lambda w: RunningSum(w, FIXED, keys))
    assert_trees_close(summed, gradients(unrolled, body)[1][1] + FIXED, 1e-5)


@pytest.mark.parametrize(
    ("layers", "runs"),
    [
        ("aaaa", [(0, 1, 4)]),
        ("abababa", [(0, 2, 3), (6, 1, 1)]),
        ("aabaabaabaa", [(0, 3, 3), (9, 1, 2)]),
        ("aaaaabaaaaab", [(0, 1, 5), (5, 1, 1), (6, 1, 5), (11, 1, 1)]),
        ("abbb", [(0, 1, 1), (1, 1, 3)]),
    ],
)
def test_a_repeating_pattern_is_one_loop_if_that_compiles_fewer_layers(layers, runs):
    assert repeating_runs(layers) == runs
