"""The default source of facts: a roster of adjusters, licences, conflicts and leave, in files or frames."""

import copy
import os
import re
from collections import defaultdict
from collections.abc import Awaitable, Collection, Iterator
from datetime import date, timedelta
from pathlib import Path
from typing import Self

import polars as pl

from seriatim.assignment import facts
from seriatim.assignment.facts import MAX_CAPACITY, Claim, ConflictsReply, License, Reply, lookalike_ids
from seriatim.assignment.intake import CATASTROPHE_HEADERS, InputTable, split_list
from seriatim.assignment.routing import Routing
from seriatim.assignment.settings import SETTINGS_FILE
from seriatim.errors import InputError
from seriatim.io.cells import Kind
from seriatim.io.faults import Faults
from seriatim.io.format import DETECT, FileFormat
from seriatim.io.headers import column_name, near_miss
from seriatim.io.storage import Location
from seriatim.io.tables import Source

_CONFLICTS = {"claim_id": Kind.TEXT, "adjuster_id": Kind.TEXT}
_LEAVE = {"adjuster_id": Kind.TEXT, "starts": Kind.DATE, "ends": Kind.DATE}
_NO_LEAVE = pl.DataFrame(schema=dict.fromkeys(_LEAVE, pl.String))
_END_HEADERS = r"expir|terminat|(^|_)(exp|ends?|until|through|thru|to)(_|$)"

_STATUS = pl.col("status").str.to_lowercase()
_WORKING = r"^(a|active|available|current|employed|(full|part)[- ]time)$"
_LEFT = r"^(left|departed|former|resigned|retired|terminated|termed|separated|dismissed|deceased|inactive)\b"
_IN_GOOD_STANDING = ("active", "current", "valid")
# A temporary withdrawal lasts for its row's dates, and a final one lasts until the licence is granted again.
_TEMPORARY = ("inactive", "expired", "lapsed", "suspended")
_FINAL = ("revoked", "cancelled", "canceled", "terminated", "surrendered")
# A sanction on the ordinary licence also withdraws the adjuster's emergency licences in that state.
_SANCTIONS = ("suspended", "revoked")

_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet")
# A file with one of these suffixes, and one of a table's words in its name, was probably meant to be read.
_DATA_SUFFIXES = (*_SUFFIXES, ".xls", ".xlsm", ".xlsb", ".ods", ".pq", ".psv", ".json", ".gz", ".zip")
_TABLE_WORDS = {
    "leave": "leaves?|pto|vacations?|absences?|time_?off|out_of_office",
    "conflicts": "conflicts?",
    "licenses": "licen[cs]es",
    "adjusters": "adjusters",
}


