"""TensorFlow's private names that `loopback` needs. tests/trainer/test_loopback.py holds them."""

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
    binding = pywrap_tfe.TFE_EnableCollectiveOps
    pywrap_tfe.TFE_EnableCollectiveOps = _enable_collective_ops
    try:
        yield
    finally:
        pywrap_tfe.TFE_EnableCollectiveOps = binding


def _enable_collective_ops(context_capsule: object, server_def: bytes) -> None:
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    context = ctypes.c_void_p(pointer_of(context_capsule, None))
    c_api = ctypes.CDLL(_pywrap_tfe.__file__)
    c_api.TF_NewStatus.restype, c_api.TF_Message.restype = ctypes.c_void_p, ctypes.c_char_p
    status = ctypes.c_void_p(c_api.TF_NewStatus())
    c_api.TFE_EnableCollectiveOps(context, server_def, ctypes.c_size_t(len(server_def)), status)
    code, message = c_api.TF_GetCode(status), c_api.TF_Message(status).decode(errors="replace")
    c_api.TF_DeleteStatus(status)
    if code != tf.errors.OK:
        raise tf.compat.v1.errors.exception_type_from_error_code(code)(None, None, message)
