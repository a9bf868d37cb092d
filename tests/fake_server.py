"""Run a scripted OpenAI-compatible server, for faults that a real engine cannot be made to produce."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def make_delta_event(finish_reason=None, **fields):
    """Make a streamed chunk whose delta has `fields`."""
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]}


def make_answer_events(text, completion_tokens=1):
    """Make the chunks of a complete answer: `text`, the finish reason and the usage."""
    usage = {"prompt_tokens": 9, "completion_tokens": completion_tokens, "total_tokens": 9 + completion_tokens}
    return [make_delta_event(content=text), make_delta_event("stop"), {"choices": [], "usage": usage}]


class FakeServer(ThreadingHTTPServer):
    """A loopback server that responds as `start_fake_server` describes.

    Attributes:
        url: The base URL of its OpenAI API.
        request_bodies: The body of every POST request, in arrival order.
        disconnected_bodies: The bodies of the requests whose client disconnected before the end of the response.
    """

    request_queue_size = 256

    def __init__(self, script, metrics, port):
        super().__init__(("127.0.0.1", port), ScriptedHandler)
        self.script = script
        self.metrics = metrics
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.request_bodies = []
        self.disconnected_bodies = []


class ScriptedHandler(BaseHTTPRequestHandler):
    """Handles one request to a `FakeServer`."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.request_bodies.append(body)
        response = self.server.script(body)
        try:
            if isinstance(response, int):
                self._start_response(response, "text/plain")
                # The echoed credential lets tests check that error messages redact it.
                self.wfile.write(f"refused {self.headers['Authorization']}".encode())
            elif isinstance(response, dict):
                self._start_response(200, "application/json")
                self.wfile.write(json.dumps(response).encode())
            else:
                self._stream_events(response)
        except ConnectionError:
            self.server.disconnected_bodies.append(body)

    def do_GET(self):
        metrics = self.server.metrics
        self.send_response(200 if metrics else 404)
        self.end_headers()
        if metrics:
            self.wfile.write(metrics().encode())

    def log_message(self, *_):
        """Suppress the access log."""

    def _start_response(self, status_code, content_type):
        self.send_response(status_code)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def _stream_events(self, events):
        self._start_response(200, "text/event-stream")
        for event in events:
            if event is None:
                return
            if isinstance(event, float):
                time.sleep(event)
            else:
                self._send_event(json.dumps(event))
        self._send_event("[DONE]")

    def _send_event(self, data):
        self.wfile.write(f"data: {data}\n\n".encode())


class StaleConnectionHandler(ScriptedHandler):
    """Keeps a connection alive after its first stream, and closes it when a second request arrives."""

    protocol_version = "HTTP/1.1"
    has_responded = False

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.has_responded:
            self.close_connection = True
            return
        self.has_responded = True
        data = "".join(f"data: {json.dumps(event)}\n\n" for event in self.server.script(body)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.send_error(404)


@contextmanager
def start_stale_connection_server(connection_count):
    """Yield a server with `StaleConnectionHandler`, whose requests with `wait` respond once that many have arrived."""
    barrier = threading.Barrier(connection_count)

    def generate_events(body):
        if body.get("wait"):
            barrier.wait(timeout=20)
        return make_answer_events("hi")

    with start_fake_server(generate_events) as server:
        server.RequestHandlerClass = StaleConnectionHandler
        yield server


@contextmanager
def start_fake_server(script, metrics=None, port=0):
    """Run a `FakeServer` in a thread, and yield it.

    Args:
        script: Takes a POST body and returns an HTTP error status, a dict to send as JSON, or a list to stream. In
            the list, a float is a pause in seconds, None closes the connection, and anything else is an event.
        metrics: Returns the text of every GET response. Without it, GET returns 404.
        port: The port to listen on; a free one by default.
    """
    with FakeServer(script, metrics, port) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
