"""The checks by which `verify` proves a run, in the order in which docs/audit.md lists them."""

import io
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from seriatim.display import leaves
from seriatim.errors import RunError
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.segments import NPR_INTEREST
from seriatim.io import storage
from seriatim.io.writing import scratch_folder
from seriatim.projection import totals as exact_totals
from seriatim.projection.chunks import Chunk, ResourceEstimate, ScenarioRange
from seriatim.projection.passes import ChunkResult, describe_chunk, run_pass, valuation_pass
from seriatim.projection.tiles import Tiling, is_complete, side_by_side
from seriatim.projection.totals import CEDED, GROSS, NET, TotalsByBasis, flattened, from_parquet, totals_hash
from seriatim.runs import schema
from seriatim.runs.checkpoints import checkpoint_labels, with_measures
from seriatim.runs.migration import upgrade_file
from seriatim.runs.record import RunRecord
from seriatim.runs.run import Run, recorded_run, reserve, result_tables, run_digest
from seriatim.runs.schema import FILED_TOTALS, POLICY_RESERVES, SUMMARY
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.environment import environment
from seriatim.runtime.executor import Executor, fetches_at_once
from seriatim.standards.allocation import allocate
from seriatim.standards.filing import total_for_filing
from seriatim.standards.net_premiums import DEFERRED_PREMIUM, NET_PREMIUM_RESERVE
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.measures import YEAR_END_ACCOUNT, hedge_targets
from seriatim_kernels.ir.record import record as record_product
from seriatim_kernels.products.term import term
from seriatim_kernels.reserves.net_premium import not_fixed_at_issue, premium_formulas

TOLERANCE = 1e-9
"""On another platform or other versions, a series may differ by this share of its largest value."""
ACCOUNT_SHARE = 1e-3
"""A cash flow may be all rounding, so it is measured against at least this share of the separate account."""
MOST_PROBLEMS = 50

_BITS_DEPEND_ON = ("code", "platform", "processor", "c_library", "numba", "llvmlite", "numpy", "polars")
_OWN_FIGURES = ("stochastic_reserve", "standard_error", "starting_assets", "deterministic_reserve")
_NEVER_CORRECTED = ("policies", "scenarios", "separate_account", "pimr")
_is_close = partial(math.isclose, rel_tol=TOLERANCE, abs_tol=TOLERANCE)


