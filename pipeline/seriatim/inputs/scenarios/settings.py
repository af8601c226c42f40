"""Define the settings of the `[scenarios]` and `[deterministic_scenarios]` tables."""

import os
from datetime import date
from itertools import combinations
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import polars as pl
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    Strict,
    ValidationError,
    field_validator,
    model_validator,
)

from seriatim.errors import InputError
from seriatim.inputs.scenarios.measure import OF_SAMPLE, role_of
from seriatim.io import storage
from seriatim.io.faults import validation_problems
from seriatim.io.headers import column_name
from seriatim.io.tables import is_source
from seriatim_kernels.esg.rates import MEAN_REVERSION_POINT

MAX_SCENARIOS = 100_000
MAX_YEARS = 150
MAX_MONTHS = 12 * MAX_YEARS
FILE_KEYS = ("layout", "fund_values", "step", "series")
GENERATOR_KEYS = ("count", "years", "seed", "curve")
MULTIPLIERS = ("fund_volatility_multiplier", "rate_volatility_multiplier")
MODEL_KEYS = {"academy": (), "hull_white": ("mean_reversion", "rate_volatility")}
MODEL_OPTIONS = {
    "academy": ("mean_reversion_point",),
    "hull_white": ("fund_volatility", "correlations", "antithetic"),
}
RATES = "rates"  # In `correlations`, this stands for the short rate.


def _as_source(given: Any) -> Any:
    if isinstance(given, np.ndarray):
        if given.ndim != 1 or given.dtype.kind not in "iuf":
            raise ValueError("an array must be a vector of numbers, with one factor for each scenario")
        scenarios = np.arange(1, len(given) + 1)
        return pl.DataFrame({"scenario": scenarios, "month": 0 * scenarios, "factor": given.astype(float)})
    if given is not None and (not is_source(given) or (isinstance(given, str) and not given.strip())):
        raise ValueError("give a file, a folder, a URL or a frame")
    return os.fspath(given) if isinstance(given, os.PathLike) else given


def _as_paths(name: str, given: Any) -> Any:
    """Return a read-only copy of an array, so that a later change to the user's cannot alter a valuation."""
    array = np.ma.asarray(given)
    if array.ndim == 1 and role_of(column_name(name)) in OF_SAMPLE:
        array = array[:, None]
    if array.ndim != 2 or not array.size or array.dtype.kind not in "iuf":
        shape = f"{array.dtype} in the shape {array.shape}"
        raise ValueError(f"{name} must be numbers by scenario and projection month, not {shape}")
    if len(array) > MAX_SCENARIOS:
        raise ValueError(f"{name} has more than the limit of {MAX_SCENARIOS:,} scenarios")
    paths = np.ma.filled(array.astype(np.float64), np.nan)
    paths.flags.writeable = False
    return paths


Number = Annotated[float, Strict(), Field(allow_inf_nan=False)]
GivenSource = Annotated[Any, BeforeValidator(_as_source)]
Whole = Annotated[int, Strict(), BeforeValidator(lambda n: int(n) if isinstance(n, np.integer) else n)]


