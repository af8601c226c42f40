"""Store the snapshots on which decisions rest, as JSON documents under their own hashes.

A snapshot is stored whole, or as a revision that holds only what differs from an earlier one. A workload
that changes between claims therefore adds a few cells to the ledger, and not a roster.
"""

import json
from dataclasses import dataclass
from datetime import date
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from seriatim.assignment.facts import Adjuster, AdjusterWorkload, License, Snapshot
from seriatim.assignment.ledger import Ledger
from seriatim.assignment.routing import Routing
from seriatim.assignment.schema import canonical_json, sha256
from seriatim.assignment.selection import RULES_VERSION
from seriatim.errors import InputError

MAX_REVISIONS = 500  # reading a snapshot takes at most this many documents, besides the whole one
_CACHED = 16  # processes that run at the same time interleave their entries

# Each stored list, with its field in a Snapshot and its type.
_LISTS: dict[str, tuple[str, TypeAdapter[Any]]] = {
    "skills": ("adjusters", TypeAdapter(tuple[Adjuster, ...])),
    "workload": ("workloads", TypeAdapter(tuple[AdjusterWorkload, ...])),
    "licenses": ("licenses", TypeAdapter(tuple[License, ...])),
}

_Columns = dict[str, list[Any]]


@dataclass
class _List:
    """A stored list, by column. A cell at its default is None. `facts` caches the rows as models."""

    length: int
    columns: _Columns
    facts: tuple[Any, ...] | None = None

    def column(self, key: str) -> list[Any]:
        return self.columns.get(key) or [None] * self.length


class _Stored(NamedTuple):
    keys: dict[str, Any]
    lists: dict[str, _List]
    revisions: int


