"""Boxes that were drawn on a photo as it is stored, before its EXIF orientation is applied.

Tasks get images upright, so such boxes must be turned with them.
"""

from collections.abc import Callable, Mapping

import tensorflow as tf

from data_io.images import exif_orientation, image_files
from data_io.schema import BOX_EDGES, IMAGE, Example, Field
from data_io.sources.tfrecord.examples import Values

UPRIGHT = 1  # EXIF's orientation for an image that needs no turning.
_SIDEWAYS = range(5, 9)  # The orientations that swap width and height.
_TAG_BASE = 9  # Above every orientation, so that one fits in the lowest digit of a tag.
_WIDTH_KEY = "image/width"
_HEIGHT_KEY = "image/height"


def orientation_of_boxes(values: Values, fields: Mapping[str, Field]) -> int:
    """Returns the EXIF orientation by which a record's boxes must be turned, or `UPRIGHT`.

    The sign of such boxes is that the record states the size at which the image is stored, and that
    this is not the size of the upright image.
    """
    content = values[fields[IMAGE].key][0]
    if b"Exif" not in content[: exif_orientation.EXIF_SEARCH_BYTES]:
        return UPRIGHT
    image = image_files.open_header(content)
    stated_size = (*values.get(_WIDTH_KEY, ()), *values.get(_HEIGHT_KEY, ()))
    orientation = exif_orientation.orientation_of(image)
    width, height = image.size
    if orientation >= _SIDEWAYS.start and stated_size == image.size and width != height:
        return orientation
    return UPRIGHT


def turn_boxes_upright(values: Values, fields: Mapping[str, Field], orientation: int) -> Values:
    """Returns one record's values with its boxes and its stated size turned, on the host."""
    keys = [fields[edge].key for edge in BOX_EDGES if edge in fields]
    stored_boxes = zip(*(values.get(key, ()) for key in keys), strict=True)
    boxes = [exif_orientation.upright_box(box, orientation) for box in stored_boxes]
    edge_lists = [list(edges) for edges in zip(*boxes, strict=True)]
    edges_by_key = dict(zip(keys, edge_lists, strict=False))  # Empty if there are no boxes.
    size = {_WIDTH_KEY: values[_HEIGHT_KEY], _HEIGHT_KEY: values[_WIDTH_KEY]}
    return {**values, **edges_by_key, **size}


def read_with_upright_boxes(
    read: Callable[[tf.data.Dataset], tf.data.Dataset],
    requests: tf.data.Dataset,
    orientations: tf.Tensor,
) -> tf.data.Dataset:
    """Reads examples and turns their boxes, in the graph.

    `read` must give all four box edges. `orientations` has one for every example in the source.
    """

    def attach(tags: tf.Tensor, indexes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # Only the tag comes back with an example, so the orientation travels within the tag.
        return tags * _TAG_BASE + tf.cast(tf.gather(orientations, indexes), tf.int64), indexes

    def turn(tags: tf.Tensor, examples: Example) -> tuple[tf.Tensor, Example]:
        ragged = examples[BOX_EDGES[0]]
        orientation_of_box = tf.gather(tags % _TAG_BASE, ragged.value_rowids())
        stored_edges = [examples[edge].values for edge in BOX_EDGES]
        edges = tf.stack(stored_edges)
        for orientation in _SIDEWAYS:
            applies = orientation_of_box == orientation
            edges = tf.where(
                applies, exif_orientation.upright_box(stored_edges, orientation), edges
            )
        turned = {edge: ragged.with_values(edges[row]) for row, edge in enumerate(BOX_EDGES)}
        return tags // _TAG_BASE, examples | turned

    return read(requests.map(attach)).map(turn)
