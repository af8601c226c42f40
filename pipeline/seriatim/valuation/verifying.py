"""Proving a finished run: its hashes, its reduction and, if asked, its projection."""

import asyncio
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from seriatim import storage
from seriatim.errors import InputError, RunError
from seriatim.execution.cluster import connect
from seriatim.execution.coordinator import abandonable, run_sync
from seriatim.execution.crew import Crew
from seriatim.execution.environment import environment
from seriatim.execution.workers import first_workers
from seriatim.valuation.chunks import Chunk
from seriatim.valuation.folder import (
    CASHFLOWS,
    LOCK,
    MANIFEST,
    REJECTS,
    RESERVES,
    SUMMARY,
    TOTALS,
    Folder,
    is_own,
)
from seriatim.valuation.job import CheckpointJob
from seriatim.valuation.options import ClusterOptions
from seriatim.valuation.progress import progress_bar
from seriatim.valuation.projection import measures_for
from seriatim.valuation.record import Record
from seriatim.valuation.reserving import cashflows_frame
from seriatim.valuation.run import Run, open_record
from seriatim.valuation.sizing import seconds_for
from seriatim.valuation.totals import Totals, add_into, from_parquet, labels_of, totals_hash
from seriatim_kernels.formulas.measures import FOR_RESERVES

TOLERANCE = 1e-9
"""Of the largest value in a series, when the run was made on another platform or with other versions."""
_BITS_DEPEND_ON = ("code", "platform", "numba", "llvmlite", "numpy")


@dataclass(frozen=True, repr=False)
class Verification:
    stochastic_reserve: float
    digest: str
    files: int
    chunks: int
    recomputed: int
    largest_gap: float
    """0 when everything agreed bit for bit."""

    def __repr__(self) -> str:
        how = (
            "bit for bit"
            if not self.largest_gap
            else f"to {self.largest_gap:.1e}, not bit for bit (the platform or versions differ)"
        )
        again = f" {self.recomputed:,} of them were projected again." if self.recomputed else ""
        return (
            f"Verified: {self.files:,} files match their hashes, and the reserve was rebuilt from "
            f"{self.chunks:,} checkpoints.{again}\n"
            f"Stochastic reserve {self.stochastic_reserve:,.2f} agrees {how}.\nDigest {self.digest}"
        )


def verify(location: storage.Location, **options: Any) -> Verification:
    """Raises RunError, naming each file or chunk that differs. See `verify_async` for the options."""
    return run_sync(verify_async(location, **options))


async def verify_async(
    location: storage.Location,
    *,
    recompute: bool = False,
    sample: int | None = None,
    inforce: storage.Location | None = None,
    **options: Any,
) -> Verification:
    """`recompute` projects every chunk again, or a random `sample`; `inforce` says where it has moved."""
    cluster = ClusterOptions.of(options)
    if sample is not None and sample < 1:
        raise InputError("sample is a number of chunks, at least 1.")
    record, summary = await abandonable(partial(open_record, Folder(location)))
    audit = _Audit(record)
    await abandonable(partial(audit.rebuild, summary))
    chunks = record.manifest.chunks if recompute or sample else []
    if sample:
        chunks = sorted(random.sample(chunks, min(sample, len(chunks))), key=lambda chunk: chunk.index)
    if chunks:
        await audit.recompute(chunks, inforce, cluster)
    manifest = record.manifest
    return Verification(
        summary["stochastic_reserve"],
        summary["digest"],
        len(manifest.files) + 1,
        len(manifest.chunks),
        len(chunks),
        audit.largest_gap,
    )


