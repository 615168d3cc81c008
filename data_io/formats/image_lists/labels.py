"""Turns the labels in a table of images into classes, and refuses labels that are ambiguous."""

import collections
import re
import shlex
from collections.abc import Sequence

from data_io.base.errors import UserError
from data_io.base.limits import MAX_CLASSES
from data_io.base.numbers import parse_number
from data_io.formats.image_lists.columns import is_true
from data_io.formats.image_lists.table import Row, Table
from data_io.formats.listing import sorted_classes
from data_io.formats.tree import has_image_name
from data_io.hints import Hints
from data_io.schema import MISSING_VALUE_WORDS

RowByLabel = dict[str, Row]  # Each label as it is written, with a row to name in messages.

_LABEL_SEPARATOR = re.compile(r"[\s,;|+\[\]'\"]+")
_LIKE_A_LIST = re.compile(r"[|;\[]|^\d+( \d\d?)+$")
_LIKE_A_NUMBER = re.compile(r"[-+]?[\d.,' ]+")
_LIKE_COORDINATES = re.compile(r"\d([ ,;]+-?\d[\d.]*){3}")
_SPREADSHEET_ERROR = re.compile(r"#[\w/]+[!?]|-|-?inf", re.I)  # A failed formula, or a dash.


def is_missing(table: Table, column: int, hints: Hints, row: Row) -> bool:
    """Returns whether a cell stands for a missing value, as `--missing` or else custom says."""
    cell = row.cells[column]
    named_words = hints.missing_values.get(table.titles[column])
    if named_words is not None:
        return not cell or cell in named_words
    return cell.lower() in MISSING_VALUE_WORDS or bool(_SPREADSHEET_ERROR.fullmatch(cell))


def read_value(table: Table, column: int, hints: Hints, row: Row) -> str:
    """Returns a cell, or raises ValueError if it stands for a missing value."""
    cell = row.cells[column]
    if not is_missing(table, column, hints, row):
        return cell
    title = table.titles[column]
    advice = f" (if '{cell}' is a real value, pass --missing={shlex.quote(title + ':')})"
    raise ValueError(f"its {title} is missing{advice if cell else ''}")


def read_label(table: Table, label_columns: Sequence[int], hints: Hints, row: Row) -> str:
    """Returns a row's label as written. Boxes without any are all of the class "object"."""
    if not label_columns:
        return "object"
    if len(label_columns) == 1:
        return read_value(table, label_columns[0], hints, row)
    names = [table.titles[column] for column in label_columns if is_true(row, column)]
    if len(names) > 1:
        raise _several_labels_error(row, " and ".join(names))
    if not names:
        raise ValueError("its label is missing")
    return names[0]


def _several_labels_error(row: Row, labels: str) -> UserError:
    """Returns the error for a row that gives its image more than one class."""
    return UserError(
        f"{row.where} has several labels ({labels}), and an image can have only one class. Give "
        "each combination a name of its own, or write a task for several labels."
    )


def refuse_several_labels(table: Table, row_by_label: RowByLabel, hints: Hints) -> None:
    """Refuses a cell that seems to hold several labels.

    `red wine` may be one class beside `red` and `wine`, but not under the header `labels`.
    """
    words_by_label = {
        label: frozenset(word for word in _LABEL_SEPARATOR.split(label) if word)
        for label in row_by_label
    }
    one_word_labels = {
        word for words in words_by_label.values() if len(words) == 1 for word in words
    }
    spelling_counts = collections.Counter(words_by_label.values())
    has_plural_header = "labels" in table.header or "tags" in table.header
    for label, words in words_by_label.items():
        if len(words) < 2:
            continue
        row = row_by_label[label]
        occurs_in_another_order = spelling_counts[words] > 1
        looks_like_list = has_plural_header or _LIKE_A_LIST.search(label)
        lists_known_labels = looks_like_list and words & one_word_labels
        if occurs_in_another_order or lists_known_labels or label.startswith("["):
            raise _several_labels_error(row, repr(label))
        if _LIKE_COORDINATES.search(label):
            hints.refuse_unless_settled(
                f"{row.where}: the label '{label[:40]}' seems to hold boxes, points or run "
                "lengths, in a form that is not read",
                "Give each box a row, with the columns xmin, ymin, xmax, ymax and label",
                "table",
            )
        elif words <= one_word_labels:
            hints.refuse_unless_settled(
                f"{row.where}: '{label}' could be one class, or several, since each of its words "
                "is a class too",
                "Give each image one label, with underscores between its words",
                "table",
            )


def find_classes(
    table: Table, row_by_label: RowByLabel, hints: Hints
) -> tuple[dict[str, str], list[str]]:
    """Returns the class of each label, and all classes in order.

    If every label is a whole number, the labels are class indexes. Otherwise they are names.

    Raises:
        UserError: If the labels mix numbers and names, or an index is ambiguous or out of range.
    """
    index_by_label = {}
    for label in row_by_label:
        index = _parse_whole_number(label)
        if index is not None:
            index_by_label[label] = index

    names = sorted(row_by_label.keys() - index_by_label.keys())
    if names and all(map(has_image_name, names)):
        problem = f"{row_by_label[names[0]].where}: the label '{names[0]}' names an image file"
        hints.refuse_unless_settled(problem, "For masks, use the header 'image,mask'", "table")
    if names:
        _refuse_mistyped_numbers(names, row_by_label, hints)
    if names or not row_by_label:
        return {label: label for label in row_by_label}, sorted_classes(row_by_label, table.path)

    _check_indexes(index_by_label, row_by_label)
    classes = [str(index) for index in range(max(index_by_label.values()) + 1)]
    return {label: classes[index] for label, index in index_by_label.items()}, classes


def _parse_whole_number(label: str) -> int | None:
    if re.search(r"[\s']|[eE]\d", label):  # "1 234" may be two labels, and "2e5" a name.
        return None
    try:
        value = parse_number(label.replace(",", "."))
    except ValueError:
        return None
    return int(value) if value.is_integer() else None


def _refuse_mistyped_numbers(names: list[str], row_by_label: RowByLabel, hints: Hints) -> None:
    """Refuses `names`, the labels that are not whole numbers, if they seem meant to be."""
    problem = f"{row_by_label[names[0]].where}: the label '{names[0]}' is not a plain whole number"
    if len(row_by_label) > 2 and all(_LIKE_A_NUMBER.fullmatch(label) for label in row_by_label):
        raise UserError(
            f"{problem}, while all labels are numeric. Write whole numbers without "
            "separators, or use names."
        )
    if 2 * len(names) < len(row_by_label):
        hints.refuse_unless_settled(
            f"{problem}, as most others are, and would be a class of its own", "Correct it", "table"
        )


def _check_indexes(index_by_label: dict[str, int], row_by_label: RowByLabel) -> None:
    maybe_thousands = [label for label in index_by_label if re.fullmatch(r"\d+[.,]000", label)]
    if 0 < len(maybe_thousands) < len(index_by_label):
        label = maybe_thousands[0]
        index = index_by_label[label]
        raise UserError(
            f"{row_by_label[label].where}: the label '{label}' could be {index} or {index}000. "
            "Write it without a separator."
        )
    for label, index in index_by_label.items():
        if not 0 <= index < MAX_CLASSES:
            raise UserError(
                f"{row_by_label[label].where}: the label {label} is out of range. Whole numbers "
                f"are class indexes, from 0 to {MAX_CLASSES - 1:,}. Correct it, or use names."
            )
