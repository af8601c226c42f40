"""VM-21's standard projection, against calculated values and a separate model of the Manual's text."""

import re
from dataclasses import replace
from datetime import date
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

import seriatim
from filed import prescribed_oracle as oracle
from products.test_projection_code import HARMLESS, is_within, modules_used_by
from seriatim import InputError, Valuation
from seriatim.analysis.shocks import shock_rows
from seriatim.inputs.block import check_block, defaults_used
from seriatim.inputs.inforce import cohorts
from seriatim.inputs.inforce.extract import typed_batches
from seriatim.inputs.inforce.policies import policies_by_product
from seriatim.inputs.standard_projection import prescribed_rates
from seriatim.products import life, variable_annuity
from seriatim.projection.ageing import Ageing, path_of
from seriatim.projection.model import PROJECTION_CODE
from seriatim.projection.prescribed import prescribed_totals
from seriatim.projection.totals import PRESCRIBED, floats_of
from seriatim.standards.standard_projection import Comparison, shares_of_amount
from seriatim_kernels.assets.accounts import CashAccount
from seriatim_kernels.reserves.cte import Sample
from seriatim_kernels.reserves.prescribed import YEARS, Gapv, cohort_weights, gapv_mortality
from seriatim_kernels.reserves.scenario_reserves import Liabilities, scenario_reserves
from support import ON, flat_table, scenario_frame

MONTHS, SCENARIOS, TEN_YEAR = 732, 10, 0.04
RETURNS = np.random.default_rng(3).normal(
    np.linspace(-0.004, 0.007, SCENARIOS)[:, None], 0.03, (10, MONTHS + 1)
)
YIELDS = np.linspace(0.02, 0.04, MONTHS + 1)
CHARGES, BONUS = [0.06, 0.04, 0.02, 0], [0.05] * 10 + [0]

COMMON = {"product": "variable_annuity", "mortality_table": "own", "fund": "us", "lapse_rate": 0.2}
COMMON |= {"maintenance_expense": 10, "expense_inflation": 0, "fund_expense": 0, "account_fee": 0.012}
COMMON |= {"mortality_margin": False, "improvement": False, "surrender_charge": CHARGES}
COMMON |= {"premium": 100, "premium_mode": "monthly"}  # The prescribed basis takes no deposits.
PLANS = {
    "income": COMMON
    | {
        "segment": "income",
        "glwb": {"start_age": 70, "withdrawal_rates": "payout", "bonus": BONUS, "fee": 0.01},
        "cohort_1": {"start_age": 999, "share": 0.9},
        "ratchet": {"to_age": 80},
        "fixed_account": {"share": 0.1, "credited_rate": 0.02, "guaranteed_rate": 0.02},
    },
    "savings": COMMON
    | {
        "segment": "savings",
        "rollup": {"to_age": 85, "rate": 0.05, "fee": 0.01, "adjustment": "dollar_for_dollar"},
        "partial_withdrawals": {"rate": 0.08},
    },
}
STANDARD = {"sex": "m", "qualified": False, "account": 80e3, "face": 100e3, "gmdb": False, "gmab": False}
STANDARD |= {"base": 0.0, "locked_rate": 0.0, "ratchet": 0.0, "rollup": 0.0, "automatic": 0, "term": 999}
STANDARD |= {"administered": True, "charges": CHARGES, "earliest": 60, "bonus": BONUS, "rider_fee": 0.01}
STANDARD |= {
    "account_fee": 0.012,
    "payout": lambda age: 0.04 if age < 65 else 0.05,
    "ceded": 0.1,
    "rmd_age": 75,
}


def contract(plan, issue_age, duration, **terms):
    fixed = {
        "plan": plan,
        "issue_age": issue_age,
        "duration": duration,
        "fixed_share": 0.1 * (plan == "income"),
    }
    return SimpleNamespace(**STANDARD | fixed | terms)


