"""bfloat16 moments and weights, and recomputation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ultrajax
from tests.kernels.support import needs_pallas, relative_error
from tests.support import (
    VOCAB,
    assert_same_run,
    assert_trees_close,
    logged,
    random_batch,
    saved_arrays,
    tiny_config,
    tiny_program,
)
from tests.training.runs import by_name, config_in
from ultrajax.errors import InputError
from ultrajax.training import fitting
from ultrajax.training.memory import step_memory
from ultrajax.training.program import Program
from ultrajax.training.state import rounded_like
from ultrajax_kernels import backends

MOMENTS = {"optimizer.state_dtype": "bfloat16"}
LEAN = MOMENTS | {"optimizer.master_weights": False}
MUON = {"optimizer.name": "muon_hybrid_exp", "optimizer.muon.enabled": True}
SCAN = {"model.scan_layers": True}
WINDOWS = {"model.n_layer": 5, "model.layers": [{"sliding_window": 3}, {}], "model.dropout": 0.1}
BATCH = random_batch(real=[8, 0, 3, 5])
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def split(rows, parts):
    return {"training.batch_size": rows, "training.gradient_accumulation_steps": parts}


def float32(tree):
    return jax.tree.map(lambda array: np.asarray(array, np.float32), tree)


def test_only_matrices_and_moments_are_narrowed():
    state = tiny_program(LEAN | MUON | {"training.ema_decay": 0.9}).state_shapes()
    wide = {name for name, array in state.params.items() if array.dtype == jnp.float32}
    assert wide == {name for name in state.params if name.endswith(".gain")}
    moments = state.optimizer["adam"][1:], state.optimizer["muon"]
    assert {array.dtype.name for array in jax.tree.leaves(moments)} == {"bfloat16"}
    assert {array.dtype.name for array in jax.tree.leaves(state.methods)} == {"float32"}


def test_updates_below_half_a_unit_follow_adam_in_float64():
    """Rounded to nearest, these weights would never move, nor would the second moment decay."""
    keys = {"optimizer.learning_rate": 1e-4, "optimizer.weight_decay": 0.0}
    program, steps = tiny_program(LEAN | keys), 600
    optimizer = program.optimizer
    sizes = np.where(np.arange(steps) < 100, 1.0, 0.25)

    def step(state, size):
        grads = jax.tree.map(lambda array: jnp.full(array.shape, size), state.params)
        wide = optimizer.widened(state.params, state.optimizer)
        params, moments = optimizer.update(*wide, grads, state.step)
        after = rounded_like(state._replace(params=params, optimizer=moments), state)
        return after._replace(step=state.step + 1), None

    zeros = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), program.state_shapes())
    params = {"embedding": zeros.params["embedding"] + jnp.bfloat16(1)}
    first = zeros._replace(params=params, optimizer=optimizer.init(params))
    last, _ = jax.lax.scan(step, first, sizes)
    mu = nu = moved = 0.0
    for count, size in enumerate(sizes, 1):
        mu, nu = 0.9 * mu + 0.1 * size, 0.999 * nu + 0.001 * size**2
        moved += 1e-4 * mu / (1 - 0.9**count) / np.sqrt(nu / (1 - 0.999**count))
    assert float32(last.optimizer["adam"].nu["embedding"]).mean() == pytest.approx(nu, rel=0.01)
    assert 1 - float32(last.params["embedding"]).mean() == pytest.approx(moved, rel=0.03)


@functools.cache
def float32_gradients():
    """At weights that bfloat16 holds exactly."""
    state = tiny_program(WINDOWS | LEAN).init_state()
    wide = state._replace(params=float32(state.params))
    return jax.device_get((state.params, tiny_program(WINDOWS).gradients(wide, BATCH)))


@pytest.mark.parametrize(
    "keys",
    [
        split(1, 4) | SCAN | {"training.recompute": "selective"},
        slow(split(4, 1) | SCAN),
        slow(split(2, 2)),
        slow(split(2, 2) | SCAN | {"training.recompute": "full"}),
        slow(split(1, 2) | {"parallel": {"data": {"size": 2}, "fsdp": {"enabled": True}}}),
        slow(split(2, 2) | SCAN | {"parallel.tensor.size": 2}),
        slow(split(2, 2) | {"parallel.pipeline": {"enabled": True, "microbatches": 2}}),
    ],
)
def test_any_split_of_bfloat16_weights_gives_the_float32_gradient(keys):
    params, (loss, grads) = float32_gradients()
    program = tiny_program(WINDOWS | LEAN | keys)
    ours = program.gradients(program.init_state(params), program.place(BATCH))
    assert ours[0] == pytest.approx(loss, rel=1e-5)
    assert_trees_close(float32(ours[1]), grads, 2**-6)


@pytest.mark.slow
def test_a_gpus_loop_over_weights_that_are_cast_first_gives_the_unrolled_gradient():
    keys = {"training.precision": "bfloat16", "model.fused_kernels": False}
    unrolled, scanned = (tiny_program(keys | {"model.scan_layers": on}) for on in (False, True))
    state = unrolled.init_state()
    with backends.target("gpu", "NVIDIA L4", "8.9"):
        traced = jax.jit(scanned._loss_and_grads(scanned.phase_at(0))).trace(state, BATCH, 1.0)
    found = traced.lower().compile()(state, BATCH, 1.0)[0].grads
    errors = jax.tree.map(relative_error, found, unrolled.gradients(state, BATCH)[1])
    assert max(errors.values()) < 0.02


@needs_pallas
@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "float8"])
def test_hopper_sums_the_7b_models_gradients_inside_their_products(precision, monkeypatch):
    from ultrajax_kernels import running_sum

    shapes = []

    def add(totals, *_):
        shapes.extend(total.shape[1:] for total in totals)
        return totals

    monkeypatch.setattr(running_sum, "add", add)
    config = ultrajax.load_config("qwen7b", overrides={"training.precision": precision})
    with backends.target("gpu", "NVIDIA H100 80GB HBM3", "9.0"):
        Program(config, vocab_size=152_064, train_tokens=10**9).trace_step()
    assert shapes.count((3584, 18_944)) == 2 and shapes.count((18_944, 3584)) == 1


@pytest.mark.slow
def test_a_long_step_loses_no_micro_batch():
    """Each of these equal terms is soon under half a unit of the sum."""
    row, parts = random_batch(rows=1), 1024
    one, many = (tiny_program(LEAN | SCAN | split(1, count)) for count in (1, parts))
    state = one.init_state()
    rows = jax.tree.map(lambda array: array.repeat(parts, axis=0), row)
    sizes = [
        jax.tree.map(lambda array: np.abs(array).sum(), float32(grads))
        for _, grads in (one.gradients(state, row), many.gradients(state, rows))
    ]
    assert_trees_close(sizes[1], sizes[0], 0.03)


@pytest.mark.slow
def test_the_rounding_is_the_same_on_any_mesh():
    def stepped(keys):
        program = tiny_program(MOMENTS | keys)
        state, _ = program.compile_step()(program.init_state(), program.place(BATCH))
        return np.concatenate([np.ravel(a) for a in jax.tree.leaves(state.optimizer["adam"].mu)])

    mesh = {"data": {"size": 2}, "tensor": {"size": 2}, "fsdp": {"enabled": True}}
    # Only a value within float32's rounding of its draw can differ; other draws would part a third.
    assert (stepped(split(1, 2) | {"parallel": mesh}) != stepped({})).mean() < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("keys", [MOMENTS | MUON, LEAN | SCAN | split(2, 2)])
def test_a_run_resumes_exactly_and_can_change_its_types(tmp_path, keys):
    whole = ultrajax.train(config_in(tmp_path, "whole", keys)).run_dir
    ultrajax.train(config_in(tmp_path, "parts", keys | {"training.stop_at_step": 5}))
    assert_same_run(ultrajax.train(config_in(tmp_path, "parts", keys)).run_dir, whole)
    assert ultrajax.load_run(whole).generate("to", max_tokens=2)

    run = ultrajax.train(
        config_in(tmp_path, "changed", keys | {"training.stop_at_step": 5})
    ).run_dir
    wide = keys | {"optimizer.state_dtype": "float32", "optimizer.master_weights": True}
    ultrajax.train(config_in(tmp_path, "changed", wide | by_name(run)))
    assert jnp.bfloat16 not in [array.dtype for array in saved_arrays(run).values()]
    assert logged(run, "loss") == pytest.approx(logged(whole, "loss"), rel=0.01)


@pytest.mark.slow
def test_a_resume_adds_a_float32_average_of_bfloat16_weights(tmp_path):
    ultrajax.train(config_in(tmp_path, "run", LEAN | {"training.stop_at_step": 1}))
    keys = LEAN | {"training.stop_at_step": 2, "training.ema_decay": 0.5}
    arrays = saved_arrays(ultrajax.train(config_in(tmp_path, "run", keys)).run_dir)
    average = arrays["methods/ema/params/embedding"]
    assert average.dtype == np.float32
    np.testing.assert_allclose(average, float32(arrays["params/embedding"]), rtol=2**-7)


@pytest.mark.slow
def test_a_users_rule_keeps_float32_state_beside_bfloat16_weights(tmp_path):
    config = config_in(tmp_path, "run", {"optimizer.master_weights": False})
    arrays = saved_arrays(ultrajax.train(config, optimizer=optax.adam).run_dir)
    assert arrays["params/embedding"].dtype == jnp.bfloat16
    assert arrays["optimizer/custom/0/nu/embedding"].dtype == jnp.float32


def test_a_users_rule_is_refused_a_state_type():
    with pytest.raises(InputError, match=r"state_dtype .* needs AdamW or Muon"):
        tiny_config(MOMENTS | {"optimizer.name": "given"})


@pytest.mark.parametrize(("value", "level"), [("true", "full"), ("false", "none")])
def test_gradient_checkpointing_is_another_name_of_recompute(value, level):
    layer = {"training": {"recompute": "selective"}}
    config = tiny_config([f"training.gradient_checkpointing={value}"], layer=layer)
    assert config.training.recompute == level


@pytest.mark.parametrize(
    ("memory", "level"), [(None, "auto"), (3, "auto"), (2, "selective"), (1, "full"), (0, "full")]
)
def test_auto_recomputes_the_least_that_fits(monkeypatch, memory, level):
    needs = {"auto": 3, "selective": 2, "full": 1}
    monkeypatch.setattr(fitting, "step_memory", lambda one: needs[one.config.training.recompute])
    config = tiny_config(
        {"training.recompute": "auto", "training.stages": [{"from_step": 2, "block_size": 4}]}
    )
    fitter = fitting.Fitter(jax.devices()[:1], memory, VOCAB, 10**4)
    programs = fitter.stage_programs(config, fitter.program(config))
    assert [program.config.training.recompute for program in programs] == [level] * 2


@pytest.mark.slow
def test_each_level_of_recomputation_takes_less_memory():
    sizes = SCAN | {"model.n_layer": 8, "training.block_size": 64}
    levels = "auto", "none", "selective", "full"
    needs = [step_memory(tiny_program(sizes | {"training.recompute": one})) for one in levels]
    assert needs[0] == needs[1] > needs[2] > needs[3]
