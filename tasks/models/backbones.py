"""Backbones that train from scratch. Each maps normalised images to a list of feature maps."""

from collections.abc import Callable
from typing import Any

import gin
import tensorflow as tf
import tf_keras

from data_io.base.errors import UserError, require_choice
from data_io.base.typed import NonNegativeInt, PositiveInt
from tasks.models.layers import NORM_EPSILON, NORM_MOMENTUM, ConvNorm, Stage

_SMALL_IMAGE_SIDE = 32
_MAX_DOUBLINGS = 3


def feature_maps(backbone: Callable[[tf.Tensor], Any], images: tf.Tensor) -> list[tf.Tensor]:
    """Runs a backbone, and returns its feature maps from the finest to the coarsest.

    A user's backbone may return a single map.

    Raises:
        UserError: If it returns anything but [batch, height, width, channels] tensors.
    """
    outputs = backbone(images)
    maps = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    if not maps or any(len(getattr(feature_map, "shape", ())) != 4 for feature_map in maps):
        raise UserError(
            "A backbone must return a list of feature maps, each [batch, height, width, channels]. "
            "Leave out its pooling and its head."
        )
    return maps


@gin.configurable
def small_net(
    images: tf.Tensor,
    width: PositiveInt = 16,
    stages: NonNegativeInt = 3,
    depth: PositiveInt = 2,
    norm: str = "batch",
) -> list[tf.Tensor]:
    """Builds a plain convolutional network that is quick on a CPU.

    Args:
        images: A batch of normalised images.
        width: The channels of the stem. Each stage doubles them, up to eight times as many.
        stages: The number of stages after the stem. Each halves the resolution.
        depth: The number of convolutions in a stage.
        norm: The kind of normalisation: see `tasks.models.layers.make_norm`.
    """
    # Small images cannot spare the stem's halving. Their stem takes the place of the first stage.
    if images.shape[1] <= _SMALL_IMAGE_SIDE:
        stem = ConvNorm(2 * width, 3, 1, norm, name="stem")
        first_stage = 2
    else:
        stem = ConvNorm(width, 3, 2, norm, name="stem")
        first_stage = 1
    maps = [stem(images)]
    for stage in range(first_stage, stages + 1):
        channels = width * 2 ** min(stage, _MAX_DOUBLINGS)
        maps.append(Stage(channels, depth, norm, name=f"stage{stage}")(maps[-1]))
    return maps


@gin.configurable
def resnet(
    images: tf.Tensor, depth: int = 50, norm: str = "batch", activation: str = "relu"
) -> list[tf.Tensor]:
    """Builds Model Garden's ResNet.

    Args:
        images: A batch of normalised images.
        depth: The number of layers, such as 18 or 50.
        norm: "batch" or "sync": see `tasks.models.layers.make_norm`.
        activation: The name of an activation that Model Garden knows.

    Raises:
        UserError: If Model Garden has no such depth, or `norm` is neither of those.
    """
    from official.vision.modeling import backbones  # Imports 500 modules, so only when used.

    require_choice("resnet.norm", norm, ("batch", "sync"))
    depths = list(backbones.resnet.RESNET_SPECS)
    if depth not in depths:
        raise UserError(f"resnet.depth is {depth}. Use one of {depths}.")
    network = backbones.ResNet(
        depth,
        tf_keras.layers.InputSpec(shape=images.shape),
        activation=activation,
        use_sync_bn=norm == "sync",
        norm_momentum=NORM_MOMENTUM,
        norm_epsilon=NORM_EPSILON,
    )
    maps_by_level = network(images)
    return [maps_by_level[level] for level in sorted(maps_by_level)]
