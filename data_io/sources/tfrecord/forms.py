"""The form in which records hold their images and labels, worked out from a sample of them."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from data_io.base.errors import BadExample, UserError
from data_io.hints import refuse_ambiguity
from data_io.images import image_files
from data_io.schema import LABEL, MASK, Field
from data_io.sources.tfrecord.examples import Values, parse_tensor
from data_io.sources.tfrecord.schemas import RecordFields

# The names under which records state the height, the width and the depth of raw pixels.
_AXIS_NAMES = (
    ("height", "rows", "h"),
    ("width", "cols", "w"),
    ("depth", "channels", "channel", "c"),
)
_DTYPES_BY_BYTES = {
    1: ["uint8"],
    2: ["uint16", "int16", "float16"],
    4: ["float32", "int32"],
    8: ["float64", "int64"],
}
_MAX_PIXEL = 1 << 24
_MAX_SIGNED_PIXEL = 1 << 13  # CT scans, the usual images of int16, stay within this.
_MAX_SAMPLE_PIXELS = 1 << 20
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


def image_field(path: str, key: str, sample: Sequence[Values], mapping: RecordFields) -> Field:
    """Returns the field for the images under `key`, judging by `mapping` and the first records.

    They are encoded files, or else pixels: raw bytes, a serialised tensor, or a list of numbers.

    Raises:
        UserError: If they are pixels whose shape or type is unknown, or differs between records.
    """
    with_image = [values for values in sample if len(values.get(key, ()))]
    if not with_image or any(_is_encoded_image(values[key][0]) for values in with_image):
        return Field("string", (), key)
    fields = {_pixel_field(path, key, values, mapping.image_shape) for values in with_image}
    if len(fields) > 1:
        shapes = ", ".join(sorted(map(str, fields))[:3])
        raise UserError(
            f"{path} holds raw pixels of several shapes ({shapes}), and only one shape can be "
            "read. Store the images as JPEG or PNG."
        )
    field = fields.pop()
    if not field.raw or parse_tensor(with_image[0][key][0]) is not None:
        return field
    if mapping.image_dtype:
        return dataclasses.replace(field, dtype=mapping.image_dtype)
    step = 1 + len(with_image) * field.spec.shape.num_elements() // _MAX_SAMPLE_PIXELS
    content = b"".join(values[key][0] for values in with_image[::step])
    dtype = _choose_dtype(path, field, content)
    if not mapping.image_shape:
        _refuse_channels_first(path, field, np.frombuffer(content, dtype))
    return dataclasses.replace(field, dtype=dtype)


@np.errstate(all="ignore")  # In the wrong type, the bytes may be NaN.
def _choose_dtype(path: str, field: Field, content: bytes) -> str:
    """Returns the one type, of the field's width, in which the bytes are plausible pixels."""
    dtypes = _DTYPES_BY_BYTES[field.spec.dtype.size]
    values = {dtype: np.frombuffer(content, dtype).astype(float) for dtype in dtypes}
    fitting = [dtype for dtype in dtypes if _are_pixels(values[dtype], dtype)]
    # Any bytes pass for uint16. Few also cluster around zero, or fall on the levels of 8 bits.
    if "int16" in fitting:
        return "int16"
    if "float16" in values and 0.1 < np.abs(values["float16"]).max() < 256:
        levels = values["float16"] * 255
        if np.allclose(levels, levels.round(), atol=0.15):
            return "float16"
    if len(fitting) != 1 and any(content):
        ranges = [
            f"{values[name].min():.5g} to {values[name].max():.5g} as {name}" for name in dtypes
        ]
        refuse_ambiguity(
            f"{path}: the raw pixels in '{field.key}' run from {', or '.join(ranges)}",
            f"Say which they are, as in RecordFields.image_dtype = {(fitting or dtypes)[-1]!r}",
        )
    return (fitting or dtypes)[0]


def _are_pixels(values: np.ndarray, dtype: str) -> bool:
    largest = np.abs(values).max()
    if dtype == "int16":
        return bool(values.min() < -1 and largest < _MAX_SIGNED_PIXEL)
    if dtype == "float16":  # As floats, the bytes of uint16 are tiny or span many powers of two.
        is_in_range = 0.1 < largest < _MAX_SIGNED_PIXEL
        return bool(is_in_range and np.median(np.abs(values[values != 0])) > largest / 128)
    # Whole numbers are tiny when they are read as floats, and floats are huge as whole numbers.
    return bool(1 / _MAX_PIXEL < largest < _MAX_PIXEL)


