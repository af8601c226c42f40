"""VM-20's net premium reserve of universal life with a secondary guarantee (section 3.B.5)."""

import math
from datetime import date
from functools import cache

import numpy as np
import pytest

import seriatim
from filed.blocks import issued, term, unprojected
from seriatim.standards.net_premiums import net_premium_reserves, net_premium_schedule
from seriatim_kernels.ir import interpreter
from seriatim_kernels.products.universal_life import take_charges, universal_life
from seriatim_kernels.reserves.secondary_guarantee import (
    Contract,
    Position,
    Terms,
    primary_reserve,
    secondary_reserve,
)
from support import scenario_frame

FACE, AGE, YEARS = 100_000, 65, 35
NPR = {"mortality_table": "cso", "interest": 0.035, "materiality": 1}
PLAN = {
    "product": "universal_life",
    "term_years": YEARS,
    "coi_table": "cso",
    "coi_multiplier": 1.2,
    "premium_load": 0.1,
    "policy_charge": 8,
    "credited_rate": 0.02,
    "guaranteed_rate": 0.02,
    "shadow": {
        "interest": 0.05,
        "coi_multiplier": 0.7,
        "premium_load": 0.08,
        "unit_charge": [0.3, 0.3, 0.1],
        "lapse_rate": 0,
    },
    "npr": NPR,
}


@cache
def cso():
    table = seriatim.load_mortality_table("soa:3291")
    return [table.q(AGE, year + 1) for year in range(YEARS)]


def ulsg(rows, **plan):
    usual = issued(10) | {
        "issue_age": AGE,
        "face_amount": FACE,
        "account_value": 9000.0,
        "shadow_account": 20_000.0,
    }
    return term([usual | row for row in rows], PLAN | plan, scenarios=scenario_frame(900, ust_1y=0.04))


def workings(valuation, folder):
    return {row["guarantee"]: row for row in net_premium_schedule(*unprojected(valuation, folder)).to_dicts()}


def test_an_example_with_annual_funds_that_was_worked_out_apart():
    q = np.append(seriatim.load_mortality_table("soa:3291").rates[55:100, -1], 0)[:, None]
    one, paying = np.ones(1), 1.0 * (q > 0)

    def annual(interest, cost):
        """Monthly terms under which a year takes F to ((F + 0.9P)(1 + interest) - 1000 cost) / (1 - cost)."""
        growth = ((1 + interest) / (1 - cost)) ** (1 / 12)
        charge = 1000 * cost / (1 - cost) / sum(growth**month for month in range(12))
        return Terms(growth**paying, 0 * q, charge / growth, 0.9 * paying)

    contract = Contract(
        1000 * one, 0 * one, paying, 45 * one, 45 * one, annual(0.02, q), annual(0.05, 0.7 * q)
    )
    now = Position(10 * one, 120 * one, 50 * one, 200 * one)
    primary = primary_reserve(contract, now, q, 0.035 * one)
    secondary = secondary_reserve(contract, now, q, 0.045 * one, primary["funding_ratio"], one)
    names = ["gross_premium", "net_premium_ratio", "expense_allowance", "required_fund", "reserve"]
    assert [primary[name][0] for name in names] == pytest.approx(
        [28.1274, 0.750260, 25.3072, 237.4941, 38.0369], abs=5e-5
    )
    expected = [15.5874, 1.057605, 21.7142, 338.2671, 204.7926, 147.1114, 383.0989]
    assert [secondary[name][0] for name in (*names, "level_fund", "benefits")] == pytest.approx(
        expected, abs=5e-5
    )
    assert secondary["lapse_rate"] == pytest.approx(0.007524, abs=5e-7)


