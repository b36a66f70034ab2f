"""Which files of a Hub repository are trained on, validated on and left out."""

import glob
import itertools
from collections.abc import Collection, Mapping

from ultrajax.config.dataset_sources import HuggingFaceConfig
from ultrajax.data.data_file import format_of
from ultrajax.data.named_splits import Splits, by_split
from ultrajax.errors import InputError

_EVERYTHING = "**"


def patterns_of(config: HuggingFaceConfig) -> list[str]:
    """What `choose_splits` needs listed."""
    discovers = config.auto_discover_train_files and not config.train_files
    return [*config.train_files, *config.validation_files, *[_EVERYTHING] * discovers]


def choose_splits(config: HuggingFaceConfig, listing: Mapping[str, Collection[str]]) -> Splits[str]:
    """A file that is named outright is trained on. One that a search finds goes by its name."""
    seen = sorted({path for paths in listing.values() for path in paths})
    for pattern in (*config.validation_files, *config.train_files):
        if not listing[pattern]:
            raise _no_match(config, f"file that matches {pattern}", seen)
    validation = [path for each in config.validation_files for path in sorted(listing[each])]

    def searched(pattern: str, paths: Collection[str]) -> Splits[str]:
        root = plain_folder(pattern)
        inside = [path.removeprefix(root) for path in sorted({*paths} - {*validation})]
        return Splits(*([root + path for path in own] for own in by_split(inside, config.repo_id)))

    splits: Splits[str] = Splits([], [], [])
    for pattern in config.train_files:
        if [*listing[pattern]] == [pattern]:
            found = Splits([pattern], [], [])
        elif not (found := searched(pattern, listing[pattern])).train:  # the pattern asks for them
            found = Splits(found.validation + found.test, [], [])
        splits = Splits(*(a + b for a, b in zip(splits, found, strict=True)))
    if config.auto_discover_train_files and not config.train_files:
        paths = [p for p in seen if format_of(p) == config.format and not p.lower().endswith(".md")]
        splits = searched(_EVERYTHING, paths)
        usual = [path for path in splits.train if "train" in path or "/default/" in path]
        splits = splits._replace(train=usual or splits.train)
    if not splits.train and not config.lacks_training_files():
        raise _no_match(config, f"{config.format} file to train on, going by their names", seen)
    train = dict.fromkeys(splits.train)
    validation = validation or [path for path in splits.validation if path not in train]
    test = [path for path in splits.test if path not in train]
    return Splits(*(list(dict.fromkeys(own)) for own in (train, validation, test)))


def plain_folder(pattern: str) -> str:
    """The folders of a pattern before its first wildcard, with a final slash."""
    plain = itertools.takewhile(lambda name: not glob.has_magic(name), pattern.split("/")[:-1])
    return "".join(f"{name}/" for name in plain)


def _no_match(config: HuggingFaceConfig, wanted: str, seen: list[str]) -> InputError:
    return InputError(
        f"dataset: {config.repo_id} ({config.revision or 'main'}) has no {wanted}. Check the"
        " subset, or the format and train_files"
        + (f"; it has {', '.join(seen[:8])}." if seen else ".")
    )
