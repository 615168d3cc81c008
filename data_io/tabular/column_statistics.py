"""Gathers statistics in one pass over a column. `column_kinds` decides its kind from them."""

import collections
import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_io.schema import NO_NUMBER_WORDS, family_of
from data_io.tabular import parsers
from data_io.tabular.cells import MIN_LONG_INTEGER, Cells, is_any_of
from data_io.tabular.parts import RowBlock

FEW = 5  # Examples are kept until there are enough to tell "a few" from "more than that".
_MAX_MISSING_WORDS = 200
SAMPLE_SIZE = 50_000
_TRIAL_ROWS = 500
_MAX_FAILURES = 100  # A kind that fails more often than this, and than it fits, is ruled out.
# A float64 would lose leading zeros, or the last digits of a long integer.
_LOSES_DIGITS = r"^(0\d+|-?\d{16,})$"
_HAS_DIGITS = r"^[^#]*[1-9]"  # A spreadsheet's error, such as #DIV/0!, does not count.
# A two-digit year that is parsed as 2040 or later more likely meant 19xx.
_SECONDS_UNTIL_2040 = 70 * 365.25 * 86_400


class LocatedCell(NamedTuple):
    """A cell to quote in a message."""

    where: str
    text: str

    def quote(self, column: str) -> str:
        """Returns the start of a message about this cell."""
        return f"{self.where}: '{column}' is {self.text!r}"


class _LocatedCells(NamedTuple):
    """One column's cells, and the block of rows that says where each is."""

    cells: Cells
    block: RowBlock

    def at(self, row: int | np.integer) -> LocatedCell:
        row = int(row)
        return LocatedCell(self.block.where(row), self.cells.text(row))

    def note_texts(self, found: dict[str, LocatedCell], rows: np.ndarray, limit: int) -> None:
        """Adds the first of `rows` with each text to `found`, until that has over `limit`."""
        if len(found) <= limit and len(rows):
            if self.cells.plain:
                texts = self.cells.array.take(rows)
            else:
                texts = self.cells.texts.values.take(self.cells.texts.codes[rows])
            for text in texts.unique()[: limit + 1].to_pylist():
                if text not in found:
                    found[text] = self.at(rows[pc.index(texts, text).as_py()])


class DistinctTexts:
    """The texts of a column's filled cells, each with its first place, up to about SAMPLE_SIZE."""

    def __init__(self) -> None:
        self.texts = pa.array([], pa.string())
        self._origins: list[str] = []
        self._places = np.zeros(0, int)

    def add(self, cells: Cells, block: RowBlock) -> bool:
        """Takes in a block, and returns whether it may have had a new text."""
        if len(self.texts) > SAMPLE_SIZE:
            return True
        codes, texts = cells.texts
        is_new = ~pc.is_in(texts, self.texts).to_numpy(zero_copy_only=False)
        is_new &= ~is_any_of(texts, NO_NUMBER_WORDS)
        if not is_new.any():
            return False
        first_rows = np.full(len(texts), len(codes))
        np.minimum.at(first_rows, codes, np.arange(len(codes)))
        new_texts = texts.filter(is_new).unique()
        first_rows = first_rows[pc.index_in(new_texts, texts).to_numpy()]
        self.texts = pa.concat_arrays([self.texts, new_texts])
        self._origins += [block.origin] * len(new_texts)
        self._places = np.append(self._places, block.places[first_rows])
        return True

    def locate(self, text: str) -> LocatedCell:
        """Returns the first cell with one of the texts."""
        index = pc.index(self.texts, text).as_py()
        return LocatedCell(f"{self._origins[index]} {self._places[index]}", text)


