"""Write the run that test_stored_run.py opens: `python tests/run_folder/write_stored_run.py`.

Users keep runs for years. If that test fails, mend the reader; write a new run only for a new format version.
"""

import shutil
from pathlib import Path

import fsspec

import seriatim

STORED = Path(__file__).with_name("stored_run")

VALUATION = """
valuation_date = 2026-12-31
inforce = "inforce.csv"
scenarios.path = "scenarios.csv"
mortality_tables.table = "mortality.csv"

[plans.term]
product = "term"
mortality_table = "table"
term_years = 5
premium_mode = "annual"
lapse_rate = [0.1, 0.05]
npr = { mortality_table = "table", interest = 0.04 }

[plans.annuity]
product = "variable_annuity"
mortality_table = "table"
term_years = 5
lapse_rate = 0.04
fund = "us"
account_fee = 0.02
gmab = true
dynamic_lapse = { slope = 1.25, threshold = 1.1, floor = 0.3, cap = 1.8 }

[segments.term]
spread = 0.01
bonds = { ladder = [{ years = 5, share = 1 }], default_cost = 0.002, investment_expense = 0.001 }
"""

INFORCE = """policy_id,plan,issue_date,issue_age,face_amount,premium,account_value
001,term,2024-03-31,45,250000,400,
002,term,2023-07-15,50,100000,300,
003,annuity,2023-01-20,52,100000,0,90000
004,annuity,2024-11-05,48,50000,0,55000
"""

MORTALITY = "age,q\n" + "".join(f"{age},{(age - 40) / 2000}\n" for age in range(45, 61))

SCENARIOS = "scenario,month,ust_1y,ust_5y,us\n" + "".join(
    f"{scenario},{month},{scenario / 100},{(scenario + 1) / 100},{(scenario - 3) / 200}\n"
    for scenario in range(1, 5)
    for month in range(37)
)

if __name__ == "__main__":
    # A run records where its files were, so they are kept in memory, where that names no machine.
    memory = fsspec.filesystem("memory")
    files = {
        "valuation.toml": VALUATION,
        "inforce.csv": INFORCE,
        "mortality.csv": MORTALITY,
        "scenarios.csv": SCENARIOS,
    }
    memory.pipe({f"/example/{name}": text.encode() for name, text in files.items()})
    print(
        seriatim.value("memory://example/valuation.toml", "memory://example/run", detail=True, chunk_rows=2)
    )
    shutil.rmtree(STORED, ignore_errors=True)
    memory.get("/example/run", str(STORED), recursive=True)
