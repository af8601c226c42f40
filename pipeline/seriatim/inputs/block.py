"""A valuation's inputs, all read and checked: the block that is ready to project."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from seriatim.inputs.basis import Basis, Rates, load_rates, resolve_basis
from seriatim.inputs.catalogue import Catalogue
from seriatim.inputs.deterministic import load_deterministic
from seriatim.inputs.inforce.check import check_inforce
from seriatim.inputs.inforce.columns import open_inforce
from seriatim.inputs.inforce.extract import Extract, left_out_note, left_out_totals
from seriatim.inputs.inforce.policies import FUTURE_YEARS
from seriatim.inputs.inforce.survey import Survey
from seriatim.inputs.inforce.unknown_columns import IDENTIFYING, unknown_columns
from seriatim.inputs.inforce.where import columns_named
from seriatim.inputs.plans import fields_in
from seriatim.inputs.provenance import InputFile, input_files
from seriatim.inputs.scenarios import Scenarios, open_scenarios
from seriatim.inputs.scenarios.source import is_yield
from seriatim.inputs.segments import SegmentBasis, resolve_segments, with_yields
from seriatim.inputs.valuation import Segment, Valuation
from seriatim.io.faults import Faults, RejectedRows
from seriatim.io.headers import letters
from seriatim_kernels.products.features.mortality import VM20_FUTURE_YEARS


@dataclass(frozen=True)
class Block:
    valuation: Valuation
    basis: Basis
    catalogue: Catalogue
    rates: Rates
    extracts: list[Extract]
    survey: Survey
    segments: dict[str, SegmentBasis]
    scenarios: Scenarios
    files: list[InputFile]
    deterministic_scenarios: Scenarios | None

    @property
    def notes(self) -> list[str]:
        """What a user should be told of how the inputs were taken."""
        deterministic = self.deterministic_scenarios.notes if self.deterministic_scenarios else ()
        left_out = [left_out_note(self.valuation.where, self.left_out)] if self.valuation.where else []
        return [*left_out, *self.scenarios.notes, *deterministic]

    @property
    def left_out(self) -> dict[str, float]:
        """The control totals of the rows that `where` leaves out."""
        return left_out_totals(self.extracts)


def check_block(valuation: Valuation, scratch: Path) -> Block:
    """Raises every problem that can be found, at once. What is not Parquet is converted into `scratch`."""
    faults = Faults()
    source = extracts = scenarios = deterministic = None
    with faults.gathering():
        source = open_scenarios(valuation.scenarios, valuation.format)
    funds = None if source is None else [name for name in source.series if not is_yield(name)]
    catalogue = Catalogue()
    basis = resolve_basis(valuation, catalogue, funds, faults)
    rates, planned = load_rates(valuation, basis, faults), basis.products
    with faults.gathering():
        extracts = open_inforce(valuation, basis, catalogue, scratch, faults)
    basis = replace(basis, products=tuple(catalogue.formulas))
    if extracts is None:
        raise RejectedRows(faults)

    # Hashed before they are read, so that a file that changes meanwhile is noticed.
    files = [] if faults or source is None else input_files(valuation, extracts, source.files())
    survey = check_inforce(extracts, valuation, basis, rates, source is not None, scratch, faults)
    if by_row := [basis.products[product] for _, product in survey.plans if product >= len(planned)]:
        parts = [extract.part for extract in extracts]
        told = unknown_columns(parts, planned, valuation, basis, catalogue)
        for name, problem in unknown_columns(parts, [*planned, *by_row], valuation, basis, catalogue).items():
            if name not in told:
                faults.note(problem)
    segments = resolve_segments(valuation, basis, survey, faults)
    needs = with_yields(survey.last_rows, segments)
    if source is not None:
        with faults.gathering():
            scenarios = source.load(needs, survey.funds)
        with faults.gathering("deterministic_scenarios: "):
            deterministic = load_deterministic(valuation, segments, needs, survey.funds, scenarios)
    if faults or scenarios is None:
        raise RejectedRows(faults)
    basis = replace(basis, funds=tuple(sorted(survey.funds)))
    return Block(
        valuation, basis, catalogue, rates, extracts, survey, segments, scenarios, files, deterministic
    )


def defaults_used(block: Block) -> dict[str, dict[str, float | bool | str]]:
    """By plan or segment, each key that was left out and the value that it took."""
    columns = block.extracts[0].names
    defaults: dict[str, dict[str, float | bool | str]] = {}
    for position, product in sorted(block.survey.plans):
        plan = block.basis.plans[position]
        used = defaults.setdefault(f"plans.{plan.name}", {})
        formulas = block.basis.products[product]
        for key, rule in formulas.inputs.items():
            if key in plan.values or key in columns:
                continue
            if rule.default is not None:
                used[key] = bool(rule.default) if rule.kind == "flag" else rule.default
            elif rule.same_as or rule.optional:
                used[key] = rule.same_as or "none"
        if position in block.survey.improving_under_vm20 and FUTURE_YEARS in used:
            used[FUTURE_YEARS] = VM20_FUTURE_YEARS
        used |= dict.fromkeys(formulas.left_out, "none")
    for name, segment in block.segments.items():
        given = block.valuation.segments.get(name, Segment()).model_dump(
            exclude_unset=True, exclude_none=True
        )
        taken: dict[str, float | bool | str] = {"standard": segment.standard, "spread": segment.spread}
        if segment.standard != "pv":
            taken |= {"starting_assets": "solved", "borrowing_spread": segment.spread}
        defaults[f"segments.{name}"] = {key: value for key, value in taken.items() if key not in given}
    return {where: used for where, used in defaults.items() if used}


def unread_columns(block: Block) -> list[str]:
    names = block.extracts[0].names
    read = {names[key] for key in _keys_read(block) if key in names}
    tested = {letters(name) for name in columns_named(block.valuation.where)} if block.valuation.where else ()
    present = dict.fromkeys(name for extract in block.extracts for name in extract.part.source_columns)
    return [name for name in present if name not in read and letters(name) not in tested]


def _keys_read(block: Block) -> Iterator[str]:
    yield from IDENTIFYING
    for position, product in block.survey.plans:
        yield from block.basis.products[product].inputs
        for value in block.basis.plans[position].values.values():
            yield from fields_in(value) if isinstance(value, str) else ()
