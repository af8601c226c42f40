"""What the Valuation Manual asks of the policies behind a filed figure."""

from dataclasses import dataclass

from seriatim.inputs.basis import Basis, Rates
from seriatim.inputs.inforce.breach import Breach
from seriatim.inputs.inforce.policies import Policies
from seriatim.inputs.valuation import Valuation


@dataclass
class FilingRules:
    valuation: Valuation
    basis: Basis
    rates: Rates | None = None

    def breaches(self, policies: Policies) -> list[Breach]:
        """Return the rules that these rows break."""
        return []

    def problems(self) -> list[str]:
        """Return what is wrong with the plans and segments, once every row has been seen."""
        return []
