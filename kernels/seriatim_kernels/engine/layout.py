"""Where a product's inputs sit in the kernel's arrays, and how often each step must be worked out."""

from dataclasses import dataclass
from enum import IntEnum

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
    def lanes(self) -> int:
        """A product that reads no scenario is projected once."""
        return LANES if Varies.BY_SCENARIO in self.varies else 1


def layout_of(formulas: Formulas) -> Layout:
    scenario_balances: list[str] = []
    while True:  # a balance differs by scenario once it is set from anything that does
        varies = _variation(formulas, scenario_balances)
        found = [
            name
            for name in formulas.balances
            if Varies.BY_SCENARIO
            in (varies[formulas.opening.state[name]], varies[formulas.monthly.state[name]])
        ]
        if found == scenario_balances:
            break
        scenario_balances = found
    columns = [
        name for name, rule in formulas.inputs.items() if name != "issue_date" and rule.kind != "yield"
    ]
    schedules = [name for name in columns if formulas.inputs[name].by_policy_year]
    return Layout(columns, schedules, varies, scenario_balances)


def _variation(formulas: Formulas, scenario_balances: list[str]) -> list[Varies]:
    varies: list[Varies] = []
    for operation, operands, name in formulas.steps:
        match operation:
            case "total_return" | "series":
                varies.append(Varies.BY_SCENARIO)
            case "balance":
                varies.append(Varies.BY_SCENARIO if name in scenario_balances else Varies.BY_MONTH)
            case "clock":
                varies.append(Varies.BY_MONTH if name in ("index", "policy_month") else Varies.BY_YEAR)
            case "q" | "at_age":
                varies.append(Varies.BY_YEAR)
            case "input" if formulas.inputs[name].by_policy_year:
                varies.append(Varies.BY_YEAR)
            case _:
                varies.append(max((varies[operand] for operand in operands), default=Varies.BY_POLICY))
    return varies
