"""The bond model, against a ledger of single bonds and against closed forms."""

from dataclasses import replace
from datetime import date

import numpy as np
import polars as pl
import pytest

import seriatim
from filed.blocks import by_month, owing
from reserves.ledger import Ledger, a_month_at
from seriatim import InputError
from seriatim.standards.reserves import reserves_of, share_of_tail
from seriatim_kernels.assets.bonds import BondAccount, Purchase

pytestmark = pytest.mark.filterwarnings("ignore::seriatim.StartingAssetsWarning")

PORTFOLIO = pl.DataFrame(
    {
        "book_value": [300.0, 200.0],
        "coupon_rate": [0.06, 0.02],
        "maturity_date": [date(2030, 6, 15), date(2046, 12, 31)],
    }
)


def bonds(*ladder, default_cost=0, investment_expense=0, **more):
    rungs = [rung if isinstance(rung, dict) else {"years": rung, "share": 1} for rung in ladder]
    return {"ladder": rungs, "default_cost": default_cost, "investment_expense": investment_expense, **more}


def reserves(*arguments, **settings):
    return seriatim.value(owing(*arguments, **settings)).scenario_reserves["reserve"].to_numpy()


def stormy(standard, **segment):
    """Twelve years in which the account swings between buying and borrowing."""
    random = np.random.default_rng(6)
    claims = random.normal(4, 40, (7, 145)) + 25 * np.sin(np.arange(145) / 9)
    short = 0.04 + random.normal(0, 0.003, claims.shape).cumsum(axis=1)
    yields = {"ust_1y": short, "ust_2y": short + 0.002, "ust_5y": 0.02 + 0.6 * short}
    ladder = [
        {"years": 2, "share": 0.3},
        {"years": 5, "share": 0.7, "spread": 0.01, "long_term_spread": 0.016},
    ]
    held = bonds(
        *ladder, default_cost=0.002, investment_expense=0.001, portfolio=segment.pop("portfolio", None)
    )
    if segment.pop("sells", False):
        held |= {"shortfall": "sell"} | ({} if held["portfolio"] is None else {"portfolio_spread": 0.02})
        yields["ust_20y"] = 0.035 + 0.4 * short
    keys = {"standard": standard, "spread": 0.005, "borrowing_spread": 0.008, "bonds": held}
    return claims, yields, keys | segment


@pytest.mark.parametrize(
    ("standard", "assets", "portfolio", "sells"),
    [
        ("vm20", 250, PORTFOLIO, False),
        ("vm21", 700, PORTFOLIO, False),
        ("vm22", -100, PORTFOLIO, False),
        ("vm20", None, None, False),
        ("vm20", 400, PORTFOLIO, True),
        ("vm22", None, None, True),
    ],
)
def test_reserves_agree_with_a_ledger_of_single_bonds(standard, assets, portfolio, sells):
    claims, yields, segment = stormy(standard, starting_assets=assets, portfolio=portfolio, sells=sells)
    found = seriatim.value(owing(claims, yields, segment)).segments["block"]
    if assets is None:
        assert found.starting_assets == pytest.approx(found.stochastic_reserve, rel=1e-12)
    held = [(300, 0.06, 42), (200, 0.02, 240)] if portfolio is not None else []
    for scenario, reserve in enumerate(found.scenario_reserves):
        ledger = Ledger(segment, {name: values[scenario] for name, values in yields.items()}, held)
        expected = ledger.scenario_reserve(claims[scenario, :144], found.starting_assets)
        assert reserve == pytest.approx(expected, rel=1e-10, abs=1e-9)


def test_a_long_liability_backed_by_short_bonds_costs_more_when_rates_fall():
    claims = by_month(11, {120: 1000}, {120: 1000}, {120: 1000})
    level = np.where(np.arange(133) == 0, 0.05, np.array([[0.01], [0.05], [0.09]]))
    yields = {"ust_1y": level, "ust_10y": level}
    falling, flat, rising = reserves(claims, yields, {"standard": "vm22", "bonds": bonds(1)})
    matched = reserves(claims, yields, {"standard": "vm22", "bonds": bonds(10)})
    assert flat == pytest.approx(1000 / 1.025**20) == matched[1]
    assert falling > 1.4 * flat > 1.9 * rising
    assert flat < matched[0] < flat + (falling - flat) / 3  # only the coupons are reinvested


