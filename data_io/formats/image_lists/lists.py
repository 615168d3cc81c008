"""Reads tables of images: a row for each image with its class or mask, or a row for each box."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from data_io.base import grouping
from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.numbers import parse_number
from data_io.base.splits import TEST, TRAIN, split_mentioned_in, split_named
from data_io.delimited.header import EXTENSIONS as EXTENSIONS
from data_io.formats.boxes import ANGLE_KEYS, refuse_angles
from data_io.formats.image_lists import columns, labels
from data_io.formats.image_lists.columns import MASK_HEADERS, SPLIT_HEADERS, BoxColumns
from data_io.formats.image_lists.labels import RowByLabel
from data_io.formats.image_lists.table import Row, Table, read_table
from data_io.formats.listing import Box, Item, Listing
from data_io.formats.merging import merge_items, split_of_file
from data_io.formats.tree import Tree, has_image_name
from data_io.storage.text_files import read_start

_LINES_TO_TRY = 50

# Rows, each with the item for its image. The item has no label or boxes yet.
_ImageRows = Iterable[tuple[Row, Item]]
_LabelReader = Callable[[Row], str]  # It raises ValueError if the label is missing.


def is_text_list_of_images(path: str) -> bool:
    """Returns whether `path` is a .txt file that lists images, and is not text to learn from."""
    if not path.lower().endswith(".txt"):
        return False
    lines = read_start(path).split("\n", _LINES_TO_TRY)[:_LINES_TO_TRY]
    rows = [re.split(r"""[\s,;|"']+""", line) for line in lines if line.strip()]
    rows_with_images = sum(any(map(has_image_name, words)) for words in rows)
    if rows and 2 * rows_with_images >= len(rows):
        return True
    try:  # The images' names may lack extensions.
        has_path_column = read_table(path).path_column() is not None
        return has_path_column and bool(Tree(os.path.dirname(path)).images)
    except UserError:
        return False


def has_mask_column(path: str) -> bool:
    """Returns whether the table at `path` has a column that is named for masks."""
    return read_table(path).column(MASK_HEADERS) is not None


def read(tree: Tree, tables: Sequence[Table], faults: Faults) -> Listing:
    """Lists the images that the tables name, with their classes, boxes or masks.

    Raises:
        UserError: If the columns or labels are ambiguous, or the tables contradict each other.
    """
    listing = Listing(described_by=[table.path for table in tables])
    items_by_file = {}
    row_by_label: RowByLabel = {}
    box_table = None
    class_table = None
    for table in tables:
        rows = list(image_rows(tree, table, len(tables), faults))
        has_masks = _mask_column(tree, table) is not None
        listing.has_masks |= has_masks
        as_written = table
        if has_masks or len(columns.remaining_columns(table)) > 1:
            table = _hide_mask_and_group(table, _group_column(tree, table))

        used_columns = []
        if has_masks and (tree.hints.masks or not columns.has_label_column(table)):
            items_by_file[table.path] = [item for _, item in _once_each(rows, "mask", faults)]
        elif len(tables) > 1 and _is_unlabelled_test_table(tree, table):
            listing.unlabelled += [item for _, item in rows]
        elif box_columns := columns.find_box_columns(table):
            label_columns = columns.find_label_columns(table, box_columns)
            used_columns = label_columns + box_columns.indexes
            read_label = functools.partial(labels.read_label, table, label_columns, tree.hints)
            items_by_file[table.path] = _read_boxes(
                rows, box_columns, read_label, row_by_label, faults
            )
            box_table = table
            if (angle := table.column(*([key] for key in ANGLE_KEYS))) is not None:
                refuse_angles(tree, ((row.where, row.cells[angle]) for row in table.rows), "table")
        else:
            used_columns = columns.find_label_columns(table)
            read_label = functools.partial(labels.read_label, table, used_columns, tree.hints)
            items_by_file[table.path], unlabelled = _read_labels(
                rows, read_label, row_by_label, faults
            )
            listing.unlabelled += unlabelled
            class_table = table
        note_unused_columns(tree, listing, as_written, rows, used_columns)

    if box_table and class_table:
        raise UserError(
            f"{box_table.path} has boxes, and {class_table.path} has classes. Pass one as --data."
        )
    listing.has_boxes = box_table is not None
    if class_table and not tree.hints.is_settled:
        labels.refuse_several_labels(class_table, row_by_label, tree.hints)
    class_by_label, listing.classes = labels.find_classes(tables[0], row_by_label, tree.hints)
    listing.items = [_relabel(item, class_by_label) for item in merge_items(tree, items_by_file)]
    return listing


