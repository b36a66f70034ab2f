"""What surrounds the GPU's and the TPU's kernels: padding, layouts and the derivative rules."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from ultrajax_kernels.dragon import memory, neurons, tiles
from ultrajax_kernels.dragon.call import Gate, Read
from ultrajax_kernels.dragon.drive import Drive
from ultrajax_kernels.varying import vary_like

CHUNK = 512  # tokens, at most, unless the caller asks for more


class KeyOptions(NamedTuple):
    code: str
    threshold: float
    chunk: int  # tokens


class KeyOperands(NamedTuple):
    """Arrays, or inside a kernel their references."""

    u: Any  # [B, T, D]
    encoder: Any  # [H, N, D], with the neurons in tile order
    positions: Any  # int32[B, T], or None
    fractions: Any  # int32[N / 2 or N], or None


class ReadGradients(NamedTuple):
    """What the read's backward pass starts from. None stands for zeros."""

    keys: jax.Array  # [B, H, Z, C, K], as the forward pass made them
    d_scores: jax.Array  # [B, H, Z, C, C]
    d_keys: jax.Array | None  # by way of the state
    d_drive: jax.Array | None  # by way of the gate; see `Drive`

    def of_keys(self) -> jax.Array:
        """The keys' whole gradient, [B, H, T, K]."""
        (total,) = memory.scores_backward(self.keys, self.d_scores)
        return jax.lax.collapse(total if self.d_keys is None else total + self.d_keys, 2, 4)


class GateOptions(NamedTuple):
    thresholds: tuple[float, float]
    dropout_rate: float
    order: str | None  # with a shared drive, the code whose tile order the neurons have


class GateOperands(NamedTuple):
    """Arrays, or inside a kernel their references. M is the tokens of all rows, padded."""

    u: Any  # [M, D]
    read: Any  # [H or 1, M, D]
    encoder: Any  # [H, N, D], like the next two
    encoder_v: Any
    decoder: Any
    seeds: Any  # uint32[M], or None
    first_elements: Any  # int32[H], the dropout element of each head's first neuron, or None


class Kernels(NamedTuple):
    """One platform's kernels. They take weights in the dtype of u, and do not scale for dropout."""

    block: int  # divides the tokens
    tile: int  # neurons; see `tiles`
    keys: Callable[[KeyOptions, KeyOperands], jax.Array]  # [B, H, T, K]
    lower_scores: Callable[[jax.Array], jax.Array]  # see `memory.read_chunks`
    read_backward: Callable[[KeyOptions, KeyOperands, ReadGradients], tuple[jax.Array, jax.Array]]
    gate: Callable[[GateOptions, GateOperands], list[jax.Array]]  # [M, D], and arrays to keep
    gate_backward: Callable[..., list[jax.Array]]  # also takes the first's gradient, and the rest
    shares_drive: bool = (
        False  # `gate_backward` also gives, and `read_backward` takes, its gradient
    )


