"""Telling whether a file that no reader explained says something about the images."""

import collections
import os
import re
from collections.abc import Iterable, Iterator

from data_io.base.splits import split_within
from data_io.formats.listing import Listing
from data_io.formats.tree import Tree, has_image_name
from data_io.storage.text_files import read_start, read_text

_TEXTS = (
    ".txt",
    ".csv",
    ".tsv",
    ".json",
    ".jsonl",
    ".ndjson",
    ".xml",
    ".lst",
    ".list",
    ".manifest",
    ".cat",
)
_UNREAD = (
    ".mat",
    ".xlsx",
    ".xls",
    ".parquet",
)  # Tables and annotations, which cannot be looked into.
_BOXES = re.compile(
    r"""bbox|bndbox|box2d|"(points|coordinates|regions|objects|shapes)"|(\s-?[\d.]+,?){4}|(,-?[\d.]+){4}""",
    re.I,
)
_DOCUMENTS = re.compile(
    r"readme|licen[cs]e|credit|citation|attribution|submission|checksum|md5|sha\d", re.I
)
_FILES_TO_TRY, _LINES_TO_TRY = 20, 50  # Of each kind of file, and of each file.


def is_document(path: str) -> bool:
    return bool(_DOCUMENTS.search(os.path.basename(path)))


def names_images(tree: Tree, path: str) -> bool:
    """With their extensions anywhere, or without them at the start of most lines."""
    if is_document(path):
        return False
    text = read_start(path).replace("\\/", "/")
    words = re.findall(r"""[^\s,;|"'<>]+""", text) + re.findall(r"""[^\n\t,;|"'<>]+""", text)
    if any(has_image_name(word) and tree.has_image_called(word) for word in words):
        return True
    rows = [re.split(r"""[\t,;|"]+| +""", x.strip(' "'))[:3] for x in text.split("\n") if x.strip()]
    rows = rows[:_LINES_TO_TRY]
    named = sum(any(_is_stem(tree, cell, nth) for nth, cell in enumerate(row)) for row in rows)
    return 2 * named >= len(rows) > 1 or (
        path.lower().endswith(".json") and any(_is_stem(tree, x, 1) for x in words)
    )


def _is_stem(tree: Tree, cell: str, column: int) -> bool:
    """Past the first column, a short number is far more often a label than a name."""
    return (column == 0 or not cell.isdecimal() or len(cell) > 3) and tree.has_image_called(cell)


def about_the_images(tree: Tree, paths: Iterable[str]) -> list[str]:
    """Some of those that annotate an image or list several. Captions and notes do neither."""
    kinds = collections.defaultdict(list)
    for path in (path for path in paths if path.lower().endswith(_TEXTS + _UNREAD)):
        kinds[os.path.splitext(path)[1].lower(), _is_beside_one(tree, path)].append(path)
    return [path for own in kinds.values() for path in own[:_FILES_TO_TRY] if _tells(tree, path)]


def emptied(tree: Tree, paths: Iterable[str]) -> Iterator[str]:
    """Those without content, whose names say that they annotate an image or a split."""
    for path in (path for path in paths if path.lower().endswith((".json", ".xml", ".csv"))):
        is_named = _is_beside_one(tree, path) or split_within(os.path.basename(path))
        if is_named and not os.path.getsize(path):
            yield path


def _is_beside_one(tree: Tree, path: str) -> bool:
    return tree.has_image_called(os.path.splitext(path)[0])


def _tells(tree: Tree, path: str) -> bool:
    if path.lower().endswith(_UNREAD):
        return bool(re.search(r"label|annot|setid|split|train", os.path.basename(path), re.I))
    return (
        bool(_BOXES.search(read_start(path)))
        if _is_beside_one(tree, path)
        else names_images(tree, path)
    )


def restating(tree: Tree, listing: Listing, paths: Iterable[str]) -> Iterator[str]:
    """Those that are named for a split, and hold only its images' names and the classes'."""
    for path in (path for path in paths if path.lower().endswith(".json")):
        if (split := split_within(os.path.basename(path))) and not _is_beside_one(tree, path):
            text = read_text(path)
            own = (item for item in listing.items if item.split == split)
            names = {form(os.path.basename(x.name)) for x in own for form in (str, _stem)}
            words = {word.rpartition("/")[2] for word in re.findall(r"[^][{}\s,:\"]+", text)}
            if words and words <= names | set(listing.classes):
                yield path


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]
