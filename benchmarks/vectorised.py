"""Which of a kernel's loops over scenarios LLVM vectorised."""

import re

from seriatim import Run
from seriatim_kernels.engine import sinks
from seriatim_kernels.engine.arithmetic import njit
from seriatim_kernels.engine.cache import signature
from seriatim_kernels.engine.layout import layout_of
from seriatim_kernels.engine.loops import write_kernel


def vectorised_loops(run: Run) -> str:
    """For the run's first plan. Compiled afresh, since cached code cannot be inspected."""
    basis = run.record.projection.basis
    formulas = basis.products[basis.plans[0].product]
    source, _ = write_kernel(formulas, layout_of(formulas), ["net_cashflow"], sinks.TOTALS)
    names: dict = {}
    exec(source, names)
    [code] = njit(signature(sinks.TOTALS))(names["project"]).inspect_llvm().values()
    kernel = code.split("\ndefine ")[1]  # the first function; its callees and wrapper follow
    bodies = re.findall(r"^vector\.body.*?\n\n", kernel, re.MULTILINE | re.DOTALL)
    width = max(int(lanes) for body in bodies for lanes in re.findall(r"<(\d+) x double>", body))
    return (
        f"{source.count('for lane in')} loops over scenarios became {len(bodies)} vector loops, "
        f"{width} lanes wide"
    )
