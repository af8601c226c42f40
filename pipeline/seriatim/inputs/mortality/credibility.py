"""VM-20's prudent estimate of mortality: credibility, margins, and grading to the industry's (9.C.5 to 7).

The tables in prescribed/ are those of sections 9.C.6.b and 9.C.7.b.i of the Valuation Manual of 1 January
2026. Margins are in percent. A row starts at the age or the credibility that it names, and so does a column.
"""

import math
from collections.abc import Mapping
from importlib.resources import files
from typing import Any, Literal, Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike
from pydantic import BaseModel, Field, ValidationError

from seriatim.errors import InputError
from seriatim.inputs.mortality.table import MortalityTable
from seriatim.io.faults import validation_problems
from seriatim_kernels.ir.rows import Floats, Indices

LEAST_CREDIBILITY = 20  # Below this percentage, the company's experience counts for nothing.
GRADED_BY_AGE = 100
ERROR_MARGIN, NORMAL_QUANTILE = 0.05, 1.96  # The limited fluctuation method may be no laxer than this.

# Section 9.C.6.c gives these in thousandths, each from its age on.
_AGES_2015, _AGES_2008 = [0, *range(46, 107, 2)], [0, *range(46, 65, 2), 69, 77]
_MARGINS_2015 = (
    204, 202, 200, 198, 196, 192, 189, 185, 182, 178, 174, 169, 165, 161, 156, 151,
    146, 141, 136, 130, 125, 119, 113, 107, 101, 94, 88, 81, 74, 67, 60, 53,
)  # fmt: skip
VBT_2015_MARGINS = {age: margin / 1000 for age, margin in zip(_AGES_2015, _MARGINS_2015, strict=True)}
VBT_2008_MARGINS = {age: margin / 1000 for age, margin in zip(_AGES_2008, range(210, 89, -10), strict=True)}


class PrudentEstimate(BaseModel, frozen=True, extra="forbid"):
    """The settings of a mortality table that grades from a company's experience to the industry's."""

    company: Any
    industry: Any
    method: Literal["buhlmann", "limited_fluctuation", "limited_underwriting"]
    credibility: float = Field(strict=True, ge=0, le=1)
    sufficient_duration: int = Field(strict=True, ge=0)  # It is the last with 50 or more claims.
    grade_after: int | None = Field(None, strict=True, ge=0)
    grade_through: int | None = Field(None, strict=True, ge=0)
    improvement: Any = None
    company_year: float | None = Field(None, strict=True, ge=1900, le=2200)

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> Self:
        try:
            found = cls.model_validate(settings)
        except ValidationError as error:
            hints = {"credibility": "a decimal: 0.96 is 96%"}
            raise InputError(*validation_problems(error, cls, hints=hints)) from None
        if (found.improvement is None) != (found.company_year is None):
            raise InputError("improvement and company_year go together; write both, or neither")
        return found

    @property
    def _percent(self) -> int:
        return math.floor(round(100 * self.credibility, 9) + 0.5)

    def table(
        self, company: MortalityTable, industry: MortalityTable, scale: Floats | None
    ) -> MortalityTable:
        """Return the graded rates with their margins, as at the industry table's date."""
        ages = np.arange(industry.last_age + 1, dtype=np.intp)[:, None]
        is_2008 = self.method == "limited_underwriting"
        margins = VBT_2008_MARGINS if is_2008 else VBT_2015_MARGINS
        rates = industry.rates * (1 + _stepped(list(margins), list(margins.values()), ages))
        if self._percent >= LEAST_CREDIBILITY:
            weights = self._weights(ages, industry.select_years)
            own = _widened(company.rates, weights.shape) * (1 + self._company_margins(ages))
            if scale is not None and self.company_year is not None:
                if scale.shape[1:] != (1,):
                    raise InputError("improvement must be a scale by attained age alone")
                own *= (1 - scale[: len(ages)]) ** ((2007.5 if is_2008 else 2015) - self.company_year)
            rates = _widened(rates, weights.shape)
            # A table need have no rate where it has no weight.
            rates = np.where(weights > 0, weights * own, 0) + np.where(weights < 1, (1 - weights) * rates, 0)
        source = f"{company.source} graded to {industry.source}"
        first_age = int(np.argmax(np.isfinite(rates).any(axis=1)))
        return MortalityTable(source, source, first_age, industry.last_age, np.minimum(rates, 1))

    def _company_margins(self, ages: Indices) -> Floats:
        table = _prescribed(self.method)
        column = [name for name in table.columns[1:] if int(name) <= self._percent][-1]
        return _stepped(table["age"], table[column], ages) / 100

    def _weights(self, ages: Indices, select_years: int) -> Floats:
        """Return the weight of the company's rates, by attained age and policy year (section 9.C.7.b)."""
        _, longest, to_start, to_end = (
            _prescribed("grading").filter(pl.col("credibility") <= self._percent).row(-1)
        )
        sufficient = min(longest, self.sufficient_duration)
        last = sufficient + to_end if self.grade_through is None else self.grade_through
        full = min(sufficient + to_start, last) if self.grade_after is None else self.grade_after
        if not (full <= sufficient + to_start and full <= last <= sufficient + to_end):
            raise InputError(
                f"grade_after may be at most {sufficient + to_start}, and grade_through from that year to "
                f"{sufficient + to_end}, for this credibility and sufficient_duration (VM-20 section 9.C.7.b)"
            )
        year = np.arange(1, max(last, select_years) + 2)
        years_to_100 = GRADED_BY_AGE - (ages - year + 1)
        full_by_age, last_by_age = np.minimum(full, years_to_100), np.minimum(last, years_to_100)
        weights = np.clip((last_by_age + 1 - year) / (last_by_age + 1 - full_by_age), 0, 1)
        return np.asarray(weights * (year <= ages + 1))  # No life is younger than its policy.


