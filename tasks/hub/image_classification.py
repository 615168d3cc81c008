"""`HubImageClassification`: a classifier on any image backbone that KerasHub loads."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import gin
import keras
import numpy as np
import tensorflow as tf

from data_io.base.errors import UserError
from data_io.sources.source import Source
from tasks.classification import ImageClassification
from tasks.hub.pretrained import Pretrained, keras_hub

_BICUBIC = 3  # As Pillow numbers its filters.


@gin.configurable
@dataclasses.dataclass
class HubImageClassification(ImageClassification):
    """Like `ImageClassification`, with the size, scaling and interpolation of its `pretrained`.

    Attributes:
        trains_backbone: Whether the backbone is trained too, and not only the last layer.
    """

    pretrained: str = "facebook/dinov2-small"
    trains_backbone: bool = False

    rebuilds_frozen_weights = True

    def fit(self, source: Source) -> Mapping[str, Any]:
        return {**super().fit(source), **_preprocessing(Pretrained(self.pretrained))}

    def build_model(self) -> keras.Model:
        backbone = Pretrained(self.pretrained).backbone(image_shape=(*self.shape, 3))
        backbone.trainable = self.trains_backbone
        images = keras.Input([*self.shape, 3], dtype="uint8")
        pixels = keras.layers.Rescaling(self.fitted["scale"], self.fitted["offset"])(images)
        inputs = tf.nest.map_structure(lambda _: pixels, backbone.input)
        options = {} if self.trains_backbone else {"training": False}
        features = _pooled(tf.nest.flatten(backbone(inputs, **options))[-1])
        features = keras.layers.Dropout(self.dropout)(features)
        head = keras.layers.Dense(len(self.classes), kernel_initializer="zeros", name="head")
        return keras.Model(images, head(features))

    def initialize(self, model: Any) -> None:
        """Does nothing, since `build_model` has loaded the weights."""

    def cheaper_variants(self) -> list[Any]:
        return []


def _pooled(features: Any) -> Any:
    """Averages a feature map. Of a transformer's tokens, it keeps the first and the mean."""
    if len(features.shape) == 4:
        return keras.layers.GlobalAveragePooling2D()(features)
    if len(features.shape) == 3:
        return keras.ops.concatenate([features[:, 0], keras.ops.mean(features, axis=1)], axis=1)
    return features


def _preprocessing(pretrained: Pretrained) -> dict[str, Any]:
    """Returns the `image_size`, `scale`, `offset` and `interpolation` that the model expects.

    Raises:
        UserError: If its files do not say.
    """
    config = pretrained.json_file("preprocessor_config.json")
    if "image_mean" in config:  # KerasHub reads this file for only a few models.
        size = config.get("crop_size") or config["size"]
        if isinstance(size, dict):
            size = [size.get(side) or size["shortest_edge"] for side in ("height", "width")]
        deviation = np.array(config["image_std"])
        scale = config.get("rescale_factor", 1 / 255) / deviation
        offset = -np.array(config["image_mean"]) / deviation
        is_bicubic = config.get("resample") == _BICUBIC
    else:
        converter = pretrained.load("an image converter", keras_hub().layers.ImageConverter)
        if converter is None or converter.image_size is None:
            raise UserError(
                f"'{pretrained.name}' does not say how its images are prepared. Set PRETRAINED to "
                "an image model that has a preprocessor_config.json or an image_converter.json."
            )
        size = converter.image_size
        scale = 1.0 if converter.scale is None else converter.scale
        offset = 0.0 if converter.offset is None else converter.offset
        is_bicubic = converter.interpolation == "bicubic"
    return {
        "image_size": np.broadcast_to(size, 2).tolist(),
        "scale": np.broadcast_to(scale, 3).tolist(),
        "offset": np.broadcast_to(offset, 3).tolist(),
        "interpolation": "bicubic" if is_bicubic else "bilinear",
    }
