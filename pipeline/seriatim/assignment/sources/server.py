"""A reference server of the services' JSON contract, for trying things out. It listens on loopback only."""

import contextlib
import hmac
import json
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from seriatim.assignment.claim import Claim
from seriatim.assignment.sources.roster import Roster
from seriatim.errors import InputError

MOST_BYTES = 2**20


class ReferenceServer(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, roster: Roster, token: str, port: int = 0, delay: float = 0) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(f"Cannot listen on port {port}: {error.strerror}. Choose another.") from None
        self.roster, self.token, self.delay = roster, token.strip(), delay
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.calls = self.in_flight = self.most_in_flight = 0
        self._counting = threading.Lock()
        self._replies = {
            f"/{lookup.__name__}": lookup().model_dump_json()
            for lookup in (roster.skills, roster.workload, roster.licenses)
        }

    def answer(self, method: str, path: str, body: bytes) -> tuple[int, str]:
        if (method, path) == ("GET", "/stats"):
            return 200, json.dumps({"calls": self.calls, "most_in_flight": self.most_in_flight})
        with self._counted():
            time.sleep(self.delay)
            if method == "GET" and path in self._replies:
                return 200, self._replies[path]
            if (method, path) != ("POST", "/conflicts"):
                return 404, '{"error": "no such look-up"}'
            try:
                found = self.roster.conflicts(Claim.from_json(body.decode()))
            except (ValueError, TypeError, KeyError):
                return 400, '{"error": "the body must be a claim"}'
            lists = {"clear": list(found.clear - found.conflicted), "conflicted": list(found.conflicted)}
            return 200, json.dumps({"claim_id": found.claim_id, **lists})

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        with self._counting:
            self.calls += 1
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            yield
        finally:
            with self._counting:
                self.in_flight -= 1


class _Handler(BaseHTTPRequestHandler):
    server: ReferenceServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a router hangs up on a call that it cancels
            super().handle()

    def do_GET(self) -> None:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or int(length) > MOST_BYTES:
            self.send_error(413)
            return
        body = self.rfile.read(int(length))
        offered = self.headers.get("Authorization", "")
        if hmac.compare_digest(offered.encode(), f"Bearer {self.server.token}".encode()):
            status, reply = self.server.answer(self.command, self.path, body)
        else:
            status, reply = 401, '{"error": "a bearer token is required"}'
        content = reply.encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Thousands of calls a minute are counted at /stats, not printed."""
