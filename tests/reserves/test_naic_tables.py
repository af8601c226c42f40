"""The NAIC's default costs and spreads, and the reinvestment guardrail. The tables' values are made up."""

import json
from contextlib import nullcontext
from datetime import date, datetime

import numpy as np
import polars as pl
import pytest
import xlsxwriter

import seriatim
from filed.blocks import by_month, owing
from reserves.ledger import Ledger, a_month_at
from reserves.test_bonds import stormy
from seriatim import InputError
from seriatim.inputs.assets.bonds import BondSettings, read_bonds
from seriatim.inputs.assets.naic_tables import MOODYS, NaicSettings, read_naic_tables
from seriatim.io.format import FileFormat
from support import ON, scenario_frame

pytestmark = pytest.mark.filterwarnings("ignore::seriatim.StartingAssetsWarning")

RULES = {
    "default_costs": lambda rating, life: 2 * rating + life / 8,
    "current_spreads": lambda rating, life: 20 * rating + life,
    "long_term_spreads": lambda rating, life: 16 * rating + 2 * life,
}


def table(rule, longest=30):
    rows = [
        (rating, life, float(rule(rating, life))) for rating in range(1, 21) for life in range(1, longest + 1)
    ]
    return pl.DataFrame(rows, ["pbr_rating", "wal", "basis_points"], orient="row")


TABLES = {key: table(rule, 10 if key == "default_costs" else 30) for key, rule in RULES.items()}


def read(**tables):
    return read_naic_tables(NaicSettings(**TABLES | tables), ON, FileFormat())


def spread_sheet(key, title):
    """Two tables side by side, with a row of averages, as the NAIC lays out F and G, or H and I."""
    halves = [range(1, 11), range(11, 21)]
    rows = [[[f"Table (12/31/2026) {title}", *[""] * 10]] * 2, [["WAL", "PBR Credit Rating", *[""] * 9]] * 2]
    rows.append([["(Weighted", *half] for half in halves])
    rows.append([["Average Life)", *(f"{MOODYS[n - 1]}/S&P" for n in half)] for half in halves])
    rows += [[[life, *(RULES[key](n, life) for n in half)] for half in halves] for life in range(1, 31)]
    rows.append([["Average", *[99.5] * 10]] * 2)
    return [[*left, "", *right] for left, right in rows]


def default_sheet():
    rows = [["Table A. Baseline Annual Default Costs (in bps)"], [], [], ["PBR credit", "", "WAL"]]
    rows.append(["rating", "Moody's", *range(1, 11)])
    rows += [
        [n, MOODYS[n - 1], *(RULES["default_costs"](n, life) for life in range(1, 11))] for n in range(1, 21)
    ]
    return [*rows, [], [], ["This table is effective June 30, 2026."]]


def as_csv(path, rows, separator=",", decimal="."):
    path.write_text(
        "\n".join(separator.join(str(cell).replace(".", decimal) for cell in row) for row in rows)
    )
    return path


def test_the_published_layouts_give_the_same_tables_as_plain_columns(tmp_path):
    sheets = {
        "default_costs": default_sheet(),
        "current_spreads": spread_sheet("current_spreads", "Current Benchmark Spreads (in bps)"),
        "long_term_spreads": spread_sheet("long_term_spreads", "Long-Term Benchmark Spreads (in bps)"),
    }
    with xlsxwriter.Workbook(path := tmp_path / "naic.xlsx") as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for position, row in enumerate(rows):
                sheet.write_row(position, 0, row)
    saved = [
        {key: {"file": path, "sheet": key} for key in sheets},
        {key: as_csv(tmp_path / f"{key}.csv", rows) for key, rows in sheets.items()},
        {key: as_csv(tmp_path / f"{key}.txt", rows, ";", ",") for key, rows in sheets.items()},
        {key: as_csv(tmp_path / f"long_{key}.csv", [t.columns, *t.rows()]) for key, t in TABLES.items()},
    ]
    for tables in saved:
        np.testing.assert_equal(read(**tables).tables, read().tables)
    with pytest.raises(InputError, match="any of the sheets"):
        read(current_spreads=path)
    with pytest.raises(InputError, match="so it is another table"):
        read(current_spreads={"file": path, "sheet": "long_term_spreads"})


def test_tables_at_fault_are_refused(tmp_path):
    sheet, plain = spread_sheet("current_spreads", "in bps"), TABLES["current_spreads"]
    faulty = {
        "no title gives the units": as_csv(tmp_path / "a.csv", spread_sheet("current_spreads", "Spreads")),
        "is given twice": as_csv(tmp_path / "b.csv", sheet + sheet),
        "rating 1 has no life of 27": as_csv(tmp_path / "c.csv", sheet[:30]),
        "rating 2 at a life of 1 is blank": as_csv(tmp_path / "d.csv", [*sheet[:4], [1, 21, "n/a"]]),
        "write 1.25% as 125": plain.with_columns(pl.col("basis_points") / 100),
        "has no column basis_points": plain.rename({"basis_points": "spread"}),
    }
    for message, source in faulty.items():
        with pytest.raises(InputError, match=f"naic_tables.current_spreads: .*{message}"):
            read(current_spreads=source)
    with pytest.raises(InputError, match="has no PBR credit rating 21"):
        read().at(21, 5)


