"""tf.data and Model Garden pipelines from JPEGs to random crops, each tuned as far as it goes."""

import glob
import math
import os
from collections.abc import Callable
from functools import partial

import tensorflow as tf
from official.vision.configs import image_classification as configs
from official.vision.tasks.image_classification import ImageClassificationTask

CORES = len(os.sched_getaffinity(0))
Crop = Callable[[tf.Tensor], tf.Tensor]  # From an image to the uint8 pixels of a random crop.


def model_garden_config(
    packed: str, side: int, batch_size: int, classes: int, cached: bool = False
) -> configs.ImageClassificationTask:
    return configs.ImageClassificationTask(
        model=configs.ImageClassificationModel(num_classes=classes, input_size=[side, side, 3]),
        train_data=configs.DataConfig(
            input_path=f"{packed}/train-*",
            is_training=True,
            global_batch_size=batch_size,
            cache=cached,
        ),
    )


def model_garden_input(packed: str, side: int, batch_size: int) -> tf.data.Dataset:
    """Returns Model Garden's ImageNet input, which normalises the pixels and gives float32."""
    config = model_garden_config(packed, side, batch_size, 1001)
    return ImageClassificationTask(config).build_inputs(config.train_data)


def _random_window(shape: tf.Tensor) -> tf.Tensor:
    """Returns a random (top, left, height, width), sampled as Lockstep, PyTorch and DALI do."""
    full = tf.cast(shape[:2], tf.float32)
    side = tf.sqrt(tf.random.uniform([10, 1], 0.08, 1) * tf.reduce_prod(full))
    stretch = tf.exp(tf.random.uniform([10, 1], -0.5, 0.5) * [math.log(3 / 4), math.log(4 / 3)])
    tries = tf.concat([tf.round(side * stretch), [full]], 0)
    sides = tries[tf.argmax(tf.reduce_all(tries <= full, axis=1))]
    return tf.cast(tf.concat([tf.random.uniform([2]) * (full - sides), sides], 0), tf.int32)


def _resize(crop: tf.Tensor, shape: tuple[int, int]) -> tf.Tensor:
    # TensorFlow's resizing is vectorised only for floats, so casting first is faster.
    floats = tf.cast(tf.ensure_shape(crop, [None, None, 3]), tf.float32)
    return tf.cast(tf.image.resize(floats, shape), tf.uint8)


def _resize_and_flip(crop: tf.Tensor, shape: tuple[int, int]) -> tf.Tensor:
    return tf.image.random_flip_left_right(_resize(crop, shape))


def decoded_crop(side: int) -> Crop:
    """Crops an image that is already decoded."""

    def crop(pixels: tf.Tensor) -> tf.Tensor:
        window = _random_window(tf.shape(pixels))
        top, left, height, width = tf.unstack(window)
        return _resize_and_flip(tf.slice(pixels, [top, left, 0], [height, width, 3]), (side, side))

    return crop


def guide_crop(side: int) -> Crop:
    """Decodes the whole image and then crops it, as TensorFlow's image guides do."""
    return lambda content: decoded_crop(side)(tf.io.decode_jpeg(content, 3))


def tuned_crop(
    side: int, width: int | None = None, is_random: bool = True, flips: bool = True
) -> Crop:
    """Decodes only the crop, at the smallest scale that will do, by libjpeg's fastest methods."""
    shape = (side, width or side)

    def crop(content: tf.Tensor) -> tf.Tensor:
        size = tf.image.extract_jpeg_shape(content)
        window = _random_window(size) if is_random else tf.pad(size[:2], [[2, 0]])
        decode = partial(
            tf.image.decode_and_crop_jpeg, fancy_upscaling=False, dct_method="INTEGER_FAST"
        )

        def decode_shrunk(factor: int) -> tf.Tensor:
            return decode(content, window // factor, channels=3, ratio=factor)

        branches = [partial(decode_shrunk, factor) for factor in (1, 2, 4, 8)]
        halvings = tf.cast(tf.reduce_min(window[2:] // shape) >= [2, 4, 8], tf.int32)
        pixels = tf.switch_case(tf.reduce_sum(halvings), branches)
        return _resize_and_flip(pixels, shape) if flips else _resize(pixels, shape)

    return crop


def _examples(packed: str) -> tf.data.Dataset:
    features = {
        "image/encoded": tf.io.FixedLenFeature([], tf.string),
        "image/class/label": tf.io.FixedLenFeature([], tf.int64),
    }

    def parse(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        example = tf.io.parse_single_example(record, features)
        return example["image/encoded"], example["image/class/label"]

    return tf.data.TFRecordDataset(glob.glob(f"{packed}/train-*")).map(parse)


def _batches(examples: tf.data.Dataset, crop: Crop, batch_size: int) -> tf.data.Dataset:
    """Shuffles, crops and batches, in any order and with one parallel call for each core."""
    shuffled = examples.shuffle(1024).repeat()
    crops = shuffled.map(lambda image, label: (crop(image), label), CORES, deterministic=False)
    return crops.batch(batch_size, drop_remainder=True).prefetch(tf.data.AUTOTUNE)


def tf_data_input(packed: str, crop: Crop, batch_size: int) -> tf.data.Dataset:
    return _batches(_examples(packed), crop, batch_size)


def cached_tf_data_input(packed: str, side: int, batch_size: int) -> tf.data.Dataset:
    """Decodes each image once, now, and crops from the cache."""
    decoded = _examples(packed).map(lambda jpeg, label: (tf.io.decode_jpeg(jpeg, 3), label)).cache()
    for _ in decoded:
        pass
    return _batches(decoded, decoded_crop(side), batch_size)


def image_files_input(paths: list[str], side: int, batch_size: int, reads: int) -> tf.data.Dataset:
    """Reads one file for each image, with `reads` requests in flight."""
    names = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths)).repeat()
    # Interleaving has threads of its own. A map would wait in the threads that decode.
    contents = names.interleave(
        lambda path: tf.data.Dataset.from_tensors(path).map(tf.io.read_file),
        cycle_length=reads,
        num_parallel_calls=reads,
        deterministic=False,
    )
    options = tf.data.Options()
    options.threading.private_threadpool_size = reads + CORES
    crops = contents.map(tuned_crop(side), CORES, deterministic=False)
    return crops.batch(batch_size).prefetch(tf.data.AUTOTUNE).with_options(options)
