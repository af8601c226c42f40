import errno
import json
import pickle
import subprocess
import sys
from dataclasses import asdict
from datetime import date, datetime, timedelta, timezone

import fsspec
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import TypeAdapter, ValidationError

from seriatim.errors import InputError, RunError
from seriatim.io.cells import Kind, Reader, infer_format
from seriatim.io.format import FileFormat
from seriatim.io.parts import Part
from seriatim.io.tables import open_parts


def parquet(path, ids):
    path.parent.mkdir(parents=True, exist_ok=True)
    pl.DataFrame({"Policy ID": ids}).write_parquet(path, row_group_size=3)
    return path


def test_folders_and_patterns_give_every_file_in_order(read, save, tmp_path):
    folder = tmp_path / "q4 [final]"
    parquet(folder / "p10.parquet", [10])
    parquet(folder / "p2.parquet", [2])
    for name in ("_SUCCESS", ".p2.crc", "~$p.xlsx"):
        save("", f"q4 [final]/{name}")
    save("policy_id\n3\n", "q4 [final]/p3.csv")
    assert read(folder)["policy_id"].to_list() == ["2", "3", "10"]
    assert read(folder / "*.parquet")["policy_id"].to_list() == ["2", "10"]
    assert read(parquet(folder / "p[2].parquet", [5]))["policy_id"].to_list() == ["5"]
    save("?", "q4 [final]/more.sas7bdat")
    with pytest.raises(InputError, match=r"more\.sas7bdat"):
        read(folder)


def test_hive_partitions_become_columns(read, tmp_path):
    parquet(tmp_path / "Plan=T%2F20/a.parquet", [1])
    parquet(tmp_path / "Plan=__HIVE_DEFAULT_PARTITION__/a.parquet", [2])
    for source in (tmp_path, tmp_path / "*/*.parquet"):
        table = read(source, {"policy_id": Kind.TEXT, "plan": Kind.TEXT})
        assert table.select("policy_id", "plan").rows() == [("1", "T/20"), ("2", None)]


def test_missing_and_damaged_files(read, save, tmp_path):
    with pytest.raises(InputError, match=r"nothing\.csv: no such file"):
        read(tmp_path / "nothing.csv")
    with pytest.raises(InputError, match="no files were found"):
        read(tmp_path / "*.csv")
    whole = parquet(tmp_path / "a.parquet", list(range(9))).read_bytes()
    for content in (whole[:-20], b"policy_id\n1\n", whole[:4] + b"\xff" * 60 + whole[64:]):
        with pytest.raises(InputError, match=r"bad\.parquet.*corrupt"):
            read(save(content, "bad.parquet"))


def test_frames(read):
    polars = pl.DataFrame({"Policy ID": [7, 8], "face_amount": [1.5, None]})
    pandas = pd.DataFrame({"Policy ID": [7.0, "8"], "face_amount": [1.5, float("nan")]})
    for frame in (polars, polars.lazy(), pandas, pandas.set_index("Policy ID")):
        assert read(frame).rows() == [("7", 1.5, "in-force", 1), ("8", None, "in-force", 2)]
    with pytest.raises(InputError, match="both mean policy_id"):
        read(pd.DataFrame([[1, 2]], columns=["policy_id", "policy_id"]))


def test_parts_and_readers_are_plain_data(tmp_path):
    path = parquet(tmp_path / "a.parquet", list(range(10)))
    [part] = open_parts(path, label="x", staging=tmp_path, expect=["policy_id"])
    [reader] = infer_format([part], {"policy_id": Kind.TEXT, "premium": Kind.NUMBER}, FileFormat())
    for value, cls in ((part, Part), (reader, Reader)):
        assert TypeAdapter(cls).validate_json(json.dumps(asdict(value))) == value
        assert pickle.loads(pickle.dumps(value)) == value
    assert reader.typed(part.scan(4, 2).collect()).rows() == [(5, "4", None), (6, "5", None)]


def test_format_refuses_unknown_settings_and_survives_a_manifest():
    for wrong in ({"decimals": ","}, {"a.csv": {"decimals": ","}}, {"encoding": "ansi-ish"}):
        with pytest.raises(ValidationError):
            FileFormat(**wrong)
    format = FileFormat(**{"sheet": "A", "a.csv": {"decimal": ","}})
    restored = FileFormat.model_validate_json(format.model_dump_json())
    assert restored.for_file("/data/a.csv") == FileFormat(sheet="A", decimal=",")
    assert restored.for_file("/data/data.csv") == FileFormat(sheet="A")


def test_parquet_needs_no_text_or_workbook_library(tmp_path):
    script = (
        "import sys; from seriatim.io.tables import open_parts;"
        "open_parts(sys.argv[1], label='', staging='', expect=[])[0].scan().collect();"
        "print(sorted({'chardet', 'clevercsv', 'fastexcel', 'pandas', 's3fs'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, parquet(tmp_path / "a.parquet", [1])]
    assert subprocess.check_output(command, text=True).strip() == "[]"


def test_sparks_timestamps_are_right_in_any_year(read, tmp_path):
    moments = [datetime(2015, 3, 31), datetime(9999, 12, 31)]
    table = pa.table({"policy_id": ["A", "B"], "issue_date": moments})
    pq.write_table(
        table, file := tmp_path / "spark.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    fsspec.filesystem("memory").put_file(str(file), "/spark.parquet")
    for source in (file, "memory://spark.parquet"):
        assert read(source)["issue_date"].to_list() == [moment.date() for moment in moments]


def test_a_zone_that_is_an_offset_keeps_its_day_and_its_moment(read, tmp_path):
    midnight = datetime(2015, 3, 31, tzinfo=timezone(timedelta(hours=5, minutes=30)))
    table = pa.table({"policy_id": ["A"], "issue_date": [midnight], "reported_at": [midnight]})
    pq.write_table(table, tmp_path / "india.parquet")
    kinds = {"policy_id": Kind.TEXT, "issue_date": Kind.DATE, "reported_at": Kind.TIMESTAMP}
    for source in (tmp_path / "india.parquet", table.to_pandas()):
        assert read(source, kinds).row(0)[1:3] == (date(2015, 3, 31), datetime(2015, 3, 30, 18, 30))


@pytest.mark.parametrize("is_frame", [False, True])
def test_a_full_temporary_folder_is_named(read, save, monkeypatch, is_frame):
    def full(*_, **__):
        raise OSError("No space left on device (os error 28)") if is_frame else OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(pq.ParquetWriter, "write_table", full)
    monkeypatch.setattr(pl.LazyFrame, "sink_parquet", full)
    with pytest.raises(RunError, match=r"temporary folder .* filled up.*TMPDIR"):
        read(pl.DataFrame({"policy_id": ["A"]}) if is_frame else save("policy_id\nA\n"))
