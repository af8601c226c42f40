import numpy as np
import pytest

import lifelib_models as models
import seriatim


def assert_agree(ours, theirs):
    theirs = np.asarray(theirs, float)
    ours = np.pad(np.asarray(ours), (0, len(theirs) - len(ours)))
    assert np.abs(ours - theirs).max() <= 1e-11 * np.abs(theirs).max()


def test_term_gives_basic_terms_cash_flows_and_its_published_present_value():
    projection = models.read_projection("basiclife/BasicTerm_ME")
    run = seriatim.value(models.basic_term(projection), detail=True)

    ours, theirs = run.cashflows, projection.result_cf()
    names = {"premiums": "Premiums", "death_benefits": "Claims", "expenses": "Expenses"}
    for measure, column in (names | {"commissions": "Commissions", "net_cashflow": "Net Cashflow"}).items():
        assert_agree(ours[measure], theirs[column])
    assert -run.stochastic_reserve == pytest.approx(215_146_132.07, abs=0.005)


def test_variable_life_gives_cash_values_cash_flows():
    projection = models.read_projection("savings/CashValue_ME")
    # Funded, since lifelib lets an account go negative, and ours lapses.
    projection.model_point_table = projection.model_point_table.assign(
        premium_pp=[500_000, 500_000, 3000, 4000], duration_mth=[0, 30, 7, 100], av_pp_init=[0, 4e5, 2e4, 3e5]
    )
    points = projection.model_point().assign(policy_term=projection.policy_term())
    months = projection.max_proj_len()
    charges = projection.surr_charge_table
    plans = {
        point.spec_id: {
            "product": "variable_life",
            "mortality_table": "sample",
            "fund": "fund",
            "premium_mode": {"SINGLE": "single", "LEVEL": "monthly"}[point.premium_type],
            "premium_load": point.load_prem_rate,
            "surrender_charge": list(charges[point.surr_charge_id]) if point.has_surr_charge else 0,
            "account_fee": 0.01,
            "coi_multiplier": 1.1,
            "lapse_rate": [0.1, 0.08, 0.06, 0.04, 0.02],
            "commission_rate": 0.05,
            "acquisition_expense": 5000,
            "maintenance_expense": 500,
            "expense_inflation": 0.01,
        }
        for point in points.itertuples()
    }
    valuation = seriatim.Valuation(
        valuation_date=models.ON,
        new_business=True,
        inforce=models.inforce(
            points,
            plan=list(points["spec_id"]),
            premium=points["premium_pp"],
            account_value=points["av_pp_init"],
        ),
        scenarios={
            "path": models.scenarios(np.array([[projection.inv_return_mth(t) for t in range(months)]])),
            "extend": "flat",
        },
        mortality_tables={"sample": models.mortality_table(projection)},
        plans=plans,
    )
    ours = seriatim.value(valuation, detail=True).cashflows

    for measure, formula in formulas(projection).items():
        assert_agree(ours[measure], [formula(t).sum() for t in range(months)])


def test_variable_annuity_with_dynamic_lapse_gives_lifelibs_cash_flows_on_every_scenario():
    projection = models.annuity_projection(policies=4, scenario_count=5)
    ours = seriatim.value(models.annuity(projection), detail=True).cashflows

    for measure, formula in formulas(projection).items():
        theirs = [formula(t).groupby(level="scen_id").sum() for t in range(121)]
        assert_agree(ours[measure], np.transpose(theirs).ravel())


def formulas(projection):
    return {
        "policies": lambda t: projection.pols_if_at(t, "BEF_DECR"),
        "premiums": projection.premiums,
        "death_benefits": lambda t: projection.claims(t, "DEATH"),
        "surrender_benefits": lambda t: projection.claims(t, "LAPSE"),
        "maturity_benefits": lambda t: projection.claims(t, "MATURITY"),
        "expenses": projection.expenses,
        "commissions": projection.commissions,
        "net_cashflow": projection.net_cf,
        "separate_account": lambda t: projection.av_at(t, "BEF_MAT"),
    }
