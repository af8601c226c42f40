"""The corrections to how reserves follow from cash flows, and how far they move an earlier run's figures.

A run keeps the figures that it recorded. Where a later correction explains a difference, `verify` reports
the difference instead of failing. To add a correction, raise METHOD_VERSION in manifest.py and list it here.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from seriatim.inputs.net_premium_rules import NPR_INTEREST
from seriatim.inputs.segments import SegmentBasis
from seriatim.projection.totals import GROSS
from seriatim.runs.folder import FILED_TOTALS
from seriatim.runs.record import Record
from seriatim.standards.net_premiums import DEFERRED_PREMIUM, NET_PREMIUM_RESERVE
from seriatim_kernels.ir.graph import Formulas
from seriatim_kernels.ir.record import record as record_formulas
from seriatim_kernels.products.term import term
from seriatim_kernels.reserves.net_premium import not_fixed_at_issue, premium_formulas

_ROUNDING = 1e-9
_OWN_FIGURES = ("stochastic_reserve", "standard_error", "starting_assets", "deterministic_reserve")
"""These figures of a segment depend on no other segment."""


@dataclass(frozen=True)
class Correction:
    version: int
    """This is the first `method_version` that has the correction."""
    description: str
    applies_to: Callable[[SegmentBasis], bool]


CORRECTIONS = (
    Correction(2, "bonds that outlast the liabilities now bear their gain or loss", lambda s: bool(s.bonds)),
)


class MethodChanges:
    """The corrections that came after a run was made, and the figures that they have been found to move."""

    def __init__(self, record: Record) -> None:
        self._record, self._moved = record, list[str]()
        later = [each for each in CORRECTIONS if each.version > record.manifest.method_version]
        self.segments = {
            name: descriptions
            for name, segment in record.segments.items()
            if (descriptions := [each.description for each in later if each.applies_to(segment)])
        }
        """This holds the corrections of each segment that has any."""

    def lines(self) -> tuple[str, ...]:
        """Return the corrections and what they moved, or nothing if they moved nothing."""
        causes = [f"Segment {name}: {'; '.join(each)}." for name, each in self.segments.items()]
        return (*causes, *self._moved) if self._moved else ()

    def explains_figure(self, key: str, was: object, now: object) -> bool:
        """Return whether a correction may move this key of the summary, and note how far it has moved.

        A correction to one segment also moves the totals, and the shares of its category's minimum reserve.
        """
        others = self._record.segments.keys() - self.segments.keys()
        fixed = {
            "policies",
            "scenarios",
            *(f"segments.{name}.{each}" for name in others for each in _OWN_FIGURES),
        }
        if not self.segments or key in fixed or key.endswith(("separate_account", "pimr")):
            return False
        is_reported = key.endswith(("_reserve", "exclusion_ratio"))
        if is_reported and isinstance(was, float) and isinstance(now, float) and _differ(was, now):
            style = ".2%" if key.endswith("ratio") else ",.2f"
            share = f", {now / was - 1:+.2%}" if was > 0 and key.endswith("reserve") else ""
            self._moved.append(
                f"  {key}: recorded {was:{style}}, now {now:{style}} ({now - was:+{style}}{share})"
            )
        return True

    def explains_net_premium(self, segment: str, measure: str, was: float, now: float) -> bool:
        """Return whether a filed total differs because net premiums now follow the product's own premiums."""
        is_net_premium = measure.removeprefix(f"{GROSS}_") in (NET_PREMIUM_RESERVE, DEFERRED_PREMIUM)
        if not (is_net_premium and self._own_premiums and _differ(was, now)):
            return False
        self._moved.append(
            f"Segment {segment}: net premiums now follow the product's own premiums. Its {measure} was "
            f"recorded as {was:,.2f}, and is now {now:,.2f}."
        )
        return True

    def refuses_net_premiums(self) -> bool:
        """Return whether the run has a product for which net premiums can no longer be worked out."""
        for premiums in self._own_premiums:
            if source := not_fixed_at_issue(premiums):
                self._moved.append(
                    f"The premiums of product {premiums.name} depend on {source}, so npr now refuses it. "
                    f"The run's {FILED_TOTALS} matches its hash, but was not worked out again."
                )
                return True
        return False

    @cached_property
    def _own_premiums(self) -> list[Formulas]:
        """These premium formulas differ from built-in term's, which method 1 assumed for every product."""
        products = self._record.model.basis.products if self._record.manifest.method_version == 1 else ()
        return [
            premiums
            for product in products
            if NPR_INTEREST in product.inputs
            and (premiums := premium_formulas(product)).steps
            != premium_formulas(record_formulas(term, product.features)[0]).steps
        ]


def _differ(was: float, now: float) -> bool:
    return not math.isclose(was, now, rel_tol=_ROUNDING, abs_tol=_ROUNDING)
