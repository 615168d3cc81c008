"""The part of Cloud Storage's protocol that TensorFlow uses, served from a folder.

It acts as an HTTPS proxy, so the client looks up no host. `gs://b/x` is the file FOLDER/b/x.
`bucket.Bucket` starts it, and steers it through plain requests to /control.
"""

import collections
import json
import os
import shutil
import ssl
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

_FOLDER_MARK = ".folder"  # The file for an object whose name ends in a slash.
_PAGE = 1000


class Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, root, certificate):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.lock = root, threading.Lock()
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.tls.load_cert_chain(certificate)
        self.reset()

    def reset(self, delay_ms=0, fail_after=0, failures=0, only="", history_of=""):
        """Of the requests whose path holds `only`, passes some, then fails some.

        After each change, the bucket `history_of` is copied to NAME-1, NAME-2 and so on. Each is
        what a client would leave if it were killed then.
        """
        self.history_of = history_of
        self.delay, self.only = delay_ms / 1000, only
        self.failing, self.matched = range(fail_after, fail_after + failures), 0
        self.traffic = collections.Counter()

    def count(self, what, amount=1):
        with self.lock:
            self.traffic[what] += amount

    def record_change(self):
        self.count("changes")
        if self.history_of:
            copy = self.root / f"{self.history_of}-{self.traffic['changes']}"
            shutil.copytree(self.root / self.history_of, copy)

    def refuses(self, path):
        with self.lock:
            self.matched += self.only in path
            return self.only in path and self.matched - 1 in self.failing

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], OSError):  # Clients hang up without closing TLS.
            super().handle_error(request, client_address)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        self.connection = self.server.tls.wrap_socket(self.connection, server_side=True)
        self.rfile, self.wfile = self.connection.makefile("rb"), self.connection.makefile("wb")
        self.close_connection = False

    def serve(self):
        self.wfile.flush()  # Sends any "100 Continue".
        body, server = self.read_body(), self.server
        if self.path == "/control":
            traffic = dict(server.traffic)
            if body:
                server.reset(**json.loads(body))
            return self.reply(200, traffic)
        refused = server.refuses(unquote(self.path))
        kind, status, content, headers = ("refused", 503, b"", {}) if refused else self.act(body)
        if kind in ("upload", "copy", "delete"):
            server.record_change()
        server.count(kind)
        server.count("requests")
        time.sleep(server.delay)
        self.reply(status, content, **headers)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def act(self, body):
        """(kind of request, status, content, headers)"""
        url, host = urlsplit(self.path), self.headers["Host"]
        query = dict(parse_qsl(url.query))
        match [unquote(part) for part in url.path.split("/")[1:]]:
            case [bucket, *name] if host.startswith("storage."):
                return "read", *self.read_range(self.file(bucket, "/".join(name))), {}
            case [*_, "b", bucket, "o"] if not (self.server.root / bucket).is_dir():
                return "list", 404, b"", {}
            case ["upload", *_] if query.get("uploadType") == "resumable":
                session = f"https://{host}{url.path}?name={quote(query['name'])}"
                return "begin upload", 200, b"", {"Location": session}
            case ["upload", _, _, "b", bucket, "o"]:
                self.store(self.file(bucket, query["name"]), body)
                self.server.count("bytes written", len(body))
                return "upload", 200, b"", {}
            case [_, _, "b", bucket]:
                return "stat", 200 if (self.server.root / bucket).is_dir() else 404, {}, {}
            case [_, _, "b", bucket, "o"]:
                return "list", 200, self.listing(bucket, query), {}
            case [_, _, "b", bucket, "o", name, *_] if not self.file(bucket, name).is_file():
                return "stat", 404, b"", {}
            case [_, _, "b", bucket, "o", name, "rewriteTo", "b", other, "o", new_name]:
                self.store(self.file(other, new_name), self.file(bucket, name).read_bytes())
                return "copy", 200, {"done": True}, {}
            case [_, _, "b", bucket, "o", name] if self.command == "DELETE":
                self.file(bucket, name).unlink()
                return "delete", 204, b"", {}
            case [_, _, "b", bucket, "o", name]:
                return "stat", 200, _facts(self.file(bucket, name).stat()), {}
        return "unknown", 400, b"", {}

    def file(self, bucket, name):
        return self.server.root / bucket / (name + _FOLDER_MARK if name.endswith("/") else name)

    def store(self, path, content):
        scratch = self.server.root / uuid.uuid4().hex  # An object appears whole.
        scratch.write_bytes(content)
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.replace(path)

    def read_range(self, path):
        if not path.is_file():
            return 404, b""
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            content = os.pread(file.fileno(), max(0, min(last + 1, size) - first), first)
        self.server.count("bytes read", len(content))
        return (206 if content else 416), content

    def listing(self, bucket, query):
        prefix, home, found = query.get("prefix", ""), self.server.root / bucket, set()
        for path in (home / prefix.rpartition("/")[0]).rglob("*"):
            name = str(path.relative_to(home)).removesuffix(_FOLDER_MARK)
            if path.is_file() and name.startswith(prefix):
                child, slash, _ = name[len(prefix) :].partition("/")
                is_folder = bool(slash) and "delimiter" in query
                found.add((prefix + child + slash if is_folder else name, is_folder))
        start = int(query.get("pageToken", 0))
        end = start + min(_PAGE, int(query.get("maxResults", _PAGE)))
        page = sorted(found)[start:end]
        return {
            "items": [{"name": name} for name, is_folder in page if not is_folder],
            "prefixes": [name for name, is_folder in page if is_folder],
            **({"nextPageToken": str(end)} if end < len(found) else {}),
        }

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while not chunks or chunks[-1]:
            chunks.append(self.rfile.read(int(self.rfile.readline(), 16)))
            self.rfile.readline()
        return b"".join(chunks)

    def reply(self, status, content, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)


def _facts(stat):
    updated = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(stat.st_mtime))
    return {"size": str(stat.st_size), "generation": str(stat.st_mtime_ns), "updated": updated}


if __name__ == "__main__":
    server = Server(Path(sys.argv[1]), sys.argv[2])
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()  # Until the process that started it ends.
