from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seriatim.io.cells import Kind, Reader
from seriatim.io.headers import column_name, near_miss

DAY = date(2015, 3, 31)


def typed(kind, values, dtype=None, **conventions):
    """The values read, with "?" for each that is reported as unreadable."""
    raw = pl.DataFrame({"_row": range(len(values)), "x": pl.Series(values, dtype=dtype)})
    reader = Reader("f", {"x": kind}, **conventions)
    table = reader.typed(raw)
    faulty = set(reader.unreadable(raw, table, None)["row"])
    return ["?" if row in faulty else value for row, value in table.rows()]


def check(kind, cases, **conventions):
    assert dict(zip(cases, typed(kind, list(cases), **conventions), strict=True)) == cases


def test_numbers():
    good = {"$250,000.00": 250000, "5.1%": 0.051, "5 %": 0.05, "(1,234.50)": -1234.5, "-$5": -5, "12-": -12}
    good |= {"\u22123": -3, "1e-3": 0.001, ".5": 0.5, "1 000": 1000, " $-  ": 0, " ": None, None: None}
    bad = [
        "NaN",
        "inf",
        "1e999",
        "N/A",
        "#REF!",
        "-",
        "1,5",
        "0,051",
        "1.2.3",
        "5%%",
        "--5",
        "(-5)",
        "$",
        "5k",
    ]
    check(Kind.NUMBER, good | dict.fromkeys(bad, "?"))
    check(Kind.NUMBER, {"0,051": 0.051, "1.234,5 €": 1234.5, "5,1%": 0.051, "0.051": "?"}, decimal=",")


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.decimals(0, 1000, places=14), min_size=20, max_size=50))
def test_every_spelling_gives_the_nearest_float(numbers):
    nearest = [float(number) for number in numbers]
    assert typed(Kind.NUMBER, [f"{number * 100:f}%" for number in numbers]) == nearest
    assert typed(Kind.NUMBER, [f"{number:f}".replace(".", ",") for number in numbers], decimal=",") == nearest


def test_typed_numbers():
    assert typed(Kind.NUMBER, [0.051, float("nan"), None], pl.Float32) == [0.051, "?", None]
    assert typed(Kind.NUMBER, [Decimal("0.051")], pl.Decimal(38, 20)) == [0.051]
    assert typed(Kind.NUMBER, ["5%"], pl.Categorical) == [0.05]
    for wrong in (True, DAY, [1.0]):
        assert typed(Kind.NUMBER, [wrong]) == ["?"]


def test_dates():
    good = ["2015-03-31", "2015/3/31", "20150331", "31MAR2015", "31-Mar-2015", "March 31st, 2015", "42094"]
    good += [
        "Tue, 31 March 2015",
        "3/31/2015",
        "3/31/2015 12:00:00 AM",
        "2015-03-31T00:00:00Z",
        "2015-Mar-31",
    ]
    bad = ["2015-02-30", "31/3/2015", "2015", "20178", "Mar 2015", "15-03-31", "0001-01-01", "0", "3/31/15"]
    check(Kind.DATE, dict.fromkeys(good, DAY) | dict.fromkeys(bad, "?"), date_order="month-first")
    check(Kind.DATE, {"31MAR15": DAY, "1 Sept 50": date(1950, 9, 1)}, two_digit_years_from=1950)


def test_typed_dates():
    for value in (20150331, 20150331.0, 42094, 42094.0, datetime(2015, 3, 31), DAY):
        assert typed(Kind.DATE, [value]) == [DAY]
    in_utc = [datetime(2015, 3, 31, tzinfo=UTC), datetime(2015, 3, 30, 23, tzinfo=UTC)]
    assert typed(Kind.DATE, in_utc) == [DAY, "?"]


def test_timestamps():
    moment = datetime(2015, 3, 31, 16, 30)
    same = ["2015-03-31 16:30", "3/31/2015 4:30 PM", "2015-03-31T11:30:00-05:00", "2015-03-31T22:00+0530"]
    same += ["31MAR2015:16:30:00", "42094.6875", "2015-03-31T13:00:00.000-03:30"]
    others = {"2015-03-31 12:05 am": datetime(2015, 3, 31, 0, 5), "2015-03-31": datetime(2015, 3, 31)}
    check(Kind.TIMESTAMP, dict.fromkeys(same, moment) | others | {"2015-03-31 25:00": "?", "16:30": "?"})
    eastern = pl.Series([datetime(2015, 3, 31, 12, 30)]).dt.replace_time_zone("America/New_York")
    assert typed(Kind.TIMESTAMP, eastern) == typed(Kind.TIMESTAMP, [moment]) == [moment]


def test_text_and_flags():
    check(Kind.TEXT, {" 007\xa0": "007", "NA": "NA", "1E5": "1E5", "": None, "#N/A": "?"})
    assert typed(Kind.TEXT, [7.0, 70.0, 7.5, 1e17]) == ["7", "70", "7.5", "?"]
    assert typed(Kind.TEXT, [7]) == typed(Kind.TEXT, [Decimal("7.00")]) == ["7"]
    check(Kind.FLAG, {"TRUE": True, "y": True, "No": False, "0": False, "": None, "maybe": "?"})
    assert typed(Kind.FLAG, [1.0, 0.0, 2.0]) == [True, False, "?"]


@pytest.mark.parametrize("header", ["Policy ID", "PolicyID", " policy-id ", "POLICY\nID", "policyId"])
def test_column_names(header):
    assert column_name(header) == "policy_id"


def test_near_misses():
    slips = {
        "lapse_rte": "lapse_rate",
        "lapse_raet": "lapse_rate",
        "lapse_pct": "lapse_rate",
        "face_amt": "face_amount",
        "polcy_count": "policy_count",
        "policy_no": "policy_id",
        "mortality_multipler": "mortality_multiplier",
        "mort_mult": "mortality_multiplier",
        "gmbd": "gmdb",
    }
    known = [*slips.values(), "issue_date", "issue_age", "plan", "fund", "premium", "premium_mode"]
    known += ["valuation_date"]
    assert {name: near_miss(name, known) for name in slips} == slips
    others = ["issue_state", "policy_form", "plan_code", "agent_id", "sex", "premium_tax", "fund2", "gmwb"]
    others += ["lapse_date", "issue_year", "premium_code", "policy_amount", "face_amount", "valuation_age"]
    assert [name for name in others if near_miss(name, known)] == []
    assert near_miss("ust_1m", ["ust_1y"]) is near_miss("ust_2y", ["ust_1y"]) is None
    assert near_miss("face_amt", known, keep=["Face Amt"]) is None
