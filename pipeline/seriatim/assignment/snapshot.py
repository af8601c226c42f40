"""The facts that decisions rest on, fixed at one moment."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple, Self

from seriatim.assignment.facts import Adjuster, Fact, License, Workload
from seriatim.assignment.ledger.entries import canonical, sha256
from seriatim.errors import InputError

# A change to what `select` decides needs a new number, and the old rules kept to replay old entries.
RULES = 1


class Screening(NamedTuple):
    """Who may not have one claim."""

    conflicted: tuple[str, ...] = ()
    unscreened: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The roster-wide facts of one batch."""

    on: date
    adjusters: tuple[Adjuster, ...]
    workloads: tuple[Workload, ...]
    licenses: tuple[License, ...]
    exempt_states: frozenset[str] = frozenset()
    licenses_as_of: str | None = None
    fetched_at: str | None = None

    @cached_property
    def documents(self) -> dict[str, str]:
        """By hash, the snapshot last. With its parts apart, a new workload stores no licence again."""
        parts = {
            "skills": _listing(self.adjusters),
            "workload": _listing(self.workloads),
            "licenses": _listing(self.licenses),
        }
        whole = {name: sha256(body) for name, body in parts.items()} | {
            "rules": RULES,
            "on": self.on.isoformat(),
            "exempt_states": sorted(self.exempt_states),
            "licenses_as_of": self.licenses_as_of,
            "fetched_at": self.fetched_at,
        }
        return {sha256(body): body for body in (*parts.values(), canonical(whole))}

    @cached_property
    def hash(self) -> str:
        return next(reversed(self.documents))

    @classmethod
    def stored(cls, hash: str, document: Callable[[str], Any]) -> Self:
        whole = document(hash)
        if whole["rules"] > RULES:
            raise InputError(
                f"This ledger has decisions under newer rules ({whole['rules']}). Upgrade Seriatim."
            )
        return cls(
            date.fromisoformat(whole["on"]),
            tuple(map(Adjuster.model_validate, document(whole["skills"]))),
            tuple(map(Workload.model_validate, document(whole["workload"]))),
            tuple(map(License.model_validate, document(whole["licenses"]))),
            frozenset(whole["exempt_states"]),
            whole["licenses_as_of"],
            whole["fetched_at"],
        )


def _listing(facts: Iterable[Fact]) -> str:
    rows = sorted(canonical(fact.model_dump(mode="json", exclude_defaults=True)) for fact in facts)
    return f"[{','.join(rows)}]"
