"""Model points stand for their block, and never pass for it."""

import numpy as np
import polars as pl
import pytest

import seriatim
from quick_mode import annuity_block
from seriatim.analysis.results import cash_value
from seriatim_kernels.reserves.calibration import calibrate
from support import one_plan, random_scenarios


def excess(valuation):
    run = seriatim.value(valuation)
    return run.stochastic_reserve - cash_value(run, "variable_annuity")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    block = annuity_block(tmp_path_factory.mktemp("block"), policies=3_000, scenarios=100)
    return block.replace({"plans.annuity.account_fee": 0.004}, keep_columns=["smoker"])


@pytest.fixture(scope="module")
def points(whole):
    return seriatim.compress(whole, rows=400)


def test_raking_matches_totals_with_positive_factors_and_gives_up_those_it_cannot():
    random = np.random.default_rng(1)
    sizes, figures = np.ones(120), random.lognormal(size=(120, 4))
    totals = figures.sum(axis=0) * [1.05, 0.97, 1.1, 1]
    factors = calibrate(figures, sizes, totals, np.ones(4))
    assert factors.min() > 0 and factors @ figures == pytest.approx(totals, rel=1e-9)
    impossible = calibrate(figures, sizes, totals * [1, 1, 1, -1], np.array([1000, 1, 1, 1]))
    assert impossible.min() > 0 and impossible @ figures[:, 0] == pytest.approx(totals[0], rel=1e-3)


def test_points_hold_the_totals_and_the_excess_before_and_after_a_fall(whole, points):
    rows = pl.read_parquet(whole.inforce)
    assert len(points.inforce) <= 400 and points.inforce["policy_count"].min() > 0
    for column in (pl.lit(1.0), pl.col("account_value"), pl.col("face_amount")):
        total = points.inforce.select((column * pl.col("policy_count")).sum()).item()
        assert total == pytest.approx(rows.with_columns(total=column)["total"].sum(), rel=1e-4)
    assert excess(points) == pytest.approx(excess(whole), rel=0.02)
    fall = pl.col("account_value") * 0.8
    fallen = points.replace(inforce=points.inforce.with_columns(fall))
    assert excess(fallen) == pytest.approx(excess(whole.replace(inforce=rows.with_columns(fall))), rel=0.02)


def test_even_a_few_points_hold_the_cash_value(whole):
    small = whole.replace({"scenarios.count": 10}, inforce=pl.read_parquet(whole.inforce).head(300))
    runs = [seriatim.value(each) for each in (small, seriatim.compress(small, rows=6))]
    exact, found = (cash_value(run, "variable_annuity") for run in runs)
    assert found == pytest.approx(exact, rel=1e-3)


def test_a_present_value_is_estimated_without_the_noise_of_its_cash_value(whole):
    """With no fee or guarantee, each policy costs only its expenses, whatever its account."""
    plan = {"product": "variable_annuity", "mortality_table": "iam_m", "lapse_rate": 0, "term_years": 13}
    rows = pl.read_parquet(whole.inforce).head(600).drop("term_years").with_columns(face_amount=1e7)
    valuation = whole.replace(
        {"scenarios.count": 10},
        inforce=rows,
        plans={"annuity": plan | {"maintenance_expense": 100}},
        segments={"variable_annuity": {"standard": "pv"}},
    )
    quick, exact = seriatim.estimate(valuation, sample=200), seriatim.value(valuation).stochastic_reserve
    assert (quick.low, quick.high) == pytest.approx((exact, exact), rel=0.02)


def test_the_fit_is_reported_on_scenarios_that_were_held_out(whole, points):
    fit = seriatim.compression_fit(whole, points)
    assert (fit.by_scenario["scenario"] % 16 == 2).all()
    assert fit.table["equities_fall"].to_list() == [False, True]
    assert 0 < fit.table["mean_error"].abs().max() < 0.05
    assert fit.chart().to_dict()["concat"]


def test_saved_points_are_marked_in_any_valuation(whole, points, tmp_path):
    assert "smoker" in points.inforce.columns
    points.inforce.write_parquet(tmp_path / "points.parquet")
    run = seriatim.value(
        whole.replace(
            inforce=tmp_path / "points.parquet",
            scenarios=random_scenarios(2, 250).with_columns(small="us", balanced="us"),
        )
    )
    assert run.summary()["illustrative"] and "compressed to model points" in repr(run)


def test_a_forecast_compresses_only_the_segments_that_read_scenarios(whole):
    plan = {"product": "term", "mortality_table": "iam_m", "lapse_rate": 0.1}
    rows = pl.read_parquet(whole.inforce).head(900).with_row_index()
    rows = rows.with_columns(plan=pl.when(pl.col("index") < 300).then(pl.lit("term")).otherwise("plan"))
    mixed = whole.replace({"scenarios.count": 20}, inforce=rows, plans=whole.plans | {"term": plan})
    opening, exact = seriatim.forecast(mixed, years=1, scenario=1, rows=200).runs[0], seriatim.value(mixed)
    assert opening.manifest.control_totals["annuity"]["rows"] <= 200
    assert opening.segments["term"].stochastic_reserve == pytest.approx(
        exact.segments["term"].stochastic_reserve
    )
    assert opening.stochastic_reserve == pytest.approx(exact.stochastic_reserve, rel=1e-3)


def test_a_small_block_is_kept_whole_as_its_settings_read_it():
    rows = [{"rate": 100.0, "status": "A"}, {"rate": 5.0, "status": "A"}, {"rate": 5.0, "status": "X"}]
    reading = {"columns": {"lapse_rate": "rate"}, "percent_columns": ["lapse_rate"], "where": "status = 'A'"}
    valuation = one_plan(rows=rows, plan={"maintenance_expense": 12}, **reading)
    points = seriatim.compress(valuation, rows=2)
    assert seriatim.value(points).stochastic_reserve == seriatim.value(valuation).stochastic_reserve
    with pytest.raises(seriatim.InputError, match="at least 2"):
        seriatim.compress(valuation, rows=1)
