"""Stand-ins for a carrier's systems: a synthetic hurricane and roster, and a server of the four services."""

import contextlib
import hmac
import threading
import time
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from random import Random
from typing import Any

import polars as pl
from pydantic_core import to_json

from seriatim.assignment.facts import Claim, ConflictsReply
from seriatim.assignment.roster import Roster
from seriatim.errors import InputError
from seriatim.io.writing import Output

DAY = date(2026, 9, 4)
_EVENT = "CAT-2026-41"
# Nobody is licensed in Puerto Rico, so its claims are queued.
_PERCENT_OF_LOSSES = {"LA": 50, "MS": 20, "TX": 12, "AL": 8, "FL": 6, "TN": 3, "PR": 1}
_LEAVE: dict[str, object] = {"starts": DAY - timedelta(3), "ends": DAY + timedelta(7)}
_SKILL_SHARES = {"wind": 0.9, "flood": 0.6, "commercial": 0.3, "roof": 0.4, "spanish": 0.2}
_SETTINGS = """\
# This invented carrier needs no licence in these states. Your compliance staff must confirm the real list.
exempt_states = [{ state = "TN", starts = 2026-01-01, citation = "an example, not legal advice" }]
"""
_MAX_REQUEST_BYTES = 2**20


def write_example(folder: Path, claims: int = 600, adjusters: int = 25, seed: int = 1) -> None:
    """Write `claims.csv` and `roster/` in a new folder. The roster has room for nearly every claim."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is not an empty folder. Name a new one.")
    random = Random(seed)
    staff = [f"A{number:04}" for number in range(1, adjusters + 1)]
    claim_ids = [f"C{number:06}" for number in range(1, claims + 1)]
    tables: dict[str, list[dict[str, object]]] = {
        "claims": [_claim(random, id) for id in claim_ids],
        "roster/adjusters": [_adjuster(random, id, claims / adjusters) for id in staff],
        "roster/licenses": [row for id in staff for row in _licenses(random, id)],
        "roster/conflicts": [{"claim_id": id, "adjuster_id": random.choice(staff)} for id in claim_ids[::20]],
        "roster/leave": [{"adjuster_id": id} | _LEAVE for id in staff[::25]],
    }
    _write(folder / "roster/settings.toml", _SETTINGS)
    for name, rows in tables.items():
        frame = pl.DataFrame(rows, infer_schema_length=None)
        _write(folder / f"{name}.csv", frame.write_csv(datetime_format="%Y-%m-%d %H:%M"))


def _write(path: Path, text: str) -> None:
    Output(path, "new example", signature=lambda _: False).write(lambda stream: stream.write(text.encode()))


def _claim(random: Random, claim_id: str) -> dict[str, object]:
    estimate = round(random.lognormvariate(10.2, 1.1), 2)
    peril = random.choice(["wind", "wind", "flood"])
    return {
        "claim_id": claim_id,
        "loss_state": random.choices(list(_PERCENT_OF_LOSSES), list(_PERCENT_OF_LOSSES.values()))[0],
        "reported_at": datetime(2026, 9, 1) + timedelta(minutes=random.randrange(3 * 24 * 60)),
        "severity": 1 + (estimate > 25_000) + (estimate > 100_000),
        "estimate": estimate,
        "required_skills": f"{peril}|commercial" if random.random() < 0.08 else peril,
        "preferred_skills": random.choice([None, None, "roof", "spanish", "roof|spanish"]),
        "catastrophe": _EVENT if random.random() < 0.9 else None,
    }


def _adjuster(random: Random, adjuster_id: str, fair_share: float) -> dict[str, object]:
    open_claims = random.randrange(20)
    return {
        "adjuster_id": adjuster_id,
        "open_claims": open_claims,
        "capacity": open_claims + round(fair_share * random.uniform(0.7, 1.4)),
        "skills": "|".join(name for name, p in _SKILL_SHARES.items() if random.random() < p) or "wind",
        "authority": random.choice([50_000, 100_000, 250_000, 1_000_000]),
    }


def _licenses(random: Random, id: str) -> Iterator[dict[str, object]]:
    for state in random.sample(["LA", "MS", "TX", "AL", "FL"], 3):
        yield {"adjuster_id": id, "state": state, "expires": DAY + timedelta(random.randrange(-40, 700))}
    if random.random() < 0.4:
        yield {"adjuster_id": id, "state": "LA", "expires": DAY + timedelta(90), "catastrophe": _EVENT}


class ReferenceServer(ThreadingHTTPServer):
    """This server answers the four look-ups from a roster, on loopback only, and counts its calls."""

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
        lookups = roster.skills, roster.workload, roster.licenses
        self._replies = {f"/{lookup.__name__}": to_json(lookup()) for lookup in lookups}

    def answer(self, method: str, path: str, body: bytes) -> tuple[int, bytes]:
        if (method, path) == ("GET", "/stats"):
            return 200, to_json({"calls": self.calls, "most_in_flight": self.most_in_flight})
        with self._counting:
            self.calls += 1
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        time.sleep(self.delay)
        with self._counting:
            self.in_flight -= 1

        if method == "GET" and path in self._replies:
            return 200, self._replies[path]
        if (method, path) != ("POST", "/conflicts"):
            return 404, b'{"error": "no such look-up"}'
        try:
            found = ConflictsReply.model_validate(self.roster.conflicts(Claim.from_json(body)))
        except (ValueError, TypeError, KeyError):
            return 400, b'{"error": "the body must be a claim"}'
        return 200, to_json(dict(found) | {"clear": found.clear - found.conflicted})


class _Handler(BaseHTTPRequestHandler):
    server: ReferenceServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a client hangs up on a call that it cancels
            super().handle()

    def do_GET(self) -> None:
        length = self.headers.get("Content-Length", "0")
        if not length.isdecimal() or int(length) > _MAX_REQUEST_BYTES:
            self.send_error(413)
            return
        body = self.rfile.read(int(length))
        offered = self.headers.get("Authorization", "")
        if hmac.compare_digest(offered.encode(), f"Bearer {self.server.token}".encode()):
            status, reply = self.server.answer(self.command, self.path, body)
        else:
            status, reply = 401, b'{"error": "a bearer token is required"}'
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Print nothing, since there may be thousands of calls a minute. `/stats` counts them."""
