"""The facts that decisions rest on, fixed at one moment."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple, Self

from seriatim.assignment.claim import Claim
from seriatim.assignment.facts import Adjuster, Fact, License, Workload
from seriatim.assignment.ledger.entries import canonical, sha256
from seriatim.errors import InputError

# The version of the selection rules. Each entry is replayed under the version in its snapshot, so a change
# to what is decided needs a new number, with the old behaviour kept for the old numbers.
# Version 2 decides no claim before its report, and judges each licence by its own `as_of`.
RULES = 2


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
    max_license_age_days: int | None = None
    rules: int = RULES

    def is_stale(self, held: License) -> bool:
        """Return whether a licence was confirmed too long ago to be relied on."""
        limit = self.max_license_age_days
        return held.as_of is not None and limit is not None and (self.on - held.as_of).days > limit

    def may_decide(self, claim: Claim) -> bool:
        return self.rules < 2 or claim.is_reported_by(self.on)

    @cached_property
    def documents(self) -> dict[str, str]:
        """By hash, the snapshot last. With its parts apart, a new workload stores no licence again."""
        parts = {
            "skills": _listing(self.adjusters),
            "workload": _listing(self.workloads),
            "licenses": _listing(self.licenses),
        }
        whole = {name: sha256(body) for name, body in parts.items()} | {
            "rules": self.rules,
            "on": self.on.isoformat(),
            "exempt_states": sorted(self.exempt_states),
            "licenses_as_of": self.licenses_as_of,
            "fetched_at": self.fetched_at,
            "max_license_age_days": self.max_license_age_days,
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
            whole.get("max_license_age_days"),
            whole["rules"],
        )


def _listing(facts: Iterable[Fact]) -> str:
    rows = sorted(canonical(fact.model_dump(mode="json", exclude_defaults=True)) for fact in facts)
    return f"[{','.join(rows)}]"