class Roster:
    """The four facts, from files or frames. To take one of them from elsewhere, override its method.

    Args:
        adjusters: A file or frame with `adjuster_id`, `open_claims` and `capacity`.
        licenses: A file or frame with `adjuster_id` and `state`.
        conflicts: A file or frame with `claim_id` and `adjuster_id`. It may have no rows.
        leave: A file or frame with `adjuster_id`, `starts` and `ends`.
        format: How to read what the files leave in doubt, such as the order of day and month.
    """

    def __init__(
        self,
        adjusters: Source,
        licenses: Source,
        conflicts: Source,
        leave: Source = _NO_LEAVE,
        format: FileFormat = DETECT,
    ) -> None:
        sources = adjusters, licenses, conflicts, leave
        self.files: list[Location] = [source for source in sources if isinstance(source, str | os.PathLike)]
        faults = Faults()
        adjuster_table = _read_adjusters(adjusters, format, Routing(), faults)
        license_table = _read_licenses(licenses, format, faults)
        conflict_table = InputTable(conflicts, "conflicts", _CONFLICTS, _CONFLICTS, format, faults)
        conflict_table.refuse("claim_id", pl.col("claim_id").str.contains("[|]"), "write one id a row")
        required, other_names = ["adjuster_id", "starts"], {"ends": rf"{_END_HEADERS}|return|last_day"}
        leave_table = InputTable(leave, "leave", _LEAVE, required, format, faults, other_names)
        leave_table.require_period("starts", "ends")
        ids = frozenset(adjuster_table.frame["adjuster_id"].drop_nulls())
        self._all_clear = ConflictsReply.model_construct(claim_id="", clear=ids, conflicted=frozenset())
        self._adjusters, self._format, self._adjuster_warnings = adjusters, format, adjuster_table.warnings
        self.warnings = [*adjuster_table.warnings]
        for table in license_table, conflict_table, leave_table:
            _check_adjuster_ids(table, ids)
            self.warnings += table.warnings
        faults.raise_if_any()

        self._skills = _to_skills(adjuster_table.frame)
        self._workload = _to_workload(adjuster_table.frame, leave_table.frame)
        self._licenses = _to_licenses(license_table.frame)
        self.conflicted: dict[str, set[str]] = defaultdict(set)
        for claim_id, adjuster_id in conflict_table.frame.select(*_CONFLICTS).rows():
            self.conflicted[claim_id].add(adjuster_id)

    @classmethod
    def from_folder(cls, folder: Location, format: FileFormat = DETECT) -> Self:
        """Read the tables named `adjusters`, `licenses`, `conflicts` and, if it is there, `leave`."""
        roster = cls(**_find_tables(Path(folder)), format=format)
        # An output under one of these names would become part of the roster.
        roster.files += [Path(folder, SETTINGS_FILE), *(Path(folder, f"{name}.csv") for name in _TABLE_WORDS)]
        return roster

    def for_routing(self, routing: Routing) -> Self:
        """Return the roster with the columns of `adjusters.csv` that only these rules read."""
        if not routing.adjuster_columns():
            return self
        roster, faults = copy.copy(self), Faults()
        table = _read_adjusters(self._adjusters, self._format, routing, faults)
        faults.raise_if_any()
        roster._skills, roster._adjuster_warnings = _to_skills(table.frame), table.warnings
        roster.warnings = [*table.warnings, *self.warnings[len(self._adjuster_warnings) :]]
        return roster

    def skills(self) -> Reply | Awaitable[Reply]:
        return self._skills

    def workload(self) -> Reply | Awaitable[Reply]:
        return self._workload

    def licenses(self) -> Reply | Awaitable[Reply]:
        return self._licenses

    def conflicts(self, claim: Claim) -> Reply | Awaitable[Reply]:
        conflicted = frozenset(self.conflicted.get(claim.claim_id, ()))
        return self._all_clear.model_copy(update={"claim_id": claim.claim_id, "conflicted": conflicted})

    def check_claim_ids(self, submitted: Collection[str], on_ledger: Collection[str]) -> None:
        """Refuse a conflict on claim `7` when the claim is `007`, unless the ledger has a claim `7` too."""
        if problems := [
            f"The roster's conflicts name claim {written}, but the claims have {meant}. Write the id exactly."
            for written, meant in lookalike_ids(self.conflicted, submitted).items()
            if written not in on_ledger
        ]:
            raise InputError(*problems[:10])


