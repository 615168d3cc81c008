"""Finding the classifier's images and labels in the data, and measuring them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import UserError, abridged
from data_io.hints import PixelRange
from data_io.images import decode, depth
from data_io.images.pixel_arrays import is_image_field, is_image_shaped
from data_io.schema import IMAGE, LABEL, Field, Schema
from data_io.sources import protocols, statistics
from data_io.sources.source import Source

_IMAGES_MEASURED = 32


def find_image_field(schema: Schema) -> str:
    """Returns the field named `image`, or else the only array that could be the image."""
    return _find_field(schema, IMAGE, [is_image_field, is_image_shaped])


def find_label_field(schema: Schema) -> str:
    """Returns the field named `label`, or else the only array that could be the label."""
    return _find_field(schema, LABEL, [_is_one_number, statistics.is_one_hot])


def _is_one_number(field: Field) -> bool:
    return field.dtype != "string" and field.shape in ((), (1,))


def _find_field(schema: Schema, role: str, forms: Sequence[Callable[[Field], bool]]) -> str:
    """Finds the field for a role. `forms` test for each way to store it, the likeliest first."""
    if role in schema.fields:
        return role
    arrays = {name: field for name, field in schema.fields.items() if field.raw or not field.key}
    for has_form in forms:
        candidates = [name for name, field in arrays.items() if has_form(field)]
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            break
    listed = abridged(f"'{name}' ({field})" for name, field in schema.fields.items())
    has_record_keys = len(arrays) < len(schema.fields)
    setting = f"RecordFields.{role}" if has_record_keys else f"ImageClassification.{role}_field"
    raise UserError(
        f"Cannot tell which field is the {role}. The data has {listed}. "
        f"Boxes need detect.gin. Otherwise name it: --gin_bindings=\"{setting} = 'NAME'\""
    )


def require_images(schema: Schema, name: str) -> None:
    """Raises UserError unless the field holds encoded images, or arrays shaped like images."""
    field = schema.fields[name]
    if not (is_image_field(field) or is_image_shaped(field)):
        raise UserError(
            f"'{name}' is {field} per example. Images must be encoded, or arrays of shape "
            "(N, H, W), (N, H, W, C) or (N, C, H, W) with up to 4 channels."
        )


def has_indexed_labels(source: Source) -> bool:
    """Whether the source is too large to list its labels, but has checked and counted them."""
    has_classes = LABEL in source.schema.fields and source.schema.stored_labels
    return bool(has_classes and protocols.unlisted_parts(source))


def count_classes(source: Source, label_field: str) -> tuple[list[str], np.ndarray]:
    """Returns the names of the classes, and the number of examples of each.

    Raises:
        UserError: If there are fewer than two classes, or one-hot labels do not match their names.
    """
    if has_indexed_labels(source):
        counts = np.array(list(protocols.class_counts(source).values()))
    elif (labels := source.labels()) is not None:
        counts = np.bincount(labels)
    else:
        counts = statistics.class_counts(source, label_field)
    names = source.schema.classes
    is_one_hot = statistics.is_one_hot(source.schema.fields[label_field])
    if names and is_one_hot and len(names) != len(counts):
        raise UserError(
            f"'{label_field}' has {len(counts)} columns, and the data names {len(names)} classes "
            f"({abridged(names, 6)}). Correct the list of classes."
        )
    classes = list(names) or [str(index) for index in range(len(counts))]
    if len(classes) < 2:
        raise UserError(f"The data has only the class '{classes[0]}'. Classifying needs two.")
    counts = np.pad(counts, (0, max(0, len(classes) - len(counts))))
    if absent := [name for name, count in zip(classes, counts, strict=False) if not count]:
        say(f"These classes have no training examples: {abridged(absent, 8)}")
    return classes, counts


def fit_pixel_range(source: Source, name: str) -> dict[str, PixelRange]:
    """Finds the values of black and white, if the images are arrays of another type than uint8.

    Returns:
        Entries for the task's `fitted`: `pixel_range`, or nothing.

    Raises:
        UserError: If the values look as if they were already normalised.
    """
    dtype = source.schema.fields[name].dtype
    if dtype in ("string", "uint8"):
        return {}
    lowest, highest = statistics.value_range(source, name)
    is_fractional = "float" in dtype or dtype == "bool"
    pixel_range = depth.range_of_array(lowest, highest, is_fractional)
    if pixel_range is None:
        raise UserError(
            f"'{name}' has values from {lowest:.3g} to {highest:.3g}, as if it were normalised. "
            "Save its pixels as they were: from 0 to 255, from 0 to 1, or from -1 to 1."
        )
    black, white = pixel_range
    say(
        f"'{name}' has values from {lowest:.4g} to {highest:.4g}. {black} is black, and "
        f"{white} white."
    )
    return {"pixel_range": pixel_range}


def sample_image_sizes(source: Source, name: str, fitted: Mapping[str, Any]) -> np.ndarray:
    """Returns the (height, width) of each of the first few images."""
    examples = source.select([name]).examples(range(min(_IMAGES_MEASURED, len(source))))
    images = (to_8_bits(example[name], fitted).numpy() for example in examples)
    return np.array([decode.size_of(image) for image in images])


def to_8_bits(image: Any, fitted: Mapping[str, Any]) -> tf.Tensor:
    """Converts an array to uint8 by the fitted `pixel_range`. Encoded images are left alone."""
    image = tf.convert_to_tensor(image)
    if image.dtype in (tf.string, tf.uint8):
        return image
    if "pixel_range" not in fitted:
        raise UserError(
            f"The model was trained on 8-bit images, and these are {image.dtype.name}. Save them "
            "as uint8."
        )
    return depth.to_8_bits(image, fitted["pixel_range"])
