"""Finding the columns that tie rows together: one that names a customer, or one that is the time.

Where a column's name does not settle it, an analysis of variance on a sample does: do rows that
share a value, or are close in time, have more alike targets than other rows?
"""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Sequence

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from data_io.base.splits import words_of
from data_io.schema import Example

# The last word of a column's name, apart from any of `_ID_WORDS`, if it names a group.
_GROUP_NAME = re.compile(
    "(account|animal|author|batch|board|client|cust|customer|device|email|employee|engine|family"
    "|group|household|individual|lot|machine|member|part|participant|patient|person|player"
    "|respondent|serial|session|speaker|specimen|student|subj|subject|unit|user|vehicle|video"
    "|wafer)(id|nr|no)?"
)
_ID_WORDS = ("id", "uid", "uuid", "key", "no", "nr", "nbr", "num", "number", "name", "code")
# The whole name of a column of numbers, if it is the time. A day or a month must not start again.
_TIME_NAMES = ("date", "period", "t", "time", "timestamp", "ts", "year")
_CYCLE_LENGTHS = {"day": 31, "week": 53, "month": 12}
# These dates describe a row's subject, and do not say when the row was made.
_BIRTH_WORDS = {"birth", "birthdate", "birthday", "born", "built", "dob"}

_MIN_LEVELS = 10  # A column with fewer values is an ordinary category.
_MIN_LEVELS_OF_AN_ID = 4
_MIN_LEVELS_WITHOUT_A_NAME = 25
_MIN_REPEATED_SHARE = 0.15
_MIN_DEGREES_OF_FREEDOM = 10
_SIGNIFICANCE = 1e-4
# The shares of the variance that must be explained.
_TARGET_SHARE_BY_GROUP = 0.1
_INPUT_SHARE_BY_GROUP = 0.5
_TARGET_SHARE_BY_TIME = 0.02
_TARGET_SHARE_BY_SIZE = 0.2
_FIXED_TARGET_SHARE = 0.9
_MIN_SHARE_IN_ORDER = 0.8
_LONG_PERIODS = 3


@dataclasses.dataclass(frozen=True)
class _Column:
    """A sampled column. `levels` numbers its values from 0 in sorted order, and -1 is missing."""

    levels: np.ndarray
    is_ordered: bool
    is_fractional: bool

    @classmethod
    def from_values(cls, values: np.ndarray) -> "_Column":
        is_text = values.dtype == object
        if is_text:
            values = np.where(values == b"", np.nan, values)
        elif values.ndim > 1:
            values = values.reshape(len(values), -1).mean(axis=1)
        levels, distinct = pd.factorize(values, sort=not is_text)
        return cls(levels, not is_text, is_fractional=not is_text and bool(np.any(distinct % 1)))

    @property
    def level_count(self) -> int:
        return int(self.levels.max()) + 1

    def explains(self, other: "_Column") -> float:
        """Returns the share of `other`'s variance that this column explains as a set of labels.

        For numbers, the baseline merges neighbouring values, so that a smooth trend counts for
        nothing. Close weights mean alike things, and close customer numbers do not.
        """
        coarser = self.levels // 2 if self.is_ordered else np.zeros_like(self.levels)
        return _share_explained(other, self.levels, coarser)


