"""What a run can record beside its loss: an average, each layer's sizes, and more evaluations."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support import FLOAT32, TRANSFORMER, logged, random_batch, saved_arrays, tiny_program
from tests.training.runs import config_in
from ultrajax import InputError, load_run, train
from ultrajax.inference.huggingface import export_model
from ultrajax.models.context import Context

OTHER = "not to be is that\n" * 5


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two plain steps, and then three with an average and a named set, the last resumed."""
    folder = tmp_path_factory.mktemp("watched")
    (folder / "other.txt").write_text(OTHER)
    keys = {"training.checkpoint_interval_iters": 1, "training.keep_checkpoints": 9}
    train(config_in(folder, "run", keys | {"training.stop_at_step": 2}))
    source = {"type": "local_text", "path": str(folder / "other.txt")}
    keys |= {
        "training.ema_decay": 0.5,
        "dataset.validation_sets": [{"name": "other", "source": source}],
    }
    train(config_in(folder, "run", keys | {"training.stop_at_step": 4}))
    return train(config_in(folder, "run", keys | {"training.stop_at_step": 5})).run_dir


def test_the_average_weighs_the_steps_since_it_began(run):
    saved = [saved_arrays(run, step) for step in (3, 4, 5)]
    for name, found in load_run(run, ema=True).params.items():
        expected = np.average([one[f"params/{name}"] for one in saved], 0, [1, 2, 4])
        np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(InputError, match="has no moving average"):
        load_run(run, 2, ema=True)


def test_the_average_is_validated_and_exported(run, tmp_path):
    model = load_run(run, ema=True)
    assert logged(run, "val_loss_ema")[5] == pytest.approx(model.evaluate_dataset().loss, 1e-5)
    assert logged(run, "val_loss_ema")[5] != logged(run, "val_loss")[5]
    export_model(run, tmp_path / "out", ema=True)
    table = load_file(tmp_path / "out" / "model.safetensors")["model.embed_tokens.weight"]
    np.testing.assert_equal(table, np.asarray(model.params["embedding"])[: len(table)])


def test_a_named_set_is_logged_beside_the_validation_loss(run):
    model = load_run(run)
    assert logged(run, "val_loss/other")[5] == pytest.approx(model.evaluate(OTHER).loss, 1e-5)
    assert logged(run, "val_loss")[5] == pytest.approx(model.evaluate_dataset().loss, 1e-5)


_SPLIT = {"training.batch_size": 2, "training.gradient_accumulation_steps": 2}
_PIPELINE = {
    "parallel.mode": "ddp",
    "parallel.data.size": 2,
    "parallel.pipeline": {"enabled": True, "stage_count": 2, "microbatches": 2},
    "training.batch_size": 2,
}
_DRAGON = {"n_layer": 2, "n_embd": 16, "n_head": 2, "mlp_internal_dim_multiplier": 2, "dropout": 0}
_MAMBA = {"architecture": "mamba", "n_layer": 2, "n_embd": 32, "mamba": {"headdim": 8}}


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        (TRANSFORMER, _SPLIT),
        pytest.param(TRANSFORMER, _PIPELINE, marks=pytest.mark.slow),
        pytest.param(_DRAGON, {}, marks=pytest.mark.slow),
        pytest.param(_MAMBA, {"training.gradient_checkpointing": True}, marks=pytest.mark.slow),
    ],
)
def test_layer_sizes_are_those_of_each_layer_alone(model, keys):
    program = tiny_program(keys | {"training.log_layer_sizes": True}, model=model)
    state, batch = program.init_state(), random_batch()
    before = jax.device_get(state.params)
    after, metrics = jax.device_get(program.compile_step()(state, program.place(batch)))

    def loss_and_sizes(params):
        bound, ctx = program.blueprint.bind(params), Context.of(batch.inputs, FLOAT32)
        x, sizes = bound.embed(ctx), []
        for layer in range(2):
            x, _, _ = bound.layers(x, [None], ctx, range(layer, layer + 1))
            sizes.append(jnp.sqrt(jnp.mean(x**2)))
        return bound.loss(bound.features(x), batch.targets, batch.weights / 32, FLOAT32), sizes

    grads, sizes = jax.device_get(jax.jit(jax.grad(loss_and_sizes, has_aux=True))(before))
    expected = {f"activation_rms/layer_{layer}": size for layer, size in enumerate(sizes)}
    updates = {name: after.params[name] - before[name] for name in before}
    for kind, arrays in {"grad": grads, "update": updates, "weight": before}.items():
        for name, array in arrays.items():
            layers = program.blueprint.weights[name].layers
            parts = {f"layer_{layer}": array[at] for at, layer in enumerate(layers)}
            for place, part in (parts or {name: array}).items():
                key = f"{kind}_norm/{place}"
                expected[key] = np.hypot(expected.get(key, 0), np.linalg.norm(part))
    found = {name: float(value) for name, value in metrics.items() if "/" in name}
    assert found == pytest.approx({name: float(one) for name, one in expected.items()}, rel=1e-4)


def test_harness_tasks_without_the_extra_are_refused_at_once(tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        "importlib.util.find_spec",
        lambda name, *rest: None if name == "lm_eval" else find(name, *rest),
    )
    keys = {"training.harness.tasks": ["arc_easy"], "dataset.path": "nowhere.txt"}
    with pytest.raises(InputError, match="extra `harness`"):
        train(config_in(tmp_path, "run", keys))
