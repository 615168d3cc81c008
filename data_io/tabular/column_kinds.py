"""Decides the kind of each column of a table, from its statistics and what the user says."""

import dataclasses
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from data_io.base.splits import words_of
from data_io.base.text import normalize_header
from data_io.schema import FALSE_WORDS, TRUE_WORDS, Field, family_of
from data_io.tabular import categories, doubts, parsers
from data_io.tabular.cells import UNREADABLE
from data_io.tabular.column_statistics import (
    FEW,
    SAMPLE_SIZE,
    ColumnStatistics,
    LocatedCell,
    ParserResults,
)
from data_io.tabular.parsers import PARSERS

_ID_WORDS = {"id", "uuid", "guid"}
# What pandas and R call the row names that they saved, or read back without a name.
_SAVED_INDEX = re.compile(r"(?i)id|unnamed[:_ ]+[\d.]+|__index_level_\d+__|\.\.\.1")
_ROW_NAME_HEADER = re.compile(r"id|index|idx|key|row(id|names?|number)?|level0|unnamed\d*")
_CODE_NAME = re.compile(r"(zip|postcode|postal|plz|fips|(?<! of )code)$")
_NUMBER_WITH_UNIT = r"^[-+]?(\d+[.,]\d+ ?|\d+ |\d+°)[\pL°]\S{0,7}$"
_NEARLY_ALL = 0.9
_MIN_ROWS_FOR_IDS = 20  # In fewer rows, values may all differ by chance.
_MAX_CATEGORIES_WITH_UNITS = 30  # A few values such as "16 GB" are plausible categories.
_FAMILY_NOUNS = {
    "number": "a number",
    "boolean": "yes or no",
    "date": "a date",
    "image": "an image's name",
}
_CATEGORY_FIELD = Field("string", kind="category")


@dataclasses.dataclass(frozen=True)
class ColumnHint:
    """What is known about a column before it is read.

    Attributes:
        kind: The kind to read it as, or None to infer that.
        is_from_user: Whether `kind` was given with `--column`, rather than taken from training.
        trained: The column's field in the training table, when other data is read.
        missing: The texts that mean a missing value, in the form of `Field.missing`. It is () if
            neither the user nor the training table tells, and the column's values then decide.
        is_group: Whether it is the column of `--group`, whose spelling decides the holdout.
    """

    kind: str | None = None
    is_from_user: bool = False
    trained: Field | None = None
    missing: tuple[str, ...] = ()
    is_group: bool = False

    def empty_statistics(self) -> ColumnStatistics:
        """Returns statistics that will try every parser which the hint allows."""
        if not self.kind or self.kind == "id":
            left_as_written = ("year_month", "numeric_date") if self.is_group else ()
            kinds = [kind for kind in PARSERS if kind not in left_as_written]
            return ColumnStatistics(kinds, is_family_fixed=False)
        kinds = [kind for kind in PARSERS if family_of(kind) == family_of(self.kind)]
        return ColumnStatistics(kinds, is_family_fixed=True)


@dataclasses.dataclass(frozen=True)
class ColumnDecision:
    """How a column is to be read.

    Attributes:
        field: Its type and kind.
        is_id: Whether it names the rows, and so is not to be learnt from.
        fault: What is wrong with it. This is raised only if the column is used.
        has_bad_cells: Whether cells that do not fit are bad rows, rather than missing values.
        notice: Something to tell the user.
        doubt: A question about its values, for a run that has not begun.
    """

    field: Field
    is_id: bool = False
    fault: str | None = None
    has_bad_cells: bool = False
    notice: str | None = None
    doubt: doubts.Doubt | None = None


def decide_kinds(
    statistics: Mapping[str, ColumnStatistics],
    hints: Mapping[str, ColumnHint],
    delimiters: Collection[str],
) -> dict[str, ColumnDecision]:
    """Returns how to read each column, by its name. `delimiters` are those of the table's files."""
    missing_words = {
        word
        for column in statistics.values()
        if column.fitting_kinds("number") or column.fitting_kinds("date")
        for word in column.cell_by_missing_word
        if column.filled_count
    }
    table = _Table(statistics.keys(), delimiters, _number_kind(statistics.values()), missing_words)
    return {name: _Column(name, statistics[name], hints[name], table).decide() for name in hints}


def describe_bad_cell(name: str, text: str, field: Field) -> str:
    """Returns the cause of a fault, for a cell that does not fit its column's `field`."""
    expected = f"a list of {field.shape[0]} numbers" if field.shape else _FAMILY_NOUNS[field.family]
    return f"its '{name}' is {text[:40]!r}, and not {expected}"


