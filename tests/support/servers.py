"""HTTP servers on the loopback interface that serve a directory, with injected faults."""

import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path


class WholeFileHandler(SimpleHTTPRequestHandler):
    """A handler that ignores the `Range` header."""

    def log_message(self, *_):
        self.server.requests.append(self.path)


class RangeHandler(WholeFileHandler):
    def do_GET(self):
        if "Range" not in self.headers:
            return super().do_GET()
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        content = Path(self.translate_path(self.path)).read_bytes()
        body = content[first : last + 1]
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {first}-{first + len(body) - 1}/{len(content)}")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return self.wfile.write(body)


class FlakyHandler(RangeHandler):
    """A handler that fails the first request and every 25th after it, cycling through `faults`."""

    faults = (500, 503, 429, "truncated", "disconnected")

    def do_GET(self):
        fault_index, remainder = divmod(next(self.server.request_counter), 25)
        if remainder:
            return super().do_GET()
        fault = self.faults[fault_index % len(self.faults)]
        self.server.faults.append(fault)
        if fault == "truncated":
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", 1000)
            self.end_headers()
            self.wfile.write(b"partial")
        elif fault != "disconnected":
            self.send_error(fault)
        return None


@contextmanager
def serve(handler, directory=None):
    """Yield a running server, with its `url`, the paths of its `requests`, and a `closing` event."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=directory), bind_and_activate=False)
    server.request_queue_size = 64
    server.server_bind()
    server.server_activate()
    server.url, server.closing = f"http://127.0.0.1:{server.server_port}", threading.Event()
    server.requests, server.faults, server.request_counter = [], [], count()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.closing.set()
        server.shutdown()
        server.server_close()