class Audit:
    """One verification of a run. Each stage lists all that it finds wrong, and then raises `RunError`."""

    def __init__(self, record: RunRecord, summary: dict[str, Any]) -> None:
        self._record, self._manifest, self._summary = record, record.manifest, summary
        self._problems: list[str] = []
        self._fail = self._problems.append
        made_on = record.manifest.environment
        self._same_software = all(made_on.get(key) == environment()[key] for key in _BITS_DEPEND_ON)
        self._same_workers = True  # So far, each chunk has been projected again on a platform like its own.
        self.method_changes = MethodChanges(record)
        self.largest_gap = 0.0
        self.other_files: list[str] = []

    def check_folder(self) -> None:
        """Check every hash, and that the results follow from the checkpoints. This needs no in-force."""
        by_range = self._check_files()
        self._raise_problems()
        self._check_results(side_by_side(by_range))
        self._raise_problems()
        self._check_recorded_figures()
        self._raise_problems()

    async def check_projection(
        self, chunks: Sequence[Chunk], inforce: storage.Location | None, executor: Executor
    ) -> None:
        """Project these chunks again. If that is all of them, repeat the run's later passes too."""
        record, manifest = self._record, self._manifest
        # A cached kernel that made the run wrong would also agree with it.
        model = record.model = await to_daemon_thread(lambda: replace(record.model, use_cache=False))
        extracts = await to_daemon_thread(record.extracts, inforce)
        estimate = ResourceEstimate.of(model, manifest.segments, len(model.measures(manifest.detail)))
        size, ranges = manifest.execution["checkpoint_bytes"], Tiling.of(manifest.chunks).ranges
        estimate = replace(estimate.for_ranges(ranges), totals=size, single_columns=size)
        job = valuation_pass("verify", model, manifest.projection, manifest.detail, extracts, estimate)
        async with run_pass(executor, job, chunks) as results:
            async for result in results:
                await to_daemon_thread(self._compare_chunk, describe_chunk(result.chunk, extracts), result)
        if len(chunks) == len(manifest.chunks) and not self.method_changes.refuses_net_premiums():
            await self._check_filing(extracts, executor)
        self._raise_problems()

    def _check_files(self) -> dict[ScenarioRange, TotalsByBasis]:
        """Check each file's hash and each checkpoint's labels, and return the sums of the checkpoints."""
        record, manifest = self._record, self._manifest
        unlisted = [name for name in record.folder.names() if name not in manifest.files]
        for name in filter(schema.CHECKPOINT.fullmatch, unlisted):
            self._fail(f"{name} is not in the manifest.")
        self.other_files = [name for name in unlisted if name in (schema.CASHFLOWS, POLICY_RESERVES)]
        if not is_complete(manifest.chunks, manifest.policies, manifest.scenarios):
            whole = f"{manifest.policies:,} rows on {manifest.scenarios:,} scenarios"
            self._fail(f"The chunks in {schema.MANIFEST} do not add up to its {whole}.")

        totals: dict[ScenarioRange, TotalsByBasis] = defaultdict(dict)
        chunks = {chunk.file: chunk for chunk in manifest.chunks}
        names = list(chunks | manifest.files)
        contents = record.folder.read_each(names, fetches_at_once(manifest.execution["checkpoint_bytes"]))
        for name, content in zip(names, contents, strict=True):
            if damage := record.damage(name, content):
                self._fail(damage)
            elif name in chunks:
                more = self._checkpoint_totals(chunks[name], content or b"")
                exact_totals.add_bases_into(totals[chunks[name].scenarios], more)
        return totals

    def _checkpoint_totals(self, chunk: Chunk, content: bytes) -> TotalsByBasis:
        if checkpoint_labels(content, chunk, self._manifest.projection):
            totals = from_parquet(upgrade_file(chunk.file, content, self._manifest))
            if totals_hash(totals) == chunk.output_hash:
                return totals
        self._fail(f"{chunk.file} is not the checkpoint of chunk {chunk.index}.")
        return {}

    def _check_results(self, totals: TotalsByBasis) -> None:
        record = self._record
        for_reserves = with_measures(hedge_targets(record.model.basis.products), totals)
        if totals_hash(for_reserves) != totals_hash(record.totals_by_basis):
            self._fail(f"{schema.TOTALS} is not the sum of the checkpoints.")
        record.totals_by_basis = for_reserves
        run = reserve(record)
        for name, table in result_tables(run, totals[NET]).items():
            corrected = self.method_changes.segments if name == schema.RESERVES else []
            same_method = ~pl.col("segment").is_in(corrected)
            self._compare_table(name, record.table(name).filter(same_method), table.filter(same_method))
        self._compare_summary(run)

    def _compare_summary(self, run: Run) -> None:
        counts, total = self._summary.get("chunks"), len(self._manifest.chunks)
        if not any(counts == {"total": total, "computed": n, "reused": total - n} for n in range(total + 1)):
            self._fail(f"{SUMMARY} (chunks) is {counts}, but the run has {total:,} chunks.")
        written, rebuilt = dict(leaves(self._summary)), dict(leaves(run.summary() | {"chunks": counts}))
        scale = np.abs(run.scenario_reserves["reserve"].to_numpy()).max()
        for key in sorted((written | rebuilt).keys() - {"digest"}):
            was, now = written.get(key), rebuilt.get(key)
            if self.method_changes.explains_figure(key, was, now):
                continue
            if isinstance(was, float) and isinstance(now, float):
                self._compare(f"{SUMMARY} ({key})", [was, scale], [now, scale])
            elif was != now:
                self._fail(f"{SUMMARY} ({key}) is {was}, but the checkpoints give {now}.")

    def _check_recorded_figures(self) -> None:
        """Check that the digest and totals follow exactly from the recorded figures, whatever made those."""
        run = recorded_run(self._record, self._summary)
        implied = dict(leaves(run.summary() | {"digest": run_digest(run)}))
        for key, value in leaves(self._summary):
            if implied.get(key) != value:
                self._fail(f"{SUMMARY} ({key}) does not follow from the run's other figures.")
        for column, figures in {"reserve": run.filed, "gross_reserve": run.gross}.items():
            if figures and POLICY_RESERVES in self._manifest.files:
                self._check_shares(column, figures.to_allocate(run.filed))

    def _check_shares(self, column: str, reserves: Mapping[str, tuple[str, float | None]]) -> None:
        policies = pl.scan_parquet(io.BytesIO(self._record.read(POLICY_RESERVES)))
        sums = policies.group_by("segment").agg(total=pl.sum(column), size=pl.col(column).abs().sum())
        for name, total, size in sums.collect(engine="streaming").iter_rows():
            if not math.isclose(total, reserves[name][1] or 0, abs_tol=TOLERANCE * (size + 1)):
                self._fail(f"{POLICY_RESERVES} ({column}) does not add up to the reserve of segment {name}.")

    def _compare_chunk(self, name: str, result: ChunkResult) -> None:
        chunk, measures = result.chunk, self._record.model.measures(self._manifest.detail)
        both = with_measures(measures, from_parquet(self._record.read(chunk.file))), result.totals()
        same_platform = (exact_totals.labels_of(result.parquet) or {}).get("platform") == chunk.platform
        self._same_workers &= same_platform
        if totals_hash(both[0]) == totals_hash(both[1]):
            return
        stored, again = map(flattened, both)
        shapes = [{key: sums.coarse.shape for key, sums in totals.items()} for totals in (stored, again)]
        if (self._same_software and same_platform) or shapes[0] != shapes[1]:
            self._fail(f"{name}, projected again, differs from {chunk.file}.")
            return
        for segment, measure in again:
            accounts = {(segment, YEAR_END_ACCOUNT), (segment, f"{CEDED}_{YEAR_END_ACCOUNT}")} & again.keys()
            scale = ACCOUNT_SHARE * max(np.abs(again[key].floats()).max() for key in accounts)
            was, now = (np.append(totals[segment, measure].floats(), scale) for totals in (stored, again))
            self._compare(f"{name}, {measure} in {chunk.file},", was, now, same_platform)

    async def _check_filing(self, extracts: Sequence[Extract], executor: Executor) -> None:
        """Work out the filed totals and the reserves by policy from the in-force once more."""
        record, method_differs = self._record, bool(self.method_changes.segments)
        if FILED_TOTALS in self._manifest.files:
            stored = flattened(record.filed_totals)
            again = flattened(await total_for_filing(executor, record, extracts))
            for key in sorted(stored | again):
                periods = max(len(totals[key].coarse) for totals in (stored, again) if key in totals)
                was, now = (exact_totals.floats_of(totals, *key, periods) for totals in (stored, again))
                if self.method_changes.explains_net_premium(*key, float(was.sum()), float(now.sum())):
                    method_differs = True
                else:
                    self._compare(f"{FILED_TOTALS} ({', '.join(key)})", was, now, self._same_workers)
        if POLICY_RESERVES in self._manifest.files and not method_differs:
            run = await to_daemon_thread(reserve, record)
            with scratch_folder() as scratch:
                await allocate(executor, record, extracts, run.filed, run.gross, scratch / POLICY_RESERVES)
                await to_daemon_thread(self._compare_policy_reserves, scratch / POLICY_RESERVES)

    def _compare_policy_reserves(self, rebuilt: Path) -> None:
        """Compare one column at a time, since the file has a row for every policy."""
        stored = self._record.read(POLICY_RESERVES)
        for column in pl.scan_parquet(rebuilt).select(pl.col(pl.Float64)).collect_schema():
            files = (pl.read_parquet(file, columns=[column]) for file in (io.BytesIO(stored), rebuilt))
            was, now = (file[column].fill_null(0) for file in files)
            self._compare(f"{POLICY_RESERVES} ({column})", was, now, self._same_workers)

    def _compare_table(self, name: str, stored: pl.DataFrame, rebuilt: pl.DataFrame) -> None:
        without_amounts = [table.with_columns(pl.col(pl.Float64).is_null()) for table in (stored, rebuilt)]
        if stored.schema != rebuilt.schema or not without_amounts[0].equals(without_amounts[1]):
            self._fail(f"{name} has other rows or columns than the checkpoints give.")
            return
        for column in rebuilt.select(pl.col(pl.Float64)).columns:
            self._compare(f"{name} ({column})", stored[column].drop_nulls(), rebuilt[column].drop_nulls())

    def _compare(self, what: str, stored: ArrayLike, rebuilt: ArrayLike, same_platform: bool = True) -> None:
        """Demand equal bits from the same software on the same platform, and allow rounding elsewhere."""
        was, now = np.asarray(stored), np.asarray(rebuilt)
        gap = float(np.abs(was - now).max(initial=0) / (np.abs(now).max(initial=0) or 1))
        if gap <= (0 if self._same_software and same_platform else TOLERANCE):
            self.largest_gap = max(self.largest_gap, gap)
        else:
            self._fail(f"{what} differs from what was rebuilt, by {gap:.1e} of it.")

    def _raise_problems(self) -> None:
        if self._problems:
            lines = [f"{self._record.folder} failed verification:", *self._problems[:MOST_PROBLEMS]]
            if len(self._problems) > MOST_PROBLEMS:
                lines.append(f"There are {len(self._problems) - MOST_PROBLEMS:,} more problems.")
            raise RunError("\n- ".join(lines))


