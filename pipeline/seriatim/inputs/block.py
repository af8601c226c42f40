"""A block is a valuation whose inputs have all been read and checked, so that it is ready to project."""

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

from seriatim.errors import InputError, RunError, suggestion
from seriatim.inputs.assets.other_assets import with_other_assets
from seriatim.inputs.basis import AGE_TABLES, Basis, Rates, name_key
from seriatim.inputs.deterministic import load_deterministic
from seriatim.inputs.inforce.check import check_inforce
from seriatim.inputs.inforce.cohorts import base_per_draw
from seriatim.inputs.inforce.columns import COMPRESSION_WEIGHT, IDENTIFYING, Columns, template_columns
from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.inforce.opening import open_inforce
from seriatim.inputs.inforce.policies import FUTURE_YEARS, blank_means_none
from seriatim.inputs.inforce.stats import InforceStats
from seriatim.inputs.inforce.tasks import IN_THIS_THREAD, FileHash, Runner, stamps
from seriatim.inputs.mortality import BUILT_IN_AGE_TABLES, load_age_table, load_mortality_table
from seriatim.inputs.plans import ProductRegistry, resolve_basis
from seriatim.inputs.recorded import (
    RecordedRates,
    registry_for,
    roll_notes,
    roll_problems,
    with_recorded_treaties,
)
from seriatim.inputs.scenarios import Scenarios, open_scenarios
from seriatim.inputs.scenarios.source import is_yield
from seriatim.inputs.segment_rules import segment_problems
from seriatim.inputs.segments import (
    SegmentBasis,
    resolve_segments,
    with_indices,
    with_volatilities,
    with_yields,
)
from seriatim.inputs.standard_projection import default_ages, prescribed_rates, standard_projection_problems
from seriatim.inputs.valuation import Segment, Valuation, file_settings
from seriatim.io import storage
from seriatim.io.faults import Faults, RejectedRows
from seriatim.io.files import locate
from seriatim_kernels.reserves.standards import FORMULA_RESERVE, STANDARDS

SETTINGS, INFORCE, SCENARIOS = "valuation file", "inforce", "scenarios"
"""The role of most other input files is the key that names them."""


@dataclass(frozen=True)
class InputFile(FileHash):
    role: str


@dataclass(frozen=True)
class Block:
    """The checked inputs. The in-force's rows stay in their files, which `extracts` read."""

    valuation: Valuation
    basis: Basis
    registry: ProductRegistry
    rates: Rates
    extracts: list[Extract]
    stats: InforceStats
    segments: dict[str, SegmentBasis]
    scenarios: Scenarios
    deterministic_scenarios: Scenarios | None
    files: list[InputFile]
    stamps: dict[str, str]  # The in-force's files had these before any was opened.

    @property
    def left_out(self) -> dict[str, float]:
        """The control totals of the rows that `where` leaves out, which are empty without it."""
        return {key: sum(each.left_out[key] for each in self.extracts) for key in self.extracts[0].left_out}

    @property
    def is_compressed(self) -> bool:
        return any(COMPRESSION_WEIGHT in each.part.source_columns for each in self.extracts)

    @property
    def notes(self) -> list[str]:
        notes = [*roll_notes(self.valuation), *self.scenarios.notes]
        notes += self.deterministic_scenarios.notes if self.deterministic_scenarios else ()
        if not self.valuation.where:
            return notes
        left_out = (
            "Left out by where ({where}): {rows:,.0f} rows, {policies:,.2f} policies, "
            "face amount {face_amount:,.2f}, account value {account_value:,.2f}"
        )
        return [left_out.format(where=" ".join(self.valuation.where.split()), **self.left_out), *notes]


