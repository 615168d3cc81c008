"""tf.train.Example protos: writing them, checking them on the host, parsing them in the graph."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework import tensor_pb2

from data_io.base.errors import BadExample
from data_io.schema import BOX_EDGES, BOX_FLAGS, BOX_LABEL, LABEL, Example, Field, Schema

Values = Mapping[str, Any]  # A record on the host: the list of values under each key.

# A tf.train.Feature holds one of three kinds of list.
_DTYPE_BY_KIND = {"bytes_list": "string", "float_list": "float32", "int64_list": "int64"}
_KIND_BY_TYPE = {bytes: "bytes_list", float: "float_list", int: "int64_list"}


def serialize(values: Values) -> bytes:
    """Returns a tf.train.Example. A list's first item sets its type. Empty lists are left out."""
    example = tf.train.Example()
    features = example.features.feature
    for key, items in values.items():
        if len(items):
            kind = _KIND_BY_TYPE[type(items[0])]
            getattr(features[key], kind).value.extend(items)
    return example.SerializeToString(deterministic=True)


def serialize_in_graph(values: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Returns a tf.train.Example of string, float32 or int64 tensors, each a scalar or a list."""

    def encode(message_type: str, **fields: tf.Tensor) -> tf.Tensor:
        rows = [tf.reshape(items, [1, -1]) for items in fields.values()]
        sizes = [[tf.size(row) for row in rows]]
        return tf.io.encode_proto(sizes, rows, list(fields), f"tensorflow.{message_type}")[0]

    def encode_entry(key: str, items: tf.Tensor) -> tf.Tensor:
        kind = next(kind for kind, dtype in _DTYPE_BY_KIND.items() if items.dtype == dtype)
        list_type = kind.title().replace("_", "")  # Such as BytesList.
        feature = encode("Feature", **{kind: encode(list_type, value=items)})
        return encode("Features.FeatureEntry", key=tf.constant(key), value=feature)

    entries = tf.stack([encode_entry(key, items) for key, items in values.items()])
    return encode("Example", features=encode("Features", feature=entries))


def to_values(batch: Example, schema: Schema) -> Iterator[Values]:
    """Yields each example of a batch as a record would hold it. This is the inverse of `parse`."""
    columns = {
        field.key: _stored_column(batch[name], name, schema)
        for name, field in schema.fields.items()
    }
    for row in zip(*columns.values(), strict=True):
        yield dict(zip(columns, row, strict=True))


def _stored_column(rows: np.ndarray, name: str, schema: Schema) -> list[list[Any]]:
    """Returns a field's list of values for each example."""
    field = schema.fields[name]
    if field.raw:
        content = rows.astype(rows.dtype.newbyteorder("<")).tobytes()
        size = len(content) // len(rows)
        return [[content[size * row : size * (row + 1)]] for row in range(len(rows))]
    if None in field.shape:
        lists = [_as_lists(np.asarray(row)[None])[0] for row in rows]
    else:
        lists = _as_lists(rows)
    if name not in (LABEL, BOX_LABEL) or not schema.stored_labels:
        return lists
    labels = [each.encode() if isinstance(each, str) else each for each in schema.stored_labels]
    return [[labels[index] for index in indexes] for indexes in lists]


def _as_lists(rows: np.ndarray) -> list[list[Any]]:
    if rows.dtype == bool:  # A record has no list of booleans.
        rows = rows.astype(int)
    return rows.reshape(len(rows), -1).tolist()


def deserialize(payload: bytes) -> tuple[Values, dict[str, str]]:
    """Parses a record on the host, and returns each key's values and each key's dtype.

    Raises:
        BadExample: If the payload is not a tf.train.Example.
    """
    try:
        features = tf.train.Example.FromString(payload).features.feature
    except DecodeError:
        raise BadExample("it is not a tf.train.Example") from None
    values = {}
    dtypes = {}
    for key, feature in features.items():
        if kind := feature.WhichOneof("kind"):
            values[key] = getattr(feature, kind).value
            dtypes[key] = _DTYPE_BY_KIND[kind]
    return values, dtypes


def check(values: Values, dtypes: Mapping[str, str], fields: Mapping[str, Field]) -> None:
    """Raises BadExample if a field has the wrong type, count or size, or a box is invalid.

    Labels are checked later, when the shard is opened and its classes are known.
    """
    for field in fields.values():
        count = len(values.get(field.key, ()))
        expected_dtype = "string" if field.raw else field.dtype
        if count and dtypes[field.key] != expected_dtype:
            raise BadExample(f"its '{field.key}' is {dtypes[field.key]}, not {expected_dtype}")
        expected_count = 1 if field.raw else field.spec.shape.num_elements()
        if expected_count is not None and count != expected_count:
            raise BadExample(f"its '{field.key}' has {count} values, not {expected_count}")
        if field.raw:
            _check_raw_size(values[field.key][0], field)
    if BOX_LABEL in fields:
        _check_boxes(values, fields)


def _raw_bytes(field: Field) -> int:
    return int(field.spec.shape.num_elements() * field.spec.dtype.size)


def _check_raw_size(content: bytes, field: Field) -> None:
    """Takes the values alone, or after the short header that `tf.io.serialize_tensor` writes."""
    if len(content) == _raw_bytes(field):
        return
    tensor = parse_tensor(content)
    if tensor is None or tensor.nbytes != _raw_bytes(field):
        raise BadExample(f"its '{field.key}' has {len(content):,} bytes, not those of {field}")


def parse_tensor(content: bytes) -> np.ndarray | None:
    """Returns the array in a TensorProto, if that ends in its raw values, as `parse` needs."""
    with contextlib.suppress(DecodeError, LookupError, TypeError, ValueError):
        proto = tensor_pb2.TensorProto.FromString(content)
        if math.prod(dim.size for dim in proto.tensor_shape.dim) <= len(content):
            tensor = tf.make_ndarray(proto)
            return tensor if tensor.size and content.endswith(tensor.tobytes()) else None
    return None


def _check_boxes(values: Values, fields: Mapping[str, Field]) -> None:
    edges = [values.get(fields[name].key, ()) for name in BOX_EDGES]
    for name in (*BOX_EDGES, BOX_LABEL, *BOX_FLAGS):
        count = len(values.get(fields[name].key, ())) if name in fields else 0
        if count != len(edges[0]) and (count or name not in BOX_FLAGS):  # Flags are optional.
            raise BadExample(
                f"its lists differ in length: '{fields[name].key}' has {count} values, for "
                f"{len(edges[0])} boxes"
            )
    for box in zip(*edges, strict=True):
        xmin, ymin, xmax, ymax = box
        if xmin > xmax or ymin > ymax:
            raise BadExample(f"the box {box} is reversed (xmin, ymin, xmax, ymax)")
        # A box may overhang its image. One that lies further out is probably in pixels.
        if not all(math.isfinite(edge) and -1 < edge < 2 for edge in box):
            raise BadExample(f"the box {box} is not in fractions of the image")


def parse(records: tf.Tensor, schema: Schema) -> Example:
    """Parses a vector of records into a batch of examples, whose labels index the classes."""
    features = {field.key: _feature_spec(field) for field in schema.fields.values()}
    parsed = tf.io.parse_example(records, features) if features else {}
    batch = {}
    for name, field in schema.fields.items():
        values = parsed[field.key]
        if field.raw:
            numbers = _decode_raw(_strip_tensor_headers(values, field), field.dtype)
            values = tf.reshape(numbers, [-1, *field.shape])
        elif name in (LABEL, BOX_LABEL) and schema.stored_labels:
            values = tf.ragged.map_flat_values(_to_class_indexes, values, schema.stored_labels)
        batch[name] = values
    return batch


def _feature_spec(field: Field) -> Any:
    if field.raw:
        return tf.io.FixedLenFeature([], tf.string)
    if None in field.shape:
        return tf.io.RaggedFeature(tf.as_dtype(field.dtype))
    return tf.io.FixedLenFeature(field.shape, field.dtype)


def _strip_tensor_headers(contents: tf.Tensor, field: Field) -> tf.Tensor:
    size = _raw_bytes(field)
    has_headers = tf.reduce_any(tf.strings.length(contents) > size)
    return tf.cond(has_headers, lambda: tf.strings.substr(contents, -size, size), lambda: contents)


def _decode_raw(content: tf.Tensor, dtype: str) -> tf.Tensor:
    if dtype in ("uint32", "uint64"):  # The op lacks these.
        return tf.bitcast(tf.io.decode_raw(content, dtype.removeprefix("u")), dtype)
    return tf.io.decode_raw(content, dtype)


def _to_class_indexes(labels: tf.Tensor, stored_labels: tuple[int | str, ...]) -> tf.Tensor:
    if stored_labels == tuple(range(len(stored_labels))):
        return labels
    # An unknown label would become 0. Opening a shard has removed or refused any such record.
    return tf.argmax(labels[:, None] == tf.constant(stored_labels, labels.dtype), axis=1)
