"""The text file that belongs to each image: beside it, or at its place in a folder of labels."""

import collections
import itertools
import os
import re

from data_io.base.splits import telling_words, words_of
from data_io.formats.tree import Tree
from data_io.storage.text_files import read_start

_LABEL_FOLDER = re.compile(r"(yolo|txt|ann|annot)s?")
_FILES_TO_TRY = 100  # That are not empty.


def label_files(tree: Tree, box_line: re.Pattern[str]) -> dict[str, str]:
    """By image. Empty unless some of them have such a line, and are not captions, say."""
    texts, found = set(tree.ending(".txt")), {}
    by_place = collections.defaultdict(list)
    for path in sorted(texts):
        by_place[_place(tree, path)].append(path)
    stems = {place[-1] for place in by_place}
    for image in tree.images if texts else ():
        stem = image[: image.rfind(".")] if "." in os.path.basename(image) else image
        if stem[stem.rfind("/") + 1 :] not in stems:
            continue
        apart = re.sub(r"(.*)/(?:images|JPEGImages)/", r"\1/labels/", f"{stem}.txt", flags=re.I)
        alike = by_place.get(_place(tree, image), [])
        usual = [path for path in (apart, f"{stem}.txt") if path in texts]
        if usual or len(alike) == 1:
            found[image] = (usual or alike)[0]
    starts = filter(str.strip, map(read_start, found.values()))
    return found if any(map(box_line.search, itertools.islice(starts, _FILES_TO_TRY))) else {}


def _place(tree: Tree, path: str) -> tuple[str | None, ...]:
    """The same for `val/image/a.jpg` and `label/val/a.txt`."""
    *folders, name = tree.relative(path).split("/")
    telling = (
        x
        for x in folders
        if not words_of(x) or any(not _LABEL_FOLDER.fullmatch(w) for w in telling_words(x))
    )
    return tree.split_of(path), *telling, os.path.splitext(name)[0]
