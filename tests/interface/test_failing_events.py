"""Where Python would raise, the kernel stops, for any row of the block and only for the rows that meet it."""

import math

import numpy as np
import pytest

import seriatim
from interface.snippets import ROWS, checked_rows, event_of, valuation_of
from seriatim import InputError, InsuredPolicy, Product
from seriatim.projection import own_products
from seriatim_kernels.ir.interpreter import explain_failure
from support import one_plan, scenario_frame


def check_face(policy, month, state):
    if policy.face_amount == 1717:
        raise ValueError(f"a face amount of {policy.face_amount} was never sold")


def pay(policy, month, state):
    is_large = math.log(policy.face_amount - month.series("x")) > 7
    state.expenses = state.policies * (2 if is_large else 1)


def pay_at_maturity(policy, month, state):
    state.maturity_benefits = state.policies * (1 / (policy.face_amount - 1234) > 0)


def valued(faces, x=(0, 0)):
    product = Product(
        name="own",
        standard="pv",
        policy=InsuredPolicy,
        opening=[check_face],
        monthly=[pay],
        maturity=[pay_at_maturity],
    )
    plan = {"lapse_rate": None, "premium": None, "term_years": 1}
    scenarios = scenario_frame(12, ust_1y=0, x=[[each] for each in x])
    rows = [{"face_amount": float(face)} for face in faces]
    return seriatim.value(one_plan(product, rows, plan, scenarios=scenarios), progress=False)


@pytest.fixture
def unsampled(monkeypatch):
    """No row is tried before the run, so it is the kernel that must notice."""
    monkeypatch.setattr(own_products, "compare_with_python", lambda *_: None)


def test_rows_that_meet_no_exception_are_valued():
    assert valued([1000, 2000]).stochastic_reserve == 11 * (1 + 2) + 1


@pytest.mark.parametrize(
    ("face", "x", "message"),
    [
        (
            1717,
            0,
            "P2 in month 0, check_face of product own: ValueError: a face amount of 1717 was never sold",
        ),
        (500, 600, "P2 in month 0, pay of product own: ValueError: math domain error"),
        (1234, 0, "P2 in month 11, pay_at_maturity of product own: ZeroDivisionError"),
    ],
)
def test_the_kernel_names_the_policy_the_event_and_the_line(unsampled, face, x, message):
    with pytest.raises(InputError, match=rf"{message}.*\n  test_failing_events.py, line \d+"):
        valued([1000, face, 2000], (0, x))


def test_one_row_of_a_large_block_is_found():
    with pytest.raises(InputError, match=r"P418 .* never sold"):
        valued(range(1300, 3300))


def test_check_finds_the_row_with_the_greatest_input():
    event = event_of("assert face < 1e6, 'above the retention'\npaid = 1")
    rows = [ROWS[0] | {"face_amount": 2e6 if row == 70 else 1000.0 + row} for row in range(1, 100)]
    with pytest.raises(InputError, match=r"P70 in month 0 on scenario \d, .*above the retention"):
        seriatim.check(valuation_of(event, rows))


@pytest.mark.parametrize(
    ("snippet", "message"),
    [
        ("face % month.index > 5", "ZeroDivisionError"),
        ("x**-1 > 5", "ZeroDivisionError"),
        ("x**0.5 > 0.1", "no fractional power"),
        ("math.pow(x, year / 2) > 0.1", "math domain error"),
        ("math.sqrt(x) > 0.1", "math domain error"),
        ("min(math.exp(face), 1)", "OverflowError"),
        ("min(10**face, 1)", "OverflowError"),
        ("max(-5, np.log(x)) > -6", "not a number"),
        ("if policy.band == 2:\n    paid = 1", "UnboundLocalError"),
    ],
)
def test_the_formulas_hold_each_way_of_failing(unsampled, snippet, message):
    [(formulas, rows)] = checked_rows(valuation_of(event_of(snippet)))
    assert message in str(explain_failure(formulas, rows, 0, np.arange(2)))
