"""Serves a folder on 127.0.0.1, with ranges, and goes wrong when told to."""

import contextlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

FAULTS = ("drop", "stall", "truncate", "corrupt", "busy")


class Server(ThreadingHTTPServer):
    """`fault(path)` may name one of `FAULTS`, or "whole" to ignore the range, or give a status."""

    request_queue_size = 256

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.fault, self.requests, self.sent, self.closing = lambda path: None, [], [], threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, unquote(urlsplit(self.path).path[1:])
        server.requests.append((name, self.headers))
        if not (server.folder / name).is_file():
            return self.send_error(404)
        fault, data = server.fault(name), (server.folder / name).read_bytes()
        if fault == "drop":
            return None
        if fault == "busy" or isinstance(fault, int):
            return self.send_error(503 if fault == "busy" else fault)
        asked = fault != "whole" and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        body = data[int(asked[1]) : int(asked[2]) + 1] if asked else data
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {asked[1]}-{int(asked[1]) + len(body) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        half = len(body) // 2
        if fault == "corrupt":
            body = body[:half] + bytes([body[half] ^ 0x80]) + body[half + 1 :]
        body = body[:half] if fault in ("stall", "truncate") else body
        server.sent.append(len(body))
        with contextlib.suppress(OSError):
            self.wfile.write(body)
        return fault == "stall" and server.closing.wait(60)

    def log_message(self, *arguments):
        pass
