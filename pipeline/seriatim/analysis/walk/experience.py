"""The rows of a walk's first steps: the prior in-force as it was expected to become, and then as it did.

Each prior row is told its outcome, in kept columns, before it is aged. Every later step is then a change to
one batch of rows, and needs no further matching.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from seriatim.analysis.roll_forward import age
from seriatim.analysis.staging import KEPT, StagedRows, restage
from seriatim.inputs.basis import MAX_MONTHS, Basis, Rates
from seriatim.inputs.inforce.policies import Policies, policies_by_product, with_plan_and_segment
from seriatim.inputs.inforce.rules import coverage_violations
from seriatim.inputs.inforce.violations import rows_at_fault
from seriatim.inputs.net_premium_rules import given_reserves
from seriatim.inputs.plans import is_share
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.scenarios.measure import OF_SAMPLE
from seriatim.inputs.scenarios.source import is_yield
from seriatim.io.cells import Kind
from seriatim.io.faults import Faults
from seriatim.io.tables import Source, read_table
from seriatim.projection.model import CASH_VALUE_TODAY, Model, Weights
from seriatim.projection.totals import GROSS
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor
from seriatim.standards.net_premiums import NET_PREMIUM_RESERVE
from seriatim.standards.reinsurance import rows_on
from seriatim.standards.vm20 import POLICY_ROUNDING
from seriatim_kernels.ir.graph import CARRIED, ROLLED_MONTHS, Formulas, Graph
from seriatim_kernels.ir.measures import CASH_VALUE, equity_exposure
from seriatim_kernels.ir.resume import COUNT
from seriatim_kernels.products.features.joint import BOTH, FIRST, SECOND
from seriatim_kernels.reserves.standards import FORMULA_RESERVE

DEATHS, LAPSES = "deaths", "lapses"
REASONS = {"death": DEATHS, "lapse": LAPSES, "surrender": LAPSES}
REASONS |= dict.fromkeys(["maturity", "expiry", "conversion", "other"], "other")
GIVEN_RESERVES = (NET_PREMIUM_RESERVE, FORMULA_RESERVE)
ALIVE, TERM = "joint.alive", "term_years"  # An annuity that outlasts a death shows it in one of these.
LIVES = {BOTH: "both", FIRST: "first", SECOND: "second"}

NOW = KEPT + "now:"  # A prior row holds some cells of its current row under this prefix.
ID, DIED, LAPSED, EXPECTED_DEATHS = (KEPT + name for name in ("id", "died", "lapsed", "expected deaths"))
COUNT_THEN, CASH_THEN, COUNT_NOW, FUNDS_NOW, PEERS = (
    KEPT + name for name in ("count then", "cash then", "count now", "funds now", "peers")
)


def read_exits(source: Source) -> pl.DataFrame:
    """Return how many of each row's policies died and lapsed. Infinity stands for all that left."""
    kinds, faults = {"policy_id": Kind.TEXT, "reason": Kind.TEXT, COUNT: Kind.NUMBER}, Faults()
    rows = read_table(source, kinds, label="exits", required=["policy_id", "reason"], faults=faults)
    rows = rows if COUNT in rows.columns else rows.with_columns(policy_count=pl.lit(None, pl.Float64))
    cause, count = pl.col("reason").str.to_lowercase().replace_strict(REASONS, default=None), pl.col(COUNT)
    is_unclear = ((cause.n_unique() > 1) & count.is_null()).over("policy_id")
    rules = [
        ("policy_id", pl.col("policy_id").is_null(), "is blank; fill it in"),
        ("reason", cause.is_null(), f"must be one of {', '.join(REASONS)}"),
        ("reason", is_unclear, f"is not the policy's only reason; keep one, or give each its {COUNT}"),
        (COUNT, count < 0, "cannot be below 0"),
    ]
    faults.require(rows, rules)
    counts = {DIED: DEATHS, LAPSED: LAPSES}
    left = count.fill_null(np.inf)
    return rows.group_by("policy_id").agg(
        **{key: left.filter(cause == each).sum() for key, each in counts.items()}
    )


def expected_path(scenarios: Scenarios) -> Scenarios:
    """Return the one path on which yields stay as they are, and any other series takes each month's mean."""
    chances, series = scenarios.sample.probabilities(len(scenarios.ids)), {}
    for name, paths in scenarios.series.items():
        if name not in OF_SAMPLE:
            mean = ((paths[:1] if is_yield(name) else paths) * chances).sum(axis=1)
            series[name] = mean.take(np.arange(MAX_MONTHS + 2), mode="clip")[:, None]
    return Scenarios(np.ones(1, np.int64), series, funds=scenarios.funds)


