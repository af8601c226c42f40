"""The figures of a filing: each standard's method applied to its segments, net and gross of reinsurance."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from seriatim.inputs.filing_rules import borrowing_problems
from seriatim.inputs.segment_rules import guardrail_problems
from seriatim.inputs.segments import SegmentBasis, filing_standard
from seriatim.projection.chunks import RowSource
from seriatim.projection.totals import GROSS, NET, TotalsByBasis, add_bases_into, floats_of
from seriatim.runtime.executor import Executor
from seriatim.standards.figures import Figures, FiguresBySegment, Method, ProjectedBlock, SegmentFigures
from seriatim.standards.formula import Formula
from seriatim.standards.month_in_progress import added_to_stochastic_reserves, total_month_in_progress
from seriatim.standards.net_premiums import DEFERRED_PREMIUM, NET_PREMIUM_RESERVE
from seriatim.standards.reinsurance import ceded_segments, gross_segments, totals_on
from seriatim.standards.reserves import COLLAR, Reserves, SegmentReserve, Segments, reserve_segments
from seriatim.standards.standard_projection import with_standard_projection
from seriatim.standards.statutory import with_statutory_reserves
from seriatim.standards.vm20 import VM20, cash_value_problems, collar_admits
from seriatim.standards.vm21 import VM21
from seriatim.standards.vm22 import VM22
from seriatim_kernels.dsl.product import Standard

METHODS: dict[Standard, Method] = {
    "vm20": VM20(),
    "vm21": VM21(),
    "vm22": VM22(),
    "formula": Formula(),
    "pv": Method(),
    "market_consistent": Method(),
}


async def total_for_filing(
    executor: Executor, block: ProjectedBlock, sources: Sequence[RowSource]
) -> TotalsByBasis:
    """Run the further passes that the standards need, and return their totals. There may be none."""
    totals = await total_month_in_progress(executor, block, sources)
    for method in METHODS.values():
        add_bases_into(totals, await method.project(executor, block, sources))
    return totals


def stores_filed_totals(segments: Segments, has_deterministic_scenarios: bool) -> bool:
    """Return whether `total_for_filing` will make any pass."""
    return has_deterministic_scenarios or any(
        each.has_npr or each.month_in_progress or not each.facts.is_modelled for each in segments.values()
    )


def net_figures(block: ProjectedBlock, reserves: Reserves) -> Figures:
    """Return the figures net of reinsurance, which need no totals of what is ceded."""
    return _combined(block.segments, _segment_figures(block.segments, reserves, NET, block), NET, block)


def net_and_gross(block: ProjectedBlock, reserves: Reserves) -> tuple[Figures, Figures | None]:
    """Return the figures net of reinsurance and, if anything is ceded, the gross ones."""
    segments = block.segments
    own = _segment_figures(segments, reserves, NET, block)
    net = _combined(segments, own, NET, block)
    if not (ceded := gross_segments(segments, block.totals_by_basis)):
        return net, None

    reserves = reserve_segments(ceded, totals_on(GROSS, block.totals_by_basis), block.scenarios)
    own |= _segment_figures(ceded, reserves, GROSS, block)
    gross = _combined({**segments, **ceded}, own, GROSS, block)
    # If one segment gives an amount only net, every segment goes without the figures that need it, since
    # their total would be incomplete.
    unknown: dict[str, Any] = {
        figure: None
        for name, segment in ceded.items()
        for key, figures in METHODS[segment.standard].figures_needing.items()
        if getattr(segment, key) is None and getattr(segments[name], key) is not None
        for figure in figures
    }
    found = {name: replace(figures, **unknown) for name, figures in gross.segments.items()}
    for name in (name for name, segment in segments.items() if segment.annuity_category):
        # The outcome of VM-22's tests is part of no total, and decides how the segment is allocated.
        found[name] = replace(found[name], excluded=gross.segments[name].excluded)
    return net, Figures(found)


def filing_problems(block: ProjectedBlock, reserves: Reserves, filed: Figures) -> Iterator[str]:
    """Yield each reason why a segment's minimum or aggregate reserve cannot be given."""
    for name, segment in block.segments.items():
        if filing_standard(segment):
            problems = [
                *borrowing_problems(segment),  # `Run.with_assets` may have changed the spreads.
                *guardrail_problems(segment),
                *_collar_problems(segment, reserves[name], filed.segments[name]),
                *cash_value_problems(name, segment, block.totals_by_basis),
            ]
            yield from (f"segments.{name}.{problem}" for problem in problems)


