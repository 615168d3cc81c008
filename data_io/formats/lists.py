"""Tables of images: a row for each image and its class, or a row for each box."""

import os
import re
from collections.abc import Iterator

from data_io.errors import BadExample, Faults, UserError, abridged
from data_io.formats.listing import Box, Item, Listing, sorted_classes
from data_io.formats.table import PATH_HEADERS, Row, Table, read_table
from data_io.formats.text import number
from data_io.formats.tree import Tree
from data_io.limits import MAX_CLASSES
from data_io.splits import TRAIN, split_named

_LABEL_HEADERS = (
    ("label", "labels", "class", "classname", "labelname", "category", "target"),
    ("classid", "labelid", "categoryid", "classindex"),
)
_SPLIT_HEADERS = ("split", "set", "subset", "partition", "dataset", "usage")
_EDGE_HEADERS = (
    ("xmin", "x1", "left"),
    ("ymin", "y1", "top"),
    ("xmax", "x2", "right"),
    ("ymax", "y2", "bottom"),
)
_SIZE_HEADERS = (("width", "imagewidth"), ("height", "imageheight"))
_NO_VALUE = {"", "#n/a", "n/a", "na", "nan", "null", "#ref!", "#value!", "#name?", "-"}


def read(path: str, faults: Faults) -> Listing:
    table = read_table(path)
    tree = Tree(os.path.dirname(path))
    edges = [table.column(names) for names in _EDGE_HEADERS]
    if all(column is None for column in edges):
        return _read_labels(table, tree, faults)
    if None in edges:
        raise UserError(f"{path}: boxes need the columns xmin, ymin, xmax and ymax.")
    return _read_boxes(table, tree, [column or 0 for column in edges], faults)


def _read_labels(table: Table, tree: Tree, faults: Faults) -> Listing:
    label_column = _label_column(table, [])
    rows: dict[str, tuple[Row, Item]] = {}
    for row, item in _items(table, tree, faults):
        label = row.cells[label_column]
        if label.lower() in _NO_VALUE:
            faults.add(row.where, f"its label is missing ('{label}')")
            continue
        first_row, first = rows.setdefault(item.path, (row, item._replace(label=label)))
        if (first.label, first.split) != (label, item.split):
            faults.add(row.where, f"{first_row.where} gives the same image another label or split")
    names, classes = _classes(table, {item.label or "": row for row, item in rows.values()})
    return Listing(
        [item._replace(label=names[item.label or ""]) for _, item in rows.values()], classes
    )


def _read_boxes(table: Table, tree: Tree, edge_columns: list[int], faults: Faults) -> Listing:
    sizes = [column for names in _SIZE_HEADERS if (column := table.column(names)) is not None]
    label_column = _label_column(table, [*edge_columns, *sizes])
    items: dict[str, Item] = {}
    boxes: dict[str, list[Box]] = {}
    rows: dict[str, Row] = {}
    spoilt = set()
    for row, item in _items(table, tree, faults):
        cells, label = [row.cells[column] for column in edge_columns], row.cells[label_column]
        try:
            if items.setdefault(item.path, item).split != item.split:
                raise ValueError("an earlier row puts the same image in another split")
            if len(sizes) == 2 and all(row.cells[column] for column in sizes):
                width, height = (number(row.cells[column]) for column in sizes)
                items[item.path] = item._replace(declared_size=(width, height))
            if any(cells):  # A row without edges is an image without objects.
                if label.lower() in _NO_VALUE:
                    raise ValueError(f"its label is missing ('{label}')")
                xmin, ymin, xmax, ymax = map(number, cells)
                boxes.setdefault(item.path, []).append(
                    Box(label, (xmin, ymin, xmax, ymax), row.where)
                )
                rows[label] = row
        except ValueError as cause:
            faults.add(row.where, cause)
            spoilt.add(item.path)  # Kept without that box, it would teach that nothing is there.
    names, classes = _classes(table, rows)
    listed = [
        item._replace(boxes=[box._replace(label=names[box.label]) for box in boxes.get(path, [])])
        for path, item in items.items()
        if path not in spoilt
    ]
    # No real box lies within the first pixel, so such edges are fractions.
    largest = max((max(box.edges) for item in listed for box in item.boxes), default=2)
    return Listing(listed, classes, has_boxes=True, in_fractions=largest < 1.5)


def _items(table: Table, tree: Tree, faults: Faults) -> Iterator[tuple[Row, Item]]:
    path_column, split_column = table.column(*PATH_HEADERS) or 0, table.column(_SPLIT_HEADERS)
    for row in table.rows:
        written = TRAIN if split_column is None else row.cells[split_column]
        try:
            if (split := split_named(written)) is None:
                raise BadExample(f"its split is '{written}', not train, validation or test")
            path = tree.find_image(row.cells[path_column], near=written)
        except BadExample as cause:
            faults.add(row.where, cause)
        else:
            yield row, Item(path, tree.relative(path), split)


def _label_column(table: Table, taken: list[int]) -> int:
    """The column with a label's usual name, or else the only one that has no other meaning."""
    if (column := table.column(*_LABEL_HEADERS)) is not None:
        return column
    known = {name for names in (*PATH_HEADERS, _SPLIT_HEADERS, ("",)) for name in names}
    left = [nth for nth, name in enumerate(table.header) if name not in known and nth not in taken]
    if len(left) != 1:
        raise UserError(
            f"{table.path}: cannot tell which of the columns {abridged(table.header)} holds the "
            "class. Name it 'label'."
        )
    return left[0]


def _classes(table: Table, rows: dict[str, Row]) -> tuple[dict[str, str], list[str]]:
    """Each written label's class, and the classes in order. `rows` has a row for each label."""
    matches = {label: re.fullmatch(r"([-+]?\d{1,20})(?:[.,](0+))?", label) for label in rows}
    whole = {label: match for label, match in matches.items() if match}
    if len(whole) < len(rows) or not rows:
        if len(rows) > 2 and all(re.fullmatch(r"[-+]?[\d.,' ]+", label) for label in rows):
            odd = min(rows.keys() - whole.keys())
            raise UserError(
                f"{rows[odd].where}: the label '{odd}' is not a plain whole number, while all "
                "labels are numeric. Write whole numbers without separators, or use names."
            )
        return {label: label for label in rows}, sorted_classes(rows, table.path)
    for label, match in whole.items():
        if not 0 <= int(match[1]) < MAX_CLASSES:
            raise UserError(
                f"{rows[label].where}: the label {label} is out of range. Whole numbers are class "
                f"indexes, from 0 to {MAX_CLASSES - 1:,}. Correct it, or use names."
            )
        if match[2] == "000" and not all(other[2] == "000" for other in whole.values()):
            raise UserError(
                f"{rows[label].where}: the label '{label}' could be {match[1]} or {match[1]}000. "
                "Write it without a separator."
            )
    names = {label: str(int(match[1])) for label, match in whole.items()}
    return names, [str(index) for index in range(max(map(int, names.values())) + 1)]
