"""A user's own decode, crop and resize give the same floats in the native kernel."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from data_io.images import decode, rendering
from data_io.images.native.availability import KernelOptions, with_kernel
from tests import pictures, samples
from tests.data_io.images.test_native import pytestmark  # noqa: F401
from trainer.model import graphs

SPECS = [tf.TensorSpec([], tf.string), tf.TensorSpec([2], tf.int32)]
decode_jpeg = functools.partial(tf.io.decode_jpeg, channels=3)


def whole(content, seed):
    return tf.image.resize(decode.decode(content), [13, 21])


def inception(content, seed):
    pixels = decode_jpeg(content)
    begin, size, _ = tf.image.stateless_sample_distorted_bounding_box(
        tf.shape(pixels), tf.zeros([1, 0, 4]), seed, use_image_if_no_bounding_boxes=True
    )
    return tf.image.resize(tf.ensure_shape(tf.slice(pixels, begin, size), [None, None, 3]), [9, 9])


def twice_cropped(content, seed):
    pixels = tf.cast(tf.io.decode_image(content, 3, expand_animations=False), tf.float32)
    height, width = tf.shape(pixels)[0], tf.shape(pixels)[1]
    pixels = tf.image.crop_to_bounding_box(pixels, 0, width // 2, height, width - width // 2)
    pixels = tf.image.stateless_random_crop(pixels, [(height + 1) // 2, (width + 2) // 3, 3], seed)
    return {"pixels": tf.image.resize(pixels, [30, 8]) / 255, "shape": tf.shape(pixels)}


def two_views(content, seed):
    pixels = decode.decode(content)
    return [tf.image.resize(view, [7, 7]) for view in (pixels[-40:, :25], pixels[: 1 + seed[0]])]


def traced(preprocess, options):
    return tf.function(with_kernel(preprocess, options)).get_concrete_function(*SPECS)


def outcome(function, *arguments):
    try:
        results = function(*map(tf.constant, arguments))
    except tf.errors.InvalidArgumentError:
        return "refused"
    return [part.numpy().tobytes() for part in tf.nest.flatten(results)]


def ops_behind(function):
    """The types of the ops that the results need, outside any branch for unusual files."""
    return {op.type for op in graphs.needed_ops(function.graph)}


@pytest.mark.parametrize("preprocess", [whole, inception, twice_cropped, two_views])
def test_any_file_gives_the_graphs_floats(preprocess):
    in_graph = traced(preprocess, None)
    fused = [traced(preprocess, KernelOptions(size)) for size in (0, 4 << 20)]
    assert rendering.can_use_kernel(in_graph.graph)
    assert not {"DecodeJpeg", "DecodeImage", "ResizeBilinear"} & ops_behind(fused[0])
    rng = np.random.default_rng(0)
    for nth in range(100):
        content = pictures.random_file(rng)
        if content.startswith(b"BM") and preprocess is inception:
            continue  # The kernel reads it, and DecodeJpeg does not.
        for seed in ([nth, 0], [nth, 1]):
            wanted = outcome(in_graph, content, seed)
            assert [outcome(function, content, seed) for function in fused] == [wanted] * 2, nth


@pytest.mark.parametrize(
    "preprocess",
    [
        lambda x, _: (tf.image.resize(pixels := decode_jpeg(x), [4, 4]), pixels[:2]),
        lambda x, _: tf.image.resize(decode_jpeg(x)[::-1], [4, 4]),
        lambda x, _: tf.image.resize(decode_jpeg(x)[..., ::-1], [4, 4]),
        lambda x, _: tf.image.resize(decode_jpeg(x) / 255, [4, 4]),
        lambda x, _: tf.image.resize(decode_jpeg(x, ratio=2), [4, 4]),
        lambda x, _: tf.image.resize(decode_jpeg(x), [4, 4], antialias=True),
        lambda x, _: tf.compat.v1.image.resize_bilinear(decode_jpeg(x)[None], [4, 4]),
        lambda x, _: tf.image.resize(tf.ensure_shape(decode_jpeg(x), [9, 9, 3]), [4, 4]),
    ],
    ids=["kept", "flipped", "bgr", "scaled", "halved", "antialiased", "v1", "checked"],
)
def test_other_work_is_left_to_the_graph(preprocess):
    assert "LockstepRender" not in ops_behind(traced(preprocess, KernelOptions()))


def test_a_slice_beyond_its_crop_is_still_an_error():
    def beyond(content, seed):
        crop = tf.slice(decode_jpeg(content)[: seed[0]], [0, 0, 0], [8, 8, 3])
        return tf.image.resize(crop, [4, 4])

    fused, content = traced(beyond, KernelOptions()), samples.encode(samples.picture())
    assert outcome(fused, content, [8, 0]) != "refused" == outcome(fused, content, [7, 0])
