"""Measures the memory of a whole-batch loss."""

import gc
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.turns import trainer_contender
from benchmarks.workspace import Workspace
from data_io.order import example_seeds
from data_io.pipeline import Batch
from data_io.schema import Example
from data_io.sources.arrays.source import ArraySource
from tasks import Task
from tasks.protocols import PerExample
from trainer import Settings
from trainer.cluster import strategy
from trainer.jobs.setup.assembly import Assembly, assemble
from trainer.jobs.setup.sources import Sources

_CONTRASTIVE_BATCH_SIZE = 1024

Arrays = dict[str, np.ndarray]


class _ArrayTask(Task):
    vectorized = True

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        return example["x"], example["y"]


class _ContrastiveTask(_ArrayTask):
    whole_batch = True

    def build_model(self) -> keras.Model:
        def tower(features: Any) -> Any:
            for width in (16, 32, 64):
                convolution = keras.layers.Conv2D(width, 3, padding="same", activation="relu")
                features = keras.layers.AveragePooling2D(2)(convolution(features))
            features = keras.layers.UnitNormalization()(keras.layers.Flatten()(features))
            return keras.layers.Dense(64)(features)

        two_views = keras.Input([32, 32, 6])
        return keras.Model(two_views, [tower(two_views[..., :3]), tower(two_views[..., 3:])])

    def losses(self, targets: tf.Tensor, outputs: list[tf.Tensor]) -> PerExample:
        similarity = tf.matmul(*outputs, transpose_b=True)
        return {"contrast": -tf.linalg.diag_part(tf.nn.log_softmax(similarity))}


def contrastive(workspace: Workspace) -> None:
    """Measures a whole-batch loss's peak memory and speed, with and without microbatches."""
    print("\n## A contrastive batch of 1,024\n")
    size = _CONTRASTIVE_BATCH_SIZE
    data = {
        "x": np.random.default_rng(0).random((size, 32, 32, 6), np.float32),
        "y": np.zeros(size, np.float32),
    }
    for microbatch in (size, 64):
        gc.collect()
        before = tf.config.experimental.get_memory_info("CPU:0")["current"]
        job = _assemble(
            _ContrastiveTask(), data, global_batch_size=size, microbatch_size=microbatch
        )
        tags = tf.range(size, dtype=tf.int64)
        batch = Batch(data["x"], data["y"], tags, example_seeds(0, tags))
        trainer = job.trainer(dataset=tf.data.Dataset.from_tensors(batch).repeat())
        tf.config.experimental.reset_memory_stats("CPU:0")
        rate = trainer_contender(trainer, workspace.rounds, size)()
        peak = tf.config.experimental.get_memory_info("CPU:0")["peak"] - before
        print(
            f"Microbatches of {microbatch}: {peak / 1e6:,.0f} MB, {rate:.0f} examples/s", flush=True
        )
        del job, trainer, batch


def _assemble(task: Task, data: Arrays, **settings: Any) -> Assembly:
    sources = Sources(ArraySource.from_memory(data))
    return assemble(
        task, sources, Settings(train_steps=10**6, **settings), strategy.single_replica()
    )
