"""Another run's model, frozen, on the mesh of the model that learns from it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ultrajax.config import Config
from ultrajax.config.huggingface.reading import names_model
from ultrajax.config.inherited import run_around
from ultrajax.config.parallel_sizes import tensor_faults
from ultrajax.data.cache import digest
from ultrajax.data.tokenizers import Tokenizer, load_tokenizer
from ultrajax.engine.forward import Forward
from ultrajax.errors import InputError, UltrajaxError, failure
from ultrajax.inference.huggingface import as_run
from ultrajax.inference.loading import param_shapes, restore_params
from ultrajax.models.blueprint import Blueprint
from ultrajax.models.weights import Params
from ultrajax.parallel.process_group import ProcessGroup
from ultrajax.runs.layout import read_config, read_info, tokenizer_dir
from ultrajax.runs.lookup import find_checkpoint
from ultrajax.runs.manifest import read_manifest


class Teacher:
    params: Params  # once they are loaded

    def __init__(self, location: str, config: Config, student: Forward) -> None:
        """Reads only the run's config, once a Hub model is imported."""
        with _naming_the_key():
            self._path, self._is_imported = as_run(location), names_model(location)
            run = run_around(self._path) or find_checkpoint(self._path).run
            model, vocab_size = read_config(run).model, read_info(run)["vocab_size"]
            self.blueprint = Blueprint(model, vocab_size).for_inference()
            longest, known = config.training.longest_row(), self.blueprint.max_positions
            if known is not None and known < longest:
                raise InputError(f"it has {known} positions, and the rows have {longest} tokens.")
            tensor = config.parallel.tensor
            for fault in tensor_faults(model, tensor.size, tensor.partition):
                raise InputError(f"{fault}, in the teacher too.")
            partitioner = student.partitioner.without_pipeline(self.blueprint)
        mode = student.mode
        self.forward = Forward.for_inference(partitioner, mode.dtype, mode.deterministic)

    def shapes(self) -> dict[str, Any]:
        return param_shapes(self.forward.partitioner, self.forward.mode.dtype)

    def load(self, tokenizer: Tokenizer, process_group: ProcessGroup) -> str:
        """Returns a name for the weights, which does not change when they move."""
        with _naming_the_key(), contextlib.ExitStack() as locks:
            checkpoint = find_checkpoint(self._path, locks=locks)
            if len({*process_group.gather("teacher", checkpoint.step)}) > 1:
                raise UltrajaxError("it is still training; name one of its checkpoints.")
            if _vocabulary(load_tokenizer(tokenizer_dir(checkpoint.run))) != _vocabulary(tokenizer):
                raise InputError(
                    f"{checkpoint.run} has another tokenizer than this run, so its token ids mean "
                    "other things. For a new model, take the teacher's: dataset.tokenizer = "
                    f'{{type = "run", path = "{checkpoint.run}"}}.'
                )
            forward = self.forward
            self.params = restore_params(checkpoint, forward.partitioner, forward.mode.dtype)
            if self._is_imported:  # Each import writes other files, but its name tells the version.
                return checkpoint.run.name
            return f"step {checkpoint.step}, {digest(read_manifest(checkpoint.path).files)[:12]}"


def _vocabulary(tokenizer: Tokenizer) -> tuple[int, str]:
    """A base model and its chat model share it, though they end a text with other tokens."""
    return tokenizer.vocab_size, tokenizer.spell(range(tokenizer.vocab_size))


@contextlib.contextmanager
def _naming_the_key() -> Iterator[None]:
    try:
        yield
    except (UltrajaxError, OSError) as error:
        raise failure(f"training.task.teacher: {error}", error) from error
