"""heavylight: cached recursive methods over NumPy arrays, in its memory-optimised mode."""

import numpy as np
from heavylight import LightModel

from baselines.annuity_inputs import CAP, FLOOR, INTERCEPT, KEPT, MONTHS, SLOPE, Annuities

POLICIES_AT_ONCE = 20


class Annuity(LightModel):
    def __init__(self, block: Annuities) -> None:
        super().__init__(agg_function=None)
        self.Block, self.Some = block, slice(0, 1)
        self.Total = np.zeros((MONTHS + 1, block.returns.shape[1]))

    def account(self, t: int) -> np.ndarray:
        if t == 0:
            return np.repeat(self.Block.deposit[self.Some, None], self.Total.shape[1], axis=1)
        return self.account(t - 1) * (KEPT * (1 + self.Block.returns[t - 1]))

    def alive(self, t: int) -> np.ndarray:
        return (
            np.ones_like(self.account(0))
            if t == 0
            else self.alive(t - 1) - self.deaths(t - 1) - self.lapses(t - 1)
        )

    def mid(self, t: int) -> np.ndarray:
        return self.account(t) * (KEPT * (1 + self.Block.returns[t] / 2)) if t < MONTHS else self.account(t)

    def deaths(self, t: int) -> np.ndarray:
        return self.alive(t) * self.Block.death_rate[t, self.Some, None] if t < MONTHS else self.alive(t)

    def lapses(self, t: int) -> np.ndarray | float:
        if t == MONTHS:
            return 0.0
        factor = np.clip(INTERCEPT - SLOPE * self.Block.face[self.Some, None] / self.mid(t), FLOOR, CAP)
        return (self.alive(t) - self.deaths(t)) * (1 - (1 - self.Block.lapse_rate[t] * factor) ** (1 / 12))

    def net_cashflow(self, t: int) -> None:
        """Those who mature are counted as deaths, since both are paid at least the face amount."""
        cash = -self.deaths(t) * np.maximum(self.Block.face[self.Some, None] - self.mid(t), 0)
        if t < MONTHS:
            cash += self.alive(t) * (self.account(t) * (1 - KEPT) - self.Block.expense[t])
            cash += self.lapses(t) * self.mid(t) * self.Block.surrender_charge[t]
        self.Total[t] += cash.sum(axis=0)


def net_cashflow(block: Annuities) -> np.ndarray:
    model = Annuity(block)
    for first in range(0, len(block.face), POLICIES_AT_ONCE):
        model.Some = slice(first, first + POLICIES_AT_ONCE)
        model.RunOptimized() if first else model.RunModel(MONTHS)
    model.Total[0] -= block.issue_costs
    return model.Total
