"""Compares a table's input columns with what an export knows of the training table's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from data_io.base.errors import abridged
from data_io.schema import Example, Field
from data_io.tabular import profile
from tasks.tables import text_columns

_MIN_ROWS = 10  # Fewer unfamiliar rows than this are odd rows, and not another kind of table.
_EXAMPLES_SHOWN = 3
# A column such as a customer's id has many values, each in a few rows. New ones are expected there.
_MIN_OPEN_CATEGORIES = 20
_MAX_ROWS_PER_OPEN_CATEGORY = 10
_OPEN_CATEGORIES_IF_UNCOUNTED = 100  # For an export that does not hold the number of rows.
_MIN_RELATIVE_DISTANCE = 0.02  # Later years and timestamps differ from training's by less.
_SHRINKAGE = 3  # Positive values that are this many times less than training's least are far off.
_MISSING_RATIO = 5


def new_category_test(kind: str, categories: list[str]) -> Callable[[Any], bool]:
    """Returns a function that says whether a cell is a category that the model does not know."""
    field = Field("string", kind=kind)
    vocabulary = set(text_columns.vocabulary(categories, field))

    def is_new(value: bytes) -> bool:
        return text_columns.normalize_name(value.decode(errors="replace"), field) not in vocabulary

    return is_new


def describe_differences(sample: Example, facts: Mapping[str, Any]) -> Iterator[str]:
    """Yields a sentence for each column in which most rows are unlike any of training's.

    Args:
        sample: Rows of the model's input columns.
        facts: What `TableEncoder.export_facts` returned. Earlier exports lack `row_counts`.
    """
    for name, values in sample.items():
        row_counts = facts.get("row_counts", {}).get(name, {})
        is_missing = profile.missing_rows(values)
        present = values[~is_missing]
        difference = _describe_missing(is_missing, row_counts)
        if not difference and name in facts["ranges"]:
            difference = _describe_far_numbers(present, *facts["ranges"][name])
        if not difference and name in facts["categories"]:
            kind, categories = facts["categories"][name]
            if not _expects_new_categories(categories, row_counts):
                difference = _describe_new_categories(present, kind, categories)
        if difference:
            yield f"'{name}' {difference}"


def _count_if_most(is_unfamiliar: np.ndarray) -> str | None:
    count = int(is_unfamiliar.sum())
    if count < max(_MIN_ROWS, len(is_unfamiliar) / 2):
        return None
    return f"{count:,} of {len(is_unfamiliar):,} rows"


def _describe_missing(is_missing: np.ndarray, row_counts: Mapping[str, int]) -> str | None:
    rows = _count_if_most(is_missing)
    if not rows or not row_counts:
        return None
    usual_fraction = row_counts["missing"] / (row_counts["missing"] + row_counts["present"])
    if is_missing.mean() < _MISSING_RATIO * usual_fraction:
        return None
    return f"is missing in {rows}, and was in {usual_fraction:.0%} of training's. Fill it in."


def _describe_far_numbers(values: np.ndarray, low: float, high: float) -> str | None:
    if low == high:  # The model has learnt nothing from a constant.
        return None
    # Whole numbers get more room, since a counter of days or weeks goes on rising.
    margin = (high - low) / 2 if np.any(values % 1) else high - low
    margin = max(margin, _MIN_RELATIVE_DISTANCE * max(abs(low), abs(high)))
    is_far = (values < low - margin) | (values > high + margin)
    is_far |= (values > 0) & (values < low / _SHRINKAGE)
    rows = _count_if_most(is_far)
    if not rows:
        return None
    far = values[is_far]
    return (
        f"is {far.min():.6g} to {far.max():.6g} in {rows}, and was {low:.6g} to {high:.6g} in "
        "training. Give it in the same unit, and with any % sign that it had there."
    )


def _expects_new_categories(categories: Sequence[str], row_counts: Mapping[str, Any]) -> bool:
    if not categories:
        return True
    if "distinct" not in row_counts:
        return len(categories) > _OPEN_CATEGORIES_IF_UNCOUNTED
    is_many = row_counts["distinct"] > _MIN_OPEN_CATEGORIES
    return is_many and row_counts["present"] <= _MAX_ROWS_PER_OPEN_CATEGORY * row_counts["distinct"]


def _describe_new_categories(values: np.ndarray, kind: str, categories: list[str]) -> str | None:
    codes, distinct = pd.factorize(values, sort=True)
    counts = np.bincount(codes)
    is_new = np.array(list(map(new_category_test(kind, categories), distinct)), bool)
    rows = _count_if_most(is_new[codes])
    if not rows:
        return None
    commonest = distinct[is_new][np.argsort(-counts[is_new], kind="stable")]
    found = abridged((repr(value.decode(errors="replace")) for value in commonest), _EXAMPLES_SHOWN)
    return (
        f"is {found} in {rows}, and was {abridged(map(repr, categories), _EXAMPLES_SHOWN)} in "
        "training. Spell it as it was there. If the text is garbled, pass the file's --encoding."
    )
