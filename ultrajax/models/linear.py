"""Every product with a weight matrix, the fused ones too.

Layers pass their matrices here as `nnx.Param`s and never read them. So this module alone decides
in which type a matrix is multiplied, and a new form in `stored` reaches every model.

Shapes: B rows, T tokens, D model width, V vocabulary, Vp padded vocabulary.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

import ultrajax_kernels as kernels
from ultrajax.config.dragon_low_bit import QuantConfig
from ultrajax.config.methods import RateTarget
from ultrajax.models import eight_bit, low_bit, stored
from ultrajax.models.context import Mode
from ultrajax.models.expert_exchange import across_devices
from ultrajax.models.initializers import Initializer, constant, uniform
from ultrajax.models.ordered_rows import ordered_rows, table_rows
from ultrajax.models.stored import local_shape
from ultrajax.models.weights import weight
from ultrajax_kernels import float8, low_rank
from ultrajax_kernels.attention import rotary_attention as fused_attention
from ultrajax_kernels.attention import self_attention
from ultrajax_kernels.decode_linear import decode_gated, decode_linear
from ultrajax_kernels.dragon.neurons import activity, gated
from ultrajax_kernels.low_rank import with_gradients
from ultrajax_kernels.mlp import ACTIVATIONS

ALL_REDUCED = "all_reduced"  # tells a checkpoint policy that recomputing a value takes a collective
_FEW_TOKENS = 128  # beyond these, sorting them by expert pays


class Linear(nnx.Module):
    """x[..., inputs] -> [..., outputs], in the type of x."""

    def __init__(
        self,
        shape: tuple[int, int],
        axes: tuple[str | None, str | None] = (None, None),
        init: Initializer | None = None,
        group: RateTarget = "other_backbone",
        *,
        bias: bool = False,
        writes_residual: bool = False,
    ) -> None:
        """`shape` and `axes` are (inputs, outputs). By default it starts as PyTorch's does."""
        bound = 1 / math.sqrt(shape[0])
        shared = {"group": group, "writes_residual": writes_residual}
        self.flops_per_token = 2 * shape[0] * shape[1]
        self.input_axis = axes[0]
        self.kernel = weight(
            shape,
            axes,
            init or uniform(-bound, bound),
            "projection",
            init_follows_fan_in=not init,
            **shared,
        )
        self.bias = weight(shape[1:], axes[1:], constant(0), "bias", **shared) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return project(x, self)[0]

    def row_parallel(self, x: jax.Array, mode: Mode) -> jax.Array:
        """For inputs that devices may share out: sums their products, then adds the bias."""
        y = _all_reduce(self.input_axis, _products(x, self)[0], mode)
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)

    def with_input_gain(self, x: jax.Array, gain: jax.Array) -> jax.Array:
        """Of x * gain. The gain scales the matrix instead, which is smaller than x."""
        if stored.in_stacks(self.kernel) or eight_bit.is_among(self.kernel):  # it stays as it is
            return self((x * gain).astype(x.dtype))
        y = x @ (gain[:, None] * stored.summed(self.kernel)).astype(x.dtype)
        if factors := stored.factors(self.kernel):
            scaled = jax.lax.stop_gradient(gain)[:, None] * factors.a
            y = with_gradients(y, x, dataclasses.replace(factors, a=scaled))
        return y if self.bias is None else y + self.bias[...].astype(x.dtype)


def _all_reduce(axis: str | None, partial: jax.Array, mode: Mode) -> jax.Array:
    return checkpoint_name(mode.sum_over(axis, partial), ALL_REDUCED)


def _products(x: jax.Array, *linears: Linear) -> list[jax.Array]:
    if found := stored.in_stacks(*(layer.kernel for layer in linears)):
        stacks = [matrix.stack for matrix in found]
        return decode_linear(x, stacks, found[0].layer, backend=found[0].backend)
    ends = list(itertools.accumulate(local_shape(layer.kernel)[1] for layer in linears[:-1]))
    y = _joint_product(x, *(layer.kernel for layer in linears))
    return jnp.split(y, ends, axis=-1) if ends else [y]


def _joint_product(x: jax.Array, *matrices: nnx.Param) -> jax.Array:
    if not eight_bit.is_among(*matrices):
        return low_rank.product(x, list(map(stored.operand, matrices)), stored.factors(*matrices))
    y = eight_bit.linear(x, matrices, list(map(stored.summed, matrices)))
    return with_gradients(y, x, stored.factors(*matrices))


def project(x: jax.Array, *linears: Linear) -> list[jax.Array]:
    """Several projections of one input as a single matrix product."""
    outputs = _products(x, *linears)
    return [
        y if layer.bias is None else y + layer.bias[...].astype(x.dtype)
        for y, layer in zip(outputs, linears, strict=True)
    ]


def project_jointly(x: jax.Array, *linears: Linear) -> jax.Array:
    """`project`, with the outputs side by side. All of the layers have a bias, or none."""
    y = _joint_product(x, *(one.kernel for one in linears))
    biases = [one.bias[...] for one in linears if one.bias is not None]
    return y + jnp.concatenate(biases).astype(x.dtype) if biases else y


