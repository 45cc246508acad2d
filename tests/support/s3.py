"""S3 servers on loopback, and a proxy before them that counts bytes, checks the key and fails on request."""

import collections
import contextlib
import http.client
import http.server
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

KEY, SECRET = "testing", "a-secret-that-no-message-shows"


def environment(endpoint="http://127.0.0.1:9"):
    """With these, S3's client finds dummy keys, and looks nowhere but on loopback."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
    }


@contextlib.contextmanager
def client(endpoint, **variables):
    """Point this process at a server, and yield a file system of the test's own."""
    import s3fs

    with mock.patch.dict(os.environ, environment(endpoint) | variables):
        s3fs.S3FileSystem.clear_instance_cache()
        yield s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)


def new_bucket(endpoint):
    with client(endpoint) as system:
        system.mkdir(name := f"b{secrets.token_hex(4)}")
    return f"s3://{name}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def _serving(command, port, is_ready=lambda: True):
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 90
        while True:
            assert process.poll() is None and time.monotonic() < deadline, "the server has not started"
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)) and is_ready():
                    break
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


def moto():
    port = free_port()
    return _serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], port)


@contextlib.contextmanager
def seaweedfs(program):
    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    user = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }

    def takes_files():
        with contextlib.suppress(OSError), client(f"http://127.0.0.1:{ports['s3.port']}") as system:
            system.makedirs("first", exist_ok=True)
            system.pipe("first/file", b"x" * 10_000)
            return True

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "users.json").write_text(json.dumps({"identities": [user]}))
        command = [program, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
        command += [f"-s3.config={folder}/users.json", "-volume.max=200", "-master.volumeSizeLimitMB=1024"]
        command += ["-master.telemetry=false", *(f"-{name}={port}" for name, port in ports.items())]
        with _serving(command, ports["s3.port"], takes_files) as endpoint:
            yield endpoint


class Proxy(http.server.ThreadingHTTPServer):
    """`fault(number, method, path)` may give a status, "drop" before the request, or "cut" in the answer."""

    daemon_threads = True

    def __init__(self, target, fault=lambda *_: None):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.target, self.fault = target.removeprefix("http://"), fault
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.num_faults = [], 0
        self.bytes = collections.Counter()  # by method and file
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Forwarder(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.requests.append((self.command, self.path))
        fault = proxy.fault(len(proxy.requests), self.command, self.path)
        proxy.num_faults += fault is not None
        if f"Credential={KEY}/" not in self.headers.get("Authorization", ""):
            fault = 403
        if fault == "drop":
            self.close_connection = True
            return
        if isinstance(fault, int):
            code = {403: "InvalidAccessKeyId", 500: "InternalError", 503: "SlowDown"}[fault]
            status, answer = fault, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            headers = [("Content-Length", len(answer))]
        else:
            with contextlib.closing(http.client.HTTPConnection(proxy.target)) as server:
                server.request(
                    self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"}
                )
                response = server.getresponse()
                status, headers, answer = response.status, response.getheaders(), response.read()
            proxy.bytes[self.command, self.path.partition("?")[0].rpartition("/")[2]] += len(body) + len(
                answer
            )
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer[: len(answer) // 2] if fault == "cut" else answer)
        self.close_connection |= fault == "cut"

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = forward

    def log_message(self, *_):
        """Say nothing."""
