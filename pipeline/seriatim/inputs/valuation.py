"""A valuation's settings: valuation.toml, or the same keys from Python."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from datetime import date
from typing import Annotated, Any, Literal, Self

import numpy as np
import polars as pl
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError, field_validator

from seriatim.errors import InputError, suggestion
from seriatim.inputs import limits
from seriatim.inputs.bonds import BondSettings, Rung, Spread
from seriatim.inputs.mortality import soa_identity
from seriatim.inputs.product_files import product_file
from seriatim.inputs.scenarios import DeterministicSettings, ScenarioSettings
from seriatim.io import storage
from seriatim.io.files import read_text
from seriatim.io.format import FileFormat
from seriatim.io.headers import CONTROL_CHARACTER
from seriatim_kernels.dsl.product import Standard

Amount = Annotated[float, Field(strict=True, gt=-1e17, lt=1e17)]
Held = Annotated[float, Field(strict=True, ge=0, lt=1e17)]
Category = Literal["term", "ulsg", "other"]
Exclusion = Literal["ratio_test", "documented"]


class Segment(BaseModel):
    """Policies whose cash flows are netted against one pool of assets."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    standard: Standard | None = None
    starting_assets: Amount | None = None
    """The general account. Left out, it is solved for."""
    spread: Spread = 0.0
    borrowing_spread: Spread | None = None
    bonds: BondSettings | None = None
    pimr: Amount = 0.0
    """The pre-tax interest maintenance reserve."""

    reserving_category: Category | None = None
    """Asks for VM-20's minimum reserve."""
    stochastic_exclusion: Exclusion | None = None
    deterministic_exclusion: bool = Field(default=False, strict=True)
    unmodelled_risks: Held = 0.0

    # Parts of a filed reserve that are worked out elsewhere: after reinsurance, and before it.
    net_premium_reserve: Held | None = None
    due_and_deferred_premium: Held | None = None
    additional_standard_projection_amount: Held | None = None
    gross_net_premium_reserve: Held | None = None
    gross_due_and_deferred_premium: Held | None = None
    gross_additional_standard_projection_amount: Held | None = None


