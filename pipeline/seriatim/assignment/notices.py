"""Read one claim from a plain dict. It is held to the same rules as a row of a file, in intake.py."""

import re
from collections.abc import Mapping
from datetime import UTC, date, datetime
from functools import lru_cache
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, StringConstraints, ValidationError

from seriatim.assignment import intake
from seriatim.assignment.facts import Claim, Latitude, Longitude
from seriatim.assignment.intake import MAX_SEVERITY, MAX_TEXT_LENGTH, build_claim
from seriatim.assignment.routing import Routing
from seriatim.errors import InputError
from seriatim.io.headers import comparable_name, near_miss

MAX_FIELDS = 500


class InvalidClaim(InputError):
    """A claim's fields are at fault. `fields` gives the problem with each."""

    def __init__(self, fields: Mapping[str, str]) -> None:
        super().__init__(*(f"{name}: {problem}" for name, problem in fields.items()))
        self.fields = dict(fields)


def _whole_number_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def _require_visible(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f-\x9f]", text):
        raise ValueError("holds a line break or an unseen character")
    return text


def _joined(value: Any) -> object:
    is_list = isinstance(value, list | tuple | set) and all(isinstance(item, str | int) for item in value)
    return "|".join(map(str, value)) if is_list else _whole_number_as_text(value)


def _require_bars(text: str) -> str:
    if re.search("[,;]", text):
        raise ValueError("give a list, or separate its items with |")
    return text


