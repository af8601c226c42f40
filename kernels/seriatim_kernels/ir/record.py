"""Recording a product: running its events on tracers, so that its arithmetic becomes a graph of formulas."""

import contextlib
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce

from seriatim_kernels.dsl.inputs import POST_LEVEL_ROLES, TREATY_ROLES, Input
from seriatim_kernels.dsl.policy import LINKS, InsuredPolicy, groups_of, inputs_of, repeats_of, taken_over
from seriatim_kernels.dsl.product import PHASES, Event, Month, Product, ProductError
from seriatim_kernels.dsl.state import GENERAL_SHARE, Quantity, State, cash_flows_of, quantities_of
from seriatim_kernels.ir.branches import (
    BUILT_IN_PACKAGE,
    Branches,
    Failure,
    Outcome,
    Place,
    Refusal,
    TooManyPaths,
    is_built_in,
)
from seriatim_kernels.ir.graph import IN_FORCE_FOR, Check, Formulas, Graph, Phase
from seriatim_kernels.ir.measures import CASH_VALUE, NET_CASHFLOW, POLICY_ASSETS, RESERVED_NAMES
from seriatim_kernels.ir.proxies import StateLayout, StateProxy, month_proxy, policy_proxy, values_in
from seriatim_kernels.ir.purity import Surroundings
from seriatim_kernels.ir.replacements import Rebinder
from seriatim_kernels.ir.simplify import netted
from seriatim_kernels.ir.tracer import FUNCTIONS, Tracer
from seriatim_kernels.ir.units import RecordedEvent, check_units, event_message

Values = dict[str, Tracer]

FEW_PATHS = 64
"""An event with no more paths than this is run whole along each. Any other is run in steps: see joins.py."""

MOST_PATHS, MOST_PATHS_IN_STEPS = 4096, 20_000


def record(product: Product, features: Mapping[str, str] | None = None) -> tuple[Formulas, str]:
    """Return the product's formulas for plans with these features, and the source of its functions."""
    recording = Recording(product, features or {})
    return recording.formulas, recording.source


