"""Reward functions for GDPO: the default one, and finding a user's.

Shapes: N samples, P tokens in a prompt, K tokens in a sample.
"""

import functools
import pkgutil
import runpy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ultrajax.config.methods import GivenFunction
from ultrajax.errors import InputError

Reward = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
"""(prompts[N, P], samples[N, K], references[N, K]) -> (hard[N], easy[N]), traced by JAX.

A reference is what follows the prompt in the data, with -1 for each masked token.
"""


def agreement(
    prompts: jax.Array, samples: jax.Array, references: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The share of a sample's tokens that the reference has in the same place, and anywhere."""
    available = (samples[:, :, None] == references[:, None]).sum(2)
    used_before = jnp.tril(samples[:, :, None] == samples[:, None], -1).sum(2)
    return (samples == references).mean(1), (used_before < available).mean(1)


def find_reward(path: str | None) -> Reward:
    """The function that `training.gdpo.reward` names, with its faults as InputError."""
    if path is None:
        return agreement
    key = f'training.gdpo.reward = "{path}"'
    function = load_function(path, key)

    def checked(
        prompts: jax.Array, samples: jax.Array, references: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        try:
            hard, easy = (
                jnp.asarray(reward, jnp.float32).reshape(len(samples))
                for reward in function(prompts, samples, references)
            )
        except Exception as error:
            raise InputError(
                f"{key} must map (prompts, samples, references) to two arrays of a number per "
                "sample, in jax.numpy or through jax.pure_callback: "
                f"{type(error).__name__}: {error}"
            ) from error
        return hard, easy

    return checked


def load_function(path: str, key: str) -> Any:
    """What `file.py:name` or `module:name` names. `key` is for the message."""
    try:
        return path.function if isinstance(path, GivenFunction) else _imported(path)
    except Exception as error:
        raise InputError(f"{key} cannot be loaded: {type(error).__name__}: {error}") from error


def _imported(path: str) -> Any:
    source, _, name = path.rpartition(":")
    if not source.endswith(".py"):
        return pkgutil.resolve_name(path)
    first, *attributes = name.split(".")
    return functools.reduce(getattr, attributes, runpy.run_path(source)[first])
