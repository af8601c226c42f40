"""NumPy over policies and scenarios, a few policies at a time so that the arrays stay in the cache."""

import numpy as np

from baselines.annuity_inputs import CAP, FLOOR, INTERCEPT, KEPT, MONTHS, SLOPE, Annuities

POLICIES_AT_ONCE = 8


def net_cashflow(block: Annuities) -> np.ndarray:
    total = np.zeros((MONTHS + 1, block.returns.shape[1]))
    half_grown, grown = KEPT * (1 + block.returns / 2), KEPT * (1 + block.returns)
    for first in range(0, len(block.face), POLICIES_AT_ONCE):
        some = slice(first, first + POLICIES_AT_ONCE)
        face = block.face[some, None]
        account = np.repeat(block.deposit[some, None], total.shape[1], axis=1)
        alive = np.ones_like(account)
        for t in range(MONTHS):
            mid = account * half_grown[t]
            rate = block.lapse_rate[t]
            staying = np.clip(
                (1 - rate * INTERCEPT) + rate * SLOPE * face / mid, 1 - rate * CAP, 1 - rate * FLOOR
            )
            staying **= 1 / 12
            deaths = alive * block.death_rate[t, some, None]
            total[t] += (1 - KEPT) * np.einsum("ps,ps->s", alive, account) - block.expense[t] * alive.sum(
                axis=0
            )
            total[t] -= np.einsum("ps,ps->s", deaths, np.maximum(face - mid, 0))
            survivors = alive - deaths
            alive = survivors * staying
            total[t] += block.surrender_charge[t] * np.einsum("ps,ps->s", survivors - alive, mid)
            account *= grown[t]
        total[MONTHS] -= np.einsum("ps,ps->s", alive, np.maximum(face - account, 0))
    total[0] -= block.issue_costs
    return total
