"""Recording a product's formulas by running its events."""

import contextlib
import inspect
import traceback
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from types import FunctionType

from seriatim_kernels.formulas.branches import Branches, Outcome
from seriatim_kernels.formulas.graph import Formulas, Graph, Phase
from seriatim_kernels.formulas.measures import measures_of
from seriatim_kernels.formulas.netting import netted
from seriatim_kernels.formulas.quantity import Quantity
from seriatim_kernels.formulas.rebind import rebound
from seriatim_kernels.formulas.stand_ins import StateStandIn, month_stand_in, policy_stand_in
from seriatim_kernels.interface.inputs import InsuredPolicy, groups_of, inputs_of, unknown_links
from seriatim_kernels.interface.month import Month
from seriatim_kernels.interface.product import Event, Product, ProductError
from seriatim_kernels.interface.state import CASH_FLOWS, balances_of, quantities_of


def record(product: Product, features: Mapping[str, str] | None = None) -> tuple[Formulas, str]:
    """The product's formulas for plans with these features, and the source of the functions that ran."""
    recording = _Recording(product, dict(features or {}))
    return netted(recording.formulas()), recording.source()


class _Recording:
    def __init__(self, product: Product, features: dict[str, str]) -> None:
        self.product, self.features = product, features
        groups = groups_of(product.policy)
        self.left_out = {name: each for name, each in groups.items() if not (each.always or name in features)}
        self.inputs = inputs_of(product.policy, without=self.left_out)
        if unknown := unknown_links(self.inputs):
            raise ProductError(f"In product {product.name}, {unknown[0]}, which is not one of its inputs.")
        self.balances = balances_of(product.state)
        self.branches = Branches(Graph())
        self.called: list[FunctionType] = []
        has_cover = issubclass(product.policy, InsuredPolicy)
        if not has_cover and (product.monthly or "term_years" in self.inputs or not product.maturity):
            raise ProductError(f"{product.name} needs a policy class derived from InsuredPolicy.")
        self.policy = policy_stand_in(self.inputs, features, self.left_out, self.read)
        self.month = month_stand_in(has_cover, earns=True, read=self.read)
        self.instant = month_stand_in(has_cover, earns=False, read=self.read)
        self.zero = self.read("constant", "0.0")

    def read(self, operation: str, name: str) -> Quantity:
        return Quantity(self.branches, self.branches.graph.add(operation, name=name))

    def formulas(self) -> Formulas:
        product = self.product
        opening = self.opening()
        monthly = self.month_of(product.monthly, matures=False)
        maturity = self.month_of(product.maturity, matures=True) if product.maturity else None
        steps = tuple(self.branches.graph.steps)
        idle = self.idle_balances(opening, [monthly, *([maturity] if maturity else [])])
        for phase in filter(None, (opening, monthly, maturity)):
            for name in idle:
                del phase.state[name]
        # Tables that are declared alike, such as further funds, are told of once.
        left_out = {each: name for name, each in reversed(self.left_out.items())}
        return Formulas(
            product.name,
            product.standard,
            self.features,
            tuple(reversed(left_out.values())),
            self.inputs,
            tuple(name for name in self.balances if name not in idle),
            steps,
            opening,
            monthly,
            maturity,
        )

    def idle_balances(self, opening: Phase, phases: Sequence[Phase]) -> list[str]:
        """Those of features that are left out: nothing sets them or reads them."""
        used = {operand for step in self.branches.graph.steps for operand in step.operands}

        def is_idle(name: str, step: int) -> bool:
            holders = [[held for held, at in phase.state.items() if at == step] for phase in phases]
            return (
                opening.state[name] == self.zero.step
                and step not in used
                and holders == [[name]] * len(phases)
            )

        return [name for name in self.balances if is_idle(name, self.read("balance", name).step)]

    def opening(self) -> Phase:
        start = dict.fromkeys([*self.balances, "cash_value"], self.zero) | {
            "policies": self.policy.policy_count
        }
        end = self.run(self.product.opening, self.instant, start)
        if paid := [name for name in CASH_FLOWS if name in end]:
            raise ProductError(
                f"An opening event of {self.product.name} sets {paid[0]}; use a monthly event."
            )
        return _phase(end, {"cash_value": end["policies"] * end["cash_value"]})

    def month_of(self, events: Sequence[Event], matures: bool) -> Phase:
        start = {name: self.read("balance", name) for name in self.balances}
        month = self.instant if matures else self.month
        end = self.run(events, month, start | dict.fromkeys(CASH_FLOWS, self.zero))
        return _phase(end, measures_of(start, end, matures, self.product.separate_account))

    def run(self, events: Sequence[Event], month: Month, values: dict[str, Quantity]) -> dict[str, Quantity]:
        for event in events:
            try:
                outcome = self.branches.explore(partial(self.run_once, event, month, values))
            except Exception as error:
                raise ProductError(_pointing_at(error, event, self.product)) from None
            values = {name: Quantity(self.branches, step) for name, step in outcome.items()}
        return values

    def run_once(self, event: Event, month: Month, before: Mapping[str, Quantity]) -> Outcome:
        values = dict(before)
        state = StateStandIn(quantities_of(self.product.state), values)
        if rebound(event, self.called)(self.policy, month, state) is not None:
            raise TypeError("an event returns nothing; set its result on the state")
        return _steps(values)

    def source(self) -> str:
        texts = []
        for function in self.called:
            with contextlib.suppress(OSError):  # typed at a prompt; the formulas still say it all
                texts.append(inspect.getsource(function))
        return "\n\n".join(texts)


def _steps(values: Mapping[str, Quantity]) -> dict[str, int]:
    return {name: quantity.step for name, quantity in values.items()}


def _phase(state: Mapping[str, Quantity], measures: Mapping[str, Quantity]) -> Phase:
    return Phase(_steps(state), _steps(measures))


def _pointing_at(error: Exception, event: Event, product: Product) -> str:
    message = f"{getattr(event, '__name__', event)} of product {product.name}: {error}"
    if isinstance(error, AttributeError) and error.obj is None and "NoneType" in message:
        message += "; a table that the plan leaves out is None, so test for it with `if`"
    ours = {Path(__file__).parent, Path(__file__).parents[1] / "interface"}
    frames = [f for f in traceback.extract_tb(error.__traceback__) if Path(f.filename).parent not in ours]
    if not frames:
        return message
    return f"{message}\n  {frames[-1].filename}, line {frames[-1].lineno}\n    {frames[-1].line}".rstrip()
