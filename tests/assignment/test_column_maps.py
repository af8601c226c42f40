"""Claims and rosters take the column maps that an in-force does."""

import pytest

import seriatim

FILES = {
    "monday.csv": 'Office,Claim No,State,Reported,Reserve K,Priority\n01,007,CO,2026-09-01,"12.5",High\n',
    "roster/adjusters.csv": "Emp,Open,Max,authority\nA,0,10,10000\nB,5,10,20000\n",
    "roster/licenses.csv": "adjuster_id,state\nA,CO\nB,CO\n",
    "roster/conflicts.csv": "claim_id,adjuster_id\n",
}
SETTINGS = """
[format.claims]
columns = { loss_state = "State", reported_at = "Reported" }

[format.claims.derived]
claim_id = "office || '-' || claim_no"
estimate = "reserve_k * 1000"
severity = "CASE priority WHEN 'High' THEN 3 WHEN 'Low' THEN 1 END"

[format.adjusters.columns]
adjuster_id = "Emp"
open_claims = "Open"
capacity = "Max"
"""


def assigning(folder, settings):
    (folder / "roster").mkdir()
    for name, text in (FILES | {"roster/settings.toml": settings}).items():
        (folder / name).write_text(text)
    paths = [folder / name for name in ("monday.csv", "roster", "ledger.db")]
    return seriatim.assign(*paths, create_ledger=True, on="2026-09-04")


def test_a_derived_estimate_decides_who_has_the_authority(tmp_path):
    assert assigning(tmp_path, SETTINGS).decisions["claim_id", "adjuster_id"].rows() == [("01-007", "B")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("claims.derived", "claim.derived", r"as in \[format.claims.columns\]"),
        ("'High'", "'Top'", "column severity: cannot be derived.*row 2"),
    ],
)
def test_a_map_that_does_not_fit_is_refused(tmp_path, old, new, message):
    with pytest.raises(seriatim.InputError, match=message):
        assigning(tmp_path, SETTINGS.replace(old, new))
