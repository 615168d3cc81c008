"""Private names of TensorFlow's devices and clusters, and of Orbit's runners."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python import _pywrap_tfe, pywrap_tfe
from tensorflow.python.distribute import mirrored_strategy
from tensorflow.python.eager import context
from tensorflow.python.framework import config
from tensorflow.python.ops import collective_ops

from trainer.internals.patching import patched


def split_cpu_after_start(count: int) -> None:
    """Makes `count` logical CPUs. The public call works only before TensorFlow's first op."""
    context.context().set_logical_cpu_devices(count)


def report_to_cluster(error_code: int, message: str) -> None:
    """Makes every other worker's collectives fail with this message."""
    context.context().report_error_to_cluster(error_code, message)


def share_value(key: str, value: str) -> None:
    """Sets a value in the store that the chief keeps for all workers. That is no collective."""
    context.context().delete_config_key_value(key)
    context.context().set_config_key_value(key, value)


def shared_value(key: str) -> str:
    """Returns what any worker has shared under `key`. It waits until one has."""
    return context.context().get_config_key_value(key)


def wait_at_barrier(name: str, seconds: int) -> None:
    """Waits for the other workers, without a collective. A name can be used only once."""
    context.context().wait_at_barrier(name, 1000 * seconds)


def joining_in_a_thread(meanwhile: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """Lets Python run while a worker waits for its peers, and calls `meanwhile` again and again.

    One C function opens the worker's port and waits. TensorFlow's binding holds the GIL throughout,
    and ctypes releases it.
    """

    def enable_collective_ops(original: Any, context_capsule: object, server_def: bytes) -> None:
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        pointer_in_capsule = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
        eager_context = ctypes.c_void_p(pointer_in_capsule(context_capsule, None))
        c_api = ctypes.CDLL(_pywrap_tfe.__file__)
        c_api.TF_NewStatus.restype = ctypes.c_void_p
        c_api.TF_Message.restype = ctypes.c_char_p
        status = ctypes.c_void_p(c_api.TF_NewStatus())
        arguments = (eager_context, server_def, ctypes.c_size_t(len(server_def)), status)
        thread = threading.Thread(target=c_api.TFE_EnableCollectiveOps, args=arguments, daemon=True)
        thread.start()
        while thread.is_alive():
            thread.join(timeout=0.005)
            meanwhile()
        code = c_api.TF_GetCode(status)
        message = c_api.TF_Message(status).decode(errors="replace")
        c_api.TF_DeleteStatus(status)
        if code != tf.errors.OK:
            error_type = tf.compat.v1.errors.exception_type_from_error_code(code)
            raise error_type(node_def=None, op=None, message=message)

    return patched(pywrap_tfe, "TFE_EnableCollectiveOps", enable_collective_ops)


def uses_collectives(strategy: tf.distribute.Strategy) -> bool:
    """Whether its replicas exchange values by collective ops, as GPUs and workers do."""
    reduction = getattr(strategy.extended, "_cross_device_ops", None)
    is_on_one_device = isinstance(reduction, tf.distribute.ReductionToOneDevice)
    return strategy.num_replicas_in_sync > 1 and not is_on_one_device


def without_broadcast_of_initial_values(
    strategy: tf.distribute.Strategy,
) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which each worker initialises its own variables.

    TensorFlow's broadcast hangs if the workers' models differ, before they can be compared.
    """
    initialize_locally = mirrored_strategy.MirroredExtended._get_variable_creator_initial_value
    return patched(
        type(strategy.extended),
        initialize_locally.__name__,
        lambda original, *args, **kwargs: initialize_locally(*args, **kwargs),
    )


def drop_iterator(trainer: Any) -> None:
    """Makes Orbit's trainer start its dataset again."""
    del trainer._train_iter  # A tf.Module would keep tracking an attribute that is only reset.
    trainer._train_iter = None


def has_started() -> bool:
    """Whether TensorFlow has set up its devices and their threads."""
    return context.context()._initialized


@contextlib.contextmanager
def op_determinism() -> Iterator[None]:
    """Turns op determinism on for the length of the block. The public call cannot be undone."""
    was_enabled = config.is_op_determinism_enabled()
    tf.config.experimental.enable_op_determinism()
    try:
        yield
    finally:
        if not was_enabled:
            config.disable_op_determinism()


@contextlib.contextmanager
def without_mlir_graph_optimizer() -> Iterator[None]:
    """Skips Grappler's round trip through MLIR, whose time grows faster than the graph."""
    eager_context = context.context()
    before = eager_context._config
    eager_context._config = tf.compat.v1.ConfigProto()
    if before is not None:
        eager_context._config.CopyFrom(before)
    eager_context._config.graph_options.rewrite_options.disable_tfg_optimizer = True
    eager_context.function_call_options = None  # They are made again from the config.
    try:
        yield
    finally:
        eager_context._config = before
        eager_context.function_call_options = None


@contextlib.contextmanager
def graph_optimizer_options(**options: bool) -> Iterator[None]:
    """Sets Grappler's options for the length of the block. The public call cannot unset one."""
    eager_context = context.context()
    before = dict(eager_context._optimizer_experimental_options)
    tf.config.optimizer.set_experimental_options(options)
    try:
        yield
    finally:
        eager_context._optimizer_experimental_options = before
        tf.config.optimizer.set_experimental_options({})


def has_cpu_workers(strategy: tf.distribute.Strategy) -> bool:
    """Returns whether the replicas are several workers' CPUs, which the next two functions need."""
    is_multi_worker = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    return is_multi_worker and all("CPU" in each for each in strategy.extended.worker_devices)


def all_gather_equal_shapes(rows: tf.Tensor) -> tf.Tensor:
    """Unlike `ReplicaContext.all_gather`, it exchanges no shapes, and makes no padded copies."""
    return _collective_launcher()._all_gather(rows, None)


def all_to_all(rows: tf.Tensor) -> tf.Tensor:
    """Sends row n to replica n, and returns the row that each replica has sent to this one."""
    launcher = _collective_launcher()
    instance_key = launcher._next_instance_key()
    with tf.device(launcher._device):
        return collective_ops.all_to_all_v2(
            rows,
            launcher._group_size,
            launcher._group_key,
            instance_key,
            timeout=launcher._options.timeout_seconds or 0,
            ordering_token=launcher._get_ordering_token(),
        )


def _collective_launcher() -> Any:
    replica = tf.distribute.get_replica_context()
    return replica.strategy.extended._cross_device_ops._launchers[replica._replica_id]
