"""Small claims, rosters and sources that the assignment tests build on."""

import asyncio
import contextlib
import sqlite3
import sys
import threading
import time
from collections import Counter
from datetime import date
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import polars as pl

from seriatim.assignment import Roster, assign

DAY = date(2026, 9, 4)
SERIATIM = [sys.executable, "-c", "from seriatim.cli import main; main()"]


def frame(rows, *columns):
    return (
        pl.DataFrame(rows, infer_schema_length=None)
        if rows
        else pl.DataFrame(schema=dict.fromkeys(columns, str))
    )


def claim(claim_id, **fields):
    return {"claim_id": claim_id, "loss_state": "TX", "reported_at": "2026-09-01 08:00"} | fields


def claims(count, prefix="C"):
    return [claim(f"{prefix}{number:04}") for number in range(count)]


def adjuster(adjuster_id, open_claims=0, capacity=100, **fields):
    return {"adjuster_id": adjuster_id, "open_claims": open_claims, "capacity": capacity} | fields


def roster(*adjusters, licenses=None, conflicts=(), leave=()):
    """An id alone is an idle adjuster. Without `licenses`, everyone is licensed in Texas."""
    rows = [adjuster(row) if isinstance(row, str) else row for row in adjusters]
    if licenses is None:
        licenses = [{"adjuster_id": row["adjuster_id"], "state": "TX"} for row in rows]
    return Roster(
        frame(rows, "adjuster_id", "open_claims", "capacity"),
        frame(licenses, "adjuster_id", "state"),
        frame([{"claim_id": c, "adjuster_id": a} for c, a in conflicts], "claim_id", "adjuster_id"),
        frame(leave, "adjuster_id", "starts"),
    )


def run(rows, source, ledger, **options):
    table = frame(rows, "claim_id", "loss_state", "reported_at")
    return assign(table, source, ledger, **{"on": DAY, "create_ledger": True, "retry_wait": 0.001} | options)


def outcomes(batch):
    return {id: owner or queue for id, owner, queue, _ in batch.decisions.iter_rows()}


def shares(batch):
    return Counter(outcomes(batch).values())


def rationales(batch):
    return set(batch.decisions["rationale"])


class Remote:
    """A roster behind async calls. A keyword replaces that look-up; `delay` says how long each call takes."""

    def __init__(self, facts, delay=lambda name, *claim: 0, **replacements):
        self.facts, self.delay, self.replacements = facts, delay, replacements
        self.calls, self.cancelled = Counter(), set()
        self.in_flight = self.most_in_flight = 0

    async def call(self, name, *claim):
        self.calls[name] += 1
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            await asyncio.sleep(self.delay(name, *claim))
            return self.replacements.get(name, getattr(self.facts, name))(*claim)
        except asyncio.CancelledError:
            self.cancelled.add(name)
            raise
        finally:
            self.in_flight -= 1

    async def skills(self):
        return await self.call("skills")

    async def workload(self):
        return await self.call("workload")

    async def licenses(self):
        return await self.call("licenses")

    async def conflicts(self, claim):
        return await self.call("conflicts", claim)


def write_roster(folder, capacity=5, conflicts=""):
    folder.mkdir(exist_ok=True)
    (folder / "adjusters.csv").write_text(
        f"adjuster_id,open_claims,capacity\na,0,{capacity}\nb,0,{capacity}\n"
    )
    (folder / "licenses.csv").write_text("adjuster_id,state\na,TX\nb,TX\n")
    (folder / "conflicts.csv").write_text(f"claim_id,adjuster_id\n{conflicts}")
    return folder


def eventually(condition, pause=0.02):
    """Return the first true result of `condition`, which gets two minutes."""
    for _ in range(round(120 / pause)):
        if result := condition():
            return result
        time.sleep(pause)
    raise AssertionError("it never happened")


def raising(error):
    def look_up(*claim):
        raise error

    return look_up


@contextlib.contextmanager
def serving(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


@contextlib.contextmanager
def scripted(answer):
    """A loopback server whose `answer(request, body)` gives (status, content, headers). Yields its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, content, headers = answer(self, self.rfile.read(int(self.headers["Content-Length"] or 0)))
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for name, value in ({"Content-Length": len(content)} | headers).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        yield f"http://127.0.0.1:{server.server_port}"


def sql(ledger, statement, *values):
    with contextlib.closing(sqlite3.connect(ledger)) as database, database:
        return database.execute(statement, values).fetchall()


def tamper(ledger, statement, *values):
    """As someone who owns the file can: first without the triggers."""
    for (trigger,) in sql(ledger, "SELECT name FROM sqlite_master WHERE type = 'trigger'"):
        sql(ledger, f"DROP TRIGGER {trigger}")
    sql(ledger, statement, *values)
