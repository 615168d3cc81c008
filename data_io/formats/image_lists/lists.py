"""Tables of images: a row for each image and its class, or a row for each box."""

import collections
import os
import re
from collections.abc import Iterator, Sequence

from data_io.base import grouping
from data_io.base.errors import BadExample, Faults, UserError
from data_io.base.limits import MAX_CLASSES
from data_io.base.splits import TEST, TRAIN, split_named, split_within
from data_io.base.text import number
from data_io.formats.image_lists import columns
from data_io.formats.image_lists.columns import MASK_HEADERS, SPLIT_HEADERS, BoxColumns
from data_io.formats.image_lists.table import (
    PATH_HEADERS,
    Row,
    Table,
    read_table,
    refuse_as_no_example,
)
from data_io.formats.listing import Box, Item, Listing, sorted_classes
from data_io.formats.merging import merged, split_of_file
from data_io.formats.tree import Tree, has_image_name
from data_io.hints import Hints
from data_io.storage.text_files import read_start

EXTENSIONS = (".csv", ".tsv")
_LINES_TO_TELL = 50
_NO_VALUE = re.compile(r"-?|#?n/?a|nan|null|-?inf|#[\w/]+[!?]", re.IGNORECASE)
_BETWEEN_LABELS = re.compile(r"[\s,;|+\[\]'\"]+")
Labels = dict[str, Row]  # A row for each label as it is written.


def names_images(path: str) -> bool:
    """Whether a .txt file is such a table, and not text to learn from."""
    if not path.lower().endswith(".txt"):
        return False
    lines = read_start(path).split("\n", _LINES_TO_TELL)[:_LINES_TO_TELL]
    rows = [re.split(r"""[\s,;|"']+""", line) for line in lines if line.strip()]
    if 2 * sum(any(map(has_image_name, words)) for words in rows) >= len(rows) > 0:
        return True
    try:  # The images' names may lack extensions.
        return bool(
            read_table(path).column(*PATH_HEADERS) is not None
            and Tree(os.path.dirname(path)).images
        )
    except UserError:
        return False


def has_masks(path: str) -> bool:
    return read_table(path).column(MASK_HEADERS) is not None


def read(path: str, faults: Faults) -> Listing:
    return read_all(Tree(os.path.dirname(path)), [read_table(path)], faults)


def read_all(tree: Tree, tables: Sequence[Table], faults: Faults) -> Listing:
    listing, parts, labels = Listing([], [], described_by=[x.path for x in tables]), {}, Labels()
    kinds = {}
    for table in tables:
        rows = _items(table, tree, _split_of_table(tree, table, len(tables)), faults)
        has_masks, group = _mask_column(table, tree) is not None, _group_column(table, tree)
        listing.has_masks |= has_masks
        if len(columns.unclaimed(table)) > 1 or has_masks:
            own = {table.column(*PATH_HEADERS), table.column(*columns.LABEL_HEADERS)}
            table = table.without({table.column(MASK_HEADERS), group} - own)
        if has_masks and (tree.hints.masks or not columns.has_named_labels(table)):
            parts[table.path] = _read_masks(rows, faults)
        elif len(tables) > 1 and split_of_file(tree, table.path) == TEST and _has_no_labels(table):
            listing.unlabelled += (item for _, item in rows)
        elif boxes := columns.box_columns(table):
            parts[table.path], kinds[True] = _read_boxes(table, boxes, rows, labels, faults), table
        else:
            parts[table.path], kinds[False] = (
                _read_labels(table, rows, labels, listing, faults),
                table,
            )
    if len(kinds) > 1:
        raise UserError(
            f"{kinds[True].path} has boxes, and {kinds[False].path} has classes. Pass one as "
            "--data."
        )
    listing.has_boxes = True in kinds
    if False in kinds and not tree.hints.is_settled:
        _refuse_several_labels(kinds[False], labels, tree.hints)
    names, listing.classes = _classes(tables[0], labels, tree.hints)
    listing.items = [
        item._replace(
            label=item.label and names[item.label],
            boxes=item.boxes and [box._replace(label=names[box.label]) for box in item.boxes],
        )
        for item in merged(tree, parts)
    ]
    return listing


