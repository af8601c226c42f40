"""From a run's exact totals to the figures of its filing."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from seriatim.errors import RunError
from seriatim.inputs.deterministic import BASELINE_SCENARIO, SIXTEEN, VALUATION_SCENARIO
from seriatim.inputs.scenarios import Scenarios
from seriatim.inputs.segments import SegmentBasis
from seriatim.valuation.filing.figures import Figures, SegmentFigures
from seriatim.valuation.filing.minimum import with_minimum_reserves
from seriatim.valuation.filing.net_premiums import DEFERRED_PREMIUM, NET_PREMIUM_RESERVE
from seriatim.valuation.filing.reinsurance import (
    ceded_segments,
    gross_part,
    gross_segments,
    gross_totals,
    not_given_gross,
)
from seriatim.valuation.filing.totalling import BENEFITS
from seriatim.valuation.record import Record
from seriatim.valuation.reserving import (
    SegmentReserve,
    account_of,
    floats_of,
    liabilities_of,
    reserve_segments,
)
from seriatim.valuation.totals import Totals
from seriatim_kernels.reserves import deterministic_reserves

_MINIMUM = ("due_and_deferred_premium", "reserving_category", "excluded", "minimum_reserve")
_DEPENDING_ON = {
    "net_premium_reserve": ("net_premium_reserve", *_MINIMUM),
    "due_and_deferred_premium": _MINIMUM,
    "additional_standard_projection_amount": ("aggregate_reserve",),
}


def net_and_gross(
    segments: Mapping[str, SegmentBasis], reserves: Mapping[str, SegmentReserve], record: Record
) -> tuple[Figures, Figures | None]:
    """There are gross figures only if something is ceded."""
    totals, scenarios = record.filed_totals, record.deterministic_scenarios
    net = {name: _figures(name, segments[name], reserves[name], totals, scenarios) for name in segments}
    filed = Figures(with_minimum_reserves(net, segments))
    if not (ceded := ceded_segments(record.totals)):
        return filed, None

    before = gross_segments({name: segments[name] for name in ceded})
    reserves = reserve_segments(before, gross_totals(record.totals), record.scenarios)
    gross = net | {
        name: _figures(name, before[name], reserves[name], gross_part(totals), scenarios) for name in ceded
    }
    gross = with_minimum_reserves(gross, {**segments, **before})
    # A total that lacks one segment's part is no total, so every segment goes without.
    for key in not_given_gross(segments[name] for name in ceded):
        unknown: dict[str, Any] = dict.fromkeys(_DEPENDING_ON[key])
        gross = {name: replace(figures, **unknown) for name, figures in gross.items()}
    return filed, Figures(gross)


def _figures(
    name: str, segment: SegmentBasis, reserve: SegmentReserve, totals: Totals, scenarios: Scenarios | None
) -> SegmentFigures:
    def amount(given: float | None, measure: str) -> float | None:
        if given is None and ((name, measure) in totals or segment.reserving_category):
            return float(floats_of(totals, name, measure, 1)[0, 0])
        return given

    additional = segment.additional_standard_projection_amount
    figures = SegmentFigures(
        reserve.stochastic_reserve,
        net_premium_reserve=amount(segment.net_premium_reserve, NET_PREMIUM_RESERVE),
        due_and_deferred_premium=amount(segment.due_and_deferred_premium, DEFERRED_PREMIUM),
        aggregate_reserve=None if additional is None else reserve.stochastic_reserve + additional,
    )
    if segment.standard != "vm20" or scenarios is None:
        return figures

    benefits = np.zeros((segment.months, len(scenarios.ids)))
    for measure in BENEFITS:
        benefits += floats_of(totals, name, measure, segment.months)
    liabilities, account = liabilities_of(name, segment, totals), account_of(segment, scenarios)
    needed, benefit_values = deterministic_reserves(liabilities, benefits, account, segment.pimr)
    if not np.isfinite(needed).all():
        raise RunError(
            f"Segment {name} has a deterministic reserve that is not a number; look at its yields."
        )
    by_scenario = dict(zip(scenarios.ids.tolist(), needed.tolist(), strict=True))
    figures = replace(figures, deterministic_reserve=by_scenario[VALUATION_SCENARIO])
    if list(by_scenario) != SIXTEEN:
        return figures

    worst_other = max(amount for number, amount in by_scenario.items() if number != BASELINE_SCENARIO)
    value = float(benefit_values[SIXTEEN.index(BASELINE_SCENARIO)])
    return replace(
        figures,
        adjusted_reserves={str(number): amount for number, amount in by_scenario.items()},
        present_value_of_benefits=value,
        exclusion_ratio=(worst_other - by_scenario[BASELINE_SCENARIO]) / value if value > 0 else None,
    )
