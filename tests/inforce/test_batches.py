"""Rows are checked and resolved many at a time, and each comes out as it would alone."""

import hashlib
import struct
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import seriatim
from cluster.rig import local_cluster
from seriatim.inputs.block import check_block
from seriatim.inputs.inforce.extract import BATCH_ROWS, content_hash
from seriatim.inputs.inforce.policies import policies_by_product
from seriatim.projection.chunks import ResourceEstimate, Workload, chunk_hash, make_chunks, plan_chunks
from seriatim.runtime.cluster import THIS_MACHINE
from support import flat_table, one_plan


def resolved(valuation, folder):
    block = check_block(valuation, folder)
    [policies] = policies_by_product(block.extracts[0].read(0, block.stats.rows), block.basis, block.rates)
    return policies.values


def test_a_hash_is_of_the_names_and_the_cells_as_read():
    cells = pl.DataFrame({"id": ["é", None], "day": [None, date(1970, 1, 3)], "flag": [True, False]})
    content = [
        b"day\x002\0" + struct.pack("<2d", float("inf"), 2),
        b"flag\x002\0" + struct.pack("<2d", 1, 0),
        "id\x002\0é\0".encode(),
    ]
    assert content_hash(cells) == hashlib.sha256(b"".join(content)).hexdigest()


def test_light_rows_are_cut_into_the_batches_that_the_check_hashed(tmp_path):
    valuation, rows = one_plan(), BATCH_ROWS + 10
    inforce = valuation.inforce[[0] * rows].with_columns(policy_id=pl.row_index())
    block = check_block(valuation.replace(inforce=inforce), tmp_path)
    workload, estimate = Workload.of(block), ResourceEstimate(shared=0, totals=0, workspace=0)
    assert list(workload.hashes) == [(0, 0, BATCH_ROWS), (0, BATCH_ROWS, 10)]
    layout = plan_chunks(workload, estimate, [THIS_MACHINE], is_local=True)
    assert [span for spans in layout for span in spans] == list(workload.hashes)
    uneven = plan_chunks(workload, estimate, [THIS_MACHINE], is_local=True, chunk_rows=BATCH_ROWS - 7)
    for chunk in [*make_chunks(layout, workload), *make_chunks(uneven, workload)]:
        hashes = [content_hash(block.extracts[0].read(offset, rows)) for _, offset, rows in chunk.spans]
        assert chunk.input_hash == chunk_hash(hashes)


def test_a_chunk_of_several_batches_gives_what_each_gives_alone():
    valuation = one_plan(mortality_tables={"table": flat_table(0.01)}, segments={"term": {"standard": "pv"}})
    faces = pl.row_index() + 1
    inforce = valuation.inforce[[0] * (BATCH_ROWS + 10)].with_columns(policy_id=faces, face_amount=faces)
    with local_cluster() as cluster:  # Its worker is sent the rows.
        run = seriatim.value(valuation.replace(inforce=inforce), scheduler=cluster)
    assert [len(chunk.spans) for chunk in run.manifest.chunks] == [2]
    assert run.digest == seriatim.value(valuation.replace(inforce=inforce), chunk_rows=60_000).digest
    expected = inforce["face_amount"].to_numpy() * (1 - 0.99 ** (59 / 12))
    np.testing.assert_allclose(seriatim.contributions(run)["contribution"], expected)


@pytest.mark.parametrize("on", [date(2027, 2, 28), date(2027, 3, 30)])
def test_durations_are_the_same_when_policies_outnumber_their_days(on, tmp_path):
    days = [date(2026, 12, 25) + timedelta(day) for day in range(40)]
    rows = [{"issue_date": day} for day in 2 * days]
    begun = [
        sum(pl.select(pl.lit(day).dt.offset_by(f"{months}mo")).item() <= on for months in range(5))
        for day in days
    ]
    assert resolved(one_plan(rows=rows, valuation_date=on), tmp_path)["_duration"].to_list() == 2 * begun


@pytest.mark.parametrize("count", [1, 3, 20])
def test_each_row_gets_its_own_table_however_many_there_are(count, tmp_path):
    positions = np.random.default_rng(1).integers(0, count, 100).tolist()
    valuation = one_plan(
        rows=[{"mortality_table": f"t{position}" if position else None} for position in positions],
        plan={"mortality_table": "t0"},
        mortality_tables={f"t{position}": flat_table(0, range(40, 50)) for position in range(count)},
    )
    assert resolved(valuation, tmp_path)["mortality_table"].to_list() == positions


def test_control_totals_lose_nothing_beside_the_largest_amounts():
    rows = [{"face_amount": 2.0**46}] + 1000 * [{"face_amount": 0.001}]
    assert seriatim.check(one_plan(rows=rows)).control_totals["face_amount"].item() == 2**46 + 1
