"""Read a segment's hedging: the positions that it holds, and the terms of its delta programme."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Annotated, Literal, Self, get_args

import polars as pl
from pydantic import BaseModel, Field, model_validator

from seriatim.errors import InputError
from seriatim.inputs.basis import MAX_MONTHS, Basis, name_key
from seriatim.io.cells import Kind
from seriatim.io.faults import Faults
from seriatim.io.format import FileFormat
from seriatim.io.headers import column_name
from seriatim.io.tables import Source, SourceSetting, read_table
from seriatim_kernels.assets.hedges import VOLATILITIES, Instrument, Position
from seriatim_kernels.ir.graph import Formulas, needed
from seriatim_kernels.ir.measures import hedge_targets

Cost = Annotated[float, Field(strict=True, ge=0, le=0.02)]
InAdjusted = Literal["run_off", "cash"]

REQUIRED = {"instrument": Kind.TEXT, "index": Kind.TEXT, "expiry_date": Kind.DATE} | dict.fromkeys(
    ["units", "index_level", "dividend_yield"], Kind.NUMBER
)
FOR_OPTIONS = {"strike": Kind.NUMBER, "market_value": Kind.NUMBER}
UNMODELLED = {
    r"(^|_)(multiplier|size|side|position|direction|long|short|buy|sell|status|segment|currency|ccy"
    r"|style|exercise|barrier)(_|$)": "Every row is taken as this segment's, in dollars, and as a plain "
    "European option or a future on `units` of the index, negative if short"
}
"""A column with such a name could change what a row means. The text says what the model assumes instead."""


class HedgingSettings(BaseModel, frozen=True, extra="forbid"):
    held: SourceSetting | None = None
    keep_columns: list[str] = []  # The user confirms that these columns have no bearing on the model.
    index: str | dict[str, str] | None = None  # A table gives an index to each of several targets.
    trading_cost: Cost | None = None
    holding_cost: Cost = 0.0
    error_factor: float = Field(1.0, strict=True, ge=0.05, le=1)  # VM-21 section 9.C.4
    held_in_adjusted: InAdjusted = "run_off"  # VM-21 section 9.C.2

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.held is None and not self.index:
            raise ValueError("give held for the positions that are held, or index for a delta programme")
        if self.index and self.trading_cost is None:
            raise ValueError("a delta programme needs its trading_cost, as a share of each amount traded")
        if not self.index and (unused := sorted(self.model_fields_set - {"held", "keep_columns", "index"})):
            raise ValueError(f"{unused[0]} is for a delta programme, which needs index")
        return self


@dataclass(frozen=True)
class Hedging:
    """These are a segment's hedges. It has a future hedging strategy if it has `targets`."""

    held: tuple[Position, ...]
    targets: dict[str, str]  # Each of the products' targets is met with futures on this index.
    trading_cost: float
    holding_cost: float
    error_factor: float
    held_in_adjusted: InAdjusted

    @property
    def indices(self) -> set[str]:
        return {*self.targets.values(), *(position.index for position in self.held)}

    def calibrated(self, ust_1y: float) -> Self:
        """Return the hedging with each option's implied volatility, at the valuation date's yield."""
        held = [position.calibrated(ust_1y) for position in self.held]
        if problems := [
            f"the {given.instrument} on {given.index} at a strike of {given.strike:,g}, with {given.months} "
            f"months left, is worth {given.market_value:,.2f} at no volatility from {VOLATILITIES[0]:.0%} to "
            f"{VOLATILITIES[1]:.0%}; give units as contracts times their multiplier, and the market_value "
            "of all of them"
            for given, found in zip(self.held, held, strict=True)
            if found is None
        ]:
            raise InputError(*problems)
        return replace(self, held=tuple(filter(None, held)))

    def after_move(self, growth: Mapping[str, float]) -> Self:
        """Return the hedging once each index has grown by a factor on the valuation date."""
        held = (replace(each, index_level=each.index_level * growth[each.index]) for each in self.held)
        return replace(self, held=tuple(held))


