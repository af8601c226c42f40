"""What a lapse table of 2,000 combinations costs, against one list for the whole block.

Term has its policies in a kernel's lanes, and the variable annuity has its scenarios there.

python benchmarks/assumption_tables.py term --policies 2000000
python benchmarks/assumption_tables.py annuity --policies 100000 --scenarios 1000
"""

import argparse
import itertools
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import polars as pl

import seriatim
from seriatim.examples.synthetic import annuity_policies, term_policies

LABELS = {
    "risk": ["super preferred", "preferred", "select", "standard", "rated"],
    "channel": ["agent", "bank", "broker", "direct"],
    "face_amount": ["<100k", "100k to under 250k", "250k to under 500k", "500k to under 1M", "1M+"],
    "issue_age": ["0-27", *(f"{age}-{age + 2}" for age in range(28, 82, 3)), "82+"],
}
BY_YEAR = {"1": 0.09, "2": 0.07, "3": 0.06, "4": 0.05, "5": 0.04, "6+": 0.03}


def blocks(folder: Path, product: str, policies: int, scenarios: int) -> dict[str, seriatim.Valuation]:
    """Return one of the demo's plans on the same in-force, with a list and with a table."""
    demo, random = seriatim.Valuation.read(seriatim.write_demo(folder, scale=0)), np.random.default_rng(1)
    inforce = (term_policies if product == "term" else annuity_policies)(policies, random)
    if product == "term":  # Level term is the quickest to project, so a table's cost shows most in it.
        inforce = inforce.drop("term_years").rename({"post_level_level_years": "term_years"})
    classes = {name: random.choice(LABELS[name], policies) for name in ("risk", "channel")}
    inforce.with_columns(**classes).write_parquet(demo.inforce, row_group_size=50_000)

    grid = pl.DataFrame(list(itertools.product(*LABELS.values())), list(LABELS), orient="row")
    scale = random.uniform(0.5, 1.5, len(grid))
    grid = grid.with_columns(pl.Series(year, rate * scale).round(4) for year, rate in BY_YEAR.items())
    grid.write_csv(folder / "lapse.csv")
    table = {"file": folder / "lapse.csv", "by": [*LABELS, "policy_year"]}

    plan = {key: value for key, value in demo.plans[product].items() if key not in ("npr", "post_level")}
    block = demo.replace(
        scenarios=demo.scenarios.model_copy(update={"count": scenarios}),
        segments=None,
        deterministic_scenarios=None,
    )
    listed = block.replace(plans={product: plan | {"lapse_rate": list(BY_YEAR.values())}})
    kept = {name: name for name in classes}  # A derived column that is kept is read and hashed, as a key is.
    return {
        "one list": listed,
        "one list, reading the same columns": listed.replace(derived=kept, keep_columns=list(kept)),
        f"{len(grid):,} combinations": block.replace(plans={product: plan | {"lapse_rate": table}}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("product", choices=["term", "annuity"])
    parser.add_argument("--policies", type=int, default=1_000_000)
    parser.add_argument("--scenarios", type=int, default=1_000)
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()

    wall, cpu = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        valuations = blocks(Path(folder), given.product, given.policies, given.scenarios)
        for _ in range(given.repeats + 1):  # The first round compiles the kernels.
            for name, valuation in valuations.items():
                started, used = time.perf_counter(), time.process_time()
                seriatim.value(valuation, progress=False)
                wall[name].append(time.perf_counter() - started)
                cpu[name].append(time.process_time() - used)

    print(f"{given.policies:,} {given.product} policies, {given.scenarios:,} scenarios")
    for clock, times in ("elapsed", wall), ("CPU", cpu):
        best = {name: min(each[1:]) for name, each in times.items()}
        *plain, keyed = best.values()
        figures = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in best.items())
        extra = " and ".join(f"{keyed / each - 1:+.1%}" for each in plain)
        print(f"Least {clock} time of {given.repeats}: {figures} ({extra})")


if __name__ == "__main__":
    main()
