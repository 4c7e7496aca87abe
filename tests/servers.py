"""Servers on loopback for tests and benchmarks: HTTP with seeded faults, and moto's S3.

Import the `s3_server` and `bucket` fixtures into a test module to use them.
"""

import hashlib
import os
import random
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.request
import uuid
from collections import Counter
from contextlib import contextmanager, suppress
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pytest

TRANSIENT = ("503", "stall", "stall_body", "short", "reset")


class Request(NamedTuple):
    method: str
    target: str
    headers: Message  # any case finds a name
    fault: str | None


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        site = self.server.site
        fault = site.note(self)
        time.sleep(site.latency)
        if fault and fault.isdigit():
            self.answer(int(fault))
        elif fault == "stall":
            self.stall()
        elif fault == "reset":
            self.close_connection = True
        else:
            site.route(self, fault)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD" and body:
            self.server.site.count(len(body))
            self.wfile.write(body)

    def stall(self):
        """Say nothing until the client hangs up."""
        self.close_connection = True
        self.rfile.read(1)

    def send_file(self, path, fault):
        site = self.server.site
        if not path.is_file():
            return self.answer(404)
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            size, headers = status.st_size, {}
            if site.validators:
                identity = f"{status.st_ino} {status.st_mtime_ns} {size}".encode()
                headers["ETag"] = f'"{hashlib.sha256(identity).hexdigest()[:16]}"'
                headers["Last-Modified"] = formatdate(status.st_mtime, usegmt=True)
            code, start, stop = 200, 0, size
            asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
            if asked and site.ranges and fault != "ignore_range":
                code, start, stop = 206, int(asked[1]), min(size, int(asked[2] or size) + 1)
                if start >= size:
                    return self.answer(416, headers={"Content-Range": f"bytes */{size}"})
                if fault == "wrong_range":
                    start, stop = (start - 1, stop - 1) if start else (1, stop)
                if fault == "less":
                    stop = (start + stop + 1) // 2
                headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
            if not (fault or site.tls) and self.command == "GET" and stop > start:
                # With little CPU, since a benchmark's client shares the cores.
                self.answer(code, headers=headers | {"Content-Length": stop - start})
                site.count(stop - start)
                return self.connection.sendfile(file, start, stop - start)
            body = os.pread(file.fileno(), stop - start, start)
        if fault in ("short", "stall_body"):
            headers["Content-Length"] = len(body)
        if fault == "no_length":
            headers["Content-Length"] = None
        if fault in ("short", "stall_body", "short_honest") and (
            code == 206 or fault != "short_honest"
        ):
            body = body[: len(body) // 2]
        self.answer(code, body, headers)
        if fault == "stall_body" and self.command != "HEAD":
            self.stall()
        if fault in ("short", "no_length"):
            self.close_connection = True


class _Listener(ThreadingHTTPServer):
    request_queue_size = 512
    daemon_threads = True

    def process_request(self, request, address):
        thread = threading.Thread(
            target=self.process_request_thread, args=(request, address), name="test-server"
        )
        thread.daemon = True
        self.connections = [pair for pair in self.connections if pair[1].is_alive()]
        self.connections.append((request, thread))
        thread.start()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):  # clients hang up all the time
            super().handle_error(request, address)


