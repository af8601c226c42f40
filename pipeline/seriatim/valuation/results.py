"""From the sum of a run's checkpoints to its results, and writing them."""

from dataclasses import replace
from functools import partial

import polars as pl

from seriatim.execution.coordinator import abandonable
from seriatim.inputs.block import Block
from seriatim.valuation.checkpoints import Reduction
from seriatim.valuation.folder import CASHFLOWS, MANIFEST, RESERVES, SUMMARY, TOTALS, Folder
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
    run = await abandonable(partial(_reserve, block, folder, manifest, reduction, reused))
    await abandonable(partial(_write, run, reduction.totals))
    return run


def result_tables(run: Run, totals: Totals) -> dict[str, pl.DataFrame]:
    """By file name. `verify` rebuilds each of these, and compares it with the stored one."""
    tables = {RESERVES: run.scenario_reserves}
    if run.manifest.detail:
        tables[CASHFLOWS] = cashflows_frame(run.manifest.segments, totals, run.scenario_ids)
    return tables


def _reserve(block: Block, folder: Folder, manifest: Manifest, reduction: Reduction, reused: int) -> Run:
    manifest = replace(manifest, chunks=reduction.chunks, files=keep_inputs(block, folder) | reduction.files)
    record = Record(folder, manifest)
    record.scenarios = block.scenarios
    record.totals = {key: sums for key, sums in reduction.totals.items() if key[1] in FOR_RESERVES}
    total = len(manifest.chunks)
    return Run.reserved(manifest, record, {"total": total, "computed": total - reused, "reused": reused})


def _write(run: Run, totals: Totals) -> None:
    folder, manifest = run.record.folder, run.manifest

    def write(name: str, content: bytes) -> None:
        folder.write(name, content)
        manifest.files[name] = sha256(content)

    write(TOTALS, to_parquet(run.record.totals, {}))
    for name, table in result_tables(run, totals).items():
        write(name, parquet(table))
    folder.write(MANIFEST, content := manifest.to_json())
    folder.write(SUMMARY, as_json(run.summary() | {"manifest_sha256": sha256(content)}))
