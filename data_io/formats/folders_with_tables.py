"""Checks class folders against tables that list the same images, and adds what those know."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from data_io.base.console import say
from data_io.base.errors import Faults, UserError
from data_io.base.splits import TRAIN
from data_io.formats import layouts
from data_io.formats.image_lists import columns, lists
from data_io.formats.image_lists.image_column import with_image_column
from data_io.formats.image_lists.table import Table, read_table
from data_io.formats.listing import Item, Listing
from data_io.formats.tree import Tree
from data_io.hints import accepting_ambiguity

_MAX_UNNAMED_CLASSES = 10  # More values in a column of another name are parts, dates or the like.


class _SameImage(NamedTuple):
    """One image, as its folder describes it and as a table does."""

    by_folder: Item
    by_table: Item


def reconcile(tree: Tree, listing: Listing, table_paths: Sequence[str]) -> None:
    """Checks a listing of class folders against the tables, and adds any splits that they give.

    Raises:
        UserError: If the folders and the tables disagree, so that the user must choose.
    """
    listing.hints = tree.hints
    tables = [with_image_column(tree, read_table(path)) for path in table_paths]
    labelled_tables = [table for table in tables if _may_rival_folders(tree, table, listing)]
    if labelled_tables:
        _reconcile_labelled_tables(tree, listing, labelled_tables)
    for table in tables:
        if table in labelled_tables:
            continue
        if table.column(columns.SPLIT_HEADERS) is not None:
            _require_same_splits(tree, listing, table)
        say(f"{table.path} has no column of labels. The folders are the classes.")
    listing.described_by += table_paths


def add_columns(tree: Tree, listing: Listing, table_paths: Sequence[str]) -> None:
    """Gives a listing of class folders the tables' other columns, and the groups in one of them.

    Raises:
        UserError: If `--group` names a column, and that has no value for some image.
    """
    group_by_path: dict[str, str] = {}
    for path in table_paths:
        with contextlib.suppress(UserError):  # `--layout=folders` passes over a faulty table.
            table = with_image_column(tree, read_table(path))
            table = _with_folder_names_as_labels(table, listing)
            rows = list(lists.image_rows(tree, table, 1, Faults(skip=True)))
            label_column = table.column(*columns.LABEL_HEADERS)
            lists.note_unused_columns(tree, listing, table, rows, [label_column])
            group_by_path |= {item.path: item.group for _, item in rows if item.group}
            listing.described_by.append(path)
    if not group_by_path:
        return
    for item in listing.items:
        if item.path not in group_by_path and not tree.hints.is_other_data:
            raise UserError(f"{table_paths[0]} gives {item.name} no {tree.hints.group}. Add it.")
    listing.items = [
        item._replace(group=group_by_path.get(item.path, item.name)) for item in listing.items
    ]


def _may_rival_folders(tree: Tree, table: Table, listing: Listing) -> bool:
    """Returns whether a table may have labels. A lone column of groups or ids holds none."""
    remaining = columns.remaining_columns(table)
    if len(remaining) != 1 or columns.has_header_like_labels(table) or "bbox" in table.header:
        return columns.may_have_labels(table)
    (column,) = remaining
    if table.header[column].endswith("id") or column == table.column_titled(tree.hints.group or ""):
        return False
    values = {row.cells[column] for row in table.rows}
    return len(values) <= max(_MAX_UNNAMED_CLASSES, len(listing.classes))


def _reconcile_labelled_tables(tree: Tree, listing: Listing, tables: Sequence[Table]) -> None:
    disagreement = layouts.several_layouts_error(
        tree, {"folders": [listing.items[0].path], "table": [table.path for table in tables]}
    )
    tables = [_with_folder_names_as_labels(table, listing) for table in tables]
    try:
        with accepting_ambiguity():  # The labels are about to be compared with the folders.
            table_listing = lists.read(tree, tables, Faults(skip=True))
    except UserError:
        raise disagreement from None
    layouts.train_on_items_without_split(tree, "table", table_listing)

    folder_items = {item.path: item for item in listing.items}
    shared = [
        _SameImage(folder_items[item.path], item)
        for item in table_listing.items
        if item.path in folder_items
    ]
    if table_listing.has_boxes or not _labels_agree(shared, listing.classes):
        raise disagreement

    if all(image.by_table.split == TRAIN for image in shared):
        return  # The tables give no splits.
    if any(item.split != TRAIN for item in listing.items):  # The folders give splits too.
        if any(image.by_folder.split != image.by_table.split for image in shared):
            raise disagreement
        return
    unnamed = folder_items.keys() - {image.by_folder.path for image in shared}
    listing.leave_out("are images that no table names", unnamed)
    listing.items = [image.by_folder._replace(split=image.by_table.split) for image in shared]


def _labels_agree(shared: Sequence[_SameImage], folder_classes: Sequence[str]) -> bool:
    """Returns whether the tables have the folders' classes, under the same names or new ones."""
    pairs = {(image.by_folder.label, image.by_table.label) for image in shared}
    folder_labels = {folder_label for folder_label, _ in pairs}
    table_labels = {table_label for _, table_label in pairs}
    is_one_to_one = len(folder_labels) == len(table_labels) == len(pairs)
    names_another_folder = any(
        table_label != folder_label and table_label in folder_classes
        for folder_label, table_label in pairs
    )
    return is_one_to_one and not names_another_folder


def _require_same_splits(tree: Tree, listing: Listing, table: Table) -> None:
    """Refuses a table without labels whose splits differ from the folders'.

    Such a table is not read, so the images that it marks for testing would be trained on.
    """
    folder_splits = {item.path: item.split for item in listing.items}
    for row, item in lists.image_rows(tree, table, 1, Faults(skip=True)):
        if folder_splits.get(item.path, item.split) != item.split:
            tree.hints.refuse_unless_settled(
                f"{row.where} puts {item.name} in {item.split}, and its folder puts it in "
                f"{folder_splits[item.path]}",
                "To go by the table, give it a column `label` with the folders' names",
                "folders",
            )
            return


def _with_folder_names_as_labels(table: Table, listing: Listing) -> Table:
    """If no column is named as the label, makes it the first that holds only folders' names."""
    path_column = table.path_column()
    rows = table.rows  # A fault in them is raised here, and not taken for a disagreement.
    if columns.has_label_column(table):
        return table
    classes = set(listing.classes)
    for column in range(len(table.header)):
        if all(row.cells[column] in classes for row in rows):
            if column == path_column:
                return table
            header = list(table.header)
            header[column] = "label"
            return dataclasses.replace(table, header=header)
    return table
