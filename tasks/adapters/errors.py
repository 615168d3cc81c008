"""Turns an exception in another library's code into a short message for the user."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from data_io.base.errors import RunFailed, UserError

_MAX_CAUSE_LENGTH = 600
_TERMINAL_STYLE = re.compile(r"\x1b\[\d+m")
_LAYER_ARGUMENTS = re.compile(r"\n\s*(?:Call arguments|Arguments) received")


@contextlib.contextmanager
def as_user_error(action: str) -> Iterator[None]:
    """Reports an exception in the block as a UserError that says "`action` failed", and why.

    An error in another library's code comes from its settings, or from data that does not fit.
    """
    try:
        yield
    except (UserError, RunFailed, tf.errors.ResourceExhaustedError):
        raise
    except Exception as error:
        raise UserError(_describe_failure(action, error)) from error


def _describe_failure(action: str, error: Exception) -> str:
    text = _TERMINAL_STYLE.sub("", getattr(error, "message", None) or str(error))
    # Keras puts the layer's arguments after the cause, and AutoGraph puts the stack before it.
    cause = _LAYER_ARGUMENTS.split(text)[0]
    stack = ""
    if "in user code" in cause:
        stack, _, cause = cause.rpartition("\n\n    ")
    if not stack:
        cause = f"{type(error).__name__}: {cause}"
    cause = " ".join(cause.split())[:_MAX_CAUSE_LENGTH]
    if layers := re.findall(r"calling layer (\S+)", stack):
        return f"{action} failed in the layer {layers[-1]}. {cause}"
    return f"{action} failed. {cause}"
