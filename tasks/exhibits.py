"""How a task shows its results: sections of the run's report, and its export's predictions."""

import collections
import dataclasses
import importlib
import inspect
import pathlib
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from data_io.base.errors import UserError
from data_io.input_batches import Input, InputBatch
from data_io.sources.source import Source

# One example's prediction, as plain numbers, text and lists.
Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Table:
    """A table, for the report or for `lockstep evaluate` to print.

    Attributes:
        title: The heading above it in the report.
        header: The name of each column.
        rows: The cells, a sequence for each row. None is a missing value.
        shaded: Whether the report colours each count by its fraction of the row.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | int | float | None]]
    shaded: bool = False


@dataclasses.dataclass(frozen=True)
class Gallery:
    """A grid of captioned pictures in the report.

    Attributes:
        title: The heading above it.
        pictures: For each picture, its uint8 RGB pixels and its caption.
    """

    title: str
    pictures: Sequence[tuple[np.ndarray, str]]


@dataclasses.dataclass(frozen=True)
class Scatter:
    """A plot of predicted against true values in the report.

    Attributes:
        title: The heading above it.
        true: The true value of each point.
        predicted: The predicted value of each point.
    """

    title: str
    true: np.ndarray
    predicted: np.ndarray


# A section of the report. It is plain data, which the report turns into HTML.
Exhibit = Table | Gallery | Scatter


class Answers:
    """How `lockstep predict` writes and draws an export's predictions.

    To change either, subclass it in a module that can be imported, and set the subclass as the
    task's `answer_format`.

    Attributes:
        classes: The names of the export's classes.
        facts: What the task's `export_facts` returned.
        png_output: The name of an output that holds a PNG, which `predict --masks` saves as a file.
    """

    png_output: str | None = None
    facts: Mapping[str, Any] = types.MappingProxyType({})

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes

    def differences_from_training(self, table: Source) -> Sequence[str]:
        """Says how a table is plainly unlike the training table, before anything is predicted.

        Args:
            table: The model's input columns. Its rows are read as in training.

        Returns:
            A message for each difference. If there are any, `predict` refuses the table unless it
            has `--allow_unfamiliar`. The default is none.
        """
        return ()

    def watched(self, inputs: Iterator[Input]) -> Iterator[Input]:
        """Sees the inputs on their way to the model. Override it to remark on any that look odd.

        Args:
            inputs: All that is to be predicted. Each has an `id` and its raw `fields`.

        Returns:
            The same inputs, in the same order. It cannot change or drop any.
        """
        return inputs

    def watched_batches(self, batches: Iterator[InputBatch]) -> Iterator[InputBatch]:
        """Is like `watched`, but is far faster for many small inputs.

        Args:
            batches: All that is to be predicted. Each has an array for each of the raw `fields`.

        Yields:
            The same batches, in the same order.
        """
        if type(self).watched is Answers.watched:
            yield from batches
            return
        begun: collections.deque[InputBatch] = collections.deque()

        def examples() -> Iterator[Input]:
            for batch in batches:
                begun.append(batch)
                yield from batch.examples()

        for _ in self.watched(examples()):
            while len(begun) > 1:
                yield begun.popleft()
        yield from begun

    def row(self, outputs: Row) -> Row:
        """Chooses what to write for one example.

        Args:
            outputs: The example's part of the export's outputs, as plain numbers, text and lists.

        Returns:
            JSON values by name. The default is the outputs as they are.
        """
        return outputs

    def lines(self, row: Row) -> Iterator[Row]:
        """Flattens one example's row for a CSV or Parquet file.

        Args:
            row: What the method `row` returned, with the example's `id` added.

        Yields:
            The cells of each line, by column. The default is one line, in which each item of a list
            has a column of its own.
        """
        line: Row = {}
        for name, value in row.items():
            line.update(_flatten(name, value, self.item_names(name)))
        yield line

    def item_names(self, output: str) -> Sequence[str] | None:
        """Names the columns that the items of a list get in a CSV or Parquet file.

        Args:
            output: The name of the list, with which each column's name starts.

        Returns:
            A name for each item. The default, None, numbers them.
        """
        return None

    def draw(self, inputs: Mapping[str, Any], row: Row) -> np.ndarray:
        """Draws one example's prediction, for `lockstep predict --draw`.

        Args:
            inputs: The raw fields that the export was given.
            row: What the method `row` returned.

        Returns:
            uint8 RGB pixels.

        Raises:
            UserError: If there is nothing to draw, which is the default.
        """
        raise UserError("This export's task draws no pictures. Drop --draw.")

    @staticmethod
    def is_written_on_request(name: str) -> bool:
        """Returns whether the output of this name is written only with `--probabilities`."""
        return name.endswith("probabilities")

    @classmethod
    def location(cls) -> dict[str, str]:
        """Says where `lockstep predict` can import this class from. An export stores the result.

        Returns:
            The `module`, the `class`, and the `folder` that must be on Python's path.

        Raises:
            UserError: If the class is defined in the main script, a function or another class.
        """
        if cls.__module__ == "__main__" or cls.__qualname__ != cls.__name__:
            raise UserError(f"`predict` could not import {cls.__qualname__}. Move it to a module.")
        file = pathlib.Path(inspect.getfile(cls)).absolute()
        package_depth = cls.__module__.count(".")
        if file.stem == "__init__":
            package_depth += 1
        folder = str(file.parents[package_depth])
        return {"module": cls.__module__, "class": cls.__name__, "folder": folder}

    @staticmethod
    def find(location: Mapping[str, Any]) -> "type[Answers]":
        """Imports the class that an export names.

        Args:
            location: What the method `location` returned. Its `folder` is added to Python's path,
                unless that is None.

        Raises:
            UserError: If the class cannot be imported, or is not a subclass of `Answers`.
        """
        folder = location["folder"]
        if folder and folder not in sys.path:
            sys.path.append(folder)
        try:
            module = importlib.import_module(location["module"])
            answers_class = getattr(module, location["class"])
        except (ImportError, AttributeError) as error:
            raise UserError(
                f"The export's answers are written by {location['module']}.{location['class']}, "
                f"which cannot be imported ({error}). Put its file in {folder}, or on PYTHONPATH."
            ) from error
        if not (isinstance(answers_class, type) and issubclass(answers_class, Answers)):
            raise UserError(f"The export names {location['class']}, which is no kind of Answers.")
        return answers_class


def _flatten(
    name: str, value: Any, item_names: Sequence[str] | None = None
) -> Iterator[tuple[str, Any]]:
    """Yields each scalar of a nested list, under a name such as `spot_0_1`."""
    if not isinstance(value, list):
        yield name, value
        return
    for item_name, item in zip(item_names or range(len(value)), value, strict=True):
        yield from _flatten(f"{name}_{item_name}", item)
