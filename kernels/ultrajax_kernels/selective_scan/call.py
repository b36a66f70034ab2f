"""The arguments of one selective scan."""

import dataclasses

import jax
import jax.numpy as jnp

from ultrajax_kernels.shapes import require_shape
from ultrajax_kernels.varying import vary_like

AXES = {
    "v": "BTI",
    "step": "BTI",
    "decay_rate": "IS",
    "write": "BTS",
    "read": "BTS",
    "step_bias": "I",
    "skip": "I",
    "gate": "BTI",
    "state": "BIS",
    "starts": "BT",
}
_STILL = -3e4  # softplus gives exactly zero here, and float16 can hold it


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of `selective_scan`, which describes them."""

    v: jax.Array
    step: jax.Array
    decay_rate: jax.Array
    write: jax.Array
    read: jax.Array
    step_bias: jax.Array | None
    skip: jax.Array | None
    gate: jax.Array | None
    state: jax.Array | None
    starts: jax.Array | None

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """B, T, I and S."""
        rows, length, channels = self.v.shape
        return rows, length, channels, self.decay_rate.shape[1]

    def check(self) -> None:
        if self.v.ndim != 3 or self.decay_rate.ndim != 2 or 0 in self.sizes:
            raise ValueError(
                "selective_scan needs v[B, T, I] and decay_rate[I, S], with no empty axis, not "
                f"{self.v.shape} and {self.decay_rate.shape}"
            )
        sizes = dict(zip("BTIS", self.sizes, strict=True))
        for name, axes in AXES.items():
            require_shape(name, getattr(self, name), tuple(sizes[axis] for axis in axes))
        if self.starts is not None and self.starts.dtype != bool:
            raise ValueError(f"selective_scan: starts must be bool, not {self.starts.dtype}")

    def first_state(self) -> jax.Array:
        """float32[B, I, S]."""
        if self.state is not None:
            return self.state.astype(jnp.float32)
        rows, _, channels, entries = self.sizes
        return vary_like(jnp.zeros((rows, channels, entries), jnp.float32), self)

    def step_sizes(self) -> jax.Array:
        """float32[B, T, I]."""
        step = self.step.astype(jnp.float32)
        return step if self.step_bias is None else jax.nn.softplus(step + self.step_bias)

    def output(self, readout: jax.Array) -> jax.Array:
        """Applies the skip and the gate to what was read from the state."""
        if self.skip is not None:
            readout += self.skip * self.v.astype(jnp.float32)
        if self.gate is not None:
            readout *= jax.nn.silu(self.gate.astype(jnp.float32))
        return readout.astype(self.v.dtype)

    def padded(self, tokens: int = 1, channels: int = 1, entries: int = 1) -> "Call":
        """Rounds T, I and S up to multiples of these. Added tokens leave the state as it is."""
        multiples = (1, tokens, channels, entries)
        extra = {axis: -n % m for axis, n, m in zip("BTIS", self.sizes, multiples, strict=True)}

        changed = {}
        for name, axes in AXES.items():
            array = getattr(self, name)
            if array is not None and any(extra[axis] for axis in axes):
                value = _STILL if name == "step" and self.step_bias is not None else 0
                widths = [(0, extra[axis]) for axis in axes]
                changed[name] = jnp.pad(array, widths, constant_values=value)
        return dataclasses.replace(self, **changed)

    def entries(self, start: int, count: int) -> "Call":
        """The call on these entries of the state. The outputs of all parts sum to this call's."""
        changed = {
            name: array[..., start : start + count]
            for name, axes in AXES.items()
            if "S" in axes and (array := getattr(self, name)) is not None
        }
        return dataclasses.replace(self, **changed, skip=None if start else self.skip)

    def cotangent(self, gradients: "Call") -> "Call":
        """Gives `gradients` the dtypes of this call's arrays, as a custom derivative must."""
        pair = (dataclasses.replace(call, starts=None) for call in (self, gradients))
        return jax.tree.map(lambda array, gradient: gradient.astype(array.dtype), *pair)
