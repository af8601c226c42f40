"""Every row's trace on every scenario, without the cost of a run."""

import tempfile
from pathlib import Path

import numpy as np

from seriatim.inputs.block import check_block
from seriatim.valuation.projection import Projection
from seriatim_kernels.engine.project import trace


def traces(valuation, scenario=0):
    """By policy id, each named quantity by month; 0 in a month that does not have it."""
    with tempfile.TemporaryDirectory() as scratch:
        block = check_block(valuation, Path(scratch))
        cells = block.extracts[0].read(0, block.survey.rows)
    projection, found = Projection.of(block.basis, block.rates, block.scenarios), {}
    for formulas, values in projection.groups(cells):
        for row in values.iter_slices(1):
            named = trace(formulas, projection.rows(formulas, row), scenario)
            found[row["policy_id"][0]] = {name: np.nan_to_num(by_month) for name, by_month in named.items()}
    return found
