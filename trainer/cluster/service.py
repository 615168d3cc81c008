"""TensorFlow's tf.data service: starting its dispatcher and workers, and checking that it is up."""

import contextlib
import shlex
import socket
import time

import tensorflow as tf

from data_io.base.console import say
from data_io.base.errors import UserError
from trainer.cluster import joining, loopback
from trainer.cluster.processes import ChildProcess
from trainer.cluster.signals import StopRequest, exit_status_for

_HEARTBEAT_MS = 1000
_WORKER_TIMEOUT_MS = 5000
_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.2
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"  # A gRPC server answers it with its settings.


def checked_url(address: str) -> str:
    """Returns the URL of the service at HOST:PORT, once it has responded.

    Raises:
        UserError: If nothing responds. TensorFlow would retry in silence for an hour.
    """
    address = address.removeprefix("grpc://")
    joining.bypass_proxy([address])
    host, _, port = address.rpartition(":")
    try:
        endpoint = (host.strip("[]"), int(port))
        with socket.create_connection(endpoint, _CONNECT_SECONDS) as connection:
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
    """Runs the service until a signal comes, and returns the exit status.

    Args:
        host: The name by which other machines reach this one.
        port: The port for a new dispatcher, or 0 for any.
        workers: The number of worker processes.
        dispatcher: The address of a running dispatcher to join. None starts one.

    Raises:
        UserError: If the port is taken, or the dispatcher does not respond.
    """
    with contextlib.ExitStack() as stack:
        servers = []  # A server stops when it is garbage-collected.
        if dispatcher and workers == 1:
            servers.append(_start_worker(host, dispatcher))
            say("Ready.")
        else:
            if dispatcher is None:
                server = _start_dispatcher(host, port)
                servers.append(server)
                _, _, chosen_port = server.target.rpartition(":")
                dispatcher = f"{host}:{chosen_port}"
            arguments = ["data_service", f"--host={host}", f"--dispatcher={dispatcher}"]
            for index in range(workers):
                child = ChildProcess(f"service worker {index}", arguments, environment={})
                stack.callback(child.end)
            print(f"Train with --data_service={shlex.quote(dispatcher)}", flush=True)
        stop = stack.enter_context(StopRequest())
        while not stop.signal:
            time.sleep(_POLL_SECONDS)
    return exit_status_for(stop.signal)


def _start_worker(host: str, dispatcher: str) -> tf.data.experimental.service.WorkerServer:
    # A worker holds the GIL while it waits for its dispatcher, so its port could not be confined
    # meanwhile. It therefore starts only once the dispatcher has responded.
    dispatcher_address = checked_url(dispatcher).removeprefix("grpc://")
    config = tf.data.experimental.service.WorkerConfig(
        dispatcher_address, worker_address=f"{host}:%port%", heartbeat_interval_ms=_HEARTBEAT_MS
    )
    with loopback.confining(f"{host}:0"):
        return tf.data.experimental.service.WorkerServer(config)


def _start_dispatcher(host: str, port: int) -> tf.data.experimental.service.DispatchServer:
    config = tf.data.experimental.service.DispatcherConfig(
        port, worker_timeout_ms=_WORKER_TIMEOUT_MS
    )
    with loopback.confining(f"{host}:{port}"):
        try:
            return tf.data.experimental.service.DispatchServer(config)
        except (tf.errors.OpError, RuntimeError) as error:
            raise UserError(f"Cannot listen on port {port}. Choose another with --port.") from error