class Recording:
    """A product's formulas for the plans that have certain features, and what ties them to its Python.

    A product that cannot be recorded raises a ProductError, which points at the line that is at fault.
    """

    def __init__(self, product: Product, features: Mapping[str, str]) -> None:
        self.product, self.features = product, dict(features)
        groups = groups_of(product.policy)
        self.left_out = {name: each for name, each in groups.items() if not (each.always or name in features)}
        self.inputs = inputs_of(product.policy, without=self.left_out)
        _check_inputs(product, self.inputs, features)
        _check_state(product)
        self.quantities, self.layout = _flattened(product, self.left_out)
        self.cash_flows = cash_flows_of(product.state)
        self.balances = [name for name, each in self.quantities.items() if each.kind == "balance"]
        self.outputs = [name for name, each in self.quantities.items() if each.kind == "output"]
        self.totals = [name for name, each in self.quantities.items() if each.is_total]
        self.has_own_events = not all(map(is_built_in, product.events))
        self.may_use_steps, self.used_steps = True, False
        try:
            self.formulas = self.record()
        except ProductError as error:
            if not self.used_steps:
                raise
            # A number that steps have joined is no longer a constant, which some events rely on.
            self.may_use_steps = False
            try:
                self.formulas = self.record()
            except ProductError:
                raise error from None

    def record(self) -> Formulas:
        declared, self.branches, self.rebind = self.product.policy, Branches(Graph()), Rebinder()
        self.due: dict[str, str] = {}  # These balances carry end-of-month cash flows into the next month.
        self.events: dict[str, list[RecordedEvent]] = {phase: [] for phase in PHASES}
        self.checks: dict[str, list[Check]] = {phase: [] for phase in PHASES}
        self.policy = policy_proxy(declared, self.inputs, self.features, self.read)
        self.month = month_proxy(declared, self.inputs, earns=True, read=self.read)
        self.instant = month_proxy(declared, self.inputs, earns=False, read=self.read)
        self.zero = self.read("constant", "0.0")
        flags = (key for key, rule in self.inputs.items() if rule.kind == "flag")
        self.branches.flags.update(self.read("input", key).node for key in flags)
        recorded = self.record_phases()
        self.check_names(recorded)
        if self.has_own_events:
            check_units(recorded, self.events)
        return _stopping_on_failure(netted(recorded))

    def read(self, operation: str, name: str) -> Tracer:
        return Tracer(self.branches, self.branches.graph.add(operation, name=name))

    def record_phases(self) -> Formulas:
        opening, monthly = self.opening(), self.month_of("monthly")
        maturity = self.month_of("maturity") if self.product.maturity or self.due else None
        opening.state.update(dict.fromkeys(self.due.values(), self.zero.node))

        nodes, months = tuple(self.branches.graph.nodes), [monthly, *filter(None, [maturity])]
        own = (name for name in self.totals if name not in vars(State))
        unused = [name for name in own if all(phase.state[name] == self.zero.node for phase in months)]
        unused += self.unused_balances(opening, months)
        for phase in (opening, *months):
            for name in unused:
                phase.state.pop(name, None)
                if name in self.totals:
                    phase.measures.pop(name, None)
        # Features that are declared alike, such as the further funds, are listed once. Treaties are not.
        left_out = {
            each: name
            for name, each in reversed(self.left_out.items())
            if not any(rule.role in TREATY_ROLES for rule in each.members.values())
        }
        outputs = tuple(name for name in self.outputs if name not in unused)
        return Formulas(
            name=self.product.name,
            standard=self.product.standard,
            features=self.features,
            left_out=tuple(reversed(left_out.values())),
            inputs={key: rule for key, rule in self.inputs.items() if rule.kind != "numbers"},
            balances=tuple(name for name in (*self.balances, *self.due.values()) if name not in unused),
            nodes=nodes,
            opening=opening,
            monthly=monthly,
            maturity=maturity,
            cash_flows={name: each for name, each in self.cash_flows.items() if name not in unused},
            outputs=outputs,
            output_roles={name: role for name in outputs if (role := self.quantities[name].role)},
        )

    def opening(self) -> Phase:
        start = dict.fromkeys([*self.balances, CASH_VALUE], self.zero)
        end = self.run("opening", self.instant, start | {"policies": self.policy.policy_count})
        self.is_split = end[GENERAL_SHARE].node != self.zero.node
        if paid := [name for name in self.totals if name in end]:
            name = self.product.name
            raise ProductError(f"An opening event of {name} sets {paid[0]}; use a monthly event.")
        return self.phase("opening", end, {CASH_VALUE: end["policies"] * end[CASH_VALUE]})

    def month_of(self, phase: str) -> Phase:
        """Record the "monthly" or the "maturity" events."""
        matures = phase == "maturity"
        start = {name: self.read("balance", name) for name in self.balances}
        start |= dict.fromkeys(self.totals, self.zero)
        end = self.run(phase, self.instant if matures else self.month, start)
        self.is_split |= end[GENERAL_SHARE].node != start[GENERAL_SHARE].node
        falling = {name: end[name] for name in self.cash_flows}
        for name, flow in self.cash_flows.items():
            if flow.timing == "end" and not matures and end[name].node != self.zero.node:
                self.due[name] = f"{name}_due"
            if due := self.due.get(name):
                # No month follows a maturity or the table's last age, so their amounts fall at once.
                at_once = end[name] if matures else end[name] * self.read("clock", "at_last_age")
                falling[name], end[due] = self.read("balance", due) + at_once, end[name] - at_once
        derived = self.product.state.derived_totals(start, end, matures)
        end |= {name: total for name, total in derived.items() if name not in self.quantities}
        return self.phase(phase, end | self.in_force_for(phase), self.measures(start, end, falling, matures))

    def in_force_for(self, phase: str) -> Values:
        """Return the policies in force when each intermediate was last set."""
        return {
            IN_FORCE_FOR + name: Tracer(self.branches, each.before["policies"])
            for each in self.events[phase]
            for name, node in each.after.items()
            if self.quantities[name].kind == "intermediate" and node != each.before.get(name)
        }

    def measures(self, start: Values, end: Values, falling: Values, matures: bool) -> Values:
        """Return a month's measures, from the state before and after its events and the cash that falls."""
        in_funds = self.product.separate_account
        held_before = self.held(start) if in_funds else self.zero
        net = self.zero
        for name, flow in self.cash_flows.items():
            net = net + falling[name] if flow.sign > 0 else net - falling[name]
        # The general account pays for any growth of the separate account that the funds did not earn.
        # Without maturity events, the account leaves with its owner when cover ends.
        if in_funds and (self.product.maturity or not matures):
            held_after = 0 if matures else self.held(end)
            net -= held_after - held_before - (end["fund_income"] - end["fund_manager_fees"])
        assets = [name for name in self.balances if self.quantities[name].is_asset]
        lent = [start["policies"] * start[name] for name in assets if end[name].node != start[name].node]
        return {
            "policies": self.zero if matures else start["policies"],
            **falling,
            NET_CASHFLOW: net,
            "separate_account": held_before,
            **({POLICY_ASSETS: sum(lent, held_before)} if lent and not matures else {}),
            **{name: end[name] for name in self.outputs},
        }

    def held(self, state: Values) -> Tracer:
        """Return what the row has in the separate account."""
        held = state["policies"] * state["account"]
        return held * (1 - state[GENERAL_SHARE]) if self.is_split else held

    def phase(self, name: str, state: Values, measures: Values) -> Phase:
        return Phase(_indices(state), _indices(measures), tuple(self.checks[name]))

    def run(self, phase: str, month: Month, values: Values) -> Values:
        """Run a phase's events in order, and return the state that they leave."""
        for event in getattr(self.product, phase):
            values = self.run_event(phase, event, month, values)
        return values

    def run_event(self, phase: str, event: Event, month: Month, before: Values) -> Values:
        """Run an event along every branch, keep its checks, and return the state that it leaves."""
        message = partial(event_message, event, self.product.name)
        places: dict[str, Place | None] = {}

        def run_once() -> dict[str, int]:
            state = StateProxy(self.layout, before, self.zero.of, places if surroundings else None)
            if self.rebind(event)(self.policy, month, state) is not None:
                raise Refusal("an event returns nothing; set its result on the state")
            if surroundings:
                surroundings.require_unchanged()
            return _indices(values_in(state, self.zero.of))

        try:
            surroundings = None if is_built_in(event) else Surroundings(event)
            after, failures = self.explore(run_once)
        except Exception as error:
            raise ProductError(message(*_problem_in(error))) from None
        if after is None:
            raise ProductError(message(*list(failures)[-1]))
        # Formulas are hashed and stored, so they do not say in which folder the file is.
        self.checks[phase] += [Check(node, message(*how, whole_path=False)) for how, node in failures.items()]
        self.events[phase].append(RecordedEvent(event, _indices(before), after, places))
        return {key: Tracer(self.branches, node) for key, node in after.items()}

    def explore(self, event: Callable[[], dict[str, int]]) -> Outcome:
        known, self.rebind.in_steps = len(self.branches.graph.nodes), False
        if not self.may_use_steps:
            return self.branches.explore(event, MOST_PATHS)
        with contextlib.suppress(TooManyPaths):
            return self.branches.explore(event, FEW_PATHS)
        self.branches.graph = Graph(self.branches.graph.nodes[:known])
        self.rebind.in_steps = self.used_steps = True
        return self.branches.explore(event, MOST_PATHS_IN_STEPS)

    def unused_balances(self, opening: Phase, months: Sequence[Phase]) -> list[str]:
        """Return the balances that no event sets or reads, such as those of a feature that is left out."""
        read = {operand for node in self.branches.graph.nodes for operand in node.operands}

        def is_unused(name: str) -> bool:
            index = self.read("balance", name).node
            holders = ([held for held, at in phase.state.items() if at == index] for phase in months)
            is_untouched = all(each == [name] for each in holders)
            return opening.state[name] == self.zero.node and index not in read and is_untouched

        return list(filter(is_unused, self.balances))

    def check_names(self, formulas: Formulas) -> None:
        """Refuse a name that the product declares again, unless it is clear which meaning each event has."""
        declares = f"Product {self.product.name} declares"
        for key in sorted(taken_over(self.product.policy).keys() & self.inputs.keys() - formulas.inputs_read):
            for function in filter(is_built_in, self.rebind.called):
                if key in function.__code__.co_names:
                    raise ProductError(
                        f"{declares} {key}, which the built-in {function.__name__} then no longer applies, "
                        "and no event of yours reads it. Remove your declaration, or add adjustment=True."
                    )
        built_in = [each for phase in self.events.values() for each in phase if is_built_in(each.event)]
        for name, quantity in quantities_of(self.product.state).items():
            for ancestor in self.product.state.__mro__[1:]:
                if isinstance(old := vars(ancestor).get(name), Quantity) and not quantity.can_replace(old):
                    # An inherited event that goes on setting it would silently change its meaning.
                    is_set = any(each.before.get(name) != each.after.get(name) for each in built_in)
                    if is_set or not ancestor.__module__.startswith(BUILT_IN_PACKAGE):
                        raise ProductError(
                            f"{declares} state.{name}, which it inherits as something else. Give yours "
                            "another name; only the timing of an inherited cash flow can be changed."
                        )

    @cached_property
    def source(self) -> str:
        texts = []
        for function in self.rebind.called:
            with contextlib.suppress(OSError):  # A function that was typed at a prompt has no source.
                texts.append(inspect.getsource(function))
        return "\n\n".join(texts)


