"""`mma` and `cp.async` behind `instructions`, written in PTX through `plgpu.inline_mgpu`.

Pallas's own forms of them have no accumulator that outlasts a loop without a carry, no barrier
that another warpgroup can wait for, and no copy out; on Blackwell its copies become TMA. Here
every card but Hopper runs the same instructions, which an H100 can run as well.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from ultrajax_kernels import mosaic

Ref = Any
Value = Any  # of MLIR

THREADS = 128  # of a warpgroup
PIECE = 16  # bytes that a thread copies at once, and that a swizzle keeps together
_TILE = plgpu.Layout.WGMMA


class Accumulator:
    """A float32 tile in a local variable, which LLVM keeps in registers."""

    def __init__(self, shape: tuple[int, ...], start: jax.Array | None) -> None:
        self.shape = shape
        self.blocks = shape[0] // 64, shape[1] // 8  # in each, a warp has 16 x 8, a thread four

        def fill(context: Any, *tiles: Any) -> None:
            _variables(context)[self] = _allocate(math.prod(self.blocks))
            zeros = [mgpu.c(0, ir.F32Type.get())] * 4
            for block in np.ndindex(self.blocks):
                pairs = [pair for tile in tiles for pair in _pairs(tile)[block]]
                four = [vector.extract(pair, [], [i]) for pair in pairs for i in range(2)]
                self._store(context, block, four or zeros)

        _inline(fill, *([] if start is None else [start]))

    def add(self, a: Ref | jax.Array, b: Ref) -> None:
        assert (a.shape[0], b.shape[1]) == self.shape and a.shape[1] == b.shape[0]
        assert a.dtype == b.dtype and b.shape[0] % 16 == b.shape[1] % 16 == 0
        kind = {"bfloat16": "bf16", "float16": "f16"}[jnp.dtype(b.dtype).name]
        steps, (a, a_transposed), (b, b_transposed) = b.shape[0] // 16, _stored(a), _stored(b)

        def emit(context: Any, left: Any, right: Value) -> None:
            load_left, load_right = _left(left, a_transposed), _right(right, b_transposed)
            sums = {block: self._load(context, block) for block in np.ndindex(self.blocks)}
            for k in range(steps):
                rows = [load_left(m, k) for m in range(self.blocks[0])]
                for n in range(0, self.blocks[1], 2):
                    columns = load_right(k, n // 2)
                    for m, i in np.ndindex(self.blocks[0], 2):
                        factors = *rows[m], *columns[2 * i : 2 * i + 2]
                        sums[m, n + i] = _mma(kind, factors, sums[m, n + i])
            for block, four in sums.items():
                self._store(context, block, four)

        _inline(emit, a, b)

    def read(self, pending: int = 0) -> jax.Array:
        def emit(context: Any) -> Any:
            layout, pair = _TILE.to_mgpu(), ir.VectorType.get((2,), ir.F32Type.get())
            fours = [self._load(context, block) for block in np.ndindex(self.blocks)]
            pairs = [vector.from_elements(pair, x[i : i + 2]) for x in fours for i in (0, 2)]
            registers = np.array(pairs, object).reshape(layout.registers_shape(self.shape))
            return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

        tile = plgpu.ShapeDtypeStruct(self.shape, np.dtype("float32"), layout=_TILE)
        return plgpu.inline_mgpu(return_type=tile)(emit)()

    def _pointers(self, context: Any, block: tuple[int, ...]) -> list[Value]:
        first, variable = 4 * (block[0] * self.blocks[1] + block[1]), _variables(context)[self]
        return [mgpu.utils.getelementptr(variable, [first + i], ir.F32Type.get()) for i in range(4)]

    def _load(self, context: Any, block: tuple[int, ...]) -> list[Value]:
        return [llvm.load(ir.F32Type.get(), pointer) for pointer in self._pointers(context, block)]

    def _store(self, context: Any, block: tuple[int, ...], four: Sequence[Value]) -> None:
        for value, pointer in zip(four, self._pointers(context, block), strict=True):
            llvm.store(value, pointer)


def copy_in(source: Ref, destination: Ref, barrier: Ref | None) -> None:
    assert source.shape == destination.shape and source.dtype == destination.dtype
    shape, strides = source.shape, _strides(source)

    def emit(_: Any, first: Any, near: Value) -> None:
        arrived = None if barrier is None else _take_back_arrival()
        (far,) = first.registers.item().owner.operands
        for addresses, (to_near, to_far) in _pieces(near, far, shape, strides):
            text = f"cp.async.cg.shared.global [$0+{to_near}], [$1+{to_far}], {PIECE};"
            _ptx(text, addresses, "r,l")
        # Each thread arrives when its own copies have: Mosaic's barriers count 128 to an arrival.
        if arrived is not None:
            _ptx("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", [arrived], "r")

    # `inline_mgpu` counts as a write to every reference that it gets, which no input allows. So it
    # gets the first element instead. Only that load's address is used, and the load is dropped.
    first = source[(0,) * len(shape)]
    if barrier is not None:
        plgpu.barrier_arrive(barrier)
    types = plgpu.Layout.WG_SPLAT(()), _ref_type(destination)
    plgpu.inline_mgpu(arg_types=types)(emit)(first, destination)


def wait_for_groups(pending: int) -> None:
    def emit(_: Any) -> None:
        for text in ("cp.async.commit_group;", f"cp.async.wait_group {pending};", "bar.sync 0;"):
            _ptx(text, [], "~{memory}")

    _inline(emit)


def copy_out(source: Ref, destination: Ref) -> None:
    assert source.shape == destination.shape and source.dtype == destination.dtype
    shape, strides = destination.shape, _strides(destination)

    def emit(_: Any, near: Value, far: Value) -> None:
        for (shared, device), (to_near, to_far) in _pieces(near, far, shape, strides):
            words = _ptx(f"ld.shared.v4.b32 {{$0,$1,$2,$3}}, [$4+{to_near}];", [shared], "r", "r")
            _ptx(f"st.global.v4.b32 [$0+{to_far}], {{$1,$2,$3,$4}};", [device, *words], "l,r,r,r,r")

    _inline(emit, source, destination)


def row_maximum(tile: jax.Array) -> jax.Array:
    """Passes over NaN. Mosaic's own maximum does not, and Turing has no instruction for that."""
    result = plgpu.ShapeDtypeStruct(tile.shape[:1], tile.dtype, layout=_TILE.reduce(1))
    inline = plgpu.inline_mgpu(arg_types=[_TILE], return_type=result)
    return inline(lambda _, values: values.reduce(arith.maxnumf, 1))(tile)


