import hashlib
import io
import os
from pathlib import Path

import fsspec
import polars as pl
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer

from seriatim.errors import InputError
from seriatim.io import storage
from seriatim.io.tables import open_parts


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy-key")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        filesystem, bucket = storage.resolve("s3://reading")
        filesystem.mkdir(bucket)
        content = io.BytesIO()
        pl.DataFrame({"Policy ID": range(100), "other": 1}).write_parquet(content, row_group_size=10)
        filesystem.pipe("reading/block/a.parquet", content.getvalue())
        yield filesystem
    server.stop()


def test_a_remote_folder_is_listed_afresh(s3, read):
    assert read("s3://reading/block").height == 100
    s3.pipe("reading/block/b.csv", b"policy_id\n007\n")
    assert read("s3://reading/block/").row(-1) == ("007", "block/b.csv", 2)
    assert read("s3://reading/block/*.csv").height == 1
    assert storage.sha256("s3://reading/block/b.csv") == hashlib.sha256(b"policy_id\n007\n").hexdigest()
    with pytest.raises(InputError, match="no such file"):
        read("s3://reading/nothing.parquet")


def test_a_remote_slice_fetches_only_its_row_groups(s3, tmp_path, monkeypatch):
    [part] = open_parts("s3://reading/block/a.parquet", label="x", staging=tmp_path, expect=[])
    fetched, fetch = [], pq.ParquetFile.read_row_group

    def spy(file, group, columns, **options):
        fetched.append((group, columns))
        return fetch(file, group, columns, **options)

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", spy)
    assert part.scan(79, 2).select("_row", "policy_id").collect().rows() == [(80, 79), (81, 80)]
    assert fetched == [(7, ["Policy ID"]), (8, ["Policy ID"])]
    assert part.scan(95, 50).select(pl.len()).collect().item() == 5
    assert part.scan(50).filter(pl.col("policy_id") == 60).collect()["_row"].to_list() == [61]
    assert part.scan(200, 5).collect().is_empty()


def test_a_storage_failure_in_a_scan_keeps_its_type_so_that_it_can_be_retried(s3, tmp_path, monkeypatch):
    [part] = open_parts("s3://reading/block/a.parquet", label="x", staging=tmp_path, expect=[])

    def fail(*_, **__):
        raise ConnectionError("cut")

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", fail)
    with pytest.raises(ConnectionError):
        part.scan(0, 5).collect()


def test_a_missing_s3_library_names_the_package(monkeypatch):
    def missing(*_, **__):
        raise ImportError("s3fs")

    monkeypatch.setattr(fsspec, "url_to_fs", missing)
    with pytest.raises(InputError, match="pip install s3fs"):
        storage.resolve("s3://unused/a.parquet")


def test_absolute(tmp_path):
    assert storage.absolute("../b.csv", tmp_path / "a") == str(tmp_path / "b.csv")
    assert storage.absolute("~/b.csv", tmp_path) == str(Path.home() / "b.csv")
    assert storage.absolute("s3://b/c", tmp_path) == storage.absolute("c", "s3://b/") == "s3://b/c"


def test_no_credential_reaches_a_message(monkeypatch, read):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2/key")
    text = "at s3://me:p/w@b/k?X-Amz-Signature=abc with hunter2/key in s3://b/part-?.csv"
    assert storage.redact(text) == "at s3://b/k with *** in s3://b/part-?.csv"
    with pytest.raises(InputError, match=r"^memory://b/k: a URL with a password"):
        read("memory://me:pw@b/k")
