"""Write the sample run of the current format: `python tests/run_folder/write_stored_run.py`.

Users keep runs for years, so a sample is written once, when the format version is raised, and never again.
If a test of a stored run fails, mend the reader or add a migration. The sample uses every kind of file and
every model of the schema.
"""

from pathlib import Path

import fsspec

import seriatim
from seriatim.products import cash_flow, variable_annuity
from seriatim.runs.schema import FORMAT_VERSION
from seriatim_kernels.products.variable_annuity import VariableAnnuityState

SAMPLE = Path(__file__).with_name(f"stored_run_format_{FORMAT_VERSION}")

VALUATION = """
valuation_date = 2026-12-31
inforce = "inforce"
where = "policy_id <> '005'"
policy_reserves = true
scenarios.path = "scenarios.csv"
deterministic_scenarios = { generator = "academy", years = 4, curve = "curve.csv" }
mortality_tables.table = "mortality.csv"

[plans.term]
product = "term"
mortality_table = "table"
mortality_margin = false
term_years = 5
premium_mode = "annual"
lapse_rate = [0.1, 0.05]
maintenance_expense = 40
expense_inflation = 0.02
quota_share = 0.25
npr = { mortality_table = "table", interest = 0.04 }

[plans.annuity]
product = "variable_annuity"
mortality_table = "table"
term_years = 5
lapse_rate = 0.04
fund = "us"
account_fee = 0.02
gmab = true

[segments.term]
spread = 0.01
reserving_category = "term"
stochastic_exclusion = "ratio_test"

[segments.term.bonds]
ladder = [{ years = 5, share = 1, long_term_spread = 0.01 }]
default_cost = 0.002
investment_expense = 0.001
portfolio = "bonds.csv"
"""

HEADER = "policy_id,plan,issue_date,issue_age,face_amount,premium,account_value\n"

FILES = {
    "valuation.toml": VALUATION,
    "inforce/a.csv": HEADER + "001,term,2024-03-31,45,250000,400,\n002,term,2023-07-15,50,100000,300,\n",
    "inforce/b.csv": HEADER + "003,annuity,2023-01-20,52,100000,0,90000\n",
    "inforce/c.csv": HEADER + "004,annuity,2024-11-05,48,50000,0,55000\n005,annuity,2024-11-05,48,1,0,1\n",
    "mortality.csv": "age,q\n" + "".join(f"{age},{(age - 40) / 2000}\n" for age in range(45, 61)),
    "curve.csv": "tenor_years,yield\n"
    + "".join(f"{tenor},0.04\n" for tenor in (0.25, 0.5, 1, 2, 3, 5, 7, 10, 20, 30)),
    "bonds.csv": "book_value,coupon_rate,maturity_date\n1000,0.05,2028-12-31\n",
    "scenarios.csv": "scenario,month,ust_1y,ust_5y,us\n"
    + "".join(
        f"{scenario},{month},{0.04 + month * (scenario - 2) / 5000:.4f},0.04,"
        f"{bool(month) * (scenario - 3) / 200}\n"
        for scenario in range(1, 5)
        for month in range(37)
    ),
}


class LoyalState(VariableAnnuityState):
    bonus: float = cash_flow("paid to those who stay", "out", timing="end", role="survival benefit")


def pay_bonus(policy, month, state):
    if state.account < 0:
        raise ValueError("the account is negative")
    state.bonus = state.policies * state.account * 0.0001


def write_sample(location):
    """Value the sample in memory, where the paths that a run records name no machine, and copy it out."""
    memory = fsspec.filesystem("memory")
    memory.pipe({f"/example/{name}": text.encode() for name, text in FILES.items()})
    try:
        valuation = seriatim.Valuation.read("memory://example/valuation.toml")
        loyal = variable_annuity.replace("keep_if_spent", with_=pay_bonus, state=LoyalState)
        plans = valuation.plans | {"annuity": valuation.plans["annuity"] | {"product": loyal}}
        seriatim.value(valuation.replace(plans=plans), "memory://example/run", detail=True, chunk_rows=2)
        memory.get("/example/run", str(location), recursive=True)
    finally:
        memory.rm("/example", recursive=True)


if __name__ == "__main__":
    if SAMPLE.exists():
        raise SystemExit(f"{SAMPLE} exists. Raise the format version before writing another sample.")
    write_sample(SAMPLE)
