"""Boxes that were drawn on a photo as it is stored, which its EXIF then turns upright."""

from collections.abc import Callable, Mapping

import tensorflow as tf

from data_io import images
from data_io.schema import BOX_EDGES, IMAGE, Example, Field
from data_io.sources.tfrecord.examples import Values

_WIDTH, _HEIGHT = "image/width", "image/height"
_ORIENTATIONS = 9


def orientation_of_boxes(values: Values, fields: Mapping[str, Field]) -> int:
    """The image's, if the record gives the size that it is stored at. Otherwise 1."""
    content = values[fields[IMAGE].key][0]
    if b"Exif" not in content[: images.EXIF_SEARCH_BYTES]:
        return 1
    image, stated = images.open_header(content), (*values.get(_WIDTH, ()), *values.get(_HEIGHT, ()))
    orientation = images.orientation_of(image)
    return orientation if orientation > 4 and stated == image.size != image.size[::-1] else 1


def turned_values(values: Values, fields: Mapping[str, Field], orientation: int) -> Values:
    keys = [fields[edge].key for edge in BOX_EDGES if edge in fields]
    boxes = [
        images.turned_box(box, orientation)
        for box in zip(*(values.get(key, ()) for key in keys), strict=True)
    ]
    edges = dict(zip(keys, map(list, zip(*boxes, strict=True)), strict=False))
    return {**values, **edges, _WIDTH: values[_HEIGHT], _HEIGHT: values[_WIDTH]}


def reading_turned(
    read: Callable[[tf.data.Dataset], tf.data.Dataset],
    requests: tf.data.Dataset,
    orientations: tf.Tensor,
) -> tf.data.Dataset:
    """Each example's orientation travels within its tag. `read` must give all four edges."""

    def attach(tags: tf.Tensor, indexes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tags * _ORIENTATIONS + tf.cast(tf.gather(orientations, indexes), tf.int64), indexes

    def turn(tags: tf.Tensor, examples: Example) -> tuple[tf.Tensor, Example]:
        rows = examples[BOX_EDGES[0]]
        by_box = tf.gather(tags % _ORIENTATIONS, rows.value_rowids())
        stored = [examples[edge].values for edge in BOX_EDGES]
        edges = tf.stack(stored)
        for orientation in range(5, _ORIENTATIONS):
            edges = tf.where(by_box == orientation, images.turned_box(stored, orientation), edges)
        turned = {edge: rows.with_values(edges[nth]) for nth, edge in enumerate(BOX_EDGES)}
        return tags // _ORIENTATIONS, examples | turned

    return read(requests.map(attach)).map(turn)
