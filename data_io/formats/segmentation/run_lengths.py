"""Reads Kaggle's tables of run lengths, which have a row for each object or class in an image."""

import os
import re
from collections.abc import Sequence

from data_io.base.console import say
from data_io.base.errors import Faults, UserError
from data_io.base.splits import TRAIN
from data_io.formats import unread_files
from data_io.formats.image_lists import columns, lists
from data_io.formats.image_lists.table import Table, read_table
from data_io.formats.listing import Item, Listing, Outline, sorted_classes
from data_io.formats.segmentation.mask_palettes import FOREGROUND, palette_of_outlines
from data_io.formats.tree import Tree, stem_of

_HEADERS = (("encodedpixels", "rlemask", "maskrle", "rle", "encoding"), columns.MASK_HEADERS)
_RUNS = re.compile(r"\d{1,12} +\d{1,12}( +\d{1,12} +\d{1,12})*")
_NO_RUNS = ("", "-1", "na", "nan")


def find_tables(tree: Tree, paths: Sequence[str]) -> list[Table]:
    """Returns the tables that have a column of run lengths, unless masks are not wanted."""
    stored = tree.hints.stored_schema
    if tree.hints.masks is False or (stored and not stored.legend):
        return []
    return [table for table in map(read_table, paths) if _has_runs(table)]


def _has_runs(table: Table) -> bool:
    column = table.column(*_HEADERS)
    return column is not None and any(_RUNS.fullmatch(row.cells[column]) for row in table.rows)


def read(tree: Tree, tables: Sequence[Table], faults: Faults) -> Listing:
    """Lists the tables' images with their runs, and the other images of their folders with none.

    Raises:
        UserError: If a row has no class, or its runs are not pairs of whole numbers.
    """
    listing = Listing(described_by=[table.path for table in tables], has_masks=True)
    items: dict[str, Item] = {}
    for table in tables:
        runs_column = table.column(*_HEADERS) or 0
        label_column = table.column(*columns.LABEL_HEADERS)
        rows = list(lists.image_rows(tree, table, len(tables), faults))
        used_columns = [runs_column] if label_column is None else [runs_column, label_column]
        lists.note_unused_columns(tree, listing, table, rows, used_columns)
        for row, item in rows:
            runs = row.cells[runs_column]
            label = FOREGROUND if label_column is None else row.cells[label_column]
            label = label.removesuffix(".0")  # pandas saves whole numbers so beside empty cells.
            earlier = items.setdefault(item.path, item)
            if earlier.split != item.split:
                faults.add(row.where, "an earlier row puts the same image in another split")
            if runs.lower() in _NO_RUNS:
                continue
            if not label or not _RUNS.fullmatch(runs):
                raise UserError(f"{row.where} needs a class, and pairs of a start and a length.")
            items[item.path] = earlier._replace(mask=[*earlier.mask, Outline(label, runs)])

    listed = list(items.values())
    labels = (shape.label for item in listed for shape in item.mask if isinstance(shape, Outline))
    listing.mask_palette = palette_of_outlines(tree, sorted_classes(labels, tables[0].path))
    listing.items = listed + _unlisted_images(tree, tables, listed)
    return listing


def _unlisted_images(tree: Tree, tables: Sequence[Table], listed: Sequence[Item]) -> list[Item]:
    """Returns the images beside listed ones that no row names, unless another table may do so."""
    unread = set(tree.files_ending(*lists.EXTENSIONS)) - {table.path for table in tables}
    if any(unread_files.names_images(tree, path) and find_tables(tree, [path]) for path in unread):
        return []
    named = {stem_of(row.cells[t.path_column() or 0]) for t in tables for row in t.rows}
    named.update(stem_of(item.path) for item in listed)
    by_folder = {os.path.dirname(item.path): item for item in listed}
    unlisted = []
    for path in tree.images:
        neighbour = by_folder.get(os.path.dirname(path))
        if neighbour and stem_of(path) not in named:
            name = tree.relative(path)
            split = tree.split_of(path) or TRAIN
            unlisted.append(Item(path, name, split, group=neighbour.group and name))
    if unlisted:
        say(f"{len(unlisted):,} images have no row, and so no marks, such as {unlisted[0].name}.")
    return unlisted