def is_outside_collar(reserve: SegmentReserve, figures: SegmentFigures) -> bool:
    """Return whether a segment's starting assets are far enough from a positive reserve to distort it."""
    stochastic = reserve.stochastic_reserve
    is_far = stochastic > 0 and abs(reserve.assets - stochastic) > COLLAR * stochastic
    return reserve.facts.holds_assets and is_far and not _is_admitted(figures, reserve.assets)


def _segment_figures(
    segments: Segments, reserves: Reserves, basis: str, block: ProjectedBlock
) -> FiguresBySegment:
    # A segment that is only netted with those that cede has no gross totals.
    cedents = ceded_segments(segments, block.totals_by_basis)
    retained = {key: sums for key, sums in block.filed_totals[NET].items() if key[0] not in cedents}
    found, totals = {}, retained | block.filed_totals.get(basis, {})
    allowances = added_to_stochastic_reserves(segments, reserves, basis, block)
    for name, segment in segments.items():
        # A plan may ask for net premium reserves under any standard. A segment's own amount replaces them.
        amounts = {key: getattr(segment, key) for key in (NET_PREMIUM_RESERVE, DEFERRED_PREMIUM)}
        for key, given in amounts.items():
            if given is None and ((name, key) in totals or segment.reserving_category):
                amounts[key] = floats_of(totals, name, key, 1).item()
        figures = SegmentFigures(
            reserves[name].stochastic_reserve, month_in_progress=allowances.get(name), **amounts
        )
        found[name] = METHODS[segment.standard].add_segment_figures(name, segment, figures, totals, block)
    return with_standard_projection(segments, reserves, found, basis, block)


def _combined(segments: Segments, figures: FiguresBySegment, basis: str, block: ProjectedBlock) -> Figures:
    """Return the segments' own figures with those that they determine together, on one basis."""
    found = dict(figures)
    for standard, method in METHODS.items():
        own = {name: segment for name, segment in segments.items() if segment.standard == standard}
        found |= method.add_group_figures(own, {name: found[name] for name in own})
    return Figures(with_statutory_reserves(segments, found, totals_on(basis, block.totals_by_basis)))


def _is_admitted(figures: SegmentFigures, assets: float, unmodelled_risks: float = 0.0) -> bool:
    """Return whether the assets suit the filed reserve, which may be well above the stochastic one."""
    if figures.aggregate_reserve is None:
        return collar_admits(figures, assets, unmodelled_risks)
    # VM-21 section 4.D.1.a starts from about the statutory reserve, which includes the additional amount.
    return figures.stochastic_reserve <= assets <= (1 + COLLAR) * figures.aggregate_reserve


def _collar_problems(
    segment: SegmentBasis, reserve: SegmentReserve, figures: SegmentFigures
) -> Iterator[str]:
    # Given assets move only the stochastic reserve, so they do not matter once that is excluded.
    if segment.starting_assets is None or figures.excluded:
        return
    assets, stochastic = reserve.assets, reserve.stochastic_reserve
    is_near = abs(assets - stochastic) <= COLLAR * abs(stochastic) + 1e-9 * abs(reserve.separate_account)
    if not (is_near or _is_admitted(figures, assets, segment.unmodelled_risks)):
        yield (
            f"starting_assets come to {assets:,.0f} with the separate account and less the pimr, and give a "
            f"stochastic reserve of {stochastic:,.0f}. A filed reserve needs them within the collar of "
            "98% to 102% of the reserve (VM-20 section 7.D.3); leave starting_assets out to have them solved"
        )
