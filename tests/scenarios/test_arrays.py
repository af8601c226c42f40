import numpy as np
import polars as pl
import pytest

import seriatim
from seriatim.errors import InputError
from seriatim.inputs.scenarios import ScenarioSettings, generate_scenarios, open_scenarios
from support import one_plan, scenario_frame

RANDOM = np.random.default_rng(1)
YIELDS, RETURNS = 0.03 + RANDOM.normal(0, 0.002, (3, 24)), RANDOM.normal(0, 0.05, (3, 24))
PLAN = {"term_years": 2, "gmab": True, "account_fee": 0.02}


def valuation(scenarios):
    return one_plan("variable_annuity", plan=PLAN, scenarios=scenarios)


def test_arrays_give_the_run_of_the_table_whose_returns_are_a_row_later():
    table = scenario_frame(24, ust_1y=np.c_[YIELDS, np.zeros(3)], us=np.c_[np.zeros(3), RETURNS])
    returns = RETURNS.copy()
    from_arrays = valuation({"arrays": {"ust_1y": YIELDS, "US": returns}})
    returns[:] = 0
    run = seriatim.value(from_arrays)
    assert run.scenario_reserves.equals(seriatim.value(valuation(table)).scenario_reserves)
    assert run.scenario_reserves["reserve"].n_unique() == 3


def test_short_arrays_may_be_extended():
    settings = ScenarioSettings(arrays={"ust_1y": [[0.01, 0.04]], "us": [[0.1, 0.2]]}, extend="flat")
    series = open_scenarios(settings).load({"ust_1y": 3, "us": 3}, funds=["us"]).series
    assert series["ust_1y"].ravel().tolist() == [0.01, 0.04, 0.04, 0.04]
    assert series["us"].ravel() == pytest.approx([0, 0.1, 0.2, 1.02 ** (1 / 6) - 1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"us": RETURNS[:2]}, "ust_1y has 3, us has 2"),
        ({"us": RETURNS[0]}, r"us must be numbers by scenario and projection month.*\(24,\)"),
        ({"ust_1y": YIELDS[:, :23]}, "ust_1y has 23 columns, but the valuation needs 24 months"),
        ({"ust_1y": 100 * YIELDS}, "looks like a percent"),
        ({"us": 1 + RETURNS}, "growth factors"),
        ({"us": np.ma.masked_equal(RETURNS, RETURNS[1, 5])}, r"us\[1, 5\], which is nan, is not a number"),
        ({"us": np.zeros((24, 24)), "ust_1y": 0.03 + np.outer(range(24), range(1, 25)) / 1e5}, "transpose"),
    ],
)
def test_faulty_arrays_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        seriatim.check(valuation({"arrays": {"ust_1y": YIELDS, "us": RETURNS} | changes}))


def test_generated_yields_are_still_illustrative_as_arrays():
    curve = pl.DataFrame({"tenor_years": [1, 20], "yield": [0.04, 0.05]})
    frame = generate_scenarios(curve, count=1, years=2, seed=1)
    arrays = {name: [frame[name].to_numpy()] for name in ("ust_1y", "ust_5y", "ust_20y")}
    assert open_scenarios(ScenarioSettings(arrays=arrays)).load({"ust_1y": 3}).illustrative
