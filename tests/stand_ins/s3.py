"""An S3 server on loopback, behind a proxy that counts its traffic and can fail requests.

The server is MinIO if that is on the path, and otherwise moto's.
"""

import contextlib
import http.client
import http.server
import os
import shutil
import subprocess
import sys
import threading
import time
from unittest import mock

from data_io.storage import s3
from tests.stand_ins import network
from trainer.cluster.launcher import free_ports

_KEY = "stand-in-key"


class Proxy(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, server_port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream_port, self.lock = server_port, threading.Lock()
        self.reset()

    def reset(self, fail_after=0, failures=0, only=""):
        """Of the requests whose path has `only`, `failures` fail once `fail_after` have passed."""
        self.requests = self.bytes_read = 0
        self.failing, self.only = range(fail_after, fail_after + failures), only


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with proxy.lock:
            fails = proxy.only in self.path and proxy.requests in proxy.failing
            proxy.requests += proxy.only in self.path
        status, headers, content = 503, [("Content-Length", "0")], b""
        if not fails:
            connection = http.client.HTTPConnection("127.0.0.1", proxy.upstream_port)
            with contextlib.closing(connection):
                del self.headers["Expect"]
                connection.request(self.command, self.path, body, dict(self.headers))
                reply = connection.getresponse()
                status, headers, content = reply.status, reply.getheaders(), reply.read()
        with proxy.lock:
            proxy.bytes_read += len(content)
        headers = {name.lower(): value for name, value in headers}
        headers.setdefault("content-length", str(len(content)))
        self.send_response_only(status)
        for name in headers.keys() - {"connection", "transfer-encoding"}:
            self.send_header(name, headers[name])
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(root):
    """Serves s3:// to this process and to those that it starts. Yields the `Proxy`."""
    network.require_isolation()
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"]
    if shutil.which("minio"):
        command = ["minio", "server", f"--address=127.0.0.1:{port}", "--quiet", str(root)]
    proxy = Proxy(port)
    environment = {n: v for n, v in os.environ.items() if not n.lower().endswith("_proxy")} | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_address[1]}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",  # Retries would hide an outage.
        "AWS_DEFAULT_REGION": "us-east-1",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], _KEY),
        **dict.fromkeys(["MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"], _KEY),
    }
    s3._client.cache_clear()  # It may still be connected to an earlier server of this process.
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        subprocess.Popen(command, **quiet) as server,
        proxy,
    ):
        try:
            while not _is_ready(port):
                assert server.poll() is None, command
                time.sleep(0.1)
            threading.Thread(target=proxy.serve_forever, daemon=True).start()
            yield proxy
            proxy.shutdown()
        finally:
            server.kill()


def _is_ready(port):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    with contextlib.suppress(OSError), contextlib.closing(connection):
        connection.request("GET", "/")
        return connection.getresponse().status != 503
    return False
