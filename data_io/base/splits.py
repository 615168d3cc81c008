"""Recognising the train, validation and test splits in the names of files and folders."""

import re
from collections.abc import Collection, Iterable

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
SET_NAME = r"\w[\w-]*"  # That of one of several validation sets.

_SPLIT_BY_SPELLING = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
# Words that say what kind of files a folder holds, and so cannot be the name of a class.
_GENERIC_WORD = re.compile(
    r"(jpe?g|png)?(im(a?ge?)?|photo|pic(ture)?|frame|file|set|data(set)?|part|batch|label|mask"
    r"|annotation|split|fold(er)?|unlabell?ed)s?|jpe?g|png|raw|all|obj|batches"
)


def words_of(name: str) -> list[str]:
    """Returns a name's words in lower case: `train` and `images` for `trainImages_2`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W\d_]+", spaced.lower())


def distinctive_words(name: str) -> list[str]:
    """Returns a name's words, except those for splits and generic ones such as `images`."""
    return [
        word
        for word in words_of(name)
        if word not in _SPLIT_BY_SPELLING and not _GENERIC_WORD.fullmatch(word)
    ]


def is_generic(name: str) -> bool:
    """Returns whether a name has words and none is distinctive, as with `train_images`."""
    return bool(words_of(name)) and not distinctive_words(name)


def split_named(name: str) -> str | None:
    """Returns the split that a whole name stands for, as `Valid` and `train2017` do."""
    without_number = re.sub(r"[-_ ]?\d*$", "", name.strip().lower())
    return _SPLIT_BY_SPELLING.get(without_number)


def split_mentioned_in(name: str) -> str | None:
    """Returns the last split that a word of a name stands for, as in `flowers-train.tfrecord`."""
    for word in reversed(re.findall(r"[a-z]+", name.lower())):
        if word in _SPLIT_BY_SPELLING:
            return _SPLIT_BY_SPELLING[word]
    return None


def split_of_path(relative_path: str) -> str | None:
    """Returns a file's split, by the nearest folder that is named for one or else by its name."""
    *folders, file_name = relative_path.split("/")
    for folder in reversed(folders):
        if split := split_named(folder):
            return split
    return split_mentioned_in(file_name)


def splits_of_siblings(names: Collection[str]) -> dict[str, str]:
    """Returns the split of each of these sibling folders that is one.

    A name such as `val` is always a split. One that only mentions a split, such as `seg_train`,
    counts if a sibling mentions another split and they are otherwise alike, as `seg_test` is.
    """
    named = {}
    mentioned = {}
    for name in names:
        if split := split_named(name):
            named[name] = split
        if split := split_mentioned_in(" ".join(words_of(name))):
            mentioned[name] = split
    are_alike = len({tuple(distinctive_words(name)) for name in mentioned}) <= 1
    if are_alike and len(set(mentioned.values())) > 1:
        return named | {name: split for name, split in mentioned.items() if name not in named}
    return named


def splits_of_folders(folders: Iterable[str]) -> dict[str, str | None]:
    """Returns the split of each relative path, by its deepest component that is a split."""
    components = {folder: folder.split("/") for folder in set(folders)}
    splits: dict[str, str | None] = dict.fromkeys(components)
    for depth in range(max(map(len, components.values()), default=0)):
        name_at_depth = {
            folder: names[depth] for folder, names in components.items() if len(names) > depth
        }
        split_by_name = splits_of_siblings(set(name_at_depth.values()))
        for folder, name in name_at_depth.items():
            if name in split_by_name:
                splits[folder] = split_by_name[name]
    return splits
