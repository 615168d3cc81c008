"""The layout of loose images. It must be the only one that fits, and leave no labels unread."""

import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Sequence

from data_io.base.console import say
from data_io.base.errors import BadExample, Faults, UserError, abridged
from data_io.base.splits import TEST, TRAIN, split_named
from data_io.formats import boxes, folders, split_lists, unread_files
from data_io.formats.detection import coco, cvat, kitti, labelme, voc, yolo
from data_io.formats.image_lists import columns, json_rows, lists
from data_io.formats.image_lists.table import PATH_HEADERS, Table, read_table
from data_io.formats.listing import Item, Listing
from data_io.formats.segmentation import mask_files
from data_io.formats.tree import Tree
from data_io.hints import Layout, accepting_doubts

TITLES: dict[Layout, str] = {
    "tfrecords": "TFRecords",
    "arrays": "NumPy arrays",
    "coco": "COCO annotations",
    "voc": "Pascal VOC annotations",
    "cvat": "CVAT annotations",
    "labelme": "LabelMe annotations",
    "yolo": "YOLO labels",
    "kitti": "KITTI labels",
    "table": "a table of images",
    "folders": "a folder for each class",
    "masks": "images and their masks",
    "text": "lines of text",
    "columns": "a table",
}
Claims = dict[Layout, list[str]]  # The files for which each layout fits.
_MOST_TABLES = 50
_FEWEST_ASTRAY = 3  # Fewer boxes that overrun their images show no pattern.
_LIKE_A_LABEL = re.compile(r"label|class|categ|diagnos|^dx$|target|species|breed|defect")


def claims(tree: Tree) -> Claims:
    """In the order that `Hints.takes_first_layout` goes by."""
    found: Claims = {
        "coco": coco.annotation_files(tree),
        "voc": voc.annotation_files(tree),
        "yolo": list(yolo.label_files(tree).values()) or _yolo_configs(tree),
        "kitti": list(kitti.label_files(tree).values()),
        "cvat": cvat.annotation_files(tree),
        "labelme": labelme.annotation_files(tree),
    }
    taken = {path for paths in found.values() for path in paths}
    found["table"] = _tables(tree, taken, is_alone=not taken)
    return {layout: paths for layout, paths in found.items() if paths}


def _yolo_configs(tree: Tree) -> list[str]:
    """Those that lead to data elsewhere."""
    return [] if tree.images else yolo.configs(tree)


def _tables(tree: Tree, taken: set[str], is_alone: bool) -> list[str]:
    """Those that name the images, and may label them."""
    texts = [x for x in tree.ending(".txt") if x not in taken and "imagesets/" not in x.lower()]
    paths = [*tree.ending(*lists.EXTENSIONS)[:_MOST_TABLES], *texts[:_MOST_TABLES]]
    paths += [x for x in tree.ending(*json_rows.EXTENSIONS)[:_MOST_TABLES] if x not in taken]
    found = []
    for path in (
        x for x in paths if not tree.has_image_called(os.path.splitext(x)[0]) or x.endswith(".csv")
    ):
        if unread_files.names_images(tree, path):
            with contextlib.suppress(UserError):  # It is then a leftover.
                table = read_table(path)
                found += [path] * (is_alone or _has_labels(table))
    return found


def _has_labels(table: Table) -> bool:
    left = columns.unclaimed(table)
    is_plain = (
        table.column(columns.MASK_HEADERS) is not None
        or len(left) == 1
        or columns.are_one_hot(table, left)
        or columns.box_columns(table)
    )
    return bool(is_plain) or any(map(_LIKE_A_LABEL.search, table.header))


def class_folders(tree: Tree) -> Listing | None:
    """If the folders can be read as classes, with no doubt."""
    with contextlib.suppress(UserError):
        listing = folders.read(tree)
        return None if len(listing.classes) < 2 or folders.doubt(listing) else listing
    return None


def two_fit(tree: Tree, found: Claims) -> UserError:
    ways = (
        f"--layout={x}, for {TITLES[x]}: {abridged(map(tree.relative, found[x]), 3)}" for x in found
    )
    return UserError(
        "\n  ".join([f"{tree.root} can be read in more than one way. Pass one of:", *ways])
    )