def check_block(valuation: Valuation, scratch: Path, runner: Runner = IN_THIS_THREAD) -> Block:
    """Read and check every input, and raise all of their problems together.

    An in-force that is not Parquet is converted into the folder `scratch`, which must outlive the block.
    """
    faults, registry = Faults(), registry_for(valuation)
    source = extracts = scenarios = deterministic = None
    with faults.collecting():
        source = open_scenarios(valuation.scenarios, valuation.format, valuation.valuation_date)
    funds = None if source is None else [name for name in source.series if not is_yield(name)]
    basis = with_recorded_treaties(valuation, resolve_basis(valuation, registry, funds, faults))
    rates = _load_rates(valuation, basis, faults)

    with faults.collecting():
        columns, before = Columns(valuation, basis, registry), _inforce_stamps(valuation)
        extracts, hashes = open_inforce(valuation, basis, columns, scratch, faults, runner)
    if extracts is None:
        raise RejectedRows(faults)
    of_plans, basis = basis.products, replace(basis, products=registry.formulas)
    files = [] if faults or source is None else _hash_files(valuation, hashes, source.files())
    stats = check_inforce(extracts, valuation, basis, rates, source is not None, scratch, faults, runner)
    # Rows may name products that no plan does, and only now is it known which they are.
    if of_rows := [basis.products[product] for _, product in stats.plans if product >= len(of_plans)]:
        faults.note(*columns.misnamed([each.part for each in extracts], [*of_plans, *of_rows]))

    # The in-force decides which series and months of the scenarios are loaded.
    segments = resolve_segments(valuation, basis, stats, faults)
    faults.note(*segment_problems(valuation, basis, stats, segments))
    faults.note(*standard_projection_problems(segments, stats, registry), *roll_problems(valuation, segments))
    last_months = with_yields(stats.last_months, segments)
    returns = with_indices(stats.funds, segments)
    if source is not None:
        with faults.collecting():
            scenarios = source.load(last_months, returns)
            segments = with_volatilities(segments, scenarios, faults)
        with faults.collecting("deterministic_scenarios: "):
            deterministic = load_deterministic(valuation, segments, last_months, returns, scenarios)
    for name, segment in segments.items():
        if scenarios and (supplied := valuation.segments.get(name, Segment()).other_assets):
            with faults.collecting(f"segments.{name}.other_assets: "):
                sets, years = (scenarios, deterministic), segment.years
                scenarios, deterministic = with_other_assets(sets, name, supplied, years, valuation.format)
                needs_both = segment.facts.has_deterministic_reserve or segment.takes_vm22_test
                if deterministic and needs_both and segment.other_assets[0] not in deterministic.series:
                    raise InputError("deterministic_file is required, as the assets depend on the scenario")
    if faults or scenarios is None:
        raise RejectedRows(faults)
    basis = replace(basis, funds=tuple(sorted(stats.funds)), treaties=tuple(sorted(stats.treaties)))
    basis = replace(basis, base_per_draw=base_per_draw(stats.waiting_base, len(scenarios.ids)))
    return Block(
        valuation, basis, registry, rates, extracts, stats, segments, scenarios, deterministic, files, before
    )


def defaults_used(block: Block) -> dict[str, dict[str, float | bool | str]]:
    """Return, for each plan and segment, the keys that were left out and the values that they took."""
    columns = block.extracts[0].names
    defaults: dict[str, dict[str, float | bool | str]] = {}
    for position, product in sorted(block.stats.plans):
        plan, formulas = block.basis.plans[position], block.basis.products[product]
        which = "" if STANDARDS[formulas.standard].is_modelled else " (carried)"
        used = defaults.setdefault(f"plans.{plan.name}{which}", {})
        for key, rule in formulas.inputs.items():
            if key in columns and key not in plan.values and blank_means_none(key, formulas, block.basis):
                used[key] = f"{rule.default_number:g} where blank"
            if key in plan.values or key in columns:
                continue
            if rule.default is not None:
                used[key] = bool(rule.default) if rule.kind == "flag" else rule.default
            elif rule.same_as or rule.optional:
                used[key] = rule.same_as or "none"
        if position in block.stats.improvement_limits and FUTURE_YEARS in used:
            used[FUTURE_YEARS] = block.stats.improvement_limits[position]
        used |= default_ages(plan, columns) if formulas.prescribed else {}
        used |= dict.fromkeys(formulas.left_out, "none")
    for name, segment in block.segments.items():
        if not segment.facts.is_modelled:
            continue
        given = block.valuation.segments.get(name, Segment()).model_dump(exclude_unset=True)
        taken: dict[str, float | bool | str] = {"standard": segment.standard, "spread": segment.spread}
        if segment.facts.holds_assets:
            taken |= {"starting_assets": "solved", "borrowing_spread": segment.spread}
        defaults[f"segments.{name}"] = {key: value for key, value in taken.items() if given.get(key) is None}
        if segment.hedging and segment.hedging.targets:
            unset = (key for key in ("holding_cost", "error_factor") if key not in given["hedging"])
            defaults[f"segments.{name}.hedging"] = {key: getattr(segment.hedging, key) for key in unset}
    return {table: used for table, used in defaults.items() if used}


