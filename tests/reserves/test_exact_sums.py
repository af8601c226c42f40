from fractions import Fraction

import numpy as np
import polars as pl
import pytest

import seriatim
from support import one_plan


def paying(amounts, factors=(1.0,)):
    inforce = pl.DataFrame({"face_amount": amounts}).with_row_index("policy_id")
    valuation = one_plan("factor", scenarios=np.array(factors))
    return valuation.replace(inforce=inforce.with_columns(issue_date=valuation.valuation_date))


@pytest.mark.parametrize("seed", range(3))
def test_totals_are_the_exact_sum_of_amounts_of_any_size(seed):
    amounts = 10 ** np.random.default_rng(seed).uniform(-3, 11, 5000)
    exact = sum(map(Fraction, amounts))
    reserves = seriatim.value(paying(amounts, [1, -1]), chunk_rows=3000).scenario_reserves["reserve"]
    assert reserves.to_list() == [float(exact), -float(exact)]


def test_a_small_amount_keeps_its_digits():
    assert seriatim.value(paying([1 / 3e4])).stochastic_reserve == pytest.approx(1 / 3e4, rel=1e-10)


def test_an_amount_too_large_to_sum_exactly_fails_and_names_the_policy():
    with pytest.raises(seriatim.RunError, match=r"Chunk 0 .* policy 1 of product factor"):
        seriatim.value(paying([1.0, 1e14], [1, 2]))


def test_a_total_too_large_to_sum_exactly_fails():
    with pytest.raises(seriatim.RunError, match="the most that is summed exactly"):
        seriatim.value(paying(np.full(9000, 1e14)))
