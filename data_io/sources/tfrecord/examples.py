"""tf.train.Example protos: writing them, checking them on the host, parsing them in the graph."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from data_io.base.errors import BadExample
from data_io.schema import BOX_EDGES, BOX_FLAGS, BOX_LABEL, LABEL, Example, Field, Schema

Values = Mapping[str, Any]  # Each key's list of values.
_MOST_HEADER = 64  # Bytes, of a serialised tensor.
_DTYPES = {"bytes_list": "string", "float_list": "float32", "int64_list": "int64"}


def serialize(values: Values) -> bytes:
    """Each list's first item decides its type. Empty lists are left out."""
    example = tf.train.Example()
    for key, items in values.items():
        if len(items):
            kind = {bytes: "bytes_list", float: "float_list", int: "int64_list"}[type(items[0])]
            getattr(example.features.feature[key], kind).value.extend(items)
    return example.SerializeToString(deterministic=True)


def serialize_in_graph(values: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """The same for tensors of strings, float32 or int64. Each is one value or a list."""

    def message(kind: str, **fields: tf.Tensor) -> tf.Tensor:
        rows = [tf.reshape(items, [1, -1]) for items in fields.values()]
        sizes = [[tf.size(row) for row in rows]]
        return tf.io.encode_proto(sizes, rows, list(fields), f"tensorflow.{kind}")[0]

    def entry(key: str, items: tf.Tensor) -> tf.Tensor:
        kind = next(kind for kind, dtype in _DTYPES.items() if items.dtype == dtype)
        feature = message("Feature", **{kind: message(kind.title().replace("_", ""), value=items)})
        return message("Features.FeatureEntry", key=tf.constant(key), value=feature)

    entries = tf.stack([entry(key, items) for key, items in values.items()])
    return message("Example", features=message("Features", feature=entries))


def values_of(example: Example, schema: Schema) -> Values:
    """The inverse of `parse`, for one example."""
    values = {}
    for name, field in schema.fields.items():
        items = np.asarray(example[name], object if field.dtype == "string" else None)
        if field.raw:
            values[field.key] = [items.astype(items.dtype.newbyteorder("<")).tobytes()]
        elif name in (LABEL, BOX_LABEL) and schema.stored_labels:
            labels = (schema.stored_labels[index] for index in items.ravel())
            values[field.key] = [x.encode() if isinstance(x, str) else x for x in labels]
        else:
            values[field.key] = items.ravel().tolist()
    return values


def deserialize(payload: bytes) -> tuple[Values, dict[str, str]]:
    """Each key's values, and each key's dtype."""
    try:
        features = tf.train.Example.FromString(payload).features.feature
    except DecodeError:
        raise BadExample("it is not a tf.train.Example") from None
    kinds = {key: kind for key, feature in features.items() if (kind := feature.WhichOneof("kind"))}
    values = {key: getattr(features[key], kind).value for key, kind in kinds.items()}
    return values, {key: _DTYPES[kind] for key, kind in kinds.items()}


def check(values: Values, dtypes: Mapping[str, str], fields: Mapping[str, Field]) -> None:
    """Raises BadExample for what would make `parse` fail, or make its result wrong."""
    for field in fields.values():
        dtype, found = "string" if field.raw else field.dtype, len(values.get(field.key, ()))
        if found and dtypes[field.key] != dtype:
            raise BadExample(f"its '{field.key}' is {dtypes[field.key]}, not {dtype}")
        count = 1 if field.raw else field.spec.shape.num_elements()
        if count is not None and found != count:
            raise BadExample(f"its '{field.key}' has {found} values, not {count}")
        if field.raw and not 0 <= (size := len(values[field.key][0])) - _raw_bytes(
            field
        ) <= _MOST_HEADER * (values[field.key][0][:1] == b"\x08"):
            raise BadExample(f"its '{field.key}' has {size:,} bytes, not those of {field}")
    if BOX_LABEL in fields:
        _check_boxes({name: values.get(field.key, ()) for name, field in fields.items()})


def _raw_bytes(field: Field) -> int:
    return int(field.spec.shape.num_elements() * field.spec.dtype.size)


def _check_boxes(values: Values) -> None:
    count = len(values[BOX_LABEL])
    lengths = {len(values[name]) for name in BOX_EDGES}
    if (lengths | {len(values.get(name, ())) or count for name in BOX_FLAGS}) != {count}:
        raise BadExample("its lists of box edges, labels and flags differ in length")
    for box in zip(*(values[name] for name in BOX_EDGES), strict=True):
        if box[0] > box[2] or box[1] > box[3]:
            raise BadExample(f"the box {box} is reversed (xmin, ymin, xmax, ymax)")
        if not all(math.isfinite(edge) and -1 < edge < 2 for edge in box):
            raise BadExample(f"the box {box} is not in fractions of the image")


def parse(records: tf.Tensor, schema: Schema) -> Example:
    """A vector of records as a batch of examples, with labels as indexes of the classes."""
    features = {field.key: _feature(field) for field in schema.fields.values()}
    parsed = tf.io.parse_example(records, features) if features else {}
    batch = {}
    for name, field in schema.fields.items():
        values = parsed[field.key]
        if field.raw:
            values = tf.reshape(
                _decode_raw(_without_headers(values, field), field.dtype), [-1, *field.shape]
            )
        elif name in (LABEL, BOX_LABEL) and schema.stored_labels:
            values = tf.ragged.map_flat_values(_class_indexes, values, schema.stored_labels)
        batch[name] = values
    return batch


def _without_headers(contents: tf.Tensor, field: Field) -> tf.Tensor:
    """A serialised tensor is its raw bytes, after a header."""
    size = _raw_bytes(field)
    has_any = tf.reduce_any(tf.strings.length(contents) > size)
    return tf.cond(has_any, lambda: tf.strings.substr(contents, -size, size), lambda: contents)


def _decode_raw(content: tf.Tensor, dtype: str) -> tf.Tensor:
    if dtype in ("uint32", "uint64"):  # Which the op lacks.
        return tf.bitcast(tf.io.decode_raw(content, dtype.removeprefix("u")), dtype)
    return tf.io.decode_raw(content, dtype)


def _feature(field: Field) -> Any:
    if field.raw:
        return tf.io.FixedLenFeature([], tf.string)
    if None in field.shape:
        return tf.io.RaggedFeature(tf.as_dtype(field.dtype))
    return tf.io.FixedLenFeature(field.shape, field.dtype)


def _class_indexes(labels: tf.Tensor, stored: tuple[int | str, ...]) -> tf.Tensor:
    if stored == tuple(range(len(stored))):
        return labels
    return tf.argmax(labels[:, None] == tf.constant(stored, labels.dtype), axis=1)
