"""Reads categories, booleans and dates from text in the graph, so that an export can take text.

Nothing here uses a lookup table, which is a resource that pods, the tf.data service and exports
would each have to set up.
"""

import collections
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import tensorflow as tf

from data_io.schema import FALSE_WORDS, NO_NUMBER_WORDS, TRUE_WORDS, Field
from data_io.sources.source import Source
from data_io.tabular.parsers import PARSERS

NOT_FOUND = -1
_HASH_BUCKETS = 1 << 62
_MAX_COUNTED_VALUES = 1_000_000  # For each column. It bounds the memory that counting takes.
# Its groups are the year, month, day, hour, minute and second, and the zone's hours and minutes.
_ISO_DATE = (
    r"^(\d{4})-(\d\d)-(\d\d)(?:[T ](\d\d):(\d\d)(?::(\d\d(?:\.\d+)?))?)?"
    r"(?:Z|([-+]\d\d):?(\d\d))?$"
)
_DAYS_TO_1970 = 719469  # What `_seconds_since_1970` counts for 1 January 1970.


def look_up(texts: tf.Tensor, words: Sequence[str]) -> tf.Tensor:
    """Returns each text's index in `words`, or NOT_FOUND, by a binary search among their hashes."""
    with tf.init_scope(), tf.device("CPU:0"):
        word_hashes = tf.strings.to_hash_bucket_fast(tf.constant(words, tf.string), _HASH_BUCKETS)
        word_hashes = word_hashes.numpy()
    order = np.argsort(word_hashes)
    text_hashes = tf.strings.to_hash_bucket_fast(texts, _HASH_BUCKETS)
    # The last entry is above every hash, so the search never runs off the end.
    sorted_hashes = tf.constant(np.append(word_hashes[order], _HASH_BUCKETS))
    ranks = tf.searchsorted(sorted_hashes, text_hashes)
    indexes = tf.gather(np.append(order, NOT_FOUND).astype(np.int32), ranks)
    return tf.where(tf.gather(sorted_hashes, ranks) == text_hashes, indexes, NOT_FOUND)


def normalize(texts: tf.Tensor, field: Field) -> tf.Tensor:
    """Strips and lowers text, so `Male` and `MALE` are one category. Codes stay as they are."""
    return texts if field.kind == "code" else tf.strings.lower(tf.strings.strip(texts), "utf-8")


def normalize_name(name: str, field: Field) -> str:
    """Does in Python what `normalize` does, for a name that is already stripped."""
    return name if field.kind == "code" else name.lower()


def vocabulary(categories: Sequence[str], field: Field) -> list[str]:
    """Returns the words that mean a missing value, followed by the normalized `categories`."""
    return [normalize_name(word, field) for word in (*field.missing_words, *categories)]


def count_categories(source: Source, names: Sequence[str]) -> dict[str, dict[str, int]]:
    """Counts the values of each named column, commonest first.

    Each value is given in its commonest spelling, and a missing one as ''.
    """
    if not names:
        return {}
    counters = {name: collections.Counter[bytes]() for name in names}
    for _, chunk in source.select(names).scan():
        for name, counter in counters.items():
            counter.update(chunk[name])
            if len(counter) > _MAX_COUNTED_VALUES:
                commonest = counter.most_common(_MAX_COUNTED_VALUES // 2)
                counters[name] = collections.Counter(dict(commonest))
    return {name: _merge_spellings(counters[name], source.schema.fields[name]) for name in names}


def _merge_spellings(counter: collections.Counter[bytes], field: Field) -> dict[str, int]:
    commonest_spellings: dict[str, str] = {}
    totals = collections.Counter[str]()
    for encoded, count in sorted(counter.items(), key=lambda item: (-item[1], item[0])):
        spelling = encoded.decode(errors="replace")
        category = commonest_spellings.setdefault(normalize_name(spelling, field), spelling)
        totals[category] += count
    return dict(totals.most_common())


def as_numbers(values: tf.Tensor, name: str, field: Field) -> tf.Tensor:
    """Parses a column of dates or booleans to float64, with NaN for a missing value.

    Only an export gets them as text. In training they are numbers already. A column of numbers
    passes through, but for those such as -999 that mean a missing value in it.
    """
    if values.dtype != tf.string:
        if field.family != "number" or not field.missing:
            return values
        sentinels = PARSERS[field.kind](pa.array(field.missing))
        is_sentinel = tf.reduce_any(values[..., None] == sentinels, axis=-1)
        return tf.where(is_sentinel, np.float64("nan"), values)
    texts = normalize(values, field)
    missing_words = [*NO_NUMBER_WORDS, *map(str.lower, field.missing)]
    is_missing = look_up(texts, missing_words) != NOT_FOUND
    if field.family == "boolean":
        indexes = look_up(texts, [*FALSE_WORDS, *TRUE_WORDS])
        is_parsed = indexes != NOT_FOUND
        numbers = tf.cast(indexes >= len(FALSE_WORDS), tf.float64)
        expected = "true or false"
    else:
        texts = tf.strings.regex_replace(tf.strings.upper(texts), r"^\d{4}-\d\d$", r"\0-01")
        is_parsed = tf.strings.regex_full_match(texts, _ISO_DATE)
        numbers = _seconds_since_1970(tf.where(is_parsed, texts, "1970-01-01"))
        expected = "as in 2024-01-31 14:30"
    all_valid = tf.reduce_all(is_parsed | is_missing)
    assertion = tf.Assert(all_valid, [f"'{name}' must be {expected}, or empty"])
    with tf.control_dependencies([assertion]):
        return tf.where(is_missing, np.float64("nan"), numbers)


def _seconds_since_1970(dates: tf.Tensor) -> tf.Tensor:
    def regex_group(number: int) -> tf.Tensor:
        digits = tf.strings.regex_replace(dates, _ISO_DATE, f"\\{number}")
        return tf.strings.to_number(tf.where(digits == "", "0", digits), tf.float64)

    year, month, day, hour, minute, second, zone_hours, zone_minutes = map(regex_group, range(1, 9))
    is_behind_utc = tf.strings.regex_full_match(dates, r".*[ T].*-.*")
    zone_offset = zone_hours * 60 + tf.where(is_behind_utc, -zone_minutes, zone_minutes)
    # Years are counted from March, so that a leap day comes last.
    year -= tf.cast(month < 3, tf.float64)
    month = (month + 9) % 12
    days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day
    return ((days - _DAYS_TO_1970) * 24 + hour) * 3600 + (minute - zone_offset) * 60 + second
