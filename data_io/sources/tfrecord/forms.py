"""The form in which records hold their images and labels, from a sample of them."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from data_io import images
from data_io.base.errors import BadExample, UserError
from data_io.schema import Field
from data_io.sources.tfrecord.examples import Values

_SIDES = ("height", "rows", "h"), ("width", "cols", "w"), ("depth", "channels", "channel", "c")
_DTYPES = {1: "uint8", 2: "uint16", 4: "float32", 8: "float64"}  # By their bytes.
_SET_SHAPE = "Give their shape, as in RecordFields.image_shape = {}."


def refuse_sequences(path: str, payload: bytes) -> None:
    try:
        lists = sorted(tf.train.SequenceExample.FromString(payload).feature_lists.feature_list)
    except DecodeError:
        return
    if lists:
        raise UserError(
            f"{path} holds tf.train.SequenceExample records, whose feature lists "
            f"({', '.join(lists)}) are not read. Write tf.train.Example records, or read these "
            "with a Source of your own."
        )


def of_image(path: str, key: str, sample: Sequence[Values], given: Sequence[int] | None) -> Field:
    """Encoded files, or else pixels: raw bytes, a serialised tensor, or a list of numbers."""
    held = [values for values in sample if len(values.get(key, ()))]
    if not held or any(_is_a_file(values[key][0]) for values in held):
        return Field("string", (), key)
    found = {_as_pixels(path, key, values, given) for values in held}
    if len(found) > 1:
        raise UserError(
            f"{path} holds raw pixels of several shapes "
            f"({', '.join(sorted(map(str, found))[:3])}), and only one shape can be read. Store "
            "the images as JPEG or PNG."
        )
    return found.pop()


def _is_a_file(value: object) -> bool:
    try:
        return isinstance(value, bytes) and bool(images.open_header(value))
    except BadExample:
        return isinstance(value, bytes) and value.startswith((b"\xff\xd8\xff", b"\x89PNG"))


def _as_pixels(path: str, key: str, values: Values, given: Sequence[int] | None) -> Field:
    first, shape = values[key][0], tuple(given or _stated_shape(values))
    if isinstance(first, bytes) and (tensor := _as_tensor(first)) is not None:
        return Field(tensor.dtype.name, tensor.shape, key, raw=True)
    count = len(first if isinstance(first, bytes) else values[key])
    kind = (
        "raw pixels, or a format that is not read"
        if isinstance(first, bytes)
        else "pixels as a list of numbers"
    )
    each, spare = divmod(count, math.prod(shape)) if shape else (0, 0)
    if len(shape) == 2 and each % 3 == 0:
        shape, each = (*shape, 3), each // 3
    # Without a stated depth, four bytes a pixel may be a float or a colour with alpha.
    if (
        spare
        or each not in (_DTYPES if isinstance(first, bytes) else [1])
        or (each == 4 and len(shape) == 2 and not given)
    ):
        raise UserError(
            f"{path}: '{key}' holds {count:,} values of {kind}. "
            f"{_SET_SHAPE.format(_likely_shape(count))}"
        )
    if isinstance(first, bytes):
        return Field(_DTYPES[each], shape, key, raw=True)
    return Field("float32" if isinstance(first, float) else "int64", shape, key)


def _stated_shape(values: Values) -> list[int]:
    numbers = {
        k.lower().rpartition("/")[2].removeprefix("image_"): x[0]
        for k, x in values.items()
        if len(x) == 1
    }
    sides = [next((numbers[name] for name in names if name in numbers), None) for names in _SIDES]
    known = [side for side in sides if isinstance(side, int) and side > 0]
    return known if known[:2] == sides[:2] else []


def _as_tensor(content: bytes) -> np.ndarray | None:
    """What `tf.io.serialize_tensor` wrote. Its values come last."""
    proto = tf.make_tensor_proto(0)
    try:
        proto.ParseFromString(content)
        is_whole = proto.tensor_content and content.endswith(proto.tensor_content)
        return tf.make_ndarray(proto) if is_whole else None
    except (DecodeError, ValueError, TypeError, KeyError):
        return None


def _likely_shape(count: int) -> tuple[int | str, ...]:
    squares = ((math.isqrt(count // c),) * 2 + (c,) for c in (3, 1))
    return next((x for x in squares if math.prod(x) == count), None) or (480, 640, 3)


def of_label(path: str, field: Field, sample: Sequence[Values], is_test: bool) -> Field | None:
    """One number or name, or a one-hot list. None for the -1 with which TFDS marks no label."""
    labels = [list(values.get(field.key, ())) for values in sample]
    if is_test and all(label == [-1] for label in labels):
        return None
    if 2 * sum(len(label) > 1 for label in labels) <= len(labels):
        return field
    if field.dtype != "string" and all(
        sorted(x) == [0] * (len(labels[0]) - 1) + [1] for x in labels
    ):
        return Field(field.dtype, (len(labels[0]),), field.key)
    raise UserError(
        f"{path}: its records have several labels each, such as {max(labels, key=len)[:8]}, and an "
        "image can have only one class. For a task of your own, store them under another key."
    )
