"""Measures input other than the classifier's squares, beside hand-tuned tf.data."""

import glob
from typing import Any

import tensorflow as tf

from benchmarks import peers
from benchmarks.harness import compare, lockstep_input
from benchmarks.images import BATCH_SIZE, PHOTO_COPIES, SIDE, UNCACHED, lockstep_crops
from benchmarks.turns import dataset_contender
from benchmarks.workspace import Workspace, lockstep
from data_io.schema import Example
from data_io.sources.options import InputOptions
from tasks import Task, transforms
from trainer import Settings
from trainer.engine.input.feeding import on_one_host
from trainer.jobs.setup import sources
from trainer.jobs.setup.task_setup import inspect_training_input, prepare_task


class _OwnTask(Task):
    """Its `preprocess` is as in TensorFlow's guides, and knows nothing of the native kernel."""

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        pixels = tf.io.decode_jpeg(example["image"], 3)
        if seed is not None:
            draws = tf.random.stateless_uniform([transforms.CROP_DRAWS], seed)
            window = transforms.random_window(tf.shape(pixels)[:2], draws, 0.08, 4 / 3, False)
            top, left, height, width = tf.unstack(window)
            pixels = tf.slice(pixels, [top, left, 0], [height, width, 3])
        return tf.cast(tf.image.resize(pixels, [SIDE, SIDE]), tf.uint8), example["label"]

    def build_model(self) -> Any:
        raise NotImplementedError("Only the input is measured.")

    def losses(self, targets: Any, outputs: Any) -> Any:
        raise NotImplementedError("Only the input is measured.")


def other_crops(workspace: Workspace) -> None:
    """Compares 192 by 320 crops, a task of one's own and the segmenter, all uncached."""
    photos = workspace.packed_photos(PHOTO_COPIES)
    tiles = workspace.folder / "packed_tiles"
    if not tiles.exists():
        lockstep(
            "pack",
            f"--input={workspace.data}/tiles.csv",
            f"--output={tiles}",
            "--layout=masks",
            "--group=group",
            "--holdout=0",
        )
    bindings = [UNCACHED, f"GLOBAL_BATCH_SIZE = {BATCH_SIZE}", f"IMAGE_SIZE = {SIDE}"]
    pairs = {
        "Crops of 192 by 320": (
            lockstep_crops(photos, UNCACHED, "IMAGE_SIZE = (192, 320)"),
            peers.tf_data_input(photos, peers.tuned_crop(192, 320), BATCH_SIZE),
        ),
        "A task's own decode, slice and resize": (
            _own_input(photos),
            peers.tf_data_input(photos, peers.tuned_crop(SIDE, flips=False), BATCH_SIZE),
        ),
        "The segmenter's crops and masks": (
            lockstep_input("segment.gin", str(tiles), *bindings),
            _tuned_segmenter_input(str(tiles)),
        ),
    }
    for title, datasets in pairs.items():
        names = ("Lockstep", "tuned tf.data")
        contenders = {
            name: dataset_contender(dataset, BATCH_SIZE)
            for name, dataset in zip(names, datasets, strict=True)
        }
        compare(title, contenders, [names], workspace.rounds)


def _own_input(packed: str) -> tf.data.Dataset:
    task = _OwnTask()
    settings = Settings(1, input=InputOptions(cache_bytes=0))
    splits = sources.open_sources(task, packed, packed, settings)
    prepare_task(task, splits, None)
    return on_one_host(task, inspect_training_input(task, splits.train, settings, BATCH_SIZE).plan)


def _tuned_segmenter_input(packed: str) -> tf.data.Dataset:
    """Zooms and pads as Lockstep does. It is spared the search for a marked pixel."""
    keys = ("image/encoded", "image/segmentation/class/encoded")
    features = dict.fromkeys(keys, tf.io.FixedLenFeature([], tf.string))

    def crop(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        jpeg, png = map(tf.io.parse_single_example(record, features).get, keys)
        mask = tf.io.decode_png(png, 1)
        side = tf.cast(SIDE * tf.random.uniform([], 0.7, 1.3), tf.int32)
        sides = tf.minimum(side, tf.shape(mask)[:2])
        room = tf.cast(tf.shape(mask)[:2] - sides, tf.float32)
        corner = tf.cast(tf.random.uniform([2]) * room, tf.int32)
        pixels = tf.image.decode_and_crop_jpeg(
            jpeg, tf.concat([corner, sides], 0), 3, fancy_upscaling=False
        )
        mask = tf.slice(mask, tf.pad(corner, [[0, 1]]), tf.concat([sides, [1]], 0))
        size = sides * SIDE // side
        pixels = tf.cast(tf.image.resize(tf.cast(pixels, tf.float32), size), tf.uint8)
        return pixels, tf.image.resize(mask, size, "nearest")

    records = tf.data.TFRecordDataset(glob.glob(f"{packed}/train-*")).shuffle(1024).repeat()
    crops = records.map(crop, peers.CORES, deterministic=False)
    shapes = ([SIDE, SIDE, 3], [SIDE, SIDE, 1])
    return crops.padded_batch(BATCH_SIZE, shapes).prefetch(tf.data.AUTOTUNE)