class MethodChanges:
    """The corrections to how reserves follow from cash flows since a run was made, and what they move.

    A difference that a correction explains is reported, and is no failure. Method 2 sells the bonds that
    outlast the liabilities, and takes net premiums from a product's own premiums instead of term's.
    """

    def __init__(self, record: RunRecord) -> None:
        self._record, self._is_method_1 = record, record.manifest.method_version == 1
        self.segments = [name for name, each in record.segments.items() if each.bonds and self._is_method_1]
        self._moved: list[str] = []

    def lines(self) -> list[str]:
        """Return the lines that `verify` prints about the corrections, or none if no figure has moved."""
        cause = "bonds that outlast the liabilities now bear their gain or loss"
        return [*(f"Segment {name}: {cause}." for name in self.segments), *self._moved] if self._moved else []

    def explains_figure(self, key: str, was: object, now: object) -> bool:
        """Return whether a correction may move this key of the summary, and note how far it has moved."""
        # A correction to one segment also moves the totals, and the shares of its category's minimum reserve.
        others = self._record.segments.keys() - self.segments
        fixed = {f"segments.{name}.{figure}" for name in others for figure in _OWN_FIGURES}
        if not self.segments or key in fixed or key.endswith(_NEVER_CORRECTED):
            return False
        is_reported = key.endswith(("_reserve", "exclusion_ratio"))
        if is_reported and isinstance(was, float) and isinstance(now, float) and not _is_close(was, now):
            style = ".2%" if key.endswith("ratio") else ",.2f"
            share = f", {now / was - 1:+.2%}" if was > 0 and key.endswith("reserve") else ""
            change = f"{now - was:+{style}}{share}"
            self._moved.append(f"  {key}: recorded {was:{style}}, now {now:{style}} ({change})")
        return True

    def explains_net_premium(self, segment: str, measure: str, was: float, now: float) -> bool:
        """Return whether a filed total differs because net premiums now follow the product's own premiums."""
        is_net_premium = measure.removeprefix(f"{GROSS}_") in (NET_PREMIUM_RESERVE, DEFERRED_PREMIUM)
        if not (is_net_premium and self._own_premiums and not _is_close(was, now)):
            return False
        self._moved.append(
            f"Segment {segment}: net premiums now follow the product's own premiums. Its {measure} was "
            f"recorded as {was:,.2f}, and is now {now:,.2f}."
        )
        return True

    def refuses_net_premiums(self) -> bool:
        """Return whether the run has net premiums that the current method cannot work out, and note why."""
        for premiums in self._own_premiums:
            if source := not_fixed_at_issue(premiums):
                self._moved.append(
                    f"The premiums of product {premiums.name} depend on {source}, so npr now refuses it. "
                    f"The run's {FILED_TOTALS} matches its hash, but was not worked out again."
                )
                return True
        return False

    @cached_property
    def _own_premiums(self) -> list[Formulas]:
        """These premium formulas differ from built-in term's, which method 1 assumed for every product."""
        products = self._record.model.basis.products if self._is_method_1 else ()
        pairs = [(x, record_product(term, x.features)[0]) for x in products if NPR_INTEREST in x.inputs]
        premiums = [(premium_formulas(own), premium_formulas(built_in)) for own, built_in in pairs]
        return [own for own, built_in in premiums if own.nodes != built_in.nodes]
