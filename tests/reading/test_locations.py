"""Paths, patterns and URLs name the files that their user would expect."""

from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from seriatim.errors import InputError
from seriatim.io import storage
from seriatim.io.files import locate


def names(source):
    return [Path(file.location).name for file in locate(source)]


@pytest.fixture
def extracts(save, tmp_path):
    for name in ("all/east/a.csv", "all/east/B.CSV", "elsewhere/west/c.csv"):
        save("policy_id\n1\n", name)
    (tmp_path / "all" / "west").symlink_to(tmp_path / "elsewhere" / "west")
    return tmp_path / "all"


@pytest.mark.parametrize("pattern", ["*", "*/*.csv", "**/*.csv", "**", "[ew]*/*.Csv"])
def test_a_pattern_gives_the_same_files_as_the_folder(extracts, pattern):
    assert names(extracts / pattern) == names(extracts) == ["B.CSV", "a.csv", "c.csv"]


@pytest.mark.parametrize("link", ["north", "east/d.csv"])
@pytest.mark.parametrize("pattern", ["", "*/*.csv", "**/*.csv"])
def test_a_broken_link_is_refused(extracts, link, pattern):
    (extracts / link).symlink_to(extracts / "gone")
    with pytest.raises(InputError, match="a link to something that is not there"):
        locate(extracts / pattern)


def test_a_folder_that_cannot_be_opened_is_refused(extracts, monkeypatch):
    def iterdir(folder, listing=Path.iterdir):
        if folder.name == "west":
            raise PermissionError(13, "Permission denied", str(folder))
        return listing(folder)

    monkeypatch.setattr(Path, "iterdir", iterdir)
    with pytest.raises(InputError, match=r"Permission denied.*west"):
        locate(extracts / "*/*.csv")


@pytest.mark.parametrize(
    "source", ["delta/*/*.parquet", "delta/plan=A", "*/plan=A/*.parquet", "**/*.parquet"]
)
def test_no_pattern_reads_a_delta_table(save, tmp_path, source):
    save("{}", "delta/_delta_log/0.json")
    save("PAR1", "delta/plan=A/1.parquet")
    with pytest.raises(InputError, match="a Delta table"):
        locate(tmp_path / source)


def test_two_dots_lead_where_the_system_takes_them(extracts, save):
    save("right", "elsewhere/inforce.csv")
    save("wrong", "all/inforce.csv")
    location = storage.absolute("../inforce.csv", extracts / "west")
    assert Path(location).read_text() == (extracts / "west/../inforce.csv").read_text() == "right"
    assert storage.absolute("../a.csv", "s3://bucket/2026/q4") == "s3://bucket/2026/a.csv"


@pytest.mark.parametrize(
    "location",
    [
        Path("s3://bucket/run"),
        Path("/data", "s3://bucket/run"),
        "s3:\\bucket\\run",
        " s3://bucket/run",
        "s3//bucket/run",
        "'postgresql://user:hunter2@host/db'",
        "postgresql//user:hunter2@host/db",
    ],
)
def test_a_spoilt_url_is_no_local_path(location):
    with pytest.raises(InputError, match="looks like a URL") as raised:
        storage.absolute(location)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("file:///data/year%20end/a.csv", "/data/year end/a.csv"),
        ("file://localhost/data/a.csv", "/data/a.csv"),
        ("file:///C:/data/a.csv", "C:/data/a.csv"),
        ("file://server/share/a.csv", "//server/share/a.csv"),
        ("/data//s3/100%20/a.csv", "/data/s3/100%20/a.csv"),
    ],
)
def test_a_file_url_is_the_path_that_it_stands_for(url, path):
    assert storage.absolute(url) == str(Path(path).absolute())


def test_files_keep_the_host_or_account_of_their_folder(monkeypatch):
    class Hosted(MemoryFileSystem):
        """Like HDFS and Azure, its own paths do not say where it is."""

        store, pseudo_dirs = {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix(host))

    host = "abfss://data@account.example"
    monkeypatch.setattr(fsspec, "url_to_fs", lambda *_, **__: (Hosted(), ""))
    Hosted().pipe("/q4/east/a.csv", b"policy_id\n1\n")
    for source in ("/q4", "/q4/", "/q4/*/*.csv"):
        assert [file.location for file in locate(host + source)] == [f"{host}/q4/east/a.csv"]
    assert storage.redact(f"{host}/q4") == f"{host}/q4"
