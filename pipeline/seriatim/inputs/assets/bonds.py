"""Read a segment's bonds, which are the ladder that it buys and the portfolio that it starts with."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Annotated, Literal, Self

import numpy as np
import polars as pl
from pydantic import BaseModel, Field, model_validator

from seriatim.errors import InputError
from seriatim.inputs.assets.naic_tables import THRESHOLD_RATING, TREASURY, WORST_RATING, NaicTables
from seriatim.inputs.basis import MAX_MONTHS
from seriatim.io.cells import Kind
from seriatim.io.faults import Faults, Rule
from seriatim.io.format import FileFormat
from seriatim.io.tables import Source, SourceSetting, read_table
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.assets.bonds import amortise

Spread = Annotated[float, Field(strict=True, ge=-0.1, le=0.2)]
HIGHEST_COST, HIGHEST_COUPON = 0.1, 0.25
Cost = Annotated[float, Field(strict=True, ge=0, le=HIGHEST_COST)]
Rating = Annotated[int, Field(strict=True, ge=1, le=WORST_RATING)] | Literal["treasury"]
LONG_TERMS = (5, 10, 20, 30)  # The first of these Treasuries that outlasts a portfolio helps to price it.

REQUIRED = {"book_value": Kind.NUMBER, "coupon_rate": Kind.NUMBER, "maturity_date": Kind.DATE}
OPTIONAL = {"par_value": Kind.NUMBER, "default_cost": Kind.NUMBER}
RATED = {"pbr_rating": Kind.TEXT, "option_adjusted_spread": Kind.NUMBER}
OTHER_NAMES = {
    "par_value": r"(^|_)(par|face|notional|nominal|principal)(val|value|amt|amount)?(_|$)"
    r"|(redemption|maturity)_(value|amt|amount)",
    "default_cost": r"(^|_)defaults?(_|$)|(expected|credit)_loss",
    "option_adjusted_spread": r"(^|_)oas(_|$)",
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
    pbr_rating: Rating | None = None  # It finds the default cost in the NAIC's tables, and any spreads.

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pbr_rating and (self.spread is None) != (self.long_term_spread is None):
            raise ValueError("give both spread and long_term_spread, or neither to take the rating's own")
        return self


class BondSettings(BaseModel, frozen=True, extra="forbid"):
    ladder: list[Rung] = Field(min_length=1, max_length=10)
    default_cost: Cost | None = None  # It is required unless the NAIC's tables prescribe it.
    investment_expense: Cost
    portfolio: SourceSetting | None = None
    shortfall: Literal["borrow", "sell"] = "borrow"
    portfolio_spread: Spread | None = None  # Without the tables, the portfolio is sold at this gross spread.
    keep_columns: list[str] = []  # The user confirms that these columns have no bearing on the model.

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not math.isclose(total := math.fsum(rung.share for rung in self.ladder), 1, abs_tol=1e-3):
            raise ValueError(f"the ladder's shares add up to {total:g}, not 1")
        return self


@dataclass(frozen=True)
class Reinvestment:
    """This is a rung of the ladder, with its share scaled so that all add up to exactly 1."""

    years: int
    share: float
    spread: float | None
    long_term_spread: float | None
    default_cost: float = 0.0  # This prescribed baseline is charged beside `Bonds.costs`.
    spread_related_factor: float = 0.0

    @property
    def treasury(self) -> str:
        return f"ust_{self.years}y"


@dataclass(frozen=True)
class Bonds:
    """A segment has a ladder, and a starting portfolio with a book value and net income in each month."""

    ladder: tuple[Reinvestment, ...]
    costs: float  # Defaults and investment expenses take this share of book value each year.
    portfolio_value: tuple[float, ...] = ()
    portfolio_income: tuple[float, ...] = ()
    guardrail: tuple[Reinvestment, ...] = ()  # This is the ladder of the standard's alternative strategy.
    sells: bool = False
    portfolio_curve: tuple[Reinvestment, ...] = ()  # A sale prices the portfolio at these bonds' yields.
    investment_expense: float | None = None  # This part of `costs` is unknown in a run of format 1.
    portfolio_defaults: tuple[float, ...] = ()  # These have been taken from the portfolio's income.


def read_bonds(
    settings: BondSettings,
    on: date,
    format: FileFormat,
    tables: NaicTables | None = None,
    guardrail: Mapping[int, float] = {},
) -> Bonds:
    """Return a segment's bonds on the valuation date. `guardrail` has the share of each rating in a blend."""
    if problems := list(_key_problems(settings, has_tables=tables is not None)):
        raise InputError(*problems)
    whole = math.fsum(rung.share for rung in settings.ladder)
    ladder = tuple(replace(_reinvestment(rung, tables), share=rung.share / whole) for rung in settings.ladder)
    costs = (settings.default_cost or 0) + settings.investment_expense
    bonds = Bonds(
        ladder, costs, sells=settings.shortfall == "sell", investment_expense=settings.investment_expense
    )
    if tables and guardrail:
        blend = (_blended(tables, guardrail, rung.years, rung.share) for rung in ladder)
        bonds = replace(bonds, guardrail=tuple(blend))
    if settings.portfolio is None:
        return bonds

    rows = _read_portfolio(settings.portfolio, settings, on, format, has_tables=tables is not None)
    # The rows are sorted so that the sums do not depend on the file's order.
    rows = rows.drop("_file", "_row").sort(pl.all())
    book, par, coupon, months = (
        rows[key].to_numpy() for key in ("book_value", "par_value", "coupon_rate", "months")
    )
    level, early = rows["default_cost"].to_numpy(), np.zeros(len(rows))
    if tables:
        level, early = prescribed_default_costs(rows, tables, settings.investment_expense)
    amortised = amortise(book, par, coupon, months, settings.investment_expense, level, early)
    value, income, defaults = map(tuple, amortised.tolist())
    bonds = replace(bonds, portfolio_value=value, portfolio_income=income, portfolio_defaults=defaults)
    return replace(bonds, portfolio_curve=_portfolio_curve(settings, rows, tables)) if bonds.sells else bonds