def rotary_attention(
    x: jax.Array, projections: Sequence[Linear], cos_sin: jax.Array, **options: Any
) -> jax.Array:
    """The kernel of this name, on query, key and value projections that have no bias."""
    matrices = [one.kernel for one in projections]
    if eight_bit.is_among(*matrices):
        width = cos_sin.shape[-1]
        qkv = _joint_product(x, *matrices).reshape(*x.shape[:2], -1, width)
        kv_heads = local_shape(matrices[1])[1] // width
        return self_attention(qkv, kv_heads=kv_heads, cos_sin=cos_sin, **options)
    operands = list(map(stored.operand, matrices))
    return fused_attention(x, operands, cos_sin, factors=stored.factors(*matrices), **options)


def swiglu(
    x: jax.Array, gate: Linear, up: Linear, down: Linear, mode: Mode, backend: str
) -> jax.Array:
    """down(silu(gate(x)) * up(x)), summed over the devices that share the hidden units."""
    is_adapted = bool(stored.factors(gate.kernel, up.kernel) or stored.factors(down.kernel))
    has_biases = any(layer.bias is not None for layer in (gate, up, down))
    in_eight_bits = eight_bit.is_among(up.kernel)
    if has_biases or (in_eight_bits and (is_adapted or not eight_bit.takes_float8())):
        gates, values = project(x, gate, up)
        return down.row_parallel(jax.nn.silu(gates) * values, mode)
    if found := stored.in_stacks(gate.kernel, up.kernel):
        first, second = found
        hidden = decode_gated(x, first.stack, second.stack, first.layer, backend=first.backend)
        return down.row_parallel(hidden, mode)
    matrices = (stored.operand(layer.kernel) for layer in (gate, up, down))
    if in_eight_bits:
        y = float8.swiglu(x, *matrices, backend=backend)
    else:
        factors = stored.factors(gate.kernel, up.kernel), stored.factors(down.kernel)
        y = kernels.swiglu(x, *matrices, factors=factors, backend=backend)
    return _all_reduce(down.input_axis, y, mode)


def mlp(
    x: jax.Array, up: Linear, down: Linear, activation: str, mode: Mode, backend: str
) -> jax.Array:
    """down(activation(up(x))), summed over the devices that share the hidden units."""
    if stored.in_stacks(up.kernel) or eight_bit.is_among(up.kernel):
        return down.row_parallel(ACTIVATIONS[activation](up(x)), mode)
    weights = (
        stored.operand(up.kernel),
        stored.operand(down.kernel),
        None if up.bias is None else up.bias[...],
    )
    factors = stored.factors(up.kernel), stored.factors(down.kernel)
    y = kernels.mlp(x, *weights, activation=activation, factors=factors, backend=backend)
    y = _all_reduce(down.input_axis, y, mode)
    return y if down.bias is None else y + down.bias[...].astype(x.dtype)


def experts(
    x: jax.Array,
    choices: jax.Array,
    shares: jax.Array,
    matrices: Sequence[nnx.Param | None],
    mode: Mode,
    **options: Any,
) -> jax.Array:
    """The kernel of this name. `matrices` are the gate's (or None), up and down."""
    present = [matrix for matrix in matrices if matrix is not None]
    found = stored.in_stacks(*present)

    def own(x: jax.Array, choices: jax.Array, shares: jax.Array, room: int | None) -> jax.Array:
        if found and choices[..., 0].size <= _FEW_TOKENS:
            gate, up, down = [None, *(matrix.stack for matrix in found)][-3:]
            assert up is not None and down is not None
            layer = found[0].layer
            return kernels.decode_experts(x, choices, shares, gate, up, down, layer, **options)
        gate, up, down = (None if matrix is None else stored.read(matrix) for matrix in matrices)
        assert up is not None and down is not None
        more: dict[str, Any] = {"visits_per_pass": room, "float8": eight_bit.is_among(*matrices)}
        return kernels.experts(x, choices, shares, gate, up, down, **more, **options)

    y = across_devices(own, x, choices, shares, local_shape(present[0])[0], mode)
    return _all_reduce("mlp", y, mode)


def multiply(x: jax.Array, matrix: nnx.Param) -> jax.Array:
    """x[..., inputs] @ matrix[inputs, outputs], for a matrix that is no `Linear`'s."""
    if eight_bit.is_among(matrix):
        return _joint_product(x, matrix)
    return x @ stored.read(matrix).astype(x.dtype)


def router_logits(x: jax.Array, router: nnx.Param) -> jax.Array:
    """In float32, but differentiated in x's type: a GPU is very slow at so narrow a gradient."""
    return _in_float32(x, stored.read(router))


