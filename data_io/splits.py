"""The names that people give to splits."""

import re

TRAIN, VALIDATION, TEST = "train", "validation", "test"
_SPELLINGS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}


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
