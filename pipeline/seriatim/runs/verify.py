"""Proving a finished run: its hashes, its reduction and, if asked, its projection."""

import io
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from seriatim.errors import InputError, RunError
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.net_premium_rules import NPR_INTEREST
from seriatim.inputs.segments import SegmentBasis
from seriatim.io import storage
from seriatim.io.scratch import scratch_folder
from seriatim.projection.chunks import Chunk, ResourceEstimate
from seriatim.projection.model import measures_for
from seriatim.projection.passes import ChunkResult, describe_chunk, run_pass, valuation_pass
from seriatim.projection.totals import (
    CEDED,
    NET,
    TotalsByBasis,
    add_bases_into,
    flattened,
    floats_of,
    from_parquet,
    labels_of,
    totals_hash,
)
from seriatim.runs.checkpoints import with_measures
from seriatim.runs.folder import (
    CASHFLOWS,
    CHECKPOINT,
    FILED_TOTALS,
    MANIFEST,
    POLICY_RESERVES,
    RESERVES,
    SUMMARY,
    TOTALS,
    Folder,
)
from seriatim.runs.migration import upgrade_file
from seriatim.runs.record import Record, open_record
from seriatim.runs.run import Run, recorded_run
from seriatim.runs.schema import Manifest, sha256
from seriatim.runtime.cluster import Scheduler
from seriatim.runtime.concurrency import run_sync, to_daemon_thread
from seriatim.runtime.environment import environment
from seriatim.runtime.executor import Executor, fetches_at_once
from seriatim.standards.allocation import allocate
from seriatim.standards.filing import total_for_filing
from seriatim.standards.net_premiums import DEFERRED_PREMIUM, NET_PREMIUM_RESERVE
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.measures import FOR_RESERVES, YEAR_END_ACCOUNT
from seriatim_kernels.ir.record import record as record_formulas
from seriatim_kernels.products.term import term
from seriatim_kernels.reserves.net_premium import not_fixed_at_issue, premium_formulas

Comparison = tuple[str, Floats, Floats]
"""What is compared, as it is stored and as it comes out again."""


def allocation_problems(run: Run) -> Iterator[str]:
    if POLICY_RESERVES not in run.manifest.files:
        return
    rows = pl.scan_parquet(io.BytesIO(run.record.read(POLICY_RESERVES)))
    for column, figures in {"reserve": run.filed, "gross_reserve": run.gross}.items():
        if figures:
            reserves = figures.to_allocate(run.filed)
            sums = rows.group_by("segment").agg(total=pl.sum(column), size=pl.col(column).abs().sum())
            for name, total, size in sums.collect(engine="streaming").iter_rows():
                if not math.isclose(total, reserves[name][1] or 0, abs_tol=1e-9 * size + 1e-9):
                    yield f"{POLICY_RESERVES} ({column}) does not add up to the reserve of segment {name}."


async def filed_again(
    record: Record,
    extracts: Sequence[Extract],
    executor: Executor,
    report_change: Callable[[str], None] = lambda _: None,
    same_reserves: bool = True,
) -> list[Comparison]:
    """Work out from the in-force, once more, all that the filing took from it.

    A figure that a later method moves goes to `report_change`, and is not compared. The reserves by policy
    are compared only if the segments still have the `same_reserves`.
    """
    comparisons: list[Comparison] = []
    changed = _premiums_once_assumed(record)
    for premiums in changed:
        if source := not_fixed_at_issue(premiums):
            report_change(
                f"The premiums of product {premiums.name} depend on {source}, so npr now refuses it. "
                f"The run's {FILED_TOTALS} matches its hash, but was not worked out again."
            )
            return comparisons
    if FILED_TOTALS in record.manifest.files:
        stored, again = map(
            flattened, (record.filed_totals, await total_for_filing(executor, record, extracts))
        )
        for key in sorted(stored | again):
            periods = max(len(totals[key].coarse) for totals in (stored, again) if key in totals)
            one, other = (floats_of(totals, *key, periods) for totals in (stored, again))
            is_net_premium = key[1].removeprefix("gross_") in (NET_PREMIUM_RESERVE, DEFERRED_PREMIUM)
            if changed and is_net_premium and not np.allclose(one, other, rtol=1e-9):
                same_reserves = False
                report_change(
                    f"Segment {key[0]}: net premiums now follow the product's own premiums. Its {key[1]} was "
                    f"recorded as {one.item():,.2f}, and is now {other.item():,.2f}."
                )
            else:
                comparisons.append((f"{FILED_TOTALS} ({', '.join(key)})", one, other))
    if POLICY_RESERVES in record.manifest.files and same_reserves:
        run = await to_daemon_thread(Run.reserved, record.manifest, record, {})
        with scratch_folder() as scratch:
            await allocate(
                executor, record, extracts, run.filed, run.gross, path := scratch / POLICY_RESERVES
            )
            comparisons += await to_daemon_thread(_worst_rows, record.read(POLICY_RESERVES), path)
    return comparisons