def prescribed_default_costs(rows: pl.DataFrame, tables: NaicTables, expense: float) -> tuple[Floats, Floats]:
    """Return each bond's baseline cost, and the first year's addition to it (VM-20 section 9.F.1).

    A Treasury has neither, and a bond with no rating has only the cost that its row gives (9.F.5).
    """
    ratings, life = rows["pbr_rating"].fill_null(TREASURY).to_numpy(), rows["months"].to_numpy() / 12
    rates, is_rated = tables.at(ratings, life), ratings != TREASURY
    spread = rows["option_adjusted_spread"].to_numpy()
    net_spread = spread - rates.default_cost - rates.spread_related_factor - expense
    adjustment = tables.net_spread_adjustment(
        rows["book_value"].to_numpy()[is_rated], life[is_rated], net_spread[is_rated]
    )
    own = rows["default_cost"].fill_null(0).to_numpy()
    return rates.default_cost + own, rates.spread_related_factor + adjustment * is_rated


def _key_problems(settings: BondSettings, has_tables: bool) -> Iterator[str]:
    sells_portfolio = settings.shortfall == "sell" and settings.portfolio is not None
    keys = [
        ("default_cost", settings.default_cost, not has_tables, "without [naic_tables], which prescribe it"),
        *(
            ("ladder: pbr_rating", each.pbr_rating, has_tables, "with [naic_tables]")
            for each in settings.ladder
        ),
        (
            "portfolio_spread",
            settings.portfolio_spread,
            sells_portfolio and not has_tables,
            "to sell a portfolio without [naic_tables]",
        ),
    ]
    for key, value, is_used, when in keys:
        if is_used == (value is None):
            yield f"{key} is {'required' if is_used else 'used only'} {when}"


def _reinvestment(rung: Rung, tables: NaicTables | None) -> Reinvestment:
    if tables is None or rung.pbr_rating is None:
        return Reinvestment(rung.years, rung.share, rung.spread, rung.long_term_spread)
    rating = TREASURY if rung.pbr_rating == "treasury" else rung.pbr_rating
    rated = _blended(tables, {rating: 1}, rung.years, rung.share)
    if rung.spread is None:
        return rated
    return replace(rated, spread=rung.spread, long_term_spread=rung.long_term_spread)


def _blended(tables: NaicTables, blend: Mapping[int, float], years: int, share: float) -> Reinvestment:
    """Return a rung with the mean spreads and default costs of these ratings, by their weights."""
    rates = tables.at(list(blend), years)
    parts = rates.spread, rates.long_term_spread, rates.default_cost, rates.spread_related_factor
    return Reinvestment(years, share, *np.average(parts, axis=1, weights=list(blend.values())).tolist())


