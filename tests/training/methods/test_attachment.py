import jax.numpy as jnp
import numpy as np

from tests.support import VOCAB, random_batch, tiny_config
from ultrajax.models import blueprint, decoder
from ultrajax.models.weights import redeclared
from ultrajax.training import methods
from ultrajax.training.methods.base import Method
from ultrajax.training.program import Program
from ultrajax.training.state import to_arrays

GAIN = "final_norm.gain"


class Doubling(Method):
    """Counts its steps, and doubles a weight that the optimiser leaves alone."""

    name = "doubling"

    @classmethod
    def is_enabled(cls, config):
        return True

    def init(self, params):
        return {"count": jnp.int32(0)}

    def mode_at(self, step):
        return {"recompute": "full" if step < 2 else "none"}

    def after_update(self, state, aux):
        count = state.methods[self.name]["count"] + 1
        state = state._replace(params=state.params | {GAIN: 2 * state.params[GAIN]})
        return self.with_own(state, {"count": count}), {"count": count}


def test_a_method_keeps_its_state_and_its_weight_except_in_skipped_steps(monkeypatch):
    def norm_without_training(self, spec):
        construct(self, spec)
        self.final_norm = redeclared(self.final_norm, trained=False)

    construct, config = decoder.Decoder.__init__, tiny_config()
    parameters = blueprint.Blueprint(config.model, VOCAB).parameter_count
    monkeypatch.setattr(decoder.Decoder, "__init__", norm_without_training)
    monkeypatch.setattr(methods, "METHODS", [Doubling])
    program = Program(config, vocab_size=VOCAB, train_tokens=10**4)
    assert program.blueprint.parameter_count == parameters - 16
    assert program.phase_at(0) == program.phase_at(1) != program.phase_at(2)

    step, batch = program.compile_step(), random_batch()
    state, metrics = step(program.init_state(), batch)
    state, _ = step(state, batch._replace(weights=batch.weights * np.nan))
    arrays = to_arrays(state)
    assert metrics["count"] == arrays["methods/doubling/count"] == 1
    np.testing.assert_array_equal(arrays[f"params/{GAIN}"], 2)
    assert f"optimizer/adam/mu/{GAIN}" not in arrays
