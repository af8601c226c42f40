"""What the four look-ups must answer. A reply of any other shape is refused whole."""

from collections import Counter
from collections.abc import Iterable
from datetime import date
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, Field, StrictInt, StringConstraints, model_validator

from seriatim.assignment.states import state_code

# Up to this capacity, two different shares of it are different floats, so ranking is exact.
MOST_CLAIMS = 10_000_000


def label(text: str) -> str:
    """A skill or a catastrophe, whatever its case and spacing."""
    return " ".join(text.lower().split())


def labels(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({label(text) for text in texts} - {""}))


Id = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, pattern=r"^[^\x00]*$")]
State = Annotated[Id, AfterValidator(state_code)]
Count = Annotated[StrictInt, Field(ge=0, le=MOST_CLAIMS)]


class Fact(BaseModel, frozen=True, extra="forbid"):
    """Unknown keys are refused: a misspelt `expires` must not make a licence last for ever."""


def covers(day: date, first: date | None, last: date | None) -> bool:
    """Both days count, and a missing one leaves that end open."""
    return (first or date.min) <= day <= (last or date.max)


class Adjuster(Fact, frozen=True):
    adjuster_id: Id
    skills: Annotated[tuple[str, ...], AfterValidator(labels)] = ()
    authority: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None


class Leave(Fact, frozen=True):
    starts: date
    ends: date | None = None

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.ends and self.ends < self.starts:
            raise ValueError("leave ends before it starts")
        return self


class Workload(Fact, frozen=True):
    adjuster_id: Id
    open_claims: Count
    capacity: Count
    ledger_through: Annotated[StrictInt, Field(ge=0)] | None = None
    leave: tuple[Leave, ...] = ()

    @property
    def counted_through(self) -> int:
        """The last ledger entry that `open_claims` includes."""
        return self.ledger_through or 0


class License(Fact, frozen=True):
    adjuster_id: Id
    state: State
    starts: date | None = None
    expires: date | None = None
    catastrophe: Annotated[Id, AfterValidator(label)] | None = None
    as_of: date | None = None

    def __str__(self) -> str:
        event = f" for {self.catastrophe}" if self.catastrophe else ""
        return f"licensed in {self.state}{event}" + (f" until {self.expires}" if self.expires else "")


class Skills(Fact, frozen=True):
    """The roster: only an adjuster named here is ever a candidate."""

    adjusters: tuple[Adjuster, ...]

    @model_validator(mode="after")
    def _sound(self) -> Self:
        _once_each(self.adjusters)
        if len({adjuster.authority is None for adjuster in self.adjusters}) > 1:
            raise ValueError("give every adjuster an authority, or none")
        return self


class Workloads(Fact, frozen=True):
    adjusters: tuple[Workload, ...]

    @model_validator(mode="after")
    def _sound(self) -> Self:
        _once_each(self.adjusters)
        return self


class Licenses(Fact, frozen=True):
    as_of: date | None
    licenses: tuple[License, ...]


class Conflicts(Fact, frozen=True):
    """An adjuster in neither list was not screened, and is excluded. One in both is conflicted."""

    claim_id: Id
    clear: frozenset[Id]
    conflicted: frozenset[Id]


def _once_each(rows: Iterable[Adjuster | Workload]) -> None:
    if any(count > 1 for count in Counter(row.adjuster_id for row in rows).values()):
        raise ValueError("an adjuster is listed twice")
