import numpy as np
import pytest

import seriatim
from quick_mode import annuity_block
from seriatim.analysis.results import cash_value
from seriatim.analysis.sampling import draw
from support import run_command, small_demo


def test_draws_are_unbiased_and_know_their_own_variance():
    random = np.random.default_rng(1)
    sizes = random.lognormal(0, 1.5, 5_000)
    order = random.normal(size=5_000)
    figures = sizes * (order + random.normal(0.5, 0.5, 5_000))
    draws = [draw(sizes, order, 200, random) for _ in range(1_000)]
    errors = np.array([each.weights @ figures[each.rows] for each in draws]) - figures.sum()
    margins = 1.96 * np.sqrt([each.variance(figures[each.rows]) for each in draws])
    assert abs(errors.mean()) < 3 * errors.std() / 1_000**0.5
    assert 0.925 < np.mean(abs(errors) <= margins) < 0.975


def test_estimates_scatter_round_the_full_run_as_their_intervals_say(tmp_path):
    block = annuity_block(tmp_path, policies=3_000, scenarios=40)
    block = block.replace(plans={"annuity": block.plans["annuity"] | {"account_fee": 0.002}})
    full = seriatim.value(block, progress=False)
    estimates = [seriatim.estimate(block, 300, seed, progress=False) for seed in range(12)]
    errors = np.array([each.estimated_reserve for each in estimates]) - full.stochastic_reserve
    standard_errors = np.array([each.high - each.low for each in estimates]) / 3.92
    assert 0.5 < np.sqrt(np.mean((errors / standard_errors) ** 2)) < 1.7
    assert estimates[0].cash_value == pytest.approx(cash_value(full, "variable_annuity"), rel=1e-12)
    assert np.sqrt(np.mean(errors**2)) < 0.08 * (full.stochastic_reserve - estimates[0].cash_value)
    assert seriatim.estimate(block, 300, 0, workers=1).table.equals(estimates[0].table)


def test_a_small_block_is_taken_whole_but_is_still_no_run(run, block, tmp_path):
    estimate = seriatim.estimate(block, progress=False)
    assert estimate.low == estimate.high == pytest.approx(run.stochastic_reserve, rel=1e-12)
    assert "ESTIMATE" in repr(estimate) and "ESTIMATE" in estimate._repr_html_()
    assert not hasattr(estimate, "stochastic_reserve")
    with pytest.raises(seriatim.InputError, match="needs a full run"):
        seriatim.report(estimate, tmp_path / "report.html")


def test_every_row_is_checked_though_few_are_projected(block):
    with pytest.raises(seriatim.RejectedRows):
        seriatim.estimate(block.replace(inforce=block.inforce.with_columns(face_amount=-1)))
    with pytest.raises(seriatim.InputError, match="at least 200"):
        seriatim.estimate(block, sample=0.1)


def test_the_command_says_estimate_and_writes_nothing(tmp_path):
    valuation = small_demo(tmp_path, scale=0.001)
    before = set(tmp_path.rglob("*"))
    done = run_command("estimate", valuation, "--sample", 200, cwd=tmp_path)
    assert done.stdout.startswith("ESTIMATE, not a valuation")
    assert set(tmp_path.rglob("*")) == before
