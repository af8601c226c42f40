"""Made-up values in the layouts of the Academy and of the NAIC's GOES."""

import numpy as np
import pytest

from seriatim.errors import InputError
from seriatim.inputs.scenarios import ScenarioSettings, open_scenarios

RETURNS = np.random.default_rng(2).normal(0.006, 0.045, (12, 13)) * (np.arange(13) > 0)
YIELDS = np.linspace(0.02, 0.05, 12 * 13).reshape(12, 13)
FACTORS = {"monthly": 1 + RETURNS, "cumulative": np.cumprod(1 + RETURNS, axis=1)}


@pytest.fixture
def academy(tmp_path):
    def academy(files, **settings):
        for name, values in files.items():
            np.savetxt(tmp_path / f"{name}.csv", values, delimiter=",")
        return open_scenarios(ScenarioSettings(path=tmp_path, **settings))

    return academy


@pytest.mark.parametrize("fund_values", FACTORS)
def test_an_academy_folder(academy, fund_values):
    files = {"UST_1y": YIELDS, "INT": FACTORS[fund_values], "UST": YIELDS}
    source = academy(files, fund_values=fund_values, step="monthly", series={"world": "INT.csv"})
    assert set(source.series) == {"ust_1y", "int", "intl", "world"}
    assert len(source.files()) == 2
    scenarios = source.load({"ust_1y": 5, "intl": 12, "world": 3}, ["intl", "world"])
    assert scenarios.ids.tolist() == source.load({}).ids.tolist() == list(range(1, 13))
    assert np.array_equal(scenarios.series["ust_1y"], YIELDS.T[:6])
    np.testing.assert_allclose(scenarios.series["intl"], RETURNS.T, atol=1e-14)
    np.testing.assert_allclose(scenarios.series["world"], RETURNS.T[:4], atol=1e-14)
    assert all(path.flags.c_contiguous for path in scenarios.series.values())


def test_annual_steps_are_spread_over_their_months_and_then_extended(academy):
    files = {"UST_1y": [[0.02, 0.032, 0.08]], "US": [[1, 1.1, 0.99]]}
    source = academy(files, fund_values="cumulative", step="annual", extend="flat")
    scenarios = source.load({"ust_1y": 30, "us": 30}, ["us"])
    assert scenarios.series["ust_1y"][[0, 1, 12, 18, 24, 30], 0] == pytest.approx(
        [0.02, 0.021, 0.032, 0.056, 0.08, 0.08]
    )
    wealth = np.cumprod(1 + scenarios.series["us"][:, 0])
    assert wealth[[6, 12, 24, 30]] == pytest.approx([1.1**0.5, 1.1, 0.99, 0.99 * 1.04])
    assert "12 months at a time" in scenarios.notes[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "set fund_values"),
        ({"fund_values": "cumulative"}, "set step"),
        ({"fund_values": "monthly", "step": "annual"}, "cannot go with"),
        ({"fund_values": "monthly", "series": {"us": "USA.csv"}}, "did you mean us"),
    ],
)
def test_what_the_files_do_not_say_is_asked_for(academy, settings, message):
    with pytest.raises(InputError, match=message):
        academy({"US": FACTORS["monthly"]}, **settings)


@pytest.mark.parametrize(("truth", "claim"), [("monthly", "cumulative"), ("cumulative", "monthly")])
def test_the_wrong_kind_of_factor_is_noticed_even_for_a_smooth_fund(academy, truth, claim):
    source = academy({"US": FACTORS[truth], "MONEY": np.ones((12, 13))}, fund_values=claim, step="monthly")
    with pytest.raises(InputError, match=f"US.csv: these factors look {truth}"):
        source.load({"money": 2}, ["money"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"UST_1y": YIELDS[:-1]}, "differ in rows or columns.*UST_1y.csv has 11 by 13"),
        ({"UST_1y": YIELDS[:, :-1]}, "differ in rows or columns"),
        ({"UST_1y": YIELDS * 100}, "UST_1y.csv.*percent"),
        ({"US": RETURNS}, "US.csv.*is not 1"),
        ({"US": np.vstack([np.arange(13), FACTORS["monthly"]])}, "remove any header or ids.*row 1"),
        ({"US": np.where(YIELDS[4, 6] == YIELDS, np.nan, 1)}, "US.csv.*column_7: is not a number.*row 5"),
    ],
)
def test_a_faulty_academy_folder_is_refused(academy, files, message):
    source = academy({"UST_1y": YIELDS, "US": FACTORS["monthly"]} | files, fund_values="monthly")
    with pytest.raises(InputError, match=message):
        source.load({"ust_1y": 11, "us": 12}, ["us"])


@pytest.fixture
def goes(tmp_path):
    def goes(last_time, **settings):
        header = (
            "Scen,TIME,US Treasury 1 Year Yield - Spot,US Treasury 3 Month Yield - Coupon,"
            "US Treasury 1 Year Yield - Coupon,Money Market Price ,Money Market Income\n"
        )
        rows = (f"{s},{t},0.011,0.02,-0.00{s},0.0625,0.03125\n" for s in (1, 2) for t in range(last_time + 1))
        (tmp_path / "goes.csv").write_text(header + "".join(rows))
        return open_scenarios(ScenarioSettings(path=tmp_path / "goes.csv", **settings))

    return goes


def test_goes_gives_par_yields_and_total_returns(goes):
    source = goes(360)
    assert source.series == ("ust_3m", "ust_1y", "money_market", "money")
    scenarios = source.load({"ust_1y": 0, "money": 1}, ["money"])
    assert scenarios.series["ust_1y"].tolist() == [[-0.001, -0.002]]
    assert scenarios.series["money"].tolist() == [[0, 0], [0.09375, 0.09375]]
    assert "unconfirmed" in scenarios.notes[0]


def test_the_goes_mapping_can_be_overridden(goes):
    source = goes(360, series={"ust_1y": "US Treasury 1 Year Yield - Spot", "money": ["Money Market Price"]})
    series = source.load({"ust_1y": 0, "money": 1}, ["money"]).series
    assert (series["ust_1y"][0, 0], series["money"][1, 0]) == (0.011, 0.0625)


def test_a_goes_time_that_could_count_years_is_not_taken_for_months(goes):
    with pytest.raises(InputError, match="TIME ends at 100, so it could count years or months"):
        goes(100).load({"ust_1y": 12})
    with pytest.raises(InputError, match="give monthly rows"):
        goes(100, step="annual")
    assert goes(100, step="monthly").load({"ust_1y": 12}).series["ust_1y"].shape == (13, 2)