CONTRACTS = {
    "waiting": contract("income", 62, 29, base=120e3, qualified=True, ratchet=105e3, ceded=0.25),
    "young": contract("income", 58, 13, base=110e3),
    "early": contract("income", 58, 25, base=110e3, sex="f", earliest=62),
    "drawing": contract("income", 60, 121, base=100e3, locked_rate=0.05, account=60e3, gmdb=True),
    "elected": contract("income", 70, 77, base=100e3, locked_rate=0.06, automatic=1, account=20e3),
    "spent": contract("income", 70, 200, base=100e3, locked_rate=0.05, account=0.0, sex="f"),
    "no rider": contract("income", 70, 10, ratchet=90e3, term=999),
    "rollup": contract("savings", 70, 14, rollup=120e3, gmdb=True, term=25, sex="f", account=30e3),
    "maturity": contract("savings", 45, 5, gmab=True, term=10, charges=[0], ceded=0.5),
    "level": contract("savings", 66, 40, gmdb=True, term=20, automatic=0.08, administered=False),
    "plain": contract("savings", 50, 1, term=15, account=100e3),
    "empty": contract("savings", 50, 50, term=15, account=0.0),
}


def row_of(name, c):
    year, month = divmod(12 * 2027 - c.duration, 12)
    return {
        **{
            "policy_id": name,
            "plan": c.plan,
            "issue_date": date(year, month + 1, 1),
            "issue_age": c.issue_age,
        },
        **{"face_amount": c.face, "account_value": c.account, "term_years": c.term, "quota_share": c.ceded},
        **{"sex": c.sex.upper(), "tax_qualified": c.qualified, "gmdb": c.gmdb, "gmab": c.gmab},
        **{"glwb_base": c.base, "glwb_locked_rate": c.locked_rate},
        **{"ratchet_base": c.ratchet, "rollup_base": c.rollup},
        **{"automatic_withdrawals": bool(c.automatic), "administered": c.administered},
        "earliest_withdrawal_age": None if c.earliest == 60 else c.earliest,
        "surrender_charge": None if c.charges == CHARGES else c.charges[0],
    }


def block(changes=None, **columns):
    return Valuation(
        valuation_date=ON,
        inforce=pl.DataFrame([row_of(*each) for each in CONTRACTS.items()]).with_columns(**columns),
        scenarios=scenario_frame(MONTHS, ust_1y=YIELDS, ust_10y=TEN_YEAR, us=RETURNS),
        mortality_tables={"own": flat_table(0.05)},
        age_tables={"payout": {58: 0, 60: 0.04, 65: 0.05}},
        plans=PLANS,
        segments={name: {"standard_projection": True} for name in PLANS},
    ).replace(changes)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return seriatim.value(block(), tmp_path_factory.mktemp("run"), progress=False)


@pytest.fixture(scope="module")
def expected():
    """The oracle's cash flows and separate accounts for each contract, by month and scenario."""
    found = {name: np.zeros((2, MONTHS + 1, SCENARIOS)) for name in CONTRACTS}
    for name, c in CONTRACTS.items():
        for age, weight in (oracle.cohorts(c) if c.base and not c.locked_rate else {0: 1}).items():
            for scenario, returns in enumerate(RETURNS.tolist()):
                months = np.array(list(oracle.project(c, age, returns, TEN_YEAR)))
                found[name][:, : len(months), scenario] += weight * months.T
    return found


def total(expected, segment, gross=False):
    own = {name: c for name, c in CONTRACTS.items() if c.plan == segment}
    return sum(expected[name] * (1 if gross else 1 - c.ceded) for name, c in own.items())


def cte(values, level=0.7):
    size, worst = round((1 - level) * len(values), 9), sorted(values, reverse=True)
    return (sum(worst[: int(size)]) + size % 1 * worst[int(size)]) / size


@pytest.mark.parametrize("segment", PLANS)
def test_cash_flows_match_the_oracle(run, expected, segment):
    flows = floats_of(run.record.totals_by_basis[PRESCRIBED], segment, "net_cashflow", MONTHS + 1)
    np.testing.assert_allclose(flows, total(expected, segment)[0], atol=1e-6)


