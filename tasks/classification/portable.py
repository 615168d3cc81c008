"""The classifier as a TFLite or ONNX file holds it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tasks.protocols import UNQUANTIZED, PerExample, Portable, RunPortable

_TINY = 1e-30  # Keeps the logarithm of a probability of 0 finite.


def build(
    model: Callable[[Any], Any],
    shape: tuple[int, int],
    eval_crop: float | None,
    alarm_outputs: Callable[[tf.Tensor], PerExample],
) -> Portable:
    """Returns a model from pixels to probabilities, and to what `alarm_outputs` makes of those."""

    def predict(pixels: tf.Tensor) -> PerExample:
        logits = model(pixels)
        with tf.name_scope(UNQUANTIZED):
            probabilities = tf.nn.softmax(logits)
            return {"probabilities": probabilities, **alarm_outputs(probabilities)}

    def logits_from_file(run: RunPortable, pixels: np.ndarray) -> np.ndarray:
        return np.log(run(pixels)["probabilities"] + _TINY)

    region = "the whole image" if eval_crop is None else f"the centre {eval_crop:g}"
    return Portable(shape, predict, logits_from_file, {"pixels": f"{region}, stretched to fit"})
