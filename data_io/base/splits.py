"""The names that people give to splits."""

import re
from collections.abc import Collection, Iterable

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_SPELLINGS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
# Words that tell what a folder holds, and not which class.
_GENERIC = re.compile(
    r"(jpe?g|png)?(im(a?ge?)?|photo|pic(ture)?|frame|file|set|data(set)?|part|batch|label|mask"
    r"|annotation|split|fold(er)?|unlabell?ed)s?|jpe?g|png|raw|all|obj|batches"
)


def words_of(name: str) -> list[str]:
    """`trainImages_2` has `train` and `images`."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def telling_words(name: str) -> list[str]:
    """Those that name no split, and are not of the kind of `images` and `data`."""
    return [x for x in words_of(name) if x not in _SPELLINGS and not _GENERIC.fullmatch(x)]


def is_generic(name: str) -> bool:
    return bool(words_of(name)) and not telling_words(name)


def split_named(name: str) -> str | None:
    """The split that a whole name stands for, as in `Valid` or `train2017`."""
    return _SPELLINGS.get(re.sub(r"[-_ ]?\d*$", "", name.strip().lower()))


def split_within(name: str) -> str | None:
    """The split that a word of a name stands for, as in `flowers-train.tfrecord-00000`."""
    found = (_SPELLINGS.get(word) for word in reversed(re.findall(r"[a-z]+", name.lower())))
    return next((split for split in found if split), None)


def split_of_path(relative_path: str) -> str | None:
    """The nearest folder named for a split, or else a word of the file's name."""
    *folders, name = relative_path.split("/")
    return next(filter(None, map(split_named, reversed(folders))), None) or split_within(name)


def splits_of_siblings(names: Collection[str]) -> dict[str, str]:
    """Those of these folders that are splits: `val`, and `seg_train` beside `seg_test`."""
    exact = {name: split for name in names if (split := split_named(name))}
    worded = {n: split for n in names if (split := split_within(" ".join(words_of(n))))}
    alike = {name: split for name, split in worded.items() if name not in exact}
    if len({tuple(telling_words(name)) for name in worded}) > 1 or len(set(worded.values())) < 2:
        alike = {}
    return exact | alike


def splits_of_folders(folders: Iterable[str]) -> dict[str, str | None]:
    """By the nearest part of each relative path that is a split."""
    parts = {folder: folder.split("/") for folder in set(folders)}
    levels = range(max(map(len, parts.values()), default=0))
    named = [splits_of_siblings({x[n] for x in parts.values() if len(x) > n}) for n in levels]
    return {
        folder: next(
            (named[n][own[n]] for n in reversed(range(len(own))) if own[n] in named[n]), None
        )
        for folder, own in parts.items()
    }