class Snapshots:
    """The snapshots of one ledger. New documents wait in `unsaved` until their entries are appended."""

    def __init__(self, ledger: Ledger | None) -> None:
        self._ledger = ledger
        self.unsaved: dict[str, str] = {}
        self._cache: dict[str, _Stored] = {}
        self._whole_list = lru_cache(_CACHED)(lambda hash: _to_list(self._document(hash)))

    def read(self, hash: str) -> Snapshot:
        keys = self._stored(hash).keys
        return Snapshot(
            rules=keys["rules"],
            on=date.fromisoformat(keys["on"]),
            adjusters=self.facts(hash, "skills"),
            workloads=self.facts(hash, "workload"),
            licenses=self.facts(hash, "licenses"),
            exempt_states=frozenset(keys["exempt_states"]),
            licenses_as_of=keys["licenses_as_of"],
            max_license_age_days=keys.get("max_license_age_days"),  # version 1 of the rules has none
            fetched_at=keys["fetched_at"],
            routing=Routing.model_validate(keys.get("routing", {})),
        )

    def facts(self, hash: str, name: str) -> tuple[Any, ...]:
        """Return one of a snapshot's lists: `skills`, `workload` or `licenses`."""
        stored = self._stored(hash).lists[name]
        if stored.facts is None:
            rows = (
                zip(stored.columns, row, strict=True) for row in zip(*stored.columns.values(), strict=True)
            )
            cells = [{key: cell for key, cell in row if cell is not None} for row in rows]
            stored.facts = _LISTS[name][1].validate_python(cells)
        return stored.facts

    def day(self, hash: str) -> str:
        return str(self._stored(hash).keys["on"])

    def write(self, snapshot: Snapshot, base_hash: str | None) -> str:
        """Return the hash by which entries cite a snapshot, which is stored as a revision if it can be."""
        base = self._stored(base_hash) if base_hash else None
        document: dict[str, Any] = {
            "rules": snapshot.rules,
            "on": snapshot.on.isoformat(),
            "exempt_states": sorted(snapshot.exempt_states),
            "licenses_as_of": snapshot.licenses_as_of,
            "max_license_age_days": snapshot.max_license_age_days,
            "fetched_at": snapshot.fetched_at,
            "routing": snapshot.routing.model_dump(mode="json", exclude_defaults=True),
        }
        if base and base.revisions < MAX_REVISIONS:
            document = {key: value for key, value in document.items() if value != base.keys.get(key, ...)}
            document["base"] = base_hash
        else:
            base = None
        for name, (field, _) in _LISTS.items():
            if stored := self._write_list(name, getattr(snapshot, field), base and base.lists[name]):
                document[name] = stored
        hash = base_hash if base_hash and len(document) == 1 else self._add(canonical_json(document))
        for name, (field, _) in _LISTS.items():
            self._stored(hash).lists[name].facts = getattr(snapshot, field)
        return hash

    def _write_list(self, name: str, facts: tuple[Any, ...], base: _List | None) -> str | dict[str, Any]:
        """Return the edits that turn `base` into this list or, if it is shorter, the whole list's hash."""
        if base and base.facts is facts:
            return {}
        # The rows are sorted, so that they have the same hash however they arrived.
        rows = _LISTS[name][1].dump_python(facts, mode="json", exclude_defaults=True)
        body = f"[{','.join(sorted(map(canonical_json, rows)))}]"
        if base and base.length == len(rows):
            new = _to_list(json.loads(body))
            pairs = {key: (base.column(key), new.column(key)) for key in base.columns | new.columns}
            edits = {key: _edit(old, cells) for key, (old, cells) in pairs.items() if old != cells}
            if len(canonical_json(edits)) <= len(body):
                return edits
        return self._add(body)

    def _add(self, body: str) -> str:
        self.unsaved[hash := sha256(body)] = body
        return hash

    def _stored(self, hash: str) -> _Stored:
        if hash not in self._cache:
            documents = [self._document(hash)]
            while (base := documents[-1].get("base")) and base not in self._cache:
                documents.append(self._document(base))
            stored = self._cache[base] if base else _Stored({}, {}, -1)
            for document in reversed(documents):
                stored = self._revise(stored, document)
            self._cache = dict([*self._cache.items(), (hash, stored)][-_CACHED:])
        return self._cache[hash]

    def _revise(self, base: _Stored, document: dict[str, Any]) -> _Stored:
        keys, lists = base.keys | document, dict(base.lists)
        if keys["rules"] not in range(1, RULES_VERSION + 1):
            raise InputError(
                f"The ledger holds decisions made under version {keys['rules']} of the selection rules, "
                f"and this release knows versions 1 to {RULES_VERSION}. Upgrade Seriatim."
            )
        for name in _LISTS.keys() & document:
            if isinstance(edits := document[name], str):
                lists[name] = self._whole_list(edits)
            else:
                old = lists[name]
                edited = {key: _edited(old.column(key), edit) for key, edit in edits.items()}
                lists[name] = _List(old.length, old.columns | edited)
        return _Stored(keys, lists, base.revisions + 1)

    def _document(self, hash: str) -> Any:
        if self._ledger and hash not in self.unsaved:
            return json.loads(self._ledger.document(hash))
        return json.loads(self.unsaved[hash])


def _to_list(rows: list[dict[str, Any]]) -> _List:
    return _List(len(rows), {key: [row.get(key) for row in rows] for key in set().union(*rows)})


def _edit(old: list[Any], new: list[Any]) -> dict[str, Any]:
    """Return the shortest way to state a column: one value for all rows, every cell, or those that differ."""
    if new.count(new[0]) == len(new):
        return {"all": new[0]}
    changed = [[row, cell] for row, cell in enumerate(new) if cell != old[row]]
    return {"at": changed} if len(changed) < len(new) / 3 else {"each": new}


def _edited(old: list[Any], edit: dict[str, Any]) -> list[Any]:
    cells = [edit["all"]] * len(old) if "all" in edit else list(edit.get("each", old))
    for row, cell in edit.get("at", ()):
        cells[row] = cell
    return cells
