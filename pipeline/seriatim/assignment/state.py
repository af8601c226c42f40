"""What a ledger's entries add up to: each claim's owner or queue, and each adjuster's load.

The state is kept in index tables, which are written with the entries, so that deciding a claim reads only a
few rows. The same `apply` gives those rows when entries are written, migrated and verified.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple, Self

import sqlalchemy as sql

from seriatim.assignment import schema
from seriatim.assignment.facts import AdjusterWorkload, Claim, lookalike_ids, loose_id
from seriatim.assignment.ledger import Ledger, Query, Row
from seriatim.assignment.schema import (
    ADJUSTERS,
    CLAIMS,
    DAYS,
    EMPTY_HEAD,
    ENTRIES,
    HEADER,
    LOADS,
    STATE,
    Action,
    Entry,
    Head,
)
from seriatim.assignment.selection import AdjusterPool, Caseloads
from seriatim.assignment.snapshots import Snapshots
from seriatim.errors import InputError

SAVE_EVERY = 50_000  # an index is built in memory, this many entries at a time
_REMEDY = "Restore it from a backup or, if no entry is lost, run `seriatim ledger reindex`"
_LAST_HASH = sql.select(ENTRIES.c.hash).order_by(ENTRIES.c.entry.desc()).limit(1).scalar_subquery()
_READ_STATE = sql.select(STATE.c.entry, STATE.c.hash, STATE.c.snapshot, STATE.c.released, _LAST_HASH)


class ClaimRow(NamedTuple):
    """A row of `seriatim_claims`. An owned claim has its policyholder, and a queued one what follows."""

    loose_id: str
    claim_id: str
    entry: int
    round: int
    adjuster_id: str | None
    queue: str | None
    policyholder_id: str | None = None
    reported_at: str | None = None
    shortfall: str | None = None
    needs: str | None = None
    """A hash that queued claims share if the rules of eligibility differ for them only by their estimates."""
    estimate: float | None = None

    @classmethod
    def of(cls, entry: Entry) -> Self:
        id, owner = entry.claim_id, entry.adjuster_id
        row = cls(loose_id(id), id, entry.entry, entry.round, owner, entry.queue)
        if owner and '"policyholder_id":' in entry.claim:
            return row._replace(policyholder_id=Claim.from_json(entry.claim).policyholder_id)
        if owner or entry.is_closed:
            return row
        claim = Claim.from_json(entry.claim)
        read = claim.loss_state, claim.catastrophe, claim.severity, claim.required_skills, claim.coverage
        needs = schema.sha256(schema.canonical_json([*read, entry.conflicted]))[:32]
        reported_at = claim.reported_at.isoformat()
        return row._replace(
            reported_at=reported_at, shortfall=entry.shortfall, needs=needs, estimate=claim.estimate
        )


class _AdjusterRow(NamedTuple):
    adjuster_id: str
    entry: int = 0
    held: int = 0
    snapshot: str | None = None


class LedgerState:
    """The index tables, overlaid with the entries that have been applied but not saved.

    A state that has not read the tables starts before entry 1, and holds everything in memory. That is how a
    ledger is verified, and how one of format 1 is read without being changed.
    """

    def __init__(self, ledger: Ledger | None) -> None:
        self._ledger = ledger
        self.snapshots = Snapshots(ledger)
        self.head, self._saved_through = EMPTY_HEAD, 0
        self.last_snapshot: str | None = None
        self.released = 0
        """The last entry that took a claim from an adjuster."""
        self.claims: dict[str, ClaimRow] = {}
        self._by_policyholder: dict[str, set[str]] = defaultdict(set)
        self._adjusters: dict[str, _AdjusterRow] = {}
        self._loads: dict[str, list[tuple[int, int]]] = defaultdict(list)
        self._days: dict[str, dict[str, tuple[int, int]]] = {}
        # The caseloads are kept up to date for the pool that was last asked about.
        self._pool: AdjusterPool | None = None
        self._caseloads: Caseloads
        self._included: dict[tuple[str, int], int] = {}

    @classmethod
    def read(cls, ledger: Ledger) -> Self:
        """Return the present state of a ledger of any format, without changing the ledger."""
        ledger.published_head()  # if published entries were deleted, their claims would get a second owner
        state = cls(ledger)
        if ledger.format == 1:
            for entry in ledger.entries():
                state.apply(entry)
        else:
            state.refresh()
            ledger.entry(state.head.entry)  # the next entry will be chained to this one, so it is checked
        if state.last_snapshot:
            state.snapshots.day(state.last_snapshot)  # this refuses rules that are too new
        return state

    def refresh(self) -> None:
        """Catch up with what other processes have saved."""
        assert self._ledger and self.head.entry == self._saved_through
        rows = self._ledger.rows(_READ_STATE)
        entry, hash, snapshot, released, last_hash = rows[0] if rows else (0, "", None, 0, None)
        if hash != (last_hash or EMPTY_HEAD.hash):
            raise self._ledger.broken(f"its entries do not end where its index does. {_REMEDY}")
        if hash == self.head.hash:
            return
        if entry <= self.head.entry:
            raise self._ledger.broken(f"entry {self.head.entry} was removed while it was in use")
        since, self._saved_through = self.head.entry, entry
        self.head, self.last_snapshot, self.released = Head(entry, hash), snapshot, released
        self._forget_claims()
        for day in self._days:
            self._days[day] |= self._saved_day(day, since)
        for row in self._saved(ADJUSTERS.select().where(ADJUSTERS.c.entry > since)):
            self._adjusters[row.adjuster_id] = _AdjusterRow(*row)
            self._update_caseload(row.adjuster_id)

    def apply(self, entry: Entry) -> None:
        number, owner, former = entry.entry, entry.adjuster_id, entry.previous_adjuster_id
        self.head, self.last_snapshot = entry.head, entry.snapshot or self.last_snapshot
        self._remember(ClaimRow.of(entry))
        if former and former != owner:
            self.released = number
            self._move(former, number, -1, None)
        if owner and owner != former:
            if entry.snapshot and entry.action != Action.IMPORT:
                taken = self._day(self.snapshots.day(entry.snapshot))
                taken[owner] = number, taken.get(owner, (0, 0))[1] + 1
            self._move(owner, number, 1, entry.snapshot)

    def save(self) -> None:
        """Write the rows that have changed. The caller holds the write transaction."""
        assert self._ledger
        for table, rows in self._unsaved_rows().items():
            self._ledger.insert(table, rows, replace=True)
        self._saved_through = self.head.entry
        self._forget_claims()
        self._loads.clear()
        if len(self._days) > 2:
            self._days.clear()
            self._pool = None

    def check_index(self) -> None:
        """Raise LedgerBroken unless the tables hold this state, which was made by applying every entry."""
        assert self._ledger
        for table, rows in self._unsaved_rows().items():
            width = len(table.primary_key)
            expected, is_sound, newest = {row[:width]: row for row in rows}, True, 0
            for row in self._ledger.scan(table):
                found = expected.pop(row[:width], None)
                if isinstance(row.entry, int) and row.entry > self.head.entry:  # a writer is at work
                    newest = max(newest, row.entry)
                else:
                    is_sound &= found == tuple(row)
            if expected or not is_sound or (newest and not self._ledger.entry(newest)):
                raise self._ledger.broken(f"its table {table} does not match its entries. {_REMEDY}")

    @property
    def owned(self) -> int:
        return sum(row.held for row in self._adjusters.values())

    def queued(self, limit: int | None = None) -> list[ClaimRow]:
        return [row for row in self._claims_where(CLAIMS.c.shortfall.is_not(None), limit) if row.shortfall]

    def book(self, adjuster_id: str | None) -> list[str]:
        """Return the ids of an adjuster's open claims, or of every adjuster's."""
        owner = CLAIMS.c.adjuster_id
        if adjuster_id and adjuster_id not in self._adjusters:
            raise InputError(f"{adjuster_id} has never had a claim on this ledger. Write the id as it does.")
        rows = self._claims_where(owner == adjuster_id if adjuster_id else owner.is_not(None))
        return [row.claim_id for row in rows if row.adjuster_id and adjuster_id in (None, row.adjuster_id)]

    def ids_like(self, claim_ids: Iterable[str]) -> set[str]:
        """Return recorded ids, among which are all that differ from these only in spelling."""
        saved = saved_ids_like(self._ledger, claim_ids) if self._ledger and self._saved_through else set()
        return saved.union(self.claims)

    def read_related(self, claims: Iterable[Claim]) -> None:
        """Read the other claims of these claims' policyholders, for `caseloads`, in one query."""
        for row in self._saved_in(
            CLAIMS.c.policyholder_id, filter(None, (c.policyholder_id for c in claims))
        ):
            if row.claim_id not in self.claims:
                self._remember(ClaimRow(*row))

    def caseloads(self, pool: AdjusterPool, claim: Claim | None = None) -> Caseloads:
        """Return each adjuster's `open_claims`, adjusted for the entries after their `ledger_through`."""
        if pool is not self._pool:
            self._included = self._read_included(pool)
            self._pool, self._caseloads = pool, Caseloads.unknown(pool)
            for adjuster_id in pool.workloads:
                self._update_caseload(adjuster_id)
        if not (claim and claim.policyholder_id):
            return self._caseloads
        others = [self.claims[id] for id in self._by_policyholder[claim.policyholder_id] - {claim.claim_id}]
        related = {str(row.adjuster_id) for row in others if row.policyholder_id == claim.policyholder_id}
        return self._caseloads._replace(related=related)

    def check_roster(self, pool: AdjusterPool) -> None:
        """Refuse a roster under which the ledger's assignments would be counted twice, or not at all."""

        @cache
        def workloads_in(snapshot_hash: str) -> dict[str, AdjusterWorkload]:
            return {each.adjuster_id: each for each in self.snapshots.facts(snapshot_hash, "workload")}

        snapshot_of = {id: row.snapshot for id, row in self._adjusters.items() if row.snapshot}
        if problems := [
            f"The roster has adjuster {new}, but the ledger has {old}. Write the id as the ledger does."
            for old, new in lookalike_ids(snapshot_of, pool.index).items()
            if new not in workloads_in(snapshot_of[old])  # two ids on one roster are two people
        ]:
            raise InputError(*problems[:10])

        # Without ledger_through, open_claims must stay as it was, or it may include the ledger's assignments.
        unmarked = {id: now for id, now in pool.workloads.items() if now.ledger_through is None}
        if not (last := self.last_snapshot) or unmarked.keys().isdisjoint(snapshot_of):
            return
        for id, now in unmarked.items():
            before = workloads_in(last).get(id) or workloads_in(snapshot_of.get(id, last)).get(id)
            if before and (before.open_claims != now.open_claims or before.ledger_through):
                raise InputError(
                    f"The workload has changed since the last batch (adjuster {id} had open_claims "
                    f"{before.open_claims} through entry {before.ledger_through or 0}, and now has "
                    f"{now.open_claims}), but it gives no ledger_through, so claims could be counted twice. "
                    f"Set ledger_through to the last entry that open_claims includes: {self.head.entry} if "
                    "it includes every assignment so far, or 0 if it includes none."
                )

    def _read_included(self, pool: AdjusterPool) -> dict[tuple[str, int], int]:
        """Return how many of the ledger's claims each adjuster held at their `ledger_through`."""
        included, unread = {}, defaultdict(list)
        for id, workload in pool.workloads.items():
            if not (through := workload.ledger_through):
                continue
            if through > self.head.entry:
                raise InputError(
                    f"Adjuster {id} has ledger_through {through}, but the ledger ends at entry "
                    f"{self.head.entry}. Use the ledger that the roster was refreshed from, or the entry "
                    "that `seriatim ledger summary` gives."
                )
            row, loads = self._adjusters.get(id) or _AdjusterRow(id), self._loads.get(id, [])
            if row.entry <= through:
                included[id, through] = row.held
            elif position := bisect_right(loads, through, key=lambda load: load[0]):
                included[id, through] = loads[position - 1][1]
            elif (id, through) in self._included:
                included[id, through] = self._included[id, through]
            else:
                unread[through].append(id)
        for through, ids in unread.items():
            owner = ADJUSTERS.c.adjuster_id
            earlier = sql.select(LOADS.c.held).where(LOADS.c.adjuster_id == owner, LOADS.c.entry <= through)
            query = sql.select(owner, earlier.order_by(LOADS.c.entry.desc()).limit(1).scalar_subquery())
            included |= {(id, through): held or 0 for id, held in self._saved_in(owner, ids, query)}
        return included

    def _move(self, adjuster_id: str, entry: int, change: int, snapshot: str | None) -> None:
        row = self._adjusters.get(adjuster_id) or _AdjusterRow(adjuster_id)
        self._adjusters[adjuster_id] = _AdjusterRow(
            adjuster_id, entry, row.held + change, snapshot or row.snapshot
        )
        self._loads[adjuster_id].append((entry, row.held + change))
        self._update_caseload(adjuster_id)

    def _update_caseload(self, id: str) -> None:
        if (pool := self._pool) and (workload := pool.workloads.get(id)):
            held = row.held if (row := self._adjusters.get(id)) else 0
            since = held - self._included.get((id, workload.ledger_through or 0), 0)
            taken = self._day(str(pool.snapshot.on)).get(id, (0, 0))[1] if pool.routing.daily_limit else 0
            self._caseloads.update(pool, id, max(workload.open_claims + since, 0), taken)

    def _day(self, day: str) -> dict[str, tuple[int, int]]:
        """Return the last entry that gave each adjuster a claim on a day, and how many they were given."""
        if day not in self._days:
            self._days[day] = self._saved_day(day, 0)
        return self._days[day]

    def _saved_day(self, day: str, since: int) -> dict[str, tuple[int, int]]:
        rows = self._saved(DAYS.select().where(DAYS.c.day == day, DAYS.c.entry > since))
        return {adjuster_id: (entry, taken) for _, adjuster_id, entry, taken in rows}

    def _remember(self, row: ClaimRow) -> None:
        self.claims[row.claim_id] = row
        if row.policyholder_id:
            self._by_policyholder[row.policyholder_id].add(row.claim_id)

    def _forget_claims(self) -> None:
        self.claims.clear()
        self._by_policyholder.clear()

    def _claims_where(
        self, condition: sql.ColumnElement[bool], limit: int | None = None
    ) -> Collection[ClaimRow]:
        """Return the saved rows that meet a condition, and all those in memory, for the caller to filter."""
        saved = map(ClaimRow._make, self._saved(CLAIMS.select().where(condition).limit(limit)))
        return ({row.claim_id: row for row in saved} | self.claims).values()

    def _saved(self, query: Query) -> Iterable[Row]:
        return self._ledger.rows(query) if self._ledger and self._saved_through else ()

    def _saved_in(
        self, column: sql.Column[Any], values: Iterable[str], query: Query | None = None
    ) -> Iterator[Row]:
        if self._ledger and self._saved_through:
            yield from self._ledger.rows_in(column.table.select() if query is None else query, column, values)

    def _unsaved_rows(self) -> dict[sql.Table, Iterable[tuple[Any, ...]]]:
        saved, days = self._saved_through, self._days.items()
        return {
            CLAIMS: (row for row in self.claims.values() if row.entry > saved),
            ADJUSTERS: (row for row in self._adjusters.values() if row.entry > saved),
            LOADS: ((id, *load) for id, loads in self._loads.items() for load in loads),
            DAYS: ((day, id, *row) for day, rows in days for id, row in rows.items() if row[0] > saved),
            STATE: [(1, *self.head, self.last_snapshot, self.released)],
        }


def saved_ids_like(ledger: Ledger, claim_ids: Iterable[str]) -> set[str]:
    rows = ledger.rows_in(sql.select(CLAIMS.c.claim_id), CLAIMS.c.loose_id, map(loose_id, claim_ids))
    return {claim_id for (claim_id,) in rows}


def upgrade(ledger: Ledger) -> None:
    """Migrate a ledger of format 1, which has the same entries but no index."""
    if ledger.format == 1:
        with ledger.write_transaction():
            if ledger.rows(HEADER.select())[0].format == 1:  # another process may have migrated it meanwhile
                build_index(ledger)
        ledger.format = schema.FORMAT


def build_index(ledger: Ledger) -> Head:
    """Make the index afresh from the entries, checking their chain. The caller holds the write lock."""
    ledger.published_head()
    with ledger.transaction() as connection:
        schema.empty_index(connection)
    state = LedgerState(ledger)
    for entry in ledger.entries():
        state.apply(entry)
        if entry.entry % SAVE_EVERY == 0:
            state.save()
    state.save()
    if not ledger.path:  # without statistics, PostgreSQL would scan every claim to find the queued ones
        with ledger.transaction() as connection:
            connection.exec_driver_sql(f"ANALYZE {CLAIMS}")
    return state.head