def on_expected_path(basis: Basis, rates: Rates, scenarios: Scenarios) -> Model:
    return Model.of(replace(basis, projection_years=None), rates, expected_path(scenarios))


def with_outcomes(
    before: pl.DataFrame,
    after: pl.DataFrame,
    then: Model,
    now: Model,
    exits: pl.DataFrame | None,
    months: int,
) -> pl.DataFrame:
    """Return prior rows with what became of them. `after` has the current rows of those that stayed."""
    watched = {*GIVEN_RESERVES, *(key for each in now.basis.products for key in _market_inputs(each))}
    current = after.select(
        "policy_id",
        pl.selectors.by_name(sorted(watched), require_all=False).name.prefix(NOW),
        *(_by_row(now, after, function).alias(name) for name, function in _OF_CURRENT_ROWS.items()),
    )
    rows = before.with_columns(_by_row(then, before, _count).alias(COUNT))
    rows = rows.join(current, on="policy_id", how="left", maintain_order="left").with_columns(
        pl.col("policy_id").alias(ID),
        pl.col(COUNT).alias(COUNT_THEN),
        _cash_values(then, rows).alias(CASH_THEN),
    )
    rows = rows.with_columns(pl.col(COUNT_NOW).fill_null(0).clip(None, pl.col(COUNT)))
    if exits is None:
        return rows
    gone = pl.col(COUNT) - pl.col(COUNT_NOW)
    died = pl.col(DIED).fill_null(0).clip(None, gone)
    return rows.join(exits, on="policy_id", how="left", maintain_order="left").with_columns(
        died, pl.col(LAPSED).fill_null(0).clip(None, gone - died), _expected_deaths(then, rows, months)
    )


async def as_expected(
    executor: Executor,
    then: Model,
    now: Model,
    path: Scenarios,
    rows: list[StagedRows],
    months: int,
    scratch: Path,
) -> list[StagedRows]:
    """Age rows along the path, and return those that are in force at the date of `now`.

    Formulas that were never rolled ignore what an aged row carries, so they take it as an extract's row.
    """

    def having_cover(wanted: bool, batch: pl.DataFrame) -> pl.DataFrame:
        return batch.filter(_by_row(then, batch, lambda each: each.formulas.has_cover) == wanted)

    def in_force(batch: pl.DataFrame) -> pl.DataFrame:
        ended = _by_row(now, batch, lambda each: rows_at_fault(coverage_violations(each, now.basis)))
        return pl.concat([blank, batch.filter(ended == 0)], how="diagonal_relaxed")

    if months and (covered := await to_daemon_thread(restage, rows, partial(having_cover, True), scratch)):
        aged = await age(executor, then, {}, covered, path, months, scratch)
        # A row without cover, such as one at a formula reserve, has no projection to follow.
        rows = aged.rows + await to_daemon_thread(restage, rows, partial(having_cover, False), scratch)
    blank = rows[0].read(0, 0) if rows else pl.DataFrame()
    return await to_daemon_thread(restage, rows, in_force, scratch)


def with_expected_lives(model: Model, rows: pl.DataFrame) -> pl.DataFrame:
    """Add the rows that an extract would have for annuities that outlast an expected death."""

    def share(balance: str, among: Callable[[Policies], object]) -> pl.Expr:
        """Return a carried balance for the chosen rows, or 0 where their formulas read it themselves."""

        def is_unread(each: Policies) -> object:
            return among(each) if ROLLED_MONTHS not in each.formulas.inputs else False

        name = CARRIED + balance
        return pl.col(name).fill_null(0) * _by_row(model, rows, is_unread) if name in rows else pl.lit(0.0)

    def is_joint(each: Policies) -> object:
        return ALIVE in each.numbers

    def is_certain(each: Policies) -> object:
        years = each.numbers["_duration"] / 12
        return (each.numbers.get("deferral_years", 0) < years) & (years < _end_of_certain(each))

    count, heirs = pl.col(COUNT), share("vested", is_certain)
    first, second = share("first_only", is_joint), share("second_only", is_joint)
    if not rows.select((heirs + first + second > 0).any()).item():
        return rows
    both = _with_lives(model, rows, pl.lit(None), pl.lit(None))
    others = [
        _with_lives(model, rows, pl.lit(FIRST), pl.lit(None)).with_columns(count * first),
        _with_lives(model, rows, pl.lit(SECOND), pl.lit(None)).with_columns(count * second),
        both.with_columns(count * heirs, _by_row(model, rows, _end_of_certain).alias(TERM)),
    ]
    both = both.with_columns(count * (1 - first - second))
    return pl.concat([both, *(each.filter(count > 0) for each in others)], how="vertical_relaxed")


