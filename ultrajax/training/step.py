"""The training step: a pure function from a state and a batch to the next state."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import optax

from ultrajax.data.batch import Batch
from ultrajax.models.context import Carry
from ultrajax.models.rounding import widened
from ultrajax.models.weights import Weight
from ultrajax.optim.optimizer import Optimizer
from ultrajax.training.gradients import LossAndGrads
from ultrajax.training.layer_sizes import layer_sizes
from ultrajax.training.methods.base import Method, Metrics
from ultrajax.training.state import TrainState, rounded_like


def train_step(
    state: TrainState,
    batch: Batch,
    *,
    loss_and_grads: LossAndGrads,
    optimizer: Optimizer,
    methods: Sequence[Method],
    scales_loss: bool,
    max_skipped_steps: int,
    measured: Mapping[str, Weight] | None = None,
) -> tuple[TrainState, Metrics]:
    scale = state.loss_scale.value if scales_loss else 1.0
    (loss, grads, aux), carry = loss_and_grads(state, batch, scale)
    grads = optax.tree.scale(1 / scale, widened(optimizer.trained(grads)))
    norm = optimizer.norm(grads)
    before, moments = optimizer.widened(state.params, state.optimizer)
    params, moments = optimizer.update(
        before, moments, optimizer.clip(grads, norm), state.step, state.skipped_steps
    )
    updated = state._replace(params=params, optimizer=moments)
    metrics = {"aux/loss" if k == "loss" else k: v for k, v in aux.items() if jnp.ndim(v) == 0}
    if measured:
        metrics |= layer_sizes(measured, before, params, grads, aux)
    for method in methods:
        updated, reported = method.after_update(updated, aux)
        metrics |= reported
    updated = rounded_like(updated, state)

    # The host looks only now and then, so a count that has reached the limit must stay there.
    applies = jnp.isfinite(loss) & jnp.isfinite(norm) & (state.skipped_in_a_row < max_skipped_steps)
    learned = [(one.params, one.optimizer, one.methods) for one in (updated, state)]
    params, moments, own = optax.tree.where(applies, *learned)
    after = state._replace(
        step=state.step + 1,
        params=params,
        optimizer=moments,
        methods=own,
        loss_scale=state.loss_scale.adjusted(applies) if scales_loss else state.loss_scale,
        skipped_steps=state.skipped_steps + ~applies,
        skipped_in_a_row=jnp.where(applies, 0, state.skipped_in_a_row + 1),
        carry=None if carry is None else _without_broken_rows(carry),
    )
    metrics |= {
        "loss": loss,
        "lr": optimizer.rate(state.step),
        "grad_norm": norm,
        "skipped_steps": after.skipped_steps,
        "skipped_in_a_row": after.skipped_in_a_row,
    }
    if scales_loss:
        metrics["loss_scale"] = state.loss_scale.value
    return after, metrics


def _without_broken_rows(carry: Carry) -> Carry:
    rows = len(carry.position)
    finite = [jnp.isfinite(leaf).reshape(rows, -1).all(1) for leaf in jax.tree.leaves(carry)]
    return carry.cleared(~jnp.stack(finite).all(0))
