"""No output replaces an input or a user's own file, and no temporary file outlives a killed process."""

import errno
import os
import stat
import subprocess
import sys
import tempfile

import openpyxl
import pytest

import seriatim
from cluster.rig import write_block
from seriatim import InputError, RunError
from seriatim.io.writing import Output, has_header, scratch_folder
from support import run_command


def write_table(path, inputs=(), rows=b"1,2\n"):
    Output(path, "table", has_header("ab"), inputs).write(lambda stream: stream.write(b"a,b\n" + rows))


def test_an_earlier_output_or_an_empty_file_is_replaced_and_stays_private(tmp_path):
    (path := tmp_path / "out.csv").touch(0o600)
    write_table(path)
    write_table(path, rows=b"3,4\n")
    assert path.read_text() == "a,b\n3,4\n"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("content", [b"mine", b"a,b,notes\n", b"a,b\r\n1,2\r\n"])
def test_a_users_file_is_never_replaced(content, tmp_path):
    (path := tmp_path / "out.csv").write_bytes(content)
    with pytest.raises(InputError, match="Seriatim did not write it as a table"):
        write_table(path)
    assert path.read_bytes() == content


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_input_is_never_replaced_under_another_name(link, tmp_path):
    write_table(source := tmp_path / "in.csv")
    link(source, tmp_path / "out.csv")
    with pytest.raises(InputError, match="is another of this command's files"):
        write_table(tmp_path / "out.csv", [source], b"3,4\n")
    assert source.read_text() == "a,b\n1,2\n"


def test_a_failure_half_way_leaves_the_earlier_output(tmp_path):
    def fill(stream):
        stream.write(b"a,")
        raise OSError(errno.ENOSPC, "No space left on device")

    write_table(path := tmp_path / "out.csv")
    with pytest.raises(RunError, match="cannot be written: the disk is full"):
        Output(path, "table", has_header("ab")).write(fill)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["a,b\n1,2\n"]


@pytest.mark.parametrize(
    ("name", "cause"), [("", "it is a folder"), ("file/out.csv", "is a file, not a folder")]
)
def test_a_place_that_cannot_hold_a_file(name, cause, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=cause):
        write_table(tmp_path / name)


def test_a_report_replaces_only_an_earlier_one(tmp_path):
    run = seriatim.value(write_block(tmp_path))
    page, book = tmp_path / "report.html", tmp_path / "report.xlsx"
    for _ in range(2):
        seriatim.report(run, page, workbook=book)
    edited = openpyxl.load_workbook(book)
    edited.save(book)
    with pytest.raises(InputError, match="did not write it as a workbook"):
        seriatim.report(run, page, workbook=book)
    (link := tmp_path / "link.xlsx").symlink_to(tmp_path / "table.csv")
    with pytest.raises(InputError, match="is another of this command's files"):
        seriatim.report(run, page, workbook=link)
    page.write_text("<title>My notes</title>")
    with pytest.raises(InputError, match="did not write it as a report"):
        seriatim.report(run, page)


@pytest.mark.parametrize("option", [("--chart", "mine.png"), ("--performance-report", "mine.html")])
def test_a_benchmark_keeps_a_users_file(option, tmp_path):
    (tmp_path / option[1]).write_text("mine")
    done = run_command("bench", *option, cwd=tmp_path)
    assert (done.returncode, (tmp_path / option[1]).read_text()) == (2, "mine")


def test_a_killed_process_leaves_its_temporary_files_only_until_the_next(tmp_path, monkeypatch):
    def with_a_scratch_folder(action):
        code = "import os; from seriatim.io.writing import scratch_folder\n"
        code += f"with scratch_folder() as folder: (folder / 'policies').touch(); {action}"
        subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)})

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with scratch_folder() as living:
        with_a_scratch_folder("os.kill(os.getpid(), 9)")
        assert len(list(tmp_path.glob("*/policies"))) == 1
        with_a_scratch_folder("pass")
        assert not list(tmp_path.glob("*/policies"))
        assert stat.S_IMODE(living.stat().st_mode) == 0o700
    assert not list(tmp_path.iterdir())
