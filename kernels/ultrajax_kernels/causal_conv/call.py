"""The arguments of one `causal_conv` call."""

import dataclasses

import jax
import jax.numpy as jnp

from ultrajax_kernels.shapes import require_shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    x: jax.Array
    kernel: jax.Array
    bias: jax.Array
    history: jax.Array | None
    starts: jax.Array | None

    def check(self) -> None:
        """Raises ValueError unless the arguments fit one another."""
        if self.x.ndim != 3 or self.kernel.ndim != 2 or not self.x.size or not self.kernel.size:
            shapes = f"{self.x.shape} and {self.kernel.shape}"
            raise ValueError(f"causal_conv needs x[B, T, C] and kernel[K, C], not {shapes}")
        (rows, tokens, channels), taps = self.x.shape, len(self.kernel)
        expected = {
            "kernel": (taps, channels),
            "bias": (channels,),
            "history": (rows, taps - 1, channels),
            "starts": (rows, tokens),
        }
        for name, shape in expected.items():
            require_shape(name, getattr(self, name), shape)

    def inputs(self) -> jax.Array:
        """[B, K - 1 + T, C]: the history, then x."""
        if self.history is None:
            return jnp.pad(self.x, ((0, 0), (len(self.kernel) - 1, 0), (0, 0)))
        return jnp.concatenate([self.history.astype(self.x.dtype), self.x], axis=1)

    def documents(self) -> jax.Array | None:
        """int32[B, K - 1 + T]: the number of each input's document."""
        if self.starts is None:
            return None
        counts = jnp.cumsum(self.starts, axis=1, dtype=jnp.int32)
        return jnp.pad(counts, ((0, 0), (len(self.kernel) - 1, 0)))

    def next_history(self) -> jax.Array | None:
        if self.history is None:
            return None
        tokens = self.x.shape[1]
        last = self.inputs()[:, tokens:].astype(jnp.float32)
        if (documents := self.documents()) is None:
            return last
        return jnp.where((documents[:, tokens:] == documents[:, -1:])[..., None], last, 0)