class _Audit:
    def __init__(self, record: Record) -> None:
        self.record, self.problems, self.largest_gap = record, list[str](), 0.0
        self.same_software = all(
            record.manifest.environment.get(key) == environment()[key] for key in _BITS_DEPEND_ON
        )

    def rebuild(self, summary: dict[str, Any]) -> None:
        record, manifest = self.record, self.record.manifest
        totals = self._add_checkpoints()
        self._conclude()

        for_reserves = {key: sums for key, sums in totals.items() if key[1] in FOR_RESERVES}
        if totals_hash(for_reserves) != totals_hash(record.totals):
            self.problems.append(f"{TOTALS} is not the sum of the checkpoints.")
        if manifest.detail and not record.table(CASHFLOWS).equals(
            cashflows_frame(manifest.segments, totals, record.scenarios.ids)
        ):
            self.problems.append(f"{CASHFLOWS} is not the sum of the checkpoints.")
        record.totals = for_reserves
        run = Run.reserved(manifest, record, summary.get("chunks", {}))
        stored, rebuilt = record.table(RESERVES), run.scenario_reserves
        if stored.drop("reserve").equals(rebuilt.drop("reserve")):
            self._compare(
                RESERVES, stored["reserve"].to_numpy(), rebuilt["reserve"].to_numpy(), self.same_software
            )
        else:
            self.problems.append(f"{RESERVES} has other segments or scenarios than the run.")
        written, scale = dict(_leaves(summary)), float(np.abs(rebuilt["reserve"].to_numpy()).max())
        for key, value in _leaves(run.summary()):
            if isinstance(value, float) and isinstance(written.get(key), float):
                self._compare(
                    f"{SUMMARY} ({key})",
                    np.array([written[key], scale]),
                    np.array([value, scale]),
                    self.same_software,
                )
            elif written.get(key) != value and not (key == "digest" and self.largest_gap):
                self.problems.append(
                    f"{SUMMARY} ({key}) is {written.get(key)}, but the checkpoints give {value}."
                )
        self._conclude()

    async def recompute(
        self, chunks: list[Chunk], inforce: storage.Location | None, options: ClusterOptions
    ) -> None:
        record = self.record
        extracts = await abandonable(partial(record.extracts, inforce))
        job = CheckpointJob(
            record.projection, extracts, record.manifest.projection, measures_for(record.manifest.detail)
        )

        async def project(chunk: Chunk) -> None:
            async def compare(content: bytes) -> None:
                await asyncio.to_thread(self._compare_chunk, job.name(chunk), chunk, content)

            await crew.run(
                job.name(chunk), partial(job.task, chunk), seconds_for(chunk.rows, chunk.cells), compare
            )
            bar.update(chunk.cells)

        async with connect(options.scheduler, options.workers) as client:
            await first_workers(client, options.patience)
            per_worker = record.manifest.execution["slots_per_worker"]
            crew = Crew(client, job, lambda worker: min(worker.threads, per_worker), **options.for_crew())
            with progress_bar(sum(chunk.cells for chunk in chunks), 0, options.progress) as bar:
                await crew.map(project, chunks, lambda _: asyncio.sleep(0))
        self._conclude()

    def _add_checkpoints(self) -> Totals:
        record, manifest = self.record, self.record.manifest
        chunks = {chunk.file: chunk for chunk in manifest.chunks}
        strays = set(filter(is_own, record.folder.names())) - {
            *manifest.files,
            MANIFEST,
            SUMMARY,
            REJECTS,
            LOCK,
        }
        self.problems += [f"{name} is not in the manifest." for name in sorted(strays)]
        totals: Totals = {}
        for name in manifest.files | chunks:
            try:
                content = record.read(name)
            except RunError as error:
                self.problems.append(str(error))
                continue
            if chunk := chunks.get(name):
                labels = labels_of(content) or {}
                made_from = labels.get("projection"), labels.get("input_hash")
                if (
                    made_from != (manifest.projection, chunk.input_hash)
                    or totals_hash(sums := from_parquet(content)) != chunk.output_hash
                ):
                    self.problems.append(f"{name} is not the checkpoint of chunk {chunk.index}.")
                else:
                    add_into(totals, sums)
        if sum(chunk.rows for chunk in manifest.chunks) != manifest.policies:
            self.problems.append(f"The chunks in {MANIFEST} do not add up to its {manifest.policies:,} rows.")
        return totals

    def _compare_chunk(self, name: str, chunk: Chunk, content: bytes) -> None:
        stored, again = from_parquet(self.record.read(chunk.file)), from_parquet(content)
        stored = {key: sums for key, sums in stored.items() if key in again or key[1] in FOR_RESERVES}
        if totals_hash(stored) == totals_hash(again):
            return
        exactly = self.same_software and (labels_of(content) or {}).get("platform") == chunk.platform
        shapes = [{key: sums.coarse.shape for key, sums in totals.items()} for totals in (stored, again)]
        if exactly or shapes[0] != shapes[1]:
            self.problems.append(f"{name}, projected again, differs from {chunk.file}.")
            return
        for key, sums in again.items():
            self._compare(
                f"{name}, {key[1]} in {chunk.file},", stored[key].floats(), sums.floats(), exactly=False
            )

    def _compare(self, what: str, stored: np.ndarray, rebuilt: np.ndarray, exactly: bool) -> None:
        gap = float(np.abs(stored - rebuilt).max() / (np.abs(rebuilt).max() or 1))
        if gap <= (0 if exactly else TOLERANCE):
            self.largest_gap = max(self.largest_gap, gap)
        else:
            self.problems.append(f"{what} differs from what was rebuilt, by {gap:.1e} of it.")

    def _conclude(self) -> None:
        if self.problems:
            more = [f"and {len(self.problems) - 50:,} more"] if len(self.problems) > 50 else []
            raise RunError(
                "\n- ".join([f"{self.record.folder} failed verification:", *self.problems[:50], *more])
            )


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
