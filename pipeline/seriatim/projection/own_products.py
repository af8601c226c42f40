"""The last check before a run, which tries users' own products on a sample of the real rows.

Each event runs as ordinary Python beside its recorded formulas, on the most extreme rows and scenarios.
"""

from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from seriatim.errors import InputError
from seriatim.inputs.block import Block, check_block
from seriatim.inputs.inforce.extract import typed_batches
from seriatim.inputs.inforce.policies import Policies
from seriatim.inputs.inforce.tasks import IN_THIS_THREAD, Runner
from seriatim.inputs.valuation import Valuation
from seriatim.projection.model import Model, naming_the_policy
from seriatim_kernels.ir.measures import conflicting_measures
from seriatim_kernels.ir.plain_python import compare_with_python
from seriatim_kernels.ir.rows import Rows

SAMPLE_ROWS = 8  # The products share this many rows.
FIRST_MONTHS = 26  # Each of those rows is compared for this many months, which include two anniversaries.
LONGEST_MONTHS = 600  # The products' longest rows share this many months.


def checked_block(valuation: Valuation, scratch: Path, runner: Runner = IN_THIS_THREAD) -> Block:
    """Return the block once its inputs have passed every check."""
    block = check_block(valuation, scratch, runner)
    if names := conflicting_measures(block.basis.products):
        raise InputError(
            f"Two products declare {', '.join(names)} with different directions or roles, or only one "
            "as a cash flow. Declare them alike, or rename one."
        )
    recordings = block.registry.recordings
    own = {product for _, product in block.stats.plans if recordings[product].has_own_events}
    model = Model.of(block.basis, block.rates, block.scenarios)
    for policies in _first_rows_of(own, block, model):
        rows = model.contract_rows(policies)
        scenarios = _extreme_scenarios(rows)
        lengths = np.broadcast_to(rows.cover["stop_month"] - rows.cover["first_month"], rows.count)
        trials = [(int(lengths.argmax()), max(LONGEST_MONTHS // len(own), FIRST_MONTHS))]
        trials += [(row, FIRST_MONTHS) for row in _extreme_rows(rows, max(SAMPLE_ROWS // len(own), 1))]
        for position, (row, months) in enumerate(trials):
            scenario = scenarios[position % len(scenarios)]
            with naming_the_policy(policies, f" on scenario {block.scenarios.ids[scenario]}"):
                compare_with_python(recordings[policies.product], rows, row, scenario, months)
    return block


def _first_rows_of(products: Collection[int], block: Block, model: Model) -> Iterator[Policies]:
    """Yield each product's rows in the first batch that has any, and read no further than that."""
    wanted = set(products)
    for batch in typed_batches(block.extracts) if wanted else ():
        for policies in model.groups(batch):
            if policies.product in wanted:
                wanted.remove(policies.product)
                yield policies
        if not wanted:
            return


def _extreme_rows(rows: Rows, count: int) -> list[int]:
    """Return the rows that hold the least or the greatest of the most columns, repeated if there are few."""
    columns = [np.nan_to_num(column) for column in (*rows.cover.values(), *rows.inputs) if column.ndim]
    extremes = [int(pick(column)) for column in columns for pick in (np.argmin, np.argmax)] or [0]
    ranked = sorted(set(extremes), key=lambda row: (-extremes.count(row), row))
    return (ranked if len(ranked) > 2 else 3 * ranked)[:count]


def _extreme_scenarios(rows: Rows) -> list[int]:
    """Return the scenarios on which each series starts lowest and highest."""
    starts = [np.nansum(series[: FIRST_MONTHS + 1], axis=0) for series in rows.series]
    return list(dict.fromkeys(int(pick(start)) for start in starts for pick in (np.argmin, np.argmax))) or [0]