def mortality_credibility(
    amount: ArrayLike, exposure: ArrayLike, q: ArrayLike, deaths: ArrayLike | None = None
) -> dict[str, float]:
    """Return the credibility by amount of a mortality study, under each of VM-20's methods (section 9.C.5).

    Args:
        amount: The amount of insurance, uncapped, of each life in each year of the study.
        exposure: The share of that year for which the life was exposed.
        q: The industry table's rate for it.
        deaths: 1 where the life died, and otherwise 0. The limited fluctuation method needs it.

    Examples:
        >>> study = seriatim.mortality_credibility([100_000] * 100_000, exposure=1, q=0.002)
        >>> round(study["buhlmann"], 4)
        0.7828
    """
    given = amount, exposure, q, 0 if deaths is None else deaths
    amounts, *shares = np.broadcast_arrays(*(np.atleast_1d(np.asarray(each, np.float64)) for each in given))
    expected = amounts * shares[0] * shares[1]
    if not (
        (amounts >= 0).all() and all(((each >= 0) & (each <= 1)).all() for each in shares) and expected.any()
    ):
        raise InputError(
            "A study needs an amount, and an exposure, q and deaths from 0 to 1, for each life and year."
        )
    a, b, c = (math.fsum(each) for each in (expected, amounts * expected, expected**2))
    found = {"buhlmann": min(a / (a + (1.09 * b - 1.204 * c) / (0.019604 * a)), 1.0)}
    if deaths is not None:
        actual = math.fsum(amounts * shares[2]) / a
        deviation = math.sqrt(max(actual * b - actual**2 * c, 0)) / a
        z = ERROR_MARGIN * actual / (NORMAL_QUANTILE * deviation) if deviation else 0.0
        found["limited_fluctuation"] = min(z, 1.0)
    return found


def _prescribed(name: str) -> pl.DataFrame:
    return pl.read_csv((files("seriatim.inputs.mortality") / "prescribed" / f"{name}.csv").read_bytes())


def _stepped(starts: ArrayLike, values: ArrayLike, ages: Indices) -> Floats:
    return np.asarray(np.asarray(values)[np.searchsorted(starts, ages, "right") - 1])


def _widened(rates: Floats, shape: tuple[int, ...]) -> Floats:
    """Return rates with the ultimate ones in the further policy years, and with none at further ages."""
    rates = np.pad(rates[: shape[0]], ((0, max(shape[0] - len(rates), 0)), (0, 0)), constant_values=np.nan)
    return rates.take(range(shape[1]), axis=1, mode="clip")
