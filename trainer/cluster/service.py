"""TensorFlow's tf.data service: starting its dispatcher and workers, and finding it."""

import contextlib
import shlex
import socket
import time

import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import UserError
from trainer.cluster import loopback
from trainer.cluster.processes import Child
from trainer.cluster.signals import StopRequest

_HEARTBEAT_MS, _WORKER_TIMEOUT_MS = 1000, 5000
_ANSWER_SECONDS = 10
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"  # A gRPC server answers it with its settings.


def reach(address: str) -> str:
    """The service's URL. TensorFlow would retry a wrong one in silence for an hour."""
    address = address.removeprefix("grpc://")
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _ANSWER_SECONDS) as connection:
            connection.sendall(_HTTP2_PREFACE)  # The kernel connects even for a frozen server.
            if not connection.recv(1):
                raise ConnectionError("it hung up")
    except (OSError, ValueError, OverflowError) as error:
        raise UserError(
            f"No tf.data service answers at {address} ({error}). Start one with "
            "`lockstep data_service`, and pass the address that it prints."
        ) from error
    return f"grpc://{address}"


def serve(host: str, port: int, workers: int, dispatcher: str | None) -> int:
    """Serves until a signal comes."""
    with contextlib.ExitStack() as stack:
        held = []  # A server stops when it is collected.
        if dispatcher and workers == 1:
            # A worker holds the GIL while it waits for its dispatcher, so its port could not be
            # confined meanwhile. It starts only once that has answered.
            address = reach(dispatcher).removeprefix("grpc://")
            config = tf.data.experimental.service.WorkerConfig(
                address, f"{host}:%port%", heartbeat_interval_ms=_HEARTBEAT_MS
            )
            with loopback.confining(f"{host}:0"):
                held.append(tf.data.experimental.service.WorkerServer(config))
            say("Ready.")
        else:
            if dispatcher is None:
                with loopback.confining(f"{host}:{port}"):
                    held.append(_start_dispatcher(port))
                dispatcher = f"{host}:{held[0].target.rpartition(':')[2]}"
            arguments = ["data_service", f"--host={host}", f"--dispatcher={dispatcher}"]
            for index in range(workers):
                stack.callback(Child(f"service worker {index}", arguments, {}).end)
            print(f"Train with --data_service={shlex.quote(dispatcher)}", flush=True)
        stop = stack.enter_context(StopRequest())
        while not stop.signal:
            time.sleep(0.2)
    return 128 + stop.signal


def _start_dispatcher(port: int) -> tf.data.experimental.service.DispatchServer:
    try:
        return tf.data.experimental.service.DispatchServer(
            tf.data.experimental.service.DispatcherConfig(
                port, worker_timeout_ms=_WORKER_TIMEOUT_MS
            )
        )
    except (tf.errors.OpError, RuntimeError) as error:
        raise UserError(f"Cannot listen on port {port}. Choose another with --port.") from error
