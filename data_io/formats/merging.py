"""Joining annotation files that each describe many images. Some may restate others."""

from collections.abc import Mapping, Sequence

from data_io.base.console import say
from data_io.base.errors import UserError
from data_io.base.splits import TEST, TRAIN, VALIDATION, split_of_path
from data_io.formats.listing import Item
from data_io.formats.tree import Tree


def split_of_file(tree: Tree, path: str) -> str | None:
    return split_of_path(tree.relative(path)) or tree.split_of(path)


def merged(tree: Tree, parts: Mapping[str, Sequence[Item]]) -> list[Item]:
    """From the items of each file. Those that are named for a split have the first say."""
    if not tree.hints.infers_splits:
        return [item for own in parts.values() for item in own]
    order, items = [TRAIN, VALIDATION, TEST, None], list[Item]()
    first: dict[str, tuple[str, Item]] = {}
    for path in sorted(parts, key=lambda path: order.index(split_of_file(tree, path))):
        own = parts[path]
        if not (again := [item for item in own if item.path in first]):
            first |= {item.path: (path, item) for item in own}
            items += own
            continue
        other = first[again[0].path][0]
        if changed := [x for x in again if _meaning(x) != _meaning(first[x.path][1])]:
            raise _conflict(path, first[changed[0].path][0], changed[0], "give different labels to")
        is_copy = len(own) == len(parts[other]) or split_of_file(tree, path) is None
        if len(again) < len(own) or not is_copy:
            raise _conflict(path, other, again[0], f"share {len(again):,} images, such as")
        say(f"{path} only repeats what {other} and its fellows say, and is passed over.")
    return items


def _meaning(item: Item) -> object:
    return item.label, sorted((box.label, [round(x, 2) for x in box.edges]) for box in item.boxes)


def _conflict(path: str, other: str, item: Item, what: str) -> UserError:
    return UserError(
        f"{other} and {path} {what} {item.name}. Keep each image in one file, or choose the files "
        "with a glob."
    )
