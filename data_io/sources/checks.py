"""Checks that an example's values can be trained on."""

import numpy as np

from data_io.base.errors import BadExample
from data_io.base.limits import MAX_VALUE
from data_io.images import decode, image_files
from data_io.schema import IMAGE, LABEL, Example, Schema

# Completes a message about a value that fails `is_usable`.
UNUSABLE = f"holds NaN or infinity, or a number beyond {MAX_VALUE:g}"


def is_usable(values: np.ndarray) -> np.ndarray:
    """Returns a mask of the numbers that can be computed with."""
    if values.dtype == np.float64:
        return np.abs(values) <= MAX_VALUE
    return np.isfinite(values)


def check_example(example: Example, schema: Schema) -> None:
    """Raises BadExample for an image that does not decode, an unknown label or a bad number."""
    class_count = len(schema.classes)
    for name, value in example.items():
        field = schema.fields[name]
        if field.kind:  # A table's columns were checked when the table was read.
            continue
        if name == IMAGE and field.dtype == "string":
            image_files.load_image(value)
            decode.decode_bytes(value)
        elif name == LABEL and class_count and "int" in field.dtype:
            if not np.all((value >= 0) & (value < class_count)):
                raise BadExample(f"its label is {value}, and there are {class_count} classes")
        elif "float" in field.dtype and not is_usable(value).all():
            raise BadExample(f"its '{name}' {UNUSABLE}")
