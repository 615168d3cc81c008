"""Parsers for the ways in which text can spell a value.

Each takes an Arrow array of texts, and returns a number for each, or NaN where it does not fit.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_io.base.numbers import parse_numbers
from data_io.images.image_files import IMAGE_EXTENSIONS
from data_io.schema import FALSE_WORDS, TRUE_WORDS

Parser = Callable[[pa.Array], np.ndarray]

# Its groups are the days, hours, minutes and seconds.
_CLOCK = r"^(?:(\d{1,6}) days?,? )?(\d{1,6}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?$"
_SECONDS_PER_CLOCK_GROUP = (86400, 3600, 60, 1)
_TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_LIKE_A_DATE = (
    r"^(\d{1,4}[-/. ]+(\d\d?|[A-Za-z]{3,9})|[A-Za-z]{3,9}[-/. ]+\d\d?)[-/., ]+\d{1,4}(\b|T)"
)
_DATE_PARTS = r"^(\w+)[-/. ]+(\w+)[-/., ]+(\d+),?"
_MONTH_NAME_FORMATS = [
    f"{day_and_month}-{year}"
    for day_and_month in ("%d-%b", "%d-%B", "%b-%d", "%B-%d")
    for year in ("%Y", "%y")
]
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_MONTH_FORMATS = ("%Y-%m", "%m-%Y", "%b-%Y", "%B-%Y", "%Y-%b", "%Y-%B", "%YM%m")
_EXCEL_DAYS_TO_1970 = 25_569
_LIST_ELEMENT = r"([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan|NaN)"
_LIST = rf"^[\[(]\s*{_LIST_ELEMENT}([,;\s]+{_LIST_ELEMENT})*\s*[\])]$"


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    """Returns whether the regular expression is found in each text."""
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def to_seconds(times: pa.Array) -> np.ndarray:
    """Converts timestamps, durations or times of day to seconds, rounded to the millisecond."""
    ticks = times.view(pa.int32() if times.type.bit_width == 32 else pa.int64())
    ticks = ticks.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.round(ticks / _TICKS_PER_SECOND[times.type.unit], 3)


def parse_lists(texts: pa.Array) -> pa.Array:
    """Parses `[1, 2.5]` or `[1. 2.5]` into a list of floats. Other texts become null."""
    contents = pc.replace_substring_regex(texts, r"^.\s*|\s*.$|\B\+", "")  # Brackets and signs.
    contents = pc.if_else(matches(texts, _LIST), contents, None)
    return pc.split_pattern_regex(contents, r"[,;\s]+").cast(pa.list_(pa.float64()))


def list_lengths(lists: pa.Array) -> np.ndarray:
    """Returns the length of each list, or NaN for a null."""
    return pc.list_value_length(lists).cast(pa.float64()).to_numpy(zero_copy_only=False)


def scatter(fits: np.ndarray, values: np.ndarray | float) -> np.ndarray:
    """Returns an array with `values` where `fits` is true, and NaN elsewhere."""
    result = np.full(len(fits), np.nan)
    result[fits] = values
    return result


def _parse_number(texts: pa.Array) -> np.ndarray:
    with contextlib.suppress(pa.ArrowInvalid):
        return texts.cast(pa.float64()).to_numpy()  # The fast path: all are plain.
    return parse_numbers(texts, decimal_mark=".")


def _parse_time(texts: pa.Array) -> np.ndarray:
    """Parses a time of day or a duration into seconds: 18:47, 18:47:35.5 or 1 days 05:14:15."""
    fits = matches(texts, _CLOCK)
    clocks = texts.filter(fits)
    # The leading zero makes a number of a group that is absent.
    groups = [
        pc.replace_substring_regex(clocks, _CLOCK, rf"0\{group}").cast(pa.float64())
        for group in (1, 2, 3, 4)
    ]
    return scatter(fits, np.dot(_SECONDS_PER_CLOCK_GROUP, groups))


def _parse_boolean(texts: pa.Array) -> np.ndarray:
    words = pa.array([*FALSE_WORDS, *TRUE_WORDS])
    positions = pc.index_in(pc.utf8_lower(texts), words).to_numpy(zero_copy_only=False)
    return np.where(np.isnan(positions), np.nan, positions >= len(FALSE_WORDS))


def _parse_date(texts: pa.Array, numeric_formats: Sequence[str]) -> np.ndarray:
    """Parses dates into seconds since 1970: in `numeric_formats`, or in any unambiguous format."""
    fits = matches(texts, _LIKE_A_DATE)
    if not fits.any():
        return np.full(len(texts), np.nan)
    dates = pc.replace_substring_regex(texts.filter(fits), _DATE_PARTS, r"\1-\2-\3")
    dates = pc.replace_substring_regex(dates, " ?UTC$", "Z")
    day_formats = (*numeric_formats, *_MONTH_NAME_FORMATS)
    formats = ["ISO8601", *(day + time for time in _TIME_FORMATS for day in day_formats)]
    return scatter(fits, _parse_by_formats(dates, formats))


def _parse_month(texts: pa.Array) -> np.ndarray:
    """Parses 2021-03, 03/2021, March 2021 or 2021M03 into the time at which the month begins."""
    fits = matches(texts, r"^(\d{4}[-/ M](\d\d|[A-Za-z]{3,9})|(\d\d|[A-Za-z]{3,9})[-/ ]\d{4})$")
    fits &= matches(texts, r"(^|\D)(1[89]|2[01])\d\d")
    months = pc.replace_substring_regex(texts.filter(fits), "[/ ]", "-")
    return scatter(fits, _parse_by_formats(months, _MONTH_FORMATS))


def _parse_by_formats(dates: pa.Array, formats: Sequence[str]) -> np.ndarray:
    import pandas as pd  # It is slow to import, but its parser refuses days that do not exist.

    seconds = np.full(len(dates), np.nan)
    unparsed = dates.to_pandas()
    for date_format in formats:
        if unparsed.empty:
            break
        parsed = pd.to_datetime(unparsed, format=date_format, errors="coerce", utc=True).dropna()
        seconds[parsed.index] = to_seconds(pa.array(parsed))
        unparsed = unparsed.drop(parsed.index)
    return seconds


def dates_from_numbers(numbers: np.ndarray) -> np.ndarray:
    """Reads numbers as dates, in seconds since 1970. The size of each tells how it is meant."""
    digits = np.where(numbers < 1e6, numbers * 100 + 1, numbers)  # A month begins on its first day.
    is_digits = (digits >= 1900_00_00) & (digits < 2100_00_00) & (numbers % 1 == 0)
    year_and_month, day = np.divmod(digits[is_digits].astype(int), 100)
    year, month = np.divmod(year_and_month, 100)
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    exists = (days.astype("datetime64[M]") == months) & (month >= 1) & (month <= 12)
    seconds = scatter(is_digits, np.where(exists, days.astype(int) * 86_400.0, np.nan))
    for least, limit, in_seconds in (
        (1e4, 73_051, (numbers - _EXCEL_DAYS_TO_1970) * 86_400),  # Excel's days, up to 2100.
        (1e8, 4e9, numbers),  # Unix time in seconds, and in milliseconds.
        (1e11, 4e12, numbers / 1000),
    ):
        seconds = np.where((numbers >= least) & (numbers < limit), in_seconds, seconds)
    return np.round(seconds, 3)


def _parse_list_length(texts: pa.Array) -> np.ndarray:
    return list_lengths(parse_lists(texts))


def _parse_image_name(texts: pa.Array) -> np.ndarray:
    """Gives 1 for the name of an image file. A web address does not count."""
    extensions = "|".join(extension.removeprefix(".") for extension in IMAGE_EXTENSIONS)
    has_extension = matches(texts, rf"(?i)\.({extensions})$")
    return scatter(has_extension & ~matches(texts, "^https?://"), 1.0)


# The parser for each kind of column. The first that fits a whole column is taken.
PARSERS: Mapping[str, Parser] = {
    "number": _parse_number,
    "decimal_comma": functools.partial(parse_numbers, decimal_mark=","),
    "time": _parse_time,
    "boolean": _parse_boolean,
    "date": functools.partial(_parse_date, numeric_formats=()),
    "day_first": functools.partial(_parse_date, numeric_formats=("%d-%m-%Y", "%d-%m-%y")),
    "month_first": functools.partial(_parse_date, numeric_formats=("%m-%d-%Y", "%m-%d-%y")),
    "year_first": functools.partial(_parse_date, numeric_formats=("%y-%m-%d",)),
    "year_month": _parse_month,
    "numeric_date": lambda texts: dates_from_numbers(_parse_number(texts)),
    "list": _parse_list_length,
    "image": _parse_image_name,
}
