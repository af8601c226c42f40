"""The check gives the same outcome on workers as on the client, which then reads no row."""

# ruff: noqa: F811

import asyncio
import contextlib
import os
import signal
import threading
from datetime import date

import numpy as np
import polars as pl
import pytest
from distributed import Client

import seriatim
from cluster.fixtures import events  # noqa: F401
from cluster.rig import Processes
from seriatim.inputs.inforce import opening
from seriatim.inputs.inforce.tasks import stamp
from seriatim.io.parts import Part
from seriatim.projection import checking, own_products
from support import flat_table, one_plan

ROWS = 330_000
FILES = {"a": slice(0, 210_000), "b": slice(210_000, 210_050), "c": slice(210_050, ROWS)}
BLOCK = pl.select(row=pl.int_range(ROWS)).select(
    policy_id="P" + pl.col("row").cast(pl.String),
    issue_date=date(2026, 12, 1),
    issue_age=40,
    face_amount=(pl.col("row") % 7 + 1).cast(pl.String) + ",5",
    segment=pl.when(pl.col("row") < 300_000).then(pl.lit("early")).otherwise(pl.lit("late")),
    term_years=pl.when(pl.col("row") == 150_000).then(9).otherwise(1),
    status=pl.when(pl.col("row") % 10 == 3).then(pl.lit("D")).otherwise(pl.lit("A")),
)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("cluster")) as processes:
        processes.scheduler()
        processes.worker()
        processes.worker()
        yield processes.address


@pytest.fixture
def hand_out(monkeypatch):
    """Has a block of this size count as large. By default, the client may then read no row."""

    scan = Part.scan

    def only_small_tables(part, *rows):
        assert part.converted, f"the client read {part.name}"
        return scan(part, *rows)

    def install(client_may_read=False):
        monkeypatch.setattr(checking, "MOST_ROWS_ON_CLIENT", 1000)
        monkeypatch.setattr("seriatim.inputs.inforce.duplicates.ROWS_PER_TRANSFER", 1000)
        if not client_may_read:
            monkeypatch.setattr(Part, "scan", only_small_tables)

    return install


def valuation_of(block, folder, **settings):
    (folder := folder / "inforce").mkdir()
    for name, rows in FILES.items():
        block[rows].write_parquet(folder / f"{name}.parquet", row_group_size=30_000)
    settings = {"where": "status <> 'D'", "mortality_tables": {"table": flat_table(0.01)}} | settings
    return one_plan(inforce=folder, **settings)


def spoilt():
    block = BLOCK.clone()
    block[329_990, "policy_id"], block[210_010, "policy_id"], block[1, "policy_id"] = "P5", "P5", "P2"
    block[14, "policy_id"] = "P13"  # The other P13 is left out.
    block[120_000, "issue_age"], block[250_000, "face_amount"], block[205_000, "status"] = -1, "much", None
    return block


def refusal(valuation, **options):
    with pytest.raises(seriatim.RejectedRows) as caught:
        seriatim.check(valuation, **options)
    return caught.value.problems, caught.value.rejects.rows()


def test_a_run_is_the_same_and_the_client_reads_no_row(address, hand_out, events, tmp_path):
    valuation = valuation_of(BLOCK, tmp_path)
    here = seriatim.value(valuation, progress=False, chunk_rows=70_000)
    hand_out()
    there = seriatim.value(valuation, scheduler=address, progress=False, chunk_rows=70_000)

    faces = np.array([row % 7 + 1.5 for row in range(ROWS)])
    is_kept = np.arange(ROWS) % 10 != 3
    assert there.manifest.control_totals["plan"]["face_amount"] == faces[is_kept].sum()
    assert there.manifest.left_out["face_amount"] == faces[~is_kept].sum()
    assert {name: each.years for name, each in there.manifest.segments.items()} == {"early": 9, "late": 1}
    assert (there.digest, there.manifest.identity) == (here.digest, here.manifest.identity)
    assert [each.input_hash for each in there.manifest.chunks] == [e.input_hash for e in here.manifest.chunks]
    assert not events.warnings


def test_faults_are_the_same_on_threads_and_on_workers(address, hand_out, events, tmp_path):
    valuation = valuation_of(spoilt(), tmp_path, segments={"late": {"reserving_category": "term"}})
    problems, rejects = here = refusal(valuation)
    assert [(file[-9], row, column) for file, row, _, column, *_ in rejects] == [
        ("a", 205_001, "status"),
        ("a", 120_001, "issue_age"),
        ("c", 39_951, "face_amount"),
        *(
            (file, row, "policy_id")
            for file, row in [("a", 2), ("a", 3), ("a", 6), ("b", 11), ("c", 119_941)]
        ),
    ]
    assert any("maintenance_expense is required for a filed reserve" in problem for problem in problems)
    hand_out(client_may_read=True)
    assert refusal(valuation, workers=2) == here
    hand_out()
    assert refusal(valuation, scheduler=address) == here

    with pytest.raises(seriatim.RejectedRows):
        seriatim.value(valuation, tmp_path / "run", scheduler=address)
    assert {file.name for file in (tmp_path / "run").iterdir()} <= {"rejects.csv", ".lock"}
    assert not events.warnings


