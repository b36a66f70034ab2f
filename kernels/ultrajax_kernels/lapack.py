"""Batched linear algebra that cannot hang a CPU."""

from collections.abc import Callable
from typing import TypeVar

import jax

from ultrajax_kernels.targets import OLDEST_SOUND_JAX_ON_CPU, current_target

Tree = TypeVar("Tree")


def batched(function: Callable[..., Tree], *matrices: jax.Array) -> Tree:
    """`function(*matrices)`, for a solve or a factorisation of arrays [..., rows, columns].

    An older JAX hands a batch to XLA's thread pool, and waits for it in a thread of that pool. As
    many calls at once as there are cores then wait for ever. A single matrix is not handed over.
    """
    if current_target().platform != "cpu" or jax.__version_info__ >= OLDEST_SOUND_JAX_ON_CPU:
        return function(*matrices)
    batch = matrices[0].shape[:-2]
    flat = [x.reshape(-1, *x.shape[-2:]) for x in matrices]
    results = jax.lax.map(lambda one: function(*one), flat)
    return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), results)
