"""What every export does for particular kinds of data and output, whatever its task.

These rules apply to users' tasks as well as to the shipped ones. They are here so that the trainer
need not know about images, tables or detectors.
"""

import pathlib
from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from data_io.images import depth
from data_io.schema import IMAGE, Schema
from tasks.exhibits import Answers

_DETECTOR_OUTPUTS = {"boxes", "labels", "scores"}


def default_answers_location(output_names: Collection[str]) -> dict[str, str]:
    """Locates the `Answers` class for an export whose task has no `answer_format` of its own."""
    if not _DETECTOR_OUTPUTS.issubset(output_names):
        return Answers.location()
    # The class is named and not imported, since the detector's code is above this module.
    package_root = pathlib.Path(__file__).absolute().parents[1]
    return {"module": "tasks.detection.answers", "class": "Detections", "folder": str(package_root)}


def class_names(schema: Schema, fitted: Mapping[str, Any]) -> list[str]:
    """Returns the classes that an export stores: those that `fit` found, or else the data's."""
    return list(fitted.get("classes", schema.classes))


def image_metadata(schema: Schema, fitted: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values that stood for black and white in training, unless images were 8-bit."""
    pixel_range = fitted.get("pixel_range") or schema.pixel_range
    return {"pixel_range": pixel_range} if pixel_range else {}


def table_metadata(schema: Schema, input_names: Collection[str]) -> dict[str, Any]:
    """Returns the kinds of the columns that an export takes, if it was trained on a table."""
    if not schema.is_table:
        return {}
    columns = schema.select(name for name in input_names if name in schema.fields)
    return {"table": columns.to_json()}


def as_in_training(schema: Schema, batch: Mapping[str, tf.Tensor]) -> Mapping[str, tf.Tensor]:
    """Converts a batch of raw fields as the training data was: high-bit-depth images to 8 bits."""
    pixel_range = schema.pixel_range
    if not pixel_range or IMAGE not in batch:
        return batch
    rescaled = tf.map_fn(lambda image: depth.to_8_bit_png(image, pixel_range), batch[IMAGE])
    return {**batch, IMAGE: rescaled}
