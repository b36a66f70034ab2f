"""Reading and writing safetensors files, whole or in shards. Pickles are never opened."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp  # which also teaches NumPy bfloat16
import numpy as np
import safetensors
import safetensors.numpy

from ultrajax.errors import InputError, UltrajaxError
from ultrajax.inference.huggingface.family import HEAD
from ultrajax.inference.huggingface.tensors import Tensor
from ultrajax.model_files import ModelFiles
from ultrajax.models.weights import Weight

SHARD_BYTES = 5 * 10**9

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD_NAME = re.compile(r"[^/\\:\0]+\.safetensors")
_BUFFER = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")  # saved by old versions
_FLOATS = ("F64", "F32", "F16", "BF16")
_BYTES = {"uint8": ("U8",), "int8": ("I8",)}
_MOST_FAULTS_SHOWN = 8


def write_weights(
    folder: Path, tensors: Mapping[str, Tensor], params: Mapping[str, np.ndarray], dtype: str
) -> None:
    """Converts one shard at a time."""
    kinds = {name: jnp.dtype(tensor.dtype or dtype) for name, tensor in tensors.items()}
    sizes = {name: tensor.size * kinds[name].itemsize for name, tensor in tensors.items()}
    shards: list[list[str]] = [[]]
    used = 0
    for name, size in sizes.items():
        if used and used + size > SHARD_BYTES:
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += size
    places: dict[str, str] = {}
    for number, names in enumerate(shards, start=1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else _WHOLE
        arrays = {
            name: np.asarray(tensors[name].take(params), kinds[name], order="C") for name in names
        }
        _save(arrays, folder / file)
        places |= dict.fromkeys(names, file)
    if shards[1:]:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n")


def read_weights(
    source: ModelFiles, tensors: Mapping[str, Tensor], weights: Mapping[str, Weight]
) -> dict[str, np.ndarray]:
    """float32 parameters in their stored shapes. The files must hold `tensors`, and no others."""
    places = _places(source)
    stored = {_usual_name(name, tensors): name for name in places if not _BUFFER.fullmatch(name)}
    # A model with a tied head may hold the shared matrix under either name, or under both.
    embedding = next(name for name, tensor in tensors.items() if "embedding" in tensor.parts)
    tied_head = None if HEAD in tensors else stored.pop(HEAD, None)
    if tied_head and embedding not in stored:
        stored[embedding], tied_head = tied_head, None
    _require_same_names(source, stored, tensors)

    def read(stored_name: str, tensor: Tensor) -> np.ndarray:
        path = source.file(places[stored_name])
        if path is None:
            raise InputError(f"{source.name} lacks {places[stored_name]}, which {_INDEX} names.")
        return _read_tensor(path, stored_name, tensor)

    params: dict[str, np.ndarray] = {}
    for name, tensor in tensors.items():
        values = read(stored[name], tensor)
        for part in tensor.parts.keys() - params.keys():
            params[part] = np.zeros(weights[part].stored_shape, np.float32)
        tensor.put(values, params)
        if name == embedding and tied_head and not np.array_equal(read(tied_head, tensor), values):
            raise InputError(
                f"{source.name}: tie_word_embeddings is true in config.json, but {HEAD} differs"
                f" from {embedding}. Set it to false."
            )
    return params


def _places(source: ModelFiles) -> dict[str, str]:
    """The name of the file that holds each tensor."""
    if (whole := source.file(_WHOLE)) is not None:
        with _opened(whole) as file:
            return dict.fromkeys(file.keys(), _WHOLE)
    if source.file(_INDEX) is None:
        raise InputError(
            f"{source.name} has neither {_WHOLE} nor {_INDEX}. Pickled weights (.bin, .pt) can run"
            " code and are never read: convert them to safetensors first."
        )
    places = source.table(_INDEX).get("weight_map")
    if not isinstance(places, dict):
        raise InputError(f"{source.name}: {_INDEX} has no weight_map.")
    for shard in places.values():
        if not (isinstance(shard, str) and _SHARD_NAME.fullmatch(shard)):
            raise InputError(
                f"{source.name}: {_INDEX} names {shard!r}, which is not a .safetensors file in the"
                " same folder."
            )
    return places


def _usual_name(name: str, tensors: Mapping[str, Tensor]) -> str:
    """Undoes older spellings: GPT-2's lacks its prefix, and Mamba's embedding its plural."""
    spellings = (name, f"transformer.{name}", name.replace(".embedding.", ".embeddings."))
    return next((spelling for spelling in spellings if spelling in tensors), name)


def _require_same_names(
    source: ModelFiles, stored: Mapping[str, str], tensors: Mapping[str, Tensor]
) -> None:
    faults = [f"{name} is missing" for name in tensors if name not in stored]
    faults += [f"{name} has no place in the model" for name in stored if name not in tensors]
    if len(faults) > _MOST_FAULTS_SHOWN:
        faults[_MOST_FAULTS_SHOWN:] = [f"and {len(faults) - _MOST_FAULTS_SHOWN} more"]
    if faults:
        heading = f"The weights of {source.name} do not match its config.json:"
        raise InputError("\n  ".join([heading, *faults]))


def _read_tensor(path: Path, name: str, tensor: Tensor) -> np.ndarray:
    shape, types = tensor.shape, _BYTES.get(tensor.dtype or "", _FLOATS)
    with _opened(path) as file:
        entry = file.get_slice(name)
        if entry.get_dtype() not in types:
            raise InputError(
                f"{path}: {name} has type {entry.get_dtype()}; only {', '.join(types)} are read."
            )
        if (found := tuple(entry.get_shape())) != shape:
            raise InputError(f"{path}: {name} has shape {found}, but config.json implies {shape}.")
        return file.get_tensor(name)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path} as safetensors: {error}") from error


def _save(arrays: dict[str, np.ndarray], path: Path) -> None:
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise UltrajaxError(f"Cannot write {path.name}: {error}") from error
    path.chmod(usual_mode)  # the library leaves it private, which a server could not read