def reciprocal(tile: jax.Array) -> jax.Array:
    def emit(_: Any, values: Any) -> Any:
        return values._pointwise(values._lift_fast_instr("rcp.approx.ftz.f32"))

    result = plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout=_TILE)
    inline = plgpu.inline_mgpu(arg_types=[_TILE], return_type=result)
    return inline(emit)(plgpu.layout_cast(tile, _TILE))


def synchronize() -> None:
    _inline(lambda _: mgpu.warpgroup_barrier())


def _inline(emit: Callable[..., None], *arguments: Any) -> None:
    """Calls `emit(context, *arguments)` when the kernel is lowered, with MLIR's values."""
    tiles = [
        isinstance(x, jax.Array) and not hasattr(jax.typeof(x), "inner_aval") for x in arguments
    ]
    types = [
        _TILE if is_tile else _ref_type(x) for is_tile, x in zip(tiles, arguments, strict=True)
    ]
    plgpu.inline_mgpu(arg_types=types)(emit)(
        *(plgpu.layout_cast(x, _TILE) if t else x for t, x in zip(tiles, arguments, strict=True))
    )


def _ref_type(ref: Ref) -> Any:
    return plgpu.RefType(mosaic.declared_transforms(ref))


def _stored(factor: Any) -> tuple[Any, bool]:
    """The matrix as it lies in shared memory, and whether the factor is its transpose."""
    transforms = getattr(factor, "transforms", ())
    if transforms and hasattr(transforms[-1], "permutation"):
        return dataclasses.replace(factor, transforms=transforms[:-1]), True
    return factor, False


def _take_back_arrival() -> Value:
    """Removes the latest `barrier_arrive`, and returns its barrier's address.

    `inline_mgpu` takes no barriers, so this is the only way to one.
    """
    operations = ir.InsertionPoint.current.block.operations
    earlier = (operations[index] for index in reversed(range(len(operations))))
    arrival = next(op for op in earlier if op.operation.name == "llvm.inline_asm")
    assert "mbarrier.arrive" in str(arrival.attributes["asm_string"])
    (pointer,) = arrival.operands
    arrival.erase()
    return _address(pointer)


def _variables(context: Any) -> dict[Accumulator, Value]:
    """A kernel that is traced once can be lowered many times, so these belong to the lowering."""
    return vars(context).setdefault("accumulators", {})


