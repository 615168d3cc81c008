"""Statistics and checks of a source's numbers, gathered by streaming through the source."""

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np

from data_io.base.errors import UserError, abridged
from data_io.base.limits import MAX_CLASSES
from data_io.schema import Field
from data_io.sources.source import Source


@dataclasses.dataclass
class _RunningMoments:
    """The mean and the spread of each column of the rows so far."""

    mean: np.ndarray
    squared_deviations: np.ndarray  # Their sum.
    count: int = 0

    def add(self, rows: np.ndarray) -> None:
        """Takes in float64 rows, which it overwrites."""
        # Sums about the running mean keep their precision where the offset dwarfs the spread.
        rows -= self.mean
        self.count += len(rows)
        shift = rows.sum(axis=0) / self.count
        squares = np.einsum("ij,ij->j", rows, rows)
        self.squared_deviations = self.squared_deviations + squares - self.count * shift**2
        self.mean = self.mean + shift

    def deviation(self) -> np.ndarray:
        varies = self.squared_deviations > 0
        return np.sqrt(np.where(varies, self.squared_deviations / self.count, 1.0))


def moments(source: Source, names: Iterable[str]) -> dict[str, dict[str, list[float]]]:
    """Returns each named field's "mean" and "deviation", for every place along its last axis.

    A constant's standard deviation is given as 1, so that dividing by it is safe.
    """
    running: dict[str, _RunningMoments] = {}
    for _, chunk in source.select(names).scan():
        for name, values in chunk.items():
            width = values.shape[-1] if values.ndim > 1 else 1
            rows = values.reshape(-1, width).astype(np.float64)
            if name not in running:
                running[name] = _RunningMoments(rows[0].copy(), np.zeros(width))
            running[name].add(rows)
    return {
        name: {"mean": totals.mean.tolist(), "deviation": totals.deviation().tolist()}
        for name, totals in running.items()
    }


def value_range(source: Source, name: str) -> tuple[float, float]:
    """Returns the least and the greatest value of a field."""
    chunks = (chunk[name] for _, chunk in source.select([name]).scan())
    ranges = [(values.min(), values.max()) for values in chunks]
    return float(np.min(ranges)), float(np.max(ranges))


def require_rows(
    source: Source, name: str, valid: Callable[[np.ndarray], np.ndarray], rule: str
) -> None:
    """Checks every value of a field with `valid`, which gives a mask of a batch's good values.

    `rule` ends the message: "'weight' is -1, but RULE."

    Raises:
        UserError: For the first row that has a value that is not valid.
    """
    column = source.select([name])
    for indexes, chunk in column.scan():
        invalid = np.argwhere(~valid(chunk[name]))
        if len(invalid):
            place = tuple(invalid[0])
            where = column.where(int(indexes[place[0]]))
            raise UserError(f"{where}: '{name}' is {chunk[name][place]}, but {rule}.")


def class_counts(source: Source, name: str, classes: int = MAX_CLASSES) -> np.ndarray:
    """Returns the number of examples in each class, by the field `name`.

    Raises:
        UserError: Unless every example has one class, either one-hot or as a whole number below
            `classes`.
    """
    field = source.schema.select([name]).fields[name]
    if is_one_hot(field):
        return _one_hot_counts(source, name)
    if field.shape not in ((), (1,)) or field.dtype == "string":
        raise UserError(
            f"'{name}' is {field} per example, but a class is one whole number, or one-hot."
        )

    def is_class(values: np.ndarray) -> np.ndarray:
        return (values >= 0) & (values.astype(np.float64) < classes) & (values % 1 == 0)

    rule = (
        f"a class must be a whole number from 0 to {classes - 1:,}. Correct the label, or all of "
        "them if they count from 1"
    )
    require_rows(source, name, is_class, rule)
    counts = np.zeros(0, np.int64)
    for _, chunk in source.select([name]).scan():
        labels = chunk[name].reshape(-1).astype(np.int64)
        chunk_counts = np.bincount(labels, minlength=len(counts))
        counts = chunk_counts + np.pad(counts, (0, len(chunk_counts) - len(counts)))
    return counts


def class_per_example(source: Source, name: str) -> np.ndarray:
    """Returns each example's class, from a field that `class_counts` has accepted."""
    chunks = (chunk[name] for _, chunk in source.select([name]).scan())
    one_hot = is_one_hot(source.schema.fields[name])
    labels = [values.argmax(axis=1) if one_hot else values.ravel() for values in chunks]
    return np.concatenate(labels).astype(np.int64)


def is_one_hot(field: Field) -> bool:
    """Returns whether a label field has the shape of one-hot labels. No value is looked at."""
    return field.dtype != "string" and len(field.shape) == 1 and (field.shape[0] or 0) > 1


def _one_hot_counts(source: Source, name: str) -> np.ndarray:
    counts = np.zeros(source.schema.fields[name].shape[0] or 0, np.int64)
    column = source.select([name])
    for indexes, chunk in column.scan():
        is_one = chunk[name] == 1
        has_other_values = (is_one != chunk[name]).any(axis=1)
        bad_rows = np.flatnonzero((is_one.sum(axis=1) != 1) | has_other_values)
        if len(bad_rows):
            row = bad_rows[0]
            raise UserError(
                f"{column.where(int(indexes[row]))}: '{name}' is "
                f"{abridged(chunk[name][row], 8)}, which is not one-hot. An example has just one "
                "class: save the argmax, or write a task for several labels."
            )
        counts += is_one.sum(axis=0)
    return counts
