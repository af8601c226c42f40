"""What a kernel puts in the lanes of its vectors: scenarios, policies or nothing.

The arrangement decides the speed alone. Each works out the same amounts, to the bit.
"""

from dataclasses import dataclass
from functools import partial

from seriatim_kernels.engine.layout import LANES, Layout, Varies, layout_of
from seriatim_kernels.engine.vectors import WIDTH
from seriatim_kernels.formulas.dependence import reached
from seriatim_kernels.formulas.graph import Formulas, Step


@dataclass(frozen=True)
class Arrangement:
    formulas: Formulas
    layout: Layout
    lanes: int
    """How many scenarios are projected together."""
    differing: frozenset[str] | None
    """With policies in the lanes, the inputs that they need not share."""
    vectors: set[int]
    """The steps that differ by lane."""
    vector_balances: list[str]

    @classmethod
    def alone(cls, formulas: Formulas) -> "Arrangement":
        return cls(formulas, layout_of(formulas), 1, None, set(), [])

    @classmethod
    def of_scenarios(cls, formulas: Formulas) -> "Arrangement":
        layout = layout_of(formulas)
        vectors = {step for step, varies in enumerate(layout.varies) if varies == Varies.BY_SCENARIO}
        return cls(
            formulas, layout, LANES if layout.reads_scenarios else 1, None, vectors, layout.scenario_balances
        )

    @classmethod
    def of_policies(cls, formulas: Formulas, differing: frozenset[str]) -> "Arrangement":
        """Those in a vector share a plan and a duration, and so their calendar and most assumptions."""
        vectors = reached(formulas, partial(_reads_any, differing, formulas))
        return cls(formulas, layout_of(formulas), 1, differing, *vectors)

    @property
    def by_scenario(self) -> bool:
        return self.lanes == LANES

    @property
    def by_policy(self) -> bool:
        return self.differing is not None

    @property
    def rows(self) -> int:
        """How many are projected together."""
        return WIDTH if self.by_policy else 1

    @property
    def width(self) -> int:
        return WIDTH if self.by_scenario or self.by_policy else 1


def _reads_any(names: frozenset[str], formulas: Formulas, step: Step) -> bool:
    match step.operation:
        case "q" | "at_age" | "at_previous_age":
            return True
        case "clock":
            return step.name in ("age", "at_last_age")
        case "input" | "total_return":
            return step.name in names or formulas.inputs[step.name].after_years in names
    return False
