"""Reads a table's blocks, and decides from all that it has read how each column is to be stored."""

import contextvars
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from data_io.base.console import progress
from data_io.base.errors import UserError, suggest
from data_io.base.parallel import ordered_map
from data_io.base.splits import split_named
from data_io.base.text import normalize_header
from data_io.formats.image_lists.columns import SPLIT_HEADERS
from data_io.hints import Hints
from data_io.schema import Schema
from data_io.tabular.cells import Cells
from data_io.tabular.column_kinds import ColumnDecision, ColumnHint, decide_kinds
from data_io.tabular.parts import UNNAMED_PREFIX, BadRowHandler, RowBlock, TablePart

T = TypeVar("T")
_MAX_NARROW_TEXTS = 1 << 32


class CellBlock(NamedTuple):
    """A block of rows, with its cells by column, and the file and split that it comes from."""

    split: str
    part: TablePart
    rows: RowBlock
    cells: Mapping[str, Cells]


@dataclasses.dataclass(frozen=True)
class TablePlan:
    """How a table is to be stored.

    Attributes:
        decisions: How to read each column that is stored, by its name.
        split_column: The column that gives each row's split, if there is one.
        narrow_columns: Columns whose values, or whose texts' numbers, fit in 32 bits.
    """

    decisions: Mapping[str, ColumnDecision]
    split_column: str | None
    narrow_columns: set[str]

    def schema_of(self, columns: Iterable[str]) -> Schema:
        """Returns the schema of a split that has these columns."""
        names = [name for name in columns if name in self.decisions]
        fields = {name: self.decisions[name].field for name in names}
        return Schema(fields, ids=tuple(name for name in names if self.decisions[name].is_id))

    def storage(self) -> Any:
        """Returns all that decides the stored bytes, to compare with another plan's."""
        readings = {
            name: (dataclasses.replace(decision.field, words=()), decision.has_bad_cells)
            for name, decision in self.decisions.items()
        }
        return readings, self.split_column, self.narrow_columns


class TablePlanner:
    """Gathers the statistics of a table's columns, and makes a plan from them at any time."""

    def __init__(self, parts_by_split: Mapping[str, Sequence[TablePart]], hints: Hints) -> None:
        """Raises UserError if a hint names a column that the table lacks."""
        self._parts = [(split, part) for split, parts in parts_by_split.items() for part in parts]
        self._hints = _column_hints([part for _, part in self._parts], hints)
        self._statistics = {name: hint.empty_statistics() for name, hint in self._hints.items()}
        self._row_count = 0

    def read(self, on_bad_row: BadRowHandler) -> Iterator[CellBlock]:
        """Yields every block of the table. One thread reads ahead, and another converts cells."""

        def with_cells(item: tuple[str, TablePart, RowBlock]) -> CellBlock:
            split, part, rows = item
            cells = {
                name: Cells(array).with_missing(self._hints[name].missing)
                for name, array in rows.columns.items()
            }
            return CellBlock(split, part, rows, cells)

        blocks = (
            (split, part, rows)
            for split, part in self._parts
            for rows in progress(part.blocks(on_bad_row), f"Reading {part.label}", None, "blocks")
        )
        return ordered_map(with_cells, _read_ahead(blocks), 1)

    def study(self, block: CellBlock) -> CellBlock:
        """Adds a block to the statistics, and returns it."""
        self._row_count += len(block.rows.places)
        for name, cells in block.cells.items():
            self._statistics[name].add(cells, block.rows)
        return block

    def plan(self, use_split_column: bool) -> TablePlan:
        """Returns the plan for the blocks so far. `use_split_column` allows one of splits."""
        delimiters = {part.delimiter for _, part in self._parts}
        decisions = decide_kinds(self._statistics, self._hints, delimiters)
        split_column = self._find_split_column() if use_split_column else None
        text_columns = {name for name, each in decisions.items() if each.field.dtype == "string"}
        # All columns share the numbers of texts, and each cell takes at most one.
        has_few_texts = self._row_count * len(text_columns) <= _MAX_NARROW_TEXTS
        narrow_columns = set(text_columns if has_few_texts else ())
        for name, column in self._statistics.items():
            if name == split_column or (
                name.startswith(UNNAMED_PREFIX) and not column.filled_count
            ):
                del decisions[name]
            elif column.is_float32 and name not in text_columns:
                narrow_columns.add(name)
        return TablePlan(decisions, split_column, narrow_columns)

    def _find_split_column(self) -> str | None:
        """Returns the first column that is named for splits, and whose cells mostly name one."""
        for name, column in self._statistics.items():
            if normalize_header(name) in SPLIT_HEADERS:
                texts = column.sample_texts()
                counts = texts.value_counts().to_pylist()
                named = sum(each["counts"] for each in counts if split_named(each["values"]))
                if 2 * named > len(texts):
                    return name
        return None


def _read_ahead(items: Iterator[T]) -> Iterator[T]:
    """Yields the items, while a thread fetches the next one. No item may be None."""
    context = contextvars.copy_context()  # It says how text is decoded.

    def fetch() -> T | None:
        return context.run(lambda: next(items, None))

    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(fetch)
        while (item := following.result()) is not None:
            following = pool.submit(fetch)
            yield item


def _column_hints(parts: Sequence[TablePart], hints: Hints) -> dict[str, ColumnHint]:
    """Returns a hint for every column. The user's word takes precedence over training's schema."""
    names = dict.fromkeys(name for part in parts for name in part.names)
    for flag, columns in (("--column", hints.columns), ("--missing", hints.missing_values)):
        for name in columns:
            if name not in names and not hints.is_other_data:
                raise UserError(
                    f"{flag} names '{name}', and {parts[0].label} has no such column. "
                    f"{suggest(name, names)}"
                )
    return {name: _column_hint(name, hints) for name in names}


def _column_hint(name: str, hints: Hints) -> ColumnHint:
    schema: Schema = hints.training_schema or hints.stored_schema or Schema()
    trained = schema.fields.get(name)
    missing = trained.missing if trained else ()
    if name in hints.missing_values:
        missing = tuple(dict.fromkeys(["", *missing, *map(str.strip, hints.missing_values[name])]))
    kind: str | None = hints.columns.get(name)
    is_from_user = bool(kind) and not (kind == "id" and trained)  # An input cannot become an id.
    if trained and not is_from_user:
        kind = trained.kind
    elif not kind and hints.training_schema and name in schema.ids:
        kind = "id"
    return ColumnHint(kind, is_from_user, trained, missing, is_group=name == hints.group)
