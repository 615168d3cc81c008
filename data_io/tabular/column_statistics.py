"""Gathers statistics in one pass over a column. `column_kinds` decides its kind from them."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_io.schema import family_of
from data_io.tabular import parsers
from data_io.tabular.cells import Cells
from data_io.tabular.parts import RowBlock

FEW = 5  # Examples are kept until there are enough to tell "a few" from "more than that".
MAX_LOCATED_TEXTS = 200
_SAMPLE_SIZE = 50_000
_NUMBER_WITH_UNIT = r"^[-+]?(\d+[.,]\d+ ?|\d+ |\d+°)[\pL°]\S{0,7}$"
_UNIT_SYMBOL = r"%|\p{Sc}"
# A float64 would lose leading zeros, or the last digits of a long integer.
_LOSES_DIGITS = r"^(0\d+|-?\d{16,})$"
_MIN_LONG_INTEGER = 1e15
_HAS_DIGITS = r"^[^#]*[1-9]"  # A spreadsheet's error, such as #DIV/0!, does not count.
# A two-digit year that is parsed as 2040 or later more likely meant 19xx.
_SECONDS_UNTIL_2040 = 70 * 365.25 * 86_400


class LocatedCell(NamedTuple):
    """A cell to quote in a message."""

    where: str
    text: str


class _LocatedCells(NamedTuple):
    """One column's cells, and the block of rows that says where each is."""

    cells: Cells
    block: RowBlock

    def at(self, row: int) -> LocatedCell:
        return LocatedCell(self.block.where(row), self.cells.text(row))


@dataclasses.dataclass
class ParserResults:
    """How one parser has fared on a column.

    Attributes:
        failure_count: How many filled cells it could not parse.
        failures: The first few of those, by their text.
        has_failure_with_digits: Whether one of those looks like a mistyped number, not a word.
        values: The first few distinct values that it gave, each with its first cell.
    """

    failure_count: int = 0
    failures: dict[str, LocatedCell] = dataclasses.field(default_factory=dict)
    has_failure_with_digits: bool = False
    values: dict[float, LocatedCell] = dataclasses.field(default_factory=dict)

    @property
    def first_failure(self) -> LocatedCell:
        """The first cell that could not be parsed. There must be one."""
        return next(iter(self.failures.values()))


