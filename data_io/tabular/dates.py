"""Parsers for dates. Each returns seconds since 1970, or NaN for what is no date."""

import collections
import contextlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_io.tabular.arrow_arrays import offsets_and_bytes, to_seconds

_DAY = 86_400
_EXCEL_DAYS_TO_1970 = 25_569
_MONTHS = "january february march april may june july august september october november december"
_MONTH_BY_NAME = {
    spelling: number
    for number, name in enumerate(_MONTHS.split(), 1)
    for spelling in (name, name[:3])
}
# The day on which each month begins, counted from 1970.
_MONTH_STARTS = np.arange("0000-01", "10000-02", dtype="M8[M]").astype("M8[D]").astype(np.int32)
_MAX_DIGITS = 15  # Of a fraction of a second.
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"000000000")

# Each letter stands for one part of a date: Y and y for a year of four and of two digits.
_PARTS = {
    "Y": r"(?P<year>\d{4})",
    "y": r"(?P<year>\d\d)",
    "m": r"(?P<month>\d\d?)",
    "b": rf"(?P<month_name>{'|'.join(_MONTH_BY_NAME)})",
    "d": r"(?P<day>\d\d?)",
}
_UNAMBIGUOUS_ORDERS = ("Ymd", "dbY", "bdY", "dby", "bdy")
_BASIC_ISO_DAY = r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)(?=t\d)"
# A time has all of its colons or none. Without them, each part has two digits.
_CLOCK = (
    r",?(?:[ t]+(?P<hour>\d\d|\d(?=:))(?:(?P<colon>:?)(?P<minute>\d\d|(?<=:)\d)"
    r"(?:(?P=colon)(?P<second>\d\d|(?<=:)\d)(?:\.(?P<fraction>\d+))?)?)? *(?P<half>[ap]m)?"
    r" ?(?:z|utc|(?P<sign>[-+])(?P<zone_hour>\d\d?):?(?P<zone_minute>\d\d)?)?)?"
)


def parse_dates(texts: pa.Array, orders: tuple[str, ...] = ()) -> np.ndarray:
    """Parses days, each with or without a time. Their parts are unambiguous, or in `orders`."""
    for zone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):  # The fast path: all are in ISO 8601.
            texts[:1].cast(pa.timestamp("us", zone))  # It is slow to fail on every text.
            return to_seconds(texts.cast(pa.timestamp("us", zone)))
    days = [_day_pattern(order) for order in (*orders, *_UNAMBIGUOUS_ORDERS)]
    return np.round(_parse(texts, [day + _CLOCK for day in (*days, _BASIC_ISO_DAY)]), 3)


def parse_months(texts: pa.Array) -> np.ndarray:
    """Parses 2021-03, 03/2021, March 2021 or 2021M03 into the time at which the month begins."""
    is_spelt_out = pc.match_substring_regex(texts, r"^[^.]*(1[89]|2[01])\d\d[^.]*$")
    months = pc.replace_substring_regex(pc.if_else(is_spelt_out, texts, ""), r"(\d)M(\d)", r"\1-\2")
    patterns = [_day_pattern(order) for order in ("Ymd", "mYd", "bYd", "Ybd")]
    return _parse(pc.binary_join_element_wise(months, "1", "-"), patterns)


def from_numbers(numbers: np.ndarray) -> np.ndarray:
    """Reads numbers as dates. The size of each tells how it is meant."""
    digits = np.where(numbers < 1e6, numbers * 100 + 1, numbers)  # A month begins on its first day.
    is_digits = (digits >= 1900_00_00) & (digits < 2100_00_00) & (numbers == np.floor(numbers))
    seconds = np.full(len(numbers), np.nan)
    digits = digits[is_digits].astype(int)
    seconds[is_digits] = _start_of_day(digits // 10_000, digits // 100 % 100, digits % 100)
    for least, limit, in_seconds in (
        (1e4, 73_051, (numbers - _EXCEL_DAYS_TO_1970) * _DAY),  # Excel's days, up to 2100.
        (1e8, 4e9, numbers),  # Unix time in seconds, and in milliseconds.
        (1e11, 4e12, numbers / 1000),
    ):
        seconds = np.where((numbers >= least) & (numbers < limit), in_seconds, seconds)
    return np.round(seconds, 3)


def _day_pattern(order: str) -> str:
    first, second, third = (_PARTS[letter] for letter in order)
    return rf"{first}[-/. ]+{second}[-/., ]+{third}"


def _parse(texts: pa.Array, patterns: Sequence[str]) -> np.ndarray:
    """Parses each text by the first pattern that it fits.

    Texts that differ only in their digits have one layout, such as 00/00/0000. A column has few
    layouts, so each is matched once, and the digits of its texts are read from their positions.
    """
    offsets, content = offsets_and_bytes(texts)
    zeroed = pa.py_buffer(content.tobytes().translate(_DIGITS_TO_ZEROS))
    layouts = pa.StringArray.from_buffers(len(texts), pa.py_buffer(offsets), zeroed)
    layouts = layouts.dictionary_encode()
    codes = layouts.indices.to_numpy()
    expressions = [re.compile(pattern, re.ASCII) for pattern in patterns]
    seconds = np.full(len(texts), np.nan)
    for code, layout in enumerate(pc.ascii_lower(layouts.dictionary).to_pylist()):
        matches = (expression.fullmatch(layout) for expression in expressions)
        if match := next(filter(None, matches), None):
            rows = np.flatnonzero(codes == code)
            windows = np.lib.stride_tricks.sliding_window_view(content, len(layout))
            seconds[rows] = _read_seconds(match, windows[offsets[rows]] - ord("0"))
    return seconds


def _read_seconds(match: re.Match[str], digits: np.ndarray) -> np.ndarray:
    """Returns the times of texts that have one layout. `digits` is [texts, characters]."""
    groups = collections.defaultdict(str, match.groupdict(""))

    def number(group: str) -> Any:
        value: Any = 0
        for position in range(len(groups[group][:_MAX_DIGITS])):
            value = value * 10 + digits[:, match.start(group) + position].astype(np.int64)
        return value

    hour, minute, second = number("hour"), number("minute"), number("second")
    fraction = number("fraction") / 10 ** len(groups["fraction"][:_MAX_DIGITS])
    # A leap second is read as the next minute's first.
    is_valid = (hour <= (12 if groups["half"] else 23)) & (minute < 60) & (second <= 60)
    if groups["half"]:
        hour = hour % 12 + (12 if groups["half"] == "pm" else 0)
    zone = number("zone_hour") * 60 + number("zone_minute")
    minutes = hour * 60 + minute + (zone if groups["sign"] == "-" else -zone)
    year = number("year")
    if len(groups["year"]) == 2:
        year += np.where(year < 69, 2000, 1900)
    month = _MONTH_BY_NAME.get(groups["month_name"]) or number("month")
    start = _start_of_day(year, month, number("day"))
    return np.where(is_valid, start + minutes * 60 + (second + fraction), np.nan)


def _start_of_day(year: np.ndarray, month: np.ndarray | int, day: np.ndarray) -> np.ndarray:
    months = year * 12 + month
    days = _MONTH_STARTS.take(months - 1, mode="clip") + day - 1
    exists = (month >= 1) & (month <= 12) & (day >= 1)
    exists &= days < _MONTH_STARTS.take(months, mode="clip")
    return np.where(exists, days * float(_DAY), np.nan)
