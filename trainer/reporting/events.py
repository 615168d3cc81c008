"""Encoding TensorBoard's events as the bytes of its files.

TensorFlow's summary writers are not used, since they are ops and a pod would run them elsewhere.
"""

import os
import socket
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from data_io.images.image_files import encode_image
from data_io.images.pixel_arrays import image_from_array
from data_io.sources.tfrecord import framing


def new_file_name() -> str:
    """Returns a name that sorts after earlier ones, as TensorBoard reads files in that order."""
    return f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}.v2"


def encode_file_start(first_step: int) -> bytes:
    """Returns a file's first events, which make TensorBoard drop older data from that step on."""
    version = _encode_event(file_version="brain.Event:2")
    session_start = tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START)
    return version + _encode_event(step=first_step, session_log=session_start)


def encode_scalars(step: int, metrics: Mapping[str, Any]) -> bytes:
    """Returns an event with those of the metrics that are floats."""
    values = [
        tf.compat.v1.Summary.Value(tag=name, simple_value=value)
        for name, value in metrics.items()
        if isinstance(value, float)
    ]
    return _encode_event(step=step, summary=tf.compat.v1.Summary(value=values))


def encode_picture(step: int, name: str, pixels: np.ndarray) -> bytes:
    """Returns an event with a uint8 image."""
    image = tf.compat.v1.Summary.Image(
        height=pixels.shape[0],
        width=pixels.shape[1],
        encoded_image_string=encode_image(image_from_array(pixels), "PNG"),
    )
    value = tf.compat.v1.Summary.Value(tag=name, image=image)
    return _encode_event(step=step, summary=tf.compat.v1.Summary(value=[value]))


def _encode_event(**fields: Any) -> bytes:
    event = tf.compat.v1.Event(wall_time=time.time(), **fields)
    return framing.frame(event.SerializeToString())
