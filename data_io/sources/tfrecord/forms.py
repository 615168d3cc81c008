"""The form in which records hold their images and labels, worked out from a sample of them."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from data_io.base.errors import BadExample, UserError
from data_io.images import image_files
from data_io.schema import Field
from data_io.sources.tfrecord.examples import Values

# The names under which records state the height, the width and the depth of raw pixels.
_AXIS_NAMES = (
    ("height", "rows", "h"),
    ("width", "cols", "w"),
    ("depth", "channels", "channel", "c"),
)
_DTYPE_BY_BYTES = {1: "uint8", 2: "uint16", 4: "float32", 8: "float64"}
_JPEG_AND_PNG_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")
_EXAMPLE_SHAPE = (480, 640, 3)
_TFDS_NO_LABEL = -1


def refuse_sequence_example(path: str, payload: bytes) -> None:
    """Raises UserError if the record has feature lists, which parsing would silently drop."""
    try:
        names = sorted(tf.train.SequenceExample.FromString(payload).feature_lists.feature_list)
    except DecodeError:
        return
    if names:
        raise UserError(
            f"{path} holds tf.train.SequenceExample records, whose feature lists "
            f"({', '.join(names)}) are not read. Write tf.train.Example records, or read these "
            "with a Source of your own."
        )


def image_field(
    path: str, key: str, sample: Sequence[Values], user_shape: Sequence[int] | None
) -> Field:
    """Returns the field for the images under `key`.

    They are encoded files, or else pixels: raw bytes, a serialised tensor, or a list of numbers.

    Args:
        path: The file, for messages.
        key: The key of the image.
        sample: The first records.
        user_shape: The shape of the pixels, if the user has given it.

    Raises:
        UserError: If they are pixels whose shape is unknown, or differs between records.
    """
    with_image = [values for values in sample if len(values.get(key, ()))]
    if not with_image or any(_is_encoded_image(values[key][0]) for values in with_image):
        return Field("string", (), key)
    fields = {_pixel_field(path, key, values, user_shape) for values in with_image}
    if len(fields) > 1:
        shapes = ", ".join(sorted(map(str, fields))[:3])
        raise UserError(
            f"{path} holds raw pixels of several shapes ({shapes}), and only one shape can be "
            "read. Store the images as JPEG or PNG."
        )
    return fields.pop()


def _is_encoded_image(value: object) -> bool:
    if not isinstance(value, bytes):
        return False
    try:
        return bool(image_files.open_header(value))
    except BadExample:
        return value.startswith(_JPEG_AND_PNG_SIGNATURES)


def _pixel_field(path: str, key: str, values: Values, user_shape: Sequence[int] | None) -> Field:
    first = values[key][0]
    is_raw = isinstance(first, bytes)
    if is_raw:
        tensor = _parse_tensor(first)
        if tensor is not None:
            return Field(tensor.dtype.name, tensor.shape, key, raw=True)
    count = len(first) if is_raw else len(values[key])  # Of bytes, or of numbers.
    shape = tuple(user_shape or _stated_shape(values))
    per_value, remainder = divmod(count, math.prod(shape)) if shape else (0, 0)
    if len(shape) == 2 and per_value % 3 == 0:
        shape = (*shape, 3)
        per_value //= 3
    fits = not remainder and (per_value in _DTYPE_BY_BYTES if is_raw else per_value == 1)
    # Without a stated depth, four bytes a pixel may be a float, or a colour with alpha.
    is_ambiguous = per_value == 4 and len(shape) == 2 and not user_shape
    if not fits or is_ambiguous:
        form = "pixels as a list of numbers"
        if is_raw:
            form = "raw pixels, or a format that is not read"
        raise UserError(
            f"{path}: '{key}' holds {count:,} values of {form}. "
            f"Give their shape, as in RecordFields.image_shape = {_likely_shape(count)}."
        )
    if is_raw:
        return Field(_DTYPE_BY_BYTES[per_value], shape, key, raw=True)
    return Field("float32" if isinstance(first, float) else "int64", shape, key)


def _stated_shape(values: Values) -> list[int]:
    """Returns the height, the width and any depth that the record states, or an empty list."""
    scalars = {
        key.lower().rpartition("/")[2].removeprefix("image_"): items[0]
        for key, items in values.items()
        if len(items) == 1
    }
    sides = []
    for names in _AXIS_NAMES:
        sides.append(next((scalars[name] for name in names if name in scalars), None))
    valid_sides = [side for side in sides if isinstance(side, int) and side > 0]
    has_height_and_width = valid_sides[:2] == sides[:2]
    return valid_sides if has_height_and_width else []


def _parse_tensor(content: bytes) -> np.ndarray | None:
    """Returns the array, if `tf.io.serialize_tensor` wrote it, with its raw values at the end."""
    proto = tf.make_tensor_proto(0)
    try:
        proto.ParseFromString(content)
        ends_with_values = proto.tensor_content and content.endswith(proto.tensor_content)
        return tf.make_ndarray(proto) if ends_with_values else None
    except (DecodeError, ValueError, TypeError, KeyError):
        return None


def _likely_shape(count: int) -> tuple[int, ...]:
    for channels in (3, 1):
        side = math.isqrt(count // channels)
        if side * side * channels == count:
            return side, side, channels
    return _EXAMPLE_SHAPE


def has_placeholder_labels(field: Field, sample: Sequence[Values]) -> bool:
    """Returns whether every label is the one with which TFDS marks an unlabelled example."""
    return all(list(values.get(field.key, ())) == [_TFDS_NO_LABEL] for values in sample)


def label_field(path: str, field: Field, sample: Sequence[Values]) -> Field:
    """Returns `field` if a label is one number or name, or else the field for a one-hot list.

    Raises:
        UserError: If most records have several labels, and these are not one-hot.
    """
    labels = [list(values.get(field.key, ())) for values in sample]
    with_several = sum(len(label) > 1 for label in labels)
    if 2 * with_several <= len(labels):
        return field
    class_count = len(labels[0])
    sorted_one_hot = [0] * (class_count - 1) + [1]
    if field.dtype != "string" and all(sorted(label) == sorted_one_hot for label in labels):
        return Field(field.dtype, (class_count,), field.key)
    raise UserError(
        f"{path}: its records have several labels each, such as {max(labels, key=len)[:8]}, and an "
        "image can have only one class. For a task of your own, store them under another key."
    )
