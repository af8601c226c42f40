"""Where a product's inputs sit in the kernel's arrays, and how often each step must be worked out."""

from dataclasses import dataclass
from enum import IntEnum

from seriatim_kernels.formulas.dependence import reached, reads_scenario
from seriatim_kernels.formulas.graph import Formulas

LANES = 256
"""Scenarios projected together. Their state stays in the first cache, and their totals in the second."""


class Varies(IntEnum):
    BY_POLICY = 0
    BY_YEAR = 1
    BY_MONTH = 2
    BY_SCENARIO = 3


@dataclass(frozen=True)
class Layout:
    columns: list[str]
    """Of the rows' inputs. A table or a fund is held as its position among the tables or the series."""
    schedules: list[str]
    """The inputs that a plan may give by policy year."""
    varies: list[Varies]
    """For each step."""
    scenario_balances: list[str]

    @property
    def reads_scenarios(self) -> bool:
        """A product that reads none is projected once."""
        return Varies.BY_SCENARIO in self.varies


def layout_of(formulas: Formulas) -> Layout:
    by_scenario, balances = reached(formulas, reads_scenario)
    varies: list[Varies] = []
    for number, (operation, operands, name) in enumerate(formulas.steps):
        if number in by_scenario:
            varies.append(Varies.BY_SCENARIO)
        elif operation == "balance" or (operation == "clock" and name in ("index", "policy_month")):
            varies.append(Varies.BY_MONTH)
        elif operation in ("clock", "q", "at_age", "at_previous_age") or (
            operation == "input" and formulas.inputs[name].by_policy_year
        ):
            varies.append(Varies.BY_YEAR)
        else:
            varies.append(max((varies[operand] for operand in operands), default=Varies.BY_POLICY))
    columns = [
        name for name, rule in formulas.inputs.items() if name != "issue_date" and rule.kind != "yield"
    ]
    schedules = [name for name in columns if formulas.inputs[name].by_policy_year]
    return Layout(columns, schedules, varies, balances)
