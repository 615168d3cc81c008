"""The ways in which text can spell a value. Each gives numbers, and NaN where it does not fit."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_io.images import EXTENSIONS
from data_io.schema import NO, YES

Reading = Callable[[pa.Array], np.ndarray]

_SPACES = " '\u2019\u202f"  # Between thousands.
_CURRENCY = r"^([-+(]?) ?\p{Sc} ?| ?\p{Sc}$"
_LIKE_A_DATE = (
    r"^(\d{1,4}[-/. ]+(\d\d?|[A-Za-z]{3,9})|[A-Za-z]{3,9}[-/. ]+\d\d?)[-/., ]+\d{1,4}(\b|T)"
)
_DATE_PARTS = r"^(\w+)[-/. ]+(\w+)[-/., ]+(\d+),?"
_NAMED = [f"{x}-%{y}" for x in ("%d-%b", "%d-%B", "%b-%d", "%B-%d") for y in "Yy"]
_TIMES = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_ITEM = r"([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|nan|NaN)"
_LIST = rf"^[\[(]\s*{_ITEM}([,;\s]+{_ITEM})*\s*[\])]$"


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)


def _replaced(texts: pa.Array, *pairs: tuple[str, str]) -> pa.Array:
    for pattern, replacement in pairs:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def _where(fits: np.ndarray, values: np.ndarray | float) -> np.ndarray:
    found = np.full(len(fits), np.nan)
    found[fits] = values
    return found


def _number(point: str, thousands: str, texts: pa.Array) -> np.ndarray:
    """Also as a spreadsheet formats it: -$1,200.50, (35), 35- or 12%."""
    if point == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            return texts.cast(pa.float64()).to_numpy()
    apart = f"[{thousands}{_SPACES}]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({apart}\d\d\d?)*{apart}\d\d\d)"
    bare = _replaced(texts, ("\u2212", "-"), (_CURRENCY, r"\1"), (r"^\((.*)\)$|^(.+)-$", r"-\1\2"))
    fits = matches(bare, rf"^[-+]?({whole}([{point}]\d*)?|[{point}]\d+)([eE][-+]?\d+)?( ?%)?$")
    plain = _replaced(
        bare.filter(fits), (rf"^\+|{apart}", ""), (",", "."), ("^([^eE]*)%", r"\1e-2")
    )
    return _where(fits, pc.utf8_rtrim(plain, "%").cast(pa.float64()).to_numpy())


def _clock(texts: pa.Array) -> np.ndarray:
    """Seconds, from a time of day or a duration: 18:47, 18:47:35.5 or 1 days 05:14:15."""
    form = r"^(?:(\d{1,6}) days?,? )?(\d{1,6}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?$"
    fits = matches(texts, form)
    parts = (_replaced(texts.filter(fits), (form, rf"0\{n}")) for n in range(1, 5))
    return _where(fits, np.dot([86400, 3600, 60, 1], [x.cast(pa.float64()) for x in parts]))


def _boolean(texts: pa.Array) -> np.ndarray:
    place = pc.index_in(pc.utf8_lower(texts), pa.array([*NO, *YES])).to_numpy(zero_copy_only=False)
    return np.where(np.isnan(place), np.nan, place >= len(NO))


def _date(orders: Sequence[str], texts: pa.Array) -> np.ndarray:
    """Seconds since 1970. Each order also takes the forms that leave no doubt."""
    if not (fits := matches(texts, _LIKE_A_DATE)).any():
        return _where(fits, np.nan)
    import pandas as pd  # Slow to import, and its parser refuses days that do not exist.

    dashed = _replaced(texts.filter(fits), (_DATE_PARTS, r"\1-\2-\3"), (" ?UTC$", "Z"))
    left, seconds = dashed.to_pandas(), np.full(len(dashed), np.nan)
    for form in ("ISO8601", *(day + time for time in _TIMES for day in (*orders, *_NAMED))):
        if len(left):
            found = pd.to_datetime(left, format=form, errors="coerce", utc=True).dropna()
            seconds[found.index] = seconds_of(pa.array(found))
            left = left.drop(found.index)
    return _where(fits, seconds)


def seconds_of(times: pa.Array) -> np.ndarray:
    """Of a timestamp, a duration or a time of day."""
    a_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[times.type.unit]
    ticks = times.view(pa.int32() if times.type.bit_width == 32 else pa.int64())
    return np.round(ticks.cast(pa.float64(), safe=False).to_numpy(False) / a_second, 3)


def lists(texts: pa.Array) -> pa.Array:
    """From `[1, 2.5]` or `[1. 2.5]`. Null where it does not fit."""
    inner = _replaced(texts, (r"^.\s*|\s*.$|\B\+", ""))
    items = pc.split_pattern_regex(pc.if_else(matches(texts, _LIST), inner, None), r"[,;\s]+")
    return items.cast(pa.list_(pa.float64()))


def lengths(of_lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(of_lists).cast(pa.float64()).to_numpy(zero_copy_only=False)


def _image(texts: pa.Array) -> np.ndarray:
    endings = "|".join(extension[1:] for extension in EXTENSIONS)
    return _where(matches(texts, rf"(?i)\.({endings})$") & ~matches(texts, "^https?://"), 1.0)


# The first that fits a whole column is taken.
READINGS: Mapping[str, Reading] = {
    "number": functools.partial(_number, ".", ","),
    "decimal_comma": functools.partial(_number, ",", "."),
    "time": _clock,
    "boolean": _boolean,
    "date": functools.partial(_date, ()),
    "day_first": functools.partial(_date, ("%d-%m-%Y", "%d-%m-%y")),
    "month_first": functools.partial(_date, ("%m-%d-%Y", "%m-%d-%y")),
    "year_first": functools.partial(_date, ("%y-%m-%d",)),
    "list": lambda texts: lengths(lists(texts)),
    "image": _image,
}