class ColumnSample:
    """Some distinct rows of a data set, in their own order, from which its ties are judged."""

    def __init__(self, rows: Example, targets: Collection[str], row_count: int) -> None:
        """`targets` is empty if they are not known. `row_count` is that of all the data."""
        self._columns = {name: _Column.from_values(values) for name, values in rows.items()}
        self._targets = [self._columns[name] for name in targets]
        self._others = {name: self._columns[name] for name in rows if name not in targets}
        self._row_count = row_count

    def group_columns(
        self,
        candidates: Sequence[str],
        is_named_input: Callable[[str], bool],
        has_other_inputs: bool,
    ) -> list[str]:
        """Returns the candidates that name groups, those that are named for it first.

        A column's name is enough, unless the user named it as an input, as with the users of a
        recommender. Any other column must have many values, whose rows are alike both in their
        targets and in another input, by which a model would recognise them.
        """
        named = []
        unnamed = []
        for name in candidates:
            column = self._columns[name]
            if column.level_count == np.sum(column.levels >= 0):  # No value repeats.
                continue
            if not is_named_for_groups(name):
                if self._shows_groups(name, is_named_input, has_other_inputs):
                    unnamed.append(name)
            elif self._fits_its_name(name, has_other_inputs) and (
                has_other_inputs or not is_named_input(name) or self._ties_an_input(name)
            ):
                named.append(name)
        return named + unnamed

    def fixes_a_target(self, name: str) -> bool:
        """Returns whether a target is all but the same in the rows that share a column's value."""
        levels = self._columns[name].levels
        shares = (_share_explained(each, levels, np.zeros_like(levels)) for each in self._targets)
        return max(shares, default=0.0) >= _FIXED_TARGET_SHARE

    def time_column(self, candidates: Sequence[str], dates: Collection[str]) -> str | None:
        """Returns the date or time with which a target moves most, if any moves."""
        shares = {
            name: self._share_moved_by(name)
            for name in candidates
            if self._is_time(name, is_date=name in dates)
        }
        best = max(shares, key=shares.__getitem__, default=None)
        return best if best and shares[best] >= _TARGET_SHARE_BY_TIME else None

    def _fits_its_name(self, name: str, has_other_inputs: bool) -> bool:
        """Returns False for a few categories, and for a measurement such as an `engine`'s size."""
        column = self._columns[name]
        has_id_word = _words(name)[-1] in _ID_WORDS
        least_levels = _MIN_LEVELS_OF_AN_ID if has_id_word or has_other_inputs else _MIN_LEVELS
        if column.level_count < least_levels or column.is_fractional:
            return False
        if has_id_word or not (column.is_ordered and self._targets) or self.fixes_a_target(name):
            return True
        thirds = column.levels * _LONG_PERIODS // column.level_count
        trends = (_share_explained(each, thirds, np.zeros_like(thirds)) for each in self._targets)
        return max(trends) < _TARGET_SHARE_BY_SIZE

    def _shows_groups(
        self, name: str, is_named_input: Callable[[str], bool], has_other_inputs: bool
    ) -> bool:
        column = self._columns[name]
        is_an_id = _words(name)[-1] == "id" and column.level_count >= _MIN_LEVELS
        if not self._targets:  # As with boxes and masks.
            return is_an_id and has_other_inputs and not is_named_input(name)
        if not (is_an_id or self._has_many_groups(name)):
            return False
        ties_a_target = max(map(column.explains, self._targets)) >= _TARGET_SHARE_BY_GROUP
        return ties_a_target and (has_other_inputs or self._ties_an_input(name))

    def _has_many_groups(self, name: str) -> bool:
        """Tells such a column from a category, and from a measurement that repeats now and then."""
        column = self._columns[name]
        sampled_share = len(column.levels) / self._row_count
        repeated_share = (1 - column.level_count / np.sum(column.levels >= 0)) / sampled_share
        if column.level_count < _MIN_LEVELS_WITHOUT_A_NAME or repeated_share < _MIN_REPEATED_SHARE:
            return False
        return column.level_count >= math.isqrt(self._row_count) or self.fixes_a_target(name)

    def _ties_an_input(self, name: str) -> bool:
        others = (column for other, column in self._others.items() if other != name)
        return any(self._columns[name].explains(each) >= _INPUT_SHARE_BY_GROUP for each in others)

    def _is_time(self, name: str, is_date: bool) -> bool:
        column = self._columns[name]
        if not column.is_ordered or column.level_count < _MIN_LEVELS:
            return False
        if is_date:
            return _BIRTH_WORDS.isdisjoint(_words(name))
        # A car's year is not the time. That of a log is, and the rows show it by their order.
        steps = np.sign(np.diff(column.levels))
        share_in_order = max(np.sum(steps > 0), np.sum(steps < 0)) / np.count_nonzero(steps)
        outlasts_cycle = column.level_count > _CYCLE_LENGTHS.get(name.lower(), math.inf)
        is_named = name.lower() in _TIME_NAMES or outlasts_cycle
        return is_named and bool(share_in_order >= _MIN_SHARE_IN_ORDER)

    def _share_moved_by(self, name: str) -> float:
        time = self._columns[name]
        targets = self._targets or [self._others[other] for other in self._others if other != name]
        shares = [0.0]
        # A few long periods show a slow trend best, and many short ones a quick movement.
        for period_count in (_LONG_PERIODS, math.isqrt(len(time.levels))):
            periods = time.levels * period_count // time.level_count
            shares += [_share_explained(each, periods, np.zeros_like(periods)) for each in targets]
        return max(shares)


def is_named_for_groups(name: str) -> bool:
    """Returns whether a name is like `customer`, `PatientID` or `part_no`, and not `age_group`."""
    words = _words(name)
    if len(words) > 1 and words[-1] in _ID_WORDS:
        return bool(_GROUP_NAME.fullmatch(words[-2]))
    return len(words) == 1 and bool(_GROUP_NAME.fullmatch(words[0]))


def _words(name: str) -> list[str]:
    return words_of(name) or [name]


def _share_explained(column: _Column, fine: np.ndarray, coarse: np.ndarray) -> float:
    """Returns the share of a column's variance that `fine` levels explain and `coarse` ones do not.

    It is 0 if an F-test finds that chance could explain as much.
    """
    is_known = (column.levels >= 0) & (fine >= 0)
    values = column.levels[is_known]
    fine_sum, fine_freedom = _sum_of_squares(values, fine[is_known], column.is_ordered)
    coarse_sum, coarse_freedom = _sum_of_squares(values, coarse[is_known], column.is_ordered)
    added_freedom = coarse_freedom - fine_freedom
    if fine_freedom < _MIN_DEGREES_OF_FREEDOM or not added_freedom or coarse_sum <= fine_sum:
        return 0.0
    fine_variance = fine_sum / fine_freedom
    ratio = (coarse_sum - fine_sum) / added_freedom / max(fine_variance, 1e-12)
    if fdtrc(added_freedom, fine_freedom, ratio) > _SIGNIFICANCE:
        return 0.0
    total_sum, total_freedom = _sum_of_squares(values, np.zeros_like(values), column.is_ordered)
    return (coarse_sum / coarse_freedom - fine_variance) / (total_sum / total_freedom)


def _sum_of_squares(values: np.ndarray, levels: np.ndarray, is_ordered: bool) -> tuple[float, int]:
    """Returns the sum of squares within levels, and its degrees of freedom.

    Values without an order count as one-hot vectors.
    """
    sizes = np.bincount(levels)
    if is_ordered:
        total = float(np.sum(values.astype(np.float64) ** 2))
        between = np.bincount(levels, values) ** 2
    else:
        total = len(values)
        value_count = values.max(initial=0) + 1
        cells, counts = np.unique(levels * value_count + values, return_counts=True)
        between = np.bincount(cells // value_count, counts**2)
    within = total - float(np.sum(between / np.maximum(sizes, 1)))
    return within, len(values) - int(np.count_nonzero(sizes))
