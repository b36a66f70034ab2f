"""The files of a dataset repository on the Hugging Face Hub."""

import contextlib
import functools
import glob
import json
import logging
import os
from pathlib import Path
from typing import Any, BinaryIO

import fsspec
import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from ultrajax import remote
from ultrajax.config.dataset_sources import HuggingFaceConfig
from ultrajax.data.cache import digest, remembered_digest, save
from ultrajax.data.data_file import DataFile
from ultrajax.data.hub_splits import choose_splits, patterns_of, plain_folder
from ultrajax.data.named_splits import Splits
from ultrajax.errors import InputError, UltrajaxError
from ultrajax.parallel.process_group import ProcessGroup

logger = logging.getLogger(__name__)

Listing = dict[str, dict[str, tuple[str, int]]]  # pattern -> path -> the content's id and size

_STREAMED_FROM_BYTES = 10**9
_SAMPLED_FROM_BYTES = 1 << 26


class Repository:
    """One commit of a repository. If the Hub cannot be asked, it is the one last seen."""

    def __init__(
        self,
        config: HuggingFaceConfig,
        cache: Path,
        process_group: ProcessGroup,
        commits: dict[str, str],
    ) -> None:
        """Reads the commit that `commits` has for this revision, or else adds the newest."""
        self._config, self._cache = config, cache
        self._revision = config.revision or "main"
        key = f"{config.repo_id}@{self._revision}"
        self._revisions = [commits[key], self._revision] if key in commits else [self._revision]
        self._folder = cache / "huggingface" / f"datasets--{config.repo_id.replace('/', '--')}"
        token = (config.token.get_secret_value().strip() if config.token else "") or None
        if not all(v.isascii() and v.isprintable() for v in build_hf_headers(token=token).values()):
            raise InputError("The Hub token holds characters that no token has: copy it again.")
        endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
        self._api = huggingface_hub.HfApi(endpoint=endpoint, token=token)
        # With several workers it would spend a request on each folder.
        self._hub = huggingface_hub.HfFileSystem(
            endpoint=endpoint, token=token, max_workers=1, skip_instance_cache=True
        )
        # One process asks for all, which also keeps them on one commit.
        self._commit, listing = process_group.broadcast("listing", self._list)
        commits[key] = self._commit
        self._entries = {k: v for found in listing.values() for k, v in found.items()}

        paths = choose_splits(config, listing)
        size = sum(self._entries[path][1] for path in paths.train)
        large = size > _STREAMED_FROM_BYTES and config.max_records is None
        self.streaming = large if config.streaming is None else config.streaming
        self.files = Splits(*([*map(self._file, own)] for own in paths))
        found_validation = paths.validation and not config.validation_files
        self.has_named_splits = bool(paths.test or found_validation)

    def _list(self) -> tuple[str, Listing]:
        """The commit and its files."""
        config = self._config
        patterns = patterns_of(config)

        def note_of(revision: str) -> Path:
            return self._cache / "listings" / f"{digest(config.repo_id, revision, patterns)}.json"

        note = next(filter(Path.exists, map(note_of, self._revisions)), None)
        ref = self._folder / "refs" / self._revision
        commit = ref.read_text().strip() if ref.is_file() else self._revision
        cached = note is not None or (self._folder / "snapshots" / commit).is_dir()
        attempts = 1 if cached or constants.HF_HUB_OFFLINE else remote.FIRST_CONTACT_ATTEMPTS
        refusal = functools.partial(self._refusal, config.repo_id)
        try:
            answer = remote.retrying(lambda: self._ask(patterns), config.repo_id, refusal, attempts)
        except UltrajaxError as error:
            if not cached:
                raise
            logger.warning("%s Using the cache.", error)
            if note is not None:
                return tuple(json.loads(note.read_bytes()))
            return commit, {pattern: self._list_snapshot(commit, pattern) for pattern in patterns}
        for revision in {self._revisions[0], answer[0]}:
            save(note_of(revision), json.dumps(answer).encode())
        return answer

    def _ask(self, patterns: list[str]) -> tuple[str, Listing]:
        name = self._config.repo_id
        info_at = functools.partial(self._api.dataset_info, name, expand=["sha"], timeout=30)
        try:
            info = info_at(revision=self._revisions[0])
        except huggingface_hub.errors.RevisionNotFoundError:
            # Its history was squashed. A resume still refuses files that have changed.
            info = info_at(revision=self._revision)
        root = f"datasets/{name}@{info.sha}/"

        def listed(pattern: str) -> dict[str, tuple[str, int]]:
            found = _glob(self._hub, root, pattern)
            return {path: (entry["blob_id"], entry["size"]) for path, entry in found.items()}

        listing = {pattern: listed(pattern) for pattern in patterns}
        if unmatched := [pattern for pattern in patterns if not listing[pattern]]:
            listing[""] = listed(f"{plain_folder(unmatched[0])}*")  # for the error to show
        return str(info.sha), listing

    def _list_snapshot(self, commit: str, pattern: str) -> dict[str, tuple[str, int]]:
        snapshot = (self._folder / "snapshots" / commit).absolute()
        paths = _glob(fsspec.filesystem("file"), f"{snapshot}/", pattern)
        if not paths and not glob.has_magic(pattern):  # `max_records` may never reach it
            return {pattern: (digest(commit, pattern), 0)}
        return {
            path: (
                remembered_digest(snapshot / path, self._cache),
                (snapshot / path).stat().st_size,
            )
            for path in paths
        }

    def _file(self, path: str) -> DataFile:
        content, size = self._entries[path]
        name = f"{self._config.repo_id}/{path}"
        return DataFile(name, content, size, functools.partial(self._open, path, name, size))

    def _open(self, path: str, name: str, size: int) -> BinaryIO:
        local = self._folder / "snapshots" / self._commit / path
        if local.is_file():
            return local.open("rb")
        if constants.HF_HUB_OFFLINE:
            raise InputError(f"dataset: {name} is not in the cache, and HF_HUB_OFFLINE is set.")
        repository, refusal = self._config.repo_id, functools.partial(self._refusal, name)
        # A few records do not justify fetching all of a large file.
        if (size and self.streaming) or (self._config.max_records and size > _SAMPLED_FROM_BYTES):
            address = f"datasets/{repository}@{self._commit}/{path}"
            return remote.open_remote(self._hub, address, size, name, refusal)
        fetch = functools.partial(
            self._api.hf_hub_download,
            repository,
            path,
            repo_type="dataset",
            revision=self._commit,
            cache_dir=self._folder.parent,
        )
        return open(str(remote.retrying(fetch, name, refusal, remote.FIRST_CONTACT_ATTEMPTS)), "rb")

    def _refusal(self, name: str, error: Exception) -> UltrajaxError:
        if constants.HF_HUB_OFFLINE:
            return InputError(f"dataset: the Hub is not asked for {name}: HF_HUB_OFFLINE is set.")
        advice = f"Check the name, which is owner/dataset, and the revision ({self._revision})"
        if remote.status_of(error) in (401, 403):
            advice = (
                "Check the name. If the dataset is private or gated, ask for access on its page,"
                " and set HF_TOKEN to a token that may read it"
            )
        return remote.refusal_for(error, f"dataset: cannot get {name} from the Hub", advice)


def _glob(file_system: Any, root: str, pattern: str) -> dict[str, dict[str, Any]]:
    """The files that match, by their paths under `root`."""
    found = {}
    if glob.has_magic(pattern):
        found = file_system.glob(glob.escape(root) + pattern, detail=True, withdirs=False)
    if not found:
        with contextlib.suppress(FileNotFoundError):  # `glob` would take an outage for this too
            found = {root + pattern: file_system.info(root + pattern)}
    return {k.removeprefix(root): v for k, v in found.items() if v["type"] != "directory"}
