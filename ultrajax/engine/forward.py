"""The one forward pass. Training, validation, scoring, rollouts and decoding all go through it.

Shapes: B rows, T tokens, D model width, V vocabulary.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from ultrajax import runtime
from ultrajax.models.base import LanguageModel, Output
from ultrajax.models.context import Carry, Context, Mode
from ultrajax.models.split_rows import placed_in_row
from ultrajax.models.stored import with_eight_bits
from ultrajax.models.weights import Params
from ultrajax.parallel.sharding import Partitioner


@dataclasses.dataclass(frozen=True)
class Forward:
    """A model, the way that it is sharded, and the choices that are fixed at compile time."""

    partitioner: Partitioner
    mode: Mode

    @classmethod
    def for_inference(
        cls, partitioner: Partitioner, dtype: jnp.dtype, deterministic: bool = False
    ) -> Self:
        """Without dropout or a pipeline: the stages share the rows instead."""
        partitioner = partitioner.without_pipeline()
        # With no backward pass to slow down, a scan costs little and compiles sooner.
        scans = partitioner.blueprint.config.scan_layers is not False
        split = partitioner.split_axes
        mode = Mode(dtype, scan_layers=scans, deterministic=deterministic, split_axes=split)
        return cls(partitioner, mode)

    def in_mode(self, **fields: Any) -> Self:
        return dataclasses.replace(self, mode=dataclasses.replace(self.mode, **fields))

    def splitting_rows(self) -> Self:
        """For arrays sharded as `partitioner.tokens`, and no carry.

        Otherwise the devices of the context axis all do the same work.
        """
        return self.in_mode(split_axes=self.partitioner.length_split.copy(self.mode.split_axes))

    @property
    def row_multiple(self) -> int:
        """The number of devices that share a batch's rows, which must be a multiple of it."""
        return self.partitioner.row_shards

    def jit(self, function: Callable[..., Any], **options: Any) -> Any:
        """`jax.jit`, with the precision and the compiler options of this mode."""
        return runtime.jit(function, self.mode.dtype, self.mode.deterministic, **options)

    @property
    def replicated(self) -> jax.NamedSharding | None:
        """The `out_shardings` of a result that every process is to read."""
        return self.partitioner.sharding(jax.P()) if self.partitioner.mesh.size > 1 else None

    def sharded(
        self, function: Callable[..., Any], in_specs: tuple[Any, ...], out_specs: Any
    ) -> Callable[..., Any]:
        """Turns (model, *one device's arrays) -> ... into (params, *whole arrays) -> ...."""

        def on_device(params: Params, *args: Any) -> Any:
            return function(self.bind(params), *args)

        partitioner = self.partitioner
        run = partitioner.shard_map(on_device, (partitioner.specs, *in_specs), out_specs)
        return lambda params, *args: run(partitioner.padded(params), *args)

    # The methods below run on one device: inside `sharded`, or the partitioner's `shard_map`.

    def bind(self, params: Params) -> LanguageModel:
        model = self.partitioner.bind(params, self.mode.dtype)
        if not self.mode.eight_bits:
            return model
        blueprint = self.partitioner.blueprint
        backend = "auto" if blueprint.config.fused_kernels else "xla"
        return with_eight_bits(model, blueprint.declared.values(), backend)

    def context(
        self,
        tokens: jax.Array,
        carry: Carry | None = None,
        *,
        starts: jax.Array | None = None,
        real: jax.Array | None = None,
        seeds: jax.Array | None = None,
        step: jax.Array | int = 0,
    ) -> Context:
        """Of tokens[B, T] that follow `carry`; see `Context`. Only training has dropout."""
        seeds = seeds if self.mode.training else None
        ctx = Context.of(tokens, self.mode, carry=carry, starts=starts, seeds=seeds, step=step)
        return dataclasses.replace(placed_in_row(ctx), real=real)

    def __call__(
        self, model: LanguageModel, tokens: jax.Array, carry: Carry | None = None, **keys: Any
    ) -> Output:
        """`keys` are those of `context`."""
        return model(self.context(tokens, carry, **keys), carry)
