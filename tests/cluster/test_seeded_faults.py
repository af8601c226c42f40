"""Many faults in a seeded order, on real processes whose workers write the checkpoints.

Each campaign values the block again and again until its faults are used up. Every command must end with the
right digest or with a clear error, and the next one resumes it. The full form has 20 campaigns of 50 faults.
"""

import contextlib
import random
import re
import shutil
import time
from collections import Counter
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP

import pytest

import seriatim
from cluster.rig import FULL, ROWS, fill, flip_a_bit, until
from seriatim.io import storage

ANYWHERE = {"kill_worker": 6, "kill_client": 3, "kill_scheduler": 1, "strand_worker": 2}
FAULTS = {
    "disk": ANYWHERE | {"freeze": 30, "fill_disk": 5, "damage_checkpoint": 3},
    "s3": ANYWHERE | {"freeze": 12, "refuse_request": 25, "lose_storage": 1},
}
CHUNK_ROWS, PATIENCE = 3, 4
CLEAR_ERRORS = re.compile(
    r"The connection to the Dask scheduler was lost|The Dask scheduler has not answered|No Dask scheduler"
    r"|The Dask cluster has had no worker|.* failed 4 times|.* was running on each of \d workers"
    r"|Could not (write|read|list|remove) |.* was lost or damaged after it was written"
)


class Campaign:
    """Each fault is a method, which returns whether it took effect."""

    def __init__(self, processes, chance, server, disk):
        self.processes, self.chance, self.server, self.disk = processes, chance, server, disk
        self.out, self.command, self.writers = None, None, Counter()
        self.start_cluster()

    def start_cluster(self):
        self.scheduler = self.processes.scheduler()
        self.workers = [self.processes.worker() for _ in range(2)]

    def value(self, valuation, faults, patience):
        """Run one command with the faults that it lasts for, and return whether it finished the run."""
        # The cap keeps the workers from finishing while the client is still at the first chunks.
        options = "--scheduler", self.processes.address, "--patience", patience, "--max-concurrency", 2
        command = self.command = self.processes.value(valuation, self.out, *options, chunk_rows=CHUNK_ROWS)
        self.was_killed, moment = False, self.chance.randint(0, 2)
        while faults and self.reach(moment):
            time.sleep(self.chance.uniform(0, 0.03))
            if getattr(self, faults[-1])():
                faults.pop()
            moment = len(command.named("chunk computed")) + self.chance.randint(0, 1)
        status, said = command.end()
        self.writers.update(event["written_by"] for event in command.named("chunk computed"))
        if self.was_killed and status == -SIGKILL:
            assert said == ""
        elif status:
            assert status == 1
            assert CLEAR_ERRORS.match(said), said
        else:
            assert said == ""
        if self.server:  # A lease that was not given up would take 20 s to expire.
            filesystem, lock = storage.resolve(f"{self.out}/.lock")
            filesystem.rm_file(lock)
        return status == 0

    def reach(self, chunks):
        """Wait for the command to store this many chunks, and return whether it is still at work then."""
        command = self.command

        def is_there():
            return command.named("run planned") and len(command.named("chunk computed")) >= chunks

        until(lambda: is_there() or not command.is_running, 300)
        return command.is_running and not command.named("run finished")

    def kill_worker(self):
        self.workers.pop(self.chance.randrange(2)).kill()
        self.workers.append(self.processes.worker())
        return True

    def kill_client(self):
        self.command.process.kill()
        self.was_killed = True
        return self.command.process.wait() == -SIGKILL

    def kill_scheduler(self):
        self.scheduler.kill()
        self.command.process.wait(300)
        for worker in self.workers:
            worker.kill()
        self.start_cluster()
        return True

    def freeze(self):
        victims = [self.command.process, self.scheduler, *self.workers]
        with contextlib.suppress(ProcessLookupError):  # The command has just ended.
            (victim := self.chance.choice(victims)).send_signal(SIGSTOP)
            time.sleep(self.chance.uniform(0.02, 0.3))
            victim.send_signal(SIGCONT)
            return True
        return False

    def strand_worker(self):
        """Freeze a worker until the other has done its chunk, or the command is over."""
        (victim := self.chance.choice(self.workers)).send_signal(SIGSTOP)
        self.reach(len(self.command.named("chunk computed")) + 5)
        victim.send_signal(SIGCONT)
        return True

    def fill_disk(self):
        fill(self.disk)
        status = self.command.process.wait(300)
        (self.disk / "ballast").unlink()
        return status != 0

    def damage_checkpoint(self):
        """Damage a new checkpoint before it is added up. Later damage is for `verify` to find."""
        new, chunks = self.command.named("chunk computed"), Path(self.out, "chunks")
        with contextlib.suppress(ProcessLookupError):
            self.command.process.send_signal(SIGSTOP)
            if is_early := new and not (chunks / f"chunk_{ROWS // CHUNK_ROWS - 1:06}.parquet").exists():
                # Each is damaged in another place, as a second flip of the same bit would mend it.
                flip_a_bit(
                    chunks / f"chunk_{self.chance.choice(new)['chunk']:06}.parquet",
                    self.chance.randrange(9999),
                )
            self.command.process.send_signal(SIGCONT)
            return bool(is_early)
        return False

    def refuse_request(self):
        before = self.server.failures
        self.server.fails = lambda *_: self.server.failures == before
        until(lambda: self.server.failures > before or not self.command.is_running)
        self.server.fails = lambda *_: False
        return self.server.failures > before

    def lose_storage(self):
        self.server.fails = lambda *_: True
        status = self.command.process.wait(300)
        self.server.fails = lambda *_: False
        return status != 0


@pytest.mark.parametrize("seed", range(10 if FULL else 1))
@pytest.mark.parametrize("medium", FAULTS if FULL else ["disk"])
def test_faults_in_a_seeded_order(medium, seed, processes, valuation, digest, request, record_property):
    server = request.getfixturevalue("server") if medium == "s3" else None
    place = request.getfixturevalue("bucket" if server else "small_disk")
    chance, processes.forks = random.Random(f"{medium} {seed}"), True
    faults = list(Counter(FAULTS[medium]).elements()) if FULL else ["kill_worker", "kill_client", "freeze"]
    chance.shuffle(faults)
    injected, campaign, runs = Counter(faults), Campaign(processes, chance, server, place), 0
    while faults:
        campaign.out = f"{place}/run{(runs := runs + 1)}"
        undisturbed = 0
        while not campaign.value(valuation, faults, PATIENCE if faults else 60):
            # A checkpoint that was damaged earlier may stop one command more.
            assert (undisturbed := undisturbed + (not faults)) <= 2, campaign.command.lines[-1]
        assert seriatim.verify(campaign.out).digest == digest
        if not server:
            shutil.rmtree(campaign.out)
    assert campaign.writers["worker"] > campaign.writers["client"]
    record_property("faults", dict(injected))
