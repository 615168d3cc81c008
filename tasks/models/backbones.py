"""Backbones that train from scratch."""

from collections.abc import Callable
from typing import Any

import gin
import tensorflow as tf
import tf_keras

from data_io.base.errors import UserError, require_choice
from data_io.base.typed import Count, Whole
from tasks.models.layers import NORM_EPSILON, NORM_MOMENTUM, ConvNorm, Stage

_SMALL_IMAGE = 32


def feature_maps(backbone: Callable[[tf.Tensor], Any], images: tf.Tensor) -> list[tf.Tensor]:
    """From the finest to the coarsest. A user's backbone may give just one."""
    maps = backbone(images)
    listed = list(maps) if isinstance(maps, list | tuple) else [maps]
    if not listed or any(len(getattr(one, "shape", ())) != 4 for one in listed):
        raise UserError(
            "A backbone must return a list of feature maps, each [batch, height, width, channels]. "
            "Leave out its pooling and its head."
        )
    return listed


@gin.configurable
def small_net(
    images: tf.Tensor, width: Count = 16, stages: Whole = 3, depth: Count = 2, norm: str = "batch"
) -> list[tf.Tensor]:
    """A plain network that is quick on a CPU. Each stage doubles the channels, up to 8 widths."""
    # Small images cannot spare the first halving. They start a stage later, and as wide as it.
    first = 1 if images.shape[1] <= _SMALL_IMAGE else 0
    maps = [ConvNorm(width << first, 3, 2 - first, norm, name="stem")(images)]
    for stage in range(first + 1, stages + 1):
        maps.append(Stage(width << min(stage, 3), depth, norm, name=f"stage{stage}")(maps[-1]))
    return maps


@gin.configurable
def resnet(
    images: tf.Tensor, depth: int = 50, norm: str = "batch", activation: str = "relu"
) -> list[tf.Tensor]:
    """Model Garden's ResNet."""
    from official.vision.modeling import backbones  # Imports 500 modules, so only when used.

    require_choice("resnet.norm", norm, ("batch", "sync"))
    if depth not in backbones.resnet.RESNET_SPECS:
        raise UserError(
            f"resnet.depth is {depth}. Use one of {list(backbones.resnet.RESNET_SPECS)}."
        )
    network = backbones.ResNet(
        depth,
        tf_keras.layers.InputSpec(shape=images.shape),
        activation=activation,
        use_sync_bn=norm == "sync",
        norm_momentum=NORM_MOMENTUM,
        norm_epsilon=NORM_EPSILON,
    )
    return [feature_map for _, feature_map in sorted(network(images).items())]
