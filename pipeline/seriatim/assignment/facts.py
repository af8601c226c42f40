"""The data on which a decision rests: the claim, the replies to the four look-ups, and a snapshot of them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Awaitable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date, datetime
from operator import itemgetter
from typing import Annotated, Any, NamedTuple, Protocol, Self, runtime_checkable

from pydantic import AfterValidator, BaseModel, Field, StrictInt, StringConstraints, model_validator
from pydantic_core import from_json

from seriatim.assignment.routing import CLAIM_COLUMNS, Details, Routing, normalize_tag
from seriatim.errors import InputError

# Up to this capacity, two different ratios of load to capacity are different floats, so ranking is exact.
MAX_CAPACITY = 10_000_000

_STATES = (
    "AL Alabama,AK Alaska,AZ Arizona,AR Arkansas,CA California,CO Colorado,CT Connecticut,DE Delaware,"
    "DC District of Columbia,FL Florida,GA Georgia,HI Hawaii,ID Idaho,IL Illinois,IN Indiana,IA Iowa,"
    "KS Kansas,KY Kentucky,LA Louisiana,ME Maine,MD Maryland,MA Massachusetts,MI Michigan,MN Minnesota,"
    "MS Mississippi,MO Missouri,MT Montana,NE Nebraska,NV Nevada,NH New Hampshire,NJ New Jersey,"
    "NM New Mexico,NY New York,NC North Carolina,ND North Dakota,OH Ohio,OK Oklahoma,OR Oregon,"
    "PA Pennsylvania,RI Rhode Island,SC South Carolina,SD South Dakota,TN Tennessee,TX Texas,UT Utah,"
    "VT Vermont,VA Virginia,WA Washington,WV West Virginia,WI Wisconsin,WY Wyoming,AS American Samoa,"
    "GU Guam,MP Northern Mariana Islands,PR Puerto Rico,VI Virgin Islands"
)
STATE_NAMES = {state[:2]: state[3:] for state in _STATES.split(",")}
_STATE_CODES = {name.upper(): code for code, name in STATE_NAMES.items()}
_WORDS = re.compile(r"[^\W\d_]+|\d+")


class Claim(NamedTuple):
    """A claim to be assigned. Its tags, such as skills, are in lower case, and a zoned time is in UTC.

    The fields that follow `catastrophe` are blank unless a rule of `Routing` reads them. `details` holds the
    fields that pass through to the conflicts look-up, and is empty in a claim that was read from the ledger.
    """

    claim_id: str
    loss_state: str
    reported_at: datetime
    severity: int = 0
    estimate: float | None = None
    required_skills: tuple[str, ...] = ()
    preferred_skills: tuple[str, ...] = ()
    catastrophe: str | None = None
    coverage: str | None = None
    policyholder_id: str | None = None
    territory: tuple[str, ...] | None = None
    latitude: float | None = None
    longitude: float | None = None
    details_hash: str | None = None
    details: Details = ()

    def priority(self) -> tuple[int, datetime, str]:
        """Return the key that sorts claims into the order of decision. Ids are unique, so it has no ties."""
        return -self.severity, self.reported_at, self.claim_id

    def is_reported_by(self, day: date) -> bool:
        """Return whether the claim was reported by this day, allowing one more day for time zones."""
        return (self.reported_at.date() - day).days <= 1

    def keeping_place_of(self, earlier: "Claim") -> Self:
        """Return the claim with its first report time, so that it keeps its place in a queue."""
        return self._replace(reported_at=min(self.reported_at, earlier.reported_at))

    def differences(self, other: "Claim") -> list[str]:
        """Return the names of the stored fields in which two claims differ."""
        if self == other:
            return []
        return [name for name, a, b in zip(self._fields[:-1], self, other, strict=False) if a != b]

    def to_stored(self) -> dict[str, Any]:
        """Return the claim as ledgers store it, which is without its `details`."""
        stored = dict(zip(CLAIM_COLUMNS, self, strict=False), reported_at=self.reported_at.isoformat())
        if (optional := self[len(CLAIM_COLUMNS) : -1]).count(None) < len(optional):
            stored |= {name: v for name, v in zip(_OPTIONAL_FIELDS, optional, strict=True) if v is not None}
        return stored

    def to_dict(self) -> dict[str, Any]:
        """Return the claim as the conflicts service receives it. Its `details` must not be logged."""
        return self.to_stored() | ({"details": dict(self.details)} if self.details else {})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        stored = from_json(text)
        id, state, time, severity, estimate, required, preferred, event = _columns_of(stored)
        time, required, preferred = datetime.fromisoformat(time), tuple(required), tuple(preferred)
        claim = cls(id, state, time, severity, estimate, required, preferred, event)
        if len(stored) == len(CLAIM_COLUMNS):
            return claim
        optional = {name: stored.get(name) for name in _OPTIONAL_FIELDS}
        optional["territory"] = optional["territory"] and tuple(optional["territory"])
        return claim._replace(**optional, details=tuple(dict(stored.get("details", ())).items()))


_OPTIONAL_FIELDS = Claim._fields[len(CLAIM_COLUMNS) : -1]
_columns_of = itemgetter(*CLAIM_COLUMNS)

Reply = Mapping[str, Any] | str | bytes | BaseModel
"""A look-up returns what the HTTP service of its name would, as a dict or as JSON text."""


@runtime_checkable
class FactSource(Protocol):
    """Any object with these four look-ups can be the roster. Each may be `async` or blocking."""

    def skills(self) -> Reply | Awaitable[Reply]: ...

    def workload(self) -> Reply | Awaitable[Reply]: ...

    def licenses(self) -> Reply | Awaitable[Reply]: ...

    def conflicts(self, claim: Claim) -> Reply | Awaitable[Reply]: ...


class Refused(Exception):
    """A look-up failed, and is not worth retrying. The message goes on the ledger, so keep secrets out."""


class Unavailable(Exception):
    """A look-up failed, and is worth retrying. The message goes on the ledger, so keep secrets out."""

    def __init__(self, message: str = "unavailable", retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def in_order_of_decision(claims: Iterable[Claim]) -> list[Claim]:
    """Sort claims by priority. Related claims follow the first of them, while its owner still has room."""
    ordered = sorted(claims, key=Claim.priority)
    if not any(claim.policyholder_id for claim in ordered):
        return ordered
    groups = defaultdict(list)
    for place, claim in enumerate(ordered):
        groups[claim.policyholder_id or place].append(claim)
    return [claim for group in groups.values() for claim in group]


def require_reported(claim: Claim, day: date) -> None:
    if not claim.is_reported_by(day):
        raise InputError(
            f"The day of assignment, {day}, is before claim {claim.claim_id} on the ledger was "
            f"reported, on {claim.reported_at:%Y-%m-%d}. Licences are judged on the day of assignment, so "
            "correct that day or, if the claim is queued under a wrong date, send it again."
        )


def state_code(text: str) -> str:
    """Return the postal code of `NY`, `n.y.` or `New York`. Any other place keeps its name, in upper case."""
    place = " ".join(unicodedata.normalize("NFKC", text).upper().split())
    undotted = place.replace(".", "")
    return undotted if undotted in STATE_NAMES else _STATE_CODES.get(undotted, place)


def normalize_tags(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({normalize_tag(text) for text in texts} - {""}))


def is_within(day: date, first: date | None, last: date | None) -> bool:
    """Return whether a day lies in a period. Both ends count, and a missing one leaves that end open."""
    return (first or date.min) <= day <= (last or date.max)


def lookalike_ids(written: Collection[str], known: Collection[str]) -> dict[str, str]:
    """Map each unknown id to a known one from which it differs only in case, leading zeros or punctuation.

    Spreadsheets and typists make such changes, and the altered id must not pass for a new one.
    """
    unknown = sorted(id for id in written if id not in known)
    by_key = {loose_id(id): id for id in sorted(known)} if unknown else {}
    return {id: by_key[key] for id in unknown if (key := loose_id(id)) in by_key} if by_key else {}


def loose_id(id: str) -> str:
    """Return the form that an id shares with its other spellings. Ledgers index claims by it."""
    text = unicodedata.normalize("NFKC", id).casefold()
    if text[:1].isdecimal():
        text = re.sub(r"^(\d+)\.0$", r"\1", text)  # a column of whole numbers may have become floats
        if re.fullmatch(r"\d{1,3}(,\d{3})+", text):  # a number may have gained thousands separators
            text = text.replace(",", "")
    return " ".join([word.lstrip("0") or "0" for word in _WORDS.findall(text)]) or text


Id = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, pattern=r"^[^\x00]*$")]
StateCode = Annotated[Id, AfterValidator(state_code)]
ClaimCount = Annotated[StrictInt, Field(ge=0, le=MAX_CAPACITY)]
Latitude = Annotated[float, Field(ge=-90, le=90)]
Longitude = Annotated[float, Field(ge=-180, le=180)]


class Fact(BaseModel, frozen=True, extra="forbid"):
    """The JSON schema of the services and of stored facts, whose keys must never change.

    Unknown keys are refused, because a misspelt `expires` must not make a licence last for ever.
    """


class Adjuster(Fact, frozen=True):
    adjuster_id: Id
    skills: Annotated[tuple[str, ...], AfterValidator(normalize_tags)] = ()
    authority: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    has_left: bool = False
    seniority: ClaimCount = 0
    territories: Annotated[tuple[str, ...], AfterValidator(normalize_tags)] = ()
    latitude: Latitude | None = None
    longitude: Longitude | None = None
    daily_limit: ClaimCount | None = None


class Leave(Fact, frozen=True):
    starts: date
    ends: date | None = None

    @model_validator(mode="after")
    def _require_order(self) -> Self:
        if self.ends and self.ends < self.starts:
            raise ValueError("leave ends before it starts")
        return self


class AdjusterWorkload(Fact, frozen=True):
    adjuster_id: Id
    open_claims: ClaimCount
    capacity: ClaimCount
    ledger_through: Annotated[StrictInt, Field(ge=0)] | None = None
    """The last ledger entry that `open_claims` includes, or None if it includes no entry."""
    leave: tuple[Leave, ...] = ()


class License(Fact, frozen=True):
    adjuster_id: Id
    state: StateCode
    starts: date | None = None
    expires: date | None = None
    catastrophe: Annotated[Id, AfterValidator(normalize_tag)] | None = None
    as_of: date | None = None


def _require_unique(rows: tuple[Adjuster | AdjusterWorkload, ...]) -> tuple[Adjuster | AdjusterWorkload, ...]:
    if len({row.adjuster_id for row in rows}) < len(rows):
        raise ValueError("an adjuster is listed twice")
    return rows


class SkillsReply(Fact, frozen=True):
    """The roster. An adjuster who is left out is never a candidate."""

    adjusters: Annotated[tuple[Adjuster, ...], AfterValidator(_require_unique)]

    @model_validator(mode="after")
    def _require_all_authorities(self) -> Self:
        if len({adjuster.authority is None for adjuster in self.adjusters}) > 1:
            raise ValueError("give every adjuster an authority, or none")
        return self


class WorkloadReply(Fact, frozen=True):
    adjusters: Annotated[tuple[AdjusterWorkload, ...], AfterValidator(_require_unique)]


class LicensesReply(Fact, frozen=True):
    as_of: date | None
    licenses: tuple[License, ...]


class ConflictsReply(Fact, frozen=True):
    """An adjuster in neither list was not screened, and is excluded. One in both lists is conflicted."""

    claim_id: Id
    clear: frozenset[Id]
    conflicted: frozenset[Id]


class Screening(NamedTuple):
    """The adjusters whom the conflicts look-up bars from one claim, and those whose conflict was false."""

    conflicted: tuple[str, ...] = ()
    unscreened: tuple[str, ...] = ()
    cleared: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The roster-wide facts of one batch, and the version of the rules applied to them."""

    rules: int
    on: date
    adjusters: tuple[Adjuster, ...]
    workloads: tuple[AdjusterWorkload, ...]
    licenses: tuple[License, ...]
    exempt_states: frozenset[str]
    licenses_as_of: str | None
    max_license_age_days: int | None
    fetched_at: str
    routing: Routing = field(default_factory=Routing)