def _portfolio_curve(
    settings: BondSettings, rows: pl.DataFrame, tables: NaicTables | None
) -> tuple[Reinvestment, ...]:
    """Return new bonds of the portfolio's mean credit quality, at terms that span its own."""
    terms, longest = {1, *(rung.years for rung in settings.ladder)}, rows["months"].to_numpy().max() / 12
    if max(terms) < longest:
        terms.add(next((years for years in LONG_TERMS if years >= longest), LONG_TERMS[-1]))
    if tables:
        ratings = rows.group_by(pl.col("pbr_rating").fill_null(THRESHOLD_RATING), maintain_order=True)
        blend = {rating: math.fsum(own["book_value"]) for (rating,), own in ratings}
        return tuple(_blended(tables, blend, years, 1) for years in sorted(terms))
    extra = float(np.average(rows["default_cost"], weights=rows["book_value"])) - (settings.default_cost or 0)
    return tuple(Reinvestment(years, 1, settings.portfolio_spread, None, extra) for years in sorted(terms))


def _read_portfolio(
    source: Source, settings: BondSettings, on: date, format: FileFormat, has_tables: bool
) -> pl.DataFrame:
    """Return the checked rows, with the optional columns filled in and the `months` to maturity."""
    required = REQUIRED | (RATED if has_tables else {})
    faults, kinds, kept = Faults(), required | OPTIONAL, settings.keep_columns
    read = partial(read_table, label="the portfolio", other_names=OTHER_NAMES, unmodelled=UNMODELLED)
    rows = read(source, kinds, required=required, faults=faults, format=format, keep=kept)
    faults.raise_if_any()
    if rows.is_empty():
        raise InputError("the portfolio has no rows; give a bond in each, or leave it out")
    book, maturity, coupon, cost = map(pl.col, ["book_value", "maturity_date", "coupon_rate", "default_cost"])
    left_out = {"par_value": book, "default_cost": pl.lit(settings.default_cost, pl.Float64)}
    calendar_months = 12 * (maturity.dt.year() - on.year) + maturity.dt.month().cast(pl.Int64) - on.month
    defaults = {name: value for name, value in left_out.items() if name not in rows.columns}
    rows = rows.with_columns(**defaults, months=calendar_months.clip(1))
    far_from_book = (book > 0) & ~(pl.col("par_value") / book).is_between(0.25, 100)
    not_a_rate = "must be from 0 to {}; write 4.25% as 0.0425 or with its %"
    filled = [*REQUIRED, "par_value"] if has_tables else kinds
    rules = [
        *((name, pl.col(name).is_null(), "is blank; fill it in") for name in filled),
        ("book_value", ~book.is_between(0, 1e15, "none"), "must be above 0"),
        ("par_value", far_from_book, "is far from book_value; give both as amounts held, not as prices"),
        ("coupon_rate", ~coupon.is_between(0, HIGHEST_COUPON), not_a_rate.format(HIGHEST_COUPON)),
        ("default_cost", ~cost.is_between(0, HIGHEST_COST), not_a_rate.format(HIGHEST_COST)),
        ("maturity_date", maturity <= on, "is not after the valuation date; remove the bond"),
        ("maturity_date", pl.col("months") > MAX_MONTHS, f"is over {MAX_MONTHS // 12} years away"),
    ]
    faults.require(rows, rules + (_rating_rules() if has_tables else []))
    return rows.with_columns(pbr_rating=_rating_number()) if has_tables else rows


def _rating_number() -> pl.Expr:
    numbers = {str(rating): rating for rating in range(1, WORST_RATING + 1)} | {"treasury": TREASURY}
    text = pl.col("pbr_rating").str.to_lowercase().str.replace(r"[.,]0+$", "")
    return text.replace_strict(numbers, default=None, return_dtype=pl.Int64)


def _rating_rules() -> list[Rule]:
    is_rated, has_cost = pl.col("pbr_rating").is_not_null(), pl.col("default_cost").is_not_null()
    spread = pl.col("option_adjusted_spread")
    return [
        ("pbr_rating", is_rated & _rating_number().is_null(), "must be 1 to 21, or Treasury"),
        (
            "pbr_rating",
            ~is_rated & ~has_cost,
            "is blank; give it or, with no NAIC designation, a default_cost",
        ),
        ("default_cost", is_rated & has_cost, "is prescribed for a bond with a pbr_rating; leave it blank"),
        (
            "option_adjusted_spread",
            (_rating_number() != TREASURY) & spread.is_null(),
            "is blank, but default costs depend on it; give it, or an estimate (VM-20 section 9.F.2.b)",
        ),
        (
            "option_adjusted_spread",
            ~spread.is_between(-0.05, 0.3),
            "must be a decimal; write 120 bp as 0.012",
        ),
    ]