@dataclasses.dataclass
class ParserResults:
    """How one parser has fared on a column.

    Attributes:
        parsed_count: How many cells it parsed.
        failure_count: How many filled cells it could not parse.
        failures: The first few of those, by their text.
        has_failure_with_digits: Whether one of those looks like a mistyped number, not a word.
        sample: The first values that it gave, in order.
        extremes: The least and the greatest value of each block, each with its first cell.
        extreme_counts: How often each of those occurs in the blocks whose extreme it is.
    """

    parsed_count: int = 0
    failure_count: int = 0
    failures: dict[str, LocatedCell] = dataclasses.field(default_factory=dict)
    has_failure_with_digits: bool = False
    sample: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    extremes: dict[float, LocatedCell] = dataclasses.field(default_factory=dict)
    extreme_counts: dict[float, int] = dataclasses.field(default_factory=collections.Counter)

    def add(self, values: np.ndarray, located: _LocatedCells) -> None:
        """Takes in what the parser gave for a block, which is NaN where it gave nothing."""
        is_unparsed = np.isnan(values)
        failed = np.flatnonzero(is_unparsed & ~located.cells.is_missing)
        if len(failed):
            codes, texts = located.cells.texts
            self.failure_count += len(failed)
            self.has_failure_with_digits |= parsers.matches(texts, _HAS_DIGITS)[codes[failed]].any()
            located.note_texts(self.failures, failed, FEW)
        if is_unparsed.all():
            return
        self.parsed_count += len(values) - int(np.count_nonzero(is_unparsed))
        if len(self.sample) < SAMPLE_SIZE:
            self.sample = np.append(self.sample, values[~is_unparsed])[:SAMPLE_SIZE]
        for extreme in {np.fmin.reduce(values), np.fmax.reduce(values)}:
            is_extreme = values == extreme
            self.extreme_counts[extreme] += int(np.count_nonzero(is_extreme))
            if extreme not in self.extremes:
                self.extremes[extreme] = located.at(is_extreme.argmax())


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
        distinct: Its texts, but for blocks that have only plain numbers or dates.
        cell_by_missing_word: The first cell with each text that may mean a missing value.
        stored_family: What the column's Arrow type says that it is, or None for text.
        is_declared_category: Whether the column was stored as categorical.
        is_float32: Whether the column was stored as float32.
        would_lose_digits: Whether reading it as numbers would drop leading zeros or final digits.
    """

    def __init__(self, kinds: list[str], is_family_fixed: bool) -> None:
        """Tries the parsers of `kinds`. If `is_family_fixed`, one of them always remains."""
        self._is_family_fixed = is_family_fixed
        self._sample: list[pa.Array] = []
        self.results = {kind: ParserResults() for kind in kinds}
        self.first_failures: dict[str, LocatedCell] = {}
        self.filled_count = 0
        self.first_cell: LocatedCell | None = None
        self.ambiguous_cell: LocatedCell | None = None
        self.date_without_century: LocatedCell | None = None
        self.cell_by_symbol: dict[str, LocatedCell] = {}
        self.distinct = DistinctTexts()
        self.cell_by_missing_word: dict[str, LocatedCell] = {}
        self.stored_family: str | None = None
        self.is_declared_category = False
        self.is_float32 = True
        self.would_lose_digits = False

    def fitting_kinds(self, family: str) -> list[str]:
        """Returns the kinds of one family whose parsers have read every cell."""
        return [
            kind
            for kind, results in self.results.items()
            if family_of(kind) == family and not results.failure_count
        ]

    def sample_texts(self) -> pa.Array:
        """Returns the texts of the first filled cells, in order."""
        encoded = (Cells(array).texts for array in self._sample)
        return pa.chunked_array([texts.take(codes) for codes, texts in encoded], pa.string())

    def add(self, cells: Cells, block: RowBlock) -> None:
        """Takes in the column's `cells` from one block of rows."""
        dtype = cells.array.type
        self.is_float32 &= getattr(dtype, "value_type", dtype) == pa.float32()
        self.is_declared_category |= cells.is_declared_category
        if not self.filled_count and not self._is_family_fixed and not cells.is_missing.all():
            self._rule_out_by_trial(cells, block)

        located = _LocatedCells(cells, block)
        missing_rows = np.flatnonzero(cells.is_missing)
        if not cells.family:
            located.note_texts(self.cell_by_missing_word, missing_rows, _MAX_MISSING_WORDS)
        if len(missing_rows) == len(cells.array):
            return
        if self.filled_count < SAMPLE_SIZE:
            self._sample.append(
                cells.array.filter(~cells.is_missing)[: SAMPLE_SIZE - self.filled_count]
            )
        self.filled_count += len(cells.array) - len(missing_rows)
        self.first_cell = self.first_cell or located.at(cells.is_missing.argmin())
        if cells.family:
            self._note_type(cells, cells.family)
        elif not cells.plain and not self._note_texts(located):
            return

        for kind, results in self.results.items():
            results.add(cells.as_numbers(kind), located)
            if results.failures:
                self.first_failures[kind] = next(iter(results.failures.values()))
        self._rule_out_kinds()
        if not cells.family:
            self._note_spellings(located)

    def _rule_out_by_trial(self, cells: Cells, block: RowBlock) -> None:
        """Drops the kinds that a few cells rule out, so that few parsers read all of them."""
        kinds = list(self.results)
        if cells.plain:
            possible = (*cells.plain.kinds, "decimal_comma", "numeric_date")
            kinds = [kind for kind in kinds if kind in possible]
        if len(cells.array) > _TRIAL_ROWS:
            filled_rows = np.flatnonzero(~cells.is_missing)
            some = Cells(cells.array.take(filled_rows[:: len(filled_rows) // _TRIAL_ROWS + 1]))
            if len(some.array) > _MAX_FAILURES and not some.family:
                parsing = [kind for kind in kinds if np.isfinite(some.as_numbers(kind)).any()]
                kinds = [kind for kind in kinds if kind == "number" or kind in parsing]
            trial = ColumnStatistics(kinds, is_family_fixed=False)
            trial.add(some, block)
            kinds = list(trial.results)
        self.results = {kind: self.results[kind] for kind in kinds}

    def _note_type(self, cells: Cells, family: str) -> None:
        """Keeps only the first kind of `family`, since typed cells need no parser."""
        self.stored_family = family
        if pa.types.is_integer(cells.array.type):
            self.would_lose_digits |= np.nanmax(abs(cells.as_numbers("number"))) >= MIN_LONG_INTEGER
        kinds = [kind for kind in self.results if family_of(kind) == family][:1]
        if kinds or not self._is_family_fixed:
            if family == "number" and "numeric_date" in self.results:
                kinds.append("numeric_date")
            self.results = {kind: self.results[kind] for kind in kinds}

    def _note_texts(self, located: _LocatedCells) -> bool:
        """Notes the block's distinct texts, and returns whether parsing them can tell anything."""
        texts = located.cells.texts.values
        if not self.distinct.add(*located):
            is_names = all(each.failure_count > each.parsed_count for each in self.results.values())
            return self._is_family_fixed or not is_names
        if "number" in self.results and not self.would_lose_digits:
            self.would_lose_digits = bool(parsers.matches(texts, _LOSES_DIGITS).any())
        return True

    def _rule_out_kinds(self) -> None:
        fitting = {kind: each for kind, each in self.results.items() if not each.failure_count}
        if "number" in fitting:
            fitting.pop("boolean", None)
        if fitting:
            self.results = fitting  # The other kinds can no longer fit the whole column.
        elif not self._is_family_fixed:
            for kind, results in list(self.results.items()):
                # Numbers may yet follow, if a table is sorted by a column that is often "unknown".
                has_a_chance = results.parsed_count or kind == "number"
                may_follow = has_a_chance and len(results.failures) <= FEW
                mostly_fails = results.failure_count > max(results.parsed_count, _MAX_FAILURES)
                if mostly_fails and not may_follow:
                    del self.results[kind]

    def _note_symbols(self, located: _LocatedCells, rows: np.ndarray) -> None:
        codes, texts = Cells(located.cells.array.take(rows)).texts
        symbols = pc.replace_substring_regex(texts, r"[^%\p{Sc}]+", "").take(codes)
        for symbol in symbols.unique():
            first_row = rows[pc.index(symbols, symbol).as_py()]
            self.cell_by_symbol.setdefault(symbol.as_py(), located.at(first_row))

    def _note_spellings(self, located: _LocatedCells) -> None:
        """Notes what is parsed, and yet may be misread: units, short years, and rival readings."""
        cells = located.cells
        number_kind = next((kind for kind in self.results if family_of(kind) == "number"), None)
        if number_kind and not (cells.plain and "" in self.cell_by_symbol):
            rows = np.flatnonzero(abs(cells.as_numbers(number_kind)) > 0)
            self._note_symbols(located, rows[:1] if cells.plain else rows)

        for kind in self.fitting_kinds("date"):
            is_late = cells.as_numbers(kind) >= _SECONDS_UNTIL_2040
            if not (self.date_without_century or cells.plain) and is_late.any():
                is_late &= ~parsers.matches(cells.texts.values, r"\d{4}")[cells.texts.codes]
                self.date_without_century = located.at(is_late.argmax()) if is_late.any() else None

        for family in ("number", "date"):
            for kind, rival in itertools.combinations(self.fitting_kinds(family), 2):
                differs = (cells.as_numbers(kind) != cells.as_numbers(rival)) & ~cells.is_missing
                if not self.ambiguous_cell and differs.any():
                    self.ambiguous_cell = located.at(differs.argmax())
