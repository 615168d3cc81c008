"""Training end to end, with the same model and batch. Normalisation is paid for by all."""

import os
import sys
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.harness import compare, in_a_process, lockstep_parts
from benchmarks.images import COPIES
from benchmarks.turns import Contender, fitting, training
from benchmarks.workspace import Workspace
from data_io import pipeline
from trainer.jobs.setup.assembly import Assembly


def _lockstep(parts: Assembly, steps: int, dataset: Any = None) -> Contender:
    return training(parts.trainer(dataset=dataset), steps, parts.settings.global_batch_size)


def mlp(space: Workspace) -> None:
    folder, batch, rows = space.arrays(400_000), 256, 1536 * 256
    x1, x2, y1, y2 = (np.load(f"{folder}/{name}.npy")[:rows] for name in ("x1", "x2", "y1", "y2"))

    def fit(steps_per_execution: int) -> Contender:
        inputs = [keras.Input(x.shape[1:]) for x in (x1, x2)]
        scaled = [keras.layers.Normalization(mean=0.5, variance=1 / 12)(x) for x in inputs]
        hidden = keras.layers.Dense(256, "swish")(keras.layers.Concatenate()(scaled))
        hidden = keras.layers.Dense(256, "swish")(hidden)
        model = keras.Model(inputs, [keras.layers.Dense(1)(hidden), keras.layers.Dense(3)(hidden)])
        losses = ["mse", keras.losses.SparseCategoricalCrossentropy(from_logits=True)]
        model.compile(
            "adamw",
            losses,
            metrics=[["mae"], ["accuracy"]],
            steps_per_execution=steps_per_execution,
        )
        return fitting(partial(model.fit, [x1, x2], [y1, y2], batch), rows // batch, batch)

    contenders = {"Lockstep": _lockstep(lockstep_parts("arrays.gin", folder), rows // batch)}
    contenders |= {f"Keras 3 fit, steps_per_execution={n}": fit(n) for n in (1, 32, 256)}
    compare(
        "An MLP from arrays",
        contenders,
        [("Lockstep", name) for name in list(contenders)[1:]],
        space.rounds,
    )


def cnn(space: Workspace) -> None:
    """Importing `trainer` has turned oneDNN on, for the peers' process too."""
    side, batch, steps = 64, 32, 300
    bindings = [
        "ImageClassification.backbone = @small_net",
        f"IMAGE_SIZE = {side}",
        f"GLOBAL_BATCH_SIZE = {batch}",
        "Optimization.optimizer = 'adamw'",
        "LEARNING_RATE = 0.001",
    ]
    sets = {"more JPEGs than a cache holds": space.photos(COPIES), "cached JPEGs": space.photos()}
    for cached, (title, packed) in enumerate(sets.items()):
        command = [sys.executable, "-m", "benchmarks.peer_trainers", packed, side, batch, steps]
        with in_a_process([*command, cached], os.environ) as peer:
            contenders = {
                "Lockstep": _lockstep(
                    lockstep_parts("classify_resnet50.gin", packed, *bindings), steps
                ),
                "Keras 3 fit": peer("keras_fit"),
                "Model Garden's trainer": peer("model_garden"),
            }
            ratios = [("Lockstep", name) for name in list(contenders)[1:]]
            compare(f"A small CNN from {title}", contenders, ratios, space.rounds)


def limit(space: Workspace) -> None:
    bindings = "resnet.depth = 18", "IMAGE_SIZE = 128", "GLOBAL_BATCH_SIZE = 16"
    parts = lockstep_parts("classify_resnet50.gin", space.photos(), *bindings)
    one = next(iter(parts.task.input_fn(pipeline.ONLY_HOST, parts.plan())))
    cached = tf.data.Dataset.from_tensors(one).repeat()
    contenders = {"with input": _lockstep(parts, 20), "cached batch": _lockstep(parts, 20, cached)}
    compare(
        "A compute-bound run (ResNet-18)",
        contenders,
        [("with input", "cached batch")],
        space.rounds,
    )
