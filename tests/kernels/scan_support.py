"""What the tests of the two scans share. An `op` maps (inputs, back end, starts=) to (y, state)."""

import functools

import jax
import pytest

from tests.kernels import support
from tests.kernels.support import H100, needs_pallas
from ultrajax_kernels import backends

V4, V5E = ("tpu", "TPU v4"), ("tpu", "TPU v5 lite")
TARGETS = {"gpu": H100, "tpu": V5E}


def forms(*kernel_marks):
    """The plain back ends, and each device's kernel."""
    marks = [needs_pallas, *kernel_marks]
    return ["reference", "xla", *(pytest.param(name, marks=marks) for name in TARGETS)]


def in_form(op, form, starts=None):
    """A function of the inputs alone. A kernel's has to be called under `running`."""
    return functools.partial(op, backend="pallas" if form in TARGETS else form, starts=starts)


def running(form):
    if form == "gpu":
        return support.interpreting_gpu()
    return backends.target(*TARGETS.get(form, ("cpu",)), interpret=form in TARGETS)


def resized(inputs, sizes):
    """The shapes of inputs that were made with sizes 1, 2, 3 and so on, at the given sizes."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct([sizes[n - 1] for n in x.shape], x.dtype), inputs
    )


def both_passes(op, backend, inputs):
    """A function and its arguments, with boundaries."""

    def run(inputs, starts, cotangents):
        outputs, pull_back = jax.vjp(in_form(op, backend, starts), inputs)
        return outputs, pull_back(cotangents)

    starts = jax.ShapeDtypeStruct(inputs["v"].shape[:2], bool)
    return run, inputs, starts, (inputs["v"], inputs.get("state"))


def bytes_on_tpu(op, backend, inputs, chip):
    """What the forward pass leaves for the backward pass, plus the scratch of both together."""
    both = support.compile_for_tpu(*both_passes(op, backend, inputs), chip=chip)
    first = support.compile_for_tpu(lambda x: jax.vjp(in_form(op, backend), x), inputs, chip=chip)
    return first.memory_analysis().output_size_in_bytes + both.memory_analysis().temp_size_in_bytes
