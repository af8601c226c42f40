"""From the sum of a run's checkpoints to its results, and writing them."""

from dataclasses import replace
from functools import partial

import polars as pl

from seriatim import storage
from seriatim.execution.coordinator import abandonable
from seriatim.inputs.block import Block
from seriatim.scratch import scratch_folder
from seriatim.valuation.checkpoints import Reduction
from seriatim.valuation.filing.allocating import allocate
from seriatim.valuation.filing.totalling import total_for_filing
from seriatim.valuation.folder import (
    CASHFLOWS,
    FILED_TOTALS,
    MANIFEST,
    POLICY_RESERVES,
    RESERVES,
    SUMMARY,
    TOTALS,
    Folder,
)
from seriatim.valuation.manifest import Manifest, as_json, sha256
from seriatim.valuation.options import Options
from seriatim.valuation.record import Record, keep_inputs, parquet
from seriatim.valuation.reserving import cashflows_frame
from seriatim.valuation.run import Run
from seriatim.valuation.totals import Totals, to_parquet
from seriatim_kernels.formulas.measures import FOR_RESERVES


async def finish(
    block: Block, folder: Folder, manifest: Manifest, reduction: Reduction, reused: int, options: Options
) -> Run:
    """Reserve the block and write its results. The summary comes last, and marks the folder finished."""
    record = await abandonable(partial(_record, block, folder, manifest, reduction))
    if block.deterministic_scenarios or any(segment.has_npr for segment in block.segments.values()):
        record.filed_totals = await total_for_filing(record, block.extracts, options)
    total = len(manifest.chunks)
    chunks = {"total": total, "computed": total - reused, "reused": reused}
    run = (await abandonable(partial(Run.reserved, record.manifest, record, chunks))).accepted()
    if block.valuation.policy_reserves:
        with scratch_folder() as scratch:
            path = scratch / POLICY_RESERVES
            run = run.allocated(await allocate(run, block.extracts, path, options))
            await abandonable(partial(folder.copy_in, POLICY_RESERVES, path))
            run.manifest.files[POLICY_RESERVES] = await abandonable(partial(storage.sha256, str(path)))
    await abandonable(partial(_write, run, reduction.totals))
    return run


def result_tables(run: Run, totals: Totals) -> dict[str, pl.DataFrame]:
    """By file name. `verify` rebuilds each of these, and compares it with the stored one."""
    tables = {RESERVES: run.scenario_reserves}
    if run.manifest.detail:
        tables[CASHFLOWS] = cashflows_frame(run.manifest.segments, totals, run.scenario_ids)
    return tables


def _record(block: Block, folder: Folder, manifest: Manifest, reduction: Reduction) -> Record:
    manifest = replace(manifest, chunks=reduction.chunks, files=keep_inputs(block, folder) | reduction.files)
    record = Record(folder, manifest)
    record.scenarios = block.scenarios
    record.totals = {key: sums for key, sums in reduction.totals.items() if key[1] in FOR_RESERVES}
    return record


def _write(run: Run, totals: Totals) -> None:
    folder, manifest = run.record.folder, run.manifest

    def write(name: str, content: bytes) -> None:
        folder.write(name, content)
        manifest.files[name] = sha256(content)

    write(TOTALS, to_parquet(run.record.totals, {}))
    if run.record.filed_totals:
        write(FILED_TOTALS, to_parquet(run.record.filed_totals, {}))
    for name, table in result_tables(run, totals).items():
        write(name, parquet(table))
    folder.write(MANIFEST, content := manifest.to_json())
    folder.write(SUMMARY, as_json(run.summary() | {"manifest_sha256": sha256(content)}))