class ScenarioSettings(BaseModel, frozen=True, extra="forbid"):
    """The settings give a `path`, `arrays`, or a `generator` with `count`, `years`, `seed` and `curve`."""

    generator_keys: ClassVar[tuple[str, ...]] = GENERATOR_KEYS
    generator_options: ClassVar[tuple[str, ...]] = ("curve_date", *MULTIPLIERS)

    path: GivenSource = None
    layout: Literal["seriatim", "academy", "goes"] | None = None
    fund_values: Literal["monthly", "cumulative"] | None = None
    step: Literal["monthly", "quarterly", "semiannual", "annual"] | None = None
    series: dict[str, tuple[str, ...]] = {}  # Each is a sum of columns, or a file of an Academy folder.

    arrays: dict[str, Any] | None = Field(None, min_length=1)  # Each is by [scenario, projection month].

    generator: Literal["academy", "hull_white"] | None = None
    count: Whole | None = Field(None, ge=1, le=MAX_SCENARIOS)
    years: Whole | None = Field(None, ge=1, le=MAX_YEARS)
    seed: Whole | None = Field(None, ge=0)
    curve: GivenSource = None
    curve_date: date | None = None
    mean_reversion_point: Annotated[float, Strict()] | None = None

    mean_reversion: Number | None = Field(None, ge=0.001, le=2)
    rate_volatility: Number | None = Field(None, ge=0, le=0.05)
    fund_volatility: dict[str, Annotated[Number, Field(ge=0, le=1)]] | None = None
    correlations: dict[str, dict[str, Annotated[Number, Field(gt=-1, lt=1)]]] | None = None
    antithetic: bool | None = None
    fund_volatility_multiplier: Number | None = Field(None, ge=0, le=3)
    rate_volatility_multiplier: Number | None = Field(None, ge=0, le=3)

    extend: Literal["flat"] | None = None
    risk_neutral: bool | None = None  # By default, scenarios are risk-neutral if they have deflators.

    def describe(self) -> dict[str, Any]:
        """Return the settings in force, for the manifest."""
        described = self.model_dump(mode="json", exclude={"path", "curve", "arrays"}, exclude_defaults=True)
        for key in ("path", "curve"):
            if (source := getattr(self, key)) is not None:
                described[key] = storage.redact(source) if isinstance(source, str) else "frame"
        if self.arrays:
            described["arrays"] = {name: list(array.shape) for name, array in self.arrays.items()}
        if self.generator == "academy":
            described.setdefault("mean_reversion_point", MEAN_REVERSION_POINT)
        return described

    @model_validator(mode="before")
    @classmethod
    def _from_bare_source(cls, given: Any) -> Any:
        return {"path": given} if is_source(given) or isinstance(given, np.ndarray) else given

    @field_validator("layout", "fund_values", "step", "generator", "extend", mode="before")
    @classmethod
    def _in_any_case(cls, given: Any) -> Any:
        return given.strip().lower() if isinstance(given, str) else given

    @field_validator("series", mode="before")
    @classmethod
    def _name_series(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        named = {column_name(name): (at,) if isinstance(at, str) else at for name, at in given.items()}
        if len(named) < len(given):
            raise ValueError("two keys differ only in case or spacing; keep one")
        if not all(named.values()):
            raise ValueError("give each series at least one column")
        return named

    @field_validator("arrays")
    @classmethod
    def _copy_arrays(cls, given: dict[str, Any] | None) -> dict[str, Any] | None:
        if given is None:
            return None
        arrays = {column_name(name): _as_paths(name, array) for name, array in given.items()}
        if len(arrays) < len(given):
            raise ValueError("two keys differ only in case or spacing; keep one")
        if len({len(array) for array in arrays.values()}) > 1:
            rows = ", ".join(f"{name} has {len(array):,}" for name, array in arrays.items())
            raise ValueError(f"every array needs one row for each scenario, but {rows}")
        return arrays

    @field_validator("mean_reversion_point")
    @classmethod
    def _is_a_yield(cls, point: float | None) -> float | None:
        if point is not None and not 0.001 <= point <= 0.2:
            raise ValueError("give a decimal from 0.001 to 0.2, such as 0.035 for 3.5%")
        return point

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        origins = [key for key in ("path", "generator", "arrays") if getattr(self, key) is not None]
        if len(origins) != 1:
            *first, last = self.generator_keys
            generator = f'generator = "academy" with {", ".join(first)} and {last}'
            raise ValueError(f"give either path, or {generator}, or arrays from Python")
        model = self.generator or "academy"
        required = (*self.generator_keys, *MODEL_KEYS[model])
        if self.generator and (missing := [key for key in required if getattr(self, key) is None]):
            raise ValueError(f"the generator also needs {', '.join(missing)}")
        used = {
            "path": (*FILE_KEYS, "risk_neutral"),
            "generator": (*required, *self.generator_options, *MODEL_OPTIONS[model]),
            "arrays": ("risk_neutral",),
        }[origins[0]]
        others = [key for key in type(self).model_fields if key not in (*used, *origins, "extend")]
        given = {key for key, value in self if value is not None and (key != "series" or value)}
        if unused := [key for key in others if key in given]:
            raise ValueError(
                f"remove {', '.join(unused)}: not used with {origins[0]} {self.generator or ''}".strip()
            )
        return self

    @model_validator(mode="after")
    def _has_possible_funds(self) -> Self:
        for name in self.funds:
            if name in ("scenario", "month", RATES, "") or name.startswith("ust_") or role_of(name):
                raise ValueError(f"fund_volatility: a fund cannot be named {name!r}")
        if len(self.funds) < len(self.fund_volatility or {}):
            raise ValueError("fund_volatility: two keys differ only in case or spacing; keep one")
        if np.linalg.eigvalsh(self.correlation_matrix())[0] < 1e-9:
            raise ValueError("the correlations contradict each other: their matrix is not positive definite")
        return self

    @property
    def funds(self) -> dict[str, float]:
        """Return the risk-neutral generator's volatilities by fund, in the order in which they are drawn."""
        return dict(sorted((column_name(name), each) for name, each in (self.fund_volatility or {}).items()))

    def correlation_matrix(self) -> list[list[float]]:
        """Return the correlations of the short rate and the funds. Only those with the rate default to 0."""
        names = [RATES, *self.funds]
        given: dict[frozenset[str], float] = {frozenset([name]): 1 for name in names}
        for first, others in (self.correlations or {}).items():
            for second, value in others.items():
                if not (pair := frozenset(map(column_name, (first, second)))) <= set(names):
                    raise ValueError(f"correlations.{first}.{second}: name two of {', '.join(names)}")
                if given.setdefault(pair, value) != value:
                    raise ValueError(f"correlations.{first}.{second} is also {given[pair]:g}; keep one")
        for first, second in combinations(self.funds, 2):
            if frozenset((first, second)) not in given:
                raise ValueError(f"the generator also needs correlations.{first}.{second}")
        return [[given.get(frozenset((first, second)), 0) for second in names] for first in names]


def parse_settings(given: object) -> ScenarioSettings:
    try:
        return ScenarioSettings.model_validate(given)
    except ValidationError as error:
        raise InputError(*validation_problems(error, ScenarioSettings)) from None


class DeterministicSettings(ScenarioSettings, frozen=True):
    """The generator needs no count or seed for the deterministic scenarios, which are 16 fixed paths."""

    generator_keys = ("years", "curve")
    generator_options = ("curve_date",)

    generator: Literal["academy"] | None = None
