"""Runs Keras 3 `fit` and Model Garden's trainer on a small CNN, in a process without Lockstep.

Each line on standard input names a peer, which takes one turn and prints its examples per second.
"""

import gc
import sys
from functools import partial
from typing import Any

import keras
import tf_keras
from official.core import base_trainer, config_definitions
from official.vision.tasks.image_classification import ImageClassificationTask

from benchmarks import peers
from benchmarks.turns import Contender, keras_fit_contender, trainer_contender

_CLASSES = 10


def _small_cnn(library: Any, side: int, dtype: str) -> Any:
    """Builds Lockstep's `small_net` from the stock layers of either Keras."""
    layers = library.layers
    features = images = library.Input([side, side, 3], dtype=dtype)
    if dtype == "uint8":
        features = layers.Rescaling(1 / 64, -2)(images)
    for channels, stride in ((16, 2), (32, 2), (32, 1), (64, 2), (64, 1), (128, 2), (128, 1)):
        features = layers.Conv2D(channels, 3, stride, "same", use_bias=False)(features)
        features = layers.ReLU()(layers.BatchNormalization()(features))
    return library.Model(images, layers.Dense(_CLASSES)(layers.GlobalAveragePooling2D()(features)))


def keras_fit(packed: str, side: int, batch_size: int, steps: int, cached: bool) -> Contender:
    model = _small_cnn(keras, side, "uint8")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adamw", loss, metrics=["accuracy"], steps_per_execution=10)
    if cached:
        batches = peers.cached_tf_data_input(packed, side, batch_size)
    else:
        batches = peers.tf_data_input(packed, peers.tuned_crop(side), batch_size)
    return keras_fit_contender(
        partial(model.fit, batches, steps_per_epoch=steps, shuffle=False), steps, batch_size
    )


def model_garden(packed: str, side: int, batch_size: int, steps: int, cached: bool) -> Contender:
    task = ImageClassificationTask(
        peers.model_garden_config(packed, side, batch_size, _CLASSES, cached)
    )
    trainer = base_trainer.Trainer(
        config_definitions.ExperimentConfig(task=task.task_config),
        task,
        _small_cnn(tf_keras, side, "float32"),
        tf_keras.optimizers.legacy.Adam(),  # Its fused kernel is faster than any AdamW.
        evaluate=False,
    )
    return trainer_contender(trainer, steps, batch_size)


if __name__ == "__main__":
    packed, side, batch_size, steps, caching = sys.argv[1:]
    arguments = (packed, int(side), int(batch_size), int(steps), caching == "cached")
    contenders = {"keras_fit": keras_fit(*arguments), "model_garden": model_garden(*arguments)}
    print("ready", flush=True)
    for name in sys.stdin:
        print(contenders[name.strip()](), flush=True)
        gc.collect()  # Ends the input threads that the contender left running.
