"""The files of a model, in a folder or on the Hub."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from ultrajax import remote
from ultrajax.errors import InputError, failure

CONFIG, GENERATION = "config.json", "generation_config.json"
DEFINITION, SETTINGS, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"  # PEFT's
ADAPTER_PREFIX = "base_model.model."  # of the names in its weights


class ModelFiles:
    """A folder or, if there is no such folder, a Hub model, whose files are fetched one by one.

    They all come from one revision: that of the Hub's cache, or else the newest.
    """

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        folder = Path(os.path.expanduser(name))
        self.folder = folder if self.name and folder.is_dir() else None
        self._revision: str | None = None
        if self.folder is None and (folder.exists() or self.name.startswith(("/", ".", "~"))):
            raise InputError(f"{self.name!r} is not a folder, nor the id of a Hub model.")

    def file(self, name: str) -> Path | None:
        """None if the model has no such file."""
        if self.folder is not None:
            return self.folder / name if (self.folder / name).is_file() else None
        self._revision = self._revision or _cached_revision(self.name)
        path = hub_model_file(self.name, name, self._revision)
        self._revision = self._revision or _cached_revision(self.name)  # A first download sets it.
        return path

    def has_adapter(self) -> bool:
        """Ask this first. For a cached Hub model only the cache answers, so it loads offline."""
        if self.folder is None and _is_cached(self.name, CONFIG):
            return _is_cached(self.name, ADAPTER_CONFIG)
        return self.file(ADAPTER_CONFIG) is not None

    def table(self, name: str) -> dict[str, Any]:
        """A JSON file's object; empty if there is no such file."""
        path = self.file(name)
        if path is None:
            return {}
        try:
            content = json.loads(path.read_bytes())
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg}).") from error
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not JSON: {error}.") from error
        except OSError as error:
            raise failure(f"Cannot read {path}: {error.strerror}.", error) from error
        if not isinstance(content, dict):
            raise InputError(f"{path} does not hold a JSON object.")
        return content


def _cached_revision(repository: str) -> str | None:
    """The commit that the Hub's cache takes for `main`. A download by commit does not move it."""
    import huggingface_hub

    with contextlib.suppress(FileNotFoundError, ValueError):  # not cached, or no id of the Hub's
        # No file is asked for, so a snapshot that lacks some will do.
        snapshot = huggingface_hub.snapshot_download(
            repository, local_files_only=True, ignore_patterns="*"
        )
        return Path(snapshot).name
    return None


def _is_cached(repository: str, name: str) -> bool:
    import huggingface_hub

    with contextlib.suppress(ValueError):  # no id of the Hub's, which the download explains
        return isinstance(huggingface_hub.try_to_load_from_cache(repository, name), str)
    return False


def hub_model_file(repository: str, name: str, revision: str | None = None) -> Path | None:
    """A file of a Hub model, from the Hub's cache if it is there. None if there is no such file."""
    import huggingface_hub

    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
        if cached is not None:  # a path, or the cache's note that there is no such file
            return Path(cached) if isinstance(cached, str) else None
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the client's errors share no base class
        message = f"cannot get {name} of {repository!r} from the Hugging Face Hub"
        if revision and isinstance(error, huggingface_hub.errors.RevisionNotFoundError):
            raise InputError(
                f"{message}: it no longer has the cached revision {revision}. "
                f"`hf download {repository} {CONFIG}` moves the cache on to the newest."
            ) from error
        if remote.status_of(error) == 404:
            return None
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            raise InputError(f"{message}: HF_HUB_OFFLINE is set.") from error
        advice = "Check the name; a private or gated model needs HF_TOKEN"
        raise remote.refusal_for(error, message, advice) from error


def valid_ids(entry: object, vocab_size: int) -> list[int]:
    """The ids of a config's entry that holds one, a list of them, or none."""
    values = entry if isinstance(entry, list) else [entry]
    return [value for value in values if isinstance(value, int) and 0 <= value < vocab_size]
