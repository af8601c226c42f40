"""How much of a kernel's machine code works on vectors."""

import re

from seriatim import Run
from seriatim_kernels.backends.cpu import codegen as sinks
from seriatim_kernels.backends.cpu.arrangement import Arrangement
from seriatim_kernels.backends.cpu.cache import signature
from seriatim_kernels.backends.cpu.codegen import write_kernel
from seriatim_kernels.backends.cpu.compiler import njit

# Arithmetic on doubles, as ARM and x86 spell it.
PACKED = r"\bf(?:add|sub|mul|div|ml[as])\s+v\d+\.2d|\bv?(?:add|sub|mul|div|fn?m(?:add|sub)\d+)pd\b"
SINGLE = r"\bf(?:add|sub|mul|div|n?m(?:add|sub))\s+d\d|\bv?(?:add|sub|mul|div|fn?m(?:add|sub)\d+)sd\b"


def vector_instructions(run: Run) -> str:
    """For the run's first plan. Compiled afresh, since cached code cannot be inspected."""
    basis = run.record.model.basis
    arrangement = Arrangement.of_scenarios(basis.products[basis.plans[0].product])
    names: dict = {}
    exec(write_kernel(arrangement, ["net_cashflow"], sinks.TOTALS), names)
    [code] = njit(signature(sinks.TOTALS))(names["project"]).inspect_asm().values()
    kernel = code.partition(".cfi_endproc")[0]  # the first function; its callees and wrapper follow
    # LLVM's blocks begin at labels. The largest is the body of the monthly loop over scenarios.
    body = max(re.split(r"^\.?LBB\w+:", kernel, flags=re.MULTILINE), key=lambda b: len(re.findall(PACKED, b)))
    packed, single = (len(re.findall(pattern, body)) for pattern in (PACKED, SINGLE))
    return (
        f"the scenario loop's largest block has {packed} vector and {single} scalar arithmetic instructions"
    )
