"""The first of two passes over a table, which decides how each column is to be read."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from data_io.base.console import progress
from data_io.base.errors import Faults, UserError, suggest
from data_io.base.splits import split_named
from data_io.formats.image_lists.columns import SPLIT_HEADERS
from data_io.formats.image_lists.sheets import BadRowHandler, normalize_header
from data_io.hints import Hints
from data_io.schema import Schema
from data_io.tabular.cells import Cells
from data_io.tabular.column_kinds import ColumnDecision, ColumnHint, decide_kinds
from data_io.tabular.column_statistics import ColumnStatistics
from data_io.tabular.parts import UNNAMED_PREFIX, RowBlock, TablePart


@dataclasses.dataclass(frozen=True)
class TablePlan:
    """How a table is to be stored.

    Attributes:
        decisions: How to read each column, by its name.
        split_column: The column that gives each row's split, if there is one.
        dropped_columns: Columns that are not stored: the split's, and blank ones without a name.
        float32_columns: Columns that can be stored as float32 without loss.
    """

    decisions: Mapping[str, ColumnDecision]
    split_column: str | None
    dropped_columns: set[str]
    float32_columns: set[str]

    def schema_for(self, part: TablePart) -> Schema:
        """Returns the schema of a split that has the columns of `part`."""
        names = [name for name in part.names if name not in self.dropped_columns]
        fields = {name: self.decisions[name].field for name in names}
        return Schema(fields, ids=tuple(name for name in names if self.decisions[name].is_id))


def plan_table(
    parts: Sequence[TablePart], hints: Hints, faults: Faults, use_split_column: bool
) -> TablePlan:
    """Reads every row of a table, and decides how to store it.

    Args:
        parts: The table's files, of all splits.
        hints: What is known about how to read the table.
        faults: Receives the lines that are not rows of the table.
        use_split_column: Whether a column may give the splits, since the files' names do not.

    Raises:
        UserError: If `--column` names a column that the table lacks, or a file is damaged.
    """
    column_hints = _column_hints(parts, hints)
    statistics = {name: hint.empty_statistics() for name, hint in column_hints.items()}
    for part in parts:
        for block in blocks_with_progress(part, "Looking at", faults.add):
            for name, array in block.columns.items():
                statistics[name].add(Cells(array), block)

    decisions = decide_kinds(statistics, column_hints, {part.delimiter for part in parts})
    dropped_columns = {
        name
        for name, column in statistics.items()
        if name.startswith(UNNAMED_PREFIX) and not column.filled_count
    }
    split_column = _find_split_column(statistics) if use_split_column else None
    if split_column:
        dropped_columns.add(split_column)
    float32_columns = {name for name, column in statistics.items() if column.is_float32}
    return TablePlan(decisions, split_column, dropped_columns, float32_columns)


def blocks_with_progress(
    part: TablePart, activity: str, on_bad_row: BadRowHandler
) -> Iterator[RowBlock]:
    """Yields the blocks of `part`, while a progress line shows `activity` and the part's name."""
    return progress(part.blocks(on_bad_row), f"{activity} {part.label}", None, "blocks")


def _column_hints(parts: Sequence[TablePart], hints: Hints) -> dict[str, ColumnHint]:
    """Returns a hint for every column. The user's word takes precedence over training's schema."""
    trained: Schema = hints.training_schema or Schema()
    column_hints = {
        name: _hint_from_training(name, trained) for part in parts for name in part.names
    }
    for name, kind in hints.columns.items():
        trained_field = trained.fields.get(name)
        # A column that the model was trained on cannot become an id.
        if name in column_hints and not (kind == "id" and trained_field):
            column_hints[name] = ColumnHint(kind, is_from_user=True, trained=trained_field)
        elif not hints.is_other_data:
            raise UserError(
                f"--column names '{name}', and {parts[0].label} has no such column. "
                f"{suggest(name, column_hints)}"
            )
    return column_hints


def _hint_from_training(name: str, trained: Schema) -> ColumnHint:
    if field := trained.fields.get(name):
        return ColumnHint(field.kind, trained=field)
    return ColumnHint("id") if name in trained.ids else ColumnHint()


def _find_split_column(statistics: Mapping[str, ColumnStatistics]) -> str | None:
    """Returns the first column that is named for splits, and whose cells mostly name one."""
    for name, column in statistics.items():
        if normalize_header(name) in SPLIT_HEADERS:
            naming_a_split = sum(
                count for text, count in column.sample.items() if split_named(text)
            )
            if 2 * naming_a_split > column.sample.total():
                return name
    return None