class HttpServer:
    """Serves a folder: `with HttpServer(folder) as server: server.url + "/name"`.

    A share `failing` of the requests meets one of `faults`, drawn with `seed`. Faults put in the
    list `script` come first. A fault is a status such as "503" or "403", or:

    - "stall", "stall_body": silence before the headers, or halfway through the body
    - "reset": the connection is closed with no answer
    - "short", "short_honest": half the body, with the whole one's Content-Length or with its own
    - "less": half the range, and the headers say so
    - "ignore_range", "wrong_range", "no_length"

    All settings may be changed while it runs. It keeps `requests`, `bytes_sent` and `met`, the
    faults by kind. Its threads are all named "test-server".
    """

    def __init__(
        self,
        folder,
        *,
        latency=0.0,
        failing=0.0,
        faults=TRANSIENT,
        seed=0,
        ranges=True,
        validators=True,
        tls=None,
    ):
        self.folder = Path(folder)
        self.latency, self.failing, self.faults = latency, failing, faults
        self.ranges, self.validators, self.tls = ranges, validators, tls
        self.script = []
        self._random = random.Random(seed)
        self._lock = threading.Lock()
        self.reset_counts()
        self._listener = _Listener(("127.0.0.1", 0), Handler)
        self._listener.site, self._listener.connections = self, []
        if tls:
            self._listener.socket = tls.wrap_socket(self._listener.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._listener.server_port}"
        self._thread = threading.Thread(
            target=self._listener.serve_forever, args=(0.01,), name="test-server", daemon=True
        )

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown()
        self._listener.server_close()
        for connection, thread in self._listener.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            thread.join(5)
        self._thread.join()

    def reset_counts(self):
        self.requests, self.bytes_sent, self.met = [], 0, Counter()

    def route(self, handler, fault):
        """Override this to imitate a service."""
        path = self.folder / unquote(urlsplit(handler.path).path).lstrip("/")
        if ".." in path.parts:
            return handler.answer(403)
        handler.send_file(path, fault)

    def note(self, handler):
        with self._lock:
            fault = None
            if self.script:
                fault = self.script.pop(0)
            elif self._random.random() < self.failing:
                fault = self._random.choice(self.faults)
            if fault:
                self.met[fault] += 1
            self.requests.append(Request(handler.command, handler.path, handler.headers, fault))
            return fault

    def count(self, sent):
        with self._lock:
            self.bytes_sent += sent


@contextmanager
def _child_server(program, *arguments):
    """Run a program that prints its URL and serves until its input closes."""
    with subprocess.Popen(
        [sys.executable, "-c", program, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=Path(__file__).parent.parent,
        text=True,
    ) as process:
        try:
            url = process.stdout.readline().strip()
            if not url:
                raise RuntimeError("the server did not start")
            yield url
        finally:
            process.kill()


_HTTP = """
import ast, sys
from tests.servers import HttpServer
with HttpServer(sys.argv[1], **ast.literal_eval(sys.argv[2])) as server:
    print(server.url, flush=True)
    sys.stdin.read()
"""

_MOTO = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(f"http://127.0.0.1:{server.get_host_and_port()[1]}", flush=True)
sys.stdin.read()
"""


def http_process(folder, **settings):
    """An `HttpServer` in a process of its own, so that its CPU time, threads and descriptors
    aren't ours: `with http_process(folder, latency=0.05) as url`."""
    return _child_server(_HTTP, folder, settings)


class S3Server(NamedTuple):
    endpoint: str

    @property
    def options(self):
        """The `storage_options` that reach it."""
        return {"endpoint_url": self.endpoint, "key": "testing", "secret": "dummy-secret"}

    def client(self, service="s3"):
        import boto3

        return boto3.client(
            service,
            endpoint_url=self.endpoint,
            aws_access_key_id="testing",
            aws_secret_access_key="dummy-secret",
            region_name="us-east-1",
        )

    def upload(self, folder, url):
        """Copy a folder's files to `s3://bucket/prefix`."""
        name, _, prefix = url.removeprefix("s3://").partition("/")
        client = self.client()
        for path in Path(folder).rglob("*"):
            if path.is_file():
                key = f"{prefix}/{path.relative_to(folder)}".lstrip("/")
                client.put_object(Bucket=name, Key=key, Body=path.read_bytes())
        client.close()

    @contextmanager
    def checking_signatures(self):
        """Inside, only the keys of users made through its IAM service are accepted."""
        reset = f"{self.endpoint}/moto-api/reset-auth"
        plain = {"Content-Type": "text/plain"}
        urllib.request.urlopen(urllib.request.Request(reset, b"0", plain)).close()
        try:
            yield
        finally:
            urllib.request.urlopen(urllib.request.Request(reset, b"inf", plain)).close()


@pytest.fixture(scope="module")
def s3_server():
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        with _child_server(_MOTO) as endpoint:
            yield S3Server(endpoint)


@pytest.fixture
def bucket(s3_server):
    """The `s3://` URL of a new, empty bucket."""
    name = f"test-{uuid.uuid4().hex[:12]}"
    client = s3_server.client()
    client.create_bucket(Bucket=name)
    client.close()
    return f"s3://{name}"