def _refuse_truth_value(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _parse_time(value: Any) -> datetime:
    """Read ISO 8601 only, since pydantic would take any number for seconds since 1970."""
    try:
        time = datetime.fromisoformat(value.isoformat() if isinstance(value, date) else str.strip(value))
        return time.astimezone(UTC).replace(tzinfo=None) if time.tzinfo else time
    except (TypeError, ValueError, OverflowError):
        raise ValueError("must be a date, or a date and time, written as 2026-03-31T08:15") from None


_Line = Annotated[
    str,
    StringConstraints(strip_whitespace=True, max_length=MAX_TEXT_LENGTH),
    AfterValidator(_require_visible),
]
_Text = Annotated[_Line, BeforeValidator(_whole_number_as_text)]
_List = Annotated[_Line, AfterValidator(_require_bars), BeforeValidator(_joined, list[str] | str)]
_NUMBER = BeforeValidator(_refuse_truth_value)


class ClaimFields(BaseModel, extra="allow"):
    """A claim's columns. Those after `status` are read only if their rule is set in `[routing]`."""

    __pydantic_extra__: dict[str, _Text | None]

    claim_id: _Text
    loss_state: _Text
    reported_at: Annotated[datetime, BeforeValidator(_parse_time)]
    severity: Annotated[int, Field(ge=-MAX_SEVERITY, le=MAX_SEVERITY), _NUMBER] | None = None
    estimate: Annotated[float, Field(ge=0, allow_inf_nan=False), _NUMBER] | None = None
    required_skills: _List | None = None
    preferred_skills: _List | None = None
    catastrophe: _Text | None = None
    status: _Text | None = None
    coverage: _Text | None = None
    policyholder_id: _Text | None = None
    territory: _List | None = None
    latitude: Annotated[Latitude, _NUMBER] | None = None
    longitude: Annotated[Longitude, _NUMBER] | None = None


def parse_claim(fields: Mapping[str, Any], routing: Routing, day: date) -> Claim:
    """Return the open claim that a notice describes, or raise InvalidClaim."""
    return _validate(_known_fields(fields, routing), routing, day)


def amended(claim: Claim, changes: Mapping[str, Any], routing: Routing, day: date) -> Claim:
    """Return a claim with some fields changed, or raise InvalidClaim. None or a blank clears a field."""
    given = _known_fields(changes, routing)
    # A change that was passed over, such as `state=LA`, would leave the claim with the wrong owner.
    read = set(map(comparable_name, given))
    unread = [str(key)[:60] for key in changes if comparable_name(str(key)[:100]) not in read]
    if unread or not given:
        names = ", ".join([*routing.claim_columns(), *routing.pass_through][1:])
        raise InvalidClaim(dict.fromkeys(unread or ["changes"], f"an amendment may change only {names}"))
    if missing := [name for name in routing.pass_through if name not in given]:
        if len(missing) < len(routing.pass_through):
            problem = "is needed too, since the fields that pass through are not stored and change together"
            raise InvalidClaim(dict.fromkeys(missing, problem))
        routing = routing.model_copy(update={"pass_through": ()})
    stored = {name: value for name, value in claim.to_stored().items() if name in routing.claim_columns()}
    parsed = _validate(stored | given, routing, day)
    if parsed.claim_id != claim.claim_id:
        raise InvalidClaim({"claim_id": "cannot change; withdraw the claim and send it under its new id"})
    changed = [*routing.claim_columns(), *(("details", "details_hash") if routing.pass_through else ())]
    return claim._replace(**{name: getattr(parsed, name) for name in changed})


def is_closing(fields: Mapping[str, Any]) -> bool:
    """Return whether a notice's `status` says that the claim has ended."""
    statuses = [value for name, value in fields.items() if str(name).strip().lower() == "status"]
    return any(isinstance(text, str) and re.search(intake.CLOSED_STATUS, text.strip()) for text in statuses)


def _known_fields(fields: Mapping[str, Any], routing: Routing) -> dict[str, Any]:
    """Return the fields that are read, by column. One that was probably meant for a column is refused."""
    if not isinstance(fields, Mapping) or len(fields) > MAX_FIELDS:
        raise InvalidClaim({"claim": f"must be an object of up to {MAX_FIELDS} fields and their values"})
    columns = (*routing.claim_columns(), "status", *routing.pass_through)
    names = _column_names(tuple(str(key)[:100] for key in fields), columns)
    return {name: value for name, value in zip(names, fields.values(), strict=True) if name}


@lru_cache(64)  # a sender uses the same keys for every claim
def _column_names(keys: tuple[str, ...], columns: tuple[str, ...]) -> list[str | None]:
    spellings = {comparable_name(column): column for column in columns}
    names = [spellings.get(comparable_name(key)) for key in keys]
    absent, problems = [column for column in columns if column not in names], {}
    for key, name in zip(keys, names, strict=True):
        if name and names.count(name) > 1:
            problems[name] = "is given twice"
        elif not name and (meant := near_miss(key, absent, (), intake.OTHER_NAMES)):
            problems[key] = f"is not a field; did you mean {meant}?"
    if problems:
        raise InvalidClaim(problems)
    return names


def _validate(fields: dict[str, Any], routing: Routing, day: date) -> Claim:
    filled = {
        name: v for name, v in fields.items() if v is not None and not (isinstance(v, str) and not v.strip())
    }
    # A field that passes through may have the name of a column whose rule is not set.
    further = {f"_{name}": filled.pop(name) for name in routing.pass_through if name in filled}
    try:
        row = ClaimFields.model_validate(filled | further).model_dump()
    except ValidationError as error:
        problems = {str(each["loc"][0]).lstrip("_"): each["msg"] for each in error.errors()}
        raise InvalidClaim(
            {name: text.removeprefix("Value error, ") for name, text in problems.items()}
        ) from None
    if row["status"] and not re.search(intake.OPEN_STATUS, row["status"]):
        raise InvalidClaim({"status": "does not say that the claim is open; write open, or close the claim"})
    if (row["latitude"] is None) != (row["longitude"] is None):
        raise InvalidClaim({"latitude" if row["latitude"] is None else "longitude": intake.HALF_A_LOCATION})
    row |= {name: row.get(f"_{name}") for name in routing.pass_through}
    names = [*routing.claim_columns(), *routing.pass_through]
    claim = build_claim(routing)([row[name] for name in names])
    if not claim.is_reported_by(day):
        raise InvalidClaim({"reported_at": f"is after the day of assignment, {day}"})
    return claim