def _number_kind(statistics: Collection[ColumnStatistics]) -> str | None:
    """Returns "number" or "decimal_comma", if the columns that show which one it is all agree.

    That tells whether 1.234 in another column is about one or about a thousand.
    """
    kinds = set()
    for column in statistics:
        fitting = column.fitting_kinds("number")
        if len(fitting) == 1 and not column.stored_family and fitting[0] != "time":
            kinds.add(fitting[0])
    return kinds.pop() if len(kinds) == 1 else None


class _Table(NamedTuple):
    """What the rest of a table tells about a column."""

    names: Collection[str]
    delimiters: Collection[str]  # A typed format has the empty one.
    number_kind: str | None
    missing_words: Collection[str]  # Those that its columns of numbers and dates have.


@dataclasses.dataclass(frozen=True)
class _Column:
    """All that bears on one column's kind."""

    name: str
    statistics: ColumnStatistics
    hint: ColumnHint
    table: _Table

    def decide(self) -> ColumnDecision:
        statistics = self.statistics
        hinted = self.hint.kind
        if statistics.stored_family == UNREADABLE and statistics.first_cell:
            where, type_name = statistics.first_cell
            fault = (
                f"{where}: '{self.name}' is of a type that cannot be learnt from {type_name}. "
                "Save it as numbers or text, or leave it out of INPUTS."
            )
            return ColumnDecision(_CATEGORY_FIELD, fault=fault)
        if hinted and family_of(hinted) == "category":
            if self.hint.trained and self.hint.trained.kind == hinted:
                return ColumnDecision(self.hint.trained)
            return self._decide_for_categories(hinted)
        if hinted == "image" and not statistics.stored_family:  # Names may lack their extensions.
            return ColumnDecision(Field("string", kind="image"))
        if not statistics.filled_count:
            kind = hinted if hinted and hinted in PARSERS else "number"
            field = self.hint.trained or self._make_field(kind, ParserResults())
            return ColumnDecision(field, is_id=hinted == "id")
        if hinted and hinted != "id":
            return self._decide_by_parser()
        if decision := self._decide_by_id_name():
            return decision
        return self._decide_by_parser() if self._is_meant_to_parse() else self._decide_for_text()

    def _best_parser(self) -> tuple[str, ParserResults]:
        """Returns the first of the kinds with the fewest failures, and its results."""
        results = self.statistics.results
        if not results:
            return "", ParserResults()
        kind = min(results, key=lambda kind: results[kind].failure_count)
        return kind, results[kind]

    @functools.cached_property
    def _whole_numbers(self) -> np.ndarray | None:
        """The column's first values, if it has only numbers and these are whole."""
        if "number" not in self.statistics.fitting_kinds("number"):
            return None
        numbers = self.statistics.results["number"].sample
        return None if np.any(numbers % 1) else numbers

    @functools.cached_property
    def _distinct_texts(self) -> pa.Array:
        """The column's texts or, if they are many, those of its sample."""
        texts = self.statistics.distinct.texts
        are_few = 0 < len(texts) <= categories.MAX_FEW_CATEGORIES and self._whole_numbers is None
        return texts if are_few else self.statistics.sample_texts().unique()

    def _is_nearly_unique(self) -> bool:
        sample_size = min(self.statistics.filled_count, SAMPLE_SIZE)
        return len(self._distinct_texts) >= _NEARLY_ALL * sample_size

    def _counts_rows(self) -> bool:
        """Returns whether the column numbers the rows, of which some may have been dropped."""
        numbers = self._whole_numbers
        if numbers is None or len(numbers) < _MIN_ROWS_FOR_IDS or numbers.min() < 0:
            return False
        steps = np.diff(numbers)
        mostly_counts = np.mean(steps == 1) > 0.5
        if _ROW_NAME_HEADER.fullmatch(normalize_header(self.name)):
            return bool(mostly_counts)
        # R calls row names X when it reads them back. Beside a Y, that is a coordinate.
        if re.fullmatch(r"X(\.\d)?", self.name) and "Y" not in self.table.names:
            return len(np.unique(numbers)) == len(numbers)
        return bool(mostly_counts and numbers[0] <= 2 and steps.min() > 0)

    def _decide_by_id_name(self) -> ColumnDecision | None:
        """Decides for a column that is named as an id or a code. Returns None for any other."""
        kind, results = self._best_parser()
        parses = bool(kind) and not results.failure_count
        is_whole = self._whole_numbers is not None
        words = words_of(self.name)
        if parses and family_of(kind) == "date" and self.hint.kind != "id":
            return None  # A saved index of dates is the time of each row.
        if not (self.hint.kind == "id" or _SAVED_INDEX.fullmatch(self.name)):
            if is_whole and _CODE_NAME.search(" ".join(words)):
                return self._decide_for_text()
            has_id_word = bool(words) and (words[0] in _ID_WORDS or words[-1] in _ID_WORDS)
            is_named = has_id_word or _ROW_NAME_HEADER.fullmatch(normalize_header(self.name))
            if not is_named or (parses and not is_whole):
                return None
            if not self._is_nearly_unique():  # With repeats, `store_id` holds categories.
                return self._decide_for_categories(None) if has_id_word else None

        if (is_whole and not self.statistics.would_lose_digits) or (parses and kind == "image"):
            return ColumnDecision(self._make_field(kind, results), is_id=kind != "image")
        return ColumnDecision(Field("string", kind="code"), is_id=True)

    def _is_meant_to_parse(self) -> bool:
        """Returns whether a parser fits the column, or so nearly that the rest are mistakes."""
        statistics = self.statistics
        kind, results = self._best_parser()
        if statistics.is_declared_category or not results.parsed_count:
            return False
        if statistics.would_lose_digits and self._whole_numbers is not None:
            return False  # These are codes, such as postcodes.
        if kind == "boolean":  # "Maybe" or "None" makes three categories. A lone "F" is not false.
            words = statistics.cell_by_missing_word.keys() - {""}
            if any(self.table.delimiters) and not self.hint.missing:
                words = (words & {"None", "none"}) - set(self.table.missing_words)
            spellings = [cell.text for cell in results.extremes.values()]
            letters = {text.lower() for text in self._distinct_texts.to_pylist()}
            if {"n", "f"} <= letters or {"y", "t"} <= letters:  # These are one-letter codes.
                return False
            return not (results.failure_count or words) and len("".join(spellings)) > 1
        if kind == "year_month":  # Seasons such as 2012-13 are no mistakes.
            return not results.failure_count
        has_few_failures = results.failure_count <= (1 - _NEARLY_ALL) * statistics.filled_count
        failing = len(results.failures)
        return has_few_failures or (failing <= FEW and len(np.unique(results.sample)) > 2 * failing)

    def _decide_for_text(self) -> ColumnDecision:
        statistics = self.statistics
        texts = self._distinct_texts[: categories.MAX_FEW_CATEGORIES]
        has_many = len(texts) > _MAX_CATEGORIES_WITH_UNITS
        if has_many and parsers.matches(texts, _NUMBER_WITH_UNIT).mean() >= _NEARLY_ALL:
            assert statistics.first_cell
            fault = (
                f"{statistics.first_cell.quote(self.name)}, a number with a unit. Put the unit in "
                f"the header, or pass {self._flag('category')}."
            )
            return ColumnDecision(_CATEGORY_FIELD, fault=fault)
        if self._is_nearly_unique() and statistics.filled_count >= _MIN_ROWS_FOR_IDS:
            return ColumnDecision(
                categories.make_field("category", statistics, self.hint.missing), is_id=True
            )
        decision = self._decide_for_categories(None)
        return dataclasses.replace(
            decision, fault=categories.misspelling_fault(self.name, statistics)
        )

    def _decide_for_categories(self, hinted: str | None) -> ColumnDecision:
        """Decides which words are missing values, and whether letter case counts."""
        statistics = self.statistics
        kind = hinted or "category"
        missing: Sequence[str] = self.hint.missing
        doubt = None
        if self.hint.is_group and not missing:
            return ColumnDecision(Field("string", kind=kind))
        if any(self.table.delimiters) and not missing and kind != "code":
            elsewhere = self.table.missing_words
            missing, doubt = categories.decide_missing(self.name, statistics, elsewhere)
        if not hinted:
            kind, case_doubt = categories.decide_case(self.name, statistics, missing)
            doubt = case_doubt or doubt
        return ColumnDecision(categories.make_field(kind, statistics, missing), doubt=doubt)

    def _decide_by_parser(self) -> ColumnDecision:
        statistics = self.statistics
        kind, results = self._best_parser()
        if results.failure_count:
            return self._decide_with_failures(kind, results)

        rivals = statistics.fitting_kinds(family_of(kind))
        ambiguous_cell = statistics.ambiguous_cell
        fault: str | None
        if len(rivals) > 1 and ambiguous_cell:
            chosen = self._choose_among(rivals, ambiguous_cell)
            if not chosen:
                fault = doubts.ambiguity_fault(self.name, rivals, ambiguous_cell)
                return ColumnDecision(self._make_field(kind, results), fault=fault)
            kind, results = chosen, statistics.results[chosen]
        is_inferred_number = kind == "number" and not self.hint.kind
        if is_inferred_number and doubts.holds_dates(self.name, statistics):
            return ColumnDecision(self._make_field("numeric_date", results))

        field = self._make_field(kind, results)
        fault = self._ragged_list_fault(field, results) if kind == "list" else None
        if fault:
            return ColumnDecision(field, fault=fault, has_bad_cells=True)
        if is_inferred_number and self._counts_rows():
            return ColumnDecision(field, is_id=True)
        if field.family == "date":
            fault = doubts.date_fault(self.name, statistics, kind, self.hint.kind or "")
        elif not self.hint.is_from_user:
            fault = doubts.mixed_units_fault(self.name, statistics)
        return ColumnDecision(field, fault=fault, doubt=self._find_doubt(kind, results))

    def _find_doubt(self, kind: str, results: ParserResults) -> doubts.Doubt | None:
        if kind == "boolean" and not (self.hint.kind or self.hint.missing):
            _, doubt = categories.decide_missing(
                self.name, self.statistics, self.table.missing_words
            )
            return doubt
        doubt = None
        if kind == "number" and not self.hint.kind and self.statistics.first_cell:
            doubt = doubts.number_doubt(self.name, results, self.statistics.first_cell)
        if family_of(kind) == "number" and not (doubt or self.hint.missing or self.hint.trained):
            doubt = doubts.sentinel_doubt(self.name, results)
        return doubt

    def _decide_with_failures(self, kind: str, results: ParserResults) -> ColumnDecision:
        field = self._make_field(kind, results)
        where, text = next(iter(results.failures.values()))
        may_mean_missing = results.parsed_count > 0 and not results.has_failure_with_digits
        if may_mean_missing and self.hint.is_from_user:
            count = results.failure_count
            notice = f"{count:,} words in '{self.name}', such as {text!r}, are read as missing."
            return ColumnDecision(field, notice=notice)

        fixes = ["Correct it", "pass --skip_bad to leave such rows out"]
        if may_mean_missing:
            fixes.append(f"pass {self._flag(kind)} if such words mean a missing value")
        elif results.parsed_count:
            fixes.append(f"pass {doubts.flag('missing', self.name, text)} if it is a missing value")
        if self.hint.trained:
            precedent = "it was in training"
        else:
            precedent = f"{results.parsed_count:,} other values are"
            fixes.append(f"pass {self._flag('category')} if they are all names")
        fault = (
            f"{where}: {describe_bad_cell(self.name, text, field)}, as {precedent}. "
            f"{', '.join(fixes[:-1])}, or {fixes[-1]}."
        )
        return ColumnDecision(field, fault=fault, has_bad_cells=True)

    def _choose_among(self, rivals: list[str], ambiguous_cell: LocatedCell) -> str | None:
        """Returns the one of several fitting kinds that the hint or the rest of the table backs."""
        hinted = self.hint.kind
        if self.hint.is_from_user or "number" not in rivals:
            return hinted if hinted in rivals else None
        if self.table.number_kind:
            return self.table.number_kind
        # Files are delimited by semicolons where the decimal mark is a comma.
        has_semicolons = ";" in self.table.delimiters
        usual = "decimal_comma" if has_semicolons else "number"
        has_plain_point = "," not in ambiguous_cell.text and not has_semicolons
        return usual if has_plain_point or usual == hinted else None

    def _ragged_list_fault(self, field: Field, results: ParserResults) -> str | None:
        for length, cell in results.extremes.items():
            if (length,) != field.shape:
                return (
                    f"{cell.where}: its '{self.name}' is a list that does not have "
                    f"{field.shape[0]} numbers, as the others do. Pad the lists to one length, or "
                    "leave it out of INPUTS."
                )
        return None

    def _make_field(self, kind: str, results: ParserResults) -> Field:
        if kind == "image":
            return Field("string", kind=kind)
        if kind == "list":
            first_length = int(next(iter(results.sample), 1))
            shape = self.hint.trained.shape if self.hint.trained else (first_length,)
            return Field("float64", shape, kind=kind)
        missing = self.hint.missing if any(self.hint.missing) else ()
        if kind == "boolean":
            spellings = {value: cell.text for value, cell in results.extremes.items()}
            words = (spellings.get(0, FALSE_WORDS[0]), spellings.get(1, TRUE_WORDS[0]))
            return Field("float64", kind=kind, words=words, missing=missing)
        return Field("float64", kind=kind, missing=missing)

    def _flag(self, kind: str) -> str:
        """Returns the flag that makes this column be read as `kind`."""
        return doubts.flag("column", self.name, kind)