def _mask_column(table: Table, tree: Tree) -> int | None:
    """Unless masks are not wanted. If they are, it holds files, and not flags or run lengths."""
    if tree.hints.masks is False or (column := table.column(MASK_HEADERS)) is None:
        return None
    return column if any(has_image_name(row.cells[column]) for row in table.rows) else None


def _group_column(table: Table, tree: Tree) -> int | None:
    column, rule = table.titled(tree.hints.group), tree.hints.group
    if rule and grouping.is_pattern(rule) and rule not in table.titles:
        return None
    if rule and column is None and not tree.hints.is_other_data:
        grouping.require_pattern(rule, table.titles, table.path)
    return column


def _read_masks(rows: Iterator[tuple[Row, Item]], faults: Faults) -> list[Item]:
    firsts: dict[str, tuple[Row, Item]] = {}
    for row, item in rows:
        if (first := firsts.setdefault(item.path, (row, item)))[1] != item:
            faults.add(row.where, f"{first[0].where} gives the same image another mask or split")
    return [item for _, item in firsts.values()]


def _split_of_table(tree: Tree, table: Table, count: int) -> str | None:
    """A table by itself is for training, whatever its name, unless its fellows are beside it."""
    folder, name = os.path.split(table.path)
    others = (x for x in os.listdir(folder or ".") if x != name and x.lower().endswith(EXTENSIONS))
    has_fellows = tree.hints.infers_splits and (count > 1 or TRAIN in map(split_within, others))
    return split_of_file(tree, table.path) if has_fellows else None


def _has_no_labels(table: Table) -> bool:
    left = columns.unclaimed(table)
    return (
        not columns.box_columns(table)
        and not columns.has_named_labels(table)
        and len(left) != 1
        and not columns.are_one_hot(table, left)
    )


def _read_labels(
    table: Table, rows: Iterator[tuple[Row, Item]], labels: Labels, listing: Listing, faults: Faults
) -> list[Item]:
    label_of, firsts = columns.labeller(table, None), dict[str, tuple[Row, Item]]()
    blank = []
    for row, item in rows:
        if _NO_VALUE.fullmatch(label := label_of(row)):
            blank.append((row, item))
            continue
        first_row, first = firsts.setdefault(item.path, (row, item._replace(label=label)))
        if (first.label, first.split) != (label, item.split):
            faults.add(row.where, f"{first_row.where} gives the same image another label or split")
        else:
            labels[label] = first_row
    has_test = any(item.split == TEST for _, item in firsts.values())
    for row, item in blank:
        if item.split == TEST and not has_test:
            listing.unlabelled.append(item)
        else:
            faults.add(row.where, f"its label is missing ('{label_of(row)}')")
    return [item for _, item in firsts.values()]


def _read_boxes(
    table: Table,
    where: BoxColumns,
    rows: Iterator[tuple[Row, Item]],
    labels: Labels,
    faults: Faults,
) -> list[Item]:
    label_of = columns.labeller(table, where)
    items: dict[str, Item] = {}
    boxes: dict[str, list[Box]] = {}
    spoilt = set()
    for row, item in rows:
        try:
            if items.setdefault(item.path, item).split != item.split:
                raise ValueError("an earlier row puts the same image in another split")
            if where.image_size and all(row.cells[column] for column in where.image_size):
                width, height = (number(row.cells[column]) for column in where.image_size)
                items[item.path] = item._replace(declared_size=(width, height))
            if edges := where.edges(row):
                if _NO_VALUE.fullmatch(label := label_of(row)):
                    raise ValueError(f"its label is missing ('{label}')")
                flags = columns.is_set(row, where.crowd), columns.is_set(row, where.difficult)
                boxes.setdefault(item.path, []).append(Box(label, edges, row.where, *flags))
                labels[label] = row
        except ValueError as cause:
            faults.add(row.where, cause)
            spoilt.add(item.path)  # Kept without that box, it would teach that nothing is there.
    return [
        x._replace(boxes=boxes.get(path, [])) for path, x in items.items() if path not in spoilt
    ]