def _premiums_once_assumed(record: Record) -> list[Formulas]:
    """Return the premium formulas that differ from term's, which the first method took to be term's."""
    products = record.model.basis.products if record.manifest.method_version == 1 else ()
    return [
        premiums
        for product in products
        if NPR_INTEREST in product.inputs
        and (premiums := premium_formulas(product)).steps
        != premium_formulas(record_formulas(term, product.features)[0]).steps
    ]


def _worst_rows(stored: bytes, path: Path) -> list[Comparison]:
    """For each amount, the row that differs most, beside the largest as a scale. One column at a time."""
    comparisons = []
    for column in pl.scan_parquet(path).select(pl.col(pl.Float64)).collect_schema():
        one, other = (
            pl.read_parquet(file, columns=[column]).to_series().fill_null(0).to_numpy()
            for file in (io.BytesIO(stored), path)
        )
        rows = [abs(one - other).argmax(), abs(other).argmax()]
        comparisons.append((f"{POLICY_RESERVES} ({column})", one[rows], other[rows]))
    return comparisons


TOLERANCE = 1e-9
"""Of the largest value in a series, when the run was made on another platform or with other versions."""

ACCOUNT_SHARE = 1e-3
"""Of the separate account: the least that a series is measured against, as it may be all rounding."""

_ACCOUNTS = (YEAR_END_ACCOUNT, f"{CEDED}_{YEAR_END_ACCOUNT}")

_BITS_DEPEND_ON = ("code", "platform", "processor", "c_library", "numba", "llvmlite", "numpy", "polars")


@dataclass(frozen=True)
class MethodChange:
    """A correction to how reserves follow from cash flows."""

    version: int
    """The first `method_version` that has it."""
    description: str
    applies_to: Callable[[SegmentBasis], bool]


METHOD_CHANGES = (
    MethodChange(
        2,
        "bonds that outlast the liabilities now bear their gain or loss",
        lambda segment: bool(segment.bonds),
    ),
)


@dataclass(frozen=True, repr=False)
class Verification:
    stochastic_reserve: float
    digest: str
    files: int
    chunks: int
    recomputed: int
    largest_gap: float
    """0 when everything agreed bit for bit."""
    method_changes: tuple[str, ...] = ()
    """The corrections since the run was made that move its figures, and by how much."""
    other_files: tuple[str, ...] = ()
    """Files in the folder that have the names of results, but are no part of this run."""

    def __repr__(self) -> str:
        how = (
            "bit for bit"
            if not self.largest_gap
            else f"to {self.largest_gap:.1e}, not bit for bit (the platform or versions differ)"
        )
        again = f" {self.recomputed:,} of them were projected again." if self.recomputed else ""
        reserve = f"Stochastic reserve {self.stochastic_reserve:,.2f}"
        lines = [
            f"Verified: {self.files:,} files match their hashes, and the cash flows were rebuilt from "
            f"{self.chunks:,} checkpoints.{again}",
            f"{reserve} is as it was recorded, but the method has changed since."
            if self.method_changes
            else f"{reserve} agrees {how}.",
            *self.method_changes,
            *(f"{name} is in the folder, but is no part of the run." for name in self.other_files),
            f"Digest {self.digest}",
        ]
        return "\n".join(lines)


