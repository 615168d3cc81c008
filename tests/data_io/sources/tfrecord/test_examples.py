"""A record passes the check only if parsing it gives its true values."""

import numpy as np
import pytest
import tensorflow as tf

from data_io.base.errors import BadExample
from data_io.schema import Field, Schema
from data_io.sources.tfrecord import examples

PIXELS = np.uint8([8, 1, 2, 3])  # A serialized tensor starts with the byte 8 too.


def check(content):
    field = Field("uint8", (4,), key="x", raw=True)
    examples.check({"x": [content]}, {"x": "string"}, {"x": field})


def test_raw_values_pass_alone_or_as_a_serialized_tensor():
    check(PIXELS.tobytes())
    check(tf.io.serialize_tensor(PIXELS).numpy())


@pytest.mark.parametrize(
    "content", [PIXELS.tobytes() + b"45", tf.io.serialize_tensor(np.uint8([1] * 6)).numpy()]
)
def test_raw_values_that_are_a_little_too_long_are_refused(content):
    with pytest.raises(BadExample, match="bytes, not those of"):
        check(content)


def test_a_list_of_booleans_can_be_written():
    schema = Schema({"flags": Field("int64", (None,), key="flags")})
    (values,) = examples.to_values({"flags": np.array([[True, False]])}, schema)
    assert examples.deserialize(examples.serialize(values))[0]["flags"] == [1, 0]
