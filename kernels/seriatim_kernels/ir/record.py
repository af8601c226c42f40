"""Recording a product's formulas by running its events."""

import contextlib
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from types import FunctionType

from seriatim_kernels.dsl.inputs import (
    InsuredPolicy,
    groups_of,
    inputs_of,
    redeclared_adjustments,
    unknown_links,
)
from seriatim_kernels.dsl.product import (
    CASH_FLOWS,
    Event,
    Month,
    Product,
    ProductError,
    balances_of,
    quantities_of,
)
from seriatim_kernels.ir.branches import Branches, Failure, Place, Refusal, is_built_in
from seriatim_kernels.ir.graph import Check, Formulas, Graph, Phase
from seriatim_kernels.ir.measures import CASH_VALUE, measures_of
from seriatim_kernels.ir.purity import Surroundings, rebound
from seriatim_kernels.ir.simplify import netted
from seriatim_kernels.ir.tracer import FUNCTIONS, StateProxy, Tracer, month_proxy, policy_proxy
from seriatim_kernels.ir.units import Events, RecordedEvent, check_units, pointing_at

PHASES = ("opening", "monthly", "maturity")


@dataclass(frozen=True)
class Recording:
    """A product's formulas for plans with some features, and what ties them to its Python."""

    formulas: Formulas
    source: str
    """It holds every function that ran."""
    events: Events
    balances: list[str]
    left_out: list[str]

    @classmethod
    def of(cls, product: Product, features: Mapping[str, str] | None = None) -> "Recording":
        recorder = _Recorder(product, dict(features or {}))
        formulas = recorder.formulas()
        finished = _stopping_on_failure(netted(formulas))
        recording = cls(finished, recorder.source(), recorder.events, recorder.balances, [*recorder.left_out])
        if recording.has_own_events:
            check_units(formulas, recorder.events)
        return recording

    @property
    def has_own_events(self) -> bool:
        return not all(is_built_in(each.event) for events in self.events.values() for each in events)


def record(product: Product, features: Mapping[str, str] | None = None) -> tuple[Formulas, str]:
    """The product's formulas for plans with these features, and the source of the functions that ran."""
    recording = Recording.of(product, features)
    return recording.formulas, recording.source


