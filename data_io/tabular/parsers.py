"""Parsers for the ways in which text can spell a value.

Each takes an Arrow array of texts, and returns a number for each, or NaN where it does not fit.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_io.base.numbers import parse_numbers
from data_io.images.image_files import IMAGE_EXTENSIONS
from data_io.schema import FALSE_WORDS, TRUE_WORDS
from data_io.tabular import dates

Parser = Callable[[pa.Array], np.ndarray]

# Its groups are the days, hours, minutes and seconds.
_CLOCK = r"^(?:(\d{1,6}) days?,? )?(\d{1,6}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?$"
_SECONDS_PER_CLOCK_GROUP = (86400, 3600, 60, 1)
_LIST_ELEMENT = r"([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan|NaN)"
_LIST = rf"^[\[(]\s*{_LIST_ELEMENT}([,;\s]+{_LIST_ELEMENT})*\s*[\])]$"


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    """Returns whether the regular expression is found in each text."""
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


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
    "date": dates.parse_dates,
    "day_first": functools.partial(dates.parse_dates, orders=("dmY", "dmy")),
    "month_first": functools.partial(dates.parse_dates, orders=("mdY", "mdy")),
    "year_first": functools.partial(dates.parse_dates, orders=("ymd",)),
    "year_month": dates.parse_months,
    "numeric_date": lambda texts: dates.from_numbers(_parse_number(texts)),
    "list": _parse_list_length,
    "image": _parse_image_name,
}
