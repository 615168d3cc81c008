"""The other ways to read JPEGs into random crops, each as its own guide advises."""

import glob
import subprocess
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf
from official.vision.configs import image_classification as configs
from official.vision.tasks.image_classification import ImageClassificationTask

AUTO = tf.data.AUTOTUNE
Crop = Callable[[tf.Tensor], tf.Tensor]  # From a JPEG to uint8 pixels.


def model_garden_config(
    packed: str, side: int, batch: int, classes: int
) -> configs.ImageClassificationTask:
    return configs.ImageClassificationTask(
        model=configs.ImageClassificationModel(num_classes=classes, input_size=[side, side, 3]),
        train_data=configs.DataConfig(
            input_path=f"{packed}/train-*", is_training=True, global_batch_size=batch
        ),
    )


def model_garden_input(packed: str, side: int, batch: int) -> tf.data.Dataset:
    """It normalises in the pipeline, and gives float32."""
    config = model_garden_config(packed, side, batch, 1001)
    return ImageClassificationTask(config).build_inputs(config.train_data)


def _random_window(shape: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    corner, size, _ = tf.image.sample_distorted_bounding_box(
        shape,
        tf.zeros([1, 0, 4]),
        min_object_covered=0,
        aspect_ratio_range=(3 / 4, 4 / 3),
        area_range=(0.08, 1),
        max_attempts=10,
        use_image_if_no_bounding_boxes=True,
    )
    return corner, size


def _finish(crop: tf.Tensor, side: int) -> tf.Tensor:
    resized = tf.image.resize(tf.ensure_shape(crop, [None, None, 3]), [side, side])
    return tf.image.random_flip_left_right(tf.cast(resized, tf.uint8))


def guide_crop(side: int) -> Crop:
    """Decode, then crop, as TensorFlow's image guides do."""

    def crop(content: tf.Tensor) -> tf.Tensor:
        pixels = tf.io.decode_jpeg(content, 3)
        return _finish(tf.slice(pixels, *_random_window(tf.shape(pixels))), side)

    return crop


def fused_crop(side: int) -> Crop:
    """Decodes only the crop, as someone who tunes a pipeline by hand would."""

    def crop(content: tf.Tensor) -> tf.Tensor:
        corner, size = _random_window(tf.image.extract_jpeg_shape(content))
        window = tf.concat([corner[:2], size[:2]], 0)
        return _finish(tf.image.decode_and_crop_jpeg(content, window, 3), side)

    return crop


def tf_data_input(packed: str, crop: Crop, batch: int) -> tf.data.Dataset:
    """Parallel, unordered and prefetched, with uint8 batches."""
    features = {
        "image/encoded": tf.io.FixedLenFeature([], tf.string),
        "image/class/label": tf.io.FixedLenFeature([], tf.int64),
    }

    def parse(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        example = tf.io.parse_single_example(record, features)
        return crop(example["image/encoded"]), example["image/class/label"]

    records = tf.data.TFRecordDataset(glob.glob(f"{packed}/train-*"), num_parallel_reads=AUTO)
    return (
        records.shuffle(1024)
        .repeat()
        .map(parse, AUTO, deterministic=False)
        .batch(batch)
        .prefetch(AUTO)
    )


def file_an_image_input(paths: list[str], side: int, batch: int) -> tf.data.Dataset:
    names = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths)).repeat()
    return (
        names.map(lambda path: fused_crop(side)(tf.io.read_file(path)), AUTO)
        .batch(batch)
        .prefetch(AUTO)
    )


def pytorch_rate(python: str, photos: str, side: int, batch: int, batches: int) -> float:
    script = Path(__file__).with_name("torch_loader.py")
    command = [python, "-P", str(script), photos, *map(str, (side, batch, batches))]
    return float(subprocess.run(command, check=True, capture_output=True, text=True).stdout)
