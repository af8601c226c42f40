"""VM-20's deterministic scenarios: scenario 12 for the reserve, and all 16 for the exclusion ratio test."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from seriatim.errors import InputError
from seriatim.inputs.scenarios import Scenarios, open_scenarios
from seriatim.inputs.scenarios.generated import SixteenScenarios
from seriatim.inputs.segments import SegmentBasis
from seriatim.inputs.valuation import Valuation

BASELINE_SCENARIO, VALUATION_SCENARIO = 9, 12
SIXTEEN = list(range(1, 17))


def load_deterministic(
    valuation: Valuation,
    segments: Mapping[str, SegmentBasis],
    needs: Mapping[str, int],
    funds: Collection[str],
    stochastic: Scenarios | None,
) -> Scenarios | None:
    if (settings := valuation.deterministic_scenarios) is None:
        return None
    if all(segment.standard != "vm20" for segment in segments.values()):
        raise InputError("only vm20 segments use them, and there is none; remove the table")
    source = (SixteenScenarios if settings.generator else open_scenarios)(settings, valuation.format)
    scenarios = source.load(needs, funds)
    ids = scenarios.ids.tolist()
    if ids not in (SIXTEEN, [VALUATION_SCENARIO]):
        raise InputError(
            f"{source.name} has {len(ids):,} numbered from {ids[0]} to {ids[-1]}. Give the NAIC's scenarios "
            f"1 to 16 or, for the deterministic reserve alone, the one numbered {VALUATION_SCENARIO}"
        )
    tested = [name for name, segment in segments.items() if segment.stochastic_exclusion == "ratio_test"]
    if tested and ids != SIXTEEN:
        raise InputError(
            f"the ratio test of segment {tested[0]} needs all 16, but {source.name} has only one"
        )
    return replace(scenarios, notes=tuple(f"Deterministic scenarios: {note}" for note in scenarios.notes))
