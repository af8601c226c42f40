"""One step of a product's formulas, as Python for Numba.

Only numbers and this file's own text reach the source, so formulas read from a file cannot run code.
"""

from seriatim_kernels.engine.layout import Layout
from seriatim_kernels.formulas.graph import Formulas, Step

_OPERATIONS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "multiply_add": "fma({}, {}, {})",
    "quotient": "floor({} / {})",
    "remainder": "{0} - {1} * floor({0} / {1})",
    "power": "math.pow({}, {})",
    "negate": "-{}",
    "absolute": "abs({})",
    "floor": "floor({})",
    "exp": "math.exp({})",
    "log": "math.log({})",
    "sqrt": "math.sqrt({})",
    "monthly": "monthly({})",
    "larger": "larger({}, {})",
    "smaller": "smaller({}, {})",
    "less": "truth({} < {})",
    "at_most": "truth({} <= {})",
    "equal": "truth({} == {})",
    "unequal": "truth({} != {})",
    "choose": "choose({} != 0.0, {}, {})",
}
_CLOCKS = {
    "index": "float(t)",
    "policy_month": "float(duration + t)",
    "policy_year": "float(year + 1)",
    "age": "float(issue_age + year)",
    "at_last_age": "truth(issue_age + year == last_age)",
    "valuation_time": "cover[row, 7] / 12",
    "anniversary_time": "(cover[row, 7] - duration) / 12 + year",
}


def expression(step: Step, formulas: Formulas, layout: Layout) -> str:
    if step.operands:
        return _OPERATIONS[step.operation].format(*(f"v{int(operand)}" for operand in step.operands))
    match step.operation:
        case "constant":
            return repr(float(step.name)).replace("inf", "math.inf").replace("nan", "math.nan")
        case "clock":
            return _CLOCKS[step.name]
        case "balance":
            return balance_place(step.name, formulas, layout)
        case "series":
            return f"market[{formulas.series.index(step.name)}, t, lane]"
    column = layout.columns.index(step.name)
    match step.operation:
        case "q":
            # A row that only matures may be past the table, and is given the last age's rate.
            return f"tables[at{column}, min(issue_age + year, oldest), min(year, ultimate)]"
        case "at_age":
            return f"tables[int(inputs[row, {column}]), min(issue_age + year, oldest), min(year, ultimate)]"
        case "total_return":
            return f"market[at{column}, t + 1, lane]"
        case "input" if step.name in layout.schedules:
            year = "year"
            if after := formulas.inputs[step.name].after_years:
                year = f"max(year - int(inputs[row, {layout.columns.index(after)}]), 0)"
            listed = f"schedules[plan, {layout.schedules.index(step.name)}, min({year}, last_listed)]"
            return f"choose(math.isnan(inputs[row, {column}]), {listed}, inputs[row, {column}])"
    return f"inputs[row, {column}]"


def balance_place(name: str, formulas: Formulas, layout: Layout) -> str:
    if name in layout.scenario_balances:
        return f"scratch[{layout.scenario_balances.index(name) * layout.lanes} + lane]"
    return f"balance{formulas.balances.index(name)}"
