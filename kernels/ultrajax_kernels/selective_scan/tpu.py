"""The selective scan on TPUs.

The grid is (row, block of channels, chunk of tokens). A block's state, [S, channels], stays in
registers during a chunk and in VMEM between chunks. The backward pass takes the chunks last to
first, and recomputes the states of each into VMEM from the one saved before it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from ultrajax_kernels import backends
from ultrajax_kernels.selective_scan.call import Call
from ultrajax_kernels.varying import checks_varying

LANES, SUBLANES = 128, 8
CHUNK = 128
SHORTEST_CHUNK = 16  # a tile of bfloat16
BLOCK_STATE = 8192  # elements: eight vector registers
WIDEST_BLOCK = 512
MOST_ENTRIES = 32
UNROLL = 4

Refs = dict[str, Any]


def unsupported(call: Call) -> str | None:
    if backends.current_target().is_tpu_before_v5:
        return "its backward pass needs a TPU v5 or later"
    for array in (call.v, call.step, call.gate):
        if array is not None and array.dtype not in (jnp.bfloat16, jnp.float32):
            return f"it needs bfloat16 or float32, not {array.dtype}"
    if call.sizes[3] > MOST_ENTRIES:
        return f"the state size must be at most {MOST_ENTRIES}, not {call.sizes[3]}"
    if checks_varying():
        return "inside shard_map it needs check_vma=False"
    return None


def selective_scan(call: Call) -> tuple[jax.Array, jax.Array]:
    _, length, channels, entries = call.sizes
    padded = call.padded(CHUNK if length > CHUNK else SHORTEST_CHUNK, LANES, SUBLANES)
    arrays = {name: array for name, array in vars(padded).items() if array is not None}
    arrays["decay_rate"] = padded.decay_rate.astype(jnp.float32).T
    arrays["state"] = padded.first_state().mT
    for name in {"step_bias", "skip"} & arrays.keys():
        arrays[name] = arrays[name].astype(jnp.float32)[None]
    if "starts" in arrays:
        arrays["starts"] = arrays["starts"].astype(jnp.float32)[:, None]
    for name in ("write", "read"):  # a short last axis would be padded to 128 in device memory
        arrays[name] = arrays[name].astype(jnp.float32).mT
    y, last = _scan(arrays)
    return y[:, :length, :channels], last.mT[:, :channels, :entries]


@jax.custom_vjp
def _scan(arrays: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    return _forward(arrays)[0]


def _forward(arrays: dict[str, jax.Array]) -> tuple[tuple[jax.Array, jax.Array], Any]:
    grid = _Grid.of(arrays, reverse=False)
    outputs = {
        "y": arrays["v"],
        "state": arrays["state"],
        "saved": _floats(grid.rows, grid.chunks, *arrays["decay_rate"].shape),
    }
    out = grid.launch(_forward_kernel, arrays, outputs, grid.scratch())
    return (out["y"], out["state"]), (arrays, out["saved"])


def _backward(kept: Any, cotangents: tuple[jax.Array, jax.Array]) -> tuple[dict[str, Any]]:
    (arrays, saved), (dy, d_last) = kept, cotangents
    grid = _Grid.of(arrays, reverse=True)
    outputs = {name: arrays[name] for name in ("v", "step", "gate", "state") if name in arrays}
    # Each row, or block of channels, writes its own term of the gradients that sum over them.
    terms = {name: grid.rows for name in ("decay_rate", "step_bias", "skip") if name in arrays}
    terms |= {"write": grid.blocks, "read": grid.blocks}
    outputs |= {name: _floats(count, *arrays[name].shape) for name, count in terms.items()}
    scratch = grid.scratch()
    scratch |= {f"d_{name}": scratch[name] for name in ("size", "written", "readout")}
    scratch["states"] = pltpu.VMEM((grid.chunk + 1, grid.entries, grid.width), jnp.float32)
    inputs = arrays | {"state": d_last, "y": dy, "saved": saved}
    out = grid.launch(_backward_kernel, inputs, outputs, scratch, terms=tuple(terms))
    out |= {name: out[name].sum(0) for name in terms}
    return ({name: out.get(name) for name in arrays},)


_scan.defvjp(_forward, _backward)


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


@dataclasses.dataclass(frozen=True)
class _Grid:
    rows: int
    blocks: int
    width: int  # channels in a block
    chunks: int
    chunk: int  # tokens in a chunk
    entries: int
    reverse: bool

    @classmethod
    def of(cls, arrays: dict[str, jax.Array], reverse: bool) -> "_Grid":
        (rows, length, channels), entries = arrays["v"].shape, len(arrays["decay_rate"])
        widest = min(WIDEST_BLOCK, BLOCK_STATE // entries)
        width = max(n for n in range(LANES, widest + 1, LANES) if channels % n == 0)
        chunk = min(CHUNK, length)
        return cls(rows, channels // width, width, length // chunk, chunk, entries, reverse)

    def scratch(self) -> Refs:
        by_channel = pltpu.VMEM((self.chunk, self.width), jnp.float32)
        by_entry = pltpu.VMEM((self.chunk, self.entries, LANES), jnp.float32)
        names = ("size", "written", "readout", "cut")
        return dict.fromkeys(names, by_channel) | dict.fromkeys(("write", "read"), by_entry)

    def spec(self, name: str, term: bool) -> pl.BlockSpec:
        """Axes: b the row, c the block of channels, t and k the chunk, and `:` a whole axis."""
        axes = {"write": "b:t", "read": "b:t", "starts": "b1t", "state": "b:c", "saved": "bk:c"}
        axes |= {"decay_rate": ":c", "step_bias": "1c", "skip": "1c"}
        own = axes.get(name, "btc")
        if term:
            own = ("j" if "b" in own else "b") + own
        sizes = {"t": self.chunk, "c": self.width, ":": self.entries, "1": 1}

        def index(row: Any, block: Any, step: Any) -> tuple[Any, ...]:
            chunk = self.chunks - 1 - step if self.reverse else step
            indices = {"b": row, "c": block, "j": block, "t": chunk, "k": chunk}
            return tuple(indices.get(axis, 0) for axis in own)

        return pl.BlockSpec(tuple(sizes.get(axis) for axis in own), index)

    def launch(
        self,
        kernel: Callable[[Refs, Refs, Refs], None],
        inputs: Refs,
        outputs: Refs,
        scratch: Refs,
        terms: tuple[str, ...] = (),
    ) -> dict[str, jax.Array]:
        (out,) = pl.pallas_call(
            kernel,
            out_shape=[{n: jax.ShapeDtypeStruct(x.shape, x.dtype) for n, x in outputs.items()}],
            grid=(self.rows, self.blocks, self.chunks),
            in_specs=[{name: self.spec(name, False) for name in inputs}],
            out_specs=[{name: self.spec(name, name in terms) for name in outputs}],
            scratch_shapes=[scratch],
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "parallel", "arbitrary")
            ),
            interpret=backends.current_target().interpret and pltpu.InterpretParams(),
        )(inputs)
        return out


def _forward_kernel(inputs: Refs, out: Refs, scratch: Refs) -> None:
    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        out["state"][...] = inputs["state"][...]

    block = _stage(inputs, scratch)
    out["saved"][...] = out["state"][...]
    out["state"][...] = _scan_chunk(block, scratch, out["state"][...])
    out["y"][...] = block.output(scratch["readout"][...])


def _backward_kernel(inputs: Refs, out: Refs, scratch: Refs) -> None:
    sums = [name for name in ("decay_rate", "step_bias", "skip") if name in out]

    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        out["state"][...] = inputs["state"][...]
        for name in sums:
            out[name][...] = jnp.zeros_like(out[name])

    block = _stage(inputs, scratch)
    scratch["states"][0] = inputs["saved"][...]
    _scan_chunk(block, scratch, inputs["saved"][...])

    # What surrounds the recurrence is elementwise, so JAX differentiates it, a whole chunk at once.
    wide = jax.tree.map(lambda x: x.astype(jnp.float32), block)
    _, pull_back_output = jax.vjp(Call.output, wide, scratch["readout"][...])  # type: ignore[arg-type]
    by_output, scratch["d_readout"][...] = pull_back_output(inputs["y"][...].astype(jnp.float32))
    out["state"][...], d_rate = _walk_back(block, scratch, out["state"][...])
    _, pull_back_input = jax.vjp(_size_and_written, wide)  # type: ignore[arg-type]
    (by_input,) = pull_back_input((scratch["d_size"][...], scratch["d_written"][...]))

    gradients = vars(jax.tree.map(jnp.add, by_output, by_input)) | {"decay_rate": d_rate}
    for name in ("v", "step", "gate"):
        if name in out:
            out[name][...] = gradients[name].astype(out[name].dtype)
    for name in sums:
        out[name][...] += gradients[name]
    for name in ("write", "read"):
        out[name][...] = scratch[name][...].sum(-1).T


def _size_and_written(block: Call) -> tuple[jax.Array, jax.Array]:
    size = block.step_sizes()
    return size, size * block.v.astype(jnp.float32)


def _stage(inputs: Refs, scratch: Refs) -> Call:
    """Loads a block of the call, and lays it out so that a token's values are rows of `scratch`."""
    names = (field.name for field in dataclasses.fields(Call))
    block = Call(*(inputs[name][...] if name in inputs else None for name in names))  # type: ignore[arg-type]
    scratch["size"][...], scratch["written"][...] = _size_and_written(block)
    for name, array in (("write", block.write), ("read", block.read)):
        spread = array.T[:, :, None]
        scratch[name][...] = jnp.broadcast_to(spread, scratch[name].shape)
    if block.starts is not None:  # added to the decay's exponent
        starts = jnp.broadcast_to(block.starts.T, block.v.shape)
        scratch["cut"][...] = jnp.where(starts > 0, -jnp.inf, 0)
    return block


