"""Questions about numbers and dates that can be read in two ways, each with its answers."""

import re
import shlex
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from data_io.base.splits import words_of
from data_io.tabular import dates
from data_io.tabular.column_statistics import ColumnStatistics, LocatedCell, ParserResults

_NINES = re.compile(r"-9|-?9{2,}(\.9+|\.25)?")
# The distance of a value from the others, in units of their range.
_FAR = 3
_APART = 0.25
_MAX_SENTINELS = 3  # Surveys tell "refused" from "not known" by codes such as 997, 998 and 999.
_MIN_MEASURED_VALUES = 10
_MIN_REPEATS = 3
# These are matched against a name's words, joined by spaces.
_DATE_NAME = re.compile(
    r"(?<!up)(?<!candi)(?<! to )date\b|datetime|timestamp|datum|fecha|^(dob|day|month|period)$"
)
_TIME_NAME = re.compile(r"time|\b(ts|dt|at|on|epoch|unix|utc|created|updated|modified)\b")
_DATE_ORDERS = {"day_first", "month_first", "year_first"}
_YEAR = 365.25 * 86_400


class Doubt(NamedTuple):
    """A question that only the user can answer. Until then, the column's values stay as written.

    Attributes:
        message: What was found, and the flags that answer the question.
        blocks_inputs: Whether it also stops a job that only learns from the column. Any doubt
            stops a job that is to predict the column.
    """

    message: str
    blocks_inputs: bool


def flag(name: str, column: str, value: str) -> str:
    """Returns `--NAME=COLUMN:VALUE`, quoted for a shell."""
    return f"--{name}=" + shlex.quote(f"{column}:{value}")


def missing_flags(column: str, texts: Iterable[str]) -> str:
    """Returns the flags that make these texts missing values."""
    return " ".join(flag("missing", column, text) for text in texts)


def sentinel_doubt(name: str, results: ParserResults) -> Doubt | None:
    """Returns a doubt if a column's least or greatest number may stand for "not measured".

    Zero and a cap are not doubted. The model gives any value that lies apart a place of its own,
    so an input is refused only for a number like -999, which is hardly ever a measurement.
    """
    distinct = np.union1d(results.sample, list(results.extremes))
    for values in (distinct, distinct[::-1]):  # From each end inwards.
        value = float(values[0])
        codes, others = np.split(values, [_count_codes(values)])
        if abs(value) < 1 or value == 1 or len(others) < 2:
            continue
        distance = float(abs(codes[-1] - others[0]) / np.ptp(others))
        count = results.extreme_counts[value]
        is_measured = len(others) >= _MIN_MEASURED_VALUES
        is_far = distance > _FAR or (is_measured and value < 0 <= float(others.min()))
        repeats = count >= _MIN_REPEATS
        if _NINES.fullmatch(f"{value:.15g}"):
            is_price = others[0] % 10 == 9  # As 999 is, beside 799.
            is_doubted = is_far or (repeats and distance > _APART and not is_price)
            is_rare_code = value >= 999 and _MIN_REPEATS <= count < results.parsed_count / 2
            blocks_inputs = is_far and (value <= -99 or is_rare_code)
        else:
            is_spike = repeats and count > 2 * np.sum(results.sample == others[0])
            is_doubted = is_far and is_spike and is_measured and value.is_integer()
            blocks_inputs = False
        if is_doubted:
            cell = results.extremes[value]
            texts = [cell.text, *(f"{code:.15g}" for code in codes[1:])]
            message = (
                f"{cell.quote(name)} ({count:,} of {results.parsed_count:,} rows), apart from the "
                f"other values, {others.min():.6g} to {others.max():.6g}. Pass "
                f"{missing_flags(name, texts)} if it means a missing value, or "
                f"{missing_flags(name, [''])} if it is a number like the others."
            )
            return Doubt(message, blocks_inputs)
    return None


def _count_codes(values: np.ndarray) -> int:
    """Returns how many of the first values would be one set of codes, as 999 and 998 would."""
    following = values[1 : _MAX_SENTINELS + 1]
    are_alike = np.isclose(following, values[0], rtol=0.12, atol=0)
    if values[0] < 0 <= following.max(initial=-1):  # They are the only negative ones.
        are_alike = following < 0
    return 1 + int(np.sum(are_alike[:-1] & (following[:-1] % 1 == 0)))


