"""Reading text in the graph, so that an export can take it. None of this needs a lookup table."""

import collections
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from data_io.schema import GAP_WORDS, NO, YES, Field
from data_io.sources.source import Source

ABSENT = -1
_HASHES = 1 << 62
_MOST_COUNTED = 1_000_000
_ISO = (
    r"^(\d{4})-(\d\d)-(\d\d)(?:[T ](\d\d):(\d\d)(?::(\d\d(?:\.\d+)?))?)?"
    r"(?:Z|([-+]\d\d):?(\d\d))?$"
)


def places(texts: tf.Tensor, known: Sequence[str]) -> tf.Tensor:
    """Each text's place among the `known`, or ABSENT."""
    with tf.init_scope(), tf.device("CPU:0"):
        hashes = tf.strings.to_hash_bucket_fast(tf.constant(known, tf.string), _HASHES).numpy()
    order, own = np.argsort(hashes), tf.strings.to_hash_bucket_fast(texts, _HASHES)
    rising = tf.constant(np.append(hashes[order], _HASHES))
    nth = tf.searchsorted(rising, own)
    found = tf.gather(np.append(order, ABSENT).astype(np.int32), nth)
    return tf.where(tf.gather(rising, nth) == own, found, ABSENT)


def plain(texts: tf.Tensor, field: Field) -> tf.Tensor:
    """`Male` and `MALE` are one category, and two codes."""
    return texts if field.kind == "code" else tf.strings.lower(tf.strings.strip(texts), "utf-8")


def plain_name(name: str, field: Field) -> str:
    return name if field.kind == "code" else name.lower()


def known_names(values: Sequence[str], field: Field) -> list[str]:
    """The words for a gap, and then the `values`."""
    gaps = [""] if field.kind == "code" else GAP_WORDS
    return [*gaps, *(plain_name(value, field) for value in values)]


def count(source: Source, names: Sequence[str]) -> dict[str, dict[str, int]]:
    """Each column's values, commonest first, and each as it is most often spelt. A gap is ''."""
    counters: dict[str, collections.Counter[bytes]] = {x: collections.Counter() for x in names}
    for _, chunk in source.select(names).scan() if names else ():
        for name, counter in counters.items():
            counter.update(chunk[name])
            if len(counter) > _MOST_COUNTED:
                counters[name] = collections.Counter(dict(counter.most_common(_MOST_COUNTED // 2)))
    return {name: _merged(counters[name], source.schema.fields[name]) for name in names}


def _merged(counter: collections.Counter[bytes], field: Field) -> dict[str, int]:
    usual: dict[str, str] = {}
    totals: collections.Counter[str] = collections.Counter()
    for content, times in sorted(counter.items(), key=lambda pair: (-pair[1], pair[0])):
        name = content.decode(errors="replace")
        totals[usual.setdefault(plain_name(name, field), name)] += times
    return dict(totals.most_common())


def as_numbers(values: tf.Tensor, name: str, field: Field) -> tf.Tensor:
    """An export takes dates and booleans as text. In training they are numbers already."""
    if values.dtype != tf.string:
        return values
    is_gap = places(texts := plain(values, field), [*GAP_WORDS, "none", "nat"]) != ABSENT
    if field.family == "boolean":
        fits, wanted = (place := places(texts, [*NO, *YES])) != ABSENT, "true or false"
        numbers = tf.cast(place >= len(NO), tf.float64)
    else:
        fits = tf.strings.regex_full_match(texts := tf.strings.upper(texts), _ISO)
        numbers, wanted = _seconds(tf.where(fits, texts, "1970-01-01")), "as in 2024-01-31 14:30"
    is_fine = tf.reduce_all(fits | is_gap)
    with tf.control_dependencies([tf.Assert(is_fine, [f"'{name}' must be {wanted}, or empty"])]):
        return tf.where(is_gap, np.float64("nan"), numbers)


def _seconds(texts: tf.Tensor) -> tf.Tensor:
    def part(form: str) -> tf.Tensor:
        text = tf.strings.regex_replace(texts, _ISO, form)
        return tf.strings.to_number(tf.where(text == "", "0", text), tf.float64)

    year, month, day, hour, minute, second, _, zone_minutes = (part(f"\\{n}") for n in range(1, 9))
    is_behind = tf.strings.regex_full_match(texts, r".*[ T].*-.*")
    zone = part(r"\7") * 60 + tf.where(is_behind, -zone_minutes, zone_minutes)
    # In years that start in March, a leap day comes last.
    year, month = year - tf.cast(month < 3, tf.float64), (month + 9) % 12
    days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day
    return ((days - 719469) * 24 + hour) * 3600 + (minute - zone) * 60 + second
