"""Verifying a finished run, and the result that says what was checked. audit.py holds the checks."""

import random
from dataclasses import asdict, dataclass
from typing import Any

import polars as pl

from seriatim.display import Exhibit, Printable
from seriatim.errors import InputError
from seriatim.io.storage import Location
from seriatim.runs.audit import Audit
from seriatim.runs.folder import Folder
from seriatim.runs.record import open_record
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import run_sync, to_daemon_thread
from seriatim.runtime.environment import Device
from seriatim.runtime.executor import Executor


@dataclass(frozen=True, repr=False)
class Verification(Printable):
    """What `verify` checked in a run that passed, with the reserve and digest that the run recorded."""

    statutory_reserve: float | None
    """This is None unless the run is statutory."""
    stochastic_reserve: float
    digest: str
    files: int
    chunks: int
    recomputed: int
    largest_gap: float
    """The largest relative difference that was accepted, or 0 if all agreed bit for bit."""
    method_changes: list[str]
    """The corrections since the run was made that move its figures, and how far."""
    other_files: list[str]
    """Files in the folder that have the names of results, but are no part of the run."""

    def summary(self) -> dict[str, Any]:
        """Return the attributes as plain JSON values."""
        return asdict(self)

    def exhibit(self) -> Exhibit:
        if self.method_changes:
            outcome = "is as it was recorded, but the method has changed since"
        elif self.largest_gap:
            outcome = (
                f"agrees to {self.largest_gap:.1e}, not bit for bit (the platform, device or versions differ)"
            )
        else:
            outcome = "agrees bit for bit"
        counts = {
            "files that match their hashes": self.files,
            "checkpoints added up": self.chunks,
            "chunks projected again": self.recomputed,
        }
        reserve = f"stochastic reserve of {self.stochastic_reserve:,.2f}"
        if self.statutory_reserve is not None:
            reserve = f"statutory reserve of {self.statutory_reserve:,.2f}"
        title = f"Verified: the {reserve} {outcome}."
        table = pl.DataFrame({"check": list(counts), "number": list(counts.values())})
        others = [f"{name} is in the folder, but is no part of the run." for name in self.other_files]
        return Exhibit(title, table, [*self.method_changes, *others, f"Digest {self.digest}"])


def verify(
    location: Location,
    *,
    recompute: bool = False,
    sample: int | None = None,
    inforce: Location | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
    device: Device = "cpu",
) -> Verification:
    """Check a run's hashes, and rebuild its reserves from its checkpoints.

    The cluster options are those of `value`.

    Args:
        location: The run folder.
        recompute: Whether to project every chunk again too.
        sample: A number of chunks to project again instead, chosen at random.
        inforce: Where the in-force is now, if it has moved.

    Raises:
        RunError: The run does not verify. The message names each file or chunk that differs.

    Examples:
        >>> verified = seriatim.verify("seriatim-demo/run")
        >>> verified.digest == seriatim.open_run("seriatim-demo/run").digest
        True
    """
    return run_sync(verify_async(**locals()))


async def verify_async(
    location: Location,
    *,
    recompute: bool = False,
    sample: int | None = None,
    inforce: Location | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
    device: Device = "cpu",
) -> Verification:
    """Do what `verify` does, as a coroutine."""
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress, device)
    if sample is not None and sample < 1:
        raise InputError(f"sample is a number of chunks, and must be at least 1, not {sample}.")
    record, summary = await to_daemon_thread(open_record, Folder(location))
    audit = Audit(record, summary)
    await to_daemon_thread(audit.check_folder)

    chunks = record.chunks if recompute or sample else []
    if sample:
        chunks = sorted(random.sample(chunks, min(sample, len(chunks))), key=lambda chunk: chunk.index)
    if chunks:
        async with executor:
            await audit.check_projection(chunks, inforce, executor)
    return Verification(
        statutory_reserve=summary.get("statutory_reserve"),
        stochastic_reserve=summary["stochastic_reserve"],
        digest=summary["digest"],
        files=len(record.manifest.files) + 1,  # The manifest's own hash is in the summary.
        chunks=len(record.chunks),
        recomputed=len(chunks),
        largest_gap=audit.largest_gap,
        method_changes=audit.method_changes.lines(),
        other_files=audit.other_files,
    )
