"""Sizes that the image tasks choose: of the model's input, and of a run."""

import copy
import math
from typing import Any

import numpy as np

from tasks.protocols import Variant

_STRIDE = 32  # The backbones halve an image up to five times.


def model_size(image_sizes: np.ndarray, min_side: int, max_side: int) -> list[int]:
    """Chooses the (height, width) of the model's input from the data.

    It has the images' median shape, scaled to the area of a square with a side between `min_side`
    and `max_side`, and rounded to the backbone's stride.
    """
    median = np.median(image_sizes, axis=0)
    side = math.sqrt(median.prod())
    scaled = median * np.clip(side, min_side, max_side) / side
    strides = np.maximum(np.round(scaled / _STRIDE), 1).astype(int)
    return (strides * _STRIDE).tolist()


def examples_to_train_on(split_size: int, max_epochs: int, usual: int) -> int:
    """Chooses the length of a run, in examples.

    That is the `usual` number, cut to `max_epochs` for a small split. But it is at least three
    epochs, and at least a fifth of the usual number.
    """
    return max(min(max_epochs * split_size, usual), 3 * split_size, usual // 5)


def smaller_input_variants(task: Any) -> list[Variant]:
    """Returns the task with 3/4 of its `image_size`, if that is set and leaves a whole stride."""
    three_quarters = np.array(task.image_size or 0) * 3 // 4
    smaller_size = (three_quarters // _STRIDE * _STRIDE).tolist()
    if not np.all(smaller_size):
        return []
    smaller_task = copy.copy(task)
    smaller_task.image_size = smaller_size
    return [Variant("smaller model input", smaller_task, f"IMAGE_SIZE = {smaller_size}")]
