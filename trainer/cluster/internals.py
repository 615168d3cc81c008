"""The private names of TensorFlow's that `loopback` needs. Its tests check them."""

import contextlib
import ctypes
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python import _pywrap_tfe, pywrap_tfe


@contextlib.contextmanager
def joining_without_the_gil() -> Iterator[None]:
    """Lets Python's other threads run while a worker waits for its peers.

    One C function opens the worker's port and waits. TensorFlow's binding holds the GIL throughout,
    and ctypes releases it.
    """
    original = pywrap_tfe.TFE_EnableCollectiveOps
    pywrap_tfe.TFE_EnableCollectiveOps = _enable_collective_ops
    try:
        yield
    finally:
        pywrap_tfe.TFE_EnableCollectiveOps = original


def _enable_collective_ops(context_capsule: object, server_def: bytes) -> None:
    """Calls TFE_EnableCollectiveOps through ctypes, and raises what TensorFlow's binding would."""
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer_in_capsule = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    context = ctypes.c_void_p(pointer_in_capsule(context_capsule, None))
    c_api = ctypes.CDLL(_pywrap_tfe.__file__)
    c_api.TF_NewStatus.restype = ctypes.c_void_p
    c_api.TF_Message.restype = ctypes.c_char_p
    status = ctypes.c_void_p(c_api.TF_NewStatus())
    c_api.TFE_EnableCollectiveOps(context, server_def, ctypes.c_size_t(len(server_def)), status)
    code = c_api.TF_GetCode(status)
    message = c_api.TF_Message(status).decode(errors="replace")
    c_api.TF_DeleteStatus(status)
    if code != tf.errors.OK:
        error_type = tf.compat.v1.errors.exception_type_from_error_code(code)
        raise error_type(node_def=None, op=None, message=message)
