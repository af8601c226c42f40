"""Facts from roster files or frames: the default source."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Collection
from datetime import date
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
from seriatim.assignment.sources.protocol import in_memory
from seriatim.assignment.table import Table, items
from seriatim.errors import InputError
from seriatim.inputs.faults import Faults
from seriatim.inputs.reading import FileFormat, Kind, Source, near_miss
from seriatim.inputs.reading.format import DETECT

TEXT, NUMBER, DATE = Kind.TEXT, Kind.NUMBER, Kind.DATE
ADJUSTERS = {
    "adjuster_id": TEXT,
    "open_claims": NUMBER,
    "capacity": NUMBER,
    "skills": TEXT,
    "authority": NUMBER,
    "ledger_through": NUMBER,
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
IN_GOOD_STANDING = ("active", "current", "valid")
NOT_IN_GOOD_STANDING = (
    "inactive",
    "expired",
    "lapsed",
    "pending",
    "suspended",
    "revoked",
    "cancelled",
    "canceled",
)
STATUS = pl.col("status").str.to_lowercase()
CONFLICTS = {"claim_id": TEXT, "adjuster_id": TEXT}
LEAVE = {"adjuster_id": TEXT, "starts": DATE, "ends": DATE}

TABLES = ("adjusters", "licenses", "conflicts", "leave")
SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet")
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
        self.files = [
            source for source in (adjusters, licenses, conflicts, leave) if isinstance(source, Path)
        ]
        faults = Faults()
        staff = Table(adjusters, "adjusters", ADJUSTERS, list(ADJUSTERS)[:3], format, faults)
        held = Table(licenses, "licenses", LICENSES, ["adjuster_id", "state"], format, faults)
        barred = Table(conflicts, "conflicts", CONFLICTS, CONFLICTS, format, faults)
        away = Table(leave, "leave", LEAVE, ["adjuster_id", "starts"], format, faults)
        self.warnings = [warning for table in (staff, held, barred, away) for warning in table.warnings]
        self._everyone = frozenset(staff.frame["adjuster_id"].drop_nulls())

        staff.refuse("adjuster_id", pl.col("adjuster_id").is_duplicated(), "is listed twice; keep one row")
        staff.whole("open_claims", 0, MOST_CLAIMS)
        staff.whole("capacity", 0, MOST_CLAIMS)
        staff.whole("ledger_through", 0, 10**15)
        staff.listing("skills")
        staff.amount("authority")
        staff.require(*staff.present & {"authority"})
        held.listing("state")
        held.period("starts", "expires")
        held.refuse(
            "status",
            ~STATUS.is_in(IN_GOOD_STANDING + NOT_IN_GOOD_STANDING),
            "does not say whether the licence counts; write active or inactive",
        )
        self._warn_of_strangers(held)
        away.period("starts", "ends")
        barred.refuse("claim_id", pl.col("claim_id").str.contains("|", literal=True), "write one id a row")
        for table in barred, away:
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
        for path in sorted(path for path in Path(folder).iterdir() if path.suffix.lower() in SUFFIXES):
            name = path.stem.lower().replace("licences", "licenses")
            if name in found:
                raise InputError(f"{folder} holds both {found[name].name} and {path.name}. Keep one.")
            if name in TABLES:
                found[name] = path
            elif name[0].isalpha() and near_miss(name, ["leave"]):
                raise InputError(f"{path} would not be read; did you mean leave{path.suffix}? Rename it.")
        if missing := [name for name in TABLES[:3] if name not in found]:
            raise InputError(
                *(
                    f"{folder} has no {name}.csv. It must exist, even with only its header."
                    for name in missing
                )
            )
        return cls(**found, format=format)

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
        if slips := _slips(self._conflicted, claim_ids):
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
        slips, strangers = list(_slips(ids, self._everyone)), self._warn_of_strangers(table)
        table.refuse("adjuster_id", named.is_in(slips), "differs from a roster id in case or zeros; match it")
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
                ledger_through=int(through or 0),
                leave=tuple(leave[id]),
            )
            for id, open_claims, capacity, _, _, through in staff.rows(*ADJUSTERS)
        )
    )


def _licenses(held: Table) -> Licenses:
    counted = held.frame.filter(STATUS.is_in(IN_GOOD_STANDING).fill_null(True))
    checked: list[date] = held.frame["as_of"].drop_nulls().to_list()
    return Licenses(
        as_of=min(checked, default=None),
        licenses=tuple(
            License(adjuster_id=id, state=state, starts=starts, expires=expires, catastrophe=event)
            for id, states, starts, expires, events, *_ in counted.select(*LICENSES).rows()
            for state in items(states)
            for event in items(events) or [events]
        ),
    )


def _slips(written: Collection[str], known: Collection[str]) -> dict[str, str]:
    """Unknown ids that a change of case, or a spreadsheet's dropping of zeros, makes of known ones."""

    def loosely(id: str) -> str:
        return re.sub(r"(?<!\d)0+(?=\d)", "", id.casefold())

    unknown = {loosely(id): id for id in written if id not in known}
    return (
        {unknown[loose]: id for id in sorted(known) if (loose := loosely(id)) in unknown} if unknown else {}
    )
