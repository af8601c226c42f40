"""A surge of Katrina's size, from CSV files onto an SQLite ledger, through the command line.

python benchmarks/assignment_surge.py [--claims N] [--adjusters N]
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

SERIATIM = [sys.executable, "-c", "from seriatim.cli import main; main()"]
# In a process of its own: a child's peak memory starts from its parent's.
WRITE = """
import pathlib, sys
from seriatim.assignment.example import DAY, write_example
write_example(pathlib.Path(), *map(int, sys.argv[1:]))
print(DAY)
"""


def measure(step, folder, *arguments):
    started = time.perf_counter()
    with subprocess.Popen([*SERIATIM, *arguments], cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        said = process.stdout.read().partition("\n")[0]
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{step} failed")
    wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    print(f"{step:<9}{wall:6.1f} s wall {cpu:6.1f} s CPU {peak:5.0f} MB peak   {said}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--claims", default="200000")
    parser.add_argument("--adjusters", default="2000")
    size = parser.parse_args()
    # The system's temporary folder may be in memory, where a ledger is not durable.
    with TemporaryDirectory(prefix=".surge-", dir=".") as folder:
        write = [sys.executable, "-c", WRITE, size.claims, size.adjusters]
        day = subprocess.check_output(write, cwd=folder, text=True).strip()
        assign = f"assign claims.csv --roster roster --ledger ledger.db --out out.csv --on {day}".split()
        measure("assign", folder, *assign, "--create-ledger")
        measure("resubmit", folder, *assign)
        Path(folder, "one.csv").write_text(f"claim_id,loss_state,reported_at\nNEW,LA,{day}\n")
        measure("one more", folder, "assign", "one.csv", *assign[2:])
        measure("verify", folder, "ledger", "verify", "ledger.db")
        print(f"The ledger takes {Path(folder, 'ledger.db').stat().st_size / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
