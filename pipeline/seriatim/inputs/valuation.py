"""A `Valuation` holds the settings of a valuation file, or the same keys from Python."""

import os
import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Annotated, Any, Literal, Never, Self, cast

import polars as pl
from numpy.typing import NDArray
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from seriatim.display import Exhibit, Printable
from seriatim.errors import InputError
from seriatim.inputs.assets.bonds import BondSettings, Spread
from seriatim.inputs.assets.hedging import HedgingSettings
from seriatim.inputs.assets.naic_tables import NaicSettings
from seriatim.inputs.assets.other_assets import OtherAssetSettings
from seriatim.inputs.basis import MAX_MONTHS
from seriatim.inputs.extends import read_settings
from seriatim.inputs.mortality import soa_identity
from seriatim.inputs.nested import as_table, control_characters, copied, map_settings, split_key, with_setting
from seriatim.inputs.scenarios.settings import DeterministicSettings, ScenarioSettings
from seriatim.io import storage
from seriatim.io.faults import validation_problems
from seriatim.io.format import FileFormat
from seriatim.io.frames import is_frame, is_lazy
from seriatim.io.tables import Source
from seriatim_kernels.dsl.product import Standard

MAX_PLANS = 10_000

Amount = Annotated[float, Field(strict=True, gt=-1e17, lt=1e17)]
NonNegativeAmount = Annotated[float, Field(strict=True, ge=0, lt=1e17)]
Category = Literal["term", "ulsg", "other"]
AnnuityCategory = Literal["payout", "accumulation", "combined"]
Exclusion = Literal["ratio_test", "documented"]
DeterministicExclusion = Literal[False, True, "net_premium_test"]

_HINTS = {
    **dict.fromkeys(["spread", "default_cost", "investment_expense"], "a decimal: 0.008 is 80 basis points"),
    "error_factor": "a decimal from 0.05 to 1",
    **dict.fromkeys(["trading_cost", "holding_cost"], "a decimal: 0.0005 is 5 basis points"),
    **dict.fromkeys(["materiality", "improvement_shift"], "a decimal: 0.02 is 2%"),
    "bonds.ladder": "write it as [{ years = 5, share = 0.4 }, { years = 10, share = 0.6 }]",
}
_UNCHANGED: Any = ...


class Segment(BaseModel, frozen=True, extra="forbid"):
    """A `[segments.NAME]` table describes policies whose cash flows are netted against one pool of assets."""

    standard: Standard | None = None
    starting_assets: Amount | None = None  # If it is left out, the run solves for it.
    spread: Spread = 0.0
    borrowing_spread: Spread | None = None
    bonds: BondSettings | None = None
    hedging: HedgingSettings | None = None
    other_assets: OtherAssetSettings | None = None
    netting_group: str | None = Field(default=None, min_length=1)  # Its segments' deficiencies are netted.
    pimr: Amount = 0.0  # pre-tax interest maintenance reserve

    reserving_category: Category | None = None  # A category asks for VM-20's minimum reserve.
    stochastic_exclusion: Exclusion | None = None
    deterministic_exclusion: DeterministicExclusion = False
    unmodelled_risks: NonNegativeAmount = 0.0
    operative_date: date | None = None  # Earlier issues hold formula reserves. The default is the standard's.

    standard_projection: bool = Field(default=False, strict=True)  # It asks for VM-21's aggregate reserve.

    annuity_category: AnnuityCategory | None = None  # A category asks for VM-22's aggregate reserve.
    single_scenario: Exclusion | None = None
    materiality: float | None = Field(default=None, strict=True, gt=0, le=0.25)
    improvement_shift: float = Field(default=0.01, strict=True, ge=0.01, le=0.1)

    # These parts of a filed reserve are worked out elsewhere. The gross ones are before reinsurance.
    net_premium_reserve: NonNegativeAmount | None = None
    due_and_deferred_premium: NonNegativeAmount | None = None
    additional_standard_projection_amount: NonNegativeAmount | None = None
    gross_net_premium_reserve: NonNegativeAmount | None = None
    gross_due_and_deferred_premium: NonNegativeAmount | None = None
    gross_additional_standard_projection_amount: NonNegativeAmount | None = None

    @field_validator("bonds", "hedging", "other_assets", mode="before")
    @classmethod
    def _may_be_removed(cls, given: Any) -> Any:
        return None if given is False else given  # It may have come from a file that this one extends.

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(settings)
        except ValidationError as error:
            raise InputError(*validation_problems(error, cls, hints=_HINTS)) from None


