"""Many small in-force files are packed into few chunks, and give the result of one file."""

from datetime import date

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import seriatim
from support import flat_table, one_plan

FILES, ROWS_PER_FILE = 40, 3

BLOCK = pl.DataFrame(
    {
        "policy_id": f"P{row}",
        "issue_date": date(2024 + row % 3, 1 + row % 12, 1),
        "issue_age": 30 + row % 25,
        "face_amount": 1000.25 * (1 + row),
        "segment": "east" if row % 2 else "west",
        # Every row of some files is left out, and only one row of others.
        "book": "sold" if row // ROWS_PER_FILE % 7 == 0 or row % 5 == 0 else "own",
    }
    for row in range(FILES * ROWS_PER_FILE)
)


def valuation_of(inforce, where=None):
    return one_plan(
        plan={"lapse_rate": 0.05},
        inforce=inforce,
        where=where,
        mortality_tables={"table": flat_table(0.01)},
    )


def split(folder, suffixes):
    folder.mkdir()
    for number, rows in enumerate(BLOCK.iter_slices(ROWS_PER_FILE)):
        suffix = suffixes[number % len(suffixes)]
        getattr(rows, f"write_{suffix}")(folder / f"{number:03d}.{suffix}")
    return folder


@pytest.mark.parametrize(
    ("suffixes", "where"),
    [(["parquet"], None), (["parquet", "csv"], None), (["parquet", "csv"], "book = 'own'")],
)
def test_small_files_share_one_chunk_and_give_the_result_of_one_file(suffixes, where, tmp_path):
    BLOCK.write_parquet(tmp_path / "whole.parquet")
    whole = seriatim.value(valuation_of(tmp_path / "whole.parquet", where), detail=True)
    files = valuation_of(split(tmp_path / "files", suffixes), where)
    packed = seriatim.value(files, tmp_path / "run", detail=True)

    assert len(list((tmp_path / "run" / "chunks").iterdir())) == 1
    assert packed.stochastic_reserve == whole.stochastic_reserve > 0
    assert packed.digest == whole.digest
    assert_frame_equal(packed.cashflows, whole.cashflows, check_exact=True)

    kept = BLOCK.filter(book="own") if where else BLOCK
    checked = seriatim.check(files)
    assert checked.control_totals["rows", "face_amount"].rows() == [(len(kept), kept["face_amount"].sum())]
    assert checked.left_out.get("rows", 0) == len(BLOCK) - len(kept)
    assert seriatim.verify(tmp_path / "run", recompute=True).recomputed == 1


def test_packed_chunks_keep_to_chunk_rows_and_are_reused(tmp_path):
    valuation = valuation_of(split(tmp_path / "files", ["csv", "parquet"]))
    run = seriatim.value(valuation, tmp_path / "run", chunk_rows=10 * ROWS_PER_FILE)
    assert run.chunks["total"] == FILES // 10
    assert run.digest == seriatim.value(valuation_of(BLOCK)).digest

    (tmp_path / "run" / "chunks" / "chunk_000002.parquet").unlink()
    again = seriatim.value(valuation, tmp_path / "run", chunk_rows=10 * ROWS_PER_FILE)
    assert (again.chunks["computed"], again.digest) == (1, run.digest)
