"""Measures customised steps: a large embedding's speed, and a whole-batch loss's memory."""

import functools
import gc
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.harness import compare
from benchmarks.turns import Contender, function_contender, trainer_contender
from benchmarks.workspace import Workspace
from data_io.order import example_seeds
from data_io.pipeline import Batch
from data_io.schema import Example
from data_io.sources.arrays.source import ArraySource
from tasks import Task
from tasks.protocols import PerExample
from trainer import Optimization, Settings
from trainer.cluster import strategy
from trainer.jobs.setup.assembly import Assembly, assemble
from trainer.jobs.setup.sources import Sources

_EMBEDDING_ROWS = 1_000_000
_EMBEDDING_BATCH_SIZE = 256
_CONTRASTIVE_BATCH_SIZE = 1024

Arrays = dict[str, np.ndarray]


class _ArrayTask(Task):
    vectorized = True

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        return example["x"], example["y"]


class _EmbeddingTask(_ArrayTask):
    def build_model(self) -> keras.Model:
        return keras.Sequential(
            [
                keras.Input([16], dtype="int32"),
                keras.layers.Embedding(_EMBEDDING_ROWS, 32),
                keras.layers.GlobalAveragePooling1D(),
                keras.layers.Dense(64, "relu"),
                keras.layers.Dense(1),
            ]
        )

    def losses(self, targets: tf.Tensor, outputs: tf.Tensor) -> PerExample:
        return {"squared": tf.square(outputs[:, 0] - targets)}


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


def embedding(workspace: Workspace) -> None:
    """Compares Lockstep with Keras `fit` on a large embedding, for three optimizers."""
    rng = np.random.default_rng(0)
    examples = 1024 * _EMBEDDING_BATCH_SIZE
    data = {
        "x": rng.integers(0, _EMBEDDING_ROWS, (examples, 16), np.int32),
        "y": rng.random(examples, np.float32),
    }
    steps_per_turn = {
        keras.optimizers.SGD: 1024,
        keras.optimizers.Adagrad: 32,
        keras.optimizers.Adam: 32,
    }
    for optimizer_class, steps in steps_per_turn.items():
        make_optimizer = functools.partial(optimizer_class, 0.01)
        ours = {"Lockstep": _lockstep_contender(data, Optimization(make_optimizer), steps)}
        if optimizer_class is keras.optimizers.Adam:
            fused = Optimization("adamw", 0.01)
            ours["Lockstep, 'adamw'"] = _lockstep_contender(data, fused, steps)
        peers = {}
        for steps_per_execution in (1, 32):
            name = f"Keras 3 fit, steps_per_execution={steps_per_execution}"
            peers[name] = _fit_contender(data, make_optimizer(), steps, steps_per_execution)
        ratios = [(our_name, peer_name) for our_name in ours for peer_name in peers]
        title = f"A large embedding with {optimizer_class.__name__}"
        compare(title, ours | peers, ratios, workspace.rounds)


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


def _lockstep_contender(data: Arrays, optimization: Optimization, steps: int) -> Contender:
    job = _assemble(
        _EmbeddingTask(), data, global_batch_size=_EMBEDDING_BATCH_SIZE, optimization=optimization
    )
    return trainer_contender(job.trainer(), steps, _EMBEDDING_BATCH_SIZE)


def _fit_contender(data: Arrays, optimizer: Any, steps: int, steps_per_execution: int) -> Contender:
    model = _EmbeddingTask().build_model()
    model.compile(optimizer, "mse", steps_per_execution=steps_per_execution)
    rows = steps * _EMBEDDING_BATCH_SIZE

    def fit() -> None:
        model.fit(data["x"][:rows], data["y"][:rows], _EMBEDDING_BATCH_SIZE, verbose=0)

    return function_contender(fit, rows)


def _assemble(task: Task, data: Arrays, **settings: Any) -> Assembly:
    sources = Sources(ArraySource.from_memory(data))
    return assemble(
        task, sources, Settings(train_steps=10**6, **settings), strategy.single_replica()
    )
