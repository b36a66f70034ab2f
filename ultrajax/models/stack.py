"""Layers with their own weights, run unrolled or scanned from one stored layout.

The layers of one stack are stored as one module whose weights lead with a `layer` axis.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ultrajax.models.base import Activations, Layer
from ultrajax.models.context import ACTIVATION_SQUARES, Aux, Context, add_aux
from ultrajax.models.layer_loop import has_running_sums, layer_loop
from ultrajax.models.recompute import POLICIES
from ultrajax.models.shards import gathered, has_shards
from ultrajax.models.spec import LayerSpec
from ultrajax.models.stored import layer_in_stack, with_projections_in
from ultrajax.models.weights import stacked
from ultrajax_kernels.backends import current_target, recordable

# On a GPU, XLA gives a concatenation of up to four arrays a kernel with one output. Each of AdamW's
# three results would then take its own pass, and the moments a copy: twice the memory traffic.
FEW_LAYERS = 4


def apply_layer(
    layer: Layer, x: Activations, state: Any, ctx: Context
) -> tuple[Activations, Any, Aux]:
    mode = ctx.mode
    # A scan of one layer is inlined, after which XLA would merge the two gathers of its weights.
    prevent_cse = not mode.scan_layers or has_shards(layer)
    if not mode.rederive_weights:
        layer = gathered(layer)
    call = _call
    if mode.recompute != "none" or mode.rederive_weights:
        call = jax.checkpoint(
            recordable(call), prevent_cse=prevent_cse, policy=POLICIES[mode.recompute]
        )
    x, state, aux = call(layer, x, state, ctx)
    if mode.measured_layers:
        stream = jax.lax.stop_gradient(jax.tree.leaves(x)[0])  # every model's first leaf
        total = ctx.row_means(jnp.square(stream.astype(jnp.float32))).sum(0).mean()
        own = jnp.arange(mode.measured_layers) == ctx.layer
        aux = aux | {ACTIVATION_SQUARES: jnp.where(own, total, 0)}
    return x, state, aux


def _call(layer: Layer, x: Activations, state: Any, ctx: Context) -> tuple[Activations, Any, Aux]:
    return gathered(layer)(x, state, ctx)


class LayerStack(nnx.Module):
    def __init__(self, specs: Sequence[LayerSpec], build: Callable[[LayerSpec], Layer]) -> None:
        """`specs` has one entry for each layer, bottom first."""
        self.specs = tuple(specs)
        self.stacks = tuple(spec.stack for spec in specs)
        layers = {spec: build(spec) for spec in dict.fromkeys(specs)}
        structures = {spec: jax.tree.structure(one, _is_param) for spec, one in layers.items()}
        self.structures: tuple[Any, ...] = tuple(structures[spec] for spec in specs)
        for name in dict.fromkeys(self.stacks):
            indices = [index for index, stack in enumerate(self.stacks) if stack == name]
            setattr(self, name, stacked(layers[specs[indices[0]]], indices))

    def of_layer(self, index: int) -> Layer:
        """Layer `index`, with the weights of its whole stack."""
        return self._as_layer(index, getattr(self, self.stacks[index]))

    def _as_layer(self, index: int, module: Layer) -> Layer:
        """The weights of `module`, under the settings of layer `index`."""
        return self.structures[index].unflatten(jax.tree.leaves(module, _is_param))

    def __call__(
        self, x: Activations, states: Sequence[Any], ctx: Context, which: range
    ) -> tuple[Activations, list[Any], Aux]:
        run = self._scanned if ctx.mode.scan_layers else self._unrolled
        return run(x, states, ctx, which)

    def _take(self, indices: Sequence[int], ctx: Context) -> Layer:
        """The stacked weights of layers that follow one another within their stack."""
        first = indices[0]
        start = self.stacks[ctx.mode.first_layer : first].count(self.stacks[first])
        return jax.tree.map(lambda leaf: leaf[start : start + len(indices)], self.of_layer(first))

    def _unrolled(
        self, x: Activations, states: Sequence[Any], ctx: Context, which: range
    ) -> tuple[Activations, list[Any], Aux]:
        layers: dict[int, Layer] = {}
        for alike in self._by_stack(which):
            stack, backend = self._take(alike, ctx), ctx.mode.decoding_backend
            if backend:
                each = [layer_in_stack(stack, place, backend) for place in range(len(alike))]
            else:
                each = _unstack(stack, len(alike))
            layers.update(zip(alike, each, strict=True))
        new_states = []
        total: Aux = {}
        for index, state in zip(which, states, strict=True):
            x, state, aux = apply_layer(
                self._as_layer(index, layers[index]), x, state, ctx.at_layer(index)
            )
            new_states.append(state)
            total = add_aux(total, aux)
        return x, new_states, total

    def _scanned(
        self, x: Activations, states: Sequence[Any], ctx: Context, which: range
    ) -> tuple[Activations, list[Any], Aux]:
        new_states = []
        total: Aux = {}
        for start, period, repeats in repeating_runs(self.specs[which.start : which.stop]):
            run = slice(start, start + period * repeats)
            x, after, aux = self._repeated(x, states[run], ctx, which[run], period)
            new_states += after
            total = add_aux(total, aux)
        return x, new_states, total

    def _repeated(
        self, x: Activations, states: Sequence[Any], ctx: Context, which: range, period: int
    ) -> tuple[Activations, list[Any], Aux]:
        """One loop, each turn of which runs `period` layers."""
        repeats, pattern = len(which) // period, self._by_stack(which[:period])

        def body(x: Activations, inputs: Any, ctx: Context) -> tuple[Activations, Any]:
            stacks, states, first = inputs
            layers: dict[int, Layer] = {}
            for stack, alike in zip(stacks, pattern, strict=True):
                each = [stack] if len(alike) == 1 else _unstack(stack, len(alike))
                layers.update(zip(alike, each, strict=True))
            after, total = [], dict[str, jax.Array]()
            for offset, index in enumerate(which[:period]):
                layer = self._as_layer(index, layers[index])
                at_layer = ctx.at_layer(first + offset if offset else first)
                x, state, aux = apply_layer(layer, x, states[offset], at_layer)
                after.append(state)
                total = add_aux(total, aux)
            return x, (after, total)

        def in_turns(leaf: jax.Array) -> jax.Array:
            return leaf if len(leaf) == repeats else leaf.reshape(repeats, -1, *leaf.shape[1:])

        stacks = jax.tree.map(in_turns, [self._take(one, ctx) for one in self._by_stack(which)])
        platform, mode = current_target().platform, ctx.mode
        trains_on_gpu = mode.training and platform == "gpu"
        if trains_on_gpu and not (mode.eight_bits or mode.rederive_weights):
            # The loop then stores no copy of the weights, and writes their gradients in 16 bits.
            stacks = with_projections_in(mode.dtype, stacks)
        before = [_stack(states[offset::period]) for offset in range(period)]
        inputs = stacks, before, jnp.array(which[::period])
        # A turn of several layers would hold too many weights. A TPU's compiler is left to itself.
        prefetches = mode.prefetches and period == 1 < repeats and platform != "tpu"
        if prefetches or has_running_sums(stacks) or trains_on_gpu:
            x, (after, aux) = layer_loop(body, x, inputs, ctx, prefetches)
        else:
            x, (after, aux) = jax.lax.scan(lambda x, own: body(x, own, ctx), x, inputs)
        turns = zip(*(_unstack(state, repeats) for state in after), strict=True)
        total = {name: value.sum(0) for name, value in aux.items()}
        return x, list(itertools.chain.from_iterable(turns)), total

    def _by_stack(self, which: range) -> list[list[int]]:
        names = dict.fromkeys(self.stacks[index] for index in which)
        return [[index for index in which if self.stacks[index] == name] for name in names]


def repeating_runs(specs: Sequence[Any]) -> list[tuple[int, int, int]]:
    """Cuts layers into loops, as (start, period, repeats), so that few have to be compiled."""

    def like_layers(start: int) -> list[tuple[int, int, int]]:
        lengths = [len(list(run)) for _, run in itertools.groupby(specs[start:])]
        starts = itertools.accumulate(lengths, initial=start)
        return [(first, 1, length) for first, length in zip(starts, lengths, strict=False)]

    options = [like_layers(0)]
    for period in range(2, len(specs) // 2 + 1):
        if specs[period:] == specs[:-period]:
            repeats = len(specs) // period
            options.append([(0, period, repeats), *like_layers(period * repeats)])
            break
    return min(options, key=lambda runs: sum(period for _, period, _ in runs))


def _is_param(node: Any) -> bool:
    return isinstance(node, nnx.Param)


def _stack(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def _unstack(tree: Any, count: int) -> list[Any]:
    if count <= FEW_LAYERS and current_target().platform == "gpu":
        return [jax.tree.map(operator.itemgetter(index), tree) for index in range(count)]
    # The gradient of `unstack` is one concatenation; that of indexing is `count` padded sums.
    leaves, structure = jax.tree.flatten(tree)
    pieces = [jnp.unstack(leaf) for leaf in leaves]
    return [jax.tree.unflatten(structure, [piece[i] for piece in pieces]) for i in range(count)]