def verify(
    location: storage.Location,
    *,
    recompute: bool = False,
    sample: int | None = None,
    inforce: storage.Location | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
) -> Verification:
    """Check a run's hashes, and rebuild its reserves from its checkpoints.

    The cluster's options are those of `value`.

    Args:
        location: The run folder.
        recompute: Whether to project every chunk again too.
        sample: Project only this many chunks again, chosen at random.
        inforce: Where the in-force is now, if it has moved.

    Raises:
        RunError: The run does not verify. The message names each file or chunk that differs.

    Examples:
        >>> run = seriatim.value("seriatim-demo/valuation.toml", "run")
        >>> seriatim.verify("run", sample=1).digest == run.digest
        True
    """
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress)
    return run_sync(_verify(location, recompute, sample, inforce, executor))


async def verify_async(
    location: storage.Location,
    *,
    recompute: bool = False,
    sample: int | None = None,
    inforce: storage.Location | None = None,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    max_concurrency: int | None = None,
    semaphore: str | None = None,
    patience: float = 60,
    progress: bool = True,
) -> Verification:
    """Do what `verify` does, as a coroutine."""
    executor = Executor(workers, scheduler, max_concurrency, semaphore, patience, progress)
    return await _verify(location, recompute, sample, inforce, executor)


async def _verify(
    location: storage.Location,
    recompute: bool,
    sample: int | None,
    inforce: storage.Location | None,
    executor: Executor,
) -> Verification:
    if sample is not None and sample < 1:
        raise InputError("sample is a number of chunks, at least 1.")
    record, summary = await to_daemon_thread(open_record, Folder(location))
    audit = _Audit(record)
    await to_daemon_thread(audit.rebuild, summary)
    chunks = record.manifest.chunks if recompute or sample else []
    if sample:
        chunks = sorted(random.sample(chunks, min(sample, len(chunks))), key=lambda chunk: chunk.index)
    if chunks:
        async with executor:
            await audit.recompute(chunks, inforce, executor)
    manifest = record.manifest
    return Verification(
        summary["stochastic_reserve"],
        summary["digest"],
        len(manifest.files) + 1,
        len(manifest.chunks),
        len(chunks),
        audit.largest_gap,
        audit.method_changes(),
        tuple(audit.other_files),
    )