def _allocate(blocks: int) -> Value:
    """LLVM moves a variable to registers only if it is allocated at the function's start."""
    block = ir.InsertionPoint.current.block
    while block.owner.operation.name not in ("gpu.launch", "builtin.module"):
        block = block.owner.operation.block
    with ir.InsertionPoint.at_block_begin(block):
        floats = llvm.ArrayType.get(ir.F32Type.get(), 4 * blocks)
        return llvm.alloca(llvm.PointerType.get(), _int(1), floats)


def _pairs(tile: Any) -> np.ndarray:
    """A thread's registers, [rows / 64, columns / 8, 2]: two neighbours in rows r and r + 8."""
    return tile.registers.reshape(tile.shape[0] // 64, -1, 2)


def _left(factor: Any, transposed: bool) -> Callable[[int, int], list[Value]]:
    """Returns the function from (m, k) to the warp's 16 x 16 in rows 64 m and columns 16 k."""
    if isinstance(factor, mgpu.FragmentedArray):
        pairs, word = _pairs(factor), ir.IntegerType.get_signless(32)
        return lambda m, k: [llvm.bitcast(word, x) for x in pairs[m, 2 * k : 2 * k + 2].flat]
    own = _mul(_field(32, 4), 16)
    load = _squares(factor, _add(own, _mul(_field(8, 2), 8)), _mul(_field(16, 2), 8), transposed)
    return lambda m, k: load(64 * m, 16 * k)


def _right(factor: Value, transposed: bool) -> Callable[[int, int], list[Value]]:
    """Returns the function from (k, n) to the 16 x 16 in rows 16 k and columns 16 n."""
    load = _squares(factor, _mul(_field(16, 2), 8), _mul(_field(8, 2), 8), not transposed)
    return lambda k, n: load(16 * n, 16 * k)


def _squares(
    matrix: Value, outer: Value, inner: Value, inner_is_row: bool
) -> Callable[[int, int], list[Value]]:
    """Returns the function that loads four squares of 8 x 8, at a further (outer, inner).

    `inner` counts along the product's sum. Eight lanes point to the rows of each square.
    """
    layout = _Swizzled(matrix)
    row, column = (inner, outer) if inner_is_row else (outer, inner)
    row = _add(row, _field(1, 8))
    instruction = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * inner_is_row}.shared.b16"

    @functools.cache
    def address(within: int) -> Value:
        return layout.address(row, arith.divui(_add(column, _int(within)), _int(8)))

    def load(outer: int, inner: int) -> list[Value]:
        rows, columns = (inner, outer) if inner_is_row else (outer, inner)
        within = columns % (8 * layout.pieces)
        text = (
            f"{instruction} {{$0,$1,$2,$3}}, [$4+{layout.offset(rows, (columns - within) // 8)}];"
        )
        return _ptx(text, [address(within)], "r", "r")

    return load


def _mma(kind: str, factors: Sequence[Value], sums: Sequence[Value]) -> list[Value]:
    """16 x 16 by 16 x 8, from four registers and two."""
    if mgpu.utils.get_arch().major < 8:  # Turing's instruction is half as deep, and float16 only
        text = (
            "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
            "{$0,$1,$2,$3}, {$4,$5}, {$6}, {$7,$8,$9,$10};"
        )
        for half in range(2):
            halves = *factors[2 * half : 2 * half + 2], factors[4 + half]
            sums = _ptx(text, [*halves, *sums], "r,r,r,f,f,f,f", "f")
        return list(sums)
    text = (
        f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
        "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"
    )
    return _ptx(text, [*factors, *sums], "r,r,r,r,r,r,f,f,f,f", "f")