@pytest.mark.parametrize(
    ("key", "dated", "is_refused"),
    [
        ("current_spreads", "12/29/2026", False),
        ("current_spreads", "11/30/2026", True),
        ("current_spreads", "1/29/2027", True),
        ("long_term_spreads", "9/30/2026", False),
        ("long_term_spreads", "06/30/2026", True),
    ],
)
def test_the_spreads_of_another_date_are_refused(tmp_path, key, dated, is_refused):
    sheet = [[f"Table ({dated}) in bps"], *spread_sheet(key, "")[1:], ["The average starts on 1/3/2012."]]
    with pytest.raises(InputError, match="its title is dated") if is_refused else nullcontext():
        np.testing.assert_equal(read(**{key: as_csv(tmp_path / "a.csv", sheet)}).tables, read().tables)
    assert read(**{key: tmp_path / "a.csv"}, as_of=datetime.strptime(dated, "%m/%d/%Y").date()).tables


def test_a_life_takes_the_nearest_row_and_default_costs_are_level_after_ten_years():
    rates = read().at([6] * 5, [0.1, 4.49, 4.5, 12, 45])
    assert rates.spread * 1e4 == pytest.approx([121, 124, 125, 132, 150])
    assert rates.default_cost * 1e4 == pytest.approx([12.125, 12.5, 12.625, 13.25, 13.25])


def default_rates(rows, current=150):
    """Basis points in years 1 to 4. Rating 9 has 35, 190 and 170, and any other 20, `current` and 110."""
    values = {"default_costs": (35, 20), "current_spreads": (190, current), "long_term_spreads": (170, 110)}
    tables = read(**{key: table(lambda n, _, both=both: both[n != 9]) for key, both in values.items()})
    bond = {"book_value": 1e4, "coupon_rate": 0.0, "maturity_date": date(2031, 12, 31), "pbr_rating": "6"}
    portfolio = pl.DataFrame([bond | {"option_adjusted_spread": 0.022} | row for row in rows])
    ladder = [{"years": 5, "share": 1, "pbr_rating": 6}]
    settings = BondSettings(ladder=ladder, investment_expense=0.001, portfolio=portfolio)
    bonds = read_bonds(settings, ON, FileFormat(), tables)
    return [
        -12e4 * bonds.portfolio_income[month] / bonds.portfolio_value[month] - 10 for month in (0, 23, 24, 36)
    ]


def test_the_default_cost_has_three_parts_of_which_two_grade_off():
    assert default_rates([{}]) == pytest.approx([70, 53.33, 36.67, 20], abs=0.005)


@pytest.mark.parametrize(("current", "first_year"), [(150, 30), (400, 60), (10, 0)])
def test_the_spread_related_factor_is_bounded_by_the_baseline(current, first_year):
    assert default_rates([{"option_adjusted_spread": 0.01}], current)[0] == pytest.approx(
        first_year, abs=1e-9
    )


def test_the_net_spread_is_weighted_by_value_and_by_life_up_to_three_years():
    short = {"maturity_date": date(2027, 12, 31), "option_adjusted_spread": 0.03}
    treasury = {"pbr_rating": "Treasury", "option_adjusted_spread": None}
    unrated = {"pbr_rating": None, "default_cost": 0.005, "option_adjusted_spread": None}
    adjustment = (3 * 180 + 1 * 260) / 4 - 140
    expected = (2 * (30 + adjustment) + 0 + 50) / 4
    assert default_rates([{}, short, treasury, unrated])[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"pbr_rating": "BBB"}, "must be 1 to 21"),
        ({"pbr_rating": None}, "no NAIC designation"),
        ({"default_cost": 0.001}, "is prescribed"),
        ({"option_adjusted_spread": None}, "default costs depend on it"),
        ({"option_adjusted_spread": 2.2}, "write 120 bp as 0.012"),
    ],
)
def test_a_rated_portfolio_at_fault_is_refused(row, message):
    with pytest.raises(InputError, match=message):
        default_rates([row])


def prescribed_rung(years, share, blend):
    rung = dict.fromkeys(["baseline", "spread", "long_term_spread", "early_cost"], 0)
    for rating, weight in blend.items():
        baseline, current, long_term = (rule(rating, years) for rule in RULES.values())
        early = min(max((current - long_term) / 4, -baseline), 2 * baseline)
        for key, points in zip(rung, (baseline, current, long_term, early), strict=True):
            rung[key] += weight * points / 1e4
    return rung | {"years": years, "share": share}


