"""How low and how high a step can be on any scenario, from the floors and caps that lead to it."""

from seriatim_kernels.engine.layout import Layout, Varies
from seriatim_kernels.formulas.graph import Formulas


def bounds(step: int, formulas: Formulas, layout: Layout) -> dict[int, str]:
    """By step, lines that set `low<step>` and `high<step>`. A bound that is NaN promises nothing."""
    lines: dict[int, str] = {}

    def is_shared(step: int) -> bool:
        return layout.varies[step] < Varies.BY_SCENARIO

    def bound(step: int) -> None:
        operation, operands, _ = formulas.steps[step]
        operands, low, high = operands[-2:], "-math.inf", "math.inf"
        if is_shared(step):
            operands, low, high = (), f"v{step}", f"v{step}"
        elif operation in ("larger", "smaller"):
            low, high = (f"{operation}({end}{operands[0]}, {end}{operands[1]})" for end in ("low", "high"))
        elif operation == "choose":
            low, high = "smaller(low{}, low{})".format(*operands), "larger(high{}, high{})".format(*operands)
        elif operation == "multiply" and any(map(is_shared, operands)):
            ends = "multiply(low{0}, low{1}), multiply(high{0}, high{1})".format(*operands)
            low, high = f"smaller({ends})", f"larger({ends})"
        else:
            operands = ()
        for operand in operands:
            if operand not in lines:
                bound(operand)
        lines[step] = f"low{step}, high{step} = {low}, {high}"

    bound(step)
    return lines
