"""Define the settings of the `[scenarios]` and `[deterministic_scenarios]` tables."""

import os
from datetime import date
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import polars as pl
from pydantic import BaseModel, BeforeValidator, Field, Strict, field_validator, model_validator

from seriatim.io import storage
from seriatim.io.headers import column_name
from seriatim.io.tables import is_source
from seriatim_kernels.esg.rates import MEAN_REVERSION_POINT

MAX_SCENARIOS = 100_000
MAX_YEARS = 150
MAX_MONTHS = 12 * MAX_YEARS
FILE_KEYS = ("layout", "fund_values", "step", "series")
GENERATOR_KEYS = ("count", "years", "seed", "curve")
GENERATOR_OPTIONS = ("curve_date", "mean_reversion_point")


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
    if array.ndim != 2 or not array.size or array.dtype.kind not in "iuf":
        shape = f"{array.dtype} in the shape {array.shape}"
        raise ValueError(f"{name} must be numbers by scenario and projection month, not {shape}")
    if len(array) > MAX_SCENARIOS:
        raise ValueError(f"{name} has more than the limit of {MAX_SCENARIOS:,} scenarios")
    paths = np.ma.filled(array.astype(np.float64), np.nan)
    paths.flags.writeable = False
    return paths


GivenSource = Annotated[Any, BeforeValidator(_as_source)]
Whole = Annotated[int, Strict(), BeforeValidator(lambda n: int(n) if isinstance(n, np.integer) else n)]


class ScenarioSettings(BaseModel, frozen=True, extra="forbid"):
    """The settings give a `path`, `arrays`, or a `generator` with `count`, `years`, `seed` and `curve`."""

    generator_keys: ClassVar[tuple[str, ...]] = GENERATOR_KEYS

    path: GivenSource = None
    layout: Literal["seriatim", "academy", "goes"] | None = None
    fund_values: Literal["monthly", "cumulative"] | None = None
    step: Literal["monthly", "quarterly", "semiannual", "annual"] | None = None
    series: dict[str, tuple[str, ...]] = {}  # Each is a sum of columns, or a file of an Academy folder.

    arrays: dict[str, Any] | None = Field(None, min_length=1)  # Each is by [scenario, projection month].

    generator: Literal["academy"] | None = None
    count: Whole | None = Field(None, ge=1, le=MAX_SCENARIOS)
    years: Whole | None = Field(None, ge=1, le=MAX_YEARS)
    seed: Whole | None = Field(None, ge=0)
    curve: GivenSource = None
    curve_date: date | None = None
    mean_reversion_point: Annotated[float, Strict()] | None = None

    extend: Literal["flat"] | None = None

    def describe(self) -> dict[str, Any]:
        """Return the settings in force, for the manifest."""
        described = self.model_dump(mode="json", exclude={"path", "curve", "arrays"}, exclude_defaults=True)
        for key in ("path", "curve"):
            if (source := getattr(self, key)) is not None:
                described[key] = storage.redact(source) if isinstance(source, str) else "frame"
        if self.arrays:
            described["arrays"] = {name: list(array.shape) for name, array in self.arrays.items()}
        if self.generator:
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
        if self.generator and (missing := [key for key in self.generator_keys if getattr(self, key) is None]):
            raise ValueError(f"the generator also needs {', '.join(missing)}")
        used = {"path": FILE_KEYS, "generator": (*self.generator_keys, *GENERATOR_OPTIONS), "arrays": ()}
        others = [
            key for key in (*FILE_KEYS, *GENERATOR_KEYS, *GENERATOR_OPTIONS) if key not in used[origins[0]]
        ]
        given = {key for key, value in self if value is not None and (key != "series" or value)}
        if unused := [key for key in others if key in given]:
            raise ValueError(f"remove {', '.join(unused)}: not used with {origins[0]}")
        return self


class DeterministicSettings(ScenarioSettings, frozen=True):
    """The generator needs no count or seed for the deterministic scenarios, which are 16 fixed paths."""

    generator_keys = ("years", "curve")
