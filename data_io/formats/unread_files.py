"""Tells whether a file that no reader used says something about the images.

Ignoring such a file could train on the wrong labels or splits, so the data is refused instead.
"""

import collections
import os
import re
from collections.abc import Iterable

from data_io.base.splits import split_mentioned_in
from data_io.formats.listing import Listing
from data_io.formats.tree import Tree, has_image_name, stem_of
from data_io.storage.text_files import read_start

_TEXT_EXTENSIONS = (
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
# Tables and annotations that Lockstep cannot look into, and so judges by name.
_BINARY_EXTENSIONS = (".mat", ".xlsx", ".xls", ".parquet")
_ANNOTATION_NAME = re.compile(r"label|annot|setid|split|train", re.I)
# A key that annotation formats use, or four numbers in a row.
_BOX_CONTENT = re.compile(
    r'bbox|bndbox|box2d|"(points|coordinates|regions|objects|shapes)"'
    r"|(\s-?[\d.]+,?){4}|(,-?[\d.]+){4}",
    re.I,
)
_DOCUMENT_NAME = re.compile(
    r"readme|licen[cs]e|credit|citation|attribution|submission|checksum|md5|sha\d", re.I
)
_WORD = re.compile(r"""[^\s,;|"'<>]+""")
_WORD_WITH_SPACES = re.compile(r"""[^\n\t,;|"'<>]+""")
_SPACE_AFTER_FILE = re.compile(r"(\.\w{3,4}) (?=[^.\n]*$)", re.M)
_CELL_SEPARATOR = re.compile(r"""[\t,;|"]+| +""")
_JSON_WORD = re.compile(r"[^][{}\s,:\"]+")
_FILES_TO_TRY = 20  # Of each kind.
_LINES_TO_TRY = 50
_CELLS_TO_TRY = 3


def is_document(path: str) -> bool:
    """Returns whether a file is named like a README, a licence, a list of checksums or the like."""
    return bool(_DOCUMENT_NAME.search(os.path.basename(path)))


def names_images(tree: Tree, path: str) -> bool:
    """Returns whether the start of a text file names the tree's images.

    A name with its extension counts anywhere. Without extensions, names must begin at least half
    of the lines, or be in a JSON file.
    """
    if is_document(path):
        return False
    text = read_start(path).replace("\\/", "/")
    words = _WORD.findall(text) + _WORD_WITH_SPACES.findall(_SPACE_AFTER_FILE.sub(r"\1\n", text))
    if any(has_image_name(word) and tree.has_image_called(word) for word in words):
        return True

    lines = [line for line in text.split("\n") if line.strip()][:_LINES_TO_TRY]
    naming_lines = sum(_begins_with_image(tree, line) for line in lines)
    if len(lines) > 1 and 2 * naming_lines >= len(lines):
        return True
    return path.lower().endswith(".json") and any(_is_image_stem(tree, word) for word in words)


def _begins_with_image(tree: Tree, line: str) -> bool:
    first, *others = _CELL_SEPARATOR.split(line.strip(' "'))[:_CELLS_TO_TRY]
    return tree.has_image_called(first) or any(_is_image_stem(tree, cell) for cell in others)


def _is_image_stem(tree: Tree, word: str) -> bool:
    # Outside a table's first column, a short number is far more often a label than a name.
    is_short_number = word.isdecimal() and len(word) <= 3
    return not is_short_number and tree.has_image_called(word)


def find_annotations(tree: Tree, paths: Iterable[str]) -> list[str]:
    """Returns a sample of the files that annotate an image or list several.

    Captions and notes do neither.
    """
    paths_by_kind = collections.defaultdict(list)
    for path in paths:
        if path.lower().endswith(_TEXT_EXTENSIONS + _BINARY_EXTENSIONS):
            extension = os.path.splitext(path)[1].lower()
            paths_by_kind[extension, _is_named_for_an_image(tree, path)].append(path)
    sample = [path for alike in paths_by_kind.values() for path in alike[:_FILES_TO_TRY]]
    return [path for path in sample if _is_annotation(tree, path)]


def _is_annotation(tree: Tree, path: str) -> bool:
    if path.lower().endswith(_BINARY_EXTENSIONS):
        return bool(_ANNOTATION_NAME.search(os.path.basename(path)))
    if _is_named_for_an_image(tree, path):
        return bool(_BOX_CONTENT.search(read_start(path)))
    return names_images(tree, path)


def find_empty_annotation(tree: Tree, paths: Iterable[str]) -> str | None:
    """Returns the first empty file whose name says that it annotates an image or a split."""
    for path in paths:
        if not path.lower().endswith((".json", ".xml", ".csv")):
            continue
        should_annotate = _is_named_for_an_image(tree, path) or split_mentioned_in(
            os.path.basename(path)
        )
        if should_annotate and os.path.getsize(path) == 0:
            return path
    return None


def find_redundant(tree: Tree, listing: Listing, paths: Iterable[str]) -> list[str]:
    """Returns the JSON files, named for a split, that hold only its image names and the classes."""
    redundant = []
    for path in paths:
        if not path.lower().endswith(".json"):
            continue
        split = split_mentioned_in(os.path.basename(path))
        if not split or _is_named_for_an_image(tree, path):
            continue
        words = {word.rpartition("/")[2] for word in _JSON_WORD.findall(read_start(path, size=-1))}
        known_words = set(listing.classes)
        for item in listing.items:
            if item.split == split:
                known_words.update([os.path.basename(item.name), stem_of(item.name)])
        if words and words <= known_words:
            redundant.append(path)
    return redundant


def _is_named_for_an_image(tree: Tree, path: str) -> bool:
    return tree.has_image_called(os.path.splitext(path)[0])
