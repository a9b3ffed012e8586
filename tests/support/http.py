"""A small HTTP server on loopback."""

import contextlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        server.before_answering()
        file = server.folder / self.path.partition("?")[0].lstrip("/")
        status = server.failures.pop() if server.failures else 200 if file.exists() else 404
        if status == "hang":
            server.ending.wait()
            return
        body = file.read_bytes() if status == 200 else b""
        if body and (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            body = body[int(span[1]) : int(span[2]) + 1]
            status = 206 if body else 416
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextlib.contextmanager
def serving(folder):
    """The statuses in the server's ``failures`` answer the next requests, from the last to the first."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.folder, server.requests, server.failures, server.ending = folder, [], [], threading.Event()
        server.url, server.before_answering = f"http://127.0.0.1:{server.server_port}", lambda: None
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.ending.set()
            server.shutdown()
