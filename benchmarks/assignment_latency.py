"""Time single claims through `seriatim serve`, on a ledger that is already long.

python benchmarks/assignment_latency.py [--keep DIR] [--ledger postgresql://...] [--entries N] [--rate N]

The load is an open loop: each claim is sent when it is due, whether or not earlier ones have been answered,
and its time runs from then. With --keep, the roster and an SQLite ledger are built once and used again. A
PostgreSQL ledger must be in an empty database, or in one that was filled with the same --keep.
"""

import argparse
import asyncio
import json
import os
import secrets
import time
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
import psutil

from assignment_surge import SERIATIM
from seriatim.assignment import assign, summarize
from seriatim.assignment.example import DAY, write_example
from seriatim.assignment.ledger import LedgerNotFound

BATCH_CLAIMS = 100_000


def build(folder, ledger, entries, adjusters):
    """Fill the ledger up to `entries` by assigning synthetic claims, and return some claims to copy."""
    if not (folder / "roster").exists():
        write_example(folder, BATCH_CLAIMS, adjusters)
        # Every adjuster has room for many measurements after the ledger has been filled.
        staff = pl.read_csv(file := folder / "roster/adjusters.csv")
        staff.with_columns(pl.col("capacity") * (2 * entries // BATCH_CLAIMS + 2)).write_csv(file)
    claims = pl.read_csv(folder / "claims.csv")
    try:
        length = summarize(ledger).head.entry
    except LedgerNotFound:
        length = 0
    while length < entries:
        rows = claims.head(entries - length).with_columns(claim_id=f"B{length}-" + pl.col("claim_id"))
        length = assign(rows, folder / "roster", ledger, create_ledger=True, on=DAY).summary.head.entry
        print(f"The ledger has {length:,} entries.", flush=True)
    return claims, length


async def send(port, token, claims, rate):
    """Return the seconds that each request took. A bare socket keeps the client's own cost out of them."""
    idle, started = [], time.perf_counter()

    async def post(fields, due):
        reader, writer = idle.pop() if idle else (None, None)
        if reader is None or reader.at_eof():
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
        body = json.dumps(fields)
        head = f"POST /claims HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        headers = (await reader.readuntil(b"\r\n\r\n")).lower()
        answer = await reader.readexactly(int(headers.partition(b"content-length:")[2].split()[0]))
        assert headers.startswith(b"http/1.1 200") and b"facts_unavailable" not in answer, answer
        idle.append((reader, writer))
        return time.perf_counter() - due

    tasks = []
    for number, fields in enumerate(claims):
        due = started + number / rate
        await asyncio.sleep(due - time.perf_counter())
        tasks.append(asyncio.create_task(post(fields, due)))
    times = await asyncio.gather(*tasks)
    for _, writer in idle:
        writer.close()
    return np.array(times)


def measure(folder, ledger, claims, options):
    prefix, token = secrets.token_hex(4), secrets.token_urlsafe()
    rows = claims.head(options.rate * options.seconds).with_columns(
        claim_id=f"L{prefix}-" + pl.col("claim_id")
    )
    command = [*SERIATIM, "serve", "--roster", folder / "roster", "--port", "0", "--on", str(DAY)]
    environment = os.environ | {"SERIATIM_API_TOKEN": token, "SERIATIM_LEDGER": ledger}
    started = time.perf_counter()
    with Popen(command, env=environment, stdout=PIPE, stderr=DEVNULL, text=True) as server:
        try:
            port = int(server.stdout.readline().rpartition(":")[2])
            print(f"The service started in {time.perf_counter() - started:.1f} s.")
            process = psutil.Process(server.pid)
            cpu = sum(process.cpu_times()[:2])
            times = 1000 * asyncio.run(send(port, token, rows.to_dicts(), options.rate))
            cpu, memory = sum(process.cpu_times()[:2]) - cpu, process.memory_info().rss
        finally:
            server.terminate()
    median, p90, p99 = np.percentile(times, [50, 90, 99])
    print(
        f"{len(times):,} requests at {options.rate} a second: median {median:.1f} ms, "
        f"90% within {p90:.1f} ms, 99% within {p99:.1f} ms, slowest {times.max():.1f} ms.\n"
        f"The service used {1000 * cpu / len(times):.1f} ms of CPU a request, and {memory / 1e6:.0f} MB."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the roster and the ledger")
    parser.add_argument("--ledger", help="a postgresql:// URL, instead of an SQLite file")
    parser.add_argument("--entries", type=int, default=1_000_000)
    parser.add_argument("--adjusters", type=int, default=2000)
    parser.add_argument("--rate", type=int, default=50)
    parser.add_argument("--seconds", type=int, default=60, help="how long to measure, or 0 only to build")
    options = parser.parse_args()
    # The system's temporary folder may be in memory, where a ledger is not durable.
    with TemporaryDirectory(prefix=".latency-", dir=".") as temporary:
        folder = options.keep or Path(temporary)
        ledger = options.ledger or str(folder / "ledger.db")
        claims, length = build(folder, ledger, options.entries, options.adjusters)
        print(f"{'PostgreSQL' if options.ledger else 'SQLite'}, {length:,} entries.")
        if options.seconds:
            measure(folder, ledger, claims, options)


if __name__ == "__main__":
    main()