def _check_inputs(product: Product, inputs: Mapping[str, Input], features: Mapping[str, str]) -> None:
    where = f"In product {product.name},"
    for key, rule in inputs.items():
        for link in LINKS:
            if (other := getattr(rule, link)) and other not in inputs:
                raise ProductError(f"{where} {key} has {link}={other!r}, which is not one of its inputs.")
        if rule.invested_in and inputs[rule.invested_in].kind != "fund":
            raise ProductError(f"{where} {key} is invested in {rule.invested_in}, which is not a fund().")
        if (age := inputs.get(rule.issue_age or "")) and (age.kind != "whole" or age.by_policy_year):
            raise ProductError(
                f"{where} {key} is read from the age {rule.issue_age}, which is not a whole()."
            )
        if rule.kind == "numbers" and not features.get(key, rule.default):
            raise ProductError(f"{where} {key} is required; write it in the plan, as a list.")
    post_level = sorted(rule.role for rule in inputs.values() if rule.role in POST_LEVEL_ROLES)
    if post_level and post_level != sorted(POST_LEVEL_ROLES):
        roles = ", ".join(map(repr, POST_LEVEL_ROLES))
        raise ProductError(f"{where} the test of post-level profit needs one input in each role: {roles}.")
    needs_cover = product.monthly or "term_years" in inputs or not product.maturity
    if needs_cover and not issubclass(product.policy, InsuredPolicy):
        raise ProductError(f"{product.name} needs a policy class derived from InsuredPolicy.")


