"""Every row's trace on every scenario, without the cost of a run."""

import tempfile
from pathlib import Path

import numpy as np

from seriatim.inputs.block import check_block
from seriatim.projection.model import Model
from seriatim_kernels.backends import get_backend


def traces(valuation, scenario=0):
    """By policy id, each named quantity by month; 0 in a month that does not have it."""
    with tempfile.TemporaryDirectory() as scratch:
        block = check_block(valuation, Path(scratch))
        cells = block.extracts[0].read(0, block.stats.rows)
    model, found = Model.of(block.basis, block.rates, block.scenarios), {}
    for policies in model.groups(cells):
        for position, policy in enumerate(policies.frame["policy_id"]):
            named = get_backend().trace(
                policies.formulas, model.rows(policies.take(np.array([position]))), scenario
            )
            found[policy] = {name: np.nan_to_num(by_month) for name, by_month in named.items()}
    return found
