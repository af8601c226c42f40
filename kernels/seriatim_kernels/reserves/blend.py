"""A reserve that is a blend of two runs: with a future hedging strategy, and without it."""

import math
from typing import Self

from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.reserves.cte import RESERVE_LEVEL, Sample, Tail, tail


class Blend:
    """A segment's best-efforts run knows its adjusted run if it has a future hedging strategy.

    The reserve is best + E * max(0, adjusted - best), on the two CTEs (section 9.C.3 of VM-21 and VM-22).
    """

    adjusted: Self | None
    error_factor: float
    sample: Sample

    @property
    def outcomes(self) -> Floats:
        """These are this run's own scenario reserves."""
        raise NotImplementedError

    def own_tail(self, level: float = RESERVE_LEVEL) -> Tail:
        """Return the CTE of this run alone."""
        return tail(self.outcomes, level, self.sample)

    def runs(self, level: float = RESERVE_LEVEL) -> list[tuple[float, Self]]:
        """Return each run that counts at this level, after its share of the CTE."""
        if self.adjusted is None or self.adjusted.own_tail(level).cte <= self.own_tail(level).cte:
            return [(1.0, self)]
        return [(1 - self.error_factor, self), (self.error_factor, self.adjusted)]

    def tail(self, level: float = RESERVE_LEVEL) -> Tail:
        """Return the blended CTE. Its standard error takes the runs' errors to move together."""
        parts = [[share * each for each in run.own_tail(level)] for share, run in self.runs(level)]
        return Tail(*map(math.fsum, zip(*parts, strict=True)))