# Under `jit`, the layers of an unrolled model share one trace and one lowering of each kernel.
@functools.partial(jax.jit, static_argnums=0)
def read(kernels: Kernels, call: Read) -> tuple[jax.Array, jax.Array | None, Drive | None]:
    rows, tokens, _ = call.u.shape
    chunks = -(-tokens // (call.chunk_size or CHUNK))
    size = -(-tokens // (chunks * kernels.block)) * kernels.block
    tile = kernels.tile

    encoder, positions, state = call.encoder.mT, call.positions, call.state
    if call.code == "rope":
        encoder = tiles.into_tile_order(encoder, call.code, tile)
    if positions is not None:
        positions = _pad(jnp.broadcast_to(positions, (rows, tokens)), 1, size)
    if state is not None:
        state = tiles.into_tile_order(state, call.code, tile)
    operands = KeyOperands(_pad(call.u, 1, size), encoder, positions, call.fractions)
    keys, scores, stand_in = _keys(kernels, KeyOptions(call.code, call.threshold, size), operands)
    reads, state = memory.read_chunks(keys, scores, call.u, call.log_decay, state, call.starts)
    if state is not None:
        state = tiles.out_of_tile_order(state, call.code, tile)
    shares = kernels.shares_drive and tokens % size == 0  # the gate pads in another way
    return reads, state, Drive(stand_in, call.code, call.threshold) if shares else None


@functools.partial(jax.jit, static_argnums=0)
def gate(kernels: Kernels, call: Gate) -> jax.Array:
    rows, tokens, width = call.u.shape
    seeds = first_elements = None
    if call.dropout_seeds is not None:
        assert call.first_head is not None and call.first_neuron is not None
        seeds = _pad(call.dropout_seeds.ravel(), 0, kernels.block)
        heads = len(call.encoder)
        first_elements = neurons.dropout_elements(heads, 1, call.first_head, call.first_neuron)[
            :, 0
        ]
    order, stand_in = (call.drive.order, call.drive.stand_in) if call.drive else (None, None)

    def arranged(weights: jax.Array) -> jax.Array:
        return tiles.into_tile_order(weights, order, kernels.tile) if order == "rope" else weights

    operands = GateOperands(
        u=_pad(call.u.reshape(-1, width), 0, kernels.block),
        read=_pad(call.read.swapaxes(0, 1).reshape(-1, rows * tokens, width), 1, kernels.block),
        encoder=arranged(call.encoder.mT),
        encoder_v=arranged(call.encoder_v.mT),
        # Dropout's scale is cheapest on a weight.
        decoder=arranged(call.decoder).astype(jnp.float32) * (1 / (1 - call.dropout_rate)),
        seeds=seeds,
        first_elements=first_elements,
    )
    out = _gate(kernels, GateOptions(call.thresholds, call.dropout_rate, order), operands, stand_in)
    return out[: rows * tokens].reshape(call.u.shape)


def _pad(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    return jax.lax.collapse(memory.split_chunks(x, axis, multiple), axis, axis + 2)


def _cast_weights(operands: Any) -> Any:
    """Casting inside the derivative rules leaves the weights' gradients unrounded."""
    names = {"encoder", "encoder_v", "decoder"}.intersection(operands._fields)
    weights = {name: getattr(operands, name).astype(operands.u.dtype) for name in sorted(names)}
    return operands._replace(**weights)


def _cotangents(operands: Any, gradients: Any) -> Any:
    """The gradients of the first operands in their dtypes, and none for the two integer ones."""
    cast = [g.astype(x.dtype) for g, x in zip(gradients, operands[:-2], strict=True)]
    return type(operands)(*cast, None, None)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _keys(kernels: Kernels, options: KeyOptions, operands: KeyOperands) -> tuple[jax.Array, ...]:
    """The keys in chunks, their scores, and the stand-in for their drive."""
    (rows, tokens, _), (heads, neurons, _) = operands.u.shape, operands.encoder.shape
    keys = memory.split_chunks(kernels.keys(options, _cast_weights(operands)), 2, options.chunk)
    stand_in = jnp.zeros((heads, rows * tokens, neurons), operands.u.dtype)
    return keys, kernels.lower_scores(keys), vary_like(stand_in, keys)


def _keys_forward(kernels: Kernels, options: KeyOptions, operands: KeyOperands) -> tuple[Any, Any]:
    operands = custom_vjp_primal_tree_values(operands)
    outs = _keys(kernels, options, operands)
    return outs, (operands, outs[0])


def _keys_backward(
    kernels: Kernels, options: KeyOptions, kept: tuple[KeyOperands, jax.Array], d_outs: Any
) -> tuple[KeyOperands]:
    operands, keys = kept
    d_keys, d_scores, d_drive = (None if isinstance(d, SymbolicZero) else d for d in d_outs)
    if d_scores is None:
        d_scores = vary_like(jnp.zeros(d_outs[1].shape, keys.dtype), keys)
    given = ReadGradients(keys, d_scores, d_keys, d_drive)
    return (_cotangents(operands, kernels.read_backward(options, _cast_weights(operands), given)),)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _gate(
    kernels: Kernels, options: GateOptions, operands: GateOperands, stand_in: jax.Array | None
) -> jax.Array:
    return _gate_forward(kernels, options, operands, stand_in)[0]


def _gate_forward(
    kernels: Kernels, options: GateOptions, operands: GateOperands, _: jax.Array | None
) -> tuple[jax.Array, Any]:
    out, *kept = kernels.gate(options, _cast_weights(operands))
    return out.astype(operands.u.dtype), (operands, kept)


def _gate_backward(
    kernels: Kernels, options: GateOptions, saved: Any, d_out: jax.Array
) -> tuple[GateOperands, jax.Array | None]:
    operands, kept = saved
    d_u, d_read, *rest = kernels.gate_backward(options, _cast_weights(operands), d_out, *kept)
    if len(operands.read) == 1:
        d_read = d_read.sum(axis=0, keepdims=True)
    cotangents = _cotangents(operands, (d_u, d_read, *rest[:3]))
    if options.order is None:
        return cotangents, None
    return cotangents._replace(u=None, encoder=None), rest[3]


_keys.defvjp(_keys_forward, _keys_backward, symbolic_zeros=True)
_gate.defvjp(_gate_forward, _gate_backward)