def _check_state(product: Product) -> None:
    quantities = quantities_of(product.state)
    for name, quantity in quantities.items():
        declares = f"Product {product.name} declares state.{name}"
        if quantity.is_total and name in RESERVED_NAMES:
            raise ProductError(f"{declares}, but Seriatim uses that name in its results. Choose another.")
        if (flow := quantity.cash_flow) and flow.timing == "end" and f"{name}_due" in quantities:
            raise ProductError(f"{declares} at the end of the month, so rename state.{name}_due.")


def _flattened(product: Product, left_out: Mapping[str, object]) -> tuple[dict[str, Quantity], StateLayout]:
    """Return the state's quantities with a balance for each element of an array, and what events see."""
    declared, repeats = quantities_of(product.state), repeats_of(product.policy)
    quantities, arrays = dict[str, Quantity](), dict[str, list[str]]()
    for name, quantity in declared.items():
        declares = f"Product {product.name} declares state.{name}"
        if quantity.per and quantity.per not in repeats and quantity.per not in taken_over(product.policy):
            raise ProductError(
                f"{declares} per {quantity.per}, which is not a repeated() group of its policy."
            )
        if quantity.is_array:
            tables = [each for each in repeats.get(quantity.per or "", ()) if each not in left_out]
            labels = range(quantity.size) if quantity.size else (each.rpartition("_")[2] for each in tables)
            arrays[name] = [f"{name}_{label}" for label in labels]
            if clash := declared.keys() & arrays[name]:
                raise ProductError(f"{declares} as an array, so rename state.{min(clash)}.")
        quantities |= dict.fromkeys(arrays.get(name, [name]), quantity)
    return quantities, StateLayout(declared, arrays)


def _indices(values: Values) -> dict[str, int]:
    return {name: tracer.node for name, tracer in values.items()}


def _stopping_on_failure(formulas: Formulas) -> Formulas:
    """Make a total NaN wherever a check fails. Every kernel stops at that, so none needs code for checks."""
    graph = Graph(formulas.nodes)

    def stopping(phase: Phase, total: str) -> Phase:
        if not phase.checks:
            return phase
        failed = reduce(partial(graph.add, "add"), (check.node for check in phase.checks))
        index = graph.add("choose", failed, graph.constant(math.nan), phase.measures[total])
        return replace(phase, measures=phase.measures | {total: index})

    opening, monthly = stopping(formulas.opening, CASH_VALUE), stopping(formulas.monthly, NET_CASHFLOW)
    maturity = formulas.maturity and stopping(formulas.maturity, NET_CASHFLOW)
    return replace(formulas, nodes=tuple(graph.nodes), opening=opening, monthly=monthly, maturity=maturity)


def _problem_in(error: Exception) -> tuple[str, Place | None]:
    """Return the message for an exception that an event raised while it was recorded, and its place."""
    if isinstance(error, Refusal):
        return str(error), error.place
    problem, place = Failure.of(error)
    if isinstance(error, TypeError) and ("ufunc" in problem or Tracer.__name__ in problem):
        problem += f"; write it with arithmetic, {FUNCTIONS}"
    if isinstance(error, AttributeError):
        problem = str(error)
        if error.obj is None and "NoneType" in problem:
            problem += "; a table that the plan leaves out is None, so test for it with `if`"
    return problem, place
