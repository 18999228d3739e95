"""A file server on loopback, with the delays and the faults of real ones."""

import re
import socket
import sys
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

STEP = 256 << 10


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def answer(self, status, body=b"", **headers):
        server = self.server
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if server.drops and len(body) > server.drop_after:
            server.drops -= 1
            body, self.close_connection = body[: server.drop_after], True
        began = time.perf_counter()
        for start in range(0, len(body), STEP):
            chunk = body[start : start + STEP]
            time.sleep(max(began + (start + len(chunk)) / server.rate - time.perf_counter(), 0))
            server.sent.append(len(chunk))
            self.wfile.write(chunk)

    def do_GET(self):
        server, name = self.server, unquote(urlsplit(self.path).path)[1:]
        server.requests.append((self.path, self.headers))
        time.sleep(server.latency)
        if server.statuses:
            return self.answer(server.statuses.pop())
        if name in server.redirects:
            return self.answer(302, Location=server.redirects[name])
        if name in server.files:
            return self.send_file(memoryview(server.files[name]))
        below = [other.removeprefix(name) for other in server.files if other.startswith(name)]
        if any(other.startswith("/") for other in below):
            return self.answer(301, Location=f"/{quote(name)}/")
        if not below or not f"/{name}".endswith("/"):
            return self.answer(404)
        links = {quote("".join(other.partition("/")[:2])) for other in below}
        page = "".join(f'<a href="{link}">a</a>' for link in [*links, "../", "?C=N", "/else/where"])
        return self.answer(200, page.encode(), Content_Type="text/html")

    do_HEAD = do_GET

    def send_file(self, data):
        server, headers = self.server, {}
        if server.has_versions:
            headers["ETag"] = f'"{id(data.obj)}-{zlib.crc32(data[:64])}"'
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not wanted or not server.has_ranges:
            return self.answer(200, data, **headers)
        start, stop = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
        if start >= len(data):
            return self.answer(416)
        stop = min(stop, start + server.longest_range)
        span = f"bytes {start}-{stop - 1}/{len(data)}"
        return self.answer(206, data[start:stop], Content_Range=span, **headers)


class Server(ThreadingHTTPServer):
    """Serves `files`, a dict of bytes by path, for the length of a `with` block."""

    request_queue_size = socket.SOMAXCONN
    has_ranges = has_versions = True
    longest_range = sys.maxsize
    drops, drop_after = 0, 0
    """So many connections are dropped, each after so many bytes of an answer."""

    def __init__(self, files, latency=0.0, rate=float("inf")):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.latency, self.rate = files, latency, rate
        self.redirects, self.statuses, self.requests, self.sent = {}, [], [], []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, *arguments):
        if not isinstance(sys.exception(), ConnectionError):  # clients may hang up
            super().handle_error(*arguments)

    def traffic(self):
        """Return the numbers of requests and of bytes since the last call."""
        counts = len(self.requests), sum(self.sent)
        self.requests, self.sent = [], []
        return counts


if __name__ == "__main__":  # FILE LATENCY RATE: serve until standard input is closed
    path = Path(sys.argv[1])
    with Server({path.name: path.read_bytes()}, *map(float, sys.argv[2:])) as running:
        print(running.url, flush=True)
        with suppress(KeyboardInterrupt):
            sys.stdin.read()
