"""A web server on the loopback address that counts what it sends, and misbehaves on request."""

import contextlib
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

PAGE = (200, b"<!doctype html><title>Down for maintenance</title>")
"""The arguments of `Exchange.answer` for a server that has nothing better to say."""


@dataclass
class Exchange:
    path: str
    query: str
    asked: dict  # the request's headers
    status: int = 404
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    cut: int | None = None  # hang up after this many bytes of the body

    def answer(self, status, body=b"", **headers):
        self.status, self.body, self.headers = status, body, headers


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        path, _, query = self.path.partition("?")
        exchange = Exchange(unquote(path), query, dict(self.headers))
        self.server.serve(exchange)
        self.server.meddle(exchange)
        self.server.log.append(exchange)
        self.send_response(exchange.status)
        for name, value in ({"Content-Length": len(exchange.body)} | exchange.headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(exchange.body[: exchange.cut])
        self.close_connection = exchange.cut is not None

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.log, self.ranges, self.version = {}, [], True, 1
        self.meddle = lambda exchange: None

    def add(self, prefix, folder):
        self.files |= {
            f"{prefix}/{path.name}": path.read_bytes()
            for path in folder.iterdir()
            if path.is_file()
        }
        return self.url + prefix

    def serve(self, exchange):
        if (content := self.files.get(exchange.path)) is None:
            return
        exchange.answer(200, content, ETag=self.version and f'"{self.version}"')
        if self.ranges and (
            match := re.fullmatch(r"bytes=(\d+)-(\d+)", exchange.asked.get("Range", ""))
        ):
            start, stop = int(match[1]), min(int(match[2]) + 1, len(content))
            exchange.status, exchange.body = 206 if start < stop else 416, content[start:stop]
            exchange.headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"

    @property
    def sent(self):
        return sum(len(exchange.body) for exchange in self.log)

    def handle_error(self, *_):
        """A client hangs up on an answer that it cannot use."""


@contextlib.contextmanager
def serving():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
