"""What the selective scan's GPU kernels share: how a thread block holds its part of the state.

A block of 128 threads walks through one row for `32 * width` channels. Each of its four warps holds
a quarter of the state entries, and each lane `width` channels, so a token's update needs no
communication. Sums over entries or channels cross threads, and go through shared memory.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from ultrajax_kernels import backends, cards, mosaic
from ultrajax_kernels.fast_math import LOG2_E, silu, softplus
from ultrajax_kernels.selective_scan.call import Call

WARPS, LANES = 4, 32
CUT_WIDTH = 8  # copies of a token's boundary mark, so that each thread can fetch one of a chunk's
Refs = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Tile:
    entries: int  # S
    chunk: int  # tokens fetched at a time; the forward pass saves the state before each chunk
    group: int  # tokens unrolled together
    width: int  # channels per lane

    @property
    def channels(self) -> int:
        return LANES * self.width

    @property
    def groups(self) -> int:
        return self.chunk // self.group

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Of the block's state: its entries, then its channels, each split in two."""
        return WARPS, self.entries // WARPS, LANES, self.width

    @property
    def layout(self) -> Any:
        tiling = plgpu.Tiling((self.shape,))
        return plgpu.Layout.TILED(tiling, warp_dims=(-4,), lane_dims=(-2,), vector_dim=-1)

    def zeros(self) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros(self.shape, jnp.float32), self.layout)

    def load_state(self, ref: Any) -> jax.Array:
        # The product costs nothing. Under `shard_map` it drops the mesh axes that an operand's type
        # carries and no computed value has, so that the state can be the carry of a loop.
        return plgpu.load(ref, layout=self.layout, optimized=False) * 1.0

    def by_channel(self, ref: Any) -> jax.Array:
        """Spreads [LANES, width] over the state."""
        return self._spread(ref, kept=(2, 3), added=(0, 1))

    def by_entry(self, ref: Any) -> jax.Array:
        """Spreads [WARPS, entries / WARPS] over the state."""
        return self._spread(ref, kept=(0, 1), added=(2, 3))

    def _spread(self, ref: Any, kept: tuple[int, ...], added: tuple[int, ...]) -> jax.Array:
        x = plgpu.load(ref, layout=self.layout.reduce(added), optimized=False)
        return plgpu.layout_cast(jax.lax.broadcast_in_dim(x, self.shape, kept), self.layout)

    def decay(self, size: jax.Array, rate: jax.Array, inputs: Refs, token: Any) -> jax.Array:
        exponent = size * rate
        if "cut" in inputs:
            exponent += inputs["cut"][token, 0]
        return jnp.exp2(exponent)

    # Whatever does not involve the state is computed once, on slabs of [group, channels].

    def load_slab(self, ref: Any) -> jax.Array:
        """From [group, channels] or [group, LANES, width]."""
        layout = plgpu.Layout.WG_STRIDED(ref.shape, vec_size=self._vector)
        x = plgpu.load(ref, layout=layout, optimized=False)
        return x.astype(jnp.float32).reshape(self.group, self.channels)

    def zero_slab(self) -> jax.Array:
        shape = (self.group, self.channels)
        layout = plgpu.Layout.WG_STRIDED(shape, vec_size=self._vector)
        return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)

    @property
    def _vector(self) -> int:
        return min(4, self.group * self.width // WARPS)

    def sum_over_warps(self, ref: Any) -> jax.Array:
        """[WARPS, group, LANES, width] -> a slab."""
        a, b, c, d = (self.load_slab(ref.at[warp]) for warp in range(WARPS))
        return (a + b) + (c + d)

    def tokens(self, group: Any) -> Any:
        return pl.ds(group * self.group, self.group)

    def staging(self, *names: str) -> Refs:
        """Shared memory for a chunk's float32 values, in the shape that `by_channel` reads."""
        return {name: plgpu.SMEM((self.chunk, LANES, self.width), jnp.float32) for name in names}

    def stage(self, staged: Refs, inputs: Refs, constants: Refs) -> None:
        """Fills `staged` with the step sizes, what is written, and the readout's gradient."""
        for group in range(self.groups):
            x = self.load_slabs(inputs, group)
            size = softplus(x["step"] + constants["bias"]) if "bias" in constants else x["step"]
            values = {"size": size}
            if "written" in staged:
                values["written"] = size * x["v"]
            if "d_readout" in staged:
                values["d_readout"] = x["dy"] * silu(x["gate"]) if "gate" in x else x["dy"]
            for name, value in values.items():
                staged[name][self.tokens(group)] = value.reshape(self.group, LANES, self.width)

    def load_slabs(self, inputs: Refs, group: Any) -> dict[str, jax.Array]:
        names = [name for name in ("v", "step", "gate", "dy") if name in inputs]
        return {name: self.load_slab(inputs[name].at[self.tokens(group)]) for name in names}

    # Between a kernel and its caller.

    def state_type(self, call: Call, *leading: int) -> jax.ShapeDtypeStruct:
        """[*leading, S, I], split as `shape` is."""
        shape = (*leading, *self.shape[:2], call.sizes[2] // self.width, self.width)
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def split(self, state: jax.Array) -> jax.Array:
        """[..., S, I] -> `state_type`."""
        return state.reshape(*state.shape[:-2], *self.shape[:2], -1, self.width)

    def join(self, state: jax.Array) -> jax.Array:
        return state.reshape(*state.shape[:-4], self.entries, -1)

    def own_state(self, ref: Any) -> Any:
        """This block's channels of a `state_type`."""
        return ref.at[..., pl.ds(jax.lax.axis_index("block") * LANES, LANES), :]

    def own_channels(self, ref: Any) -> Any:
        """This block's channels of [..., I]."""
        return ref.at[..., pl.ds(jax.lax.axis_index("block") * self.channels, self.channels)]

    def streams(self, call: Call) -> dict[str, jax.Array]:
        """The operands [B, T, ...] that are fetched a chunk at a time."""
        rows, length, _, _ = call.sizes
        arrays = {"v": call.v, "step": call.step}
        for name, array in (("write", call.write), ("read", call.read)):
            arrays[name] = array.astype(jnp.float32).reshape(rows, length, *self.shape[:2])
        if call.gate is not None:
            arrays["gate"] = call.gate
        if call.starts is not None:
            # Added to the decay's exponent.
            cut = jnp.where(call.starts, -jnp.inf, 0).astype(jnp.float32)
            arrays["cut"] = jnp.broadcast_to(cut[..., None], (rows, length, CUT_WIDTH))
        return arrays

    def constants(self, call: Call) -> dict[str, jax.Array]:
        """The operands that stay in registers."""
        arrays = {"rate": self.split(call.decay_rate.astype(jnp.float32).T * LOG2_E)}
        for name, array in (("bias", call.step_bias), ("skip", call.skip)):
            if array is not None:
                arrays[name] = jnp.broadcast_to(array.astype(jnp.float32), (self.group, array.size))
        return arrays

    def load_constants(self, refs: Refs) -> dict[str, jax.Array]:
        slabs = {n: self.load_slab(self.own_channels(refs[n])) for n in refs if n != "rate"}
        return {"rate": self.load_state(self.own_state(refs["rate"])), **slabs}

    def over_chunks(
        self,
        body: Callable[..., Any],
        streams: Refs,
        carry: Any,
        *,
        reverse: bool = False,
        row: jax.Array | None = None,
    ) -> Any:
        """Folds `body(chunk's index, its inputs in shared memory, carry)` over a row.

        By default that is the one which the grid gives this block. `body` calls `barrier` after
        its last read of the inputs.
        """
        row, block = jax.lax.axis_index("row") if row is None else row, jax.lax.axis_index("block")
        count = streams["step"].shape[1] // self.chunk

        def position(index: Any) -> Any:
            return count - 1 - index if reverse else index

        def spec(name: str) -> plgpu.BlockSpec:
            if name in ("write", "read", "cut"):
                rest = streams[name].shape[2:]
                return plgpu.BlockSpec(
                    (self.chunk, *rest), lambda i: (position(i), *(0,) * len(rest))
                )
            height = self.entries if name == "saved" else self.chunk
            return plgpu.BlockSpec((height, self.channels), lambda i: (position(i), block))

        def step(indices: Any, *arguments: Any) -> Any:
            inputs = dict(zip(streams, arguments[:-1], strict=True))
            return body(position(indices[0]), inputs, arguments[-1])

        specs, refs = [spec(name) for name in streams], [ref.at[row] for ref in streams.values()]
        if stages() == 1:
            return _pipeline_through_registers(step, count, specs, refs, carry)
        return plgpu.emit_pipeline(
            step, grid=(count,), in_specs=specs, max_concurrent_steps=stages(), init_carry=carry
        )(*refs)

    def kernel(
        self, body: Callable[..., None], call: Call, rows: int | None = None, **options: Any
    ) -> Callable[..., Any]:
        return mosaic.kernel(
            body,
            grid=(rows or call.sizes[0], call.sizes[2] // self.channels),
            grid_names=("row", "block"),
            # Mosaic would put two barriers around every store to shared memory. The kernels call
            # `barrier` instead, wherever one thread reads or overwrites what another has touched.
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane,
                approx_math=True,
                reduction_scratch_bytes=0,  # or two backward blocks would not fit side by side
                unsafe_no_auto_barriers=True,
            ),
            **options,
        )


def stages() -> int:
    """The chunks in shared memory. Without Hopper's copy engine, the next waits in registers."""
    return 2 if backends.current_target().compute_capability == cards.HOPPER else 1


def _pipeline_through_registers(
    step: Callable[..., Any], count: int, specs: list[Any], refs: list[Any], carry: Any
) -> Any:
    """`plgpu.emit_pipeline` with plain loads, which every card has."""

    def fetch(index: Any) -> list[jax.Array]:
        blocks = []
        for spec, ref in zip(specs, refs, strict=True):
            shape = spec.block_shape
            place = (pl.ds(i * n, n) for i, n in zip(spec.index_map(index), shape, strict=True))
            vector = min(16 // ref.dtype.itemsize, math.prod(shape) // (WARPS * LANES))
            layout = plgpu.Layout.WG_STRIDED(shape, vec_size=vector)
            blocks.append(plgpu.load(ref.at[*place], layout=layout, optimized=False))
        return blocks

    def run(*buffers: Any) -> Any:
        def store(blocks: list[jax.Array]) -> None:
            for buffer, block in zip(buffers, blocks, strict=True):
                buffer[...] = block
            barrier()

        def turn(index: jax.Array, carry: Any) -> Any:
            following = fetch(jax.lax.min(index + 1, count - 1))
            carry = step((index,), *buffers, carry)
            store(following)
            return carry

        store(fetch(0))
        return jax.lax.fori_loop(0, count, turn, carry)

    types = (plgpu.SMEM(spec.block_shape, ref.dtype) for spec, ref in zip(specs, refs, strict=True))
    return pl.run_scoped(run, *types)


def barrier() -> None:
    """Waits for the block's other threads. The interpreter runs them as one."""
    if not backends.current_target().interpret:
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()
