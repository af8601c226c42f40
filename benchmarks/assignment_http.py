"""Time concurrent and sequential look-ups over HTTP, against the reference server in another process.

python benchmarks/assignment_http.py [--claims N] [--delay SECONDS] [--cap N]

The sequential run is the same engine with a cap of 1. It too fetches the roster-wide facts only once, so it
is about four times as fast as a client that makes all four calls for every claim.
"""

import argparse
import os
import secrets
import time
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from tempfile import TemporaryDirectory

import httpx
import polars as pl

from assignment_surge import SERIATIM
from seriatim.assignment import HttpServices, assign
from seriatim.assignment.example import DAY, write_example


def measure(folder, claims, cap, delay):
    token = secrets.token_urlsafe()
    serve = [*SERIATIM, "serve-roster", folder / "roster", "--port", "0", "--delay", str(delay)]
    environment = os.environ | {"SERIATIM_SERVICE_TOKEN": token}
    with Popen(serve, env=environment, stdout=PIPE, stderr=DEVNULL) as server:
        try:
            url = server.stdout.readline().decode().strip()
            wall, cpu = time.perf_counter(), time.process_time()
            services, ledger = HttpServices(url, token), folder / f"{cap}.db"
            batch = assign(claims, services, ledger, create_ledger=True, on=DAY, max_concurrency=cap)
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            headers = {"Authorization": f"Bearer {token}"}
            seen = httpx.get(f"{url}/stats", headers=headers, trust_env=False).json()
        finally:
            server.terminate()
    assert not batch.failed_lookups and seen["most_in_flight"] <= cap, (batch, seen)
    print(
        f"cap {cap:>3}: {len(claims):>6,} claims {wall:5.1f} s wall {cpu:5.1f} s CPU "
        f"{len(claims) / wall:6.1f} a second; "
        f"the server saw {seen['calls']:,} calls, at most {seen['most_in_flight']} at once"
    )
    return len(claims) / wall


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--claims", type=int, default=8000)
    parser.add_argument("--adjusters", type=int, default=500)
    parser.add_argument("--delay", type=float, default=0.2)
    parser.add_argument("--cap", type=int, default=64)
    options = parser.parse_args()
    with TemporaryDirectory() as name:
        folder = Path(name)
        write_example(folder, options.claims, options.adjusters)
        claims = pl.read_csv(folder / "claims.csv")
        # Both have as many claims for each concurrent call, so that start-up weighs alike on both.
        sequential = measure(folder, claims.head(max(options.claims // options.cap, 1)), 1, options.delay)
        concurrent = measure(folder, claims, options.cap, options.delay)
    print(
        f"{concurrent / sequential:.1f} times the sequential run, and {concurrent * options.delay:.1f} times "
        "the most that one call after another could do"
    )


if __name__ == "__main__":
    main()
