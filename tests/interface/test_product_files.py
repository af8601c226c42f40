import hashlib

import pytest

import seriatim

VALUATION = """
valuation_date = 2026-12-31
inforce = "inforce.csv"
scenarios = { path = "scenarios.csv" }
mortality_tables = { table = "soa:2581" }

[plans.own]
product = "own.py:charged"
mortality_table = "table"
extra = { fee = { file = "fees.csv" } }
"""
PRODUCT = """\
from seriatim import InsuredPolicy, Product, group, number

class Extra:
    fee: float = number("a month", by_policy_year=True)

class Charged(InsuredPolicy):
    extra: Extra = group(Extra)

def pay(policy, month, state):
    state.expenses = state.policies * 1 * policy.extra.fee

charged = Product(name="charged", standard="pv", policy=Charged, monthly=[pay])
"""


@pytest.fixture
def folder(tmp_path):
    files = {
        "valuation.toml": VALUATION,
        "own.py": PRODUCT,
        "inforce.csv": "policy_id,issue_date,issue_age,term_years,face_amount\n1,2026-12-01,60,1,0\n",
        "scenarios.csv": "scenario,month,ust_1y\n" + "".join(f"1,{month},0\n" for month in range(13)),
        "fees.csv": "policy_year,fee\n1,3\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_a_product_file_is_read_afresh_hashed_and_not_needed_afterwards(folder):
    assert seriatim.value(folder / "valuation.toml").stochastic_reserve == 33
    edited = PRODUCT.replace("1 *", "2 *")  # the same size, within the same second
    (folder / "own.py").write_text(edited)
    run = seriatim.value(folder / "valuation.toml", folder / "run")
    assert run.stochastic_reserve == 66
    hashes = {file["role"]: file["sha256"] for file in run.manifest.inputs}
    assert hashes["product file"] == hashlib.sha256(edited.encode()).hexdigest()
    assert "plans.own.extra.fee" in hashes
    assert "2 * policy.extra.fee" in run.manifest.products["charged + extra"]["source"]
    (folder / "own.py").unlink()
    assert seriatim.trace(seriatim.open_run(folder / "run"), "1", 1)["expenses"][0] == 6


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("own.py", "state):", "state)", r"expected ':'\n.*own.py, line 9\n    def pay"),
        ("own.py", "group(Extra)", "group(Extre)", r"NameError.*\n.*own.py, line 7\n"),
        ("own.py", "extra.fee", "extra.fees", r"did you mean fee\?\n.*own.py, line 10\n    state.expenses"),
        ("own.py", "by_policy_year=True", "same_as='cost'", "same_as='cost', which is not one of its inputs"),
        ("valuation.toml", "extra =", "#", "a table that the plan leaves out is None"),
        ("valuation.toml", ":charged", ":charge", "has no product charge; did you mean charged"),
        ("valuation.toml", ":charged", "", "must be followed by a colon"),
        ("valuation.toml", "own.py", "gone.py", "gone.py"),
    ],
)
def test_a_mistake_points_at_the_users_line(folder, file, old, new, message):
    (folder / file).write_text((folder / file).read_text().replace(old, new))
    with pytest.raises(seriatim.InputError, match=message):
        seriatim.check(folder / "valuation.toml")
