"""ImageNet ResNets in the layout of timm and torchvision, with weights from safetensors."""

import os
import re
from typing import Any

import gin
import numpy as np
import safetensors
import safetensors.numpy
import tensorflow as tf
from tf_keras import layers

from data_io.base.errors import UserError, abridged
from tasks import weights
from tasks.models.layers import ConvNorm

_WEIGHTS_FILE = "model.safetensors"
_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
_HEAD_NAMES = {"head/kernel": "fc.weight", "head/bias": "fc.bias"}
_NORM_NAMES = {
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


class _Block(layers.Layer):
    def __init__(self, width: int, stride: int, bottleneck: bool, norm: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        plan = [(width, 3, stride), (width, 3, 1)]
        if bottleneck:
            plan = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        self.units = [
            ConvNorm(*unit, norm, relu=nth < len(plan), name=str(nth))
            for nth, unit in enumerate(plan, 1)
        ]
        self._shortcut_plan = plan[-1][0], 1, stride, norm

    def build(self, shape: tf.TensorShape) -> None:
        channels, _, stride, _ = self._shortcut_plan
        reshapes = stride > 1 or shape[-1] != channels
        self.shortcut = (
            ConvNorm(*self._shortcut_plan, False, name="downsample") if reshapes else None
        )

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        outputs = inputs
        for unit in self.units:
            outputs = unit(outputs, training=training)
        if self.shortcut is not None:
            inputs = self.shortcut(inputs, training=training)
        return tf.nn.relu(outputs + inputs)


@gin.configurable
def timm_resnet(
    images: tf.Tensor, depth: int = 18, frozen_stages: int = 0, norm: str = "frozen"
) -> list[tf.Tensor]:
    """`frozen_stages` counts from the input: 1 is the stem and the first of the four stages."""
    if depth not in _BLOCKS or not 0 <= frozen_stages <= 4:
        raise UserError(
            f"timm_resnet has depth {depth} and frozen_stages {frozen_stages}. Use a depth of "
            f"{abridged(_BLOCKS)}, and from 0 to 4 frozen stages."
        )

    def apply(layer: layers.Layer, stage: int, inputs: tf.Tensor) -> tf.Tensor:
        outputs = layer(inputs)
        if stage <= frozen_stages:  # Setting it to True would thaw frozen norms inside.
            layer.trainable = False
        return outputs

    features = apply(ConvNorm(64, 7, 2, norm, name="stem"), 1, images)
    features = layers.MaxPool2D(3, 2)(layers.ZeroPadding2D(1)(features))
    maps = []
    for stage, count in enumerate(_BLOCKS[depth], 1):
        for nth in range(count):
            stride = 2 if stage > 1 and nth == 0 else 1
            block = _Block(32 << stage, stride, depth >= 50, norm, name=f"layer{stage}.{nth}")
            features = apply(block, stage, features)
        maps.append(features)
    return maps


def load(model: Any, origin: str | os.PathLike[str], with_head: bool) -> None:
    """Loads a Hugging Face model or a local folder into a `timm_resnet`, and says what it did."""
    origin = os.fspath(origin)
    stored, values, used = _read(origin), {}, set()
    variables = {variable.name.removesuffix(":0"): variable for variable in model.weights}
    for name, variable in variables.items():
        if (key := _pytorch_name(name, with_head)) is None:
            continue
        value = stored.get(key, np.zeros(0)).astype(np.float32)
        values[name] = value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T
        if values[name].shape != variable.shape:
            raise UserError(
                f"{origin} has no '{key}' of shape {variable.shape}. Set timm_resnet.depth to its "
                "depth, and keep its head only for its own classes."
            )
        used.add(key)
    unused = sorted(key for key in stored.keys() - used if "num_batches_tracked" not in key)
    # A head may do without the last stages. A stage that is there must be whole.
    stages = {key.partition(".")[0] for key in used if key.startswith("layer")}
    if not used or any(key.partition(".")[0] in stages for key in unused):
        raise UserError(
            f"The backbone lacks layers of {origin}: {abridged(unused, 3)}. Use @timm_resnet "
            "with that model's depth and with BatchNorm."
        )
    weights.load_partly(variables, values, origin, unused)


def _pytorch_name(name: str, with_head: bool) -> str | None:
    if with_head and name in _HEAD_NAMES:
        return _HEAD_NAMES[name]
    match = re.fullmatch(r"(?:stem|(layer[\d.]+)/(\w+))/(conv|norm)/(\w+)", name)
    if not match:
        return None
    block, unit, part, role = match[1], match[2] or "1", match[3], match[4]
    modules = {"conv": f"conv{unit}", "norm": f"bn{unit}"}
    if unit == "downsample":
        modules = {"conv": "downsample.0", "norm": "downsample.1"}
    return ".".join(filter(None, [block, modules[part], _NORM_NAMES.get(role, "weight")]))


def _read(origin: str) -> dict[str, np.ndarray]:
    path = os.path.join(origin, _WEIGHTS_FILE) if os.path.isdir(origin) else origin
    if not os.path.exists(origin):
        path = _download(origin)
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(
            f"Cannot read {path} as safetensors ({error}). Download it again."
        ) from error


def _download(name: str) -> str:
    import huggingface_hub

    try:
        return str(huggingface_hub.hf_hub_download(name, _WEIGHTS_FILE))
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        raise UserError(
            f"'{name}' is not a local path, and downloading it failed ({type(error).__name__}). "
            f"Check the name and the network. Or fetch {_WEIGHTS_FILE} from "
            f"https://huggingface.co/{name} elsewhere, and set PRETRAINED to its folder."
        ) from error