def unread_columns(block: Block) -> list[str]:
    """Return the in-force's columns that no expression and no plan with rows reads."""
    keys = {*IDENTIFYING, *template_columns(block.basis.plans[plan] for plan, _ in block.stats.plans)}
    keys.update(key.column for key in block.basis.table_keys)
    keys.update(key for _, product in block.stats.plans for key in block.basis.products[product].inputs)
    keys.update([FORMULA_RESERVE] * block.valuation.statutory)
    read = {header for key, header in block.extracts[0].names.items() if key in keys}
    read.add(COMPRESSION_WEIGHT)
    read.update(Columns(block.valuation, block.basis, block.registry).in_expressions)
    present = dict.fromkeys(name for extract in block.extracts for name in extract.part.source_columns)
    return [name for name in present if name not in read]


def files_named(valuation: Valuation) -> list[str]:
    """Return every file and folder that a valuation reads, so that no output replaces one."""
    files = list(valuation.files)
    for _, source in file_settings(valuation):
        files.append(storage.absolute(source))
        with contextlib.suppress(InputError):
            files += [file.location for file in locate(source)]
    return files


def require_unchanged(block: Block) -> None:
    """Refuse a block if a file of its in-force has been changed, added or removed since the check began."""
    if changed := block.stamps.items() ^ _inforce_stamps(block.valuation).items():
        raise RunError(f"{storage.redact(min(changed)[0])} changed while it was being checked; run again.")


def _inforce_stamps(valuation: Valuation) -> dict[str, str]:
    files = locate(valuation.inforce) if isinstance(valuation.inforce, str | os.PathLike) else []
    return stamps([file.location for file in files])


def _load_rates(valuation: Valuation, basis: Basis, faults: Faults) -> Rates:
    rates = {}
    defined = {name_key("table", name) for name in valuation.mortality_tables}
    to_close = {name_key("table", name): name for name in valuation.close_tables}
    for key, name in to_close.items():
        if key not in defined:
            hint = suggestion(name, valuation.mortality_tables)
            faults.note(f"close_tables: there is no table {name} under [mortality_tables]; {hint}")
    for name, source in valuation.mortality_tables.items():
        if isinstance(source, RecordedRates):
            rates[name] = source.rates
            continue
        with faults.collecting(f"mortality_tables.{name}: "):
            table = load_mortality_table(source, valuation.format, name=name)
            rates[name] = (table.closed() if name_key("table", name) in to_close else table).rates
    for name in basis.age_tables:
        with faults.collecting(f"{AGE_TABLES}{name}: "):
            source = valuation.age_tables[name] if name in valuation.age_tables else BUILT_IN_AGE_TABLES[name]
            if not isinstance(source, RecordedRates):
                source = RecordedRates(load_age_table(source, valuation.format, name=name))
            rates[AGE_TABLES + name] = source.rates
    return rates | (prescribed_rates() if basis.prescribed_segments else {})


def _hash_files(valuation: Valuation, inforce: list[FileHash], scenarios: list[str]) -> list[InputFile]:
    files = [(SETTINGS, FileHash.of(file)) for file in valuation.files]
    files += [(INFORCE, file) for file in inforce]
    files += [(SCENARIOS, FileHash.of(location)) for location in scenarios]
    for role, source in file_settings(valuation):
        if role not in (INFORCE, SCENARIOS):
            files += [(role, FileHash.of(file.location)) for file in locate(source)]
    return [InputFile(**vars(file), role=role) for role, file in files]
