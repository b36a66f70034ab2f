"""From a source's keys to its files. Each is named cheaply, and read only if tokens are missing."""

import dataclasses
import inspect
import logging
import os
import sysconfig
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from ultrajax import registry
from ultrajax.config.dataset import document_unit
from ultrajax.config.dataset_sources import (
    SHAKESPEARE_URL,
    CustomConfig,
    HubPresetConfig,
    HuggingFaceConfig,
    LocalTextConfig,
    NamedCorpusConfig,
    PluginConfig,
    PythonStdlibConfig,
    RecordsConfig,
    ShakespeareConfig,
    SourceConfig,
)
from ultrajax.config.tokenizer import TokenizerConfig
from ultrajax.data.cache import digest, file_digest
from ultrajax.data.chat.records import Conversations
from ultrajax.data.chat.task_records import Preferences, Prompts
from ultrajax.data.data_file import DataFile, format_of, local_file
from ultrajax.data.documents import Piece, Pieces, Source, SourceFile
from ultrajax.data.files import find_files
from ultrajax.data.hub_corpora import spelled_out
from ultrajax.data.named_splits import Splits
from ultrajax.data.records.reading import read_as, read_items
from ultrajax.data.records.rendering import Rendering, choose_rendering
from ultrajax.data.store_part import TokenCache
from ultrajax.data.text_files import read_text
from ultrajax.data.url_file import download, url_file
from ultrajax.errors import InputError
from ultrajax.urls import REDACTED, redact_url

logger = logging.getLogger(__name__)

_NOT_STDLIB = {"site-packages", "dist-packages", "__pycache__"}
_TASK_RECORDS = {"dpo": Preferences, "grpo": Prompts}
_NAMED_SPLITS = "files that are named for validation or test are no longer trained on"


def open_source(
    config: SourceConfig,
    tokenizer: TokenizerConfig,
    cache: TokenCache,
    table: str,
    records: Any = None,
    task: str = "next_token",
) -> Source | None:
    """None for a source that makes its own tokens. `table` is the config table, for messages.

    `records` stand in for the files of a `custom` source. The `task` decides what a record holds.
    """
    match config:
        case PythonStdlibConfig():
            return _python_files(config, Path(sysconfig.get_path("stdlib")))
        case ShakespeareConfig():
            return _text_file(
                config, _shakespeare(config.url, cache.folder, f"{table}.url"), "file"
            )
        case LocalTextConfig():
            if "://" in config.path:
                raise InputError(f'{table}.path is a URL, which needs {table}.type = "custom".')
            file = local_file(Path(os.path.expanduser(config.path)), f"{table}.path", cache.folder)
            return _text_file(config, file, document_unit(config, tokenizer))
        case CustomConfig() if records is not None:
            return _in_memory(config, records, "data", task)
        case CustomConfig():
            return _custom(config, document_unit(config, tokenizer), cache.folder, table, task)
        case PluginConfig():
            return _in_memory(config, _plugin_records(config, table), config.name, task)
        case HuggingFaceConfig():
            return _hub(config, cache, as_lines=True, task=task)
        case HubPresetConfig() | NamedCorpusConfig():
            source = _hub(spelled_out(config), cache, isinstance(config, HubPresetConfig), task)
            if config.type == "nemotron_climb_mix":
                return dataclasses.replace(source, correction="the whole corpus is read")
            return source
    return None


def _rendering(config: RecordsConfig, task: str, final_newline: bool) -> Rendering:
    if task in _TASK_RECORDS:
        return _TASK_RECORDS[task](config.chat, config.chat_fields if config.chat else None)
    if config.chat:
        return Conversations(config.chat_fields)
    return choose_rendering(config, final_newline)


def _of_records(
    config: RecordsConfig, task: str, name: str, files: Splits[SourceFile], **fields: Any
) -> Source:
    """A chat source leaves the end of each document to its template, and so does a task."""
    if config.chat:
        fields |= {"long_conversations": config.long_conversations}
        fields |= {"correction": "conversations are read in full"}
    fields |= {"max_records": config.max_records, "skip_bad_records": config.skip_bad_records}
    appends = config.append_eos and not config.chat and task not in _TASK_RECORDS
    return Source(name, *files, append_eos=appends, holds_pairs=task == "dpo", **fields)


def _shakespeare(url: str, cache: Path, key: str) -> DataFile:
    if url.lower().startswith("file:"):
        path = Path(urllib.request.url2pathname(urllib.parse.urlsplit(url).path))
        return local_file(path, key, cache)
    if redact_url(url) != url or REDACTED in url:
        return url_file(url, key, cache, streaming=False)
    suffix = "" if url == SHAKESPEARE_URL else f"-{digest(url)}"
    path = cache / f"tinyshakespeare{suffix}.txt"
    if not path.exists():
        download(url, path, key)
    return local_file(path, key, cache)