def test_a_short_liability_backed_by_long_bonds_costs_more_when_rates_rise():
    level = np.where(np.arange(133) == 0, 0.05, np.array([[0.05], [0.09]]))
    claims, yields = by_month(11, {12: 1000}, {12: 1000}), {"ust_1y": level, "ust_10y": level}
    flat, rising = reserves(claims, yields, {"standard": "vm22", "bonds": bonds(10)})
    assert flat == pytest.approx(1000 / 1.025**2)
    assert rising > 1.2 * flat


@pytest.mark.parametrize("later_yield", [0.02, 0.09])
def test_a_sale_bears_its_gain_or_loss_at_once_and_leaves_no_debt(later_yield):
    """A bond of 1,000 pays its own coupons out, and a claim of 500 in month 11."""
    coupon, later = a_month_at(0.05), a_month_at(later_yield)
    level = np.where(np.arange(24)[:, None] == 0, coupon, later)
    account = replace(BondAccount.of([Purchase(120, 1, level)], 1 + level, [], []), sells=True)
    flows = np.where(np.arange(24)[:, None] == 0, 0, -1000 * coupon)
    flows[11] -= 500
    price = coupon / later + (1 - coupon / later) / (1 + later) ** 108
    debt = 500 * (1 + later) - 1000 * coupon
    assert account.year_ends(1000, flows)[1] == pytest.approx(1000 - debt / price, rel=1e-12)


@pytest.mark.parametrize("sells", [False, True])
def test_growth_is_what_a_little_more_cash_would_add_at_any_year_end(sells):
    random, scenarios = np.random.default_rng(2), np.arange(14)
    rates, flows = random.uniform(0.001, 0.007, (60, 14)), random.normal(-12, 30, (60, 14))
    ladder = [Purchase(24, 0.4, rates, 0.0003), Purchase(84, 0.6, rates + 0.001, -0.0002)]
    account = BondAccount.of(ladder, 1.002 + rates, [300] * 90, [1.5] * 90)
    account, year = replace(account, sells=sells, portfolio_curve=ladder), scenarios % 7
    growth, gain = account.growth_until(year, 500, flows)
    to_year = np.cumprod(np.where(np.arange(60)[:, None] < 12 * year, growth, 1)[::-1], axis=0)[::-1]
    worth = to_year * (np.arange(60)[:, None] < 12 * year)
    value = account.year_ends(500, flows)[year, scenarios]
    assert value == pytest.approx(500 * to_year[0] + (worth * flows).sum(axis=0) + gain)
    for month in (0, 11, 12, 30, 59):
        more = account.year_ends(500, flows + 1e-4 * (np.arange(60)[:, None] == month))[year, scenarios]
        assert (more - value) / 1e-4 == pytest.approx(worth[month], abs=1e-6)


@pytest.mark.parametrize("book_yield", [0.03, 0.07])
def test_a_bond_bought_off_par_earns_its_book_yield(book_yield):
    # The price of 5 years of a 5% coupon, on 1,000 of par.
    price = 1000 * (a_month_at(0.05) * (1 - (1 + book_yield / 2) ** -10) / a_month_at(book_yield))
    price += 1000 * (1 + book_yield / 2) ** -10
    row = {"book_value": price, "par_value": 1000, "coupon_rate": 0.05, "maturity_date": date(2031, 12, 31)}
    segment = {"standard": "vm21", "starting_assets": price, "bonds": bonds(1, portfolio=pl.DataFrame([row]))}
    [reserve] = reserves(by_month(3, {24: 5000}), {"ust_1y": book_yield}, segment)
    assert reserve == pytest.approx(5000 / (1 + book_yield / 2) ** 4, rel=1e-11)


@pytest.mark.parametrize(
    "segment",
    [
        {"standard": "vm20"},
        {"standard": "vm22"},
        {"standard": "vm20", "portfolio": PORTFOLIO, "pimr": 30},
        {"standard": "vm20", "portfolio": PORTFOLIO, "sells": True},
        {"standard": "vm21", "portfolio": PORTFOLIO, "pimr": -30, "starting_assets": 900},
    ],
)
def test_the_reserve_is_linear_in_the_cash_flows_under_weights_that_are_discount_factors(segment):
    claims, yields, keys = stormy(**segment)
    run = seriatim.value(owing(claims, yields, keys))
    basis = run.manifest.segments["block"]
    found = reserves_of("block", basis, run.record.totals, run.record.scenarios)
    weights, from_assets = share_of_tail(basis, found, 0.7)
    by_month = weights.by_measure["net_cashflow"]
    assert np.sum(-by_month * claims[weights.scenarios].T) + from_assets == pytest.approx(
        run.stochastic_reserve
    )
    assert (from_assets != 0) == ("portfolio" in segment)
    assert ((by_month <= 0) & (by_month > -1)).all()