class _Swizzled:
    """Where a matrix's pieces lie. Mosaic gives it as tiles: [rows / 8, across, 8, width]."""

    def __init__(self, matrix: Value) -> None:
        self.down, self.across, row, _ = _shared_strides(matrix)
        self.base, self.pieces = _address(mgpu.utils.memref_ptr(matrix)), row // PIECE

    def offset(self, rows: int, pieces: int) -> int:
        """The bytes to a whole number of tiles further on."""
        return rows // 8 * self.down + pieces // self.pieces * self.across

    def address(self, row: Value, piece: Value) -> Value:
        (down, row), (across, piece) = _divmod(row, 8), _divmod(piece, self.pieces)
        piece = arith.xori(piece, arith.divui(row, _int(8 // self.pieces)))
        within = _mul(_add(_mul(row, self.pieces), piece), PIECE)
        return _add(self.base, _mul(down, self.down), _mul(across, self.across), within)


def _pieces(
    near: Value, far: Value, shape: Sequence[int], strides: Sequence[int]
) -> Iterator[tuple[list[Value], tuple[int, int]]]:
    """A thread's share of a copy: addresses in shared and device memory, and offsets from them."""
    (*leading, columns), (*far_strides, size) = shape, strides
    near_strides = _shared_strides(near)
    assert size == near_strides[-1] and columns * size % PIECE == 0
    swizzled = _Swizzled(near) if len(near_strides) > len(leading) + 1 else None
    pieces = columns * size // PIECE
    if not leading:  # a vector is a matrix with one piece in each row
        leading, pieces, far_strides, near_strides = [pieces], 1, [PIECE], [PIECE, size]
    *leading, rows = leading

    across = swizzled.pieces if swizzled else math.gcd(pieces, THREADS)
    down = THREADS // across
    row, piece = _field(across, down), _field(1, across)
    if swizzled:
        shared = swizzled.address(row, piece)
    else:
        base = _address(mgpu.utils.memref_ptr(near))
        shared = _add(base, _mul(row, near_strides[-2]), _mul(piece, PIECE))
    wide = ir.IntegerType.get_signless(64)
    device = llvm.addrspacecast(llvm.PointerType.get(1), mgpu.utils.memref_ptr(far))
    own = arith.extui(wide, _add(_mul(row, far_strides[-1]), _mul(piece, PIECE)))
    addresses = [shared, arith.addi(llvm.ptrtoint(wide, device), own)]

    def band(first: int) -> Iterator[tuple[list[Value], tuple[int, int]]]:
        for index in np.ndindex(*leading):
            for piece in range(0, pieces, across):
                to_near = int(np.dot(index, near_strides[: len(index)]))
                plain = first * near_strides[-2] + piece * PIECE
                to_near += swizzled.offset(first, piece) if swizzled else plain
                to_far = int(np.dot((*index, first), far_strides)) + piece * PIECE
                yield addresses, (to_near, to_far)

    whole, rest = divmod(rows, down)
    for first in range(0, whole * down, down):
        yield from band(first)
    if rest:
        with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, row, _int(rest))):
            yield from band(whole * down)


def _strides(window: Ref) -> list[int]:
    """In bytes, of a slice of an array in device memory."""
    shape = (window.ref if hasattr(window, "transforms") else window).shape
    strides = [math.prod(shape[axis + 1 :]) * window.dtype.itemsize for axis in range(len(shape))]
    for indexer in getattr(window, "transforms", ()):
        pairs = zip(strides, indexer.indices, strict=True)
        strides = [stride for stride, index in pairs if isinstance(index, pl.Slice)]
    return strides


def _shared_strides(memory: Value) -> list[int]:
    kind = ir.MemRefType(memory.type)
    size = mgpu.bitwidth(kind.element_type) // 8
    return [stride * size for stride in kind.get_strides_and_offset()[0]]


def _ptx(text: str, operands: Sequence[Value], takes: str, gives: str = "") -> list[Value]:
    """An instruction with no results, or with four: integers ("r") or, from `mma`, floats ("f")."""
    if not gives:
        llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, text, takes, has_side_effects=True)
        return []
    kind = ir.F32Type.get() if gives == "f" else ir.IntegerType.get_signless(32)
    four, constraints = llvm.StructType.get_literal([kind] * 4), f"={gives}," * 4 + takes
    results = llvm.inline_asm(four, operands, text, constraints, has_side_effects=gives != "f")
    return [llvm.extractvalue(kind, results, [i]) for i in range(4)]


def _field(stride: int, count: int) -> Value:
    """thread // stride % count."""
    return arith.remui(arith.divui(mgpu.thread_idx(), _int(stride)), _int(count))


def _address(shared: Value) -> Value:
    return llvm.ptrtoint(ir.IntegerType.get_signless(32), shared)


def _int(value: int) -> Value:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def _add(*terms: Value) -> Value:
    return functools.reduce(arith.addi, terms)


def _mul(value: Value, factor: int) -> Value:
    return arith.muli(value, _int(factor))


def _divmod(value: Value, divisor: int) -> tuple[Value, Value]:
    return arith.divui(value, _int(divisor)), arith.remui(value, _int(divisor))