class _Recorder:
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
        self.events: dict[str, list[RecordedEvent]] = {phase: [] for phase in PHASES}
        self.checks: dict[str, list[Check]] = {phase: [] for phase in PHASES}
        has_cover = issubclass(product.policy, InsuredPolicy)
        if not has_cover and (product.monthly or "term_years" in self.inputs or not product.maturity):
            raise ProductError(f"{product.name} needs a policy class derived from InsuredPolicy.")
        self.policy = policy_proxy(self.inputs, features, self.left_out, self.read)
        self.month = month_proxy(has_cover, earns=True, read=self.read)
        self.instant = month_proxy(has_cover, earns=False, read=self.read)
        self.zero = self.read("constant", "0.0")

    def read(self, operation: str, name: str) -> Tracer:
        return Tracer(self.branches, self.branches.graph.add(operation, name=name))

    def formulas(self) -> Formulas:
        product = self.product
        opening = self.opening()
        monthly = self.month_of("monthly")
        maturity = self.month_of("maturity") if product.maturity else None
        self.refuse_second_meanings()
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

    def refuse_second_meanings(self) -> None:
        """Refuse a user's own declaration of an adjustment, if a built-in event would apply it as well."""
        for key in redeclared_adjustments(self.product.policy):
            for function in filter(is_built_in, self.called):
                if key in function.__code__.co_names:
                    raise ProductError(
                        f"Product {self.product.name} declares {key}, which the built-in {function.__name__} "
                        "already applies. Remove your declaration and its use, or give it another name."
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
        end = self.run("opening", self.instant, start)
        if paid := [name for name in CASH_FLOWS if name in end]:
            raise ProductError(
                f"An opening event of {self.product.name} sets {paid[0]}; use a monthly event."
            )
        return self.phase("opening", end, {"cash_value": end["policies"] * end["cash_value"]})

    def month_of(self, phase: str) -> Phase:
        matures = phase == "maturity"
        start = {name: self.read("balance", name) for name in self.balances}
        month = self.instant if matures else self.month
        end = self.run(phase, month, start | dict.fromkeys(CASH_FLOWS, self.zero))
        return self.phase(phase, end, measures_of(start, end, matures, self.product.separate_account))

    def run(self, phase: str, month: Month, values: dict[str, Tracer]) -> dict[str, Tracer]:
        name = self.product.name
        for event in getattr(self.product, phase):
            places: dict[str, Place | None] = {}
            try:
                surroundings = None if is_built_in(event) else Surroundings(event)
                once = partial(self.run_once, event, month, values, surroundings, places)
                after, failures = self.branches.explore(once)
            except Exception as error:
                raise ProductError(pointing_at(event, name, *_problem_in(error))) from None
            if after is None:
                raise ProductError(pointing_at(event, name, *list(failures)[-1]))
            # Formulas are hashed and stored, so they do not say in which folder the file is.
            self.checks[phase] += [
                Check(step, pointing_at(event, name, *failure, whole_path=False))
                for failure, step in failures.items()
            ]
            self.events[phase].append(RecordedEvent(event, _steps(values), after, places))
            values = {key: Tracer(self.branches, step) for key, step in after.items()}
        return values

    def run_once(
        self,
        event: Event,
        month: Month,
        before: Mapping[str, Tracer],
        surroundings: Surroundings | None,
        places: dict[str, Place | None],
    ) -> dict[str, int]:
        values = dict(before)
        state = StateProxy(quantities_of(self.product.state), values, places if surroundings else None)
        if rebound(event, self.called)(self.policy, month, state) is not None:
            raise Refusal("an event returns nothing; set its result on the state")
        if surroundings:
            surroundings.require_unchanged()
        return _steps(values)

    def phase(self, name: str, state: Mapping[str, Tracer], measures: Mapping[str, Tracer]) -> Phase:
        return Phase(_steps(state), _steps(measures), tuple(self.checks[name]))

    def source(self) -> str:
        texts = []
        for function in self.called:
            with contextlib.suppress(OSError):  # typed at a prompt; the formulas still say it all
                texts.append(inspect.getsource(function))
        return "\n\n".join(texts)


def _steps(values: Mapping[str, Tracer]) -> dict[str, int]:
    return {name: quantity.step for name, quantity in values.items()}


def _stopping_on_failure(formulas: Formulas) -> Formulas:
    """Make a total NaN wherever a check fails. Every kernel stops at that, and none needs code for checks."""
    graph = Graph(formulas.steps)

    def stopping(phase: Phase, total: str) -> Phase:
        if not phase.checks:
            return phase
        failed = reduce(partial(graph.add, "add"), (check.step for check in phase.checks))
        step = graph.add("choose", failed, graph.constant(math.nan), phase.measures[total])
        return replace(phase, measures=phase.measures | {total: step})

    opening, monthly = stopping(formulas.opening, CASH_VALUE), stopping(formulas.monthly, "net_cashflow")
    maturity = formulas.maturity and stopping(formulas.maturity, "net_cashflow")
    return replace(formulas, steps=tuple(graph.steps), opening=opening, monthly=monthly, maturity=maturity)


def _problem_in(error: Exception) -> tuple[str, Place | None]:
    if isinstance(error, Refusal):
        return str(error), error.place
    problem, place = Failure.of(error)
    if isinstance(error, TypeError) and ("ufunc" in problem or "Quantity" in problem):
        problem += f"; write it with arithmetic, {FUNCTIONS}"
    if isinstance(error, AttributeError):
        problem = str(error)
        if error.obj is None and "NoneType" in problem:
            problem += "; a table that the plan leaves out is None, so test for it with `if`"
    return problem, place
