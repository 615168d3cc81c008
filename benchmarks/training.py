"""Training end to end, with the same model and batch. Normalisation is paid for by all."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from official.core import base_trainer, config_definitions
from official.vision.tasks.image_classification import ImageClassificationTask

from benchmarks import peers
from benchmarks.harness import Contender, compare, lockstep_parts, timed
from benchmarks.workspace import Workspace
from data_io import pipeline
from trainer.assembly import Assembly


def _lockstep(parts: Assembly, steps: int, dataset: Any = None) -> Contender:
    trainer = parts.trainer(dataset=dataset)
    return timed(
        lambda: trainer.train(tf.constant(steps)), steps * parts.settings.global_batch_size
    )


def mlp(space: Workspace) -> None:
    folder, batch, rows = space.arrays(400_000), 256, 512 * 256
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
        return timed(lambda: model.fit([x1, x2], [y1, y2], batch, verbose=0), rows)

    contenders = {"Lockstep": _lockstep(lockstep_parts("arrays.gin", folder), 2 * rows // batch)}
    contenders |= {f"Keras 3 fit, steps_per_execution={n}": fit(n) for n in (1, 32, 256)}
    compare(
        "An MLP from arrays",
        contenders,
        [("Lockstep", name) for name in list(contenders)[1:]],
        space.rounds,
    )


def _small_cnn(library: Any, side: int, dtype: str) -> Any:
    """`small_net`, from stock layers."""
    layers = library.layers
    features = images = library.Input([side, side, 3], dtype=dtype)
    if dtype == "uint8":
        features = layers.Rescaling(1 / 64, -2)(images)
    for channels, stride in ((16, 2), (32, 2), (32, 1), (64, 2), (64, 1), (128, 2), (128, 1)):
        features = layers.Conv2D(channels, 3, stride, "same", use_bias=False)(features)
        features = layers.ReLU()(layers.BatchNormalization()(features))
    return library.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(features)))


def cnn(space: Workspace) -> None:
    """oneDNN is on for all, since this process imports `trainer` first."""
    packed, side, batch, steps = space.photos(), 64, 32, 100
    model = _small_cnn(keras, side, "uint8")
    model.compile(
        "adamw", keras.losses.SparseCategoricalCrossentropy(from_logits=True), metrics=["accuracy"]
    )
    batches = peers.guide_input(packed, side, batch)

    task = ImageClassificationTask(peers.model_garden_config(packed, side, batch, 10))
    experiment = config_definitions.ExperimentConfig(task=task.task_config)
    garden = base_trainer.Trainer(
        experiment,
        task,
        _small_cnn(tf_keras, side, "float32"),
        tf_keras.optimizers.AdamW(jit_compile=False),
        evaluate=False,
    )
    bindings = [
        f"IMAGE_SIZE = {side}",
        f"GLOBAL_BATCH_SIZE = {batch}",
        "Optimization.optimizer = 'adamw'",
        "LEARNING_RATE = 0.001",
    ]
    parts = lockstep_parts(
        "classify_resnet50.gin", packed, "ImageClassification.backbone = @small_net", *bindings
    )
    contenders = {
        "Lockstep": _lockstep(parts, steps),
        "Keras 3 fit": timed(
            lambda: model.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=0),
            steps * batch,
        ),
        "Model Garden's trainer": timed(lambda: garden.train(tf.constant(steps)), steps * batch),
    }
    compare(
        "A small CNN from JPEGs",
        contenders,
        [("Lockstep", name) for name in list(contenders)[1:]],
        space.rounds,
    )


def limit(space: Workspace) -> None:
    def make() -> Assembly:
        return lockstep_parts(
            "classify_resnet50.gin",
            space.photos(),
            "resnet.depth = 18",
            "IMAGE_SIZE = 128",
            "GLOBAL_BATCH_SIZE = 16",
        )

    parts = make()
    one = next(iter(parts.task.input_fn(pipeline.ONLY_HOST, parts.plan())))
    cached = tf.data.Dataset.from_tensors(one).repeat()
    contenders = {"with input": _lockstep(parts, 8), "cached batch": _lockstep(parts, 8, cached)}
    compare(
        "A compute-bound run (ResNet-18)",
        contenders,
        [("with input", "cached batch")],
        space.rounds,
    )
