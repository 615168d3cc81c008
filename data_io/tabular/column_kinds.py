"""Decides the kind of each column of a table, from its statistics and what the user says."""

import dataclasses
import re
import shlex
from collections.abc import Collection, Mapping

from data_io.base.splits import words_of
from data_io.base.text import loose_spelling
from data_io.formats.image_lists.sheets import normalize_header
from data_io.schema import FALSE_WORDS, TRUE_WORDS, Field, family_of
from data_io.tabular.cells import UNREADABLE
from data_io.tabular.column_statistics import (
    FEW,
    MAX_LOCATED_TEXTS,
    ColumnStatistics,
    LocatedCell,
    ParserResults,
)
from data_io.tabular.parsers import PARSERS
from data_io.tabular.parts import UNNAMED_PREFIX

_ID_WORDS = {"id", "uuid", "guid"}
_ROW_NAME_HEADER = re.compile(r"id|index|idx|key|row(id|names?|number)?|(unnamed|indexlevel)\d*")
_NEARLY_ALL = 0.9
_MIN_ROWS_FOR_IDS = 20  # In fewer rows, values may all differ by chance.
_MAX_CATEGORIES_WITH_UNITS = 30  # A few values such as "16 GB" are plausible categories.
_DATE_ORDERS = {"day_first", "month_first", "year_first"}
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
    """

    kind: str | None = None
    is_from_user: bool = False
    trained: Field | None = None

    def empty_statistics(self) -> ColumnStatistics:
        """Returns statistics that will try every parser which the hint allows."""
        if not self.kind or self.kind == "id":
            return ColumnStatistics(list(PARSERS), is_family_fixed=False)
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
    """

    field: Field
    is_id: bool = False
    fault: str | None = None
    has_bad_cells: bool = False
    notice: str | None = None


def decide_kinds(
    statistics: Mapping[str, ColumnStatistics],
    hints: Mapping[str, ColumnHint],
    delimiters: Collection[str],
) -> dict[str, ColumnDecision]:
    """Returns how to read each column, by its name. `delimiters` are those of the table's files."""
    number_kind = _table_number_kind(statistics.values())
    has_semicolons = ";" in delimiters
    return {
        name: _Column(name, statistics[name], hints[name], number_kind, has_semicolons).decide()
        for name in statistics
    }


def describe_bad_cell(name: str, text: str, field: Field) -> str:
    """Returns the cause of a fault, for a cell that does not fit its column's `field`."""
    expected = f"a list of {field.shape[0]} numbers" if field.shape else _FAMILY_NOUNS[field.family]
    return f"its '{name}' is {text[:40]!r}, and not {expected}"


def _table_number_kind(statistics: Collection[ColumnStatistics]) -> str | None:
    """Returns "number" or "decimal_comma", if the columns that show which one it is all agree.

    That tells whether 1.234 in another column is about one or about a thousand.
    """
    kinds = set()
    for column in statistics:
        fitting = column.fitting_kinds("number")
        if len(fitting) == 1 and not column.stored_family and fitting[0] != "time":
            kinds.add(fitting[0])
    return kinds.pop() if len(kinds) == 1 else None


