"""Muon (Jordan et al., 2024): momentum, orthogonalised by a Newton-Schulz iteration.

Updates are scaled to the size of AdamW's, as in Moonlight (arXiv:2502.16982).
"""

import collections
import logging
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from ultrajax.config.optimizer import MuonConfig
from ultrajax.errors import InputError
from ultrajax.models.weights import Params, Weight
from ultrajax.optim.polar_express import quintics

logger = logging.getLogger(__name__)

_QUINTIC = 3.4445, -4.775, 2.0315
_ADAMW_RMS = 0.2
_TINY = 1e-12
_OTHER_NAMES = {"embed": "embedding"}  # burn_dragon's


def orthogonalize(x: jax.Array, steps: int, polar_express: bool = False) -> jax.Array:
    """Drives the singular values of each matrix of x[..., r, c] to about 1."""
    norms = jnp.linalg.norm(x.astype(jnp.float32), axis=(-2, -1), keepdims=True)
    x = (x / jnp.maximum(norms, 1e-7)).astype(x.dtype)
    is_wide = x.shape[-2] <= x.shape[-1]
    for a, b, c in quintics(steps) if polar_express else [_QUINTIC] * steps:
        gram = x @ x.mT if is_wide else x.mT @ x
        # With `a` on the small factor's diagonal, only products pass over the large matrix.
        terms = b * gram.astype(jnp.float32) + c * (gram @ gram).astype(jnp.float32)
        factor = (terms + a * jnp.eye(gram.shape[-1])).astype(x.dtype)
        x = factor @ x if is_wide else x @ factor
    return x


class Muon:
    def __init__(
        self,
        config: MuonConfig,
        weights: Mapping[str, Weight],
        dtype: jnp.dtype,
        mesh: jax.sharding.Mesh,
    ) -> None:
        self._config = config
        self._mesh = mesh
        # Float16 lacks the range for the products of a matrix of norm 1.
        self._dtype = dtype if dtype == jnp.bfloat16 else jnp.dtype("float32")
        self.shapes = {name: self._matrix(weights[name]) for name in _targets(config, weights)}
        """Each of its weights is a stack of matrices of this shape."""

    def init(self, params: Params) -> Params:
        return {name: jnp.zeros_like(params[name]) for name in self.shapes}

    def update(
        self, grads: Params, momenta: Params, decay: jax.Array | float
    ) -> tuple[Params, Params]:
        """(directions, momenta)."""
        momenta = {name: decay * momenta[name] + grads[name] for name in self.shapes}
        alike: dict[tuple[int, int], Params] = collections.defaultdict(dict)
        for name, shape in self.shapes.items():
            ahead = grads[name] + decay * momenta[name] if self._config.nesterov else momenta[name]
            alike[shape][name] = ahead.reshape(-1, *shape).astype(self._dtype)

        directions = {}
        for shape, stacks in alike.items():
            # One batch for all matrices of a shape, since a single one cannot fill an accelerator.
            batch = self._spread(jnp.concatenate(list(stacks.values())))
            batch = self._spread(
                orthogonalize(batch, self._config.ns_steps, self._config.polar_express)
            )
            for name, stack in stacks.items():
                own, batch = batch[: len(stack)], batch[len(stack) :]
                own = own.astype(jnp.float32).reshape(grads[name].shape)
                directions[name] = _ADAMW_RMS * math.sqrt(max(shape)) * own
        return directions, momenta

    def init_variances(self, params: Params) -> Params:
        """For each matrix, along its longer side: orthogonality has evened out the shorter."""
        return {
            name: jnp.zeros((params[name].size // math.prod(shape), max(shape)))
            for name, shape in self.shapes.items()
        }

    def normalized(self, directions: Params, variances: Params) -> tuple[Params, Params]:
        """NorMuon (arXiv:2510.05491): (directions of the same norms, variances)."""
        decay, evened, updated = self._config.variance_decay, {}, {}
        assert decay is not None
        for name, (rows, columns) in self.shapes.items():
            stack, across = directions[name].reshape(-1, rows, columns), 2 if rows > columns else 1
            squares = jnp.square(stack).mean(across)
            updated[name] = decay * variances[name] + (1 - decay) * squares
            factors = jax.lax.rsqrt(jnp.maximum(updated[name], _TINY))
            after = jnp.maximum((squares * factors**2).sum(1, keepdims=True), _TINY)
            factors *= jnp.sqrt(squares.sum(1, keepdims=True) / after)
            evened[name] = (stack * jnp.expand_dims(factors, across)).reshape(
                directions[name].shape
            )
        return evened, updated

    def _spread(self, batch: jax.Array) -> jax.Array:
        """Each device takes some whole matrices, so the iteration needs no communication."""
        if self._mesh.size == 1:
            return batch
        sharding = jax.NamedSharding(self._mesh, jax.P(self._mesh.axis_names))
        return jax.lax.with_sharding_constraint(batch, sharding)

    def _matrix(self, weight: Weight) -> tuple[int, int]:
        *_, rows, columns = weight.stored_shape
        return rows * (1 if self._config.split_decoder_heads else weight.heads), columns


def _targets(config: MuonConfig, weights: Mapping[str, Weight]) -> list[str]:
    trained = {name: weight for name, weight in weights.items() if weight.trained}
    if config.target_modules is None:
        return [name for name, one in trained.items() if one.role == "projection" and one.muon]
    matrices = {
        name: _module_name(name, weight)
        for name, weight in trained.items()
        if len(weight.shape) - bool(weight.layers) in (2, 3)
    }
    known = ", ".join(sorted(set(matrices.values())))
    wanted = [_OTHER_NAMES.get(own, own) for own in config.target_modules]
    absent = [own for own in wanted if own not in matrices.values()]
    message = f"optimizer.muon.target_modules: the model has no matrix {absent}, only {known}."
    if len(absent) == len(wanted):
        raise InputError(message)
    if absent:
        logger.warning(message)
    return [name for name, own in matrices.items() if own in wanted]


def _module_name(name: str, weight: Weight) -> str:
    """As `target_modules` spells it: `query` for `blocks.transformer.attention.query.kernel`."""
    if weight.role == "head":
        return "lm_head"  # `output` is the name of attention's last projection too
    return name.removesuffix(".kernel").rpartition(".")[2]
