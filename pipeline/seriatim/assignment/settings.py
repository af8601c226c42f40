"""The carrier's settings: where no licence is needed, and how patient to be with its services."""

import tomllib
from datetime import date
from os import PathLike
from typing import Annotated, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, field_validator

from seriatim.assignment.facts import State, covers
from seriatim.assignment.states import NAMES
from seriatim.errors import InputError, suggestion
from seriatim.io.files import read_text
from seriatim.io.format import DETECT, FileFormat

# Each waiter on a Dask semaphore holds one of the client's 512 connections.
MOST_CALLS = 256

Seconds = Annotated[float, Field(gt=0, le=3600)]


class Exemption(BaseModel, frozen=True, extra="forbid"):
    """The law changes, so an exemption can have dates and say where it comes from."""

    state: State
    starts: date | None = None
    expires: date | None = None
    citation: str = ""

    @field_validator("state")
    @classmethod
    def _known(cls, state: str) -> str:
        if state not in NAMES:
            raise ValueError(f"{state} is not a state or territory; write a code such as CO")
        return state


_TABLES: dict[str, type[BaseModel]] = {"exempt_states": Exemption, "format": FileFormat}


def _spelt_out(exemption: object) -> object:
    return {"state": exemption} if isinstance(exemption, str) else exemption


class Settings(BaseModel, frozen=True, extra="forbid"):
    exempt_states: tuple[Annotated[Exemption, BeforeValidator(_spelt_out)], ...] = ()
    max_license_age_days: Annotated[int, Field(ge=0)] = 7
    max_concurrency: Annotated[int, Field(ge=1, le=MOST_CALLS)] = 64
    timeout: Seconds = 2.0
    deadline: Seconds = 30.0
    retry_wait: Seconds = 0.25
    semaphore: Annotated[str, Field(min_length=1)] = "seriatim-lookups"
    format: FileFormat = DETECT

    def exempt_on(self, day: date) -> frozenset[str]:
        return frozenset(rule.state for rule in self.exempt_states if covers(day, rule.starts, rule.expires))

    def but(self, changes: dict[str, object], where: str = "Option") -> Self:
        given = {key: value for key, value in changes.items() if value is not None}
        try:
            return self.model_validate(dict(self) | given)
        except ValidationError as error:
            problems = []
            for fault in error.errors():
                key = ".".join(str(part) for part in fault["loc"])
                unknown = fault["type"] == "extra_forbidden"
                known = _TABLES.get(key.split(".")[0], Settings).model_fields
                hint = f"unknown key; {suggestion(str(fault['loc'][-1]), known)}" if unknown else fault["msg"]
                problems.append(f"{where} {key}: {hint}")
            raise InputError(*problems) from None


def read_settings(path: str | PathLike[str]) -> Settings:
    try:
        written = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    return Settings().but(written, f"{path}, key")
