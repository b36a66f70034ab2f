import jax
import pytest

from tests.support import VOCAB, assert_trees_close, random_batch, tiny_config
from ultrajax.training import fitting
from ultrajax.training.fitting import Fitter
from ultrajax.training.memory import step_memory

ONE_BY_TWELVE = ["training.batch_size=1", "training.gradient_accumulation_steps=12"]


def fitted(memory, *overrides):
    config = tiny_config([*ONE_BY_TWELVE, *overrides])
    return Fitter(jax.devices()[:1], memory, VOCAB, 10**4).program(config)


def test_fused_micro_batches_give_the_same_gradient(caplog):
    with caplog.at_level("INFO", "ultrajax"):
        fused = fitted(2**30, "model.n_layer=1")
    apart = fitted(2**30, "model.n_layer=1", "training.fuse_micro_batches=false")
    assert (fused.fused, apart.fused) == (12, 1)
    assert "12 of the 12 micro-batches" in caplog.text
    state, batch = fused.init_state(), random_batch(12, real=[8, 1, 0, 5] * 3)
    assert_trees_close(fused.gradients(state, batch), apart.gradients(state, batch), 1e-5)


@pytest.mark.parametrize(
    ("memory", "expected"), [(None, 1), (200, 1), (400, 2), (700, 4), (1000, 6), (2000, 12)]
)
def test_only_as_many_are_fused_as_fit(monkeypatch, memory, expected):
    monkeypatch.setattr(fitting, "step_memory", lambda program: 100 + 100 * program.fused)
    assert fitted(memory).fused == expected


def test_a_large_micro_batch_is_left_alone():
    assert fitted(2**40, "training.block_size=32768").fused == 1


@pytest.mark.slow
def test_the_memory_of_a_step_is_that_of_its_warm_up_if_that_is_more():
    def needs(*overrides):
        sizes = ["training.block_size=256", "model.dre={enabled=true, capacity=0.1}"]
        return step_memory(fitted(None, *sizes, *overrides))

    assert needs("model.dre.warmup_steps=1") > 1.2 * needs()
