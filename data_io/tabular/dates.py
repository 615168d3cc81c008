"""Parsers for dates. Each returns seconds since 1970, or NaN for what is no date."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_io.tabular.arrow_arrays import offsets_and_bytes, to_seconds

_DAY = 86_400
_EXCEL_DAYS_TO_1970 = 25_569
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NAMES = [spelling for name in _MONTHS.split() for spelling in (name, name[:3])]
# Each letter stands for one part of a date: Y and y for a year of four and of two digits.
_PARTS = {
    "Y": r"(?P<year>\d{4})",
    "y": r"(?P<year>\d\d)",
    "m": r"(?P<month>\d\d?)",
    "b": r"(?P<month>[a-z]{3,9})",
    "d": r"(?P<day>\d\d?)",
}
_LIKE_A_DAY = r"^\w+[-/. ]+\w+[-/., ]+\d"
_UNAMBIGUOUS_ORDERS = ("Ymd", "dbY", "bdY", "dby", "bdy")
_CLOCK = (
    r"^(?P<hour>\d\d?):(?P<minute>[0-5]?\d)(?::(?P<second>[0-5]?\d(?:\.\d+)?))? *(?P<half>[ap]m)?"
    r" ?(?:z|utc|(?P<zone_hour>[-+]\d\d?):?(?P<zone_minute>\d\d)?)?$"
)


def parse_dates(texts: pa.Array, orders: tuple[str, ...] = ()) -> np.ndarray:
    """Parses days, each with or without a time. Their parts are unambiguous, or in `orders`."""
    for zone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):  # The fast path: all are in ISO 8601.
            texts[:1].cast(pa.timestamp("us", zone))  # It is slow to fail on every text.
            return to_seconds(texts.cast(pa.timestamp("us", zone)))
    # Days and times repeat far more often than they do together, so each is parsed once.
    days, clocks = (part.dictionary_encode() for part in _split_off_clocks(texts))
    day_seconds = _parse_days(days.dictionary, (*orders, *_UNAMBIGUOUS_ORDERS))
    if np.isnan(day_seconds).all():
        return np.full(len(texts), np.nan)
    return np.round(day_seconds[days.indices] + _parse_clocks(clocks.dictionary)[clocks.indices], 3)


def parse_months(texts: pa.Array) -> np.ndarray:
    """Parses 2021-03, 03/2021, March 2021 or 2021M03 into the time at which the month begins."""
    is_spelt_out = pc.match_substring_regex(texts, r"^[^.]*(1[89]|2[01])\d\d[^.]*$")
    months = pc.replace_substring_regex(pc.if_else(is_spelt_out, texts, ""), r"(\d)M(\d)", r"\1-\2")
    return _parse_days(pc.binary_join_element_wise(months, "1", "-"), ("Ymd", "mYd", "bYd", "Ybd"))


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


def _split_off_clocks(texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Cuts each text before the one or two digits that precede its first colon."""
    offsets, content = offsets_and_bytes(texts)
    colons = pc.find_substring(texts, ":").to_numpy()
    tens = np.append(content, 0).take(offsets[:-1] + colons - 2, mode="clip")
    has_two_digits = (tens >= ord("0")) & (tens <= ord("9"))
    cuts = np.where(colons > 2, offsets[:-1] + colons - 1 - has_two_digits, offsets[1:])
    bounds = np.append(np.stack([offsets[:-1], cuts], axis=1), offsets[-1]).astype(np.int32)
    pieces = pa.StringArray.from_buffers(
        2 * len(texts), pa.py_buffer(bounds), pa.py_buffer(content)
    )
    return pieces.take(np.arange(0, len(pieces), 2)), pieces.take(np.arange(1, len(pieces), 2))


def _parse_days(texts: pa.Array, orders: tuple[str, ...]) -> np.ndarray:
    texts = pc.ascii_lower(texts)
    seconds = np.full(len(texts), np.nan)
    is_like_a_day = pc.match_substring_regex(texts, _LIKE_A_DAY).to_numpy(zero_copy_only=False)
    for order in orders:
        rows = np.flatnonzero(is_like_a_day & np.isnan(seconds))
        if not len(rows):
            break
        first, second, third = (_PARTS[letter] for letter in order)
        pattern = rf"^{first}[-/. ]+{second}[-/., ]+{third},?(?:[ t]+(?P<hour>[01]\d|2[0-3])?)?$"
        parts = pc.extract_regex(texts.take(rows), pattern)
        rows = rows[parts.is_valid().to_numpy(zero_copy_only=False)]
        parts = parts.drop_null()
        year = _numbers(parts, "year")
        if "y" in order:
            year = year + np.where(year < 69, 2000, 1900)
        if "b" in order:
            names = pc.index_in(parts.field("month"), pa.array(_MONTH_NAMES))
            month = names.fill_null(-1).to_numpy() // 2 + 1
        else:
            month = _numbers(parts, "month")
        day_start = _start_of_day(year, month, _numbers(parts, "day"))
        seconds[rows] = day_start + 3600 * _numbers(parts, "hour")
    return seconds


def _parse_clocks(texts: pa.Array) -> np.ndarray:
    """Parses times of day into seconds since midnight in UTC. An empty text is midnight."""
    texts = pc.if_else(pc.equal(texts, ""), "00:00", texts)
    with contextlib.suppress(pa.ArrowInvalid):
        on_first_day = pc.binary_join_element_wise("1970-01-01", texts, " ")
        return to_seconds(on_first_day.cast(pa.timestamp("us")))
    parts = pc.extract_regex(pc.ascii_lower(texts), _CLOCK)
    hour = _numbers(parts, "hour")
    half = parts.field("half").to_numpy(zero_copy_only=False)
    fits = parts.is_valid().to_numpy(zero_copy_only=False) & (hour < np.where(half == "", 24, 13))
    hour = np.where(half == "", hour, hour % 12 + np.where(half == "pm", 12, 0))
    zone_hour = _numbers(parts, "zone_hour")
    zone = zone_hour * 60 + np.copysign(_numbers(parts, "zone_minute"), zone_hour)
    minutes = hour * 60 + _numbers(parts, "minute") - zone
    return np.where(fits, minutes * 60 + _numbers(parts, "second"), np.nan)


def _numbers(parts: pa.StructArray, name: str) -> np.ndarray:
    """Returns a group of a regular expression as numbers. One that is absent is 0."""
    digits = parts.field(name)
    return pc.if_else(pc.equal(digits, ""), "0", digits).cast(pa.float64()).to_numpy()


def _start_of_day(year: np.ndarray, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    months = ((year - 1970) * 12 + month - 1).astype(int).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day.astype(int) - 1)
    exists = (days.astype("datetime64[M]") == months) & (month >= 1) & (month <= 12)
    return np.where(exists, days.astype(int) * float(_DAY), np.nan)
