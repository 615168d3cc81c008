"""Keeping a server that was given a loopback address out of reach of other machines.

TensorFlow's servers always listen on every interface, and have no authentication. Starting one can
block for minutes, so a thread watches for its socket and ties that to the loopback device.
"""

import contextlib
import ipaddress
import os
import socket
import threading
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor

from data_io.base.errors import UserError

ALLOW_OPEN_PORTS = "LOCKSTEP_ALLOW_OPEN_PORTS"
_POLL_SECONDS = 0.0005
_POLL_SECONDS_ONCE_FOUND = 0.05
_DEVICE_NAME_BYTES = 16


@contextlib.contextmanager
def confining(address: str) -> Iterator[None]:
    """Wraps code that starts a server, and ties the server's socket to the loopback device.

    Args:
        address: The server's HOST:PORT. Port 0 stands for any port that the block opens. Nothing is
            done unless the host is a loopback address.

    Raises:
        UserError: If this system cannot tie a socket, and the user has not allowed open ports.
    """
    host, _, _ = address.rpartition(":")
    if not _is_loopback(host) or not _can_confine():
        yield
        return
    earlier_ports = {listener.getsockname()[1] for listener in _listeners()}
    has_started = threading.Event()

    def watch() -> None:
        while not has_started.is_set():
            is_listening = confine(address, earlier_ports)
            has_started.wait(_POLL_SECONDS_ONCE_FOUND if is_listening else _POLL_SECONDS)
        confine(address, earlier_ports)

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield
        finally:
            has_started.set()
        watcher.result()


def confine(address: str, spared_ports: Collection[int] = ()) -> bool:
    """Ties this process's sockets that listen at an address's port to the loopback device.

    Args:
        address: HOST:PORT, where port 0 stands for every port.
        spared_ports: Ports to leave alone.

    Returns:
        Whether there is such a socket.
    """
    wanted_port = int(address.rpartition(":")[2])
    is_listening = False
    for listener in _listeners():
        port = listener.getsockname()[1]
        if port not in spared_ports and wanted_port in (0, port):
            _tie_to_loopback(listener)
            is_listening = True
    return is_listening


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _can_confine() -> bool:
    """Returns whether sockets can be tied. If not, it raises unless open ports are allowed."""
    try:
        with socket.socket() as probe:
            _tie_to_loopback(probe)
    except (OSError, AttributeError) as error:
        if os.environ.get(ALLOW_OPEN_PORTS) == "1":
            return False
        raise UserError(
            "TensorFlow's server would be open to the network, and runs whatever it is sent. "
            "Keeping it to this machine takes Linux 5.7, or root. On a trusted network or behind "
            f"a firewall, set {ALLOW_OPEN_PORTS}=1."
        ) from error
    return True


def _tie_to_loopback(listener: socket.socket) -> None:
    # Only root may set this option a second time.
    if not listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _DEVICE_NAME_BYTES):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def _listeners() -> Iterator[socket.socket]:
    """Yields this process's listening TCP sockets. psutil would read those of the whole machine."""
    for descriptor in os.listdir("/proc/self/fd"):
        try:
            # Closing a duplicate of a file's descriptor would drop the process's locks on it.
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            duplicate = socket.fromfd(int(descriptor), socket.AF_INET6, socket.SOCK_STREAM)
        except OSError:  # It has been closed since it was listed.
            continue
        with duplicate:
            if _is_tcp_listener(duplicate):
                yield duplicate


def _is_tcp_listener(candidate: socket.socket) -> bool:
    try:
        protocol = candidate.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL)
        is_listening = candidate.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    except OSError:
        return False
    return protocol == socket.IPPROTO_TCP and bool(is_listening)
