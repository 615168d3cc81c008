"""Keeping a server to this machine. TensorFlow's servers always listen on every interface."""

import contextlib
import socket
from collections.abc import Iterator

import psutil

from data_io.console import say

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


@contextlib.contextmanager
def confining(address: str) -> Iterator[None]:
    """Around code that starts a server at `address`."""
    yield
    confine(address)


def confine(address: str) -> None:
    """If `address` is on loopback, makes this process's listener on its port ignore the network."""
    host, _, port = address.rpartition(":")
    if host not in _LOOPBACK:
        return
    try:
        for found in psutil.Process().net_connections("tcp"):
            if found.status == psutil.CONN_LISTEN and found.laddr.port == int(port):
                with socket.fromfd(found.fd, found.family, found.type) as listener:
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    except (OSError, AttributeError):  # It takes Linux 5.7, or root.
        say(f"Port {port} is open to the network on this system. Close it with a firewall.")
