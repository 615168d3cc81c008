"""Joins annotation files that each describe many images. One file may repeat another."""

from collections.abc import Mapping, Sequence

from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.base.splits import TEST, TRAIN, VALIDATION, split_of_path
from data_io.formats.listing import Item
from data_io.formats.tree import Tree

_PRECEDENCE = (TRAIN, VALIDATION, TEST, None)


def split_of_file(tree: Tree, path: str) -> str | None:
    """Returns the split that an annotation file, or one of its folders, is named for."""
    return split_of_path(tree.relative(path)) or tree.split_of(path)


def merge_items(tree: Tree, items_by_file: Mapping[str, Sequence[Item]]) -> list[Item]:
    """Returns the items of all files, passing over any file that only repeats others.

    Files that are named for a split take precedence over those that are not.

    Raises:
        UserError: If two files label an image differently, or overlap only in part.
    """
    if not tree.hints.infers_splits:  # Then no file's name gives it precedence over another.
        return [item for items in items_by_file.values() for item in items]

    merged: list[Item] = []
    item_by_image: dict[str, Item] = {}
    file_by_image: dict[str, str] = {}
    paths = sorted(items_by_file, key=lambda path: _PRECEDENCE.index(split_of_file(tree, path)))
    for path in paths:
        items = items_by_file[path]
        repeated = [item for item in items if item.path in item_by_image]
        if not repeated:
            merged += items
            for item in items:
                item_by_image[item.path] = item
                file_by_image[item.path] = path
            continue

        for item in repeated:
            if _labels_of(item) != _labels_of(item_by_image[item.path]):
                raise _conflict(file_by_image[item.path], path, "give different labels to", item)
        earlier = file_by_image[repeated[0].path]
        # A copy of one file, or a file of all splits together, is harmless.
        may_be_copy = len(items) == len(items_by_file[earlier]) or split_of_file(tree, path) is None
        if len(repeated) < len(items) or not may_be_copy:
            raise _conflict(earlier, path, f"share {len(repeated):,} images, such as", repeated[0])
        say(f"{path} only repeats what {earlier} and other files say, and is passed over.")
    return merged


def _labels_of(item: Item) -> object:
    """Returns an item's class and boxes in a form that ignores order and rounding."""
    boxes = [(box.label, [round(edge, 2) for edge in box.edges]) for box in item.boxes]
    return item.label, sorted(boxes)


def _conflict(earlier: str, later: str, problem: str, item: Item) -> UserError:
    return UserError(
        f"{earlier} and {later} {problem} {item.name}. Keep each image in one file, or choose the "
        "files with a glob."
    )
