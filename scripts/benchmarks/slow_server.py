"""Serves a folder on loopback, with a delay before each answer. It prints its port.

python slow_server.py FOLDER SECONDS
"""

import re
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class Ranges(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # which keeps connections open, as an object store does
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        time.sleep(float(sys.argv[2]))
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        with open(Path(sys.argv[1], Path(self.path).name), "rb") as file:
            file.seek(first)
            body = file.read(last + 1 - first)
        self.send_response(206)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256  # the default of 5 drops connections that arrive together


if __name__ == "__main__":
    with Server(("127.0.0.1", 0), Ranges) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
