"""From the command line, with files as people save them."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import polars as pl
import pytest

from assignment import oracle
from assignment.support import SERIATIM, tamper

ASSIGN = "assign claims.csv --roster roster --ledger ledger.db --create-ledger --out out.csv --on 2026-09-04"
CLAIMS = "claim_id,loss_state,reported_at,severity,estimate\n"
FILES = {
    "claims.csv": CLAIMS + "007,TX,2026-09-01,1,1500.5\n7,TX,2026-09-02,2,900\n",
    "roster/adjusters.csv": "adjuster_id,open_claims,capacity,authority\nA01,0,5,1000\nA02,1,5,2000\n",
    "roster/licenses.csv": "adjuster_id,state,expires\nA01,TX,2026-09-04\nA02,LA|TX,\n",
    "roster/conflicts.csv": "claim_id,adjuster_id\n",
}
EXPECTED = {"7": "A01", "007": "A02"}


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "roster").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)


def written(path="out.csv"):
    with Path(path).open(encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["claim_id", "adjuster_id", "queue", "rationale"]
    assert all(bool(owner) != bool(queue) and rationale for _, owner, queue, rationale in rows)
    return {id: owner or queue for id, owner, queue, _ in rows}


def test_the_demo_and_every_ledger_command(cli, tmp_path):
    status, said, _ = cli("demo assign --out demo")
    decided = written("demo/assignments.csv")
    assert status == 0 and "claims lack a Puerto Rico licensee" in said
    assert decided == oracle.decide_folder(tmp_path / "demo", {"TN"}, "2026-09-04")
    assert cli("demo assign --out demo")[0] == 2

    assert (
        f"Claim C000001: assigned to {decided['C000001']}" in cli("ledger explain demo/ledger.db C000001")[1]
    )
    assert cli("ledger explain demo/ledger.db nothing")[0] == 2
    summary = json.loads(cli("ledger summary demo/ledger.db --json")[1])
    assert (summary["ledger_through"], summary["unpublished"]) == (600, 600)
    assert cli("ledger publish demo/ledger.db --to messages.jsonl")[:2] == (0, "Messages published: 600\n")
    assert cli("ledger export demo/ledger.db --out all.csv")[0] == 0 and written("all.csv") == decided
    assert cli("ledger verify demo/ledger.db --head", summary["head"])[0] == 0
    tamper("demo/ledger.db", "UPDATE seriatim_entries SET rationale = 'because' WHERE entry = 9")
    status, _, error = cli("ledger verify demo/ledger.db")
    assert status == 1 and "entry 9 was changed" in error


def test_reassigning_keeps_the_managers_words_as_they_are(cli):
    cli(ASSIGN)
    move = "ledger reassign ledger.db 007 --to A01 --roster roster --by lead --reason [/bold]';-- --on"
    assert cli(move, "2026-09-05")[0] == 2
    assert cli(move, "2026-09-04")[0] == 0
    assert "Moved from A02 by lead: [/bold]';--" in cli("ledger explain ledger.db 007 --all")[1]


def test_the_reference_server_starts_by_one_command(cli, monkeypatch):
    monkeypatch.delenv("SERIATIM_SERVICE_TOKEN", raising=False)
    with subprocess.Popen(
        [*SERIATIM, "serve-roster", "roster", "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url, export = server.stdout.readline().strip(), server.stdout.readline().strip()
            status, _, error = cli(ASSIGN, "--roster", url)
            assert (status, set(written().values())) == (
                1,
                {"facts_unavailable"},
            ) and "tries them again" in error
            monkeypatch.setenv(*export.removeprefix("export ").split("="))
            assert (cli(ASSIGN, "--roster", url)[0], written()) == (0, EXPECTED)
        finally:
            server.terminate()


def test_the_output_can_be_a_pipe(cli):
    reading, writing = os.pipe()
    assert cli(ASSIGN, "--out", f"/dev/fd/{writing}")[0] == 0
    os.close(writing)
    assert written(f"/dev/fd/{reading}") == EXPECTED
    os.close(reading)


def test_dask_is_not_imported_without_a_scheduler(tmp_path):
    script = (
        "import sys; from seriatim.assignment import assign;"
        "assign('claims.csv', 'roster', 'ledger.db', create_ledger=True);"
        "print(sorted({'dask', 'distributed', 'numba'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip() == "[]"


def test_a_spreadsheets_export_gives_the_same_decisions(cli):
    Path("claims.csv").write_text(
        "Claims, Zürich office\n\nClaim ID;Loss State;Reported At;Severity;Estimate;Insured\n"
        "007; texas ;01.09.2026;1;1.500,50;x\n;;;;;\n7;tx;02.09.2026;2;900;y\n",
        encoding="utf-16",
    )
    status, _, error = cli(ASSIGN)
    assert status == 2 and "--date-order" in error
    status, _, error = cli(ASSIGN, "--date-order", "day-first")
    assert (status, written()) == (0, EXPECTED) and "columns not read: insured" in error


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "tsv"])
def test_other_kinds_of_file(suffix, cli):
    for name in FILES:
        table, path = pl.read_csv(name, infer_schema=False), Path(name).with_suffix(f".{suffix}")
        writers = {"xlsx": table.write_excel, "parquet": table.write_parquet}
        writers[suffix](path) if suffix in writers else table.write_csv(path, separator="\t")
        Path(name).unlink()
    assert (cli(ASSIGN.replace("claims.csv", f"claims.{suffix}"))[0], written()) == (0, EXPECTED)


def test_ids_that_look_like_formulas_stay_text(cli):
    Path("claims.csv").write_text(CLAIMS + "=1+1,TX,2026-09-01,,\n")
    for name in "roster/adjusters.csv", "roster/licenses.csv":
        Path(name).write_text(FILES[name].replace("A01", "@SUM(A1)"))
    cli(ASSIGN)
    assert written() == {"'=1+1": "'@SUM(A1)"}
    assert "Claim =1+1: assigned to @SUM(A1)" in cli("ledger explain ledger.db =1+1")[1]


def test_bad_rows_refuse_the_batch_or_are_set_aside_but_never_lost(cli):
    bad = ",TX,2026-09-01,1,1\nB,,2026-09-01,1,1\nC,TX,soon,1,1\nD,TX,2026-09-01,1.5,-1\n"
    Path("claims.csv").write_text(FILES["claims.csv"] + bad + "E,TX,2026-09-01,1,1\nE,LA,2026-09-01,1,1\n")
    status, said, error = cli(ASSIGN)
    assert (status, said) == (2, "") and all(f"row {row}" in error for row in range(4, 10))
    assert not Path("ledger.db").exists() and not Path("out.csv").exists()

    assert (cli(ASSIGN, "--rejects", "rejects.csv")[0], written()) == (2, EXPECTED)
    assert pl.read_csv("rejects.csv").select("row", "column").rows() == [
        (4, "claim_id"),
        (5, "loss_state"),
        (6, "reported_at"),
        (7, "estimate"),
        (7, "severity"),
        (8, "claim_id"),
        (9, "claim_id"),
    ]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("conflicts.csv", None, "no conflicts.csv"),
        ("conflicts.csv", "claim_id,adjuster_id\n7,a1\n", "in case or zeros"),
        ("conflicts.csv", "claim_id,adjuster_id\n7,A01|A02\n", "one id a row"),
        ("conflicts.csv", "claim_id,adjuster_id\n7|007,A01\n", "one id a row"),
        ("conflicts.csv", "claim_id,adjuster_id\n07,A01\n", "Write the id exactly"),
        ("adjusters.csv", "adjuster_id,open_claims,capacity,authority\nA01,0,5,\n", "authority: is blank"),
        ("adjusters.csv", "adjuster_id,open_claims,capacity\nA01,-1,5\n", "open_claims: must be a whole"),
        ("adjusters.csv", "adjuster_id,open_claims,capacity\nA01,0,5\nA01,0,5\n", "listed twice"),
        ("adjusters.csv", "adjuster_id,open_claims,capacity,skills\nA01,0,5,a;b\n", "with |"),
        ("adjusters.csv", "adjuster_id,open_claims,capacity,authority_limit\nA01,0,5,1\n", "mean authority"),
        ("adjusters.tsv", FILES["roster/adjusters.csv"], "Keep one"),
        ("licenses.csv", "adjuster_id,state,Expiration Date\nA01,TX,2020-01-01\n", "mean expires"),
        ("licenses.csv", "adjuster_id,state,expires\nA01,TX,lapsed\n", "row 2"),
        ("leave.csv", "adjuster_id,starts,ends\nA01,2026-09-04,2026-09-03\n", "before starts"),
        ("leave (1).csv", "adjuster_id,starts\n", "mean leave.csv"),
        ("2026 Leave.xls", "", "mean leave.csv"),
        ("leave.csv.txt", "adjuster_id,starts\n", "mean leave.csv"),
        ("PTO.csv", "adjuster_id,starts\n", "mean leave.csv"),
        ("conflicts - Copy.csv", "claim_id,adjuster_id\n", "mean conflicts.csv"),
        ("licences2.csv", "adjuster_id,state\n", "mean licenses.csv"),
        ("settings.toml.txt", "", "Rename it settings.toml"),
        ("licenses.csv", "adjuster_id,state,status\nA01,TX,active\na01,TX,revoked\n", "in case or zeros"),
        ("licenses.csv", "adjuster_id,state,Revoked On\nA01,TX,2020-01-01\n", "mean status"),
        ("licenses.csv", "adjuster_id,state,Last Verified\nA01,TX,2020-01-01\n", "mean as_of"),
        ("leave.csv", "adjuster_id,starts,return_date\nA01,2020-01-01,2020-02-01\n", "mean ends"),
        ("adjusters.csv", "adjuster_id,open_claims,capacity,status\nA01,0,5,Left\n", "set capacity to 0"),
        ("adjusters.csv", "adjuster_id,open_claims,capacity,Is Active\nA01,0,5,N\n", "mean status"),
        ("leaves.csv", "adjuster_id,starts\n", "mean leave.csv"),
        ("settings.toml", "exempt_state = ['CO']", "did you mean exempt_states"),
        ("settings.toml", "exempt_states = ['XX']", "not a state"),
        ("settings.toml", "exempt_states = [", "not valid TOML"),
    ],
)
def test_a_faulty_roster_is_refused_before_anything_is_written(name, text, cause, cli):
    path = Path("roster", name)
    path.unlink() if text is None else path.write_text(text)
    status, _, error = cli(ASSIGN)
    assert status == 2 and cause in error
    assert not Path("ledger.db").exists()


@pytest.mark.parametrize(
    "option",
    [
        "--out claims.csv",
        "--out ledger.db",
        "--out roster/conflicts.csv",
        "--out roster/leave.csv",
        "--out roster/settings.toml",
        "--rejects claims.csv/rejects.csv",
        "--rejects roster",
        "--rejects ledger.db",
        "--publish out.csv",
        "--publish ledger.db",
        "--publish /dev/stdout",
        "--publish /dev/null",
        "--publish -",
        "--publish https//hooks.invalid/secret",
        "--publish 'https://hooks.invalid/secret'",
        "--out roster",
        "--out claims.csv/out.csv",
        "--out out.xlsx",
        "--rejects out.csv",
        "--publish claims.csv",
        "--ledger roster",
        "--on 4/9/2026",
        "--max-concurrency 0",
        "--date-order sideways",
    ],
)
def test_a_faulty_option_changes_no_file(option, cli):
    assert cli(ASSIGN, *option.split())[0] == 2
    assert {path.as_posix(): path.read_text() for path in Path().rglob("*") if path.is_file()} == FILES


@pytest.mark.parametrize("option", ["--out", "--rejects", "--publish"])
@pytest.mark.parametrize(
    "target", ["batch/day.csv", "batch/new.csv", "roster/settings.toml", "other.db", "notes.json", "link.csv"]
)
def test_no_output_replaces_a_users_file(option, target, cli):
    cli(ASSIGN, "--ledger", "other.db")
    Path("batch").mkdir()
    Path("claims.csv").rename("batch/day.csv")
    Path("roster/settings.toml").touch()
    Path("notes.json").write_text('{"id": "mine", "entry": 1}\n')
    Path("link.csv").hardlink_to("roster/adjusters.csv")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    assert cli(ASSIGN.replace("claims.csv", "batch"), option, target)[0] == 2
    if before.get(Path(target)):
        assert cli("ledger export other.db --out", target)[0] == 2
        assert cli("ledger publish other.db --to", target)[0] == 2
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_the_same_command_replaces_its_own_outputs(cli):
    for name in "~$leave.xlsx", "._leave.csv", "leave policy.pdf", "notes.txt":
        Path("roster", name).write_text("not a table")
    for _ in range(2):
        assert cli(ASSIGN, "--rejects", "rejects.csv", "--publish", "sent.jsonl")[0] == 0
    assert written() == EXPECTED and len(Path("sent.jsonl").read_text().splitlines()) == 2


def test_the_command_starts_no_ledger_unasked(cli):
    status, _, error = cli(ASSIGN.replace("--create-ledger", ""))
    assert status == 2 and "--create-ledger" in error and not Path("ledger.db").exists()


@pytest.mark.parametrize(
    ("header", "meant"),
    [
        ("amount", "estimate"),
        ("Loss Amt", "estimate"),
        ("initial_reserve", "estimate"),
        ("buildingDamageAmount", "estimate"),
        ("Priority", "severity"),
        ("Event Code", "catastrophe"),
        ("closed_date", "status"),
        ("deductible_amount", None),
        ("loss_date", None),
        ("policy_status", None),
    ],
)
def test_a_claims_column_under_another_name_is_not_passed_over(header, meant, cli):
    Path("claims.csv").write_text(f"claim_id,loss_state,reported_at,{header}\n1,TX,2026-09-01,5000\n")
    status, _, error = cli(ASSIGN)
    assert (status == 2 and f"did you mean {meant}?" in error) if meant else status == 0


def test_the_demo_prints_commands_for_the_users_platform(cli, monkeypatch):
    monkeypatch.setattr("seriatim.cli.console.sys", SimpleNamespace(**vars(sys) | {"platform": "win32"}))
    _, _, said = cli("demo assign --out", "my demo")
    assert 'seriatim ledger verify "my demo/ledger.db"' in said and "--create-ledger" in said


MOVE = "ledger reassign ledger.db 007 --to A01 --roster roster --by lead --reason asked --on 2026-09-04"


def test_every_command_can_print_json_or_nothing(cli):
    expected = {
        ASSIGN: {"claims": 2, "assigned": 2, "queued": 0, "already_owned": 0, "rejected_rows": 0},
        "ledger explain ledger.db 007": {"rules": 3, "exclusions": {"A01": ["authority below the estimate"]}},
        MOVE: {"entry": 3, "adjuster_id": "A01", "previous_adjuster_id": "A02"},
        "ledger summary ledger.db": {"ledger_through": 3, "owned": 2, "queues": {}},
        "ledger verify ledger.db": {"entry": 3},
        "ledger publish ledger.db --to sent.jsonl": {"published": 3},
        "ledger export ledger.db --out all.csv": {"claims": 2},
    }
    for command, values in expected.items():
        status, said, _ = cli(command, "--json")
        assert (status, {key: json.loads(said)[key] for key in values}) == (0, values)
        assert cli(command, "--quiet") == (0, "", "")


def test_a_json_log_holds_only_json_lines_with_one_run_id(tmp_path):
    (tmp_path / "claims.csv").write_text(FILES["claims.csv"] + "bad,TX,soon,1,1\n")
    command = [*SERIATIM, *ASSIGN.split(), "--rejects", "rejects.csv", "--publish", "sent", "--log", "json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    lines = [json.loads(line) for line in done.stderr.splitlines()]
    assert done.returncode == 2
    assert {line["run_id"] for line in lines} == {json.loads(done.stdout)["run_id"]}
    assert [line["event"] for line in lines[:3]] == ["claims decided", "messages published", "batch finished"]
    assert [line["level"] for line in lines[3:]] == ["warning", "error"]
