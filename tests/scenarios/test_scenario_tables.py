import numpy as np
import polars as pl
import pytest

from seriatim.errors import InputError
from seriatim.inputs.scenarios import ScenarioSettings, open_scenarios
from seriatim.inputs.scenarios import source as cells

CLEAN = """scenario,month,ust_1y,us
7,0,0.04,
7,1,0.05,0.01
7,2,0.06,-0.02
3,0,0.04,
3,1,0.03,0.03
3,2,-0.01,0.04
"""
YIELDS = [[0.04, 0.04], [0.03, 0.05], [-0.01, 0.06]]
RETURNS = [[0, 0], [0.03, 0.01], [0.04, -0.02]]
NEEDS = {"ust_1y": 2, "us": 2}


@pytest.fixture
def load(tmp_path):
    def load(text, needs=NEEDS, **settings):
        (tmp_path / "set.csv").write_text(text)
        return open_scenarios(ScenarioSettings(path=tmp_path / "set.csv", **settings)).load(needs, ["us"])

    return load


def load_path(**series):
    months = len(next(iter(series.values())))
    frame = pl.DataFrame({"scenario": [1] * months, "month": range(months), **series})
    return open_scenarios(ScenarioSettings(path=frame)).load(dict.fromkeys(series, months - 1), ["us"])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\n".join([CLEAN.split()[0], *sorted(CLEAN.split()[1:], key=lambda row: row[::-1])]),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("0.04,\n", "4%,NaN\n"),
        CLEAN.replace("0.04,\n", "0.04,100\n"),
        "Year-end set\n\n" + CLEAN.replace("scenario,month,ust_1y,us", "Scenario,MONTH,UST 1Y,US "),
    ],
)
def test_series_are_by_month_and_ascending_scenario(load, text):
    scenarios = load(text)
    assert scenarios.ids.tolist() == [3, 7]
    assert {name: path.tolist() for name, path in scenarios.series.items()} == {
        "ust_1y": YIELDS,
        "us": RETURNS,
    }


def test_only_what_is_needed_is_kept_and_checked(load):
    scenarios = load(CLEAN.replace("0.06", "").replace("0.01\n", "n/a\n"), {"ust_1y": 1})
    assert {name: path.tolist() for name, path in scenarios.series.items()} == {"ust_1y": YIELDS[:2]}
    assert load(CLEAN, {}).ids.tolist() == [3, 7]


def test_funds_alone_need_no_row_0(load):
    assert load("scenario,month,us\n1,1,0.5\n", {"us": 1}).series["us"].tolist() == [[0], [0.5]]


@pytest.mark.parametrize(
    "header",
    [
        "scenario,month,ust_1y,us,other",
        "Scen,TIME,US Treasury 1 Year Yield - Coupon,Large Cap Price,Large Cap Income",
    ],
)
def test_returns_numbered_from_month_0_are_refused(load, header):
    rows = "1,0,0.04,0.02,0\n1,1,0.04,0.01,0\n2,0,0.04,-0.03,0\n2,1,0.04,0.02,0\n"
    needs = {"ust_1y": 1, "us": 1}
    with pytest.raises(InputError, match="returns of month 0 differ between scenarios"):
        load(f"{header}\n{rows}", needs, step="monthly")
    last_months_return = load(f"{header}\n{rows.replace('-0.03', '0.02')}", needs, step="monthly")
    assert last_months_return.series["us"].tolist() == [[0, 0], [0.01, 0.02]]


def with_column(name, *values):
    return "".join(f"{row},{value}\n" for row, value in zip(CLEAN.split(), [name, *values], strict=True))


@pytest.mark.parametrize("name", ["weight", "Probability", "Scenario Weight"])
def test_scenarios_of_unequal_weight_are_weighted(load, name):
    weighted = load(with_column(name, 0.9, 0.9, 0.9, 0.1, "", ""))
    assert weighted.series["us"].tolist() == RETURNS and sorted(weighted.sample.weights) == [0.1, 0.9]
    assert load(with_column(name, *[0.5] * 6)).sample.weights is None


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("weight", [1, 2, 1, 3, 3, 3], "different numbers in different months"),
        ("weight", [-1, -1, -1, 3, 3, 3], "negative"),
        ("weight", [0.7, "", "", "", "", ""], "has no number"),
        ("weight", ["1/3", "", "", "2/3", "", ""], "1/3"),
        ("count", [1, 1, 1, 2, 2, 2], 'write weight = "count"'),
        ("State Price Deflator", [1] * 6, "taken as risk-neutral"),
    ],
)
def test_a_weight_or_deflator_that_cannot_be_used_is_refused(load, name, values, message):
    with pytest.raises(InputError, match=message):
        load(with_column(name, *values))


def test_a_funds_dividends_are_not_passed_over(load):
    text = with_column("US Dividend", *[0.002] * 6)
    with pytest.raises(InputError, match="us_dividend is not read"):
        load(text)
    assert load(text, series={"us": "us"}).series["us"].tolist() == RETURNS
    assert load(text, series={"us": ["us", "us_dividend"]}).series["us"][1] == pytest.approx([0.032, 0.012])


def test_a_vector_is_a_set_of_factors():
    source = open_scenarios(ScenarioSettings.model_validate(np.array([0.5, 120.0, -3.0])))
    scenarios = source.load({"factor": 0})
    assert (source.series, source.files()) == (("factor",), [])
    assert (scenarios.ids.tolist(), scenarios.series["factor"].tolist()) == ([1, 2, 3], [[0.5, 120, -3]])


