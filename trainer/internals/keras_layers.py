"""Private names of the layers, and of the global state, of both Keras libraries."""

import contextlib
import sys
import threading
from collections.abc import Generator, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.layers.core import embedding
from keras.src.layers.layer import CallContext
from tensorflow.python.eager import context
from tf_keras.src import backend
from tf_keras.src.engine import base_layer_utils, keras_tensor

from trainer.internals.patching import patched

_KERAS_3_CALL_CONTEXT = "current_call_ctx"


def layers_within(layer: Any) -> list[Any]:
    """The layer and all below it, in either Keras. Dropout's masks depend on this order."""
    return list(layer._flatten_layers())


def layers_directly_within(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(recursive=False, include_self=False))


def is_training(layer: Any) -> Any:
    """Within the layer's call, the `training` that Keras passes on, whether or not it takes one."""
    if isinstance(layer, keras.Layer):
        return getattr(layer._get_call_context(), "training", None)
    return base_layer_utils.call_context().training


@contextlib.contextmanager
def in_inference() -> Iterator[None]:
    """Makes layers that are given no `training` argument act as they do in `model.predict`."""
    context_before = global_state.get_global_attribute(_KERAS_3_CALL_CONTEXT)
    inference_context = CallContext(entry_layer=None)
    inference_context.training = False
    global_state.set_global_attribute(_KERAS_3_CALL_CONTEXT, inference_context)
    try:
        with base_layer_utils.call_context().enter(None, None, False, {"training": False}):
            yield
    finally:
        global_state.set_global_attribute(_KERAS_3_CALL_CONTEXT, context_before)


def gathering_from_variables() -> contextlib.AbstractContextManager[None]:
    """Makes a Keras 3 embedding read only its rows, and not first its whole table.

    Once a variable has had a sparse update, TensorFlow copies it for each such read.
    """

    def take(original: Any, table: Any, indices: Any, axis: int | None = None) -> Any:
        variable = table.value if isinstance(table, keras.Variable) else None
        if axis != 0 or not (isinstance(variable, tf.Variable) and isinstance(indices, tf.Tensor)):
            return original(table, indices, axis)
        return tf.gather(variable, tf.where(indices < 0, indices + variable.shape[0], indices))

    return patched(embedding.ops, "take", take)


def is_symbolic_in_tf_keras(value: Any) -> bool:
    return isinstance(value, keras_tensor.KerasTensor)


def built_shape(layer: Any) -> list[int | None] | None:
    """The shape of the input that the layer was built for."""
    shape = getattr(layer, "_build_input_shape", None)
    return None if shape is None else tf.TensorShape(shape).as_list()


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def set_mask(tensor: Any, mask: Any) -> None:
    if mask is not None:
        tensor._keras_mask = mask


def drop_bessels_correction(norm: Any) -> None:
    """Makes a fused BatchNorm keep the same running variance as a synchronised one."""
    norm._bessels_correction_test_only = False


def restart_layer_numbering() -> None:
    """Numbers unnamed layers from the start again. `clear_session` would leave an open scope."""
    backend.reset_uids()
    global_state.GLOBAL_STATE_TRACKER = threading.local()


@contextlib.contextmanager
def keeping_global_state() -> Iterator[None]:
    """Restores the seeds of TensorFlow and both Keras libraries, and their numbering of layers."""
    eager_context = context.context()
    global_seed = eager_context._seed
    op_seed_generator = getattr(eager_context, "_rng", None)
    keras_3_state = global_state.GLOBAL_STATE_TRACKER
    layer_seed_generator = getattr(backend._SEED_GENERATOR, "generator", None)
    layer_numbers = dict(backend.PER_GRAPH_OBJECT_NAME_UIDS)
    layer_names = set(backend.OBSERVED_NAMES)
    try:
        yield
    finally:
        eager_context._set_global_seed(global_seed)
        eager_context._rng = op_seed_generator
        global_state.GLOBAL_STATE_TRACKER = keras_3_state
        backend._SEED_GENERATOR.generator = layer_seed_generator
        backend.PER_GRAPH_OBJECT_NAME_UIDS.update(layer_numbers)
        backend.OBSERVED_NAMES.update(layer_names)


@contextlib.contextmanager
def as_if_without_gpus() -> Generator[None, None, None]:
    """Runs ops on the CPU, and hides the GPUs from Keras, though TensorFlow may be using them."""

    def without_gpus(original: Any, device_type: str | None = None) -> list[Any]:
        return [device for device in original(device_type) if device.device_type != "GPU"]

    def forget_the_devices() -> None:
        """In some versions, Keras's convolutions remember whether there are any but CPUs."""
        for name in ("nn", "ops.nn"):
            module = sys.modules.get(f"keras.src.backend.tensorflow.{name}")
            if module and hasattr(module, "_cpu_only"):
                module._cpu_only.cache_clear()

    with contextlib.ExitStack() as stack:
        if tf.config.list_logical_devices("GPU"):
            stack.enter_context(tf.device("CPU:0"))
            stack.enter_context(patched(tf.config, "list_logical_devices", without_gpus))
            forget_the_devices()
            stack.callback(forget_the_devices)
        yield