def rolled(fund, premium, start, stop, shadow):
    """The fund after each month's charges, by the contract's own words, and the fund at the end."""
    interest, multiple, load = (0.05, 0.7, 0.08) if shadow else (0.02, 1.2, 0.1)
    growth, left = (1 + interest) ** (1 / 12), []
    for month in range(start, stop):
        fund += premium * (1 - load) * (month % 12 == 0)
        fund -= multiple * (1 - (1 - cso()[month // 12]) ** (1 / 12)) * max(FACE / growth - fund, 0)
        fund -= (30 if month < 24 else 10) if shadow else 8
        left.append(fund)
        fund *= growth
    return left, fund


def least(funds_for):
    low, high = 0, 2 * FACE
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if min(funds_for(middle)[0]) >= 0 else (middle, high)
    return high


def by_the_manual(month, fund, shadow_fund, n):
    """Both reserves at the end of a policy month, each sum written out."""
    t, after = month / 12, math.ceil(month / 12)

    def alive(start, stop, i, lapse):
        first = math.floor(start)
        living = math.prod(1 - q for q in cso()[first:stop]) / (1 - (start - first) * cso()[first])
        return living * ((1 - lapse) / (1 + i)) ** (stop - start)

    def annuity(start, years, i, lapse=0):
        return sum(alive(start, year, i, lapse) for year in range(math.ceil(start), years))

    def insurance(start, years, i, lapse=0):
        gone, q, force = start % 1, cso()[int(start)], math.log(1 + i)
        this_year = q / (1 - gone * q) * (1 - (1 + i) ** (gone - 1)) / force if gone else 0
        later = (
            alive(start, y, i, lapse) * cso()[y] * i / force / (1 + i) for y in range(math.ceil(start), years)
        )
        return FACE * (this_year + sum(later))

    def allowance(premium, years, i, lapse):
        share = insurance(0, years, i, lapse) / premium / annuity(0, years, i, lapse)
        c = sum(1 / annuity(w, years, i, lapse) for w in range(1, min(after, 5)))
        yearly = (premium + 0.0025 * FACE) / annuity(0, years, i, lapse) + 0.1 * premium * c
        return share * annuity(t, years, i, lapse) * yearly

    premium = least(lambda premium: rolled(0, premium, 0, 12 * YEARS, False))
    r = fund / least(lambda fund: rolled(fund, premium, month, 12 * YEARS, False))
    net = insurance(0, YEARS, 0.035) / annuity(0, YEARS, 0.035)
    m = insurance(t, YEARS, 0.035) - net * annuity(t, YEARS, 0.035) - allowance(premium, YEARS, 0.035, 0)

    premium = least(lambda premium: rolled(0, premium, 0, 12 * n, True))
    full = least(lambda fund: rolled(fund, 0, month, 12 * n, True))
    share = np.clip((full - shadow_fund) / (full - rolled(0, premium, 0, month, True)[1]), 0, 1)
    single = insurance(t, n, 0.045, 0.01 * share + 0.005 * (1 - share) * r)
    return r * m, min(shadow_fund / full, 1) * single - allowance(premium, n, 0.045, 0.01)


@pytest.mark.parametrize(
    ("issue_date", "month", "fund", "shadow_fund", "n"),
    [
        (date(2057, 1, 1), 120, 9000, 30_000, 35),
        (date(2064, 8, 1), 29, 3000, 2000, 25),
        (date(2066, 10, 1), 3, 900, 80_000, 35),
    ],
)
def test_both_reserves_agree_with_a_search_month_by_month(tmp_path, issue_date, month, fund, shadow_fund, n):
    row = {
        "issue_date": issue_date,
        "account_value": fund,
        "shadow_account": shadow_fund,
        "shadow_to_age": AGE + n,
    }
    found = workings(ulsg([row]), tmp_path)
    reserves = [found[each]["reserve"] for each in ("primary", "secondary")]
    assert reserves == pytest.approx(by_the_manual(month, fund, shadow_fund, n), rel=1e-8)


def test_a_shorter_guarantee_counts_if_it_is_materially_greater(tmp_path):
    by_length = {n: by_the_manual(120, 9000, 20_000, n)[1] for n in (19, 20, 21, 22, 23, 35)}
    best = max(by_length, key=by_length.get)
    gain = (by_length[best] - by_length[35]) / FACE
    assert 19 < best < 23
    for materiality, n in [(0, best), (0.99 * gain, best), (1.01 * gain, 35)]:
        found = workings(ulsg([{}], npr=NPR | {"materiality": materiality}), tmp_path)["secondary"]
        assert (found["years"], found["reserve"]) == pytest.approx((n, by_length[n]))


@pytest.mark.parametrize(
    ("row", "years", "tolerance"),
    [
        ({"death_benefit_option": "B", "flat_extra": 4.0, "flat_extra_years": 5}, 999, 1e-9),
        (
            {"issue_age": 45, "term_years": 55, "guaranteed_rate": 0.01, "credited_rate": 0.01},
            2,
            1e-4,
        ),  # in the corridor
    ],
)
def test_each_level_premium_just_keeps_the_product_itself_in_force(tmp_path, row, years, tolerance):
    found = workings(ulsg([row], npr=NPR | {"premium_years": years}), tmp_path)
    new = row | issued(0) | {"account_value": 0.0, "shadow_account": 0.0, "premium_years": years}
    rows = [new | {"premium": found["primary"]["gross_premium"] * (1 + each * tolerance)} for each in (1, -1)]
    rows += [new | {"premium": found["secondary"]["gross_premium"]}]
    model, frame = unprojected(ulsg(rows).replace(new_business=True), tmp_path)
    [policies] = model.groups(frame)
    more, less, shadow = (
        interpreter.trace(policies.formulas, model.rows(policies.take(np.array([at]))), 0) for at in range(3)
    )
    assert (np.nansum(more["exhausted"]), np.nansum(less["exhausted"]) > 0) == (0, True)
    assert np.nanmin(shadow["shadow_account_at_end"]) == pytest.approx(0, abs=1e-4)


def test_the_reserve_is_the_greatest_of_both_and_the_floors(tmp_path):
    usual = {"shadow_to_age": 100, "surrender_charge": 0.9, "policy_count": 2}
    rows = [
        {},
        {"shadow_to_age": 75},  # The guarantee has just ended.
        {"account_value": 15_000.0, "shadow_account": 0.0, "surrender_charge": 0.0},
        {"account_value": 0.0, "shadow_account": -5.0, "issue_date": date(2056, 11, 17)},
    ]
    model, frame = unprojected(ulsg([usual | row for row in rows]), tmp_path)
    found = net_premium_reserves(model, frame, [])
    primary, secondary = by_the_manual(120, 9000, 20_000, 35)
    expected = [secondary, primary, 15_000, FACE * cso()[10] * 16 / 31 / 12]
    assert (found["net_premium_reserve"] / 2).to_list() == pytest.approx(expected)
    assert found["due_and_deferred_premium"].to_list() == [0] * 4
    alone = [net_premium_reserves(model, frame[at], [])["net_premium_reserve"][0] for at in range(4)]
    assert alone == found["net_premium_reserve"].to_list()


def test_guaranteed_charges_replace_the_current_ones(tmp_path):
    guaranteed = {
        "guaranteed_coi_multiplier": 1.2,
        "guaranteed_premium_load": 0.1,
        "guaranteed_policy_charge": 8,
    }
    current = {"coi_multiplier": 0.8, "premium_load": 0.05, "policy_charge": 5, "credited_rate": 0.05}
    found = workings(ulsg([{}], npr=NPR | guaranteed, **current), tmp_path)
    assert found["primary"]["reserve"] == pytest.approx(by_the_manual(120, 9000, 20_000, 35)[0])


@pytest.mark.parametrize(
    ("keys", "rate"),
    [({"interest": 0.03}, 0.0375), ({"interest": 0.07}, 0.085), ({"secondary_interest": 0.04}, 0.04)],
)
def test_the_secondary_rate_is_raised_from_the_base_rate_unless_it_is_given(tmp_path, keys, rate):
    assert workings(ulsg([{}], npr=NPR | keys), tmp_path)["secondary"]["interest"] == rate


def test_an_account_above_what_is_needed_adds_its_maturity_value(tmp_path):
    valuation = ulsg([{"account_value": 3e5, "issue_date": date(2033, 1, 1)}], npr=NPR | {"premium_years": 1})
    # At 99 the corridor is 100%, so nothing is at risk.
    end = 3e5 * 1.02 - sum(8 * 1.02 ** (month / 12) for month in range(1, 13))
    q = cso()[-1]
    expected = (q * (3e5 + end) / 2 * 0.035 / math.log(1.035) + (1 - q) * end) / 1.035
    assert workings(valuation, tmp_path)["primary"]["reserve"] == pytest.approx(expected)


def charge_nothing(policy, month, state):
    state.charges, state.exhausted = 0, False


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"shadow": None}, "has no shadow account"),
        ({"rider_1": {"face_amount": 1, "premium": 1, "term_years": 5}}, "has riders"),
        ({"product": universal_life.replace(take_charges, with_=charge_nothing)}, "as universal_life does"),
    ],
)
def test_other_contracts_must_give_their_reserves(plan, message):
    with pytest.raises(seriatim.InputError, match=f"{message}.*give its reserve"):
        seriatim.check(ulsg([{}], **plan).replace(keep_columns=["shadow_account"] * ("shadow" in plan)))