def holds_dates(name: str, statistics: ColumnStatistics) -> bool:
    """Returns whether a column of numbers can only be dates, by its name and all its values."""
    if "numeric_date" not in statistics.fitting_kinds("date"):
        return False
    words = " ".join(words_of(name))
    parsed = statistics.results["numeric_date"]
    first_number = statistics.results["number"].sample[0]
    if 1e7 < first_number < 1e8:  # By chance, few numbers of eight digits are valid dates.
        return (
            bool(_DATE_NAME.search(words)) or len(np.unique(parsed.sample)) >= _MIN_MEASURED_VALUES
        )
    is_unix_time = first_number >= 1e8
    is_named = _DATE_NAME.search(words) or (is_unix_time and _TIME_NAME.search(words))
    return (
        bool(is_named) and min(parsed.extremes) > 10 * _YEAR and max(parsed.extremes) < 80 * _YEAR
    )


def number_doubt(name: str, results: ParserResults, first_cell: LocatedCell) -> Doubt | None:
    """Returns a doubt if a column's numbers may be dates or codes, and so no amounts."""
    numbers = results.sample
    if _DATE_NAME.search(" ".join(words_of(name))):
        if np.isnan(dates.from_numbers(numbers)).mean() > 0.5:
            return None
        kind, meaning = "numeric_date", "dates as Excel or Unix count them, or such as 20240131"
    else:
        distinct = np.unique(numbers)
        has_one_length = len({len(f"{number:.0f}") for number in (distinct[0], distinct[-1])}) == 1
        has_repeats = 2 < len(distinct) <= len(numbers) / 5
        is_scattered = np.ptp(distinct) > 100 * len(distinct) and np.mean(distinct % 10 > 0) > 0.5
        is_long = distinct[0] >= 10_000 and not np.any(distinct % 1)
        if not (is_long and has_one_length and has_repeats and is_scattered):
            return None
        kind, meaning = "category", "codes, such as postcodes"
    message = (
        f"{first_cell.quote(name)}. Pass {flag('column', name, kind)} if these are {meaning}, or "
        f"{flag('column', name, 'number')} if they are numbers."
    )
    return Doubt(message, blocks_inputs=kind != "category")


def ambiguity_fault(name: str, rivals: Sequence[str], cell: LocatedCell) -> str:
    """Returns the fault of a column that several kinds fit, though they read `cell` differently."""
    if "number" in rivals:
        question = "whether that mark is for decimals or for thousands"
    else:
        question = "which of its parts is the day"
    flags = " or ".join(flag("column", name, kind) for kind in rivals)
    return f"{cell.quote(name)}, and nothing in the column tells {question}. Pass {flags}."


def mixed_units_fault(name: str, statistics: ColumnStatistics) -> str | None:
    """Returns a fault if a column has several currencies, or only some percentages."""
    cell_by_symbol = dict(statistics.cell_by_symbol)
    # A bare amount is plainly in the others' currency, but 10 beside 5% is ambiguous.
    if "%" not in cell_by_symbol:
        cell_by_symbol.pop("", None)
    if len(cell_by_symbol) < 2:
        return None
    first, second, *_ = cell_by_symbol.values()
    return (
        f"{second.quote(name)}, and elsewhere {first.text!r}. Give them one unit, or pass "
        f"{flag('column', name, 'number')} if they have."
    )


def date_fault(name: str, statistics: ColumnStatistics, kind: str, hinted: str) -> str | None:
    """Returns a fault if dates are not in the `hinted` order, or do not tell their century."""
    cell = statistics.first_failures.get(hinted)
    if cell and kind != hinted and {kind, hinted} <= _DATE_ORDERS:
        return (
            f"{cell.quote(name)}, and was to be read as {hinted}. Correct it, or pass "
            f"{flag('column', name, kind)}."
        )
    if cell := statistics.date_without_century:
        return (
            f"{cell.quote(name)}, which does not tell its century. Save the years with four digits."
        )
    return None
