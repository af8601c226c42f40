"""Features' tables, their columns, and tables by age: what is read, and what is refused."""

import polars as pl
import pytest

import seriatim
from support import one_plan

GLWB = {"start_age": 45, "withdrawal_rates": "income"}
INCOME = {"term_years": 999, "glwb": GLWB}
PAYOUT = {"lapse_rate": None, "payment": 1, "payment_mode": "annual"}
FIXED = {"account_value": 1, "credited_rate": 0.03, "guaranteed_rate": 0.01}


def checked(product, plan, row, **settings):
    settings = {"age_tables": {"income": {45: 0.05}}, "projection_years": 9} | settings
    return seriatim.check(one_plan(product, [row], plan, **settings))


@pytest.mark.parametrize(
    ("plan", "row", "problem"),
    [
        ({}, {"glwb_base": 5.0}, "glwb_base is read only for a plan that writes the table glwb"),
        ({}, {"dynamic_lapse": True}, "dynamic_lapse cannot vary by row"),
        (INCOME, {"glwb": "N"}, "glwb cannot vary by row"),
        (INCOME, {"glwb_bsae": 5.0}, "did you mean glwb_base"),
        (INCOME, {"glwb_base": None}, "is blank"),
        (INCOME, {"glwb_fee": 1.1}, 'percent_columns = ["glwb_fee"]'),
        (INCOME, {"glwb_start_age": 44}, "table income has no rate; it starts at age 45"),
        (INCOME | {"term_years": 30}, {}, "glwb is for life"),
        (INCOME | {"glwb": {"start_age": 45}}, {}, "add the column glwb_withdrawal_rates"),
        (INCOME | {"glwb": GLWB | {"withdrawal_rates": "table"}}, {}, "there is no age table table"),
        (INCOME | {"glwb": GLWB | {"withdrawal_rates": "irc_7702"}}, {}, "holds 2.5, but each of its rates"),
        (INCOME | {"glwb": GLWB | {"fees": 0.01}}, {}, "did you mean glwb.fee"),
        ({"glwb": True}, {}, "write it as a table"),
        ({"glwb.fee": 0.01}, {}, "write it as a table"),
        ({"mortality_table": "income"}, {}, "there is no table income under [mortality_tables]"),
        ({"fund_2": {"name": "us"}}, {}, "add the column fund_2_share or fund_2_value"),
        ({"fund_2": {"name": "us"}}, {"fund_2_value": 1001.0}, "is less than its parts"),
        ({"fund_2": {"name": "us", "share": 0.6}, "fund_3": {"name": "us", "value": 500}}, {}, "its parts"),
        ({"dynamic_lapse": {"slope": 1, "threshold": 1, "floor": 1}}, {"dynamic_lapse_cap": 0.5}, "be below"),
        ({}, {"quota_share": 50}, "write 5% as 0.05"),
    ],
)
def test_a_mistake_in_an_annuitys_features_is_named(plan, row, problem):
    with pytest.raises(seriatim.InputError) as raised:
        checked("variable_annuity", plan, row)
    assert problem in str(raised.value)


@pytest.mark.parametrize(
    ("product", "plan", "row", "problem"),
    [
        ("payout_annuity", PAYOUT | {"certain_years": 6}, {}, "runs past term_years"),
        ("payout_annuity", PAYOUT | {"certain_years": 10, "term_years": 999}, {"issue_age": 115}, "last age"),
        ("fixed_annuity", FIXED | {"crediting": {"spread": 0}}, {}, "crediting.reference_yield is required"),
        (
            "fixed_annuity",
            FIXED | {"crediting": {"spread": 0, "reference_yield": "us"}},
            {},
            "Treasury yield",
        ),
        (
            "fixed_annuity",
            FIXED | {"crediting": {"spread": 0, "reference_yield": "ust_7y"}},
            {},
            "no series ust_7y",
        ),
        ("term", {"npr": {"mortality_table": "cso", "interest": 0.04}}, {}, "there is no table cso"),
        ("term", {"npr": {"mortality_table": "table", "interest": 4.5}}, {}, "write 5% as 0.05"),
        ("term", {}, {"product": "fixed_annuity", "free_shar": 0.1}, "did you mean free_share"),
    ],
)
def test_a_mistake_in_another_products_is_named(product, plan, row, problem):
    with pytest.raises(seriatim.InputError) as raised:
        checked(product, plan, row)
    assert problem in str(raised.value)


@pytest.mark.parametrize("product", ["term", "variable_annuity"])
def test_ordinary_columns_are_not_taken_for_the_keys_of_features_or_of_other_products(product):
    names = [
        "glwb",
        "npr",
        "ratchet",
        "fund_2",
        "withdrawals",
        "payments",
        "credit_rate",
        "paid_up_date",
        "shadow",
    ]
    row = dict.fromkeys([*names, "policy_charges", "payment_method", "reinsurer"], "x") | {"product": product}
    assert f"did not read: {', '.join(names)}" in repr(checked(product, {}, row))


def test_a_members_column_can_be_mapped_coded_and_in_percent():
    def digest(row, **settings):
        return seriatim.value(
            one_plan(
                "variable_annuity",
                [row],
                INCOME,
                age_tables={"income": {45: 0.05}},
                projection_years=9,
                **settings,
            )
        ).digest

    theirs = {
        "columns": {"glwb_base": "Benefit Base"},
        "percent_columns": ["glwb_fee"],
        "codes": {"glwb_mode": {"A": "annual"}},
    }
    clean = digest({"glwb_base": 1500.0, "glwb_fee": 0.011, "glwb_mode": "annual"})
    assert digest({"Benefit Base": 1500.0, "GLWB Fee": 1.1, "glwb_mode": "A"}, **theirs) == clean
    assert digest({"glwb_fee": 0.011, "glwb_mode": "annual"}) != clean


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("soa:3265", "not as a projection scale"),
        ("soa:3265", "cannot be used as an age table"),
        (2583, "must be an id"),
        ({"sixty": 0.04}, "is not a new whole age"),
        ({60: "4%"}, "must be a number"),
        ({}, "has no rates"),
        (pl.DataFrame({"age": [60, 65], "rate": 0.04}), "has no rate for ages 61"),
        (pl.DataFrame({"age": [60, 61], "q": 0.04}), "rate"),
    ],
)
def test_a_bad_age_table_is_named(source, problem):
    with pytest.raises(seriatim.InputError, match=rf"age_tables\.income: .*{problem}"):
        checked("term", {}, {}, age_tables={"income": source})


def test_editing_a_copy_leaves_the_original_as_it_was():
    plan = {"lapse_rate": [0.1, 0.05], "npr": {"mortality_table": "table", "interest": 0.04}}
    original = one_plan(plan=plan, format={"a.csv": {"decimal": ","}})
    copy = original.replace(new_business=True)
    copy.plans["plan"]["npr"]["interest"] = 0.01
    copy.plans["plan"]["lapse_rate"][0] = 0.9
    copy.format.files.clear()
    copy.inforce[0, "issue_age"] = 70
    assert original.plans["plan"]["npr"]["interest"] == 0.04
    assert original.plans["plan"]["lapse_rate"] == [0.1, 0.05]
    assert (list(original.format.files), original.inforce["issue_age"][0]) == (["a.csv"], 40)
