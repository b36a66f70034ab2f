"""What every model must do, as checks that a plug-in's own tests can run. A failure raises.

Shapes: B rows, T tokens, V vocabulary.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ultrajax import runtime
from ultrajax.config import load_config
from ultrajax.models.blueprint import Blueprint
from ultrajax.models.context import Carry, Context, Mode
from ultrajax.models.stored import EncodedMatrix
from ultrajax.models.weights import Params

VOCAB = 23
LENGTH = 13  # which no chunk size divides
TOKENS = np.random.default_rng(0).integers(VOCAB, size=(2, LENGTH), dtype=np.int32)
TOLERANCE = 2e-5  # of an array's largest magnitude

_FLOAT32 = Mode(jnp.dtype("float32"))


def check_mixer(name: str, **options: Any) -> None:
    """Holds a registered mixer to the whole contract, in a model of two layers of width 16."""
    layers = [{"mixer": name, "options": options}]
    model = {"architecture": "transformer", "n_layer": 2, "n_embd": 16, "layers": layers}
    Contract(model).check_all()


class Contract:
    """The checks of one tiny `model` table. They share programs, since compiling takes the time."""

    def __init__(self, model: Mapping[str, Any]) -> None:
        rest = {
            "dataset": {"type": "dummy"},
            "training": {"block_size": 8, "batch_size": 2, "max_iters": 1},
            "optimizer": {"learning_rate": 1e-3},
        }
        self.blueprint = Blueprint(load_config(rest, {"model": dict(model)}).model, VOCAB)
        self.forward = runtime.jit(functools.partial(self._forward, _FLOAT32), _FLOAT32.dtype)
        """(params, tokens, carry, starts) -> (logits, carry)."""
        self.gradients = self._differentiated(_FLOAT32)
        """(params, tokens) -> (gradients, logits)."""

    @functools.cached_property
    def params(self) -> Params:
        """With noise, so that no gain is 1, no bias 0 and no weight negligible."""
        rng = np.random.default_rng(0)
        fresh = jax.device_get(jax.jit(self.blueprint.init)(runtime.seed_words(0)))
        noise = {k: 0.2 * rng.standard_normal(v.shape, np.float32) for k, v in fresh.items()}
        return jax.device_put({k: (v + noise[k]).astype(v.dtype) for k, v in fresh.items()})

    def check_all(self) -> None:
        self.check_linear_seam()
        self.check_causality()
        self.check_carried_state()
        self.check_isolated_documents()
        self.check_gradients()

    def check_linear_seam(self) -> None:
        """Only `models/linear.py` reads a matrix, in training and in decoding. Nothing compiles."""
        mode = Mode(jnp.dtype("bfloat16"))

        def run(params: Params) -> Any:
            weights = self.blueprint.weights
            sealed: Any = {
                k: _Sealed(v, k) if weights[k].is_matrix else v for k, v in params.items()
            }
            model, tokens = self.blueprint.bind(sealed), jnp.asarray(TOKENS)
            training = dataclasses.replace(mode, training=True)
            features = model(Context.of(tokens, training, seeds=tokens.astype(jnp.uint32))).features
            _require(features.dtype == mode.dtype, f"a layer turns bfloat16 into {features.dtype}")
            model.loss(features, tokens, jnp.ones(tokens.shape), training)
            model.token_losses(features, tokens, mode)
            carry = self.blueprint.init_carry(len(tokens), LENGTH, mode.dtype)
            return self._forward(mode, sealed, tokens[:, :1], carry, None)

        jax.eval_shape(run, self.blueprint.shapes())

    def check_causality(self) -> None:
        """A token reaches later tokens, but neither earlier ones nor other rows."""
        before = self.in_one_call()
        for column in range(1, LENGTH - 1):
            changed = TOKENS.copy()
            changed[0, column] = (changed[0, column] + 1) % 20
            is_same = (self.in_one_call(changed) == before).all(-1)
            _require(is_same[0, :column].all(), "a token reaches earlier tokens")
            _require(is_same[1].all(), "a token reaches another row")
            _require(not is_same[0, column + 1 :].all(), "a token reaches no later token")

    def check_carried_state(self, same_state: bool = True) -> None:
        """Calls that pass the state on equal one call, and with `same_state` end in one state."""
        uneven, by_token = self.in_pieces([6, 7, LENGTH]), self.in_pieces(range(1, LENGTH + 1))
        expected = (self.in_one_call(),) * 2
        _require_close((uneven[0], by_token[0]), expected, "a carried state changes the logits")
        if same_state:
            _require_close(uneven[1], by_token[1], "the state depends on where the calls end")

    def check_isolated_documents(self) -> None:
        """Under `ctx.starts`, each document of a row scores as it does alone."""
        # With chunks of 4: inside a chunk, on an edge, and single tokens, one at a call's edge.
        bounds = [[0, 3, 8, 9, LENGTH], [0, 6, 7, LENGTH]]
        starts = np.array([np.isin(np.arange(LENGTH), row) for row in bounds])
        alone = np.zeros_like(self.in_one_call())
        for row, edges in enumerate(bounds):
            for first, last in itertools.pairwise(edges):
                moved = np.roll(TOKENS, -first, 1)
                alone[row, first:last] = self.in_one_call(moved)[row, : last - first]
        fault = "a token sees past the start of its document"
        _require_close(self.forward(self.params, TOKENS, None, starts)[0], alone, fault)
        tokens, starts = (np.pad(array, ((0, 0), (0, 1))) for array in (TOKENS, starts))
        _require_close(self.in_pieces([7, 14], tokens, starts)[0][:, :LENGTH], alone, fault)

    def check_gradients(self) -> None:
        """Every trained weight has one, which scanning and recomputation leave as it is."""
        plain = jax.device_get(self.gradients(self.params, TOKENS)[0])
        for name, weight in self.blueprint.weights.items():
            _require(plain[name].any() or not weight.trained, f"{name} is never used")
        mode = dataclasses.replace(_FLOAT32, scan_layers=True, recompute="full")
        scanned = self._differentiated(mode)(self.params, TOKENS)[0]
        _require_close(_flat(scanned), _flat(plain), "scanned layers give other gradients")

    def in_one_call(self, tokens: np.ndarray = TOKENS) -> np.ndarray:
        """The logits, [B, T, V]."""
        return np.asarray(self.gradients(self.params, tokens)[1])

    def in_pieces(
        self,
        ends: Iterable[int],
        tokens: np.ndarray = TOKENS,
        starts: np.ndarray | None = None,
        between: Callable[[Carry, int], Carry] = lambda carry, _: carry,
    ) -> tuple[np.ndarray, Carry]:
        """The logits and the last state. `between` gets each state, and the tokens read so far."""
        rows, length = tokens.shape
        shapes = jax.eval_shape(lambda: self.blueprint.init_carry(rows, length, _FLOAT32.dtype))
        carry, pieces = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes), []
        for first, last in itertools.pairwise([0, *ends]):
            own_starts = None if starts is None else starts[:, first:last]
            logits, carry = self.forward(self.params, tokens[:, first:last], carry, own_starts)
            carry = between(carry, last)
            pieces.append(logits)
        return np.concatenate(pieces, axis=1), jax.device_get(carry)

    def _forward(
        self, mode: Mode, params: Params, tokens: Any, carry: Carry | None, starts: Any
    ) -> tuple[jax.Array, Carry | None]:
        model = self.blueprint.bind(params)
        features, carry, _ = model(Context.of(tokens, mode, carry=carry, starts=starts), carry)
        return model.logits(features, mode), carry

    def _differentiated(self, mode: Mode) -> Any:
        def loss(params: Params, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
            logits = self._forward(mode, params, tokens, None, None)[0]
            return jax.nn.logsumexp(logits, -1).mean(), logits

        return runtime.jit(jax.grad(loss, has_aux=True), mode.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Sealed(EncodedMatrix):
    """A matrix that nothing but `models/linear.py` can read."""

    values: jax.Array
    name: str = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def decoded(self) -> jax.Array:
        return self.values

    def __getitem__(self, _: Any) -> NoReturn:
        raise AssertionError(f"{self.name} is read outside ultrajax.models.linear")


def _flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(jax.device_get(tree))])


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def _require_close(actual: Any, expected: Any, fault: str) -> None:
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        limit = TOLERANCE * max(np.abs(want).max(initial=0), 1e-6)
        np.testing.assert_allclose(got, want, rtol=0, atol=limit, equal_nan=False, err_msg=fault)
