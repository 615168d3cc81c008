"""Facts about a source's numbers, gathered in one streaming pass."""

from collections.abc import Callable, Iterable

import numpy as np

from data_io.base.errors import UserError, abridged
from data_io.base.limits import MAX_CLASSES
from data_io.schema import Field
from data_io.sources.source import Source


def moments(source: Source, names: Iterable[str]) -> dict[str, dict[str, list[float]]]:
    """Each field's mean and standard deviation, for every place along its last axis.

    A constant's deviation is given as 1, so that dividing by it is safe.
    """
    source = source.select(names)
    running: dict[str, tuple[int, np.ndarray, np.ndarray]] = {}
    for _, chunk in source.scan():
        for name, values in chunk.items():
            rows = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1).astype(np.float64)
            count, mean, squares = running.get(name, (0, rows[0].copy(), np.zeros(rows.shape[1])))
            # Sums about the running mean keep their precision where the offset dwarfs the spread.
            rows -= mean
            count += len(rows)
            shift = rows.sum(axis=0) / count
            squares = squares + np.einsum("ij,ij->j", rows, rows) - count * shift**2
            running[name] = count, mean + shift, squares
    return {
        name: {
            "mean": mean.tolist(),
            "deviation": np.sqrt(np.where(squares > 0, squares / count, 1.0)).tolist(),
        }
        for name, (count, mean, squares) in running.items()
    }


def require_rows(
    source: Source, name: str, valid: Callable[[np.ndarray], np.ndarray], rule: str
) -> None:
    """Refuses the first row of a field that has a value for which `valid` is false."""
    for indexes, chunk in source.select([name]).scan():
        wrong = np.argwhere(~valid(chunk[name]))
        if len(wrong):
            where = source.select([name]).where(int(indexes[wrong[0][0]]))
            raise UserError(f"{where}: '{name}' is {chunk[name][tuple(wrong[0])]}, but {rule}.")


def class_counts(source: Source, name: str, classes: int = MAX_CLASSES) -> np.ndarray:
    """Examples of each class, for a field that must hold one class index below `classes`."""
    field = source.schema.select([name]).fields[name]
    if is_one_hot(field):
        return _one_hot_counts(source, name)
    if field.shape not in ((), (1,)) or field.dtype == "string":
        raise UserError(
            f"'{name}' is {field} an example, but a class is one whole number, or one-hot."
        )
    require_rows(
        source,
        name,
        lambda values: (values >= 0) & (values.astype(np.float64) < classes) & (values % 1 == 0),
        f"a class must be a whole number from 0 to {classes - 1:,}. Correct the label, or all of "
        "them if they count from 1",
    )
    counts = np.zeros(0, np.int64)
    for _, chunk in source.select([name]).scan():
        seen = np.bincount(chunk[name].reshape(-1).astype(np.int64), minlength=len(counts))
        counts = seen + np.pad(counts, (0, len(seen) - len(counts)))
    return counts


def class_of_each(source: Source, name: str) -> np.ndarray:
    """For a field that `class_counts` has accepted."""
    chunks = (chunk[name] for _, chunk in source.select([name]).scan())
    one_hot = is_one_hot(source.schema.fields[name])
    return np.concatenate([x.argmax(1) if one_hot else x.ravel() for x in chunks]).astype(np.int64)


def is_one_hot(field: Field) -> bool:
    """By its shape alone."""
    return field.dtype != "string" and len(field.shape) == 1 and (field.shape[0] or 0) > 1


def _one_hot_counts(source: Source, name: str) -> np.ndarray:
    counts = np.zeros(source.schema.fields[name].shape[0] or 0, np.int64)
    for indexes, chunk in source.select([name]).scan():
        ones = chunk[name] == 1
        for row in np.flatnonzero((ones.sum(axis=1) != 1) | (ones != chunk[name]).any(axis=1))[:1]:
            raise UserError(
                f"{source.select([name]).where(int(indexes[row]))}: '{name}' is "
                f"{abridged(chunk[name][row], 8)}, which is not one-hot. An example has just one "
                "class: save the argmax, or write a task for several labels."
            )
        counts += ones.sum(axis=0)
    return counts


def extremes(source: Source, name: str) -> tuple[float, float]:
    pairs = [(x[name].min(), x[name].max()) for _, x in source.select([name]).scan()]
    return float(np.min(pairs)), float(np.max(pairs))
