"""The carrier's settings: where no licence is needed, and how long to wait for its services."""

import os
import re
import tomllib
from collections.abc import Mapping
from datetime import date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from seriatim.assignment.facts import STATE_NAMES, StateCode, is_within
from seriatim.assignment.routing import Routing
from seriatim.errors import InputError
from seriatim.io.faults import validation_problems
from seriatim.io.files import read_text
from seriatim.io.format import DETECT, FileFormat
from seriatim.io.storage import Location

SETTINGS_FILE = "settings.toml"

_Seconds = Annotated[float, Field(gt=0, le=3600)]


class Exemption(BaseModel, frozen=True, extra="forbid"):
    """An exemption names a state in which no licence is needed, from `starts` to `expires` inclusive."""

    state: StateCode
    starts: date | None = None
    expires: date | None = None
    citation: str = ""

    @model_validator(mode="before")
    @classmethod
    def _accept_state_alone(cls, given: object) -> object:
        return {"state": given} if isinstance(given, str) else given

    @field_validator("state")
    @classmethod
    def _require_known_state(cls, state: str) -> str:
        if state not in STATE_NAMES:
            raise ValueError(f"{state} is not a state or territory; write a code such as CO")
        return state


class Settings(BaseModel, frozen=True, extra="forbid"):
    """These are the keys of `settings.toml`.

    Times are in seconds: `timeout` limits one call, `deadline` limits a look-up with all its retries, and
    `retry_wait` is the longest first wait. On a Dask scheduler, `semaphore` names the shared limit.
    `services` gives the URL of each look-up that has a service of its own. A router keeps roster-wide facts
    for at most `cache_seconds`.
    """

    exempt_states: tuple[Exemption, ...] = ()
    max_license_age_days: Annotated[int, Field(ge=0)] = 7
    max_concurrency: Annotated[int, Field(ge=1, le=256)] = 64
    timeout: _Seconds = 2.0
    deadline: _Seconds = 30.0
    retry_wait: _Seconds = 0.25
    semaphore: Annotated[str, Field(min_length=1)] = "seriatim-lookups"
    services: dict[Literal["skills", "workload", "licenses", "conflicts"], str] = Field(
        default={}, repr=False
    )
    cache_seconds: _Seconds = 60.0
    routing: Routing = Routing()
    format: FileFormat = DETECT

    @field_validator("format")
    @classmethod
    def _require_maps_by_table(cls, format: FileFormat) -> FileFormat:
        """Refuse a column map under any other name, since a misspelt one would silently apply to nothing."""
        tables = ("claims", "adjusters", "licenses", "conflicts", "leave")
        for name, own in {"": format, **format.files}.items():
            if (own.columns or own.derived) and name not in tables:
                raise ValueError(
                    f"a map goes under one of {', '.join(tables)}, as in [format.claims.columns]"
                )
        return format

    def exempt_on(self, day: date) -> frozenset[str]:
        return frozenset(e.state for e in self.exempt_states if is_within(day, e.starts, e.expires))


def load_settings(
    given: Settings | Location | None, folder: Path | None, overrides: Mapping[str, Any]
) -> Settings:
    """Return the given settings, or the roster folder's, with the overrides that are set and name a key."""
    settings = (_find_settings(folder) or Settings()) if given is None else given
    if not isinstance(settings, Settings):
        try:
            settings = _validate(tomllib.loads(read_text(settings)), f"{settings}, key")
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{settings} is not valid TOML: {error}") from None
    chosen = {key: value for key, value in overrides.items() if value is not None}
    changes = {key: chosen[key] for key in Settings.model_fields if key in chosen}
    settings = _validate(dict(settings) | changes, "Option")
    format = dict(settings.format) | {key: chosen[key] for key in ("date_order", "decimal") if key in chosen}
    return _validate(dict(settings) | {"format": format}, "Option")


def day_of_assignment(on: date | str | None) -> date:
    if isinstance(on, str):
        try:
            return date.fromisoformat(on.strip())
        except ValueError:
            raise InputError(f"The day of assignment, {on}, must be a date written as 2026-03-31.") from None
    return on.date() if isinstance(on, datetime) else on or date.today()


def _find_settings(folder: Path | None) -> Path | None:
    if folder is None or not folder.is_dir():
        return None
    if os.path.lexists(folder / SETTINGS_FILE):
        return folder / SETTINGS_FILE
    for path in folder.iterdir():
        if re.fullmatch(r"setting.*\.toml(\.txt)?", path.name, re.IGNORECASE):
            raise InputError(f"{path} would not be read. Rename it {SETTINGS_FILE}, or use --settings.")
    return None


def _validate(keys: dict[str, Any], origin: str) -> Settings:
    try:
        return Settings.model_validate(keys)
    except ValidationError as error:
        problems = validation_problems(error, Settings)
        raise InputError(*(f"{origin} {problem}" for problem in problems)) from None