def test_a_folder_of_parts_in_many_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(cells, "BATCH_CELLS", 1)
    rows = np.random.default_rng(1).permutation(120_000)
    frame = pl.DataFrame({"scenario": rows % 400, "month": rows // 400, "index": rows})
    frame[:110_000].write_parquet(tmp_path / "part1.parquet")
    frame[110_000:].write_csv(tmp_path / "part2.csv")
    source = open_scenarios(ScenarioSettings(path=tmp_path))
    assert np.array_equal(source.load({"index": 299}).series["index"], np.arange(120_000).reshape(300, 400))
    assert source.files() == [str(tmp_path / "part1.parquet"), str(tmp_path / "part2.csv")]

    frame[:1].write_csv(tmp_path / "part3.csv")
    with pytest.raises(InputError, match=r"part3.csv.*duplicate.*1 row: row 2"):
        source.load({})


def test_columns_may_be_mapped(load):
    text = CLEAN.replace("scenario,month,ust_1y,us", "Trial,T,1Y CMT,S&P 500")
    scenarios = load(text, series={"scenario": "Trial", "month": "T", "ust_1y": "1Y CMT", "US": "S&P 500"})
    assert scenarios.series["us"].tolist() == RETURNS
    with pytest.raises(InputError, match=r"scenarios.series.us: set.csv has no column uss; did you mean us"):
        load(CLEAN, series={"us": "uss"})


def test_a_short_file_is_refused_with_the_ways_out(load):
    with pytest.raises(
        InputError, match=r"set.csv ends at month 2.*3 months of us.*extend.*projection_years"
    ):
        load(CLEAN, {"us": 3})


def test_flat_extension_holds_yields_and_lets_funds_earn_them(load):
    scenarios = load(CLEAN, {"us": 8}, extend="flat")
    assert list(scenarios.series) == ["us"]
    assert scenarios.series["us"][:3].tolist() == RETURNS
    assert np.prod(1 + scenarios.series["us"][3:], axis=0) == pytest.approx([0.995, 1.03])  # half a year
    assert "end at month 2 and are extended to month 8" in scenarios.notes[0]
    assert load(CLEAN, {"ust_1y": 4}, extend="flat").series["ust_1y"].tolist() == YIELDS + YIELDS[-1:] * 2
    assert load(CLEAN, extend="flat").notes == ()


def test_extending_a_fund_needs_the_one_year_yield(load):
    with pytest.raises(InputError, match="no ust_1y, which funds earn"):
        load(CLEAN.replace("ust_1y", "ust_2y"), {"us": 3}, extend="flat")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("3,1,0.03,0.03\n", "", r"1 row is missing, in 1 of 2 scenarios \(scenario 3 month 1\)"),
        ("3,2,-0.01,0.04\n", "", "scenario 3 month 2"),
        ("3,0,0.04,\n", "", "scenario 3 month 0"),
        ("3,1,", "7,1,", 'duplicate.*row 6 \\("scenario 7, month 1"\\)'),
        ("0.05", "", "column ust_1y: is blank.*1 row: row 3"),
        ("0.05", "NaN", "column ust_1y: is not a number.*row 3"),
        ("-0.02", "inf", "column us: is not a number.*row 4"),
        ("0.05", "5", 'column ust_1y: looks like a percent.*row 3 \\("5"\\)'),
        ("-0.02", "-2", "column us: is a return below -100%.*row 4"),
        ("-0.02", "104", "column us: is a return above 300%"),
        ("7,1,", "7,0.5,", "column month: is not a whole month"),
        ("7,1,", "7,-1,", "column month: is not a whole month"),
        ("7,1,", "7,1801,", "limit of 1,800"),
        ("7,1,", ",1,", "column scenario: is blank"),
        ("7,1,", "7.5,1,", "column scenario: is not a whole number"),
        ("month", "year", "no column month"),
        ("ust_1y", "ust_10y", "no series ust_1y.*add it"),
        (CLEAN.partition("\n")[2], "", "no rows"),
    ],
)
def test_a_faulty_file_is_refused(load, old, new, message):
    with pytest.raises(InputError, match=f"set.csv.*{message}"):
        load(CLEAN.replace(old, new))


def test_yearly_rows_are_not_taken_for_monthly_ones(load):
    with pytest.raises(InputError, match="22 rows are missing"):
        load("scenario,month,ust_1y\n1,0,0.04\n1,12,0.04\n1,24,0.04\n", {"ust_1y": 2})


def test_a_yield_is_no_fund():
    source = open_scenarios(
        ScenarioSettings(path=pl.DataFrame({"scenario": [1], "month": [0], "ust_1y": [0.0]}))
    )
    with pytest.raises(InputError, match="not a fund"):
        source.load({"ust_1y": 0}, ["ust_1y"])


def test_too_many_scenarios_are_refused():
    with pytest.raises(InputError, match="limit of 100,000"):
        open_scenarios(ScenarioSettings.model_validate(np.ones(100_001))).load({})


@pytest.mark.parametrize(
    "series", [{"us": [1.0, 1.01, 0.98] * 4}, {"us": [0.3, 0.35] * 6}, {"ust_1y": [0.45, 0.5, 0.9]}]
)
def test_factors_and_small_percents_are_refused(series):
    with pytest.raises(InputError, match=r"look like.*percents"):
        load_path(**series)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("ust_1y", [0.2] * 12),
        ("ust_1y", [-0.03] * 12),
        ("ust_1y", [0.04] * 11 + [0.6]),
        ("us", [0, 1.0]),
        ("us", [0, -1.0] + [0.0] * 10),
        ("us", [0] + [1.0, -0.5] * 6),
        ("us", [0] + [-0.5] * 12),
        ("us", [0] + [0.1] * 12),
    ],
)
def test_stresses_are_let_through(name, path):
    assert load_path(**{name: np.array(path)}).series[name][:, 0].tolist() == path