@dataclasses.dataclass(frozen=True)
class _Column:
    """All that bears on one column's kind."""

    name: str
    statistics: ColumnStatistics
    hint: ColumnHint
    table_number_kind: str | None
    has_semicolons: bool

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
            return ColumnDecision(Field("string", kind=hinted))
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

    def _is_nearly_unique(self) -> bool:
        sample = self.statistics.sample
        return len(sample) >= _NEARLY_ALL * sample.total()

    def _has_only_integers(self) -> bool:
        return all(re.fullmatch(r"-?\d+(\.0)?", text) for text in self.statistics.sample)

    def _is_row_counter(self) -> bool:
        """Returns whether the column counts up from 0 or from 1."""
        texts = list(self.statistics.sample.elements())
        if len(texts) < _MIN_ROWS_FOR_IDS:
            return False
        return any(texts == [str(start + row) for row in range(len(texts))] for start in (0, 1))

    def _decide_by_id_name(self) -> ColumnDecision | None:
        """Decides for a column that is named or hinted as an id. Returns None for any other."""
        kind, results = self._best_parser()
        parses = not results.failure_count
        header = normalize_header(self.name)
        is_surely_id = (
            self.hint.kind == "id" or header == "id" or self.name.startswith(UNNAMED_PREFIX)
        )
        has_only_integers = self._has_only_integers()
        if not is_surely_id:
            words = words_of(self.name)
            has_id_word = bool(words) and (words[0] in _ID_WORDS or words[-1] in _ID_WORDS)
            is_measurement = parses and not has_only_integers
            if is_measurement or not (has_id_word or _ROW_NAME_HEADER.fullmatch(header)):
                return None
            if not self._is_nearly_unique():  # With repeats, `store_id` holds categories.
                return ColumnDecision(_CATEGORY_FIELD) if has_id_word else None

        is_number = parses and has_only_integers and not self.statistics.would_lose_digits
        if is_number or (parses and kind == "image"):
            return ColumnDecision(self._make_field(kind, results), is_id=kind != "image")
        return ColumnDecision(Field("string", kind="code"), is_id=True)

    def _is_meant_to_parse(self) -> bool:
        """Returns whether a parser fits the column, or so nearly that the rest are mistakes."""
        statistics = self.statistics
        kind, results = self._best_parser()
        if statistics.is_declared_category:
            return False
        if kind == "number" and statistics.would_lose_digits and self._has_only_integers():
            return False  # These are codes, such as postcodes.
        if kind == "boolean":  # "Maybe" makes three categories, and a lone "F" is not false.
            if results.failure_count:
                return False
            return len(results.values) > 1 or len(max(statistics.sample)) > 1
        has_few_failures = results.failure_count <= (1 - _NEARLY_ALL) * statistics.filled_count
        failing_texts = len(results.failures)
        has_few_failing_texts = failing_texts <= FEW and len(results.values) > 2 * failing_texts
        return has_few_failures or has_few_failing_texts

    def _decide_for_text(self) -> ColumnDecision:
        statistics = self.statistics
        has_units = statistics.with_unit_count >= _NEARLY_ALL * statistics.filled_count
        if has_units and len(statistics.sample) > _MAX_CATEGORIES_WITH_UNITS:
            assert statistics.first_cell
            fault = (
                f"{self._quote(statistics.first_cell)}, a number with a unit. Put the unit in the "
                f"header, or pass {self._flag('category')}."
            )
            return ColumnDecision(_CATEGORY_FIELD, fault=fault)
        if self._is_nearly_unique() and statistics.filled_count >= _MIN_ROWS_FOR_IDS:
            return ColumnDecision(_CATEGORY_FIELD, is_id=True)
        return ColumnDecision(_CATEGORY_FIELD, fault=self._misspelling_fault())

    def _decide_by_parser(self) -> ColumnDecision:
        kind, results = self._best_parser()
        if results.failure_count:
            return self._decide_with_failures(kind, results)

        rivals = self.statistics.fitting_kinds(family_of(kind))
        ambiguous_cell = self.statistics.ambiguous_cell
        fault: str | None
        if len(rivals) > 1 and ambiguous_cell:
            chosen = self._choose_among(rivals, ambiguous_cell)
            if not chosen:
                fault = self._ambiguity_fault(rivals, ambiguous_cell)
                return ColumnDecision(self._make_field(kind, results), fault=fault)
            kind = chosen

        field = self._make_field(kind, results)
        fault = self._ragged_list_fault(field, results) if kind == "list" else None
        if fault:
            return ColumnDecision(field, fault=fault, has_bad_cells=True)
        is_id = kind == "number" and not self.hint.kind and self._is_row_counter()
        fault = self._mixed_units_fault() or self._date_fault(kind)
        return ColumnDecision(field, is_id=is_id, fault=fault)

    def _decide_with_failures(self, kind: str, results: ParserResults) -> ColumnDecision:
        field = self._make_field(kind, results)
        where, text = results.first_failure
        parsed_count = self.statistics.filled_count - results.failure_count
        may_mean_missing = parsed_count > 0 and not results.has_failure_with_digits
        if may_mean_missing and self.hint.is_from_user:
            count = results.failure_count
            notice = f"{count:,} words in '{self.name}', such as {text!r}, are read as missing."
            return ColumnDecision(field, notice=notice)

        fixes = ["Correct it", "pass --skip_bad to leave such rows out"]
        if may_mean_missing:
            fixes.append(f"pass {self._flag(kind)} if such words mean a missing value")
        if self.hint.trained:
            precedent = "it was in training"
        else:
            precedent = f"{parsed_count:,} other values are"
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
        if self.table_number_kind:
            return self.table_number_kind
        # Files are delimited by semicolons where the decimal mark is a comma.
        usual = "decimal_comma" if self.has_semicolons else "number"
        has_plain_point = "," not in ambiguous_cell.text and not self.has_semicolons
        return usual if has_plain_point or usual == hinted else None

    def _ambiguity_fault(self, rivals: list[str], cell: LocatedCell) -> str:
        if "number" in rivals:
            question = "whether that mark is for decimals or for thousands"
        else:
            question = "which of its parts is the day"
        flags = " or ".join(self._flag(kind) for kind in rivals)
        return f"{self._quote(cell)}, and nothing in the column tells {question}. Pass {flags}."

    def _misspelling_fault(self) -> str | None:
        """Returns a fault if two categories differ only by what looks like a slip in typing."""
        place_by_text = self.statistics.place_by_text
        if len(place_by_text) > MAX_LOCATED_TEXTS:
            return None  # Among very many names, some are nearly alike by chance.
        usual_spellings: dict[str, str] = {}
        for text in sorted(place_by_text, key=lambda text: -self.statistics.sample[text]):
            usual = usual_spellings.setdefault(loose_spelling(text), text)
            if usual.lower() != text.lower():
                cell = LocatedCell(place_by_text[text], text)
                return (
                    f"{self._quote(cell)}, and elsewhere {usual!r}. Spell them alike, or pass "
                    f"{self._flag('category')} if they differ."
                )
        return None

    def _ragged_list_fault(self, field: Field, results: ParserResults) -> str | None:
        for length, cell in results.values.items():
            if (length,) != field.shape:
                return (
                    f"{cell.where}: its '{self.name}' is a list that does not have "
                    f"{field.shape[0]} numbers, as the others do. Pad the lists to one length, or "
                    "leave it out of INPUTS."
                )
        return None

    def _mixed_units_fault(self) -> str | None:
        cell_by_symbol = dict(self.statistics.cell_by_symbol)
        # A bare amount is plainly in the others' currency, but 10 beside 5% is ambiguous.
        if "%" not in cell_by_symbol:
            cell_by_symbol.pop("", None)
        if len(cell_by_symbol) < 2 or self.hint.is_from_user:
            return None
        first, second, *_ = cell_by_symbol.values()
        return (
            f"{self._quote(second)}, and elsewhere {first.text!r}. Give them one unit, or pass "
            f"{self._flag('number')} if they have."
        )

    def _date_fault(self, kind: str) -> str | None:
        hinted = self.hint.kind or ""
        has_other_order = kind != hinted and {kind, hinted} <= _DATE_ORDERS
        cell = self.statistics.first_failures.get(hinted)
        if has_other_order and cell:
            return (
                f"{self._quote(cell)}, and was to be read as {hinted}. Correct it, or pass "
                f"{self._flag(kind)}."
            )
        cell = self.statistics.date_without_century
        if family_of(kind) == "date" and cell:
            return (
                f"{self._quote(cell)}, which does not tell its century. Save the years with four "
                "digits."
            )
        return None

    def _make_field(self, kind: str, results: ParserResults) -> Field:
        if kind == "image":
            return Field("string", kind=kind)
        if kind == "list":
            first_length = int(next(iter(results.values), 1))
            shape = self.hint.trained.shape if self.hint.trained else (first_length,)
            return Field("float64", shape, kind=kind)
        if kind == "boolean":
            spellings = {value: cell.text for value, cell in results.values.items()}
            words = (spellings.get(0, FALSE_WORDS[0]), spellings.get(1, TRUE_WORDS[0]))
            return Field("float64", kind=kind, words=words)
        return Field("float64", kind=kind)

    def _quote(self, cell: LocatedCell) -> str:
        return f"{cell.where}: '{self.name}' is {cell.text!r}"

    def _flag(self, kind: str) -> str:
        """Returns the flag that makes this column be read as `kind`."""
        return "--column=" + shlex.quote(f"{self.name}:{kind}")
