"""ImageNet ResNets in the layout of timm and torchvision, with weights from safetensors."""

import os
import re
from typing import Any, NamedTuple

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
_BLOCKS_BY_DEPTH = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}
_MIN_BOTTLENECK_DEPTH = 50
_STAGE_COUNT = 4

# Our names of variables, and PyTorch's.
_BACKBONE_VARIABLE = re.compile(
    r"(?:stem|(?P<block>layer[\d.]+)/(?P<unit>\w+))/(?P<layer>conv|norm)/(?P<weight>\w+)"
)
_HEAD_NAMES = {"head/kernel": "fc.weight", "head/bias": "fc.bias"}
_NORM_NAMES = {
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


class _Convolution(NamedTuple):
    channels: int
    kernel: int
    stride: int


class _Block(layers.Layer):
    """A residual block: two 3x3 convolutions, or a bottleneck of three."""

    def __init__(self, width: int, stride: int, bottleneck: bool, norm: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if bottleneck:
            plan = [
                _Convolution(width, 1, 1),
                _Convolution(width, 3, stride),
                _Convolution(4 * width, 1, 1),
            ]
        else:
            plan = [_Convolution(width, 3, stride), _Convolution(width, 3, 1)]
        self.units = [
            ConvNorm(*convolution, norm, relu=number < len(plan), name=str(number))
            for number, convolution in enumerate(plan, 1)
        ]
        self._channels = plan[-1].channels
        self._stride = stride
        self._norm_kind = norm

    def build(self, shape: tf.TensorShape) -> None:
        self.shortcut: ConvNorm | None
        if self._stride > 1 or shape[-1] != self._channels:
            self.shortcut = ConvNorm(
                self._channels, 1, self._stride, self._norm_kind, relu=False, name="downsample"
            )
        else:
            self.shortcut = None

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
    """Builds a ResNet that can take the weights of timm and torchvision.

    Args:
        images: A batch of normalised images.
        depth: 18, 34, 50 or 101.
        frozen_stages: How many of the four stages are not trained, counted from the input. The stem
            is frozen with the first.
        norm: The kind of normalisation: see `tasks.models.layers.make_norm`.

    Raises:
        UserError: If `depth` or `frozen_stages` is out of range.
    """
    if depth not in _BLOCKS_BY_DEPTH or not 0 <= frozen_stages <= _STAGE_COUNT:
        raise UserError(
            f"timm_resnet has depth {depth} and frozen_stages {frozen_stages}. Use a depth of "
            f"{abridged(_BLOCKS_BY_DEPTH)}, and from 0 to 4 frozen stages."
        )

    def apply(layer: layers.Layer, stage: int, inputs: tf.Tensor) -> tf.Tensor:
        outputs = layer(inputs)
        if stage <= frozen_stages:  # Setting `trainable` to True would thaw frozen norms inside.
            layer.trainable = False
        return outputs

    features = apply(ConvNorm(64, 7, 2, norm, name="stem"), 1, images)
    features = layers.MaxPool2D(3, 2)(layers.ZeroPadding2D(1)(features))
    is_bottleneck = depth >= _MIN_BOTTLENECK_DEPTH
    maps = []
    for stage, block_count in enumerate(_BLOCKS_BY_DEPTH[depth], 1):
        width = 64 * 2 ** (stage - 1)
        for index in range(block_count):
            stride = 2 if stage > 1 and index == 0 else 1
            block = _Block(width, stride, is_bottleneck, norm, name=f"layer{stage}.{index}")
            features = apply(block, stage, features)
        maps.append(features)
    return maps


def load(model: Any, origin: str | os.PathLike[str], with_head: bool) -> None:
    """Loads pretrained weights into a model that is built on `timm_resnet`, and says what it did.

    Args:
        model: The Keras model.
        origin: A safetensors file, a folder with `model.safetensors`, or a Hugging Face name.
        with_head: Whether to load the classifier's last layer too.

    Raises:
        UserError: If the weights cannot be read, or are those of another network.
    """
    origin = os.fspath(origin)
    stored = _read_weights(origin)
    variables = {variable.name.removesuffix(":0"): variable for variable in model.weights}
    values = {}
    used_keys = set()
    for name, variable in variables.items():
        key = _pytorch_name(name, with_head)
        if key is None:
            continue
        value = _to_keras_layout(stored[key]) if key in stored else None
        if value is None or value.shape != variable.shape:
            raise UserError(
                f"{origin} has no '{key}' of shape {variable.shape}. Set timm_resnet.depth to its "
                "depth, and keep its head only for its own classes."
            )
        values[name] = value
        used_keys.add(key)
    unused_keys = sorted(
        key for key in stored.keys() - used_keys if "num_batches_tracked" not in key
    )
    # A model may do without the last stages, but a stage that it has must be whole.
    stages = {key.partition(".")[0] for key in used_keys if key.startswith("layer")}
    if not used_keys or any(key.partition(".")[0] in stages for key in unused_keys):
        raise UserError(
            f"The backbone lacks layers of {origin}: {abridged(unused_keys, 3)}. Use @timm_resnet "
            "with that model's depth and with BatchNorm."
        )
    weights.load_partly(variables, values, origin, unused_keys)


def _to_keras_layout(value: np.ndarray) -> np.ndarray:
    """Moves the axis of output channels from first, where PyTorch has it, to last."""
    value = value.astype(np.float32)
    return value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T


def _pytorch_name(name: str, with_head: bool) -> str | None:
    """Returns PyTorch's name for a variable, or None if it is not one to load."""
    if with_head and name in _HEAD_NAMES:
        return _HEAD_NAMES[name]
    match = _BACKBONE_VARIABLE.fullmatch(name)
    if not match:
        return None
    unit = match["unit"] or "1"
    if unit == "downsample":
        modules = {"conv": "downsample.0", "norm": "downsample.1"}
    else:
        modules = {"conv": f"conv{unit}", "norm": f"bn{unit}"}
    within_block = f"{modules[match['layer']]}.{_NORM_NAMES.get(match['weight'], 'weight')}"
    return f"{match['block']}.{within_block}" if match["block"] else within_block


def _read_weights(origin: str) -> dict[str, np.ndarray]:
    if os.path.isdir(origin):
        path = os.path.join(origin, _WEIGHTS_FILE)
    elif os.path.exists(origin):
        path = origin
    else:
        path = _download(origin)
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(
            f"Cannot read {path} as safetensors ({error}). Download it again."
        ) from error


def _download(name: str) -> str:
    """Returns the local path of a Hugging Face model's weights."""
    import huggingface_hub

    try:
        return str(huggingface_hub.hf_hub_download(name, _WEIGHTS_FILE))
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        raise UserError(
            f"'{name}' is not a local path, and downloading it failed ({type(error).__name__}). "
            f"Check the name and the network. Or fetch {_WEIGHTS_FILE} from "
            f"https://huggingface.co/{name} elsewhere, and set PRETRAINED to its folder."
        ) from error