def _token(block: Call, scratch: Refs, t: Any) -> tuple[jax.Array, ...]:
    """A token's size and written values, [1, width], and its decay, write and read, [S, width]."""
    size, written = (scratch[name][pl.ds(t, 1)] for name in ("size", "written"))
    exponent = size * block.decay_rate
    if block.starts is not None:
        exponent += scratch["cut"][pl.ds(t, 1)]
    tiles = size.shape[1] // LANES
    write, read = (jnp.concatenate([scratch[n][t]] * tiles, axis=1) for n in ("write", "read"))
    return size, written, jnp.exp(exponent), write, read


def _scan_chunk(block: Call, scratch: Refs, h: jax.Array) -> jax.Array:
    def step(t: Any, h: jax.Array) -> jax.Array:
        _, written, decay, write, read = _token(block, scratch, t)
        h = decay * h + written * write
        scratch["readout"][pl.ds(t, 1)] = (h * read).sum(0, keepdims=True)
        if "states" in scratch:
            scratch["states"][t + 1] = h
        return h

    return jax.lax.fori_loop(0, len(block.v), step, h, unroll=UNROLL)


def _walk_back(block: Call, scratch: Refs, dh: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the gradients of the chunk's first state and of the rate, and leaves the others in
    `scratch`. Those of write and read replace their values, and are yet to be summed over lanes."""

    def fold(x: jax.Array) -> jax.Array:
        return functools.reduce(jnp.add, jnp.split(x, x.shape[1] // LANES, axis=1))

    def step(done: Any, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (dh, d_rate), t = carry, len(block.v) - 1 - done
        size, written, decay, write, read = _token(block, scratch, t)
        d_readout = scratch["d_readout"][pl.ds(t, 1)]
        dh += d_readout * read
        scratch["read"][t] = fold(scratch["states"][t + 1] * d_readout)
        scratch["write"][t] = fold(dh * written)
        scratch["d_written"][pl.ds(t, 1)] = (dh * write).sum(0, keepdims=True)
        dh *= decay
        d_exponent = dh * scratch["states"][t]
        scratch["d_size"][pl.ds(t, 1)] = (d_exponent * block.decay_rate).sum(0, keepdims=True)
        return dh, d_rate + d_exponent * size

    return jax.lax.fori_loop(0, len(block.v), step, (dh, jnp.zeros_like(dh)), unroll=UNROLL)