@pytest.mark.parametrize(
    ("name", "stand_in", "warning"),
    [
        ("stamps", lambda files: {f: stamp(f) + "x" * ("c.parq" in f) for f in files}, "another copy"),
        ("hash_signature", list, "checking rows itself"),
    ],
)
def test_the_client_does_what_workers_decline(
    name,
    stand_in,
    warning,
    address,
    hand_out,
    events,
    monkeypatch,
    tmp_path,
):
    valuation = valuation_of(spoilt(), tmp_path)
    here = refusal(valuation)
    hand_out(client_may_read=True)
    monkeypatch.setattr(checking, name, stand_in)
    assert refusal(valuation, scheduler=address) == here
    assert warning in events.warnings


def test_no_fault_is_missed_when_workers_die(hand_out, events, tmp_path):
    """One worker dies while it checks rows, one while it hashes ids, and one with ids' hashes in hand."""
    valuation = valuation_of(spoilt(), tmp_path)
    here = refusal(valuation)

    def die_once_in_each_step():
        from seriatim.inputs.inforce import check, duplicates

        def arm(owner, name, function):
            def dying(*arguments):
                with contextlib.suppress(FileExistsError):
                    (tmp_path / f"died{name}").mkdir()
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments)

            setattr(owner, name, dying)

        for owner, name in (check._Checker, "_read"), (duplicates, "_split"), (duplicates, "_repeated"):
            arm(owner, name, getattr(owner, name))

    with Processes(tmp_path) as processes:
        processes.forks = True
        processes.scheduler()
        for _ in range(4):
            processes.worker()
        with Client(processes.address, set_as_default=False) as client:
            client.wait_for_workers(4)
            client.run(die_once_in_each_step)
        hand_out(client_may_read=True)
        assert refusal(valuation, scheduler=processes.address) == here
    assert len(list(tmp_path.glob("died_*"))) == 3
    assert not events.warnings


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_file_that_is_replaced_once_its_rows_are_counted_stops_the_run(suffix, monkeypatch, tmp_path):
    path, open_parts = tmp_path / f"inforce.{suffix}", opening.open_parts

    def write(rows):
        getattr(BLOCK[:rows], f"write_{suffix}")(path)

    def opened_then_replaced(*arguments, **options):
        parts = open_parts(*arguments, **options)
        write(3)
        return parts

    write(2)
    monkeypatch.setattr(opening, "open_parts", opened_then_replaced)
    with pytest.raises(seriatim.RunError, match="changed while it was being checked"):
        seriatim.value(one_plan(inforce=path, where="status <> 'D'"))


def test_a_small_check_starts_no_cluster(monkeypatch):
    monkeypatch.delattr("seriatim.runtime.executor.connect")
    assert seriatim.check(one_plan()).control_totals["rows"].item() == 1


def test_cancelling_ends_the_thread_that_waits_for_the_workers(hand_out, monkeypatch, tmp_path):
    valuation, started, release, ended = valuation_of(BLOCK, tmp_path), *(threading.Event() for _ in range(3))
    check_block = own_products.check_block

    def noting(*arguments):
        try:
            return check_block(*arguments)
        finally:
            ended.set()

    async def cancel():
        task = asyncio.create_task(seriatim.value_async(valuation, workers=1))
        assert await asyncio.to_thread(started.wait, 120)
        task.cancel()
        assert await asyncio.to_thread(ended.wait, 120)
        release.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    hand_out()
    monkeypatch.setattr("seriatim.projection.own_products.check_block", noting)
    monkeypatch.setattr(checking.CheckJob, "result", lambda *_: started.set() or release.wait(120))
    asyncio.run(cancel())


@pytest.mark.parametrize("share", [0, 0.00002, 0.6, 1])
def test_any_range_of_a_filtered_file_is_that_of_the_rows_kept(share, tmp_path):
    BLOCK.write_parquet(path := tmp_path / "block.parquet")
    is_kept = np.random.default_rng(1).random(ROWS) < share
    whole = Part("block", str(path), ROWS, ("policy_id",), ("policy_id",), converted=False, origin=str(path))
    part, kept = whole.filtered(pl.Series(is_kept)), np.flatnonzero(is_kept)
    for offset, length in [
        (0, ROWS),
        (0, 1),
        (2, 3),
        (59_000, 100_000),
        (max(len(kept) - 1, 0), 5),
        (ROWS, 1),
    ]:
        rows = part.read(["policy_id"], offset, length)
        assert rows.rows() == [(row + 1, f"P{row}") for row in kept[offset : offset + length].tolist()]
