"""A server on loopback that stands in for Sentry's."""

import contextlib
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Events(list):
    def of(self, id):
        return [event for event in self if event.get("extra", {}).get("task_id") == id]


@contextlib.contextmanager
def sentry_server():
    """Yield the server's DSN, and a list of the events that reach it."""
    events = Events()

    class Ingest(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            _, *items = gzip.decompress(body).splitlines()
            for header, item in zip(items[::2], items[1::2], strict=True):
                if json.loads(header)["type"] == "event":
                    events.append(json.loads(item))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Ingest) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://key@127.0.0.1:{server.server_port}/1", events
        finally:
            server.shutdown()