class CapitalSettings(BaseModel, frozen=True, extra="forbid"):
    """The `[capital]` table asks for the C-3 capital of VM-21's contracts, and gives their tax position."""

    tax_rate: float = Field(0.21, strict=True, ge=0, le=0.6)
    tax_reserve: NonNegativeAmount | None = None
    non_admitted_dta: NonNegativeAmount = 0.0  # deferred tax assets

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.non_admitted_dta and self.tax_reserve is None:
            raise ValueError(
                "non_admitted_dta limits a credit that is worked out from tax_reserve; give that too"
            )
        return self


class Valuation(Printable, BaseModel):
    """Everything that a reserve depends on, under the keys of the valuation file.

    Wherever a file is named, a Polars, pandas or Dask frame or an Arrow table will do. No file is read
    until the valuation is passed to `check` or `value`.

    Args:
        valuation_date: The day on which month 0 of the projection starts.
        inforce: The policies, as a file, folder, glob, URL or frame.
        scenarios: A file or frame of scenarios, or the keys of the `[scenarios]` table.
        plans: Each plan's `product`, its optional `segment`, and its values for the product's inputs.
        mortality_tables: An SOA id such as `"soa:3265"`, a file or a frame, under each name that plans use.
        close_tables: The mortality tables at whose last age every survivor is to die.
        age_tables: Other rates by age, such as improvement scales, under the names that plans use.
        segments: The standard and assets of each segment.
        naic_tables: The NAIC's `default_costs`, `current_spreads` and `long_term_spreads`, for bonds.
        deterministic_scenarios: The scenarios for VM-20's deterministic reserve and exclusion ratio.
        statutory: Whether to give every segment's filed reserve, their total, and each policy's share.
        capital: The tax position for VM-21's C-3 capital, which is given only if this is.
        policy_reserves: Whether to allocate each segment's reserve to its policies.
        new_business: Whether to admit policies that are issued after the valuation date.
        projection_years: The years after which the projection stops. By default, it runs off the block.
        where: A Polars SQL condition on the in-force's own columns, which chooses the rows to value.
        columns: The in-force's header for each column that it does not call by Seriatim's name.
        derived: A Polars SQL expression for each column that is worked out from the in-force's others.
        codes: For each coded column, the value that each code stands for.
        percent_columns: The in-force columns in which 5 means 5%.
        keep_columns: The in-force columns that a run stores, but that the model must not read.
        format: The settings that decide how an ambiguous file is read, such as its `date_order`.

    Raises:
        InputError: A key is unknown, or a value is not valid. The message lists every problem.

    Examples:
        >>> valuation = seriatim.Valuation(
        ...     valuation_date="2026-12-31",
        ...     inforce=pl.DataFrame({"policy_id": ["A", "B"], "issue_age": [35, 50]}),
        ...     scenarios="scenarios.parquet",
        ...     mortality_tables={"male": "soa:3265"},
        ...     plans={"T20": {"product": "term", "mortality_table": "male", "term_years": 20}},
        ... )
        >>> list(valuation.plans)
        ['T20']
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    valuation_date: date
    inforce: Any
    scenarios: ScenarioSettings
    plans: dict[str, dict[str, Any]] = Field(min_length=1, max_length=MAX_PLANS)
    mortality_tables: dict[str, Any] = {}
    close_tables: list[str] = []
    age_tables: dict[str, Any] = {}
    segments: dict[str, Segment] = {}
    naic_tables: NaicSettings | None = None
    deterministic_scenarios: DeterministicSettings | None = None
    statutory: bool = Field(False, strict=True)
    capital: CapitalSettings | None = None
    policy_reserves: bool = Field(False, strict=True)
    new_business: bool = Field(False, strict=True)
    projection_years: int | None = Field(None, strict=True, ge=1, le=MAX_MONTHS // 12)
    where: str | None = None
    columns: dict[str, str] = {}
    derived: dict[str, str] = {}
    codes: dict[str, dict[str, str | bool | float]] = {}
    percent_columns: list[str] = []
    keep_columns: list[str] = []
    format: FileFormat = FileFormat()

    _files: tuple[str, ...] = PrivateAttr(())

    def __init__(
        self,
        /,
        *,
        valuation_date: date | str,
        inforce: Source,
        scenarios: Source | NDArray[Any] | Mapping[str, Any] | ScenarioSettings,
        plans: Mapping[str, Mapping[str, Any]],
        mortality_tables: Mapping[str, Source | Mapping[str, Any]] | None = None,
        close_tables: Sequence[str] | None = None,
        age_tables: Mapping[str, Source | Mapping[Any, Any]] | None = None,
        segments: Mapping[str, Mapping[str, Any] | Segment] | None = None,
        naic_tables: Mapping[str, Any] | NaicSettings | None = None,
        deterministic_scenarios: Source | Mapping[str, Any] | DeterministicSettings | None = None,
        statutory: bool = False,
        capital: Mapping[str, Any] | CapitalSettings | None = None,
        policy_reserves: bool = False,
        new_business: bool = False,
        projection_years: int | None = None,
        where: str | None = None,
        columns: Mapping[str, str] | None = None,
        derived: Mapping[str, str] | None = None,
        codes: Mapping[str, Mapping[str, str | bool | float]] | None = None,
        percent_columns: Sequence[str] | None = None,
        keep_columns: Sequence[str] | None = None,
        format: Mapping[str, Any] | FileFormat | None = None,
        **unknown: Never,  # Type checkers refuse these, and the error below suggests the key that was meant.
    ) -> None:
        given = locals()
        settings = {key: given[key] for key in Valuation.model_fields if given[key] is not None} | unknown
        if problems := list(control_characters(settings | dict.fromkeys(["where", "derived", "format"]))):
            raise InputError(*problems)
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise InputError(*validation_problems(error, Valuation, hints=_HINTS)) from None

    @classmethod
    def read(cls, path: storage.Location) -> Self:
        """Read the valuation file at a path or URL. The paths in the file are relative to it.

        Examples:
            >>> seriatim.Valuation.read("seriatim-demo/valuation.toml").valuation_date
            datetime.date(2026, 12, 31)
        """
        location, name = storage.absolute(path), storage.redact(os.fspath(path))
        settings, files = read_settings(location, name)
        try:
            # A key that the file lacks is passed as None, so that it is reported with the other problems.
            required = [key for key, field in cls.model_fields.items() if field.is_required()]
            settings = dict.fromkeys(required) | settings
            valuation = cls(**settings)
        except InputError as error:
            name = " or ".join([name, *(file.rpartition("/")[2] for file in files[1:])])
            raise InputError(*(f"{name}: {problem}" for problem in error.problems)) from None
        valuation._files = files
        folder = os.path.dirname(location)  # noqa: PTH120 (it may be a URL)

        def absolute(keys: tuple[str, ...], value: Any) -> Any:
            file = _file_at(keys, value)
            return value.replace(file[1], storage.absolute(file[1], folder), 1) if file else value

        return cast(Self, map_settings(valuation, absolute))

    @property
    def file(self) -> str | None:
        """The location of the valuation file, or None if the settings came from Python."""
        return self._files[0] if self._files else None

    @property
    def files(self) -> tuple[str, ...]:
        """The locations of the valuation file and of those that it extends."""
        return self._files

    @property
    def allocates(self) -> bool:
        """A run allocates its reserves to policies if that is asked for, and always if they are statutory."""
        return self.policy_reserves or self.statutory

    def replace(
        self,
        changes: Mapping[str, Any] | None = None,
        /,
        *,
        valuation_date: date | str = _UNCHANGED,
        inforce: Source = _UNCHANGED,
        scenarios: Source | NDArray[Any] | Mapping[str, Any] | ScenarioSettings = _UNCHANGED,
        plans: Mapping[str, Mapping[str, Any]] = _UNCHANGED,
        mortality_tables: Mapping[str, Source | Mapping[str, Any]] | None = _UNCHANGED,
        close_tables: Sequence[str] | None = _UNCHANGED,
        age_tables: Mapping[str, Source | Mapping[Any, Any]] | None = _UNCHANGED,
        segments: Mapping[str, Mapping[str, Any] | Segment] | None = _UNCHANGED,
        naic_tables: Mapping[str, Any] | NaicSettings | None = _UNCHANGED,
        deterministic_scenarios: Source | Mapping[str, Any] | DeterministicSettings | None = _UNCHANGED,
        statutory: bool = _UNCHANGED,
        capital: Mapping[str, Any] | CapitalSettings | None = _UNCHANGED,
        policy_reserves: bool = _UNCHANGED,
        new_business: bool = _UNCHANGED,
        projection_years: int | None = _UNCHANGED,
        where: str | None = _UNCHANGED,
        columns: Mapping[str, str] | None = _UNCHANGED,
        derived: Mapping[str, str] | None = _UNCHANGED,
        codes: Mapping[str, Mapping[str, str | bool | float]] | None = _UNCHANGED,
        percent_columns: Sequence[str] | None = _UNCHANGED,
        keep_columns: Sequence[str] | None = _UNCHANGED,
        format: Mapping[str, Any] | FileFormat | None = _UNCHANGED,
    ) -> Self:
        """Return a copy with other values for some settings. Editing the copy leaves this one as it is.

        Each named parameter is one of `Valuation`'s, and replaces its whole setting. None removes a setting.

        Args:
            changes: Values for nested settings, under keys with dots as the valuation file would write them.

        Examples:
            >>> valuation = seriatim.Valuation.read("seriatim-demo/valuation.toml")
            >>> valuation.replace(projection_years=30).projection_years
            30
            >>> valuation.replace({"plans.term.npr.interest": 0.04}).plans["term"]["npr"]
            {'mortality_table': 'cso_{sex}_{smoker}', 'interest': 0.04}
        """
        arguments = locals()
        settings = {key: old if arguments[key] is _UNCHANGED else arguments[key] for key, old in self}
        for key, value in (changes or {}).items():
            settings = with_setting(settings, split_key(key), value)
        settings = dict.fromkeys(type(self).model_fields) | settings
        return type(self)(**copied(settings))

    @field_validator("valuation_date", mode="before")
    @classmethod
    def _is_written_as_a_date(cls, given: Any) -> Any:
        if isinstance(given, int | float) or (isinstance(given, str) and not re.match(r"\d{4}-", given)):
            raise ValueError("must be a date such as 2026-12-31")
        return given

    @field_validator("columns", "derived", "format", mode="before")
    @classmethod
    def _maps_are_in_their_places(cls, given: Any, info: ValidationInfo) -> Any:
        if info.field_name == "format":
            if {"columns", "derived"} & as_table(given).keys():
                raise ValueError(
                    'columns and derived are for one file here, as in [format."west.csv".columns]'
                )
        elif files := [key for key, value in as_table(given).items() if isinstance(value, Mapping)]:
            raise ValueError(f'write the map of one file under [format."{files[0]}".{info.field_name}]')
        return given

    def exhibit(self) -> Exhibit:
        rows = [(key, text) for key, value in self if key != "valuation_date" and (text := _describe(value))]
        table = pl.DataFrame(rows, ["setting", "value"], orient="row")
        return Exhibit(f"Valuation at {self.valuation_date}", table)

    __str__ = Printable.__repr__


def as_valuation(given: Valuation | storage.Location) -> Valuation:
    return given if isinstance(given, Valuation) else Valuation.read(given)


def parse_product_file(given: object) -> tuple[str, str] | None:
    """Split `file.py:name` into the file and the name, which may be blank. Return None for anything else."""
    found = isinstance(given, str) and re.fullmatch(r"(?i)(.+\.py)\s*(?::\s*(\w*))?", given.strip())
    return (found[1], found[2] or "") if found else None


def file_settings(valuation: Valuation) -> list[tuple[str, str]]:
    """Return each file, folder or glob that the settings name, after the role in which it serves."""
    found = []
    map_settings(valuation, lambda keys, value: found.append(_file_at(keys, value)))
    return list(dict.fromkeys(filter(None, found)))


def _file_at(keys: tuple[str, ...], value: Any) -> tuple[str, str] | None:
    """Return the role and the path of the file that a setting names, if it names one."""
    if not isinstance(value, str | os.PathLike):
        return None
    match keys:
        case ("plans", _, "product") if in_file := parse_product_file(value):
            return "product file", in_file[0]
        case ("scenarios" | "deterministic_scenarios", "path" | "curve") | (
            "plans" | "mortality_tables" | "age_tables",
            _,
            *_,
            "file",
        ):
            return ".".join(keys[:-1]), os.fspath(value)
        case (
            ("segments", _, "hedging", "held")
            | ("segments", _, "other_assets", _)
            | ("naic_tables", _, "file")
        ):
            return ".".join(keys), os.fspath(value)
        case ("inforce",) | ("mortality_tables" | "age_tables", _) | ("segments", _, "bonds", "portfolio"):
            return (".".join(keys), os.fspath(value)) if soa_identity(value) is None else None
        case ("mortality_tables", _, "company" | "industry" | "improvement") if soa_identity(value) is None:
            return ".".join(keys), os.fspath(value)
    return None


def _describe(value: Any) -> str:
    """Return one short line about a setting, or nothing if it is not set. No policy's data is shown."""
    if isinstance(value, BaseModel):
        given = {key: text for key, item in value if (text := _describe(item))}
        return ", ".join(text if key == "path" else f"{key} = {text}" for key, text in given.items())
    if isinstance(value, dict | list):
        more = f" and {len(value) - 6:,} more" if len(value) > 6 else ""
        return ", ".join(map(str, list(value)[:6])) + more
    if is_frame(value):
        return "a lazy frame" if is_lazy(value) else f"a frame of {len(value):,} rows"
    return "" if value is None or value is False else " ".join(storage.redact(str(value)).split())[:200]
