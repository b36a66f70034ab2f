"""How much host memory do import and export take, beside the largest shard? It needs Linux.

The model has Llama 3.2 1B's width and vocabulary, and random weights in bfloat16. Each conversion
runs in a process of its own, and the same conversion of a tiny model gives the constant.
"""

import argparse
import contextlib
import json
import multiprocessing
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from ultrajax.inference.huggingface import export_model, import_model, weight_files
from ultrajax.inference.huggingface.layouts import layout_for_import
from ultrajax.runs.checkpoints import Checkpoints, restore, stored_shapes
from ultrajax.runs.lookup import find_checkpoint

MIB = 2**20
ALLOWED_SHARDS = 1.5
LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "tie_word_embeddings": True}
LARGE = LLAMA | {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
TINY = LLAMA | {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}


def peaks(settings: dict, shard_bytes: int, folder: Path) -> Iterator[tuple[str, int]]:
    """Each conversion's most resident bytes."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    _peak(_write_model, folder, shard_bytes)
    yield "import", _peak(_import, folder, shard_bytes)
    _peak(_save_as_training_does, folder, shard_bytes)
    yield "export", _peak(_export, folder, shard_bytes)


def _write_model(folder: Path) -> None:
    layout = layout_for_import(json.loads((folder / "config.json").read_text()), "")
    noise = np.random.default_rng(0).standard_normal(2**18).astype(jnp.bfloat16)

    def weight(name: str) -> np.ndarray:
        shape = layout.blueprint.weights[name].shape
        return np.broadcast_to(noise[: shape[-1]], shape)

    weight_files.write_weights(folder, layout.tensors, weight, "bfloat16")


def _import(folder: Path) -> None:
    import_model(folder, folder / "run")


def _save_as_training_does(folder: Path) -> None:
    imported = find_checkpoint(folder / "run")
    like = {name: one.update(dtype=jnp.float32) for name, one in stored_shapes(imported).items()}
    with contextlib.closing(Checkpoints(epath.Path(folder / "run/checkpoint"), keep=1)) as saver:
        saver.save(1, restore(imported, like), {})


def _export(folder: Path) -> None:
    export_model(folder / "run", folder / "exported", dtype="bfloat16")


def _peak(work: Callable[[Path], None], folder: Path, shard_bytes: int) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_in_child, work, folder, shard_bytes).result()


def _in_child(work: Callable[[Path], None], folder: Path, shard_bytes: int) -> int:
    jax.config.update("jax_platforms", "cpu")
    weight_files.SHARD_BYTES = shard_bytes
    work(folder)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.conversion", description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--shard_mib", type=int, default=512)
    options = parser.parse_args(argv)
    depth, limit = {"num_hidden_layers": options.layers}, options.shard_mib * MIB
    holds = True
    with tempfile.TemporaryDirectory() as folder:
        constants = dict(peaks(TINY | depth, limit, Path(folder, "tiny")))
        for name, peak in peaks(LARGE | depth, limit, Path(folder, "large")):
            shards = [path.stat().st_size for path in Path(folder, "large").glob("*.safetensors")]
            sizes = {"model": sum(shards), "shard": max(shards), "peak": peak}
            sizes["constant"] = constants[name]
            ratio = (peak - constants[name]) / max(shards)
            figures = {f"{key}_mib": size // MIB for key, size in sizes.items()}
            print(
                json.dumps({"conversion": name, **figures, "shards": round(ratio, 2)}), flush=True
            )
            holds &= ratio < ALLOWED_SHARDS
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