def test_the_pimr_comes_off_before_the_cash_value_floor():
    claims, keys = by_month(1, {0: 100}, {0: 50}), {"standard": "vm21", "pimr": 20}
    run = seriatim.value(owing(claims, {"ust_1y": 0}, keys))
    assert run.scenario_reserves["reserve"].to_list() == pytest.approx([80, 30])
    assert run.segments["block"].starting_assets == pytest.approx(100)
    valuation = owing(claims, {"ust_1y": 0}, keys | {"pimr": 60})
    assert seriatim.value(valuation).scenario_reserves["reserve"].to_list() == pytest.approx([40, 0])


def test_a_portfolio_saved_from_a_spreadsheet_gives_the_same_run(tmp_path):
    (tmp_path / "bonds.csv").write_text(
        "\ufeffCUSIP,Book Value,Coupon Rate,Maturity Date\r\n"
        'B,"$200.00",2%,12/31/2046\r\nA,300,6.00%,6/15/2030\r\n'
    )
    typed, saved = (
        seriatim.value(owing(*stormy("vm20", portfolio=source)))
        for source in (PORTFOLIO, tmp_path / "bonds.csv")
    )
    assert saved.digest == typed.digest
    assert "segments.block.bonds.portfolio" in [file["role"] for file in saved.manifest.inputs]


def test_columns_that_only_describe_a_bond_or_are_kept_change_nothing():
    described = PORTFOLIO.with_columns(
        **dict.fromkeys(["cusip", "issuer", "parent", "rating", "market_value", "status", "face"], 1)
    )
    claims, yields = by_month(1, {0: 100}), {"ust_1y": 0.03}
    plain = reserves(claims, yields, {"bonds": bonds(1, portfolio=PORTFOLIO)})
    kept = bonds(1, portfolio=described, keep_columns=["Status", "face"])
    assert reserves(claims, yields, {"bonds": kept}) == plain


@pytest.mark.parametrize(
    ("held", "message"),
    [
        (bonds(7), "no series ust_7y"),
        (bonds({"years": 1, "share": 0.5}), "shares add up to 0.5"),
        (bonds({"years": 1, "share": 1, "spred": 0.01}), "did you mean spread"),
        (bonds(1, default_cost=0.25), "80 basis points"),
        (bonds(1, default_cost=None), "default_cost is required without"),
        (bonds({"years": 1, "share": 1, "pbr_rating": 6}), "pbr_rating is used only with"),
        (bonds(1, portfolio=PORTFOLIO, shortfall="sell"), "portfolio_spread is required"),
        (bonds(1, portfolio=PORTFOLIO.with_columns(coupon_rate=4.25)), "write 4.25% as 0.0425"),
        (
            bonds(1, portfolio=PORTFOLIO.with_columns(maturity_date=date(2026, 1, 1))),
            "not after the valuation",
        ),
        (bonds(1, portfolio=PORTFOLIO.with_columns(par_value=1)), "not as prices"),
        *(
            (bonds(1, portfolio=PORTFOLIO.with_columns(pl.lit(250).alias(name))), "did you mean par_value")
            for name in (
                "face_value",
                "par",
                "Par Amount",
                "face_amount",
                "notional_amount",
                "Current Face",
                "maturity_value",
                "redemption_value",
            )
        ),
        (bonds(1, portfolio=PORTFOLIO.with_columns(expected_loss=0.01)), "did you mean default_cost"),
        *(
            (bonds(1, portfolio=PORTFOLIO.with_columns(pl.lit("x").alias(name))), f"{name} .*keep_columns")
            for name in ("status", "sale_date", "next_call_date", "segment", "quantity", "currency")
        ),
        (bonds(1, portfolio=PORTFOLIO.drop("book_value")), "has no column book_value"),
        (bonds(1, portfolio=PORTFOLIO.clear()), "has no rows"),
    ],
)
def test_bonds_at_fault_are_refused(held, message):
    with pytest.raises(InputError, match=message):
        seriatim.check(owing(by_month(1, {0: 1}), {"ust_1y": 0.03}, {"bonds": held}))