def with_actual(model: Model, causes: str | None, rows: pl.DataFrame) -> pl.DataFrame:
    """Return aged rows that follow the actual deaths, the lapses too or, for None, every exit."""
    rows = _with_lives(model, rows, pl.col(NOW + ALIVE), pl.col(NOW + TERM))
    count, then = pl.col(COUNT), pl.col(COUNT_THEN)
    if causes == DEATHS:
        count = count * ((then - pl.col(DIED)) / (then - pl.col(EXPECTED_DEATHS)))
    else:  # A row has become several if its withdrawals have cohorts.
        left = then - pl.col(DIED) - pl.col(LAPSED) if causes == LAPSES else pl.col(COUNT_NOW)
        count = count / count.sum().over(ID) * left
    return rows.with_columns(count).filter(pl.col(COUNT).is_finite() & (pl.col(COUNT) > 0))


def typical_growth(model: Model, sources: Sequence[StagedRows]) -> pl.DataFrame:
    """Return the median of actual over expected funds, among the rows that hold each mix of funds."""
    bins = pl.DataFrame(schema={PEERS: pl.Float64, "bin": pl.Float64, "growth": pl.Float64, "rows": pl.Int64})
    for source in sources:
        rows = source.read(0, source.rows)
        own = rows.select(PEERS, growth=_growth(model, rows), rows=pl.lit(1, pl.Int64)).drop_nulls()
        bins = pl.concat([bins, own.with_columns(bin=pl.col("growth").round(4))], how="diagonal")
        bins = bins.group_by(PEERS, "bin").agg(pl.min("growth"), pl.sum("rows"))
    is_past_half = (2 * pl.col("rows").cum_sum() >= pl.sum("rows")).over(PEERS)
    return bins.sort("bin").filter(is_past_half).group_by(PEERS).agg(pl.min("growth"))