def read_folder(tree: Tree, found: Claims, faults: Faults) -> tuple[Layout, Listing]:
    hints, layout, listing = tree.hints, tree.hints.layout, None
    if layout is None and len(found) > 1 and not hints.takes_first_layout:
        raise two_fit(tree, found)
    if layout is None:
        layout = next(iter(found), "folders")
        if layout == "table" and hints.takes_first_layout:
            layout = "table" if len(set(map(os.path.dirname, tree.images))) == 1 else "folders"
        elif layout == "table" and (listing := class_folders(tree)):
            layout, listing = "folders", _with_tables(tree, listing, found["table"])
    if listing is None:
        listing = _read_or_explain(tree, layout, found.get(layout, []), faults)
    if hints.takes_first_layout:
        return layout, listing
    if named := split_lists.among(tree, _unread(tree, listing)):
        gathered = Faults(skip=True)
        split_lists.apply(tree, listing, named, gathered)
        faults.add_all(gathered.found, len(listing.items), "lists of each split's images")
    split_lists.apply_flags(tree, listing, _unread(tree, listing))
    listing.described_by += unread_files.restating(tree, listing, _unread(tree, listing))
    if layout == "table" and not listing.unlabelled:
        listing.unlabelled = _unnamed_test_images(tree, listing)
    if not hints.is_settled:
        _refuse_doubts(tree, layout, listing)
        if listing.has_boxes and (item := _at_odds_with_its_folder(listing)):
            raise two_fit(tree, {layout: found[layout], "folders": [item.path]})
    return layout, listing


def read_masks(tree: Tree, masks: dict[str, str], faults: Faults) -> Listing:
    """Unless only the masks are wanted, the images keep the classes of any folders."""
    listing = mask_files.read(tree, masks, gathered := Faults(skip=True))
    faults.add_all(gathered.found, len(listing.items), TITLES["masks"])
    if not tree.hints.masks and (filed := class_folders(tree)):
        labels = {item.path: item.label for item in filed.items}
        if all(item.path in labels for item in listing.items):
            listing.items = [item._replace(label=labels[item.path]) for item in listing.items]
            listing.classes = filed.classes
    return listing


def _unnamed_test_images(tree: Tree, listing: Listing) -> list[Item]:
    """As in Kaggle's folders, whose tables name only the images to train on."""
    if any(item.split == TEST for item in listing.items):
        return []
    named = {item.path for item in listing.items}.union(*listing.left_out.values())
    spare = (path for path in tree.images if path not in named and tree.split_of(path) == TEST)
    return [Item(path, tree.relative(path), TEST) for path in spare]


def _at_odds_with_its_folder(listing: Listing) -> Item | None:
    """If over a tenth of the images in a folder named for a class have no box of that class."""
    classes = set(listing.classes)
    named = ((item, classes.intersection(item.name.split("/")[:-1])) for item in listing.items)
    filed = [(item, own) for item, own in named if own and item.boxes]
    odd = [item for item, own in filed if own.isdisjoint(box.label for box in item.boxes)]
    return odd[0] if 10 * len(odd) > len(filed) else None


def _read_or_explain(tree: Tree, layout: Layout, paths: Sequence[str], faults: Faults) -> Listing:
    try:
        return read(tree, layout, paths, faults)
    except UserError:
        if layout == "folders" and (unread := unread_files.about_the_images(tree, tree.others)):
            raise _not_understood(tree, unread, "") from None
        raise


def read(tree: Tree, layout: Layout, paths: Sequence[str], faults: Faults) -> Listing:
    gathered = Faults(skip=True)
    if layout == "folders":
        listing = folders.read(tree)
    elif layout == "table":
        listing = lists.read_all(tree, list(map(read_table, paths)), gathered)
    elif layout == "yolo":
        listing = yolo.read(
            tree, gathered, next((x for x in paths if not x.endswith(".txt")), None)
        )
    elif layout in ("voc", "kitti"):
        listing = (voc if layout == "voc" else kitti).read(tree, gathered)
    else:
        listing = {"coco": coco, "cvat": cvat, "labelme": labelme}[layout].read(
            tree, paths, gathered
        )
    # Images with no objects show nothing about whether the format was understood.
    is_understood = not listing.has_boxes or any(item.boxes for item in listing.items)
    is_elsewhere = gathered.found and all(" is not below " in fault for fault in gathered.found)
    if is_elsewhere and not listing.items:
        raise UserError(f"{gathered.found[0]}, nor is any other. Give their folder with --images.")
    faults.add_all(gathered.found, len(listing.items) * is_understood, TITLES[layout])
    if listing.has_boxes:
        _check_boxes(tree, layout, listing)
    return dataclasses.replace(listing, hints=tree.hints)


def _check_boxes(tree: Tree, layout: Layout, listing: Listing) -> None:
    edges = (max(box.edges) for item in listing.items for box in item.boxes)
    if (
        (largest := max(edges, default=None)) is None
        and not tree.hints.is_settled
        and not tree.hints.is_other_data
    ):
        raise UserError(
            f"{tree.root} was read as {TITLES[layout]}, and has no box at all. Check that the "
            "annotations were exported with their objects."
        )
    # No real box lies within the first pixel, so such edges are fractions.
    if largest is not None and largest < 1.5 and (layout == "table" or tree.hints.cross_checks):
        listing.in_fractions = True
    if not tree.hints.is_settled:
        astray, sampled = boxes.outside_their_images(listing)
        if len(astray) >= _FEWEST_ASTRAY and 3 * len(astray) > sampled:
            tree.hints.refuse_unless_settled(
                f"{astray[0].where}: the box overruns its image, as {len(astray):,} of "
                f"{sampled:,} sampled boxes do, and would be clipped",
                "Check that corners are not given as sizes, and that the images were not resized",
                layout,
            )


