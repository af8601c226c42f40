"""Check every row of the in-force against the rules, and add up what planning a run needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from seriatim.inputs import standard_projection
from seriatim.inputs.basis import Basis, Rates
from seriatim.inputs.filing_rules import FilingRules
from seriatim.inputs.inforce import rules
from seriatim.inputs.inforce.columns import IDENTIFYING
from seriatim.inputs.inforce.duplicates import HashFiles, duplicate_faults, start_shuffle
from seriatim.inputs.inforce.extract import BATCH_ROWS, Extract, content_hash
from seriatim.inputs.inforce.opening import settings_for_workers
from seriatim.inputs.inforce.policies import classify, policies_by_product
from seriatim.inputs.inforce.stats import InforceStats
from seriatim.inputs.inforce.tasks import Runner, Task, as_tasks, grouped
from seriatim.inputs.inforce.violations import Violation, rows_at_fault
from seriatim.inputs.valuation import Valuation
from seriatim.io.faults import FAULT_SCHEMA, Faults, faulty_cells
from seriatim.io.files import reading
from seriatim.io.parts import ROW


def check_inforce(
    extracts: Sequence[Extract],
    valuation: Valuation,
    basis: Basis,
    rates: Rates,
    funds_known: bool,
    scratch: Path,
    faults: Faults,
    runner: Runner,
) -> InforceStats:
    """Add every faulty cell to `faults`, and return what the rows add up to, wherever the tasks run."""
    rows = sum(extract.rows for extract in extracts)
    groups = _sharing_a_batch(
        [
            (position, offset, min(BATCH_ROWS, extract.rows - offset))
            for position, extract in enumerate(extracts)
            for offset in range(0, extract.rows, BATCH_ROWS)
        ]
    )
    ids = None if runner.is_remote(extracts) else HashFiles(rows, scratch)
    repeated = ids.repeated if ids else start_shuffle(extracts, groups, scratch, runner)
    checker = _Checker(extracts, settings_for_workers(valuation), basis, rates, funds_known, ids)
    stats, filing = InforceStats(basis), FilingRules(valuation, basis, rates)
    for found in runner.map("check", checker.check, as_tasks(groups), extracts):
        stats.merge(found.stats)
        filing.merge(found.filing)
        faults.merge(found.faults)
    for repeats in duplicate_faults(extracts, groups, repeated(), runner):
        faults.add(_under_headers(repeats, extracts))
    faults.note(*filing.problems(stats.ceding))
    return stats


@dataclass(frozen=True)
class _Findings:
    stats: InforceStats
    filing: FilingRules
    faults: Faults


@dataclass(frozen=True)
class _Checker:
    """A checker holds what a worker needs to check any of the in-force's rows."""

    extracts: Sequence[Extract]
    valuation: Valuation
    basis: Basis
    rates: Rates
    funds_known: bool
    ids: HashFiles | None

    def check(self, task: Task) -> _Findings:
        stats = InforceStats(self.basis, all_rows=sum(extract.rows for extract in self.extracts))
        found = _Findings(stats, FilingRules(self.valuation, self.basis, self.rates), Faults())
        for group in _sharing_a_batch(task):
            cells, unreadable = self._read(group, stats)
            if self.ids:
                self.ids.add(cells["policy_id"])
            self._apply_rules(cells, unreadable, found)
        return found

    def _read(self, group: Task, stats: InforceStats) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the typed cells and the faults of parsing them, and note the hash of each batch."""
        typed, unreadable = [], []
        for position, offset, rows in group:
            extract = self.extracts[position]
            with reading(extract.name):
                cells = extract.typed(raw := extract.raw(offset, rows))
                stats.hashes[position, offset, len(cells)] = content_hash(cells)
                unreadable.append(extract.unreadable(raw, cells))
                typed.append(cells := cells.with_columns(_file=pl.lit(extract.name)))
                ambiguous = rules.ambiguous_cells(extract, raw, cells, self.basis)
                unreadable += [_faults(cells, violation) for violation in ambiguous]
        return pl.concat(typed), pl.concat(unreadable)

    def _apply_rules(self, cells: pl.DataFrame, unreadable: pl.DataFrame, found: _Findings) -> None:
        basis, rates = self.basis, self.rates
        every_input = {key for product in basis.products for key in product.inputs} - IDENTIFYING.keys()
        classified = classify(cells, basis)
        broken = [_faults(cells, each) for each in rules.identity_violations(cells, classified, basis)]
        # An unreadable input is a fault only on the rows whose product reads it.
        needed = [unreadable.filter(~pl.col("column").is_in(every_input))] if len(unreadable) else []
        for policies in policies_by_product(cells, basis, rates, classified):
            if len(unreadable):
                rows = policies.frame.select(file="_file", row=ROW)
                inputs = unreadable.filter(pl.col("column").is_in(list(policies.formulas.inputs)))
                needed.append(inputs.join(rows, on=["file", "row"], how="semi"))
            violations = rules.input_violations(policies, basis, self.funds_known)
            violations += rules.coverage_violations(policies, basis)
            violations += found.filing.violations(policies)
            violations += standard_projection.row_violations(policies)
            broken += [_faults(policies.frame, violation) for violation in violations]
            found.stats.add(policies, rows_at_fault(violations))
        found.stats.end_batch(len(cells))
        if needed or broken:
            found.faults.add(_under_headers(_merge_faults(needed, broken), self.extracts))


def _sharing_a_batch(batches: Task) -> list[Task]:
    """Group the batches of small files, which are then checked together and share the fixed cost of that."""
    return list(grouped(batches, lambda batch: batch[2], BATCH_ROWS))


def _faults(cells: pl.DataFrame, violation: Violation) -> pl.DataFrame:
    rows, problem, value = violation.to_frame(cells), pl.col("_problem"), pl.col("_value")
    return faulty_cells(rows, violation.column, problem, value=value, id_column="policy_id")


def _merge_faults(unreadable: list[pl.DataFrame], broken: list[pl.DataFrame]) -> pl.DataFrame:
    """Return the faults in the order of the rows. An unreadable cell is not also reported as missing."""
    cell = ["file", "row", "column"]
    first, second = (pl.concat([FAULT_SCHEMA.to_frame(), *each]) for each in (unreadable, broken))
    return pl.concat([first, second.join(first, on=cell, how="anti")]).sort(cell, maintain_order=True)


def _under_headers(faults: pl.DataFrame, extracts: Sequence[Extract]) -> pl.DataFrame:
    return faults.with_columns(pl.col("column").replace(extracts[0].names))