def _items(
    table: Table, tree: Tree, split: str | None, faults: Faults
) -> Iterator[tuple[Row, Item]]:
    """A split column comes first, and then the table's name."""
    path_column, split_column = table.column(*PATH_HEADERS) or 0, table.column(SPLIT_HEADERS)
    mask_column, group_column = _mask_column(table, tree), _group_column(table, tree)
    for row in table.rows:
        written = split or TRAIN if split_column is None else row.cells[split_column]
        near, mask = f"{written}/{tree.folder_of(table.path)}", ""
        group = None if group_column is None else grouping.spelt(row.cells[group_column])
        try:
            if mask_column is not None and not _NO_VALUE.fullmatch(row.cells[mask_column]):
                mask = tree.find_image(row.cells[mask_column], f"{near}/masks/labels", table.path)
            path = tree.find_image(
                row.cells[path_column], near + "/images" * bool(mask), table.path
            )
            if mask == path:
                raise BadExample("its mask is the image itself; give the mask's folder too")
            if group is not None and _NO_VALUE.fullmatch(group):
                raise BadExample(f"its {table.titles[group_column or 0]} is missing")
            if (own := split_named(written)) is None:
                raise BadExample(f"its split is '{written}', not train, validation or test")
        except BadExample as cause:
            refuse_as_no_example(table, row)
            faults.add(row.where, cause)
        else:
            yield row, Item(path, tree.relative(path), own, mask=mask or (), group=group)


def _refuse_several_labels(table: Table, labels: Labels, hints: Hints) -> None:
    """`red wine` may be one class beside `red` and `wine`, but not under the header `labels`."""
    parts = {label: frozenset(filter(None, _BETWEEN_LABELS.split(label))) for label in labels}
    lone = {word for words in parts.values() if len(words) == 1 for word in words}
    spellings = collections.Counter(parts.values())
    for label, words in parts.items():
        if len(words) < 2:
            continue
        is_reordered = spellings[words] > 1
        is_listed = bool(re.search(r"[|;\[]|^\d+( \d\d?)+$", label)) or {"labels", "tags"} & set(
            table.header
        )
        if is_reordered or (is_listed and words & lone) or label.startswith("["):
            raise columns.several_labels(labels[label], repr(label))
        if words <= lone:
            hints.refuse_unless_settled(
                f"{labels[label].where}: '{label}' could be one class, or several, since each of "
                "its words is a class too",
                "Give each image one label, with underscores between its words",
                "table",
            )


def _classes(table: Table, rows: dict[str, Row], hints: Hints) -> tuple[dict[str, str], list[str]]:
    """Each written label's class, and the classes in order. `rows` has a row for each label."""
    whole = {label: index for label in rows if (index := _whole_number(label)) is not None}
    if others := sorted(rows.keys() - whole.keys()):
        problem = f"{rows[others[0]].where}: the label '{others[0]}' is not a plain whole number"
        if len(rows) > 2 and all(re.fullmatch(r"[-+]?[\d.,' ]+", label) for label in rows):
            raise UserError(
                f"{problem}, while all labels are numeric. Write whole numbers without "
                "separators, or use names."
            )
        if len(whole) > len(others):
            hints.refuse_unless_settled(
                f"{problem}, as most others are, and would be a class of its own",
                "Correct it",
                "table",
            )
    if others or not rows:
        return {label: label for label in rows}, sorted_classes(rows, table.path)
    doubtful = [label for label in rows if re.fullmatch(r"\d+[.,]000", label)]
    if 0 < len(doubtful) < len(rows):
        label = doubtful[0]
        raise UserError(
            f"{rows[label].where}: the label '{label}' could be {whole[label]} or "
            f"{whole[label]}000. Write it without a separator."
        )
    for label, index in whole.items():
        if not 0 <= index < MAX_CLASSES:
            raise UserError(
                f"{rows[label].where}: the label {label} is out of range. Whole numbers are class "
                f"indexes, from 0 to {MAX_CLASSES - 1:,}. Correct it, or use names."
            )
    classes = [str(index) for index in range(max(whole.values()) + 1)]
    return {label: classes[index] for label, index in whole.items()}, classes


def _whole_number(label: str) -> int | None:
    """Of 2, 2.0, 2,0 or NumPy's 2.000e+00. Not of 2e5, which may well be a name."""
    if not re.fullmatch(r"[-+]?\d{1,20}([.,]0+|([.,]\d+)?[eE][-+]\d\d)?", label):
        return None
    value = float(label.replace(",", "."))
    return int(value) if value.is_integer() else None
