"""Finding a user's own data files."""

import glob
import itertools
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from ultrajax.config.inherited import RUN_FILES
from ultrajax.data.data_file import FORMATS, DataFile, format_of, local_file
from ultrajax.data.named_splits import Splits, by_split
from ultrajax.data.url_file import url_file
from ultrajax.errors import InputError
from ultrajax.loggers import run_threads

logger = logging.getLogger(__name__)

_NOT_DATA = ("readme", "license")


def find_files(
    locations: Sequence[str], kind: str | None, config_key: str, cache: Path, streaming: bool
) -> Splits[DataFile]:
    """The files that paths, folders, globs and URLs stand for, each once.

    A file that is named outright is trained on. One that a search finds goes by its name.
    """
    found: dict[str, tuple[Path | str, str]] = {}  # by absolute path or URL: it, and its split
    for location in locations:
        name = os.path.expanduser(location)
        if location.lower().startswith(("http://", "https://")):
            found[location] = location, "train"
        elif "://" in location:
            raise InputError(f"{config_key}: only http:// and https:// addresses can be read.")
        elif os.path.lexists(name) and not os.path.isdir(name):
            found[os.path.abspath(name)] = Path(name), "train"
        else:
            for path, split in _search(name, kind, config_key, cache):
                found.setdefault(os.path.abspath(path), (path, split))

    def identified(place: Path | str) -> DataFile:
        if isinstance(place, str):
            return url_file(place, config_key, cache, streaming)
        return local_file(place, config_key, cache)

    splits: Splits[DataFile] = Splits([], [], [])
    with run_threads(None, "ultrajax-files") as pool:  # each file is hashed whole, the first time
        files = pool.map(identified, [place for place, _ in found.values()])
        for file, (_, split) in zip(files, found.values(), strict=True):
            getattr(splits, split).append(file)
    return splits


def _search(name: str, kind: str | None, config_key: str, cache: Path) -> list[tuple[Path, str]]:
    """The files of a folder or a glob, each with its split."""
    is_folder = os.path.isdir(name)
    matches = [name] if is_folder else sorted(glob.glob(name, recursive=True))
    if not matches:
        raise InputError(f"{config_key}: no file matches {name} (from {Path.cwd()}).")
    paths = [
        found
        for path in map(Path, matches)
        for found in (_data_files_under(path, kind, cache) if path.is_dir() else [path])
    ]
    if not paths:
        extensions = ", ".join(extension for known in FORMATS.values() for extension in known)
        raise InputError(
            f"{config_key}: {name} holds no data file ({extensions}). If yours have another"
            " extension, set the format."
        )
    root = Path(
        *itertools.takewhile(lambda p: is_folder or not glob.has_magic(p), Path(name).parts)
    )
    inside = {path.relative_to(root).as_posix(): path for path in paths}
    splits = by_split(list(inside), name)
    split_of = {path: split for split, own in splits._asdict().items() for path in own}
    return [(path, split_of[relative]) for relative, path in inside.items()]


def _data_files_under(root: Path, kind: str | None, cache: Path) -> list[Path]:
    paths: list[Path] = []
    seen = {cache.resolve(), root.resolve()}  # links may lead in a circle
    for folder, subfolders, names in os.walk(root, followlinks=True):
        for name in sorted(subfolders):
            real = Path(folder, name).resolve()
            if name.startswith((".", "__")) or real in seen or _is_run(real):
                subfolders.remove(name)
            else:
                seen.add(real)
        subfolders.sort()
        paths += [Path(folder, name) for name in names if not name.startswith(".")]
    data = [path for path in paths if path.stem.lower() not in _NOT_DATA]
    if kind is None:
        data = [path for path in data if format_of(path.name)]
    else:
        data = [path for path in data if format_of(path.name) == kind] or data
    if others := sorted(set(paths) - set(data)):
        logger.info("Leaving out %d files of %s, such as %s", len(others), root, others[0].name)
    return sorted(data, key=Path.as_posix)


def _is_run(folder: Path) -> bool:
    """A run that is written beside its data must not become data when it is resumed."""
    return all(os.path.isfile(folder / name) for name in RUN_FILES)
