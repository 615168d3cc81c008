"""Chooses the kind of an output that the user has only named, from the table's content."""

import itertools
import re
from collections.abc import Iterable

import numpy as np

from data_io.base.splits import words_of
from data_io.schema import Field
from data_io.tabular import profile

_CLASSIFICATION = "classification"
_REGRESSION = "regression"

_CLASS_WORDS = re.compile(
    r"\w*(class|category)(es)?|(sub)?type|kind|species|variety|cultivar|genre|cluster|segment|group"
    r"|digit|letter|code|id|status|state|region|topic|activity|diagnosis|klasse|classe|clase"
)
_QUANTITY_WORDS = re.compile(
    r"(count|total|amount|price|cost|score|rating|point|star|year|month|week|day|hour|minute)s?"
    r"|cnt|quantity|qty|age|size|length|duration|quality|children|anzahl"
)
_PLURAL = re.compile(r"\w*[^isu]s")  # As `rooms` is, and `prognosis` or `illness` is not.
_PREPOSITIONS = ("at", "in", "of", "per", "since", "to")
_COUNT_PREFIXES = ("n", "nb", "num", "number", "count")
# These say only that the column is the one to predict.
_TARGET_WORDS = ("target", "targets", "label", "labels", "y")

_MAX_CLASSES = 1000
_MIN_ROWS_PER_CLASS = 8
_MAX_CLASSES_WITHOUT_EVIDENCE = 20
_MAX_CLASSES_IN_ORDER = 5  # More would hardly be in order by chance.
_TAIL_RATIO = 8  # A count's greatest value is this many times rarer than its commonest.
_MAX_INPUTS_COMPARED = 200
_SIGNIFICANCE = 1e-3
_MIN_MONOTONIC_FRACTION = 0.75


def infer_kind(
    name: str, field: Field, values: np.ndarray, inputs: Iterable[np.ndarray]
) -> str | None:
    """Returns the key of `KINDS` that suits a column, or None if classes and a quantity both do.

    Args:
        name: The column's name.
        field: Its type.
        values: A sample of its values.
        inputs: The same rows of each input that is a number or a category.
    """
    if field.shape:
        return "multi-label" if set(values[~np.isnan(values)]) <= {0, 1} else _REGRESSION
    is_known = ~profile.missing_rows(values)
    known = values[is_known]
    if len(set(known)) == 2:
        return "binary"
    if field.dtype == "string":
        return _CLASSIFICATION
    if field.kind == "time" or np.any(known % 1) or not 2 < len(set(known)) <= _MAX_CLASSES:
        return _REGRESSION
    return _kind_of_whole_numbers(name, known, (column[is_known] for column in inputs))


def _kind_of_whole_numbers(
    name: str, values: np.ndarray, inputs: Iterable[np.ndarray]
) -> str | None:
    """Tells numbered classes from a quantity: by the name, the inputs and the values, in turn."""
    distinct, indexes, counts = np.unique(values, return_inverse=True, return_counts=True)
    # What follows a preposition does not say what the column is, as in `days_in_state`.
    words = list(itertools.takewhile(lambda word: word not in _PREPOSITIONS, words_of(name)))
    named_kind = _kind_by_name(words)
    if named_kind and len(distinct) <= len(values) / 2:
        return named_kind
    if counts.mean() < _MIN_ROWS_PER_CLASS:
        return _REGRESSION

    is_in_order = _inputs_vary_in_order(indexes, inputs)
    # Counts thin out towards their greatest value, and numbered classes have no reason to.
    has_tail = len(distinct) > 3 and counts[-1] * _TAIL_RATIO <= counts.max()
    is_numbering = distinct[0] in (0, 1) and np.all(np.diff(distinct) == 1)
    is_few = len(distinct) <= _MAX_CLASSES_WITHOUT_EVIDENCE
    if is_in_order is False and (is_few or (is_numbering and not has_tail)):
        return _CLASSIFICATION
    if has_tail or not is_numbering or not is_few:
        return _REGRESSION
    if is_in_order and len(distinct) > _MAX_CLASSES_IN_ORDER:
        return _REGRESSION
    if any(word in _TARGET_WORDS for word in words):
        return _CLASSIFICATION
    is_plural = bool(words) and _PLURAL.fullmatch(words[-1])
    return _REGRESSION if is_plural else None


def _kind_by_name(words: list[str]) -> str | None:
    """Goes by the last word that is known: `class_size` is a quantity, and `size_class` is not."""
    if words and words[0] in _COUNT_PREFIXES:
        return _REGRESSION
    for word in reversed(words):
        if _CLASS_WORDS.fullmatch(word):
            return _CLASSIFICATION
        if _QUANTITY_WORDS.fullmatch(word):
            return _REGRESSION
    return None


def _inputs_vary_in_order(indexes: np.ndarray, inputs: Iterable[np.ndarray]) -> bool | None:
    """Returns whether the inputs mostly rise or fall with the output, or None if none varies.

    Args:
        indexes: Each row's place among the output's distinct values.
        inputs: The same rows of each input.
    """
    import scipy.stats  # These are slow to import, and few tables need them.
    from sklearn.isotonic import isotonic_regression

    counts = np.bincount(indexes)
    noise = len(counts) - 1  # What the statistic below is on average, for an unrelated input.
    total = 0.0
    out_of_order = 0.0
    for _, values in zip(range(_MAX_INPUTS_COMPARED), inputs, strict=False):
        ranks = scipy.stats.rankdata(_in_best_order(values, indexes))
        if not ranks.std():
            continue
        means = np.bincount(indexes, (ranks - ranks.mean()) / ranks.std()) / counts
        variation = float(counts @ means**2)  # The Kruskal-Wallis statistic.
        if scipy.stats.chi2.sf(variation, noise) > _SIGNIFICANCE:
            continue
        misfits = [
            counts @ (means - isotonic_regression(means, sample_weight=counts, increasing=up)) ** 2
            for up in (True, False)
        ]
        total += variation
        out_of_order += max(0.0, float(min(misfits)) - noise)
    return bool(1 - out_of_order / total >= _MIN_MONOTONIC_FRACTION) if total else None


def _in_best_order(values: np.ndarray, indexes: np.ndarray) -> np.ndarray:
    """Returns an input as numbers that sort it. Categories go by their mean output."""
    codes = np.unique(values, return_inverse=True)[1]
    if values.dtype != object:
        return codes
    return (np.bincount(codes, indexes) / np.bincount(codes))[codes]