def note_unused_columns(
    tree: Tree,
    listing: Listing,
    table: Table,
    rows: _ImageRows,
    label_columns: Sequence[int | None],
) -> None:
    """Adds to the listing the cells of the columns that give no image, label, split or group."""
    used = {table.path_column(), table.column(SPLIT_HEADERS), *label_columns}
    used |= {_mask_column(tree, table), _group_column(tree, table)}
    titles = {
        column: title or f"unnamed_{column + 1}"
        for column, title in enumerate(table.titles)
        if column not in used
    }
    for row, item in rows:
        for column, title in titles.items():
            if cell := row.cells[column]:
                listing.unused_columns.setdefault(title, {}).setdefault(item.name, cell)


def _split_of_table(tree: Tree, table: Table, table_count: int) -> str | None:
    """Returns the split that a table is named for, if other tables are read or lie beside it.

    A table by itself is for training, whatever its name.
    """
    folder, name = os.path.split(table.path)
    neighbours = [
        other
        for other in os.listdir(folder or ".")
        if other != name and other.lower().endswith(EXTENSIONS)
    ]
    is_one_of_several = table_count > 1 or any(
        split_mentioned_in(other) == TRAIN for other in neighbours
    )
    if tree.hints.infers_splits and is_one_of_several:
        return split_of_file(tree, table.path)
    return None


def _is_unlabelled_test_table(tree: Tree, table: Table) -> bool:
    return split_of_file(tree, table.path) == TEST and not columns.has_readable_labels(table)


def _mask_column(tree: Tree, table: Table) -> int | None:
    """Returns the mask column, if masks may be used and it holds files, not flags or runs."""
    if tree.hints.masks is False:
        return None
    column = table.column(MASK_HEADERS)
    if column is None or not any(has_image_name(row.cells[column]) for row in table.rows):
        return None
    return column


def _group_column(tree: Tree, table: Table) -> int | None:
    """Returns the column that `--group` names, unless that is a pattern for file names."""
    rule = tree.hints.group
    if not rule:
        return None
    column = table.column_titled(rule)
    if grouping.is_pattern(rule) and rule not in table.titles:
        return None
    if column is None and not tree.hints.is_other_data:
        grouping.require_pattern(rule, table.titles, table.path)  # Raises, listing the columns.
    return column


def _hide_mask_and_group(table: Table, group_column: int | None) -> Table:
    """Returns the table with those two columns unnamed, so that neither is taken for labels."""
    needed = {table.path_column(), table.column(*columns.LABEL_HEADERS)}
    return table.with_unnamed({table.column(MASK_HEADERS), group_column} - needed)


def image_rows(
    tree: Tree, table: Table, table_count: int, faults: Faults
) -> Iterator[tuple[Row, Item]]:
    """Yields each row whose image exists, with an item that has its split, group and mask.

    `table_count` is the number of tables that are read together. If one of several names no
    split, that of its items is empty.
    """
    table_split = _split_of_table(tree, table, table_count)
    path_column = table.path_column() or 0
    split_column = table.column(SPLIT_HEADERS)
    mask_column = _mask_column(tree, table)
    group_column = _group_column(tree, table)
    folder = tree.folder_of(table.path)
    names_no_split = table_count > 1 and split_column is None and not table_split

    def make_item(row: Row) -> Item:
        cells = row.cells
        written_split = (table_split or TRAIN) if split_column is None else cells[split_column]
        near = f"{written_split}/{folder}"
        mask = None
        if mask_column is not None and not labels.is_missing(table, mask_column, tree.hints, row):
            mask = tree.find_image(cells[mask_column], f"{near}/masks/labels", beside=table.path)
            near += "/images"
        path = tree.find_image(cells[path_column], near, beside=table.path)
        if mask == path:
            raise BadExample("its mask is the image itself; give the mask's folder too")
        group = None
        if group_column is not None:
            cell = labels.read_value(table, group_column, tree.hints, row)
            group = grouping.normalize_group(cell)
        split = split_named(written_split)
        if split is None:
            raise BadExample(f"its split is '{written_split}', not train, validation or test")
        if names_no_split and tree.split_of(path) != TRAIN:
            split = ""
        return Item(path, tree.relative(path), split, mask=mask or (), group=group)

    for row in table.rows:
        try:
            item = make_item(row)
        except (BadExample, ValueError) as cause:
            faults.add(row.where, cause)
        else:
            yield row, item


