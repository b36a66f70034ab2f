"""The arguments of one call of the gated delta rule."""

import dataclasses

import jax
import jax.numpy as jnp

from ultrajax_kernels.shapes import require_shape

NORM_EPS = 1e-6


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Call:
    """See `gated_delta`."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    log_decay: jax.Array
    beta: jax.Array
    state: jax.Array | None
    starts: jax.Array | None
    given_scale: float | None = dataclasses.field(metadata={"static": True})
    normalize: bool = dataclasses.field(metadata={"static": True})

    @property
    def scale(self) -> float:
        return self.k.shape[3] ** -0.5 if self.given_scale is None else self.given_scale

    @property
    def state_shape(self) -> tuple[int, ...]:
        rows, _, heads, width = self.v.shape
        return rows, heads, self.k.shape[3], width

    def first_state(self) -> jax.Array:
        return jnp.zeros(self.state_shape, jnp.float32) if self.state is None else self.state

    def queries_and_keys(self) -> tuple[jax.Array, jax.Array]:
        """As the recurrence takes them, normalised and scaled: float32[B, T, G, K]."""
        q, k = self.q.astype(jnp.float32), self.k.astype(jnp.float32)
        if self.normalize:
            q, k = (x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + NORM_EPS) for x in (q, k))
        return q * self.scale, k

    def check(self) -> None:
        """Raises ValueError unless the arguments fit one another."""
        k, v = self.k, self.v
        shapes = f"k is {k.shape} and v {v.shape}"
        if k.ndim != 4 or v.ndim != 4 or k.shape[:2] != v.shape[:2]:
            raise ValueError(f"gated_delta takes k[B, T, G, K] and v[B, T, J, V], but {shapes}")
        if not k.size or not v.size or v.shape[2] % k.shape[2]:
            raise ValueError(f"gated_delta needs no empty axis and J a multiple of G, but {shapes}")
        if not self.q.dtype == k.dtype == v.dtype:
            raise ValueError(f"q, k and v differ in dtype: {self.q.dtype}, {k.dtype} and {v.dtype}")
        expected = {
            "q": k.shape,
            "log_decay": v.shape[:3],
            "beta": v.shape[:3],
            "state": self.state_shape,
            "starts": v.shape[:2],
        }
        for name, shape in expected.items():
            require_shape(name, getattr(self, name), shape)