class Valuation(BaseModel):
    """Everything that a reserve depends on. Wherever a file is named, a Polars or pandas frame will do."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    valuation_date: date
    inforce: Any
    scenarios: ScenarioSettings
    deterministic_scenarios: DeterministicSettings | None = None
    """Asks for VM-20's deterministic reserve and exclusion ratio."""
    policy_reserves: bool = Field(False, strict=True)
    """Asks for each segment's reserve to be allocated to its policies."""
    plans: dict[str, dict[str, Any]] = Field(min_length=1, max_length=limits.PLANS)
    mortality_tables: dict[str, Any] = {}
    close_tables: list[str] = []
    """Mortality tables that end early, at whose last age every survivor is to die."""
    age_tables: dict[str, Any] = {}
    segments: dict[str, Segment] = {}
    new_business: bool = Field(False, strict=True)
    projection_years: int | None = Field(None, strict=True, ge=1, le=limits.MONTHS // 12)
    where: str | None = None
    """A Polars SQL condition on the in-force's own columns. Rows that do not meet it are left out."""
    columns: dict[str, str] = {}
    """Our name for an in-force column, and the file's."""
    codes: dict[str, dict[str, str | bool | float]] = {}
    """For a column, what each of the file's codes stands for."""
    percent_columns: list[str] = []
    """In-force columns in which 5 means 5%."""
    keep_columns: list[str] = []
    """In-force columns that the model must not read, whatever they are called. A run stores them too."""
    format: FileFormat = FileFormat()

    _file: str | None = PrivateAttr(None)

    def __init__(self, /, **settings: Any) -> None:
        named = {key: value for key, value in settings.items() if key not in ("where", "format")}
        if problems := list(_control_characters(named)):
            raise InputError(*problems)
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError(*problems_in(error)) from None

    @field_validator("valuation_date", mode="before")
    @classmethod
    def _not_a_timestamp(cls, given: Any) -> Any:
        if isinstance(given, int | float) or (isinstance(given, str) and given.strip().isdigit()):
            raise ValueError("must be a date such as 2026-12-31")
        return given

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Read valuation.toml. Its paths are relative to it."""
        location, name = storage.absolute(path), storage.redact(os.fspath(path))
        text = read_text(location)
        try:
            valuation = cls(**tomllib.loads(text))
        except tomllib.TOMLDecodeError as error:
            hint = "; write paths with / or in 'single quotes'" if "\\" in text else ""
            raise InputError(f"{name}: is not valid TOML: {error}{hint}") from None
        except InputError as error:
            raise InputError(*(f"{name}: {problem}" for problem in error.problems)) from None
        valuation._file = location
        return valuation._relative_to(os.path.dirname(location))  # noqa: PTH120 (it may be a URL)

    @property
    def file(self) -> str | None:
        """Where these settings were read from, if they were."""
        return self._file

    def replace(self, **changes: Any) -> Self:
        """Return a copy with other values for some top-level keys. Editing it leaves this one as it is."""
        return type(self)(**_copied(dict(self) | changes))

    def _relative_to(self, folder: str) -> Self:
        def located(source: Any) -> Any:
            is_path = isinstance(source, str) and soa_identity(source) is None
            return storage.absolute(source, folder) if is_path else source

        def with_files(value: Any) -> Any:
            if isinstance(value, dict):
                return {
                    key: located(item) if key == "file" else with_files(item) for key, item in value.items()
                }
            named = product_file(value)
            return f"{located(named[0])}:{named[1]}" if named else value

        def with_portfolio(segment: Segment) -> Segment:
            if segment.bonds is None:
                return segment
            bonds = segment.bonds.model_copy(update={"portfolio": located(segment.bonds.portfolio)})
            return segment.model_copy(update={"bonds": bonds})

        deterministic = self.deterministic_scenarios
        return self.model_copy(
            update={
                "inforce": located(self.inforce),
                "scenarios": self.scenarios.relative_to(folder),
                "deterministic_scenarios": deterministic and deterministic.relative_to(folder),
                "segments": {name: with_portfolio(segment) for name, segment in self.segments.items()},
                "mortality_tables": {name: located(table) for name, table in self.mortality_tables.items()},
                "age_tables": {name: located(table) for name, table in self.age_tables.items()},
                "plans": {name: with_files(plan) for name, plan in self.plans.items()},
            }
        )


def _copied(value: Any) -> Any:
    """Copy every table and list. A deep copy would also copy products, and whole frames of data."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copied(item) for item in value]
    if isinstance(value, BaseModel):
        value = value.model_copy()
        vars(value).update(_copied(vars(value)))
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return value.copy()
    return value.clone() if isinstance(value, pl.DataFrame) else value


def _control_characters(table: Mapping[Any, Any], where: str = "") -> Iterator[str]:
    for key, value in table.items():
        if isinstance(key, str) and re.search(CONTROL_CHARACTER, key):
            yield f"{where}{key!r} holds a control character; rename it"
        elif isinstance(value, Mapping):
            yield from _control_characters(value, f"{where}{key}.")
        elif isinstance(value, str) and re.search(CONTROL_CHARACTER, value):
            yield (
                f"{where}{key}: {storage.redact(repr(value))[:60]} holds a control character; remove it "
                "(in a path, write / and not \\)"
            )


def problems_in(error: ValidationError) -> Iterator[str]:
    models: dict[object, type[BaseModel]] = {
        "segments": Segment,
        "scenarios": ScenarioSettings,
        "deterministic_scenarios": ScenarioSettings,
        "format": FileFormat,
    }
    for detail in error.errors():
        where, given = detail["loc"], detail["input"]
        key = ".".join(map(str, where))
        if detail["type"] == "extra_forbidden":
            model = models.get(where[0], Valuation if len(where) > 1 or error.title != "Segment" else Segment)
            if "bonds" in where[:-1]:
                model = Rung if "ladder" in where[:-1] else BondSettings
            yield f"{key} is not a known key; {suggestion(str(where[-1]), model.model_fields)}"
        elif detail["type"] == "missing":
            yield f"{key} is required"
        else:
            shown = (
                f", not {storage.redact(repr(given))[:60]}" if isinstance(given, str | int | float) else ""
            )
            is_rate = key.endswith(("spread", "default_cost", "investment_expense"))
            hint = " (a decimal: 0.008 is 80 basis points)" if is_rate else ""
            if key.endswith("bonds.ladder"):
                hint = " (write it as [{ years = 5, share = 0.4 }, { years = 10, share = 0.6 }])"
            yield f"{key}: {detail['msg'].removeprefix('Value error, ')}{shown}{hint}"


def as_valuation(given: Valuation | storage.Location) -> Valuation:
    return given if isinstance(given, Valuation) else Valuation.read(given)