def _once_each(rows: _ImageRows, annotation: str, faults: Faults) -> _ImageRows:
    """Returns the first row of each image. A later one that says something else is a fault."""
    first_by_image: dict[str, tuple[Row, Item]] = {}
    for row, item in rows:
        first_row, first_item = first_by_image.setdefault(item.path, (row, item))
        if first_item != item._replace(group=first_item.group):
            cause = f"{first_row.where} gives the same image another {annotation} or split"
            faults.add(row.where, cause)
    return first_by_image.values()


def _read_labels(
    rows: _ImageRows, read_label: _LabelReader, row_by_label: RowByLabel, faults: Faults
) -> tuple[list[Item], list[Item]]:
    """Returns the labelled items and the unlabelled test items, and adds to `row_by_label`."""
    labelled = []
    without_label = []
    for row, item in rows:
        try:
            labelled.append((row, item._replace(label=read_label(row))))
        except ValueError as cause:
            without_label.append((row, item, str(cause)))
    items = []
    for row, item in _once_each(labelled, "label", faults):
        row_by_label[item.label or ""] = row
        items.append(item)

    # Labels may be missing only from the test split, and then from all of it.
    has_labelled_test = any(item.split == TEST for item in items)
    unlabelled = []
    for row, item, fault in without_label:
        if item.split == TEST and not has_labelled_test:
            unlabelled.append(item)
        else:
            faults.add(row.where, fault)
    return items, unlabelled


def _read_boxes(
    rows: _ImageRows,
    box_columns: BoxColumns,
    read_label: _LabelReader,
    row_by_label: RowByLabel,
    faults: Faults,
) -> list[Item]:
    """Returns an item for each image that has no bad row, and adds to `row_by_label`."""
    items: dict[str, Item] = {}
    boxes: dict[str, list[Box]] = {}
    bad_images = set()
    for row, item in rows:
        try:
            if items.setdefault(item.path, item).split != item.split:
                raise ValueError("an earlier row puts the same image in another split")
            size_cells = [row.cells[column] for column in box_columns.image_size]
            if size_cells and all(size_cells):
                width, height = map(parse_number, size_cells)
                items[item.path] = item._replace(declared_size=(width, height))
            if edges := box_columns.edges(row):
                label = read_label(row)
                crowd = columns.is_true(row, box_columns.crowd)
                difficult = columns.is_true(row, box_columns.difficult)
                box = Box(label, edges, row.where, crowd, difficult)
                boxes.setdefault(item.path, []).append(box)
                row_by_label[label] = row
        except ValueError as cause:
            faults.add(row.where, cause)
            # Keeping the image without that box would teach that nothing is there.
            bad_images.add(item.path)
    return [
        item._replace(boxes=boxes.get(path, []))
        for path, item in items.items()
        if path not in bad_images
    ]


def _relabel(item: Item, class_by_label: dict[str, str]) -> Item:
    """Returns the item with each label as written replaced by the name of its class."""
    if item.label:
        item = item._replace(label=class_by_label[item.label])
    if item.boxes:
        boxes = [box._replace(label=class_by_label[box.label]) for box in item.boxes]
        item = item._replace(boxes=boxes)
    return item
