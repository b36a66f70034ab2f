"""Dragon's block: neurons fire, the memory is read, the read gates them, and they are decoded.

Shapes: B rows, T tokens, D model width, H heads, N neurons per head.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ultrajax.config.dragon import DragonConfig
from ultrajax.models.context import Aux, Context, Mode
from ultrajax.models.dragon.branch import Branch
from ultrajax.models.dragon.initialization import Initialization
from ultrajax.models.dragon.memory import build_memory
from ultrajax.models.dragon.norm import SharedNorm
from ultrajax.models.linear import NeuronProducts
from ultrajax.models.stored import local_shape
from ultrajax.models.weights import weight
from ultrajax_kernels.dragon import shared_drive

_DROPOUT_SITE = 1


class DragonBlock(nnx.Module):
    """The weights that all layers share."""

    def __init__(self, config: DragonConfig, initial: Initialization) -> None:
        self.config = config
        self.thresholds = initial.thresholds()
        self.norm = SharedNorm(config.normalization, config.n_embd)
        self.memory = build_memory(config, self.thresholds[0])
        heads, width, neurons = config.n_head, config.n_embd, config.neurons_per_head
        inward = (heads, width, neurons), ("neuron_heads", "embed", "neurons")
        outward = (heads, neurons, width), ("neuron_heads", "neurons", "embed")
        # Rounded to 16 bits on its way to a device, a weight could get another low-bit code.
        matrix = functools.partial(
            weight, role="projection", heads=heads, exact=config.quant.quantises
        )
        self.encoder = matrix(*inward, initial.encoder(), group="shared_lowrank_encoder")
        self.encoder_v = matrix(*inward, initial.encoder(), group="shared_lowrank_encoder")
        self.decoder = matrix(
            *outward,
            initial.decoder(),
            group="shared_lowrank_decoder",
            fan_in=config.neurons,
            writes_residual=True,
        )

    def matrices(self) -> tuple[nnx.Param, ...]:
        return self.encoder, self.encoder_v, self.decoder


class PlainBranch(Branch):
    """The block, on the first `neurons` of each head."""

    def __init__(self, block: DragonBlock, neurons: int) -> None:
        self.block = block
        self.neurons = neurons

    @shared_drive()
    def increment(self, u: jax.Array, state: Any, ctx: Context) -> tuple[jax.Array, Any, Aux]:
        block, products = self.block, NeuronProducts(self.block.matrices(), self.neurons)
        read, state = block.memory(u, products, state, ctx)
        read = block.norm(read)
        options = {"thresholds": block.thresholds, **self.dropout(ctx)}
        aux: Aux = {}
        if probe := ctx.mode.probe:
            aux = probe(products.gated_neurons(u, read, **options), ctx)
        part = products.gate(u, read, backend=block.config.backend("dragon"), **options)
        return self.completed(part, ctx.mode), state, aux

    def dropout(self, ctx: Context) -> dict[str, Any]:
        """The kernels' dropout arguments for this device's neurons."""
        heads, _, neurons = local_shape(self.block.encoder)
        rate = self.block.config.dropout
        seeds = ctx.dropout_seeds(_DROPOUT_SITE) if rate else None
        return {
            "dropout_rate": 0.0 if seeds is None else rate,
            "dropout_seeds": seeds,
            "first_head": ctx.mode.first_index("neuron_heads", heads),
            "first_neuron": ctx.mode.first_index("neurons", neurons),
        }

    def completed(self, part: jax.Array, mode: Mode) -> jax.Array:
        """Sums the decoder's output, [B, T, D], over the devices, and normalises it."""
        return self.normed(mode.sum_over("neuron_heads", mode.sum_over("neurons", part)))

    def normed(self, x: jax.Array) -> jax.Array:
        return self.block.norm(x)

    def init_state(self, rows: int, capacity: int, dtype: jnp.dtype) -> Any:
        return self.block.memory.init_state(rows, self.neurons)

    def state_axes(self) -> Any:
        return self.block.memory.state_axes()

    def flops_per_token(self, block_size: int) -> float:
        config = self.block.config
        projections = 6 * config.n_head * self.neurons * config.n_embd
        return projections + self.block.memory.flops_per_token(block_size, self.neurons)
