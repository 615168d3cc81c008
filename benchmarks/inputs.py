"""Measures the input alone: on slow storage, from arrays, at a late step, and how well it mixes."""

import glob
import itertools
import os
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import tensorflow as tf

from benchmarks import peers
from benchmarks.harness import compare, lockstep_input, lockstep_over_others, measure_batches
from benchmarks.images import BATCH_SIZE, PHOTO_COPIES, SIDE, UNCACHED, lockstep_crops
from benchmarks.workspace import Workspace
from data_io import pipeline
from data_io.dataset import DataOptions, open_splits
from data_io.order import Order

_READS_IN_FLIGHT = 64  # As many as Lockstep has by default.
_DELAY_MS = 50
_IMAGENET_EXAMPLES = 1_281_167
_IMAGENET_CLASSES = 1000
_IMAGENET_RECORD_BYTES = 110_000


def storage(workspace: Workspace) -> None:
    """Compares slow storage with a local disk. It needs `Workspace.slow_storage_environment`."""
    assert "LD_PRELOAD" in os.environ
    packed = workspace.packed_photos(PHOTO_COPIES)
    slow_packed = workspace.copy_to_slow_storage(packed, _DELAY_MS)
    slow_loose = workspace.copy_to_slow_storage(
        str(workspace.loose_photos(PHOTO_COPIES)), _DELAY_MS
    )
    datasets = {
        "local disk": lockstep_crops(packed, UNCACHED),
        "50 ms a request": lockstep_crops(slow_packed, UNCACHED),
        "50 ms, one file an image, tuned tf.data": peers.image_files_input(
            glob.glob(f"{slow_loose}/*/*"), SIDE, BATCH_SIZE, _READS_IN_FLIGHT
        ),
    }
    # Whole windows of the order are timed, so that no buffer hides the storage.
    order = open_splits(packed, DataOptions())["train"].order(0)
    batch_count = 6 * (order.window // BATCH_SIZE)
    contenders = {
        name: partial(measure_batches, dataset, batch_count, BATCH_SIZE)
        for name, dataset in datasets.items()
    }
    ratios = [(name, "local disk") for name in contenders if name != "local disk"]
    compare("Slow storage", contenders, ratios, workspace.rounds)


def arrays(workspace: Workspace) -> None:
    """Compares Lockstep's shuffled rows of arrays with the two usual ways in tf.data."""
    row_count = 400_000
    batch_size = 256
    folder = workspace.arrays(row_count)
    columns = {name: np.load(f"{folder}/{name}.npy") for name in ("x1", "x2", "y1", "y2")}
    spec = {name: tf.TensorSpec(array.shape[1:], array.dtype) for name, array in columns.items()}

    def shuffled_rows() -> Iterator[dict[str, np.ndarray]]:
        for row in itertools.cycle(np.random.default_rng(0).permutation(row_count)):
            yield {name: array[row] for name, array in columns.items()}

    def batched(rows: tf.data.Dataset) -> tf.data.Dataset:
        return rows.batch(batch_size, drop_remainder=True).prefetch(tf.data.AUTOTUNE)

    ours = lockstep_input("arrays.gin", folder)
    sliced = batched(tf.data.Dataset.from_tensor_slices(columns).shuffle(10_000).repeat())
    generated = batched(tf.data.Dataset.from_generator(shuffled_rows, output_signature=spec))
    contenders = {
        "Lockstep": partial(measure_batches, ours, 3000, batch_size, skip=100),
        "from_tensor_slices": partial(measure_batches, sliced, 600, batch_size),
        "from_generator": partial(measure_batches, generated, 16, batch_size),
    }
    compare("Rows of 1 kB", contenders, lockstep_over_others(contenders), workspace.rounds)


def seek(workspace: Workspace) -> None:
    """Compares the time to the first batch at a late step with that at step 0."""
    source = open_splits(workspace.packed_photos(PHOTO_COPIES), DataOptions())["train"]

    def measure_first_batch(step: int) -> float:
        plan = pipeline.Plan.for_training(
            source, BATCH_SIZE, seed=0, order=source.order(0), start=step * BATCH_SIZE
        )
        dataset = pipeline.read(pipeline.ONLY_HOST, plan).rebatch(BATCH_SIZE)
        started = time.perf_counter()
        next(iter(dataset))
        return BATCH_SIZE / (time.perf_counter() - started)

    contenders = {f"step {step:,}": partial(measure_first_batch, step) for step in (0, 10**7)}
    ratios = [("step 10,000,000", "step 0")]
    compare("Reading the first batch", contenders, ratios, workspace.rounds)


def mixing(workspace: Workspace) -> None:
    """Compares Lockstep's order with a full shuffle, on ImageNet-sized files sorted by class."""
    print("\n## Distinct classes in a batch, from files sorted by class\n")
    by_strips = Order.for_records(_IMAGENET_EXAMPLES, 0, _IMAGENET_RECORD_BYTES)
    full_shuffle = Order(_IMAGENET_EXAMPLES, 0)
    for batch_size in (32, 256, 1024, 4096):
        ours = _mean_classes_per_batch(by_strips, batch_size)
        ideal = _mean_classes_per_batch(full_shuffle, batch_size)
        print(f"batch {batch_size}: {ours:.1f} against {ideal:.1f}, or {ours / ideal:.3f}")


def _mean_classes_per_batch(order: Order, batch_size: int) -> float:
    positions = tf.range(_IMAGENET_EXAMPLES // batch_size * batch_size, dtype=tf.int64)
    indexes = order.indexes(positions).numpy().reshape(-1, batch_size)
    sorted_labels = np.sort(indexes * _IMAGENET_CLASSES // _IMAGENET_EXAMPLES)
    return 1 + (np.diff(sorted_labels) > 0).sum(axis=1).mean()
