"""Read a segment's bonds, which are the ladder that it buys and the portfolio that it starts with."""

import math
import re
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Annotated, Any, Self

import polars as pl
from pydantic import BaseModel, Field, model_validator

from seriatim.errors import InputError
from seriatim.inputs.basis import MAX_MONTHS
from seriatim.io.cells import Kind
from seriatim.io.derived import headers_named
from seriatim.io.faults import Faults
from seriatim.io.format import FileFormat
from seriatim.io.headers import column_name
from seriatim.io.tables import is_source, read_header, read_table
from seriatim_kernels.assets.bonds import amortise

Spread = Annotated[float, Field(strict=True, ge=-0.1, le=0.2)]
HIGHEST_COST, HIGHEST_COUPON = 0.1, 0.25
Cost = Annotated[float, Field(strict=True, ge=0, le=HIGHEST_COST)]

REQUIRED = {"book_value": Kind.NUMBER, "coupon_rate": Kind.NUMBER, "maturity_date": Kind.DATE}
OPTIONAL = {"par_value": Kind.NUMBER, "default_cost": Kind.NUMBER}
OTHER_NAMES = {
    "par_value": r"(^|_)(par|face|notional|nominal|principal)(val|value|amt|amount)?(_|$)"
    r"|(redemption|maturity)_(value|amt|amount)",
    "default_cost": r"(^|_)defaults?(_|$)|(expected|credit)_loss",
}
UNMODELLED = {
    r"(^|_)(status|sold|disposed|(sale|disposal)_date)$": "Every row is taken as still held",
    r"(^|_)(call|put)(able|_date)$": "Every bond is taken as repaid on its maturity_date",
    r"^(quantity|qty|units|count|(number|num)_(of_)?bonds)$": "The book_value is taken as the whole holding",
    r"^segment(_name|_id)?$": "Every row is taken as this segment's",
    r"^(currency|ccy)(_code)?$": "Every amount is taken as dollars",
    r"^(coupon|rate)_type$|float": "Every coupon is taken as fixed",
}
"""A column with such a name could change what a row means. The text says what the model assumes instead."""


class Rung(BaseModel, frozen=True, extra="forbid"):
    years: int = Field(strict=True, ge=1, le=30)
    share: float = Field(strict=True, gt=0, le=1)
    spread: Spread | None = None  # This is over the Treasury of the same term. The default is the segment's.
    long_term_spread: Spread | None = None  # The spread grades to this by the start of projection year 4.


class BondSettings(BaseModel, frozen=True, extra="forbid"):
    ladder: list[Rung] = Field(min_length=1, max_length=10)
    default_cost: Cost
    investment_expense: Cost
    portfolio: Any = None
    keep_columns: list[str] = []  # The user confirms that these columns have no bearing on the model.

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not math.isclose(total := math.fsum(rung.share for rung in self.ladder), 1, abs_tol=1e-3):
            raise ValueError(f"the ladder's shares add up to {total:g}, not 1")
        if self.portfolio is not None and not is_source(self.portfolio):
            raise ValueError("portfolio must be a file or a frame")
        return self


@dataclass(frozen=True)
class Reinvestment:
    """A rung of the ladder, with its share scaled so that all add up to exactly 1."""

    years: int
    share: float
    spread: float | None
    long_term_spread: float | None

    @property
    def treasury(self) -> str:
        return f"ust_{self.years}y"


@dataclass(frozen=True)
class Bonds:
    """A segment's ladder, and its starting portfolio's book value and net income in each month."""

    ladder: tuple[Reinvestment, ...]
    costs: float  # Defaults and investment expenses take this share of book value each year.
    portfolio_value: tuple[float, ...] = ()
    portfolio_income: tuple[float, ...] = ()


def read_bonds(settings: BondSettings, on: date, format: FileFormat) -> Bonds:
    """Return a segment's bonds on the valuation date, with its portfolio read and amortised."""
    whole = math.fsum(rung.share for rung in settings.ladder)
    rungs = (Reinvestment(**rung.model_dump()) for rung in settings.ladder)
    ladder = tuple(replace(rung, share=rung.share / whole) for rung in rungs)
    costs = settings.default_cost + settings.investment_expense
    if settings.portfolio is None:
        return Bonds(ladder, costs)
    rows = _read_portfolio(settings, on, format)
    own_costs = pl.col("default_cost") + settings.investment_expense
    # The rows are sorted so that the sums do not depend on the file's order.
    columns = rows.select("book_value", "par_value", "coupon_rate", "months", own_costs).sort(pl.all())
    value, income = amortise(*(column.to_numpy() for column in columns))
    return Bonds(ladder, costs, tuple(value.tolist()), tuple(income.tolist()))


def _read_portfolio(settings: BondSettings, on: date, format: FileFormat) -> pl.DataFrame:
    """Return the checked rows, with the optional columns filled in and the `months` to maturity."""
    faults, source, kinds = Faults(), settings.portfolio, REQUIRED | OPTIONAL
    label, kept = "the portfolio", {*map(column_name, settings.keep_columns), *headers_named(format)}
    read = partial(read_table, label=label, required=REQUIRED, keep=kept, other_names=OTHER_NAMES)
    rows = read(source, kinds, faults=faults, format=format)
    for name in read_header(source, label=label, expect=REQUIRED, format=format):
        for pattern, assumed in UNMODELLED.items():
            if name not in kept and re.search(pattern, name):
                faults.note(
                    f"The portfolio's column {name} is not read. {assumed}. Correct the file where that is "
                    f'not so, and then add "{name}" to keep_columns in the bonds table.'
                )
    faults.raise_if_any()
    if rows.is_empty():
        raise InputError("the portfolio has no rows; give a bond in each, or leave it out")
    book, maturity, coupon, cost = map(pl.col, ["book_value", "maturity_date", "coupon_rate", "default_cost"])
    left_out = {"par_value": book, "default_cost": pl.lit(settings.default_cost)}
    calendar_months = 12 * (maturity.dt.year() - on.year) + maturity.dt.month().cast(pl.Int64) - on.month
    defaults = {name: value for name, value in left_out.items() if name not in rows.columns}
    rows = rows.with_columns(**defaults, months=calendar_months.clip(1))
    far_from_book = (book > 0) & ~(pl.col("par_value") / book).is_between(0.25, 100)
    not_a_rate = "must be from 0 to {}; write 4.25% as 0.0425 or with its %"
    rules = [
        *((name, pl.col(name).is_null(), "is blank; fill it in") for name in kinds),
        ("book_value", ~book.is_between(0, 1e15, "none"), "must be above 0"),
        ("par_value", far_from_book, "is far from book_value; give both as amounts held, not as prices"),
        ("coupon_rate", ~coupon.is_between(0, HIGHEST_COUPON), not_a_rate.format(HIGHEST_COUPON)),
        ("default_cost", ~cost.is_between(0, HIGHEST_COST), not_a_rate.format(HIGHEST_COST)),
        ("maturity_date", maturity <= on, "is not after the valuation date; remove the bond"),
        ("maturity_date", pl.col("months") > MAX_MONTHS, f"is over {MAX_MONTHS // 12} years away"),
    ]
    faults.require(rows, rules)
    return rows