def _refuse_channels_first(path: str, field: Field, pixels: np.ndarray) -> None:
    """Refuses pixels that make much smoother images as [3, H, W] than as [H, W, 3]."""
    if field.shape[2:] != (3,) or field.spec.shape.num_elements() < 8 * 8 * 3:
        return

    def roughness(images: np.ndarray) -> float:
        bends = [np.diff(images.astype(float), 2, axis).ravel() for axis in (1, 2)]
        return float(np.median(np.abs(np.concatenate(bends))))

    sides = field.spec.shape.as_list()[:2]
    if roughness(pixels.reshape(-1, *sides)) < 0.6 * roughness(pixels.reshape(-1, *sides, 3)):
        refuse_ambiguity(
            f"{path}: the raw pixels in '{field.key}' seem to be stored one channel after another",
            f"Set RecordFields.image_shape = {(3, *sides)} if they are, and {field.shape} if not",
        )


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
    if is_raw and (tensor := parse_tensor(first)) is not None:
        return Field(tensor.dtype.name, tensor.shape, key, raw=True)
    count = len(first) if is_raw else len(values[key])  # Of bytes, or of numbers.
    shape = tuple(user_shape or _stated_shape(values))
    per_value, remainder = divmod(count, math.prod(shape)) if shape else (0, 0)
    if len(shape) == 2 and per_value % 3 == 0:
        shape = (*shape, 3)
        per_value //= 3
    fits = not remainder and (per_value in _DTYPES_BY_BYTES if is_raw else per_value == 1)
    # Without a stated depth, four bytes a pixel may be a float, or a colour with alpha.
    is_ambiguous = per_value == 4 and len(shape) == 2 and not user_shape
    if not fits or is_ambiguous:
        form = "raw pixels, or an unknown format" if is_raw else "pixels as a list of numbers"
        raise UserError(
            f"{path}: '{key}' holds {count:,} values of {form}. "
            f"Give their shape, as in RecordFields.image_shape = {_likely_shape(count)}. Put the "
            "channels first if they are stored one after another, as CIFAR's are."
        )
    if is_raw:
        return Field(_DTYPES_BY_BYTES[per_value][0], shape, key, raw=True)
    return Field("float32" if isinstance(first, float) else "int64", shape, key)


def _stated_shape(values: Values) -> list[int]:
    """Returns the record's `shape`, or else its height, width and any depth, or an empty list."""
    by_name = {
        key.lower().rpartition("/")[2].removeprefix("image_").removeprefix("img_"): items
        for key, items in values.items()
        if len(items) and isinstance(items[0], int) and min(items) > 0
    }
    if len(by_name.get("shape", ())) in (2, 3):
        return list(by_name["shape"])
    sides = [
        next((by_name[name][0] for name in names if name in by_name), 0) for names in _AXIS_NAMES
    ]
    return list(filter(None, sides)) if all(sides[:2]) else []


def _likely_shape(count: int) -> tuple[int, ...]:
    for channels in (3, 1):
        side = math.isqrt(count // channels)
        if side * side * channels == count:
            return side, side, channels
    return _EXAMPLE_SHAPE


def label_fields(
    path: str, field: Field, sample: Sequence[Values], *, is_test: bool
) -> dict[str, Field]:
    """Returns what the label's key holds, by name: a class, a one-hot list, a mask or nothing.

    Raises:
        UserError: If most records have several labels, and these are not one-hot.
    """
    labels = [list(values.get(field.key, ())) for values in sample]
    if is_test and all(label == [_TFDS_NO_LABEL] for label in labels):
        return {}
    if any(label and _is_encoded_image(label[0]) for label in labels):
        return {MASK: field}
    with_several = sum(len(label) > 1 for label in labels)
    if 2 * with_several <= len(labels):
        return {LABEL: field}
    class_count = len(labels[0])
    sorted_one_hot = [0] * (class_count - 1) + [1]
    if field.dtype != "string" and all(sorted(label) == sorted_one_hot for label in labels):
        return {LABEL: Field(field.dtype, (class_count,), field.key)}
    raise UserError(
        f"{path}: its records have several labels each, such as {max(labels, key=len)[:8]}, and an "
        "image can have only one class. For a task of your own, store them under another key."
    )