def read_hedging(
    settings: HedgingSettings | None, products: Sequence[Formulas], basis: Basis, format: FileFormat
) -> Hedging | None:
    """Return the hedging of a segment that has these products, with each index spelt as its funds are."""
    indices = (settings and settings.index) or {}
    if isinstance(indices, str):
        indices = dict.fromkeys(hedge_targets(products) or ["a hedge target"], indices)
    if problems := list(_target_problems(indices, products)):
        raise InputError(*problems)
    if settings is None:
        return None
    known = {name_key("fund", fund): fund for fund in basis.funds}

    def series(name: str) -> str:
        # Index credits follow such a column, and a short position in it would earn dividends for nothing.
        if "price" in column_name(name).split("_"):
            raise InputError(
                f"{name} looks like a price index, and a hedge needs total returns. Name the column of those "
                "or, if this is it, give it another name under [scenarios.series]"
            )
        return known.get(name_key("fund", name), name)

    targets = {target: series(index) for target, index in indices.items()}
    if len(set(targets.values())) < len(targets):
        raise InputError(
            f"{' and '.join(targets)} each need an index of their own, as separate targets are not netted; "
            "give index as a table by target, or have the products set one target"
        )
    on, kept = basis.valuation_date, settings.keep_columns
    rows = [] if settings.held is None else _read_held(settings.held, kept, on, format).to_dicts()
    held = tuple(replace(Position(**row), index=series(row["index"])) for row in rows)
    costs = settings.trading_cost or 0.0, settings.holding_cost
    return Hedging(held, targets, *costs, settings.error_factor, settings.held_in_adjusted)


def _target_problems(traded: Collection[str], products: Sequence[Formulas]) -> Iterator[str]:
    """Yield each way in which the targets that a programme trades and its products' do not go together."""
    given = hedge_targets(products)
    for name in (name for name in given if name not in traded):
        yield f"a plan sets {name}, but no index is named on which to trade it"
    for name in (name for name in traded if name not in given):
        yield f"no plan of the segment sets {name}; give one a delta_hedge table, or a rule of your own"
    for product in products:
        read = needed(product, (product.monthly.measures[name] for name in hedge_targets([product])))
        if any(product.nodes[index].operation == "total_return" for index in read):
            yield (
                f"the target of product {product.name} looks ahead, as it depends on the return of the month "
                "that it hedges; set it before the event in which the funds earn that return"
            )


def _read_held(source: Source, kept: Collection[str], on: date, format: FileFormat) -> pl.DataFrame:
    """Return the checked rows, with the fields of a `Position`, in an order that is not the file's."""
    faults = Faults()
    read = partial(read_table, label="the held hedges", required=REQUIRED, unmodelled=UNMODELLED)
    rows = read(source, REQUIRED | FOR_OPTIONS, faults=faults, format=format, keep=kept)
    faults.raise_if_any()
    if rows.is_empty():
        raise InputError("held has no rows; give a position in each, or leave it out")
    instrument, expiry, strike, value = map(pl.col, ["instrument", "expiry_date", *FOR_OPTIONS])
    rows = rows.with_columns(
        *(pl.lit(None, pl.Float64).alias(name) for name in FOR_OPTIONS if name not in rows.columns),
        instrument.str.to_lowercase().str.strip_suffix("s"),
        months=((expiry - pl.lit(on)).dt.total_days() * 12 / 365.25).round().cast(pl.Int64).clip(1),
    )
    is_option, units = instrument.is_in(["put", "call"]), pl.col("units")
    rules = [
        *((name, pl.col(name).is_null(), "is blank; fill it in") for name in REQUIRED),
        *((name, is_option & pl.col(name).is_null(), "is blank; an option needs it") for name in FOR_OPTIONS),
        ("instrument", ~instrument.is_in(get_args(Instrument)), "must be put, call or future"),
        ("units", ~units.abs().is_between(0, 1e15, "none"), "must be above 0, or below 0 if short"),
        ("index_level", ~pl.col("index_level").is_between(0, 1e15, "none"), "must be above 0"),
        ("dividend_yield", ~pl.col("dividend_yield").is_between(0, 0.1), "must be from 0 to 0.1, or 10%"),
        (
            "strike",
            is_option & ~(strike / pl.col("index_level")).is_between(0.1, 10),
            "is far from index_level",
        ),
        ("market_value", is_option & ~(value / units).is_between(0, 1e15), "must have the sign of units"),
        ("market_value", (instrument == "future") & (value != 0), "must be blank or 0, as margin settles it"),
        ("expiry_date", expiry <= on, "is not after the valuation date; remove the position"),
        ("expiry_date", pl.col("months") > MAX_MONTHS, f"is over {MAX_MONTHS // 12} years away"),
    ]
    faults.require(rows, rules)
    return rows.select(*REQUIRED, *FOR_OPTIONS, "months").drop("expiry_date").fill_null(0).sort(pl.all())
