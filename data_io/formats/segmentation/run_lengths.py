"""Reads Kaggle's tables of run lengths, which have a row for each object or class in an image."""

import os
import re
from collections.abc import Sequence

import numpy as np

from data_io.base.console import say
from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.splits import TRAIN
from data_io.formats import unread_files
from data_io.formats.image_lists import columns, labels, lists
from data_io.formats.image_lists.image_column import with_image_column
from data_io.formats.image_lists.table import Table, read_table
from data_io.formats.listing import Item, Listing, Outline, sorted_classes
from data_io.formats.segmentation import masks
from data_io.formats.segmentation.mask_palettes import FOREGROUND, palette_of_outlines
from data_io.formats.tree import Tree, stem_of
from data_io.hints import Hints, MaskPalette, refuse_ambiguity
from data_io.storage.text_files import read_start

_HEADERS = (("encodedpixels", "rlemask", "maskrle", "rle", "encoding"), columns.MASK_HEADERS)
_RUNS = re.compile(r"\d{1,12} +\d{1,12}( +\d{1,12} +\d{1,12})*")
_JOINED_COLUMNS = re.compile(r'.*EncodedPixels.*\n"?(\S+\.(?:jpe?g|png)_\w+)', re.I)
_IMAGES_TO_TRY = 16
_MIN_IMAGES_TO_JUDGE = 4


def find_tables(tree: Tree, paths: Sequence[str]) -> list[Table]:
    """Returns the tables that have a column of run lengths, unless masks are not wanted."""
    stored = tree.hints.stored_schema
    if tree.hints.masks is False or (stored and not stored.legend):
        return []
    return [table for table in map(read_table, paths) if _has_runs(table)]


def refuse_joined_columns(paths: Sequence[str], hints: Hints) -> None:
    """Refuses run lengths whose image and class share a column, such as `ImageId_ClassId`."""
    if hints.masks is False or hints.tabular or hints.layout:
        return
    for path in paths:
        is_table = path.lower().endswith(lists.EXTENSIONS) and not unread_files.is_document(path)
        if is_table and (match := _JOINED_COLUMNS.match(read_start(path))):
            refuse_ambiguity(
                f"{path}, line 2 has an image and a class in one cell, '{match[1]}'",
                "Split that column at its last underscore, into ImageId and ClassId",
            )


def _has_runs(table: Table) -> bool:
    column = table.column(*_HEADERS)
    return column is not None and any(_RUNS.fullmatch(row.cells[column]) for row in table.rows)


def read(tree: Tree, tables: Sequence[Table], faults: Faults) -> Listing:
    """Lists the tables' images with their runs, and the other images of their folders with none.

    Raises:
        UserError: If a row has no class, or its runs are not pairs of whole numbers.
    """
    listing = Listing(described_by=[table.path for table in tables], has_masks=True)
    tables = [with_image_column(tree, table) for table in tables]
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
            if runs == "-1" or labels.is_missing(table, runs_column, tree.hints, row):
                continue
            if not label or not _RUNS.fullmatch(runs):
                raise UserError(f"{row.where} needs a class, and pairs of a start and a length.")
            items[item.path] = earlier._replace(mask=[*earlier.mask, Outline(label, runs)])

    listed = list(items.values())
    names = (shape.label for item in listed for shape in item.mask if isinstance(shape, Outline))
    listing.mask_palette = palette_of_outlines(tree, sorted_classes(names, tables[0].path))
    say(f"The run lengths in {tables[0].path} are read down each column, from pixel 1.")
    _refuse_transposed(tree, listed, listing.mask_palette)
    listing.items = listed + _unlisted_images(tree, tables, listed)
    return listing


def _refuse_transposed(tree: Tree, items: Sequence[Item], palette: MaskPalette) -> None:
    """Refuses runs that mark something in the images only if they go along the rows.

    Unless an image is square, the runs themselves show their direction as they are drawn.
    """
    marked = [item for item in items if item.mask]
    fits_transposed = []
    for item in marked[:: 1 + len(marked) // _IMAGES_TO_TRY]:
        try:
            grey = np.asarray(masks.load_mask(item.path).convert("F"))
            if grey.shape[0] != grey.shape[1] or isinstance(item.mask, str):
                continue
            is_marked = masks.draw_outlines(item.mask, palette, len(grey), len(grey)) > 0
        except BadExample:  # Packing the image reports the fault.
            continue
        deviations = grey - grey.mean()
        fits_transposed.append(
            abs(deviations[is_marked.T].sum()) > 2 * abs(deviations[is_marked].sum())
        )
    if len(fits_transposed) >= _MIN_IMAGES_TO_JUDGE and np.mean(fits_transposed) > 0.75:
        tree.hints.refuse_unless_settled(
            f"The runs of {marked[0].name} and other images seem to go along the rows, since the "
            "marks stand out from the images only when they are transposed",
            "Encode them down the columns (order='F')",
            "table",
        )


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