@pytest.mark.parametrize(
    ("standard", "rating", "blend", "governing"),
    [
        ("vm20", 12, {3: 0.5, 6: 0.5}, "guardrail"),
        ("vm21", 9, {3: 0.5, 6: 0.5}, "guardrail"),
        ("vm22", 9, {3: 0.15, 6: 0.8}, "guardrail"),
        ("vm22", 2, {2: 1}, "company"),
    ],
)
def test_the_higher_strategy_is_held_and_agrees_with_the_ledger(standard, rating, blend, governing):
    claims, yields, segment = stormy(standard)
    ladder = [
        {"years": 2, "share": 0.3, "pbr_rating": rating},
        {"years": 5, "share": 0.7, "pbr_rating": rating},
    ]
    segment["bonds"] = {"ladder": ladder, "investment_expense": 0.001, "shortfall": "sell"}
    found = seriatim.value(owing(claims + 5, yields, segment, naic_tables=TABLES)).segments["block"]
    assert found.strategy == governing
    rungs = [prescribed_rung(rung["years"], rung["share"], blend) for rung in ladder]
    segment["bonds"] |= {"ladder": rungs, "default_cost": 0}
    for scenario in (0, 4):
        ledger = Ledger(segment, {name: values[scenario] for name, values in yields.items()}, [])
        expected = ledger.scenario_reserve(claims[scenario, :144] + 5, found.starting_assets)
        assert found.scenario_reserves[scenario] == pytest.approx(expected, rel=1e-10)


def test_each_reserve_has_its_own_governing_strategy_and_the_run_keeps_it(tmp_path):
    """A higher yield lowers the cost of a later claim, but also the value of a later premium."""
    for key, frame in TABLES.items():
        frame.write_csv(tmp_path / f"{key}.csv")
    bonds = {"ladder": [{"years": 1, "share": 1, "pbr_rating": 12}], "investment_expense": 0}
    twelve = scenario_frame(24, claims=by_month(2, {0: 100, 12: -50}), ust_1y=0.03).with_columns(scenario=12)
    settings = {"naic_tables": {key: tmp_path / f"{key}.csv" for key in TABLES} | {"as_of": ON}}
    settings |= {"deterministic_scenarios": twelve, "policy_reserves": True}
    seriatim.value(
        owing(by_month(2, {12: 100}), {"ust_1y": 0.03}, {"bonds": bonds}, **settings), tmp_path / "run"
    )
    run = seriatim.open_run(tmp_path / "run")

    def growth(blend):
        rung = prescribed_rung(1, 1, blend)
        return (1 + a_month_at(0.03 + rung["spread"]) - (rung["baseline"] + rung["early_cost"]) / 12) ** 12

    assert run.filed.deterministic_reserve == pytest.approx(100 - 50 / growth({12: 1}))
    assert run.stochastic_reserve == pytest.approx(100 / growth({3: 0.5, 6: 0.5}), rel=1e-3)
    assert "The guardrail investment strategy governs the stochastic reserve of block" in repr(run)
    assert "The company investment strategy governs the deterministic reserve of block" in repr(run)
    assert run.policy_reserves["reserve"].sum() == pytest.approx(run.stochastic_reserve)
    assert "naic_tables.default_costs.file" in [file["role"] for file in run.manifest.inputs]
    assert seriatim.verify(tmp_path / "run").largest_gap == 0


def test_filed_cash_may_not_earn_more_than_the_blend_and_is_untested_without_the_tables(tmp_path):
    """Ratings 3 and 6 have a mean long-term spread of 74 basis points at 1 year, and a baseline of 9.125."""

    def cash(spread, **settings):
        segment = {"standard": "vm21", "spread": spread, "additional_standard_projection_amount": 0}
        return owing(by_month(1, {0: 1}), {"ust_1y": 0}, segment, **settings)

    untested = seriatim.value(cash(0.0065, statutory=True), tmp_path / "untested")
    assert "UNTESTED: the reinvestment guardrail needs [naic_tables], and may add to block" in repr(untested)
    stored = json.loads((tmp_path / "untested/summary.json").read_text())
    assert stored["untested"] == {"reinvestment_guardrail": ["block"]}
    for run in (
        untested.with_assets(spread=0),
        seriatim.value(cash(0.0064, naic_tables=TABLES), tmp_path / "run"),
    ):
        assert "UNTESTED" not in repr(run) and "untested" not in run.summary()
    with pytest.raises(InputError, match=r"lets cash earn only 0\.00648"):
        seriatim.check(cash(0.0065, naic_tables=TABLES))
    with pytest.raises(InputError, match="lets cash earn only"):
        seriatim.open_run(tmp_path / "run").with_assets(spread=0.0065)
