"""Finds which column of a list names the images. Its cells count for more than its header."""

import contextlib
import dataclasses
from collections.abc import Sequence

from data_io.base.errors import BadExample
from data_io.formats.image_lists.columns import MASK_HEADERS
from data_io.formats.image_lists.table import ID_HEADERS, Row, Table
from data_io.formats.tree import Tree, has_image_name

_ROWS_TO_TRY = 50


def with_image_column(tree: Tree, table: Table) -> Table:
    """Returns the table with the column that names its images as its `path_column`.

    Raises:
        UserError: If two columns name different images.
    """
    by_header = table.path_column() or 0
    rows = table.rows[:: 1 + len(table.rows) // _ROWS_TO_TRY]
    candidates = [
        column
        for column, name in enumerate(table.header)
        if column != by_header and name not in MASK_HEADERS and _has_files(tree, rows, column)
    ]
    if not candidates:
        return table
    # A row's number may be the stem of an image by chance.
    says_image = table.header[by_header] not in ID_HEADERS
    has_stems = says_image and any(tree.has_image_called(row.cells[by_header]) for row in rows)
    if has_stems or _has_files(tree, rows, by_header):
        candidates.insert(0, by_header)

    chosen, *others = candidates
    for other in others:
        if row := _row_of_two_images(tree, rows, chosen, other):
            tree.hints.refuse_unless_settled(
                f"{row.where}: the columns '{table.titles[chosen]}' and '{table.titles[other]}' "
                "name different images, and only the first would be read",
                "Delete the one that is not the input or, if it has masks, call it 'mask'",
                "table",
            )
    header = table.with_unnamed([by_header]).header
    header[chosen] = "path"
    return dataclasses.replace(table, header=header)


def _has_files(tree: Tree, rows: Sequence[Row], column: int) -> bool:
    """Returns whether most cells of a column are the names of image files that exist."""
    names = [row.cells[column] for row in rows if has_image_name(row.cells[column])]
    return 2 * sum(map(tree.has_image_called, names)) > len(rows)


def _row_of_two_images(tree: Tree, rows: Sequence[Row], first: int, second: int) -> Row | None:
    for row in rows:
        with contextlib.suppress(BadExample):  # Reading the row reports it.
            if tree.find_image(row.cells[first]) != tree.find_image(row.cells[second]):
                return row
    return None