def _find_tables(folder: Path) -> dict[str, Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. A roster is a folder that holds adjusters.csv.")
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        name = path.stem.lower().replace("licences", "licenses")
        if name in _TABLE_WORDS and path.suffix.lower() in _SUFFIXES:
            if name in found:
                raise InputError(f"{folder} holds both {found[name].name} and {path.name}. Keep one.")
            found[name] = path
        elif meant := _table_meant(path):
            raise InputError(f"{path} would not be read; did you mean {meant}.csv? Rename or move it.")
    if missing := [f"{name}.csv" for name in ("adjusters", "licenses", "conflicts") if name not in found]:
        raise InputError(f"{folder} has no {' or '.join(missing)}. A file with only its header will do.")
    return found


def _table_meant(path: Path) -> str | None:
    """Return the table of which this file looks like a copy, a part or a misspelling."""
    is_data = path.suffix.lower() in _DATA_SUFFIXES or path.name.lower() in _TABLE_WORDS
    if not is_data or path.name.startswith((".", "~$")):
        return None
    for table, words in _TABLE_WORDS.items():
        if re.search(f"(?<![a-z])({words})(?![a-z])", column_name(path.name)):
            return table
    return "leave" if near_miss(path.stem, ["leave"]) else None


def _read_adjusters(source: Source, format: FileFormat, routing: Routing, faults: Faults) -> InputTable:
    other_names = {
        "skills": r"skill|specialt|expertise|certification|qualification",
        "authority": r"authori|^(?!.*daily).*(^|_)limit(_|$)"
        r"|^max.*(amount|estimate|value|loss|reserve|payment)",
        "ledger_through": r"ledger|^through(_|$)|last_entry",
        "status": r"^((adjuster|employee|employment|work)_)?status|terminat|^(term|end|exit|separation)_date$"
        r"|^(is_)?((in)?active|available|on_leave)(_|$)",
        "daily_limit": r"daily|per_day",
    }
    required = {"adjuster_id": Kind.TEXT, "open_claims": Kind.NUMBER, "capacity": Kind.NUMBER}
    numbers = {"authority": Kind.NUMBER, "ledger_through": Kind.NUMBER}
    columns = required | numbers | {"skills": Kind.TEXT, "status": Kind.TEXT} | routing.adjuster_columns()
    table = InputTable(source, "adjusters", columns, required, format, faults, other_names)
    table.require_columns(routing.adjuster_columns().keys() - {"daily_limit"})
    for name in columns.keys() & {"seniority", "daily_limit"}:
        table.require_whole(name, 0, MAX_CAPACITY)
    if routing.territories:
        table.require_list("territories")
    if routing.nearby_miles:
        table.require_location()
    table.refuse("adjuster_id", pl.col("adjuster_id").is_duplicated(), "is listed twice; keep one row")
    table.require_whole("open_claims", 0, MAX_CAPACITY)
    table.require_whole("capacity", 0, MAX_CAPACITY)
    table.require_whole("ledger_through", 0, 10**15)
    table.require_list("skills")
    table.refuse("authority", pl.col("authority") < 0, "cannot be negative")
    if "authority" not in table.absent:
        table.require_filled("authority")
    problem = "does not say that the adjuster takes claims; write active, or set capacity to 0"
    table.refuse("status", ~_STATUS.str.contains(_WORKING) & (pl.col("capacity") > 0), problem)
    return table


def _read_licenses(source: Source, format: FileFormat, faults: Faults) -> InputTable:
    other_names = {
        "starts": r"start|effective|begin|^eff(_|$)|(^|_)from$",
        "expires": rf"{_END_HEADERS}|renewal_(date|due)",
        "catastrophe": rf"{CATASTROPHE_HEADERS}|emergency",
        "as_of": r"verified|confirmed|checked|^as_(of|at)",
        "status": r"status|standing|^(is_)?((in)?active|valid)$|revo[kc]|suspen|cancel",
    }
    required = {"adjuster_id": Kind.TEXT, "state": Kind.TEXT}
    dates = dict.fromkeys(["starts", "expires", "as_of"], Kind.DATE)
    columns = required | dates | {"catastrophe": Kind.TEXT, "status": Kind.TEXT}
    table = InputTable(source, "licenses", columns, required, format, faults, other_names)
    table.require_list("state")
    table.require_period("starts", "expires")
    is_known = _STATUS.is_in([*_IN_GOOD_STANDING, *_TEMPORARY, *_FINAL, "pending"])
    table.refuse("status", ~is_known, "does not say whether the licence counts; write active or inactive")
    return table


def _check_adjuster_ids(table: InputTable, roster_ids: frozenset[str]) -> None:
    """Warn of ids that are not on the roster, and refuse those that were probably meant to be."""
    if unknown := sorted(set(table.frame["adjuster_id"].drop_nulls()) - roster_ids):
        table.warnings.append(f"{table.name}: not on the roster: {', '.join(unknown[:10])}")
        id, lookalikes = pl.col("adjuster_id"), list(lookalike_ids(unknown, roster_ids))
        problem = "differs from a roster id in case or zeros, or in punctuation; match it"
        table.refuse("adjuster_id", id.is_in(lookalikes), problem)
        table.refuse("adjuster_id", id.is_in(unknown) & id.str.contains("[|,;]"), "write one id a row")


def _to_skills(frame: pl.DataFrame) -> facts.SkillsReply:
    frame = frame.with_columns(
        pl.col("^(seniority|daily_limit)$").cast(pl.Int64), has_left=_STATUS.str.contains(_LEFT)
    )
    rows = frame.select(name for name in facts.Adjuster.model_fields if name in frame).to_dicts()
    lists = "skills", "territories"
    adjusters = [
        {k: split_list(v) if k in lists else v for k, v in row.items() if v is not None} for row in rows
    ]
    return facts.SkillsReply.model_validate({"adjusters": adjusters})


def _to_workload(frame: pl.DataFrame, leave: pl.DataFrame) -> facts.WorkloadReply:
    periods = leave.sort("starts", "ends").group_by("adjuster_id").agg(leave=pl.struct("starts", "ends"))
    counts = frame.select("adjuster_id", pl.col("open_claims", "capacity", "ledger_through").cast(pl.Int64))
    rows = counts.join(periods, "adjuster_id", "left", maintain_order="left")
    adjusters = rows.with_columns(pl.col("leave").fill_null([])).to_dicts()
    return facts.WorkloadReply.model_validate({"adjusters": adjusters})


def _to_licenses(rows: pl.DataFrame) -> facts.LicensesReply:
    """Return the licences in good standing, less the days that rows of another status withdraw."""
    grants, withdrawals = [], defaultdict(list)
    for row in rows.with_columns(_STATUS).select(*License.model_fields, "status").to_dicts():
        status = row.pop("status")
        for state in split_list(row["state"]):
            for event in split_list(row["catastrophe"]) or [row["catastrophe"]]:
                held = License.model_validate(row | {"state": state, "catastrophe": event})
                if status is None or status in _IN_GOOD_STANDING:
                    grants.append(held)
                elif status in _TEMPORARY + _FINAL:
                    withdrawals[held.adjuster_id, held.state].append((held, status))

    licenses = []
    for grant in grants:
        periods = [grant]
        for withdrawal, status in withdrawals.get((grant.adjuster_id, grant.state), ()):
            is_general_sanction = withdrawal.catastrophe is None and status in _SANCTIONS
            applies = withdrawal.catastrophe == grant.catastrophe or is_general_sanction
            if applies and not _is_reinstated(grant, withdrawal, status):
                last = withdrawal.expires if status in _TEMPORARY else None
                periods = [part for period in periods for part in _outside(period, withdrawal.starts, last)]
        licenses += periods
    # The table as a whole is out of date only if its newest row is. Each row is judged by its own date too.
    confirmed = [grant.as_of for grant in grants if grant.as_of]
    as_of = max(confirmed) if confirmed and len(confirmed) == len(grants) else None
    return facts.LicensesReply(as_of=as_of, licenses=tuple(licenses))


def _is_reinstated(grant: License, withdrawal: License, status: str) -> bool:
    """Return whether the dates show a grant to be newer than a withdrawal. Row order shows nothing."""
    if grant.as_of and withdrawal.as_of and grant.as_of > withdrawal.as_of:
        # A confirmation says nothing of a withdrawal that is yet to begin. A suspended licence is still on
        # the register, so a suspension with an end is served to that end.
        has_begun = withdrawal.starts is None or withdrawal.starts < grant.as_of
        if has_begun and not (status == "suspended" and withdrawal.expires):
            return True
    if withdrawal.expires:
        return bool(grant.starts and grant.starts >= withdrawal.expires)
    return bool(grant.starts and withdrawal.starts and grant.starts > withdrawal.starts)


def _outside(held: License, first: date | None, last: date | None) -> Iterator[License]:
    """Yield the parts of a licence that lie before and after a period, whose missing ends are open."""
    starts, expires = held.starts or date.min, held.expires or date.max
    if first and starts < first:
        yield held.model_copy(update={"expires": min(expires, first - timedelta(1))})
    if last and last < expires:
        yield held.model_copy(update={"starts": max(starts, last + timedelta(1))})