def _text_file(config: SourceConfig, file: DataFile, documents: str) -> Source:
    files = [read_as(file, "text", None, documents, config.encoding)]
    if documents == "file":
        return Source(file.name, files)
    return Source(
        file.name,
        files,
        append_eos=config.append_eos,
        max_records=config.max_records,
        skip_bad_records=config.skip_bad_records,
        split_by_documents=True,
    )


def _in_memory(config: RecordsConfig, records: Any, name: str, task: str) -> Source:
    file = read_items(records, name, _rendering(config, task, final_newline=False))
    return _of_records(config, task, name, Splits([file], [], []), streaming=bool(config.streaming))


def _plugin_records(config: PluginConfig, table: str) -> Any:
    function = registry.lookup("source", config.name)
    try:
        inspect.signature(function).bind(**config.options)
    except TypeError as error:
        raise InputError(
            f"{table}.options do not fit the source {config.name!r}: {error}."
        ) from error
    return function(**config.options)


def _custom(config: CustomConfig, documents: str, cache: Path, table: str, task: str) -> Source:
    if config.path is None:
        raise InputError(
            f"{table}.path is required, unless ultrajax.train is given `data`. A run that was made"
            " with `data` needs it again."
        )
    locations = [config.path] if isinstance(config.path, str) else config.path
    chosen = "jsonl" if config.format == "json" else config.format
    streaming = bool(config.streaming)
    rendering = _rendering(config, task, final_newline=False)
    is_plain = config.template is None and config.sequence_field is None

    def read(file: DataFile) -> SourceFile:
        kind = chosen or format_of(file.name)
        if kind is None:
            raise InputError(
                f"{table}.path: the extension of {file.name} does not tell its format. Set"
                f' {table}.format to "jsonl", "json", "parquet", "csv", "tsv" or "text".'
            )
        if kind == "text" and config.chat:
            raise InputError(f"{table}.chat needs records, but {file.name} is plain text.")
        if kind == "text" and task in _TASK_RECORDS:
            raise InputError(f'The task "{task}" needs records, but {file.name} is plain text.')
        if kind == "text" and documents == "file" and not is_plain:
            raise InputError(
                f"{table}: {file.name} is one continuous text, which has no fields. Set"
                f' {table}.documents to "line" or "paragraph", or leave the file out.'
            )
        own = None if kind == "text" and is_plain else rendering
        return read_as(file, kind, own, documents, config.encoding)

    found = find_files(locations, chosen, f"{table}.path", cache, streaming)
    if not found.train:  # those are what was asked for
        found = Splits(found.validation + found.test, [], [])
    files = Splits(*([*map(read, own)] for own in found))
    kinds = {chosen or format_of(file.name) for own in found for file in own}
    if config.documents and "text" not in kinds:
        logger.warning("%s.documents has no effect: no file is plain text.", table)
    if config.text_fields != ("text",) and kinds == {"text"} and is_plain:
        logger.warning("%s.text_fields has no effect: every file is plain text.", table)
    more = len(files.train) - 1
    name = files.train[0].name + (f" and {more} more" if more else "")
    correction = _NAMED_SPLITS if files.validation or files.test else None
    return _of_records(config, task, name, files, streaming=streaming, correction=correction)


def _hub(config: HuggingFaceConfig, cache: TokenCache, as_lines: bool, task: str) -> Source:
    """`as_lines`: records end in a line break, and one of a single token is dropped."""
    from ultrajax.data.hub import Repository  # the Hub's client is slow to import

    repository = Repository(config, cache.folder, cache.process_group, cache.hub_commits)
    rendering = _rendering(config, task, final_newline=as_lines)
    files = Splits(
        *(
            [
                read_as(file, config.format, rendering, "untrimmed line", config.encoding)
                for file in own
            ]
            for own in repository.files
        )
    )
    return _of_records(
        config,
        task,
        config.repo_id,
        files,
        min_tokens=2 if as_lines else 1,
        streaming=repository.streaming and bool(files.train),
        correction=_NAMED_SPLITS if repository.has_named_splits else None,
    )


def _python_files(config: PythonStdlibConfig, root: Path) -> Source:
    paths: list[Path] = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = set(subfolders) - _NOT_STDLIB
        paths += [Path(folder, name) for name in names if name.endswith(".py")]
    paths = sorted((p for p in paths if p.is_file() and os.access(p, os.R_OK)), key=Path.as_posix)

    def pieces(skip: int) -> Pieces:
        for path in paths[skip:]:
            try:
                text = read_text(path, "utf-8")
            except InputError:  # Python's own tests include files in other encodings
                text = ""
            yield Piece(text, f"{path}, line", 1, verbatim=True)

    key = digest("python_stdlib", [*map(file_digest, paths)])
    return Source(
        str(root),
        [SourceFile(str(root), key, 0, pieces, key)],
        append_eos=config.append_eos,
        max_records=config.max_records,
        split_by_documents=True,
    )
