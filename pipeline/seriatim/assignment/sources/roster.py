"""Facts from roster files or frames: the default source."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection
from os import PathLike
from pathlib import Path
from typing import Self

import polars as pl

from seriatim.assignment.claim import Claim
from seriatim.assignment.facts import (
    MOST_CLAIMS,
    Adjuster,
    Conflicts,
    Leave,
    License,
    Licenses,
    Skills,
    Workload,
    Workloads,
)
from seriatim.assignment.ledger.database import Location
from seriatim.assignment.ledger.store import NoLedger, open_ledger
from seriatim.assignment.sources.licensing import STATUSES, licenses_from
from seriatim.assignment.sources.protocol import in_memory
from seriatim.assignment.spelling import near_misses
from seriatim.assignment.table import CATASTROPHE, Table, items
from seriatim.errors import InputError
from seriatim.io.cells import Kind
from seriatim.io.faults import Faults
from seriatim.io.format import DETECT, FileFormat
from seriatim.io.headers import column_name, near_miss
from seriatim.io.tables import Source

TEXT, NUMBER, DATE = Kind.TEXT, Kind.NUMBER, Kind.DATE
ADJUSTERS = {
    "adjuster_id": TEXT,
    "open_claims": NUMBER,
    "capacity": NUMBER,
    "skills": TEXT,
    "authority": NUMBER,
    "ledger_through": NUMBER,
    "status": TEXT,
}
LICENSES = {
    "adjuster_id": TEXT,
    "state": TEXT,
    "starts": DATE,
    "expires": DATE,
    "catastrophe": TEXT,
    "as_of": DATE,
    "status": TEXT,
}
STATUS = pl.col("status").str.to_lowercase()
CONFLICTS = {"claim_id": TEXT, "adjuster_id": TEXT}
LEAVE = {"adjuster_id": TEXT, "starts": DATE, "ends": DATE}

# Passing over a column such as `expiration_date` or `authority_limit` would switch a rule off.
ADJUSTER_NAMES = {
    "skills": r"skill|specialt|expertise|certification|qualification",
    "authority": r"authori|(^|_)limit(_|$)|^max.*(amount|estimate|value|loss|reserve|payment)",
    "ledger_through": r"ledger|^through(_|$)|last_entry",
    "status": r"^((adjuster|employee|employment|work)_)?status|^(is_)?((in)?active|available|on_leave)(_|$)"
    r"|terminat|^(term|end|exit|separation)_date$",
}
STARTS = r"start|effective|begin|^eff(_|$)|(^|_)from$"
ENDS = r"expir|terminat|(^|_)(exp|ends?|until|through|thru|to)(_|$)"
LICENSE_NAMES = {
    "starts": STARTS,
    "expires": rf"{ENDS}|renewal_(date|due)",
    "catastrophe": rf"{CATASTROPHE}|emergency",
    "as_of": r"verified|confirmed|checked|^as_(of|at)",
    "status": r"status|standing|^(is_)?((in)?active|valid)$|revo[kc]|suspen|cancel",
}
LEAVE_NAMES = {"ends": rf"{ENDS}|return|last_day"}
AT_WORK = (
    "active",
    "available",
    "current",
    "employed",
    "full-time",
    "full time",
    "part-time",
    "part time",
    "a",
)

TABLES = ("adjusters", "licenses", "conflicts", "leave")
SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet")
SETTINGS = "settings.toml"
# A file of one of these kinds whose name has one of these words was probably meant to be read.
DATA_SUFFIXES = (*SUFFIXES, ".xls", ".xlsm", ".xlsb", ".ods", ".pq", ".psv", ".json", ".gz", ".zip")
FILE_WORDS = {
    "leave.csv": "leaves?|pto|vacations?|absences?|time_?off|out_of_office",
    "conflicts.csv": "conflicts?",
    "licenses.csv": "licen[cs]es",
    "adjusters.csv": "adjusters",
}
NO_LEAVE = pl.DataFrame(schema=dict.fromkeys(LEAVE, pl.String))


class Roster:
    """Read and checked whole, before any claim is decided. Override a look-up to take it from elsewhere."""

    def __init__(
        self,
        adjusters: Source,
        licenses: Source,
        conflicts: Source,
        leave: Source = NO_LEAVE,
        format: FileFormat = DETECT,
    ) -> None:
        sources = adjusters, licenses, conflicts, leave
        self.files: list[Location] = [source for source in sources if isinstance(source, str | PathLike)]
        faults = Faults()
        staff = Table(adjusters, "adjusters", ADJUSTERS, list(ADJUSTERS)[:3], format, faults, ADJUSTER_NAMES)
        held = Table(licenses, "licenses", LICENSES, ["adjuster_id", "state"], format, faults, LICENSE_NAMES)
        barred = Table(conflicts, "conflicts", CONFLICTS, CONFLICTS, format, faults, {})
        away = Table(leave, "leave", LEAVE, ["adjuster_id", "starts"], format, faults, LEAVE_NAMES)
        self.warnings = [warning for table in (staff, held, barred, away) for warning in table.warnings]
        self._everyone = frozenset(staff.frame["adjuster_id"].drop_nulls())

        staff.refuse("adjuster_id", pl.col("adjuster_id").is_duplicated(), "is listed twice; keep one row")
        staff.whole("open_claims", 0, MOST_CLAIMS)
        staff.whole("capacity", 0, MOST_CLAIMS)
        staff.whole("ledger_through", 0, 10**15)
        staff.listing("skills")
        staff.amount("authority")
        staff.require(*staff.present & {"authority"})
        staff.refuse(
            "status",
            ~STATUS.is_in(AT_WORK) & (pl.col("capacity") > 0),
            "does not say that the adjuster takes claims; write active, or set capacity to 0",
        )
        held.listing("state")
        held.period("starts", "expires")
        held.refuse(
            "status",
            ~STATUS.is_in(STATUSES),
            "does not say whether the licence counts; write active or inactive",
        )
        away.period("starts", "ends")
        barred.refuse("claim_id", pl.col("claim_id").str.contains("|", literal=True), "write one id a row")
        for table in held, barred, away:
            self._check_adjusters(table)
        faults.raise_if_any()

        self._skills = Skills(
            adjusters=tuple(
                Adjuster(adjuster_id=id, skills=tuple(items(skills)), authority=authority)
                for id, skills, authority in staff.rows("adjuster_id", "skills", "authority")
            )
        )
        self._workloads, self._licenses = _workloads(staff, away), _licenses(held)
        self._conflicted: dict[str, set[str]] = defaultdict(set)
        for claim_id, adjuster_id in barred.rows(*CONFLICTS):
            self._conflicted[claim_id].add(adjuster_id)

    @classmethod
    def from_folder(cls, folder: str | PathLike[str], format: FileFormat = DETECT) -> Self:
        if not Path(folder).is_dir():
            raise InputError(f"{folder} is not a folder. A roster is a folder that holds adjusters.csv.")
        found: dict[str, Path] = {}
        for path in sorted(Path(folder).iterdir()):
            name = path.stem.lower().replace("licences", "licenses")
            if name in TABLES and path.suffix.lower() in SUFFIXES:
                if name in found:
                    raise InputError(f"{folder} holds both {found[name].name} and {path.name}. Keep one.")
                found[name] = path
            elif meant := _meant_as(path):
                raise InputError(
                    f"{path} would not be read; did you mean {meant}? Rename it, or move it elsewhere."
                )
        if missing := [name for name in TABLES[:3] if name not in found]:
            raise InputError(
                *(
                    f"{folder} has no {name}.csv. It must exist, even with only its header."
                    for name in missing
                )
            )
        roster = cls(**found, format=format)
        # An output under one of these names would become part of the roster.
        roster.files += [Path(folder, name) for name in (*FILE_WORDS, SETTINGS)]
        return roster

    @in_memory
    def skills(self) -> Skills:
        return self._skills

    @in_memory
    def workload(self) -> Workloads:
        return self._workloads

    @in_memory
    def licenses(self) -> Licenses:
        return self._licenses

    @in_memory
    def conflicts(self, claim: Claim) -> Conflicts:
        conflicted = frozenset(self._conflicted.get(claim.claim_id, ()))
        return Conflicts.model_construct(claim_id=claim.claim_id, clear=self._everyone, conflicted=conflicted)

    def check_claims(self, claim_ids: Collection[str], ledger: Location) -> None:
        """A conflict on `7` bars nobody from claim `007`, which is a slip unless there is a claim `7` too."""
        if slips := near_misses(self._conflicted, claim_ids):
            with contextlib.suppress(NoLedger), open_ledger(ledger) as opened:
                slips = {written: meant for written, meant in slips.items() if not opened.entries_of(written)}
        if problems := [
            f"The roster's conflicts name claim {written}, but the claims have {meant}. Write the id exactly."
            for written, meant in list(slips.items())[:10]
        ]:
            raise InputError(*problems)

    def _check_adjusters(self, table: Table) -> None:
        named = pl.col("adjuster_id")
        ids = set(table.frame["adjuster_id"].drop_nulls())
        slips, strangers = list(near_misses(ids, self._everyone)), self._warn_of_strangers(table)
        table.refuse(
            "adjuster_id",
            named.is_in(slips),
            "differs from a roster id in case or zeros, or in punctuation; match it",
        )
        table.refuse(
            "adjuster_id", named.is_in(strangers) & named.str.contains("[|,;]"), "write one id a row"
        )

    def _warn_of_strangers(self, table: Table) -> list[str]:
        if strangers := sorted(set(table.frame["adjuster_id"].drop_nulls()) - self._everyone):
            self.warnings.append(f"{table.frame['_file'][0]}: not on the roster: {', '.join(strangers[:10])}")
        return strangers


def _workloads(staff: Table, away: Table) -> Workloads:
    leave = defaultdict(list)
    for id, starts, ends in sorted(away.rows(*LEAVE), key=str):
        leave[id].append(Leave(starts=starts, ends=ends))
    return Workloads(
        adjusters=tuple(
            Workload(
                adjuster_id=id,
                open_claims=int(open_claims),
                capacity=int(capacity),
                ledger_through=None if through is None else int(through),
                leave=tuple(leave[id]),
            )
            for id, open_claims, capacity, _, _, through, _ in staff.rows(*ADJUSTERS)
        )
    )


def _licenses(held: Table) -> Licenses:
    rows = held.frame.with_columns(STATUS).select(*LICENSES).rows()
    return licenses_from(
        (
            License(
                adjuster_id=id, state=state, starts=starts, expires=expires, catastrophe=event, as_of=as_of
            ),
            status,
        )
        for id, states, starts, expires, events, as_of, status in rows
        for state in items(states)
        for event in items(events) or [events]
    )


def _meant_as(path: Path) -> str | None:
    """Return the roster file of which this looks like a copy, a part or a misspelling."""
    is_data = path.suffix.lower() in DATA_SUFFIXES or path.name.lower() in TABLES
    if not is_data or path.name.startswith((".", "~$")):
        return None
    name = column_name(path.name)
    for meant, words in FILE_WORDS.items():
        if re.search(f"(?<![a-z])({words})(?![a-z])", name):
            return meant
    return "leave.csv" if near_miss(path.stem, ["leave"]) else None
