"""The carrier's optional rules, and the further fields that pass through to the conflicts look-up."""

import hmac
import json
import os
from typing import Annotated, Self

from pydantic import BaseModel, Field, StrictBool, StrictInt, field_validator, model_validator

from seriatim.errors import InputError
from seriatim.io.cells import Kind
from seriatim.io.headers import column_name, comparable_name

HASH_KEY_VARIABLE = "SERIATIM_HASH_KEY"
MIN_KEY_LENGTH = 32

# Every claim has these columns, in the order of Claim's fields.
CLAIM_COLUMNS = {
    "claim_id": Kind.TEXT,
    "loss_state": Kind.TEXT,
    "reported_at": Kind.TIMESTAMP,
    "severity": Kind.NUMBER,
    "estimate": Kind.NUMBER,
    "required_skills": Kind.TEXT,
    "preferred_skills": Kind.TEXT,
    "catastrophe": Kind.TEXT,
}
LOCATION = {"latitude": Kind.NUMBER, "longitude": Kind.NUMBER}
# A column is read only if its rule is set, so a file that happens to have one is otherwise unaffected.
_CLAIM_COLUMNS_BY_RULE = {
    "covered": {"coverage": Kind.TEXT},
    "related_claims": {"policyholder_id": Kind.TEXT},
    "territories": {"territory": Kind.TEXT},
    "nearby_miles": LOCATION,
}
_ADJUSTER_COLUMNS_BY_RULE = {
    "seniority": {"seniority": Kind.NUMBER},
    "territories": {"territories": Kind.TEXT},
    "nearby_miles": LOCATION,
    "daily_limit": {"daily_limit": Kind.NUMBER},
}

Details = tuple[tuple[str, str | None], ...]
"""The names and values of a claim's further fields."""


class Routing(BaseModel, frozen=True, extra="forbid"):
    """The keys of `[routing]` in `settings.toml`. Each rule is off unless it is set.

    Examples:
        >>> from seriatim.assignment import Routing
        >>> Routing(seniority={3: 2, 5: 4}).seniority_for(4)
        2
    """

    seniority: dict[int, Annotated[StrictInt, Field(ge=0, le=10**7)]] = {}
    """The seniority that claims need, by the lowest severity that needs it."""
    covered: tuple[str, ...] = ()
    """The coverage verdicts that let a claim be assigned. Any other verdict holds it."""
    related_claims: StrictBool = False
    """Whether a claim goes to an adjuster who has another open claim of its policyholder."""
    territories: StrictBool = False
    """Whether a claim goes to an adjuster who covers its territory."""
    nearby_miles: Annotated[float, Field(ge=0.01, le=5000, strict=True)] | None = None
    """The radius within which an adjuster is sought first. It doubles until someone is eligible."""
    daily_limit: Annotated[StrictInt, Field(ge=1, le=10**7)] | None = None
    """The most claims that an adjuster is given in a day, unless the roster gives them another limit."""
    pass_through: Annotated[tuple[str, ...], Field(max_length=50)] = ()
    """The further fields of a claim that the conflicts look-up receives, and the ledger only hashes."""

    @field_validator("covered")
    @classmethod
    def _normalize_verdicts(cls, verdicts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted(set(map(normalize_tag, verdicts))))

    @field_validator("pass_through")
    @classmethod
    def _normalize_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted(set(map(column_name, names))))

    @model_validator(mode="after")
    def _require_further_fields(self) -> Self:
        taken = set(map(comparable_name, ["", "status", "adjuster_id", *self.claim_columns()]))
        if names := [name for name in self.pass_through if comparable_name(name) in taken]:
            raise ValueError(f"pass_through cannot name {names[0]!r}, which the rules read; remove it")
        return self

    def claim_columns(self) -> dict[str, Kind]:
        """Return the columns of a claim that the rules read."""
        return CLAIM_COLUMNS | self._columns(_CLAIM_COLUMNS_BY_RULE)

    def adjuster_columns(self) -> dict[str, Kind]:
        """Return the further columns of `adjusters.csv` that the rules read."""
        return self._columns(_ADJUSTER_COLUMNS_BY_RULE)

    def seniority_for(self, severity: int) -> int:
        return max((needed for lowest, needed in self.seniority.items() if severity >= lowest), default=0)

    def _columns(self, by_rule: dict[str, dict[str, Kind]]) -> dict[str, Kind]:
        return {name: kind for rule in by_rule if getattr(self, rule) for name, kind in by_rule[rule].items()}


def normalize_tag(text: str) -> str:
    return " ".join(text.lower().split())


def hash_key() -> bytes:
    key = os.environ.get(HASH_KEY_VARIABLE, "").strip()
    if len(key) < MIN_KEY_LENGTH:
        raise InputError(
            f"pass_through needs a secret of at least {MIN_KEY_LENGTH} characters in {HASH_KEY_VARIABLE}, "
            "since a name or an address could be guessed from a hash without one. Keep the same secret for "
            "as long as the ledger."
        )
    return os.fsencode(key)


def hash_details(claim_id: str, details: Details) -> str:
    """Return the keyed hash of a claim's further fields. Its id hides which claims share their values."""
    message = json.dumps([claim_id, dict(details)], sort_keys=True, separators=(",", ":"))
    return hmac.new(hash_key(), message.encode(), "sha256").hexdigest()