def _with_tables(tree: Tree, listing: Listing, paths: Sequence[str]) -> Listing:
    """Class folders with tables of the same images, which must agree, and may add the splits."""
    listing.hints = tree.hints
    tables = []
    for table in map(read_table, paths):
        if _has_labels(table):
            tables.append(table)
        else:
            _require_same_splits(tree, listing, table)
            say(f"{table.path} has no column of labels. The folders are the classes.")
    listing.described_by += paths
    if not tables:
        return listing
    both: Claims = {"folders": [listing.items[0].path], "table": [table.path for table in tables]}
    try:
        with accepting_doubts():  # Its labels are about to be compared with the folders.
            labelled = [_by_folder(table, listing) for table in tables]
            stated = lists.read_all(tree, labelled, Faults(skip=True))
    except UserError:
        raise two_fit(tree, both) from None
    own = {item.path: item for item in listing.items}
    shared = [(own[item.path], item) for item in stated.items if item.path in own]
    pairs = {(ours.label, theirs.label) for ours, theirs in shared}
    is_renamed = all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True))
    is_swapped = any(a != b and b in listing.classes for a, b in pairs)
    if stated.has_boxes or not is_renamed or is_swapped:
        raise two_fit(tree, both)
    if any(theirs.split != TRAIN for _, theirs in shared):
        has_splits = any(item.split != TRAIN for item in listing.items)
        if has_splits and any(ours.split != theirs.split for ours, theirs in shared):
            raise two_fit(tree, both)
        if not has_splits:
            listing.leave_out(
                "are images that no table names", own.keys() - {x.path for x, _ in shared}
            )
            listing.items = [ours._replace(split=theirs.split) for ours, theirs in shared]
    return listing


def _require_same_splits(tree: Tree, listing: Listing, table: Table) -> None:
    """A table without labels is not read, so test images that it marks would be trained on."""
    if (split_column := table.column(columns.SPLIT_HEADERS)) is None:
        return
    path_column = table.column(*PATH_HEADERS) or 0
    splits = {item.path: item.split for item in listing.items}
    for row in table.rows:
        try:
            image = tree.find_image(row.cells[path_column], beside=table.path)
        except BadExample:
            continue
        stated = split_named(row.cells[split_column])
        if stated and splits.get(image, stated) != stated:
            tree.hints.refuse_unless_settled(
                f"{row.where} puts {tree.relative(image)} in {stated}, and its folder puts it in "
                f"{splits[image]}",
                "To go by the table, give it a column `label` with the folders' names",
                "folders",
            )
            return


def _by_folder(table: Table, listing: Listing) -> Table:
    """If a column holds the folders' names, it is the label, whatever others there are."""
    path, classes = table.column(*PATH_HEADERS), set(listing.classes)
    named = (n for n in range(len(table.header)) if all(x.cells[n] in classes for x in table.rows))
    if columns.has_named_labels(table) or (column := next(named, path)) == path:
        return table
    return dataclasses.replace(
        table, header=["label" if n == column else x for n, x in enumerate(table.header)]
    )


def _unread(tree: Tree, listing: Listing) -> list[str]:
    read = {*listing.described_by, *(x for paths in listing.left_out.values() for x in paths)}
    return [path for path in tree.others if path not in read]


def _refuse_doubts(tree: Tree, layout: Layout, listing: Listing) -> None:
    forced = f" To read it as {TITLES[layout]} all the same, pass --layout={layout}."
    for path in unread_files.emptied(tree, _unread(tree, listing)):
        raise UserError(f"{path} is empty, as a failed export leaves it. Restore or remove it.")
    if unread := unread_files.about_the_images(tree, _unread(tree, listing)):
        raise _not_understood(tree, unread, forced)
    if layout == "folders" and (doubt := folders.doubt(listing)):
        raise UserError(
            f"{tree.root} has no annotations or table of labels, and {doubt}. Put the class "
            f"folders at its top, or directly in train/ and test/.{forced}"
        )


def _not_understood(tree: Tree, paths: Sequence[str], forced: str) -> UserError:
    kinds = collections.Counter(os.path.splitext(path)[1].lower() for path in paths)
    look = " Pass a table as --data, to hear what it lacks." * bool(
        kinds.keys() & {*lists.EXTENSIONS}
    )
    return UserError(
        f"{tree.root} has annotations or lists of its images that Lockstep does not understand: "
        f"{abridged(map(tree.relative, paths), 3)}. Export them as COCO, Pascal VOC or YOLO, or as "
        f"a table with the columns path and label.{look}{forced}"
    )
