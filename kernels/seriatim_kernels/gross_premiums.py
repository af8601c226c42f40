"""Each policy's gross premium by policy year, worked out by the product's own formulas."""

from dataclasses import replace

import numpy as np

from seriatim_kernels.engine.kernel import Kernel
from seriatim_kernels.engine.rows import Floats, Rows
from seriatim_kernels.engine.sinks import Sink
from seriatim_kernels.formulas.dependence import needed, reached
from seriatim_kernels.formulas.graph import Formulas, Graph, Phase, Step
from seriatim_kernels.formulas.measures import CASH_VALUE

_BY_POLICY_YEAR = Sink(
    "f8[:, ::1], f8[:, :, ::1]",
    (),
    (
        "at = (unit * tally.shape[1] + year) * {width}",
        "store(tally, at, add(load_like(tally, at, {amount}), {amount}))",
    ),
)
_CONTRACT_CLOCKS = ("policy_month", "policy_year", "age")
_ROW_INPUTS = ("issue_date", "issue_age", "term_years", "policy_count", "quota_share")


def premium_formulas(formulas: Formulas) -> Formulas:
    """Return formulas that give only the product's `premiums`, for one policy that stays in force."""
    steps = list(formulas.steps)
    for number, step in enumerate(steps):
        # A balance that every month resets, such as the arrears, matters only on the valuation date.
        if step.operation == "balance":
            at_end = formulas.steps[formulas.monthly.state[step.name]]
            steps[number] = at_end if at_end.operation == "constant" else step
    for number in _policy_counts(formulas):
        steps[number] = Step("constant", name="1.0")

    premiums, graph, renumbered = formulas.monthly.measures["premiums"], Graph(), dict[int, int]()
    for number in needed(replace(formulas, steps=tuple(steps)), [premiums]):
        operation, operands, name = steps[number]
        renumbered[number] = graph.add(operation, *(renumbered[each] for each in operands), name=name)
    zero = graph.constant(0)
    read = {*_ROW_INPUTS, *(step.name for step in graph.steps)}
    read |= {rule.after_years or key for key, rule in formulas.inputs.items() if key in read}
    return replace(
        formulas,
        inputs={key: rule for key, rule in formulas.inputs.items() if key in read},
        balances=(),
        steps=tuple(graph.steps),
        opening=Phase({}, {CASH_VALUE: zero}),
        monthly=Phase({}, {"premiums": renumbered[premiums], "separate_account": zero}),
        maturity=None,
    )


def not_fixed_at_issue(premiums: Formulas) -> str | None:
    """Name something that these premium formulas read and that the contract does not fix, if there is any."""
    for operation, _, name in premiums.steps:
        if operation == "balance":
            return f"the balance state.{name}"
        if operation in ("series", "total_return"):
            return "the scenario"
        if operation == "clock" and name not in _CONTRACT_CLOCKS:
            return f"month.{name}"
        if operation == "q" and name == "mortality_table":
            return "the assumed mortality_table"
    return None


def annual_premiums(premiums: Formulas, rows: Rows) -> Floats:
    """Return the premiums by policy year and row. The rows are projected from issue."""
    kernel = Kernel(premiums, rows, ["premiums"], _BY_POLICY_YEAR)
    arrangement, years = kernel.arrangement, -(-rows.months // 12)
    found = np.zeros((rows.count + 1, years))  # The last row is for lanes that are left over.
    for _, market in kernel.blocks(np.arange(1)):
        for some in kernel.slices(1, lambda: None):
            units = kernel.positions[some].reshape(-1, arrangement.rows)
            sums = np.zeros((len(units), years, arrangement.width))
            kernel.run(some, market, 1, np.zeros((1, 1)), sums)
            found[units] = sums.swapaxes(1, 2)
    return found[:-1].T


def _policy_counts(formulas: Formulas) -> set[int]:
    """Return the steps that `state.policies` passes through during a month, as decrements reduce it."""
    counted, _ = reached(formulas, lambda step: step == Step("balance", name="policies"))
    counts, pending = set(), [formulas.monthly.state["policies"]]
    while pending:
        if (number := pending.pop()) in counted and number not in counts:
            counts.add(number)
            operation, operands, _ = formulas.steps[number]
            pending += operands[-2:] if operation in ("choose", "multiply") else operands[:1]
    return counts
