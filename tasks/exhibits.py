"""How a task shows its results: parts of the run's report, and the answers of its export."""

import dataclasses
import importlib
import inspect
import pathlib
import sys
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from data_io.base.errors import UserError
from data_io.schema import BOX_LABEL, MASK, Schema
from data_io.unlabelled import Input

Row = dict[str, Any]  # One example's answer, as plain numbers, text and lists.

# Exports with these outputs name no class, so that earlier releases can open them.
_DETECTOR_OUTPUTS = {"boxes", "labels", "scores"}
_DETECTIONS = {
    "module": "tasks.detection.answers",
    "class": "Detections",
    "folder": str(pathlib.Path(__file__).absolute().parents[1]),
}


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | int | float | None]]
    shaded: bool = False  # Colours each count by its share of the row.


@dataclasses.dataclass(frozen=True)
class Gallery:
    title: str
    pictures: Sequence[tuple[np.ndarray, str]]  # uint8 RGB pixels, and a caption.


@dataclasses.dataclass(frozen=True)
class Scatter:
    """Predicted against true values."""

    title: str
    true: np.ndarray
    predicted: np.ndarray


Exhibit = Table | Gallery | Scatter  # Plain data: the report does the HTML.


class Answers:
    """How `predict` writes and draws what an export answers. Subclass it to change either."""

    png_output: str | None = None  # An output that holds a PNG, for `predict --masks` to save.
    facts: Mapping[str, Any] = types.MappingProxyType({})  # The task's `export_facts`.

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes

    def watched(self, inputs: Iterator[Input]) -> Iterator[Input]:
        """The same inputs. A subclass can say what is odd about them."""
        return inputs

    def row(self, outputs: Row) -> Row:
        """What to write of one example's part of `postprocess`'s results."""
        return outputs

    def lines(self, row: Row) -> Iterator[Row]:
        """A row, with its `id`, as lines of a CSV file. By default each number gets a column."""
        yield dict(cell for name, value in row.items() for cell in _cells(name, value))

    def draw(self, inputs: Mapping[str, Any], row: Row) -> np.ndarray:
        """uint8 RGB pixels for `predict --draw`. `inputs` are what the export was given."""
        raise UserError("This export's task draws no pictures. Drop --draw.")

    @classmethod
    def location(cls) -> dict[str, str] | None:
        """Where `predict` can import a user's subclass from."""
        if cls is Answers:
            return None
        if cls.__module__ == "__main__" or cls.__qualname__ != cls.__name__:
            raise UserError(f"`predict` could not import {cls.__qualname__}. Move it to a module.")
        file = pathlib.Path(inspect.getfile(cls)).absolute()
        folder = str(file.parents[cls.__module__.count(".") + (file.stem == "__init__")])
        return {"module": cls.__module__, "class": cls.__name__, "folder": folder}

    @staticmethod
    def find(location: Mapping[str, str] | None, outputs: Collection[str]) -> "type[Answers]":
        """The class at `location`. Without one, the names of the export's outputs tell."""
        if location is None and not set(outputs) >= _DETECTOR_OUTPUTS:
            return Answers
        location = location or _DETECTIONS
        if location["folder"] and location["folder"] not in sys.path:
            sys.path.append(location["folder"])
        try:
            found = getattr(importlib.import_module(location["module"]), location["class"])
        except (ImportError, AttributeError) as error:
            raise UserError(
                f"The export's answers are written by {location['module']}.{location['class']}, "
                f"which cannot be imported ({error}). Put its file in {location['folder']}, or on "
                "PYTHONPATH."
            ) from error
        if not (isinstance(found, type) and issubclass(found, Answers)):
            raise UserError(f"The export names {location['class']}, which is no kind of Answers.")
        return found


def _cells(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, list):
        yield name, value
        return
    for nth, item in enumerate(value):
        yield from _cells(f"{name}_{nth}", item)


def recipe_that_draws(schemas: Iterable[Schema]) -> str:
    """For a contact sheet of data with these splits, when no task is named."""
    fields = {name for schema in schemas for name in schema.fields}
    recipes = {BOX_LABEL: "detect.gin", MASK: "segment.gin"}
    return next((recipes[name] for name in recipes if name in fields), "classify_small.gin")
