"""Real Dask processes, an S3 server that can fail, and a small block, all on loopback."""

import contextlib
import json
import logging
import os
import subprocess
import sys
import threading
import time
from datetime import date

import numpy as np
import polars as pl
import pytest
from distributed import LocalCluster

from cluster.forking import Forked
from support import SERIATIM, flat_table, random_scenarios

FULL = os.environ.get("SERIATIM_FAULTS") == "full"
full_only = pytest.mark.skipif(not FULL, reason="part of the full fault suite: set SERIATIM_FAULTS=full")

WITHOUT_SERIATIM = "import sys; sys.modules['seriatim'] = None"
KEY, SECRET = "dummy-access-key", "dummy-secret-key"
ROWS, CHUNK_ROWS, CHUNKS = 120, 10, 12
SETTINGS = """
valuation_date = 2026-12-31
inforce = "{inforce}"
scenarios.path = "{scenarios}"
mortality_tables.table = "table.csv"

[plans.annuity]
product = "variable_annuity"
mortality_table = "table"
term_years = 5
lapse_rate = 0.05
account_fee = 0.01
gmab = true
fund = "us"
"""


def write_block(folder, rows=ROWS, inforce="inforce.parquet", scenarios="scenarios.parquet"):
    """Gives the path of its valuation.toml."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(7)
    policies = {
        "policy_id": [f"P{row}" for row in range(rows)],
        "issue_date": date(2025, 6, 1),
        "issue_age": random.integers(40, 70, rows),
        "face_amount": random.uniform(1e4, 1e5, rows),
        "account_value": random.uniform(1e4, 1e5, rows),
    }
    pl.DataFrame(policies).write_parquet(folder / "inforce.parquet")
    random_scenarios(20, 60).write_parquet(folder / "scenarios.parquet")
    flat_table(0.01).write_csv(folder / "table.csv")
    (folder / "valuation.toml").write_text(SETTINGS.format(inforce=inforce, scenarios=scenarios))
    return folder / "valuation.toml"


def change_policy(valuation, row):
    inforce = valuation.with_name("inforce.parquet")
    policies = pl.read_parquet(inforce.read_bytes())
    policies[row, "face_amount"] += 0.01
    policies.write_parquet(draft := inforce.with_suffix(".new"))
    draft.replace(inforce)


def flip_a_bit(path, at=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 1
    path.write_bytes(content)


def fill(disk):
    with pytest.raises(OSError, match="No space"), (disk / "ballast").open("ab", 0) as ballast:
        while ballast.write(bytes(4096)):
            pass


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def until(condition, seconds=120):
    give_up = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.02)
    return found


class Events(logging.Handler):
    """This process's events, and something to do at one of them."""

    def __init__(self):
        super().__init__()
        self.records, self._triggers = [], []

    def emit(self, record):
        self.records.append(record)
        for event, count, action in self._triggers:
            if record.msg == event and len(self.named(event)) == count:
                action()

    def at(self, event, count, action):
        self._triggers.append((event, len(self.named(event)) + count, action))

    def named(self, event):
        return [record for record in self.records if record.msg == event]

    @property
    def warnings(self):
        return "\n".join(record.msg for record in self.records if record.levelno == logging.WARNING)


class Command:
    """`seriatim value` in a process of its own, with its events read as they come."""

    def __init__(self, process):
        self.process, self.lines = process, []
        self._reader = threading.Thread(target=lambda: [*map(self.lines.append, process.stderr)], daemon=True)
        self._reader.start()

    @property
    def is_running(self):
        return self._reader.is_alive()

    def named(self, event):
        return [json.loads(line) for line in self.lines if f'"event": "{event}"' in line]

    def reach(self, event, count=1):
        until(lambda: not self.is_running or len(self.named(event)) >= count)
        assert len(self.named(event)) >= count, self.lines

    def end(self):
        """Its status, and its errors and warnings, other than those about a try or a worker."""
        status = self.process.wait(600)
        self._reader.join()
        events = [json.loads(line) for line in self.lines]
        assert len({event["run_id"] for event in events}) <= 1
        said = (each for each in events if each["level"] != "info" and not each.keys() & {"tries", "worker"})
        return status, "\n".join(event["event"] for event in said)


class Processes(contextlib.ExitStack):
    """Each is killed on the way out. `inside` is a command to run it under, such as `ip netns exec`."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.address, self.forks = folder, None, False

    def start(self, *command, inside=(), env=None, stderr=None):
        command, env = list(map(str, command)), os.environ | {"TMPDIR": str(self.folder)} | (env or {})
        with (self.folder / "processes.log").open("a") as log:
            if self.forks:
                process = Forked(command[2:], env, log.name, bool(stderr))
            else:
                process = subprocess.Popen(
                    [*inside, *command], env=env, stdout=log, stderr=stderr or log, text=True
                )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def scheduler(self, *options, host="127.0.0.1", **where):
        """It has none of our code, as a scheduler needs none."""
        contact = self.folder / "scheduler.json"
        contact.unlink(missing_ok=True)
        options += ("--port", 0, "--scheduler-file", contact, "--preload", WITHOUT_SERIATIM)
        process = self._dask("scheduler", host, *options, **where)
        until(lambda: contact.exists() and contact.read_text().endswith("}"))
        self.address = json.loads(contact.read_text())["address"]
        return process

    def worker(self, *options, threads=1, host="127.0.0.1", nanny=False, **where):
        return self._dask(
            "worker",
            host,
            self.address,
            "--nanny" if nanny else "--no-nanny",
            "--nthreads",
            threads,
            *options,
            **where,
        )

    def value(self, valuation, out, *options, chunk_rows=CHUNK_ROWS, **where):
        command = (*SERIATIM, "value", valuation, "--out", out, "--chunk-rows", chunk_rows, "--log", "json")
        return Command(self.start(*command, *options, stderr=subprocess.PIPE, **where))

    def _dask(self, role, host, *options, **where):
        private = ("--host", host, "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
        return self.start(sys.executable, "-m", "dask", role, *private, *options, **where)


class Storage:
    """An S3 server, which is moto's by default, behind a switch that makes it answer 503."""

    def __init__(self, application=None):
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        self._application = application or DomainDispatcherApplication(create_backend_app)
        self.fails, self.failures = lambda method, path: False, 0
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",  # so that the tries are ours
        }

    def _answer(self, request, respond):
        if not self.fails(request["REQUEST_METHOD"], request["PATH_INFO"]):
            return self._application(request, respond)
        self.failures += 1
        request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
        respond("503 Service Unavailable", [("Content-Type", "application/xml")])
        # Real servers quote the key in some of their errors.
        return [f"<Error><Code>ServiceUnavailable</Code><Message>Busy, {KEY}</Message></Error>".encode()]


def local_cluster(workers=1, threads=1, **options):
    """In this process, so that a test can patch what its workers do."""
    private = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    quiet = {"scheduler_kwargs": {"dashboard": False}, "silence_logs": logging.CRITICAL, "memory_limit": 0}
    return LocalCluster(
        n_workers=workers, threads_per_worker=threads, processes=False, **private | quiet | options
    )
