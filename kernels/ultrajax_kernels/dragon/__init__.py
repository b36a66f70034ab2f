"""The two halves of a Dragon Hatchling (BDH) layer: the memory read and the gate.

B is rows, T tokens, D the model's width, H heads and N neurons per head. Products run in the dtype
of `u`, to which the weights are cast. Both ops are sums over neurons, so devices that split the
neurons add up their results.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ultrajax_kernels import backends
from ultrajax_kernels.dragon import drive
from ultrajax_kernels.dragon.call import Gate, Read
from ultrajax_kernels.dragon.drive import shared_drive
from ultrajax_kernels.varying import vary_like

__all__ = ["dragon_gate", "dragon_read", "shared_drive"]

_TOKEN_BLOCK = 128  # the kernels pad rows to a multiple of this
_FEWEST_TPU_TOKENS = 1024  # of all rows; with fewer, the kernels' copies of the weights dominate


def dragon_read(
    u: jax.Array,
    encoder: jax.Array,
    *,
    code: str,
    positions: jax.Array | None = None,
    fractions: jax.Array | np.ndarray | None = None,
    log_decay: jax.Array | None = None,
    threshold: float = 0.0,
    state: jax.Array | None = None,
    starts: jax.Array | None = None,
    chunk_size: int | None = None,
    backend: str = "auto",
) -> tuple[jax.Array, jax.Array | None]:
    """Linear attention over the earlier tokens, with the neurons' activity as query and key.

    Per head, k = position_code(relu(u @ encoder - threshold)); each token reads a = k @ state, and
    then writes state = decay * (state + outer(k, u)).

    Args:
        u: [B, T, D].
        encoder: [H, D, N].
        code: "rope" turns adjacent pairs of neurons; "pope" makes the 2N keys [m cos, m sin] of
            m = softplus(activity); "alibi" leaves the activity as it is.
        positions: int32[B or 1, T], for "rope" and "pope".
        fractions: these neurons' frequencies, from `phases.turn_fractions`: int32[N / 2] for
            "rope", and int32[N] for "pope".
        log_decay: float32[H], at most 0; by default nothing decays.
        threshold: what a neuron's input must exceed.
        state: float32[B, H, N, D] (2N for "pope"), the memory before the first token.
        starts: bool[B, T]; the memory is emptied before each token that is marked.
        chunk_size: how many tokens the XLA form takes at a time; it changes only speed and memory.
        backend: one of `backends.NAMES`.

    Returns:
        The reads, float32[B, H, T, D], and the memory after the last token if `state` was given.
    """
    turns = code != "alibi"
    call = Read(
        u=u,
        encoder=encoder,
        positions=jnp.asarray(positions) if turns and positions is not None else None,
        fractions=jnp.asarray(fractions) if turns and fractions is not None else None,
        log_decay=None if log_decay is None else jnp.asarray(log_decay, jnp.float32),
        state=state,
        starts=starts,
        code=code,
        threshold=float(threshold),
        chunk_size=chunk_size,
    )
    call.check()
    module = backends.choose("dragon", backend, _order(call), call)
    reads, state, *way_back = module.read(vary_like(call))  # only the GPU's kernels offer one
    drive.offer(u, encoder, *way_back)
    return reads, state


def dragon_gate(
    u: jax.Array,
    read: jax.Array,
    encoder: jax.Array,
    encoder_v: jax.Array,
    decoder: jax.Array,
    *,
    thresholds: tuple[float, float] = (0.0, 0.0),
    dropout_rate: float = 0.0,
    dropout_seeds: jax.Array | None = None,
    first_head: ArrayLike = 0,
    first_neuron: ArrayLike = 0,
    backend: str = "auto",
) -> jax.Array:
    """The sum over heads of dropout(relu(u @ encoder) * relu(read @ encoder_v)) @ decoder.

    Args:
        u: [B, T, D].
        read: [B, H or 1, T, D], what the memory gave, normalised.
        encoder, encoder_v: [H, D, N].
        decoder: [H, N, D].
        thresholds: subtracted inside the first and the second relu.
        dropout_rate: the share of neurons that is dropped.
        dropout_seeds: uint32[B, T], from `ultrajax_kernels.dropout`.
        first_head, first_neuron: where these weights start among all heads and among a head's
            neurons, when devices split them.
        backend: one of `backends.NAMES`.

    Returns:
        [B, T, D], in the dtype of `u`.
    """
    call = Gate(
        u=u,
        read=read.astype(u.dtype),
        encoder=encoder,
        encoder_v=encoder_v,
        decoder=decoder,
        dropout_seeds=dropout_seeds if dropout_rate else None,
        first_head=first_head if dropout_rate else None,
        first_neuron=first_neuron if dropout_rate else None,
        drive=drive.find(u, encoder, thresholds[0]),
        thresholds=(float(thresholds[0]), float(thresholds[1])),
        dropout_rate=dropout_rate,
    )
    call.check()
    return backends.choose("dragon", backend, _order(call), call).gate(vary_like(call))


def _order(call: Read | Gate) -> tuple[str, ...]:
    """The back ends that `auto` tries."""
    _, width, neurons = call.encoder.shape
    rows, tokens, _ = call.u.shape
    pays = tokens >= _TOKEN_BLOCK
    if backends.current_target().platform == "tpu":
        # Elsewhere padding, or the partial sums of small slabs, may take more memory than is saved.
        pays = tokens % _TOKEN_BLOCK == 0 and neurons % 1024 == 0 and width <= 256
        pays &= rows * tokens >= _FEWEST_TPU_TOKENS
    return ("pallas", "xla") if pays else ("xla",)
