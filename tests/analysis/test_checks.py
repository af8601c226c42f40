import math
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import seriatim
from seriatim.analysis import checks
from support import run_command


def stability_index(prior, current, prior_weights=1.0, current_weights=1.0):
    return checks.stability_index(
        pl.LazyFrame({"value": prior, "weight": prior_weights}),
        pl.LazyFrame({"value": current, "weight": current_weights}),
    )


def test_the_index_by_hand():
    halves, quarters = pl.Series(["a", "b"]), pl.Series(["A", "a", "a", "b"])
    assert stability_index(halves, quarters) == pytest.approx(0.25 * math.log(3))
    assert stability_index(halves, halves, 1, pl.Series([3, 1])) == pytest.approx(0.25 * math.log(3))
    assert stability_index(pl.Series([1.0, None]), pl.Series([1.0, None, None, None])) == pytest.approx(
        0.25 * math.log(3)
    )
    # The top decile doubles, at the expense of the bottom one's half and the next one's.
    moved = pl.Series([*range(5, 15), *range(20, 100), *[99] * 10])
    assert stability_index(pl.Series(range(100)), moved) == pytest.approx(0.2 * math.log(2))


def test_deciles_are_exact_among_values_that_lie_close_together():
    then, now = -1e6 + np.arange(100) * 1e-3, -1e6 + np.r_[5:15, 20:100, [99] * 10] * 1e-3
    assert stability_index(then, now) == pytest.approx(0.2 * math.log(2))


@pytest.mark.parametrize("now", [0.5, 2.0])
def test_a_constant_that_moves_either_way_shows(now):
    assert stability_index(pl.Series([1.0] * 20), pl.Series([now] * 20)) > 10


def test_a_sound_run_passes_and_a_spoilt_one_fails(run):
    assert seriatim.run_checks(run).passed
    spoilt = {
        name: replace(segment, scenario_reserves=np.r_[bad, segment.scenario_reserves[2:]])
        for (name, segment), bad in zip(run.segments.items(), [(np.nan, -1), (5e5, 6e5)], strict=True)
    }
    assert seriatim.run_checks(replace(run, segments=spoilt)).failures.select(
        "check", "of", "value"
    ).rows() == [
        ("scenario reserves missing or not finite", "term", 1),
        ("scenario reserves below zero", "term", 1),
        ("scenario reserves below the cash value", "variable_annuity", 1),
    ]


@pytest.fixture(scope="module")
def in_cents(block, tmp_path_factory):
    """An extract whose term face amounts came in the wrong unit."""
    face = pl.col("face_amount") * pl.when(plan="T").then(100).otherwise(1)
    folder = tmp_path_factory.mktemp("cents")
    return seriatim.value(block.replace(inforce=block.inforce.with_columns(face)), folder, progress=False)


@pytest.mark.parametrize(
    ("limits", "failing"),
    [
        ({}, []),
        ({"max_fall": 0}, []),
        ({"max_rise": 0.1}, ["term", "(all)"]),
        ({"max_psi": 0.25}, ["face_amount"]),
        ({"max_reserve_psi": 0.25}, ["term"]),
    ],
)
def test_only_the_users_limits_are_judged(run, in_cents, limits, failing):
    assert seriatim.compare(in_cents, run, **limits).failures["of"].to_list() == failing


def test_a_segment_that_has_gone_is_a_fall(run, block):
    less = seriatim.value(block.replace(inforce=block.inforce.filter(plan="A")), progress=False)
    assert seriatim.compare(less, run, max_fall=0.5).failures.select("of", "value").rows() == [("term", -1)]


@pytest.mark.parametrize(
    ("limit", "status"), [("--max-fall=0.1", 0), ("--max-rise=0.1", 1), ("--max-rise=10", 2)]
)
def test_exit_status(run, in_cents, limit, status):
    done = run_command("compare", in_cents.record.folder, "--prior", run.record.folder, limit)
    assert done.returncode == status
    assert "Traceback" not in done.stderr


def test_columns_that_move_by_nature_are_not_judged(run, block):
    rows = block.inforce.with_columns(
        pl.col("account_value") * 0.5, premiums_paid_to=pl.when(plan="T").then(pl.date(2027, 1, 10))
    )
    compared = seriatim.compare(seriatim.value(block.replace(inforce=rows)), run, max_psi=0)
    judged = set(compared.table.filter(check="PSI of the in-force")["of"])
    assert compared.passed and judged == {
        "plan",
        "issue_date",
        "issue_age",
        "face_amount",
        "fund",
        "lapse_rate",
    }
