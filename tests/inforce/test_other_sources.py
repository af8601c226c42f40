"""Prophet model point files, Arrow tables and Dask frames are read as a plain table is."""

import dask
import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pytest

import seriatim
from support import one_plan

MODEL_POINTS = """OUTPUT_FORMAT,mpfile
NUMLINES,2
VARIABLE_TYPES,T1,T10,I,N
!,ENTRY_DATE,AGE_AT_ENTRY,SUM_ASSURED
&,ENTRY_DATE,AGE_AT_ENTRY,SUM_ASSURED
*,"2024-05-01",41,120000
*,"2025-11-01",36,80000

##END##
"""
ROWS = {
    "policy_id": ["007", "008", "009"],
    "issue_date": ["2026-12-01"] * 3,
    "issue_age": [40, 41, 42],
    "face_amount": [1.5, 20, 300],
}


def checking(folder, text):
    (folder / "plan.rpt").write_text(text, newline="\r\n")
    columns = {"issue_date": "ENTRY_DATE", "issue_age": "AGE_AT_ENTRY", "face_amount": "SUM_ASSURED"}
    derived = {"policy_id": "file_name() || ':' || row_number()", "plan": "file_name()"}
    return seriatim.check(one_plan(inforce=folder, columns=columns, derived=derived))


def test_only_the_starred_lines_of_a_model_point_file_are_data(tmp_path):
    assert checking(tmp_path, MODEL_POINTS).control_totals["rows", "face_amount"].row(0) == (2, 200_000)
    with pytest.raises(seriatim.InputError, match=r'row 7 \(id plan:7, "old"\)'):
        checking(tmp_path, MODEL_POINTS.replace(",36,", ",old,"))


def test_a_model_point_file_that_has_lost_a_line_is_refused(tmp_path):
    with pytest.raises(seriatim.InputError, match=r"NUMLINES is 2, but the file has 1 line marked"):
        checking(tmp_path, MODEL_POINTS.replace('*,"2025', ',"2025'))


@pytest.mark.parametrize("make", [pa.table, pa.record_batch, lambda rows: dd.from_dict(rows, npartitions=2)])
def test_arrow_tables_and_dask_frames_are_read(make):
    totals = seriatim.check(one_plan(inforce=make(ROWS))).control_totals
    assert totals["rows", "face_amount"].row(0) == (3, 321.5)


def test_a_dask_frame_is_computed_once_and_keeps_what_its_first_partition_did_not_show():
    computed = []

    def partition(row, face):
        computed.append(row)
        return pd.DataFrame(ROWS)[row : row + 1].assign(face_amount=face)

    parts = [dask.delayed(partition)(*each) for each in [(0, 1), (1, 2.5)]]
    frame = dd.from_delayed(parts, meta=pd.DataFrame(ROWS).assign(face_amount=1), verify_meta=False)
    valuation = one_plan(inforce=frame)
    assert "a lazy frame" in repr(valuation)
    assert seriatim.check(valuation).control_totals["face_amount"].item() == 3.5
    assert computed == [0, 1]
