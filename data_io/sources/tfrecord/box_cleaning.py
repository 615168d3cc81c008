"""Cleaning the boxes of records: they are clipped to the image, and dropped if they have no area.

A key under `image/object/` may have one value or several for each box. The values of a dropped box
are dropped from every such key, so that all stay in step.
"""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from data_io.schema import BOX_EDGES, BOX_LABEL, Example, Field
from data_io.sources.tfrecord.examples import Values

PER_BOX_PREFIX = "image/object/"


def edge_fields(fields: Mapping[str, Field]) -> dict[str, Field]:
    """Returns the four edge fields, or none if `fields` do not describe labelled boxes."""
    names = (*BOX_EDGES, BOX_LABEL)
    if all(name in fields and is_per_box(fields[name]) for name in names):
        return {edge: fields[edge] for edge in BOX_EDGES}
    return {}


def is_per_box(field: Field) -> bool:
    """Returns whether the field is a list that may hold values for each box."""
    return field.key.startswith(PER_BOX_PREFIX) and field.shape == (None,)


def clip_boxes(batch: Example) -> Example:
    """Clips whichever edges the batch has to the image."""
    edges = {name: tf.clip_by_value(batch[name], 0.0, 1.0) for name in BOX_EDGES if name in batch}
    return batch | edges


def drop_empty_boxes(batch: Example, fields: Mapping[str, Field]) -> Example:
    """Drops the boxes without area from a batch that has all four edges, already clipped."""
    xmin, ymin, xmax, ymax = (batch[name] for name in BOX_EDGES)
    has_area = xmin.with_values((xmax.values > xmin.values) & (ymax.values > ymin.values))
    per_box = (name for name in batch if is_per_box(fields[name]))
    return batch | {name: _keep_boxes(batch[name], has_area) for name in per_box}


def _keep_boxes(values: tf.RaggedTensor, is_kept: tf.RaggedTensor) -> tf.RaggedTensor:
    """Returns the values of the kept boxes. Both arguments have a row for each image.

    A row stays whole if its length is no multiple of the image's number of boxes.
    """
    lengths = values.row_lengths()
    box_counts = is_kept.row_lengths()
    values_per_box = tf.maximum(lengths // tf.maximum(box_counts, 1), 1)
    suits_boxes = values_per_box * box_counts == lengths
    row = values.value_rowids()
    box_in_row = tf.ragged.range(lengths).values // tf.gather(values_per_box, row)
    box = tf.gather(is_kept.row_starts(), row) + box_in_row
    # Place 0 of the mask is for values that belong to no box, and is always true.
    place = tf.where(tf.gather(suits_boxes, row), box + 1, 0)
    mask = tf.gather(tf.concat([[True], is_kept.values], axis=0), place)
    return tf.ragged.boolean_mask(values, values.with_values(mask))


def clean_record(values: Values, edges: Mapping[str, Field]) -> Values:
    """Clips the boxes of one whole record and drops the empty ones, on the host."""
    keys = [edges[name].key for name in BOX_EDGES]
    corners = np.clip([values.get(key, ()) for key in keys], 0.0, 1.0)
    has_area = (corners[2:] > corners[:2]).all(axis=0)
    cleaned = {**values, **dict(zip(keys, corners.tolist(), strict=True))}
    if has_area.all():
        return cleaned
    for key, items in cleaned.items():
        values_per_box, remainder = divmod(len(items), len(has_area))
        if key.startswith(PER_BOX_PREFIX) and not remainder:
            mask = np.repeat(has_area, values_per_box)
            cleaned[key] = [item for item, is_kept in zip(items, mask, strict=True) if is_kept]
    return cleaned
