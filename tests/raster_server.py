"""A loopback HTTP server of files, with range requests and injected failures.

It runs in its own process, because some GDAL calls make requests while they hold the interpreter lock.
"""

import json
import multiprocessing
import re
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

STALL_S = 60
TRUNCATED_FRACTION = 0.05


class RangeRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.server.directory / unquote(urlsplit(self.path).path).lstrip("/")
        with self.server.lock:
            failure = self.server.failures.get(self.server.request_count)
            self.server.request_count += 1
        if failure == "stall":
            time.sleep(STALL_S)
        elif isinstance(failure, int) or not path.is_file():
            self.record_request(0)
            self.send_error(failure or 404)
        else:
            with suppress(ConnectionError):
                self.send_range(path, TRUNCATED_FRACTION if failure == "truncate" else 1)

    def do_HEAD(self):
        self.do_GET()

    def send_range(self, path, sent_fraction):
        size = path.stat().st_size
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        start, stop = (int(match[1]), min(int(match[2]) + 1, size)) if match else (0, size)
        with path.open("rb") as stream:
            stream.seek(start)
            content = stream.read(int((stop - start) * sent_fraction) if self.command == "GET" else 0)
        self.record_request(len(content))
        self.send_response(206 if match else 200)
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("Content-Length", str(stop - start))
        if match:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.end_headers()
        self.wfile.write(content)

    def record_request(self, byte_count):
        record = {"path": self.path, "byte_count": byte_count, "authorization": self.headers.get("Authorization")}
        with self.server.lock, self.server.log_path.open("a") as stream:
            stream.write(json.dumps(record) + "\n")

    def log_message(self, *arguments):
        pass


@dataclass
class RasterServer:
    address: str
    log_path: Path

    def get_url(self, name):
        return f"http://{self.address}/{name}"

    def list_requests(self):
        return [json.loads(line) for line in self.log_path.read_text().splitlines()]

    def count_sent_bytes(self):
        return sum(request["byte_count"] for request in self.list_requests())


@contextmanager
def serve_directory(directory, failures=None):
    """Serve `directory`. `failures` maps the index of a request to a status code, "stall" or "truncate"."""
    with ThreadingHTTPServer(("127.0.0.1", 0), RangeRequestHandler) as server:
        server.directory = Path(directory).absolute()
        server.log_path = server.directory / ".requests"
        server.log_path.write_text("")
        server.failures = failures or {}
        server.request_count = 0
        server.lock = threading.Lock()
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield RasterServer(f"127.0.0.1:{server.server_port}", server.log_path)
        finally:
            process.kill()
            process.join()