@pytest.mark.parametrize("gross", [False, True])
def test_the_prescribed_amount_matches_the_oracle(run, expected, gross):
    amount = 0
    for segment in PLANS:
        flows, accounts = total(expected, segment, gross)
        own = [c for c in CONTRACTS.values() if c.plan == segment]
        floor = sum(
            c.account * (1 - oracle.in_year(c.charges, c.duration // 12)) * (1 if gross else 1 - c.ceded)
            for c in own
        )
        reserves = [oracle.scenario_reserve(flows[:, i], accounts[:, i], YIELDS) for i in range(SCENARIOS)]
        amount += cte([max(each, floor) for each in reserves])
    summary = run.summary()["gross"] if gross else run.summary()
    assert summary["prescribed_projection_amount"] == pytest.approx(amount, rel=1e-10)
    additional, figures = summary["additional_standard_projection_amount"], run.gross if gross else run.filed
    buffer = sum(each.standard_projection_buffer for each in figures.segments.values())
    assert additional == pytest.approx(amount - summary["stochastic_reserve"] - buffer)
    assert summary["aggregate_reserve"] >= summary["stochastic_reserve"] + additional - 1e-6 > 0


@pytest.mark.filterwarnings("error")
def test_solved_assets_give_about_the_reserve_that_starting_from_that_reserve_gives(run):
    solved = run.with_assets(borrowing_spread=0.01)
    given = solved
    for name, figures in solved.filed.segments.items():
        general = figures.aggregate_reserve - solved.segments[name].separate_account
        given = given.with_assets(name, starting_assets=general)
    assert given.filed.aggregate_reserve > 1.02 * given.stochastic_reserve  # The collar admits these assets.
    assert given.filed.aggregate_reserve == pytest.approx(solved.filed.aggregate_reserve, rel=0.005)
    with pytest.raises(InputError, match="within the collar"):
        given.with_assets(name, starting_assets=general + 0.1 * figures.aggregate_reserve)


def test_rolled_rows_keep_their_balances_and_take_the_later_date(run):
    model = run.record.model
    [rows] = (each.filter(policy_id="drawing") for each in typed_batches(run.record.extracts(None)))
    used = range(len(model.basis.products))
    rolled = Ageing.of(model.basis, model.rates, path_of(run.record.scenarios, 1), 15, used).later
    fresh = replace(rolled, basis=replace(rolled.basis, products=model.basis.products))
    carried = rows.with_columns(rolled_months=15.0, carried_guarantee=5000.0, before_roll_face_amount=1e5)
    found, wanted = (
        floats_of(prescribed_totals(*each)[PRESCRIBED], "income", "net_cashflow", MONTHS)
        for each in ((rolled, carried), (fresh, rows.with_columns(pl.col("face_amount") + 5000)))
    )
    np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_an_edit_to_any_code_of_the_second_basis_invalidates_checkpoints(run):
    [rows], model = typed_batches(run.record.extracts(None)), run.record.model
    used = modules_used_by(lambda: prescribed_totals(model, rows))
    assert "seriatim_kernels.reserves.prescribed" in used
    assert {module for module in used if not is_within(module, (*PROJECTION_CODE, *HARMLESS))} == set()


def test_a_trace_shows_the_prescribed_values(run):
    first = seriatim.trace(run, "drawing", 1, basis="prescribed").row(0, named=True)
    assert first["expenses"] * 12 / 0.9 + 0.0007 * 40e3 == pytest.approx(201.2087, abs=5e-5)  # 10% is ceded.
    assert first["mortality_rate"] == pytest.approx(0.010110 * (1 - 0.015), abs=5e-7)  # 2027, not 2026
    assert first["guaranteed_withdrawals"] == pytest.approx(0.9 * 0.9 * 5000 / 12)
    assert first["income_gapv"] == pytest.approx(63_630.05, abs=0.005)
    assert first["death_gapv"] == pytest.approx(51_053.80 * (1 - 375 / 60e3), abs=0.005)
    assert first["annual_surrender_rate"] == pytest.approx(0.027)
    with pytest.raises(InputError, match="company or prescribed"):
        seriatim.trace(run, "drawing", 1, basis="standard")


def test_the_run_is_stored_and_verifies(run):
    assert seriatim.open_run(run.record.folder.location).summary() == run.summary()
    assert seriatim.verify(run.record.folder.location, progress=False).digest == run.digest


def test_cohort_weights_are_the_calculated_ones():
    rates, ages = prescribed_rates(), 55.0 + YEARS
    basic, scale = (
        rates[f"age_tables.vm21.{name}_m"][np.minimum(55 + YEARS, 120), -1] for name in ("iam", "g2")
    )
    mortality, payout = gapv_mortality(basic, scale), np.where(ages < 65, 0.04, 0.05)
    weights = cohort_weights(
        mortality, ages, payout, 0.05 * (YEARS < 10), ages > 0, np.array(True), np.array(73)
    )
    by_age = dict(enumerate(weights[:, 0], 55))
    calculated = {55: 0.029113, 60: 0.055516, 65: 0.239252, 66: 0.044386, 73: 0.051590}
    assert {age: by_age[age] for age in calculated} == pytest.approx(calculated, abs=5e-7)
    left = 1 - weights[:9].sum()
    assert (by_age[65] / left, (1 - weights.sum()) / left) == pytest.approx((0.373577, 0.078072), abs=5e-7)
    assert 100e3 * Gapv(mortality, 0.04).death_benefit()[15, 0] == pytest.approx(51_053.80, abs=0.005)


def test_the_buffer_is_on_unfloored_reserves():
    def reserves(amounts):
        liabilities = Liabilities(-amounts[None], np.zeros((2, 1)), np.array([96.0]))
        flat = np.zeros((12, 20))
        return scenario_reserves("vm21", liabilities, CashAccount.at(flat, 0, 0), flat, None, 0, Sample())

    company = np.arange(81.0, 101)
    assert Comparison.of(reserves(company), reserves(company + 3)) == pytest.approx(
        (100.5, 0.5, 2.3333), abs=5e-5
    )


def test_segments_offset_each_other_before_the_floor():
    assert shares_of_amount({"a": 30, "b": 10, "c": -20}) == {"a": 15, "b": 5, "c": 0}
    assert shares_of_amount({"a": 30, "b": -40}) == {"a": 0, "b": 0}


def test_sampled_cohorts_are_near_every_age_for_any_chunks(run, monkeypatch):
    monkeypatch.setattr(cohorts, "FEWEST_PATHS", 0)
    monkeypatch.setattr(cohorts, "FEWEST_DRAWS", 30)
    shuffled = block().replace(inforce=block().inforce.reverse())
    one, other = (
        seriatim.value(block(), progress=False),
        seriatim.value(shuffled, chunk_rows=6, chunk_scenarios=5, progress=False),
    )
    assert one.digest == other.digest
    sampled, exact = (each.summary()["prescribed_projection_amount"] for each in (one, run))
    assert 0 < abs(sampled / exact - 1) < 2e-3
    kept = seriatim.value(block({"plans.income.withdrawal_cohorts": "every_age"}), progress=False)
    assert kept.summary()["prescribed_projection_amount"] == exact


def test_its_keys_and_columns_are_idle_unless_it_is_asked_for():
    changes = {"segments": {}, "plans.income.sex": "m", "plans.income.tax_qualified": True}
    seriatim.check(block(changes, sex=pl.lit("H"), tax_qualified=pl.lit("IRA")))


def test_where_may_leave_out_every_segment_that_asks_for_it():
    rows = pl.DataFrame({"policy_id": ["A", "B"], "plan": ["savings", "factor"], "issue_date": ON})
    valuation = block({"segments.income": None}).replace(
        inforce=rows.with_columns(face_amount=100e3),
        where="plan = 'factor'",
        plans={"savings": PLANS["savings"], "factor": {"product": "factor", "lapse_rate": 0}},
        scenarios=scenario_frame(12, factor=0.5, us=0),
    )
    assert seriatim.value(valuation).stochastic_reserve == pytest.approx(50e3)


def lapse_by_age(policy, month, state):
    state.lapse_rate = 0.01 if month.age > 70 else 0.02


def charge_flat_fee(policy, month, state):
    state.account = max(state.account - 2, 0)


def enhance_death_benefit(policy, month, state):
    state.death_benefits *= 1.4


def test_a_variation_of_assumptions_and_fees_has_the_prescribed_basis():
    product = variable_annuity.replace("lapse_dynamically", with_=lapse_by_age)
    seriatim.check(block({"plans.savings.product": product.replace("charge_fee", with_=charge_flat_fee)}))


@pytest.mark.parametrize(
    ("event", "with_", "message"),
    [
        ("pay_death_benefit", enhance_death_benefit, "mine does without pay_death_benefit"),
        ("lapse", [enhance_death_benefit, life.lapse], "sets state.death_benefits in enhance_"),
        ("lapse", [life.lapse, charge_flat_fee], "sets state.account in charge_flat_fee"),
    ],
)
def test_a_variation_of_the_benefits_is_refused(event, with_, message):
    product = variable_annuity.replace(event, with_=with_, name="mine")
    with pytest.raises(InputError, match=f"{message}.*give additional_standard_projection_amount"):
        seriatim.check(block({"plans.savings.product": product}))


def test_all_that_it_lacks_is_listed():
    changes = {
        "segments.savings.additional_standard_projection_amount": 0,
        "scenarios": scenario_frame(MONTHS, ust_1y=0.03, us=0),
        "mortality_tables.own": flat_table(0.05, range(101)),
    }
    columns = {"sex": pl.Series(["H"] + [None] * 11), "tax_qualified": pl.lit(None, bool), "rmd_age": 70.5}
    with pytest.raises(InputError) as refusal:
        seriatim.check(block(changes, **columns, automatic_withdrawals=True))
    problems = ["cannot stand beside", "ust_10y", "runs to age 110 or more", "codes.sex", "from 70 to 80"]
    problems += ["sex.*is required for the standard", "tax_qualified.*is required", "rate that was elected"]
    assert [each for each in problems if not re.search(each, str(refusal.value))] == []


def test_an_earlier_age_needs_its_withdrawal_rates():
    with pytest.raises(InputError, match="table payout has no rate"):
        seriatim.check(block(earliest_withdrawal_age=50, issue_age=51))


def by(*keys, rows):
    frame = pl.DataFrame(rows, [*keys, "withdrawal_rates"], orient="row")
    return {"file": frame, "by": list(keys), "column": "withdrawal_rates"}


def test_an_income_may_begin_where_its_rates_do(tmp_path):
    """Each plan has a man who was 51 at issue, and a woman who was 58."""
    cases = [
        ("from_55", 53, [53, 53]),
        ("from_55", 150, [55, 58]),
        ("level", 70, [51, 58]),
        ("broken", 70, [60, 60]),
        (by("sex", "attained_age", rows=[("m", "56+", 0.04), ("f", "61+", 0.04)]), 70, [56, 61]),
        (by("policy_year", rows=[("1-5", 0.0), ("6+", 0.04)]), 70, [56, 63]),
        (by("attained_age", rows=[("60-120", 0.04)]), 150, [60, 60]),
    ]
    tables = {"from_55": {55: 0.04}, "level": {0: 0.04}, "broken": {0: 0, 55: 0.03, 57: 0, 60: 0.04}}
    plans = {
        f"p{at}": PLANS["income"] | {"glwb": {"start_age": age, "withdrawal_rates": rates}}
        for at, (rates, age, _) in enumerate(cases)
    }
    rows = [
        row_of(plan + sex, contract(plan, age, 120, sex=sex, base=1e5))
        for plan in plans
        for sex, age in [("m", 51), ("f", 58)]
    ]
    valuation = block({"segments.savings": None}).replace(
        plans=plans,
        age_tables=tables,
        inforce=pl.DataFrame(rows).drop("earliest_withdrawal_age", "rollup_base"),
    )
    checked = check_block(valuation, tmp_path)
    [cells] = typed_batches(checked.extracts)
    [policies] = policies_by_product(cells, checked.basis, checked.rates)
    earliest = cohorts.with_earliest_age(policies).numbers["glwb.start_age"]
    assert earliest.reshape(-1, 2).tolist() == [ages for *_, ages in cases]
    assert defaults_used(checked)["plans.p0"]["earliest_withdrawal_age"] == "from glwb.withdrawal_rates"


def test_rates_by_the_companys_start_age_are_refused():
    with pytest.raises(InputError, match="has its own ages; give it by attained_age"):
        seriatim.check(block({"plans.income.glwb.withdrawal_rates": by("glwb_start_age", rows=[(70, 0.05)])}))


def test_no_income_begins_at_a_rate_of_zero_even_after_a_shock(run):
    [rows] = (each.filter(policy_id="young") for each in typed_batches(run.record.extracts(None)))

    def flows(model, rows):
        return floats_of(prescribed_totals(model, rows)[PRESCRIBED], "income", "net_cashflow", MONTHS)

    model, earlier = run.record.model, rows.with_columns(earliest_withdrawal_age=58.0)
    np.testing.assert_allclose(flows(model, earlier), flows(model, rows), atol=1e-6)
    shocked = shock_rows(model, rows, [seriatim.Shock("glwb.withdrawal_rates", plus=1e-12)])
    np.testing.assert_allclose(flows(*shocked), flows(model, rows), atol=1e-3)


def test_a_shock_reaches_a_run_that_has_it(run):
    shocks = {"CTE50": seriatim.Shock("cte_level", to=0.5)}
    assert seriatim.sensitivities(run, shocks, progress=False).table["change"].item() < 0