@jax.custom_jvp
def _in_float32(x: jax.Array, matrix: jax.Array) -> jax.Array:
    if x.dtype != jnp.bfloat16:
        return jnp.matmul(x.astype(jnp.float32), matrix, precision="highest")
    # Three bfloat16 terms hold all of a float32's digits, and the matrix units can take those.
    terms = []
    for _ in range(3):
        terms.append(jax.lax.reduce_precision(matrix, exponent_bits=8, mantissa_bits=7))
        matrix -= terms[-1]
    joint = jnp.matmul(x, jnp.hstack(terms).astype(x.dtype), preferred_element_type=jnp.float32)
    high, middle, low = jnp.split(joint, 3, axis=-1)
    return high + (middle + low)


_in_float32.defjvps(
    lambda dx, _, x, matrix: (dx @ matrix.astype(x.dtype)).astype(jnp.float32),
    lambda dmatrix, _, x, matrix: (x @ dmatrix.astype(x.dtype)).astype(jnp.float32),
)


def embed_tokens(table: nnx.Param, tokens: jax.Array, mode: Mode) -> jax.Array:
    """int32[B, T] -> [B, T, D], from a table whose vocabulary devices may share out."""
    rows = stored.read(table)
    ids = tokens - mode.first_index("vocab", len(rows))
    look_up = ordered_rows if mode.deterministic else table_rows
    return mode.sum_over("vocab", look_up(rows, ids))


def embed_positions(table: nnx.Param, positions: jax.Array) -> jax.Array:
    return stored.read(table)[positions]


def logits(features: jax.Array, head: nnx.Param, mode: Mode) -> jax.Array:
    """[..., D] -> float32[..., Vp], whole on every device."""
    if features.shape[:-1] == (1,) and features.dtype.itemsize == 2:
        # For a single row, XLA would first convert the whole head to float32.
        rows = jax.lax.optimization_barrier(jnp.pad(features, ((0, 7), (0, 0))))
        return logits(rows, head, mode)[:1]
    matrix = stored.read(head).astype(features.dtype)
    own = jnp.einsum("...d,vd->...v", features, matrix, preferred_element_type=jnp.float32)
    mesh_axis = mode.split_axes.get("vocab")
    return jax.lax.all_gather(own, mesh_axis, axis=own.ndim - 1, tiled=True) if mesh_axis else own


def cross_entropy(
    features: jax.Array, head: nnx.Param, mode: Mode, *arguments: jax.Array, **options: Any
) -> jax.Array:
    """The kernel of this name: the head and the loss, without ever holding all logits."""
    mesh_axis = mode.split_axes.get("vocab")
    in_float8 = mode.eight_bits and eight_bit.takes_float8()
    op = float8.cross_entropy if in_float8 else kernels.cross_entropy
    return op(features, stored.read(head), *arguments, vocab_axis=mesh_axis, **options)


def token_losses(
    features: jax.Array, head: nnx.Param, mode: Mode, targets: jax.Array, **options: Any
) -> jax.Array:
    """The kernel of this name."""
    mesh_axis = mode.split_axes.get("vocab")
    return kernels.token_losses(
        features, stored.read(head), targets, vocab_axis=mesh_axis, **options
    )


class NeuronProducts:
    """Dragon's fused products, on the first `neurons` of each head.

    Shapes: H heads, N neurons per head. `matrices` are both encoders, [H, D, N], and the decoder.
    """

    def __init__(self, matrices: Sequence[nnx.Param], neurons: int) -> None:
        encoder, encoder_v, decoder = map(stored.read, matrices)
        # Sliced once: the two kernels share work only if they are given the same array.
        self._encoder = encoder[..., :neurons]
        self._encoder_v, self._decoder = encoder_v[..., :neurons], decoder[:, :neurons]
        self.heads, _, self.neurons = self._encoder.shape  # on this device

    def read(self, u: jax.Array, **options: Any) -> tuple[jax.Array, jax.Array | None]:
        return kernels.dragon_read(u, self._encoder, **options)

    def activity(self, u: jax.Array, threshold: float) -> jax.Array:
        return activity(u, self._encoder, threshold)

    def gate(self, u: jax.Array, read: jax.Array, **options: Any) -> jax.Array:
        matrices = self._encoder, self._encoder_v, self._decoder
        return kernels.dragon_gate(u, read, *matrices, **options)

    def gated_neurons(
        self, u: jax.Array, read: jax.Array, thresholds: tuple[float, float], **dropout: Any
    ) -> jax.Array:
        """What `gate` decodes, [B, H, T, N]."""
        r = self.activity(u, thresholds[0])
        return gated(r, read, self._encoder_v, threshold=thresholds[1], **dropout)


def low_bit_products(
    matrices: Sequence[nnx.Param], neurons: int, config: QuantConfig, mode: Mode
) -> list[low_bit.Projection]:
    """The matrices of `NeuronProducts`, each as a product of its own, rounded as `config` says."""
    return [
        low_bit.Projection(config, target, stored.read(matrix), neurons, mode)
        for target, matrix in zip(low_bit.WEIGHT_NAMES, matrices, strict=True)
    ]
