"""In a file of several products, control totals tie out, and only a blank that means none is allowed."""

import pytest

import seriatim
from support import one_plan

COVER = {"mortality_table": "table", "term_years": 999}
INCOME = {"start_age": 70, "withdrawal_rates": "income"}
PLANS = {
    "term": COVER | {"product": "term", "term_years": 5, "lapse_rate": 0, "premium_mode": "monthly"},
    "income": COVER | {"product": "variable_annuity", "lapse_rate": 0, "fund": "us", "glwb": INCOME},
    "payout": COVER | {"product": "payout_annuity", "payment_mode": "monthly"},
}
ROWS = [
    {"plan": "term", "policy_count": 2, "premium": 30, "quota_share": 0.25},
    {"plan": "income", "policy_count": 3, "account_value": 700},
    {"plan": "payout", "policy_count": 5, "payment": 11, "face_amount": None},
]
TOTALS = {"rows": 3, "policies": 10, "face_amount": 5000, "account_value": 2100, "premium": 60}
TOTALS |= {"annuity_payment": 55, "benefit_base": 3000, "ceded_amount": 500}


def several_products(rows, **settings):
    tables = {"income": {60: 0.04}}
    return one_plan(rows=rows, plans=PLANS, age_tables=tables, projection_years=5, **settings)


def test_rows_add_the_same_amounts_whether_they_are_valued_or_left_out():
    rows = [row | {"status": status} for status in "AD" for row in ROWS]
    checked = seriatim.check(several_products(rows, where="status = 'A'"))
    assert checked.control_totals.drop("plan").sum().row(0, named=True) == checked.left_out == TOTALS
    assert "ceded amount" in repr(checked)
    assert "ceded amount" not in repr(seriatim.check(one_plan()))


@pytest.mark.parametrize(
    ("row", "column", "others"),
    [
        (0, "premium", 0),
        (1, "policy_count", 1),
        (1, "gmdb", True),
        (1, "glwb_base", 1),
        (2, "certain_years", 1),
    ],
)
def test_a_blank_never_drops_a_required_amount_a_count_or_a_guarantee(row, column, others):
    rows = [each | {column: None if position == row else others} for position, each in enumerate(ROWS)]
    with pytest.raises(seriatim.InputError, match=f"column {column}: is blank.*row {row + 1}"):
        seriatim.check(several_products(rows))


def test_a_blank_that_means_none_is_disclosed_and_needs_another_product():
    assert "quota_share = 0 where blank" in " ".join(
        " ".join(seriatim.check(several_products(ROWS)).notes).split()
    )
    with pytest.raises(seriatim.InputError, match="quota_share: is blank"):
        seriatim.check(one_plan(rows=[{"quota_share": 0.5}, {"quota_share": None}]))


@pytest.mark.parametrize("label", ["Total", "Grand total:", None])
def test_a_row_of_totals_that_where_drops_is_not_counted(label):
    total = {"policy_id": label, "issue_date": None, "face_amount": 2000}
    checked = seriatim.check(one_plan(rows=[{"status": "A"}, {"status": "D"}, total], where="status = 'A'"))
    assert (checked.left_out["rows"], checked.left_out["face_amount"]) == (1, 1000)
