"""The bytes that a traced step reads from and writes to a device's memory, outside XLA's products.

XLA fuses plain operations. So an array passes through memory only where a product, a kernel, a
collective or a loop takes or gives it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from ultrajax.parallel.traffic import COLLECTIVES, aval_bytes

_VIEWS = (
    lax.reshape_p,
    lax.squeeze_p,
    lax.transpose_p,
    lax.broadcast_in_dim_p,
    lax.slice_p,
    lax.dynamic_slice_p,
    lax.gather_p,
    lax.split_p,
    core.primitives.name_p,
)
_IN_PLACE = (lax.dynamic_update_slice_p, lax.scatter_p, lax.scatter_add_p)
_UNCOUNTED = (lax.dot_general_p, *COLLECTIVES, *_IN_PLACE)
_LOOPS = (lax.scan_p, lax.while_p, lax.cond_p)


@dataclasses.dataclass
class _Array:
    bytes: float
    is_stored: bool = True
    is_read: bool = False  # by plain operations, which all share that one read


def moved_bytes(program: core.ClosedJaxpr, shards: float = 1) -> float:
    """On one device. Outside `shard_map` arrays are whole, and a device has one of `shards`."""
    live, _ = dce_jaxpr(program.jaxpr, [True] * len(program.jaxpr.outvars))
    return _Tally(1 / shards).whole(live)


@dataclasses.dataclass
class _Tally:
    share: float
    total: float = 0

    def whole(self, jaxpr: core.Jaxpr) -> float:
        self._store(self._inlined(jaxpr, self._arrays(jaxpr.invars)))
        return self.total

    def _inlined(self, jaxpr: core.Jaxpr, operands: Sequence[_Array]) -> list[_Array]:
        arrays: dict[Any, _Array] = dict(zip(jaxpr.invars, operands, strict=True))

        def found(atoms: Sequence[Any]) -> list[_Array]:
            known = (isinstance(atom, core.Var) and arrays.get(atom) for atom in atoms)
            return [array or _Array(0) for array in known]

        for equation in jaxpr.eqns:
            results = self._results(equation, found(equation.invars))
            arrays.update(zip(equation.outvars, results, strict=True))
        return found(jaxpr.outvars)

    def _results(self, equation: core.JaxprEqn, operands: list[_Array]) -> list[_Array]:
        primitive, params = equation.primitive, equation.params
        results = self._arrays(equation.outvars)
        inner = list(core.jaxprs_in_params(params)) if primitive.multiple_results else []
        if any(_has_references(*body.invars, *body.constvars) for body in inner):  # Pallas's
            self._store(operands)
            self.total += sum(array.bytes for array in (*operands, *results))
        elif primitive in _VIEWS or (primitive is lax.pad_p and _pads_nothing(params)):
            whole = operands[0]
            parts = (_Array(result.bytes, whole.is_stored) for result in results)
            return [part if part.bytes < whole.bytes else whole for part in parts]
        elif primitive is lax.optimization_barrier_p:
            return operands
        elif primitive in _UNCOUNTED or _has_references(*equation.invars, *equation.outvars):
            self._store(operands)
        elif primitive in _LOOPS or "in_specs" in params:  # the latter is `shard_map`
            self._store(operands)
            share = 1 if "in_specs" in params else self.share
            repeats = params["length"] if primitive is lax.scan_p else 1
            self.total += repeats * max(_Tally(share).whole(body) for body in inner)
        elif len(inner) == 1 and len(inner[0].invars) == len(operands):
            return self._inlined(inner[0], operands)
        else:
            for array in operands:
                if array.is_stored and not array.is_read:
                    self.total += array.bytes
                    array.is_read = True
            # What has no operand, such as an empty stack, is not worth a write.
            return [_Array(result.bytes, not operands, not operands) for result in results]
        return results

    def _arrays(self, variables: Sequence[Any]) -> list[_Array]:
        return [_Array(self.share * aval_bytes(variable.aval)) for variable in variables]

    def _store(self, arrays: Sequence[_Array]) -> None:
        for array in arrays:
            if not array.is_stored:
                self.total += array.bytes
                array.is_stored = True


def _has_references(*variables: Any) -> bool:
    return any(isinstance(variable.aval, jax.ref.AbstractRef) for variable in variables)


def _pads_nothing(params: dict[str, Any]) -> bool:
    return not any(map(any, params["padding_config"]))
