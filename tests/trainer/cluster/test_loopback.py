"""A server on loopback is closed to the network while it waits, and not only afterwards."""

import json
import socket
import subprocess
import sys
import time

import pytest

from data_io.base.errors import UserError
from trainer.cluster import launcher, loopback, service


def device_of(listener):
    return listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "localhost", "[::1]"])
@pytest.mark.parametrize("names_port", [True, False])
def test_a_listener_is_tied_to_loopback_while_its_server_is_still_starting(host, names_port):
    port = launcher.free_ports(1)[0] if names_port else 0
    with loopback.confining(f"{host}:{port}"), socket.create_server(("127.0.0.1", port)) as server:
        deadline = time.monotonic() + 30
        while not device_of(server) and time.monotonic() < deadline:
            time.sleep(0.001)
        assert device_of(server) == b"lo\0"


def test_other_listeners_are_left_alone():
    with socket.create_server(("127.0.0.1", 0)) as earlier:
        with loopback.confining("127.0.0.1:0"):
            pass
        with loopback.confining("worker-3:0"):
            on_the_network = socket.create_server(("127.0.0.1", 0))
        with on_the_network:
            assert device_of(earlier) == device_of(on_the_network) == b""


def test_a_system_that_cannot_confine_a_server_starts_none_unless_allowed(monkeypatch):
    monkeypatch.delattr(socket, "SO_BINDTODEVICE")
    with pytest.raises(UserError, match=loopback.ALLOW_OPEN_PORTS), loopback.confining("[::1]:0"):
        pytest.fail("It was started.")
    monkeypatch.setenv(loopback.ALLOW_OPEN_PORTS, "1")
    with loopback.confining("[::1]:0"):
        pass


def test_a_service_worker_opens_no_port_to_wait_for_a_frozen_dispatcher(monkeypatch):
    monkeypatch.setattr(service, "_CONNECT_SECONDS", 0.1)
    monkeypatch.setattr(loopback, "confining", pytest.fail)
    with socket.create_server(("127.0.0.1", 0)) as frozen, pytest.raises(UserError, match="timed"):
        service.serve("127.0.0.1", 0, 1, f"127.0.0.1:{frozen.getsockname()[1]}")


def test_a_worker_that_waits_for_another_listens_only_on_loopback(start):
    workers = [f"127.0.0.1:{port}" for port in launcher.free_ports(2)]
    config = {"cluster": {"worker": workers}, "task": {"type": "worker", "index": 0}}
    join = "from trainer.cluster import strategy; strategy.connect(strategy.Hardware())"
    job = start(program=(sys.executable, "-c", join), environment={"TF_CONFIG": json.dumps(config)})
    waiting = job.process.pid

    def addresses():
        lines = subprocess.check_output(["ss", "-ltnpH"], text=True).splitlines()
        return [line.split()[3] for line in lines if f"pid={waiting}," in line]

    job.until(addresses)
    time.sleep(1)
    assert ["%lo:" in address for address in addresses()] == [True]
