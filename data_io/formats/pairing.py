"""Pairs each image with its text file of labels: beside it, or in a parallel folder."""

import collections
import itertools
import os
import re
from collections.abc import Iterable

from data_io.base.splits import distinctive_words, words_of
from data_io.formats.tree import Tree
from data_io.storage.text_files import read_start

_LABEL_FOLDER_WORD = re.compile(r"(yolo|txt|ann|annot)s?")
_FILES_TO_TRY = 100  # Empty files do not count.


def find_label_files(tree: Tree, box_line: re.Pattern[str]) -> dict[str, str]:
    """Returns each image's label file.

    The result is empty unless some file has a line that matches `box_line`, since text files
    beside images may also be captions or labels in another format.
    """
    text_files = set(tree.files_ending(".txt"))
    if not text_files:
        return {}
    files_by_key = collections.defaultdict(list)
    for path in sorted(text_files):
        files_by_key[_pairing_key(tree, path)].append(path)
    stems = {key[-1] for key in files_by_key}

    label_by_image = {}
    for image in tree.images:
        base = image.rpartition(".")[0] if "." in os.path.basename(image) else image
        if base.rpartition("/")[2] not in stems:
            continue
        beside = f"{base}.txt"
        under_labels = re.sub(r"(.*)/(?:images|JPEGImages)/", r"\1/labels/", beside, flags=re.I)
        with_same_key = files_by_key.get(_pairing_key(tree, image), [])
        if under_labels in text_files:
            label_by_image[image] = under_labels
        elif beside in text_files:
            label_by_image[image] = beside
        elif len(with_same_key) == 1:
            label_by_image[image] = with_same_key[0]
    return label_by_image if _any_has_line(label_by_image.values(), box_line) else {}


def _any_has_line(paths: Iterable[str], line: re.Pattern[str]) -> bool:
    texts = (text for text in map(read_start, paths) if text.strip())
    return any(line.search(text) for text in itertools.islice(texts, _FILES_TO_TRY))


def _pairing_key(tree: Tree, path: str) -> tuple[str | None, ...]:
    """Returns a key that is equal for `val/image/a.jpg` and `label/val/a.txt`."""
    *folders, name = tree.relative(path).split("/")
    distinctive = [folder for folder in folders if _is_distinctive(folder)]
    return tree.split_of(path), *distinctive, os.path.splitext(name)[0]


def _is_distinctive(folder: str) -> bool:
    """Returns whether a folder's name says more than a split, "images" or "labels"."""
    if not words_of(folder):
        return True
    return not all(_LABEL_FOLDER_WORD.fullmatch(word) for word in distinctive_words(folder))