class _Audit:
    def __init__(self, record: Record) -> None:
        self.record, self.problems, self.largest_gap = record, list[str](), 0.0
        self.same_software = all(
            record.manifest.environment.get(key) == environment()[key] for key in _BITS_DEPEND_ON
        )
        self.other_files: list[str] = []
        self.corrected = _corrected_segments(record.manifest)
        self.moved: list[str] = []
        """The figures that those corrections move."""

    def method_changes(self) -> tuple[str, ...]:
        causes = [f"Segment {name}: {'; '.join(changes)}." for name, changes in self.corrected.items()]
        return (*causes, *self.moved) if self.moved else ()

    def rebuild(self, summary: dict[str, Any]) -> None:
        record, manifest = self.record, self.record.manifest
        totals = self._add_checkpoints()
        self._conclude()

        for_reserves = with_measures(FOR_RESERVES, totals)
        if totals_hash(for_reserves) != totals_hash(record.totals_by_basis):
            self.problems.append(f"{TOTALS} is not the sum of the checkpoints.")
        record.totals_by_basis = for_reserves
        self._check_chunk_counts(summary.get("chunks"))
        run = Run.reserved(manifest, record, summary.get("chunks", {}))
        for name, table in run.tables(totals[NET]).items():
            same_method = ~pl.col("segment").is_in(list(self.corrected) if name == RESERVES else [])
            self._compare_table(name, record.table(name).filter(same_method), table.filter(same_method))
        self._compare_summary(summary, run)
        self._conclude()

        # Whatever the method or machine, the digest and the totals follow from the figures that are recorded.
        recorded = recorded_run(record, summary)
        self.problems += allocation_problems(recorded)
        again = dict(_leaves(recorded.summary() | {"digest": recorded.hash_results()}))
        for key, value in _leaves(summary):
            if again.get(key) != value:
                self.problems.append(f"{SUMMARY} ({key}) does not follow from the run's other figures.")
        self._conclude()

    def _check_chunk_counts(self, counts: Any) -> None:
        total = len(self.record.manifest.chunks)
        possible = ({"total": total, "computed": n, "reused": total - n} for n in range(total + 1))
        if counts not in possible:
            self.problems.append(f"{SUMMARY} (chunks) is {counts}, but the run has {total:,} chunks.")

    def _compare_summary(self, summary: dict[str, Any], run: Run) -> None:
        written, rebuilt = dict(_leaves(summary)), dict(_leaves(run.summary()))
        scale = float(np.abs(run.scenario_reserves["reserve"].to_numpy()).max())
        # A correction to one segment moves the totals, and the shares of its category's minimum reserve.
        fixed = {"policies", "scenarios"} | {
            f"segments.{name}.{figure}"
            for name in run.segments.keys() - self.corrected.keys()
            for figure in ("stochastic_reserve", "standard_error", "starting_assets", "deterministic_reserve")
        }
        for key in sorted((written | rebuilt).keys() - {"digest"}):
            was, now = written.get(key), rebuilt.get(key)
            may_move = self.corrected and key not in fixed and not key.endswith(("separate_account", "pimr"))
            if isinstance(was, float) and isinstance(now, float):
                if not may_move:
                    amounts = np.array([was, scale]), np.array([now, scale])
                    self._compare(f"{SUMMARY} ({key})", *amounts, exactly=self.same_software)
                elif key.endswith(("_reserve", "exclusion_ratio")) and abs(now - was) > TOLERANCE * abs(was):
                    self.moved.append(_movement(key, was, now))
            elif was != now and not may_move:
                self.problems.append(f"{SUMMARY} ({key}) is {was}, but the checkpoints give {now}.")

    async def recompute(
        self, chunks: list[Chunk], inforce: storage.Location | None, executor: Executor
    ) -> None:
        record = self.record
        # A cached kernel that made the run wrong would also agree with it.
        model = record.model = await to_daemon_thread(lambda: replace(record.model, use_cache=False))
        extracts, manifest = await to_daemon_thread(record.extracts, inforce), record.manifest
        estimate = ResourceEstimate.of(model, manifest.segments, len(measures_for(manifest.detail)))
        estimate = replace(estimate, totals=manifest.execution["checkpoint_bytes"])
        job = valuation_pass("verify", model, manifest.projection, manifest.detail, extracts, estimate)
        async with run_pass(executor, job, chunks) as results:
            async for result in results:
                await to_daemon_thread(self._compare_chunk, describe_chunk(result.chunk, extracts), result)
        if len(chunks) == len(record.manifest.chunks):
            for comparison in await filed_again(
                record, extracts, executor, self.moved.append, not self.corrected
            ):
                self._compare(*comparison, exactly=self.same_software)
        self._conclude()

    def _add_checkpoints(self) -> TotalsByBasis:
        record, manifest = self.record, self.record.manifest
        chunks = {chunk.file: chunk for chunk in manifest.chunks}
        strays = [name for name in record.folder.names() if name not in manifest.files]
        self.problems += [f"{name} is not in the manifest." for name in filter(CHECKPOINT.fullmatch, strays)]
        self.other_files = [name for name in strays if name in (CASHFLOWS, POLICY_RESERVES)]
        totals: TotalsByBasis = {}
        names = [*chunks, *(name for name in manifest.files if name not in chunks)]
        contents = record.folder.read_each(names, fetches_at_once(manifest.execution["checkpoint_bytes"]))
        for name, content in zip(names, contents, strict=True):
            if content is None or sha256(content) != manifest.files.get(name):
                problem = "is missing" if content is None else "differs from its hash in the manifest"
                self.problems.append(f"{name} {problem}.")
                continue
            if chunk := chunks.get(name):
                labels = labels_of(content) or {}
                made_from = labels.get("projection"), labels.get("input_hash")
                if (
                    made_from != (manifest.projection, chunk.input_hash)
                    or totals_hash(sums := from_parquet(upgrade_file(name, content, manifest)))
                    != chunk.output_hash
                ):
                    self.problems.append(f"{name} is not the checkpoint of chunk {chunk.index}.")
                else:
                    add_bases_into(totals, with_measures(measures_for(manifest.detail), sums))
        if sum(chunk.rows for chunk in manifest.chunks) != manifest.policies:
            self.problems.append(f"The chunks in {MANIFEST} do not add up to its {manifest.policies:,} rows.")
        return totals

    def _compare_chunk(self, name: str, result: ChunkResult) -> None:
        chunk, measures = result.chunk, measures_for(self.record.manifest.detail)
        both = with_measures(measures, from_parquet(self.record.read(chunk.file))), result.totals()
        if totals_hash(both[0]) == totals_hash(both[1]):
            return
        stored, again = map(flattened, both)
        exactly = self.same_software and (labels_of(result.parquet) or {}).get("platform") == chunk.platform
        shapes = [{key: sums.coarse.shape for key, sums in totals.items()} for totals in (stored, again)]
        if exactly or shapes[0] != shapes[1]:
            self.problems.append(f"{name}, projected again, differs from {chunk.file}.")
            return
        for (segment, measure), sums in again.items():
            accounts = (again[segment, each].floats() for each in _ACCOUNTS if (segment, each) in again)
            scale = ACCOUNT_SHARE * max(np.abs(account).max() for account in accounts)
            amounts = (np.append(each.floats(), scale) for each in (stored[segment, measure], sums))
            self._compare(f"{name}, {measure} in {chunk.file},", *amounts, exactly=False)

    def _compare_table(self, name: str, stored: pl.DataFrame, rebuilt: pl.DataFrame) -> None:
        def outline(table: pl.DataFrame) -> pl.DataFrame:
            return table.with_columns(pl.col(pl.Float64).is_null())

        if stored.schema != rebuilt.schema or not outline(stored).equals(outline(rebuilt)):
            self.problems.append(f"{name} has other rows or columns than the checkpoints give.")
            return
        for column in rebuilt.select(pl.col(pl.Float64)).columns:
            amounts = (table[column].drop_nulls().to_numpy() for table in (stored, rebuilt))
            self._compare(f"{name} ({column})", *amounts, exactly=self.same_software)

    def _compare(self, what: str, stored: np.ndarray, rebuilt: np.ndarray, *, exactly: bool) -> None:
        gap = float(np.abs(stored - rebuilt).max(initial=0) / (np.abs(rebuilt).max(initial=0) or 1))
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


def _corrected_segments(manifest: Manifest) -> dict[str, list[str]]:
    """Return the segments whose method has been corrected since the run was made, with the corrections."""
    later = [change for change in METHOD_CHANGES if change.version > manifest.method_version]
    found = {
        name: [change.description for change in later if change.applies_to(segment)]
        for name, segment in manifest.segments.items()
    }
    return {name: changes for name, changes in found.items() if changes}


def _movement(key: str, was: float, now: float) -> str:
    style = ".2%" if key.endswith("ratio") else ",.2f"
    share = f", {now / was - 1:+.2%}" if was > 0 and style != ".2%" else ""
    return f"  {key}: recorded {was:{style}}, now {now:{style}} ({now - was:+{style}}{share})"


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        is_branch = isinstance(value, dict) and value
        yield from _leaves(value, f"{prefix}{key}.") if is_branch else [(prefix + key, value)]
