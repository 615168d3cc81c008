"""Records' boxes as tasks get them: clipped to the image, and without those that have no area.

Each key under `image/object/` with a value, or several, for each box loses those of dropped boxes.
"""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from data_io.schema import BOX_EDGES, BOX_LABEL, Example, Field
from data_io.sources.tfrecord.examples import Values

PER_BOX_PREFIX = "image/object/"


def edge_fields(fields: Mapping[str, Field]) -> dict[str, Field]:
    """Nothing unless these are the fields of labelled boxes."""
    names = (*BOX_EDGES, BOX_LABEL)
    if all(name in fields and is_per_box(fields[name]) for name in names):
        return {edge: fields[edge] for edge in BOX_EDGES}
    return {}


def is_per_box(field: Field) -> bool:
    return field.key.startswith(PER_BOX_PREFIX) and field.shape == (None,)


def clipped(batch: Example) -> Example:
    edges = {name: tf.clip_by_value(batch[name], 0.0, 1.0) for name in BOX_EDGES if name in batch}
    return batch | edges


def without_empty(batch: Example, fields: Mapping[str, Field]) -> Example:
    """`batch` has all four edges, clipped."""
    xmin, ymin, xmax, ymax = (batch[name] for name in BOX_EDGES)
    has_area = xmin.with_values((xmax.values > xmin.values) & (ymax.values > ymin.values))
    per_box = (name for name in batch if is_per_box(fields[name]))
    return batch | {name: _of_kept_boxes(batch[name], has_area) for name in per_box}


def _of_kept_boxes(values: tf.RaggedTensor, is_kept: tf.RaggedTensor) -> tf.RaggedTensor:
    """Both have a row for each image. A row whose length does not suit its boxes stays whole."""
    lengths, box_counts = values.row_lengths(), is_kept.row_lengths()
    values_per_box = tf.maximum(lengths // tf.maximum(box_counts, 1), 1)
    suits_boxes = values_per_box * box_counts == lengths
    row = values.value_rowids()
    box_in_row = tf.ragged.range(lengths).values // tf.gather(values_per_box, row)
    box = tf.gather(is_kept.row_starts(), row) + box_in_row
    # Place 0 stands for no box.
    place = tf.where(tf.gather(suits_boxes, row), box + 1, 0)
    mask = tf.gather(tf.concat([[True], is_kept.values], axis=0), place)
    return tf.ragged.boolean_mask(values, values.with_values(mask))


def cleaned_values(values: Values, edges: Mapping[str, Field]) -> Values:
    """The same on the host, for one whole record."""
    keys = [edges[name].key for name in BOX_EDGES]
    corners = np.clip([values.get(key, ()) for key in keys], 0.0, 1.0)
    has_area = (corners[2:] > corners[:2]).all(axis=0)
    cleaned = {**values, **dict(zip(keys, corners.tolist(), strict=True))}
    if has_area.all():
        return cleaned
    for key, items in cleaned.items():
        values_per_box, left_over = divmod(len(items), len(has_area))
        if key.startswith(PER_BOX_PREFIX) and not left_over:
            mask = np.repeat(has_area, values_per_box)
            cleaned[key] = [item for item, is_kept in zip(items, mask, strict=True) if is_kept]
    return cleaned
