"""Each margin's effect, against a valuation that is written without it."""

import pytest

import seriatim
from reserves.test_hedging import PROGRAMME, block
from seriatim.analysis.margins import find_margins
from seriatim.runtime.executor import Executor
from support import flat_table, one_plan, random_scenarios


def reserves_without(run):
    executor = Executor()
    return dict(
        executor.run(find_margins(executor, run, None)).table.select("margin", "reserve_without").rows()
    )


def test_two_margins_of_one_plan():
    def valued(mortality, hedge):
        index = {"series": "us", "cap": 0.06, "option_budget": 0.03, "hedge_margin": hedge}
        plan = {"account_value": 1000, "surrender_charge": 0.2, "index": index}
        settings = {"mortality_tables": {"table": flat_table(0.05)}, "age_tables": {"margin": {0: mortality}}}
        plan |= {"mortality_margin": {"table": "margin"}}
        return seriatim.value(
            one_plan("indexed_annuity", None, plan, scenarios=random_scenarios(4, 72), **settings)
        )

    cases = {"mortality margin": (0, 0.2), "index hedge margin": (0.5, 0), "all together": (0, 0)}
    expected = {name: valued(*margins).stochastic_reserve for name, margins in cases.items()}
    assert len(set(expected.values())) == 3
    assert reserves_without(valued(0.5, 0.2)) == pytest.approx(expected)


def test_the_error_factor_is_measured_without_projecting(no_projecting):
    half, whole = (seriatim.value(block(PROGRAMME | {"error_factor": each})) for each in (0.5, 1))
    assert half.stochastic_reserve < whole.stochastic_reserve
    # The reserve is a straight line in the factor.
    assert reserves_without(half) == {
        "hedging error factor": pytest.approx(2 * half.stochastic_reserve - whole.stochastic_reserve)
    }
