"""The examples that an export is to predict on, a batch at a time."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf


class Input(NamedTuple):
    """One example to predict on."""

    id: str | int  # Its file's name, or its row's number.
    fields: Mapping[str, Any]  # A value for each of the model's inputs.


@dataclasses.dataclass(frozen=True)
class InputBatch:
    """Examples to predict on. Every array has a row for each.

    Attributes:
        indexes: The place of each among all the inputs of one command.
        ids: The name of its file, or the number of its row.
        fields: The model's inputs. Text, and values whose shapes differ, are arrays of objects.
        id_columns: A table's own ids, which are written in place of `ids`.
    """

    indexes: np.ndarray
    ids: np.ndarray
    fields: Mapping[str, np.ndarray]
    id_columns: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.indexes)

    def __getitem__(self, rows: slice | np.ndarray) -> "InputBatch":
        return InputBatch(
            self.indexes[rows],
            self.ids[rows],
            {name: values[rows] for name, values in self.fields.items()},
            {name: values[rows] for name, values in self.id_columns.items()},
        )

    def examples(self) -> Iterator[Input]:
        for row, example_id in enumerate(self.ids.tolist()):
            yield Input(example_id, {name: values[row] for name, values in self.fields.items()})

    def split(self, max_size: int, specs: Mapping[str, tf.TensorSpec]) -> Iterator["InputBatch"]:
        """Yields consecutive parts of equal shapes, since padding could change an answer."""
        ragged = [self.fields[name] for name, spec in specs.items() if None in spec.shape[1:]]
        edges = [0, len(self)]
        if ragged:
            shapes = [[np.shape(value) for value in row] for row in zip(*ragged, strict=True)]
            edges[1:1] = [row for row in range(1, len(self)) if shapes[row] != shapes[row - 1]]
        for start, stop in itertools.pairwise(edges):
            for first in range(start, stop, max_size):
                yield self[first : min(first + max_size, stop)]

    @np.errstate(over="ignore")  # The prediction is then not finite, and that is reported.
    def tensors(self, specs: Mapping[str, tf.TensorSpec]) -> dict[str, tf.Tensor]:
        """Returns the fields of one of the parts from `split`, with the types of their specs."""
        tensors = {}
        for name, spec in specs.items():
            values = self.fields[name]
            if values.ndim < spec.shape.rank:
                values = np.array(values.tolist(), values[0].dtype)
            tensors[name] = tf.constant(np.asarray(values, spec.dtype.as_numpy_dtype), spec.dtype)
        return tensors


class InputPart(NamedTuple):
    """Some of a command's inputs, such as one split, which have not been read yet."""

    size: int
    read: Callable[[range], Iterator[InputBatch]]  # Its `indexes` count from the part's start.


def read_parts(parts: Sequence[InputPart], wanted: range) -> Iterator[InputBatch]:
    """Reads a range of the examples that the parts hold together."""
    offset = 0
    for part in parts:
        if within := range(max(wanted.start - offset, 0), min(wanted.stop - offset, part.size)):
            for batch in part.read(within):
                yield dataclasses.replace(batch, indexes=batch.indexes + offset)
        offset += part.size


def numbered_ids(prefix: str, numbers: np.ndarray) -> np.ndarray:
    """Returns the ids of rows that go by their numbers."""
    return np.char.add(prefix, numbers.astype(str)).astype(object) if prefix else numbers
