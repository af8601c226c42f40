"""Define the settings of the `[scenarios]` and `[deterministic_scenarios]` tables."""

import os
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


def _as_source(given: Any) -> Any:
    if isinstance(given, np.ndarray):
        if given.ndim != 1 or given.dtype.kind not in "iuf":
            raise ValueError("an array must be a vector of numbers, with one factor for each scenario")
        scenarios = np.arange(1, len(given) + 1)
        return pl.DataFrame({"scenario": scenarios, "month": 0 * scenarios, "factor": given.astype(float)})
    if given is not None and (not is_source(given) or (isinstance(given, str) and not given.strip())):
        raise ValueError("give a file, a folder, a URL or a frame")
    return os.fspath(given) if isinstance(given, os.PathLike) else given


GivenSource = Annotated[Any, BeforeValidator(_as_source)]
Whole = Annotated[int, Strict(), BeforeValidator(lambda n: int(n) if isinstance(n, np.integer) else n)]


class ScenarioSettings(BaseModel, frozen=True, extra="forbid"):
    """The settings give either a `path`, or a `generator` with `count`, `years`, `seed` and `curve`."""

    generator_keys: ClassVar[tuple[str, ...]] = GENERATOR_KEYS

    path: GivenSource = None
    layout: Literal["seriatim", "academy", "goes"] | None = None
    fund_values: Literal["monthly", "cumulative"] | None = None
    step: Literal["monthly", "quarterly", "semiannual", "annual"] | None = None
    series: dict[str, tuple[str, ...]] = {}  # Each is a sum of columns, or a file of an Academy folder.

    generator: Literal["academy"] | None = None
    count: Whole | None = Field(None, ge=1, le=MAX_SCENARIOS)
    years: Whole | None = Field(None, ge=1, le=MAX_YEARS)
    seed: Whole | None = Field(None, ge=0)
    curve: GivenSource = None
    mean_reversion_point: Annotated[float, Strict()] | None = None

    extend: Literal["flat"] | None = None

    def describe(self) -> dict[str, Any]:
        """Return the settings in force, for the manifest."""
        described = self.model_dump(mode="json", exclude={"path", "curve"}, exclude_defaults=True)
        for key in ("path", "curve"):
            if (source := getattr(self, key)) is not None:
                described[key] = storage.redact(source) if isinstance(source, str) else "frame"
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

    @field_validator("mean_reversion_point")
    @classmethod
    def _is_a_yield(cls, point: float | None) -> float | None:
        if point is not None and not 0.001 <= point <= 0.2:
            raise ValueError("give a decimal from 0.001 to 0.2, such as 0.035 for 3.5%")
        return point

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.path is None) == (self.generator is None):
            *first, last = self.generator_keys
            raise ValueError(f'give either path, or generator = "academy" with {", ".join(first)} and {last}')
        if self.generator and (missing := [key for key in self.generator_keys if getattr(self, key) is None]):
            raise ValueError(f"the generator also needs {', '.join(missing)}")
        not_generating = (*FILE_KEYS, *(key for key in GENERATOR_KEYS if key not in self.generator_keys))
        others = not_generating if self.generator else (*GENERATOR_KEYS, "mean_reversion_point")
        given = {key for key, value in self if value is not None and (key != "series" or value)}
        if unused := [key for key in others if key in given]:
            origin = "generator" if self.generator else "path"
            raise ValueError(f"remove {', '.join(unused)}: not used with {origin}")
        return self


class DeterministicSettings(ScenarioSettings, frozen=True):
    """The generator needs no count or seed for the deterministic scenarios, which are 16 fixed paths."""

    generator_keys = ("years", "curve")
