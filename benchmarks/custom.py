"""What a customised step costs: a large embedding's speed, and a whole-batch loss's memory."""

import functools
import gc
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.harness import compare
from benchmarks.turns import Contender, timed, training
from benchmarks.workspace import Workspace
from data_io.order import example_seeds
from data_io.pipeline import Batch
from data_io.sources.arrays.source import ArraySource
from data_io.sources.source import Example
from tasks import Task
from tasks.protocols import PerExample
from trainer import Optimization, Settings
from trainer.cluster import strategy
from trainer.jobs.setup.assembly import Assembly, assemble
from trainer.jobs.setup.sources import Sources

_TABLE_ROWS, _BATCH = 1_000_000, 256


class _Pairs(Task):
    vectorized = True

    def preprocess(self, example: Example, seed: tf.Tensor | None) -> tuple[Any, Any]:
        return example["x"], example["y"]


class _Lookup(_Pairs):
    def build_model(self) -> keras.Model:
        layers = keras.layers
        table = layers.Embedding(_TABLE_ROWS, 32)
        rest = layers.GlobalAveragePooling1D(), layers.Dense(64, "relu"), layers.Dense(1)
        return keras.Sequential([keras.Input([16], dtype="int32"), table, *rest])

    def losses(self, targets: tf.Tensor, outputs: tf.Tensor) -> PerExample:
        return {"squared": tf.square(outputs[:, 0] - targets)}


class _Contrast(_Pairs):
    whole_batch = True

    def build_model(self) -> keras.Model:
        def tower(view: Any) -> Any:
            for width in (16, 32, 64):
                view = keras.layers.Conv2D(width, 3, padding="same", activation="relu")(view)
                view = keras.layers.AveragePooling2D(2)(view)
            return keras.layers.UnitNormalization()(keras.layers.Flatten()(view))

        views = keras.Input([32, 32, 6])
        parts = (keras.layers.Dense(64)(tower(views[..., n : n + 3])) for n in (0, 3))
        return keras.Model(views, list(parts))

    def losses(self, targets: tf.Tensor, outputs: list[tf.Tensor]) -> PerExample:
        likeness = tf.matmul(*outputs, transpose_b=True)
        return {"contrast": -tf.linalg.diag_part(tf.nn.log_softmax(likeness))}


def _parts(task: Task, data: dict[str, np.ndarray], **settings: Any) -> Assembly:
    opened = Sources(ArraySource.from_memory(data))
    return assemble(task, opened, Settings(10**6, **settings), strategy.local())


def embedding(space: Workspace) -> None:
    rng = np.random.default_rng(0)
    x, y = (
        rng.integers(0, _TABLE_ROWS, (1024 * _BATCH, 16), np.int32),
        rng.random(1024 * _BATCH, "f"),
    )

    def fit(kind: Any, steps: int, steps_per_execution: int) -> Contender:
        model, rows = _Lookup().build_model(), steps * _BATCH
        model.compile(kind(0.01), "mse", steps_per_execution=steps_per_execution)
        return timed(lambda: model.fit(x[:rows], y[:rows], _BATCH, verbose=0), rows)

    optimizers = keras.optimizers
    for kind, steps in ((optimizers.SGD, 1024), (optimizers.Adagrad, 32), (optimizers.Adam, 32)):
        chosen = {"Lockstep": Optimization(functools.partial(kind, 0.01))}
        if kind is optimizers.Adam:
            chosen["Lockstep, 'adamw'"] = Optimization("adamw", 0.01)
        contenders = {}
        for name, options in chosen.items():
            parts = _parts(
                _Lookup(), {"x": x, "y": y}, global_batch_size=_BATCH, optimization=options
            )
            contenders[name] = training(parts.trainer(), steps, _BATCH)
        peers = {f"Keras 3 fit, steps_per_execution={n}": fit(kind, steps, n) for n in (1, 32)}
        ratios = [(ours, theirs) for ours in contenders for theirs in peers]
        compare(f"A large embedding with {kind.__name__}", contenders | peers, ratios, space.rounds)


def contrastive(space: Workspace) -> None:
    print("\n## A contrastive batch of 1,024\n")
    data = {"x": np.random.default_rng(0).random((1024, 32, 32, 6), "f"), "y": np.zeros(1024, "f")}
    for size in (1024, 64):
        gc.collect()
        before = tf.config.experimental.get_memory_info("CPU:0")["current"]
        parts = _parts(_Contrast(), data, global_batch_size=1024, microbatch_size=size)
        numbers = tf.range(1024, dtype=tf.int64)
        batch = Batch(data["x"], data["y"], numbers, example_seeds(0, numbers))
        trainer = parts.trainer(dataset=tf.data.Dataset.from_tensors(batch).repeat())
        tf.config.experimental.reset_memory_stats("CPU:0")
        rate = training(trainer, space.rounds, 1024)()
        peak = tf.config.experimental.get_memory_info("CPU:0")["peak"] - before
        print(f"Microbatches of {size}: {peak / 1e6:,.0f} MB, {rate:.0f} examples/s", flush=True)
        del parts, trainer, batch