def after_markets(model: Model, typical: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Return aged rows with their current mix of funds and index growth, at their funds' typical growth."""
    growth = rows.select(PEERS).join(typical, on=PEERS, how="left", maintain_order="left")["growth"]
    scale, cells = growth / _growth(model, rows), dict[str, pl.Expr]()
    for policies in policies_by_product(rows, model.basis, model.rates):
        is_own = pl.int_range(pl.len()).is_in(pl.Series(policies.positions).implode())
        for key, is_amount in _market_inputs(policies.formulas).items():
            if {key, NOW + key} <= set(rows.columns):
                old, actual = cells.get(key, pl.col(key)), pl.col(NOW + key)
                new = actual * scale if is_amount else actual
                # Rounding must not make a step out of nothing.
                new = (
                    pl.when(new.is_close(actual))
                    .then(actual)
                    .when(new.is_close(old))
                    .then(old)
                    .otherwise(new)
                )
                cells[key] = pl.when(is_own).then(new).fill_null(old)
    return rows.with_columns(**cells)


def with_current_reserves(rows: pl.DataFrame) -> pl.DataFrame:
    """Return rows with the reserves that the current in-force gives, where both in-forces give one."""
    keys = [key for key in GIVEN_RESERVES if {key, NOW + key} <= set(rows.columns)]
    cells = {key: pl.when(pl.col(key).is_not_null()).then(pl.coalesce(NOW + key, key)) for key in keys}
    return rows.with_columns(**cells).drop(CASH_THEN)


def following_cash_values(model: Model, rows: pl.DataFrame) -> pl.DataFrame:
    """Move a prior row's given net premium reserve with its cash value, and keep every row's above that."""
    cash, given = _cash_values(model, rows), _by_row(model, rows, given_reserves)
    if CASH_THEN in rows.columns:
        given += (cash - rows[CASH_THEN]).fill_null(0)
    floored = pl.when(given < cash - POLICY_ROUNDING).then(cash).otherwise(given)
    return rows.with_columns(floored.alias(NET_PREMIUM_RESERVE))


def _by_row(model: Model, rows: pl.DataFrame, function: Callable[[Policies], object]) -> pl.Series:
    """Return a number for each row, from its resolved inputs."""
    found = np.full(len(rows), np.nan)
    for policies in policies_by_product(rows, model.basis, model.rates):
        found[policies.positions] = function(policies)
    return pl.Series(found, nan_to_null=True)


def _with_lives(model: Model, rows: pl.DataFrame, alive: pl.Expr, term: pl.Expr) -> pl.DataFrame:
    """Return rows with these lives and terms where they are not null, and otherwise with their own."""
    if not any({ALIVE, "certain_years"} & each.inputs.keys() for each in model.basis.products):
        return rows
    own_lives = _by_row(model, rows, _alive)
    own_term = _by_row(model, rows, lambda each: each.numbers.get(TERM))
    lives = pl.coalesce(alive, own_lives).cast(pl.Int64).replace_strict(LIVES, return_dtype=pl.String)
    return rows.with_columns(lives.alias(ALIVE), pl.coalesce(term, own_term).alias(TERM))


def _alive(policies: Policies) -> object:
    return policies.numbers.get(ALIVE)


def _end_of_certain(policies: Policies) -> np.ndarray:
    """Return the policy years after which a period certain ends, or NaN if there is none."""
    certain, deferral = (policies.numbers.get(key, 0) for key in ("certain_years", "deferral_years"))
    return np.where(certain > 0, deferral + certain, np.nan)


def _term_of_heirs(policies: Policies) -> object:
    end = _end_of_certain(policies)
    return np.where(policies.numbers.get(TERM) == end, end, np.nan)


def _market_inputs(formulas: Formulas) -> dict[str, bool]:
    """Return the inputs that markets move, and whether each is an amount of the separate account."""
    exposure, inputs = equity_exposure(formulas) or {}, formulas.inputs
    keys = [key for key, rule in inputs.items() if key in exposure or rule.part_of in exposure]
    in_index = [key for key, fund in exposure.items() if inputs[fund].role == "index"]
    return {key: key not in in_index and not is_share(inputs[key]) for key in keys}


def _count(policies: Policies) -> object:
    return policies.numbers[COUNT]


def _funds(policies: Policies) -> np.ndarray:
    """Return each policy's account, if it is in funds, or else NaN."""
    inputs, amounts = policies.formulas.inputs, _market_inputs(policies.formulas)
    total = sum(
        policies.numbers[key] for key in amounts if amounts[key] and inputs[key].part_of not in amounts
    )
    return np.where(total > 0, total, np.nan)


def _peers(policies: Policies) -> object:
    """Return a number that is the same for rows with the same funds, in the same shares to a tenth."""
    inputs, values, moving = policies.formulas.inputs, policies.numbers, _market_inputs(policies.formulas)
    mix = [values[key] for key, rule in inputs.items() if rule.kind == "fund"]
    mix += [values[key] / (_funds(policies) if moving[key] else 1) for key in moving if inputs[key].part_of]
    columns = [np.broadcast_to(np.round(each, 1), len(policies)) for each in (np.zeros(1), *mix)]
    return pl.DataFrame(columns, orient="col").hash_rows() % 2**52


_OF_CURRENT_ROWS: dict[str, Callable[[Policies], object]] = {
    COUNT_NOW: _count,
    FUNDS_NOW: _funds,
    PEERS: _peers,
    NOW + ALIVE: _alive,
    NOW + TERM: _term_of_heirs,
}


def _growth(model: Model, rows: pl.DataFrame) -> pl.Series:
    return rows[FUNDS_NOW] / _by_row(model, rows, _funds)


def _gross_figure(model: Model, rows: pl.DataFrame, weights: Weights) -> pl.Series:
    segments = with_plan_and_segment(rows, model.basis)["_segment"].unique()
    wanted = {"figure": dict.fromkeys(segments, weights)}
    return model.policy_figures(rows_on(GROSS, model, rows), wanted)["figure"]


def _cash_values(model: Model, rows: pl.DataFrame) -> pl.Series:
    """Return the cash value of one policy, on each row that gives its net premium reserve."""
    count = _by_row(model, rows, _count)
    found = pl.repeat(None, len(rows), dtype=pl.Float64, eager=True).alias(CASH_VALUE)
    if len(chosen := (_by_row(model, rows, given_reserves).is_not_null() & (count > 0)).arg_true()):
        found.scatter(chosen, _gross_figure(model, rows[chosen], CASH_VALUE_TODAY) / count[chosen])
    return found


def _expected_deaths(model: Model, rows: pl.DataFrame, months: int) -> pl.Expr:
    def counting(formulas: Formulas) -> Formulas:
        graph = Graph(formulas.nodes)
        zero, monthly, maturity = graph.constant(0), formulas.monthly, formulas.maturity
        monthly = replace(
            monthly, measures=monthly.measures | {EXPECTED_DEATHS: monthly.state.get(DEATHS, zero)}
        )
        maturity = maturity and replace(maturity, measures=maturity.measures | {EXPECTED_DEATHS: zero})
        return replace(formulas, nodes=tuple(graph.nodes), monthly=monthly, maturity=maturity)

    model = replace(model, basis=replace(model.basis, products=tuple(map(counting, model.basis.products))))
    weights = Weights(np.zeros(1, np.intp), {EXPECTED_DEATHS: np.ones((months, 1))})
    return pl.lit(_gross_figure(model, rows, weights) if months and len(rows) else 0.0).alias(EXPECTED_DEATHS)
