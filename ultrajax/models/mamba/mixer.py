"""What the three mixers share.

Shapes: B rows, T tokens, D model width, I inner channels, J heads, P channels per head,
G groups of heads, S state size.

The weights' names, in the papers' letters: `value` is x, `gate` z, `step` Δ, `write` B, `read` C,
`skip` D, and `log_decay_rate` is log(-A).
"""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from ultrajax.models.context import Mode
from ultrajax.models.initializers import Initializer, constant, uniform
from ultrajax.models.linear import Linear, project
from ultrajax.models.mixer import Mixer
from ultrajax.models.spec import MambaSpec
from ultrajax.models.weights import Role, redeclared, weight


class MambaMixer(Mixer):
    """Its state is float32, and has a fixed size."""

    scan_op: ClassVar[str]
    merges_products = False  # or XLA would join `value` and `gate` again

    def __init__(self, width: int, spec: MambaSpec) -> None:
        self.config, self.backend = spec.config, spec.backend
        self.axis = axis = spec.axis
        self.width = width
        self.channels = spec.config.inner_size(width)
        # Two matmuls: with one, each half of its output would be copied before a kernel read it.
        self.value = self.from_input(self.channels, axis)
        self.gate = self.from_input(self.channels, axis)
        self.output = Linear(
            (self.channels, self.width), (axis, "embed"), group="mamba", writes_residual=True
        )

    def flops_per_token(self, block_size: int) -> float:
        return super().flops_per_token(block_size) + sum(self.scan_flops_per_token().values())

    def scan_flops_per_token(self) -> dict[str, float]:
        """The write and read of the recurrent form, whichever form runs."""
        return {self.scan_op: 4 * self.channels * self.config.d_state}

    def from_input(self, outputs: int, axis: str | None) -> Linear:
        return Linear((self.width, outputs), ("embed", axis), group="mamba")

    def vector(self, size: int, role: Role, init: Initializer | None = None) -> nnx.Param:
        """One number per inner channel or head; ones unless `init` is given."""
        return weight((size,), (self.axis,), init or constant(1), role, group="mamba")

    def initial_step_bias(self) -> Initializer:
        return inverse_steps(self.config.dt_min, self.config.dt_max, self.config.dt_init_floor)

    def all_reduce(self, x: jax.Array, mode: Mode) -> jax.Array:
        """Completes a sum over the inner channels."""
        return mode.sum_over(self.axis, x)


class MultiHeadMixer(MambaMixer):
    """Mamba-2 and -3: a step size per head, and write and read vectors per group of heads."""

    def __init__(self, width: int, spec: MambaSpec) -> None:
        super().__init__(width, spec)
        self.heads = self.channels // self.config.headdim
        self.write = readout(self.from_input(self.config.ngroups * self.config.d_state, None))
        self.read = readout(self.from_input(self.config.ngroups * self.config.d_state, None))
        self.step = self.from_input(self.heads, self.axis)
        self.step_bias = self.vector(self.heads, "bias", self.initial_step_bias())
        self.skip = self.vector(self.heads, "gain")

    def narrow_projections(self, u: jax.Array, *others: Linear) -> list[jax.Array]:
        """write, read and step, then `others`, from one product."""
        # The barrier stops XLA from merging this matmul with the value's, which costs a copy.
        return project(jax.lax.optimization_barrier(u), self.write, self.read, self.step, *others)

    def step_sizes(self, drive: jax.Array) -> jax.Array:
        return jax.nn.softplus(drive.astype(jnp.float32) + self.step_bias[...])

    def local_groups(self, mode: Mode) -> jax.Array | None:
        """Splits the local heads into equal runs, and gives each run's group; None if whole."""
        heads = len(self.skip[...])
        if self.axis is None or heads == self.heads:
            return None
        per_group = self.heads // self.config.ngroups
        runs = jnp.arange(0, heads, math.gcd(heads, per_group))
        return (mode.first_index(self.axis, heads) + runs) // per_group

    def grouped(self, x: jax.Array, mode: Mode) -> jax.Array:
        """[B, T, G * S] -> [B, T, G, S], or the part of it that this device's heads use."""
        x = unflatten(x, self.config.d_state)
        groups = self.local_groups(mode)
        return x if groups is None else x[:, :, groups]


def inverse_steps(least: float, most: float, floor: float = 0) -> Initializer:
    """Biases whose softplus is log-uniform from `least` to `most`, and at least `floor`."""
    log_steps = uniform(math.log(least), math.log(most))

    def draw(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        steps = jnp.maximum(jnp.exp(log_steps(key, shape)), floor)
        return steps + jnp.log(-jnp.expm1(-steps))  # the inverse of softplus

    return draw


def readout(linear: Linear) -> Linear:
    """Declares that a wider model gives this projection no more outputs."""
    return redeclared(linear, mup="readout")


def unflatten(x: jax.Array, size: int) -> jax.Array:
    """Splits the last axis into pieces of `size`."""
    return x.reshape(*x.shape[:-1], -1, size)


def gated(x: jax.Array, gate: jax.Array) -> jax.Array:
    """x * silu(gate), in float32."""
    return x.astype(jnp.float32) * jax.nn.silu(gate.astype(jnp.float32))
