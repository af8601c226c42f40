"""Whether scenarios or policies are in the lanes decides the speed, and never a bit of the result."""

import numpy as np
import polars as pl
import pytest

import seriatim
from products.test_random_blocks import random_block
from seriatim_kernels.backends.cpu import arrangement as bundles
from seriatim_kernels.backends.cpu import kernel
from support import one_plan, scenario_frame, small_demo


@pytest.fixture
def by_policy(monkeypatch):
    """The products whose kernels have had policies in their lanes."""
    names, write_kernel = set(), kernel.write_kernel

    def watched(arrangement, *rest):
        if arrangement.by_policy:
            names.add(arrangement.formulas.name)
        return write_kernel(arrangement, *rest)

    kernel._written.cache_clear()
    monkeypatch.setattr(kernel, "write_kernel", watched)
    return names


def bundle_any_rows(monkeypatch):
    monkeypatch.setattr(bundles, "FEWEST_ROWS", 1)
    monkeypatch.setattr(bundles, "FEWEST_IN_A_VECTOR", 0)


def test_every_product_gives_the_same_digest_with_policies_in_the_lanes(tmp_path, monkeypatch, by_policy):
    valuation = seriatim.Valuation.read(small_demo(tmp_path, scenarios=2))
    issued = pl.col("issue_date").dt.truncate("1y")  # so that rows share their vectors
    valuation = valuation.replace(
        inforce=pl.read_parquet(valuation.inforce)
        .with_columns(issue_date=issued)
        .filter(pl.col("issue_date").dt.year() + pl.col("term_years").fill_null(999) > 2027)
    )
    usual = seriatim.value(valuation)
    assert not by_policy
    bundle_any_rows(monkeypatch)
    assert seriatim.value(valuation).digest == usual.digest
    assert by_policy == {plan["product"] for plan in valuation.plans.values()}


def test_rows_that_start_and_end_apart_give_the_same_detail(monkeypatch, by_policy):
    valuation, _, _ = random_block(1, rows=600)
    usual = seriatim.value(valuation, detail=True)
    bundle_any_rows(monkeypatch)
    assert seriatim.value(valuation, detail=True).cashflows.equals(usual.cashflows)
    assert by_policy == {"term", "variable_life", "variable_annuity"}


def overflowing(policy, month, state):
    state.expenses = state.policies * 1e15 * (policy.face_amount == 1717)


def test_a_large_block_has_policies_in_the_lanes_and_names_the_one_at_fault(by_policy):
    product = seriatim.Product(
        name="overflowing", standard="pv", policy=seriatim.InsuredPolicy, monthly=[overflowing]
    )
    rows = [{"face_amount": float(face)} for face in np.arange(1, 2000)]
    plan = {"lapse_rate": None, "premium": None}
    with pytest.raises(seriatim.RunError, match="policy P1717 of product overflowing"):
        seriatim.value(one_plan(product, rows, plan, scenarios=scenario_frame(60, ust_1y=0)))
    assert by_policy == {"overflowing"}
