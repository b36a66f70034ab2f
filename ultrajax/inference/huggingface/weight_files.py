"""Reading and writing safetensors files, whole or in shards. Pickles are never opened."""

import contextlib
import hashlib
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp  # which also teaches NumPy bfloat16
import numpy as np
import safetensors
import safetensors.numpy

from ultrajax.config.huggingface.rows import HEAD
from ultrajax.errors import InputError, UltrajaxError
from ultrajax.inference.huggingface.tensors import Tensor, with_stacked_experts
from ultrajax.model_files import ADAPTER_CONFIG, ModelFiles
from ultrajax.runs.slices import blocks

logger = logging.getLogger(__name__)

SHARD_BYTES = 5 * 10**9

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD_NAME = re.compile(r"[^/\\:\0]+\.safetensors")
_BUFFER = re.compile(r".*\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)")  # saved by old versions
_FLOATS = ("F64", "F32", "F16", "BF16")
_BYTES = {"uint8": ("U8",), "int8": ("I8",)}
_MOST_FAULTS_SHOWN = 8


def write_weights(
    folder: Path, tensors: Mapping[str, Tensor], weight: Callable[[str], Any], dtype: str
) -> None:
    """Holds one shard at a time. `weight` opens one of ours, for `Tensor.take`."""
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
        arrays = {}
        for parts, alike in itertools.groupby(names, lambda name: list(tensors[name].parts)):
            params = {part: weight(part) for part in parts}
            for name in alike:
                arrays[name] = np.asarray(tensors[name].take(params), kinds[name], order="C")
        save_file(arrays, folder / file)
        places |= dict.fromkeys(names, file)
    if shards[1:]:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        (folder / _INDEX).write_text(json.dumps(index, indent=2) + "\n")


class WeightFiles:
    """A model's files, which hold `tensors` in their shapes, and no others but the `left_out`."""

    def __init__(
        self,
        source: ModelFiles,
        tensors: Mapping[str, Tensor],
        left_out: Mapping[str, re.Pattern[str]],
    ) -> None:
        """Fetches every shard that is needed, and reads only their headers."""
        self._source = source
        places = {
            name: file for name, file in _places(source).items() if not _BUFFER.fullmatch(name)
        }
        for part, pattern in left_out.items():
            if names := set(filter(pattern.match, places)):
                logger.info("Only the text model is taken from %s, not its %s.", source.name, part)
                places = {name: file for name, file in places.items() if name not in names}
        stored = {usual_name(name, tensors): name for name in places}
        self.tensors = tensors = with_stacked_experts(tensors, stored)
        # A model with a tied head may hold the shared matrix under either name, or under both.
        embedding = next(name for name, tensor in tensors.items() if "embedding" in tensor.parts)
        tied_head = None if HEAD in tensors else stored.pop(HEAD, None)
        if tied_head and embedding not in stored:
            stored[embedding], tied_head = tied_head, None
        _require_same_names(source, stored, tensors)

        wanted = {stored[name]: tensor for name, tensor in tensors.items()}
        wanted |= {tied_head: tensors[embedding]} if tied_head else {}
        self._stored, self._paths, self._types = stored, {}, {}
        for shard, names_in_it in itertools.groupby(
            sorted(wanted, key=places.__getitem__), places.__getitem__
        ):
            if (path := source.file(shard)) is None:
                raise InputError(f"{source.name} lacks {shard}, which {_INDEX} names.")
            with opened(path) as file:
                for name in names_in_it:
                    self._paths[name] = path
                    self._types[name] = _checked_type(
                        path, name, file.get_slice(name), wanted[name]
                    )
        if tied_head and self._digest(tied_head) != self._digest(stored[embedding]):
            raise InputError(
                f"{source.name}: tie_word_embeddings is true in config.json, but {HEAD} differs"
                f" from {embedding}. Set it to false."
            )

    def in_bfloat16(self) -> set[str]:
        """Those of our weights whose tensors all have that type."""
        every: set[str] = set()
        others: set[str] = set()
        for name, tensor in self.tensors.items():
            every |= tensor.parts.keys()
            if self._types[self._stored[name]] != "BF16":
                others |= tensor.parts.keys()
        return every - others

    def read(self, name: str) -> dict[str, np.ndarray]:
        """What each of a tensor's parts holds at its index."""
        values = self._values(self._stored[name])
        if not all(np.isfinite(values[rows]).all() for rows in blocks(values.shape)):
            raise InputError(f"{self._source.name} has weights that are not finite: {name}.")
        # A form may add to a vector, which 16 bits would round.
        return self.tensors[name].split(values.astype(np.float32) if values.ndim == 1 else values)

    def _values(self, stored_name: str) -> np.ndarray:
        with opened(self._paths[stored_name]) as file:
            return file.get_tensor(stored_name)

    def _digest(self, stored_name: str) -> bytes:
        """Lets two tensors be compared without holding both."""
        values, digest = self._values(stored_name), hashlib.sha256()
        for rows in blocks(values.shape):
            digest.update(values[rows].astype(np.float32).tobytes())
        return digest.digest()


def holds_weights(source: ModelFiles) -> bool:
    return any(source.file(name) is not None for name in (_INDEX, _WHOLE))


def _places(source: ModelFiles) -> dict[str, str]:
    """The name of the file that holds each tensor."""
    if (whole := source.file(_WHOLE)) is not None:
        with opened(whole) as file:
            return dict.fromkeys(file.keys(), _WHOLE)
    if source.file(_INDEX) is None:
        if source.file(ADAPTER_CONFIG) is not None:
            raise InputError(
                f"{source.name} holds only an adapter: `ultrajax import` it with --base."
            )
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


def usual_name(name: str, tensors: Mapping[str, Tensor]) -> str:
    """Undoes other spellings: GPT-2's lacks its prefix, and Mamba's embedding its plural.

    Beside a vision tower, the text model's names have a further part.
    """
    name = name.replace("language_model.", "", 1)
    inner = re.sub(r"^model\.", "backbone.", name).replace(".embedding.", ".embeddings.")
    spellings = (name, f"transformer.{name}", inner)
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


def _checked_type(path: Path, name: str, entry: Any, tensor: Tensor) -> str:
    kind, types = str(entry.get_dtype()), _BYTES.get(tensor.dtype or "", _FLOATS)
    if kind not in types:
        raise InputError(f"{path}: {name} has type {kind}; only {', '.join(types)} are read.")
    if (found := tuple(entry.get_shape())) != (shape := tensor.shape):
        raise InputError(f"{path}: {name} has shape {found}, but config.json implies {shape}.")
    return kind


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="numpy", backend="pread") as file:
            yield file
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path} as safetensors: {error}") from error


def save_file(arrays: dict[str, np.ndarray], path: Path) -> None:
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise UltrajaxError(f"Cannot write {path.name}: {error}") from error
    path.chmod(usual_mode)  # the library leaves it private, which a server could not read
