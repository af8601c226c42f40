from dataclasses import replace

import polars as pl

import seriatim
from filed.test_statutory import with_carried
from seriatim.analysis.revaluation import Conditions, revalue
from seriatim.analysis.staging import stage
from seriatim.inputs.inforce.extract import typed_batches
from seriatim.runtime.executor import Executor


def test_a_statutory_run_is_found_again_and_changed_rows_give_what_a_valuation_gives(tmp_path):
    valuation, doubled = with_carried(), pl.col("face_amount") * pl.when(plan="term").then(2).otherwise(1)
    run = seriatim.value(valuation, chunk_scenarios=4)
    changed = seriatim.value(valuation.replace(inforce=valuation.inforce.with_columns(doubled)))
    extracts, executor, known = run.record.extracts(), Executor(), Conditions.of(run)
    rows = stage((batch.with_columns(doubled) for batch in typed_batches(extracts)), tmp_path)

    async def figures():
        blank = replace(known, totals_by_basis={}, filed_totals={})
        return [
            (await revalue(executor, known)).figures,
            (await revalue(executor, blank, extracts, stale=run.segments, chunks=run.record.chunks)).figures,
            (await revalue(executor, known, rows, stale=["term"])).figures,
        ]

    assert executor.run(figures()) == [run.filed, run.filed, changed.filed]
    assert run.filed != changed.filed