class ColumnStatistics:
    """What the blocks of a column have shown so far.

    Attributes:
        results: For each kind still in question, how its parser has fared.
        first_failures: For each kind that was tried, the first cell that did not fit it.
        filled_count: How many cells have a value.
        first_cell: The first of those.
        ambiguous_cell: A cell that two parsers of one family read differently.
        date_without_century: A date whose two-digit year may well be in the wrong century.
        cell_by_symbol: The first number with each currency sign, with "%", or with neither ("").
        stored_family: What the column's Arrow type says that it is, or None for text.
        is_declared_category: Whether the column was stored as categorical.
        is_float32: Whether the column was stored as float32.
        would_lose_digits: Whether reading it as numbers would drop leading zeros or final digits.
        with_unit_count: How many cells are a number followed by a unit.
        place_by_text: Where each text first occurs, until there are over MAX_LOCATED_TEXTS.
        sample: The counts of the texts in the first filled cells, in order of first occurrence.
    """

    def __init__(self, kinds: list[str], is_family_fixed: bool) -> None:
        """Tries the parsers of `kinds`. If `is_family_fixed`, no Arrow type can rule them out."""
        self._is_family_fixed = is_family_fixed
        self.results = {kind: ParserResults() for kind in kinds}
        self.first_failures: dict[str, LocatedCell] = {}
        self.filled_count = 0
        self.first_cell: LocatedCell | None = None
        self.ambiguous_cell: LocatedCell | None = None
        self.date_without_century: LocatedCell | None = None
        self.cell_by_symbol: dict[str, LocatedCell] = {}
        self.stored_family: str | None = None
        self.is_declared_category = False
        self.is_float32 = True
        self.would_lose_digits = False
        self.with_unit_count = 0
        self.place_by_text: dict[str, str] = {}
        self.sample: collections.Counter[str] = collections.Counter()

    def fitting_kinds(self, family: str) -> list[str]:
        """Returns the kinds of one family whose parsers have read every cell."""
        return [
            kind
            for kind, results in self.results.items()
            if family_of(kind) == family and not results.failure_count
        ]

    def add(self, cells: Cells, block: RowBlock) -> None:
        """Takes in the column's `cells` from one block of rows."""
        filled = np.flatnonzero(~cells.is_missing)
        if not len(filled):
            return
        located = _LocatedCells(cells, block)
        self._add_to_sample(cells, filled)
        self.filled_count += len(filled)
        self.first_cell = self.first_cell or located.at(filled[0])
        self._note_type(cells)
        if cells.family is None:
            self._note_texts(located, filled)
        else:
            self._narrow_to_family(cells.family)

        values_by_kind = {kind: cells.as_numbers(kind) for kind in self.results}
        for kind, values in values_by_kind.items():
            self._note_parsed(kind, values, located, filled)
        fitting = {
            kind: results for kind, results in self.results.items() if not results.failure_count
        }
        if fitting:
            self.results = fitting  # The other kinds can no longer fit the whole column.
            self._note_ambiguity(values_by_kind, located, filled)

    def _add_to_sample(self, cells: Cells, filled: np.ndarray) -> None:
        room = _SAMPLE_SIZE - self.filled_count
        if room > 0:
            codes, texts = cells.texts
            self.sample.update(texts.take(codes[filled[:room]]).to_pylist())

    def _note_type(self, cells: Cells) -> None:
        dtype = cells.array.type
        self.stored_family = cells.family or self.stored_family
        self.is_declared_category |= cells.is_declared_category
        self.is_float32 &= getattr(dtype, "value_type", dtype) == pa.float32()
        if pa.types.is_integer(dtype):
            largest = np.nanmax(np.abs(cells.as_numbers("number")))
            self.would_lose_digits |= bool(largest >= _MIN_LONG_INTEGER)

    def _note_texts(self, located: _LocatedCells, filled: np.ndarray) -> None:
        codes, texts = located.cells.texts
        self.would_lose_digits |= bool(parsers.matches(texts, _LOSES_DIGITS).any())
        # With at most two kinds left, the column is plainly of numbers, or plainly of another kind.
        if len(self.results) > 2:
            self.with_unit_count += parsers.matches(texts, _NUMBER_WITH_UNIT)[codes].sum()
        if len(self.place_by_text) <= MAX_LOCATED_TEXTS:
            for row in _first_occurrences(codes, filled, MAX_LOCATED_TEXTS + 1):
                cell = located.at(row)
                self.place_by_text.setdefault(cell.text, cell.where)

    def _narrow_to_family(self, family: str) -> None:
        """Keeps only the first kind of `family`, since typed cells need no parser."""
        kinds = [kind for kind in self.results if family_of(kind) == family]
        if kinds:
            self.results = {kinds[0]: self.results[kinds[0]]}
        elif not self._is_family_fixed:
            self.results = {}

    def _note_parsed(
        self, kind: str, values: np.ndarray, located: _LocatedCells, filled: np.ndarray
    ) -> None:
        results = self.results[kind]
        is_parsed = ~np.isnan(values[filled])
        if len(results.values) <= 2 * FEW:
            for row in _first_occurrences(values, filled[is_parsed], 2 * FEW + 1):
                results.values.setdefault(values[row], located.at(row))
        failed = filled[~is_parsed]
        if len(failed):
            _note_failures(results, located, failed)
            self.first_failures.setdefault(kind, results.first_failure)

        if located.cells.family is None:
            if family_of(kind) == "number":
                self._note_symbols(located, np.flatnonzero(np.abs(values) > 0))
            elif family_of(kind) == "date" and not results.failure_count:
                self._note_century(located, np.flatnonzero(values >= _SECONDS_UNTIL_2040))

    def _note_symbols(self, located: _LocatedCells, nonzero_rows: np.ndarray) -> None:
        if not len(nonzero_rows):
            return
        codes, texts = located.cells.texts
        code_points = np.zeros(len(texts), int)  # Of each text's symbol, or 0 if it has none.
        has_symbol = parsers.matches(texts, _UNIT_SYMBOL)
        if has_symbol.any():
            symbols = pc.extract_regex(texts.filter(has_symbol), f"(?P<symbol>{_UNIT_SYMBOL})")
            code_points[has_symbol] = [ord(symbol) for symbol in symbols.field(0).to_pylist()]
        code_point_by_row = code_points[codes]
        for row in _first_occurrences(code_point_by_row, nonzero_rows, FEW):
            symbol = chr(code_point_by_row[row]) if code_point_by_row[row] else ""
            self.cell_by_symbol.setdefault(symbol, located.at(row))

    def _note_century(self, located: _LocatedCells, late_rows: np.ndarray) -> None:
        if self.date_without_century or not len(late_rows):
            return
        codes, texts = located.cells.texts
        has_full_year = parsers.matches(texts, r"\d{4}")[codes[late_rows]]
        rows = late_rows[~has_full_year]
        if len(rows):
            self.date_without_century = located.at(rows[0])

    def _note_ambiguity(
        self, values_by_kind: Mapping[str, np.ndarray], located: _LocatedCells, filled: np.ndarray
    ) -> None:
        for kind, rival in itertools.combinations(self.results, 2):
            if self.ambiguous_cell or family_of(kind) != family_of(rival):
                continue
            differing = filled[values_by_kind[kind][filled] != values_by_kind[rival][filled]]
            if len(differing):
                self.ambiguous_cell = located.at(differing[0])


def _note_failures(results: ParserResults, located: _LocatedCells, rows: np.ndarray) -> None:
    codes, texts = located.cells.texts
    results.failure_count += len(rows)
    results.has_failure_with_digits |= bool(parsers.matches(texts, _HAS_DIGITS)[codes[rows]].any())
    if len(results.failures) <= FEW:
        for row in _first_occurrences(codes, rows, FEW + 1):
            cell = located.at(row)
            results.failures.setdefault(cell.text, cell)


def _first_occurrences(values: np.ndarray, rows: np.ndarray, limit: int) -> np.ndarray:
    """Returns up to `limit` of `rows`, in order: those that are the first with their value."""
    _, positions = np.unique(values[rows], return_index=True)
    return rows[np.sort(positions)[:limit]]
