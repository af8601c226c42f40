"""Commands and calls whose standard streams are closed, full or narrow, or that run on Windows."""

import asyncio
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

import seriatim
from cluster.rig import summary_of, write_block
from seriatim.cli import console
from seriatim.runtime.concurrency import run_sync, to_daemon_thread
from support import SERIATIM, one_plan


def in_a_shell(redirection, *arguments, **options):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *SERIATIM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=300, **options)


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_a_command_finishes_without_standard_error(redirection, tmp_path):
    done = in_a_shell(redirection, "value", write_block(tmp_path), "--out", tmp_path / "run", "--log", "text")
    assert done.returncode == 0
    assert done.stdout.startswith(b"Stochastic reserve")
    assert summary_of(tmp_path / "run")["digest"].encode() in done.stdout
    refused = in_a_shell(redirection, "check", tmp_path / "none.toml")
    assert (refused.returncode, refused.stdout) == (2, b"")


def test_a_result_that_cannot_be_printed_is_a_clear_failure(tmp_path):
    done = in_a_shell(">/dev/full", "check", write_block(tmp_path))
    assert done.returncode == 1
    assert done.stderr.count(b"\n") == done.stderr.count(b"No space left on device") == 1


def closed_stream():
    (stream := io.StringIO()).close()
    return stream


@pytest.mark.parametrize("stream", [None, closed_stream()], ids=["none", "closed"])
def test_a_call_finishes_without_standard_error(stream, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream)
    assert seriatim.value(one_plan("factor", scenarios=numpy.ones(2))).stochastic_reserve == 1000


def test_a_name_outside_the_code_page_is_printed_as_an_escape(tmp_path):
    valuation = write_block(tmp_path)
    valuation.write_text(valuation.read_text().replace("plans.annuity", 'plans."age ≥ 40"'), "utf-8")
    done = in_a_shell("", "check", valuation, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert done.returncode == 0
    assert rb"age \u2265 40" in done.stdout


def test_a_printed_command_is_quoted_for_the_users_system(monkeypatch):
    words = ["seriatim", "value", r"C:\Q4 close\valuation.toml"]
    assert console.command_line(words) == r"seriatim value 'C:\Q4 close\valuation.toml'"
    monkeypatch.setattr(sys, "platform", "win32")
    assert console.command_line(words) == r'seriatim value "C:\Q4 close\valuation.toml"'


def test_a_quoted_pattern_is_not_expanded_on_windows():
    code = (
        "import os, sys, types, typer.core, seriatim.cli; "
        "typer.core.os = types.SimpleNamespace(**vars(os) | {'name': 'nt'}); "
        "sys.argv = ['seriatim', 'check', '*.py']; seriatim.cli.main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert done.stderr.endswith("*.py: no such file or folder\n")


def test_dask_never_runs_on_the_systems_default_loop(monkeypatch):
    async def loop():
        return asyncio.get_running_loop()

    monkeypatch.setattr(asyncio.events, "new_event_loop", lambda: pytest.fail("this is Proactor on Windows"))
    assert isinstance(run_sync(loop()), asyncio.SelectorEventLoop)


def test_ctrl_c_that_polars_raises_in_a_thread_does_not_stop_the_event_loop():
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(seriatim.RunError, match="interrupted"):
        run_sync(to_daemon_thread(interrupted))
