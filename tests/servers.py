"""Servers on loopback for the tests of URLs: a real S3 store, and a web server."""

import contextlib
import dataclasses
import http.server
import importlib.util
import itertools
import json
import os
import pathlib
import re
import select
import shutil
import socket
import socketserver
import subprocess
import threading
import time
import urllib.parse

import pytest

HOST, ACCESS_KEY, SECRET_KEY = "127.0.0.1", "test-access", "test-secret"
_buckets = itertools.count()


@contextlib.contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class Line(socketserver.ThreadingTCPServer):
    """Relays connections to a port, counts the bytes, and can be cut."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__((HOST, 0), _Relay)
        self.port, self.endpoint = port, f"http://{HOST}:{self.server_address[1]}"
        self.uploaded = self.downloaded = 0
        self.mend()

    def cut_after(self, count):
        """Drop every connection once `count` more bytes have passed, in either direction."""
        self.limit = self.uploaded + self.downloaded + count

    def cut_at(self, pattern):
        """Drop every connection from the first request on that `pattern` is found in."""
        self.pattern = re.compile(pattern)

    def mend(self):
        self.limit, self.pattern = float("inf"), None


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        line, client = self.server, self.request
        with contextlib.suppress(OSError), socket.create_connection((HOST, line.port)) as store:
            for end in (client, store):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while True:
                sender = select.select([client, store], [], [])[0][0]
                data = sender.recv(2**14)
                if sender is client and line.pattern and line.pattern.search(data):
                    line.limit = 0
                if not data or line.uploaded + line.downloaded + len(data) > line.limit:
                    line.limit = 0 if data else line.limit
                    return
                if sender is client:
                    line.uploaded += len(data)
                else:
                    line.downloaded += len(data)
                (store if sender is client else client).sendall(data)


def s3_options(endpoint):
    return {
        "endpoint_url": endpoint,
        "key": ACCESS_KEY,
        "secret": SECRET_KEY,
        "config_kwargs": {"retries": {"total_max_attempts": 1}},
    }


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    """SeaweedFS: the program that BRIDGE_WEED names, or `weed` on the PATH."""
    weed = os.environ.get("BRIDGE_WEED") or shutil.which("weed")
    if not weed:
        pytest.skip("needs SeaweedFS; see docs/contributing.md")
    if not importlib.util.find_spec("s3fs"):
        pytest.fail('SeaweedFS is there, but not its client: pip install ".[s3]"')
    folder = tmp_path_factory.mktemp("s3")
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = itertools.product(("s3", "master", "volume", "filer"), ("port", "port.grpc"))
    ports = dict(zip(map(".".join, parts), free_ports(8), strict=True))
    command = [
        weed,
        "server",
        f"-dir={folder}",
        f"-ip={HOST}",
        f"-ip.bind={HOST}",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=256",
        "-volume.max=1000",
        "-s3",
        f"-s3.config={folder / 's3.json'}",
        "-s3.port.iceberg=0",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env={})
    try:
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(OSError), socket.create_connection((HOST, ports["s3.port"])):
                break
            if process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"SeaweedFS did not start:\n{(folder / 'log').read_text()[-2000:]}")
            time.sleep(0.2)
        yield ports["s3.port"]
    finally:
        process.kill()
        process.wait()


@dataclasses.dataclass
class Bucket:
    """bridge reaches `url` through `line`. `files` is a client that goes around it."""

    url: str
    line: Line
    files: object

    def contents(self):
        """Every object's bytes, by its key in the bucket."""
        self.files.invalidate_cache()
        return {
            key.partition("/")[2]: self.files.cat_file(key) for key in self.files.find(self.url)
        }


def _wait_until_writable(files, bucket):
    """SeaweedFS takes connections before it has made room for a bucket's data."""
    for _ in range(20):
        with contextlib.suppress(OSError):
            files.pipe_file(f"{bucket}/first", bytes(2**16))
            return files.rm_file(f"{bucket}/first")
        time.sleep(1)
    pytest.fail("SeaweedFS takes no data")


@pytest.fixture
def s3(s3_port, monkeypatch):
    """An empty bucket. No client of this process, or of one it starts, can reach another store."""
    import fsspec
    import s3fs

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    with serving(Line(s3_port)) as line:
        environment = {
            "AWS_ENDPOINT_URL": line.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "FSSPEC_S3": json.dumps(s3_options(line.endpoint)),
            "TENSORSTORE_S3_ENDPOINT": line.endpoint,
            "no_proxy": HOST,
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(fsspec.config.conf, "s3", s3_options(line.endpoint))
        monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)  # A cut line stays cut.
        files = s3fs.S3FileSystem(**s3_options(f"http://{HOST}:{s3_port}"))
        files.mkdir(name := f"bucket-{next(_buckets)}")
        _wait_until_writable(files, name)
        yield Bucket(f"s3://{name}", line, files)


class _Files(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        site, url = self.server, urllib.parse.urlsplit(self.path)
        site.requests += 1
        file = site.folder / urllib.parse.unquote(url.path).lstrip("/")
        if url.query != site.query or not file.is_file():
            return self.send_error(404 if url.query == site.query else 403)
        status = file.stat()
        start, stop = 0, status.st_size
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if span and site.has_ranges:
            start, stop = int(span[1]), min(int(span[2] or stop) + 1, stop)
            if start >= stop:
                return self.send_error(416)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{status.st_size}")
        else:
            self.send_response(200)
        self.send_header("ETag", f'"{status.st_ino}-{status.st_mtime_ns}"')
        self.send_header("Content-Length", str(stop - start))
        self.end_headers()
        with open(file, "rb") as opened:
            opened.seek(start)
            self.wfile.write(opened.read(stop - start))

    def log_message(self, *args):
        pass


class Site(http.server.ThreadingHTTPServer):
    """Serves `folder` at `url`, through `line`, to requests that have `query`."""

    def __init__(self, folder: pathlib.Path):
        super().__init__((HOST, 0), _Files)
        self.folder, self.has_ranges, self.query, self.requests = folder, True, "", 0

    def handle_error(self, request, client_address):
        """A client may hang up, and a line be cut."""


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", HOST)
    (folder := tmp_path / "site").mkdir()
    with serving(Site(folder)) as site, serving(Line(site.server_address[1])) as line:
        site.line, site.url = line, line.endpoint
        yield site
