"""Apply a move in equities on the valuation date to accounts and to hedges."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from seriatim.analysis.shocks.shock import Shock
from seriatim.errors import InputError, suggestion
from seriatim.inputs.basis import name_key
from seriatim.inputs.inforce.policies import Policies
from seriatim.inputs.plans import is_share
from seriatim.inputs.segments import SegmentBasis
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.dsl.state import GENERAL_SHARE
from seriatim_kernels.esg.funds import BLENDS, BOND_FUNDS, FUNDS
from seriatim_kernels.ir.graph import Formulas, needed
from seriatim_kernels.ir.measures import equity_exposure


def in_equities(fund: str) -> float:
    """Return the share in equities of one of the Academy's funds. Any other fund is all in equities."""
    if fund in BLENDS:
        return sum(share * in_equities(part) for part, share in BLENDS[fund].items())
    return float(fund not in BOND_FUNDS)


def repriced(policies: Policies, funds: Sequence[str], shock: Shock) -> dict[str, Floats]:
    """Return the inputs that hold the separate account, once equities move on the valuation date."""
    formulas, inputs = policies.formulas, policies.formulas.inputs
    if (exposure := equity_exposure(formulas)) is None:
        raise InputError(
            f"It is not clear what product {formulas.name} holds in each fund. Mark its inputs with "
            "invested_in=, or shock those inputs instead."
        )
    shares = _equity_shares(funds, shock.funds or {})
    held = {funds[int(i)] for key in exposure.values() for i in policies.values[key].drop_nulls().unique()}
    if unknown := sorted(held - shares.keys()):
        raise InputError(f"Give each fund's share in equities, as in funds={dict.fromkeys(unknown, 1)}.")
    by_fund = 1 + (shock.apply(1) - 1) * np.array([shares.get(fund, 0.0) for fund in funds])

    def value_of(key: str) -> Floats:
        return policies.values[key].fill_null(0).to_numpy()

    growth, moved = {key: by_fund[value_of(fund).astype(int)] for key, fund in exposure.items()}, {}
    # What is in the general account stays as it is.
    fixed = [index for name, index in formulas.opening.state.items() if name == GENERAL_SHARE]
    read = (formulas.nodes[index].input for index in needed(formulas, fixed))
    growth |= {key: np.ones(1) for key in read if key and key not in growth}
    for whole in (key for key in exposure if inputs[key].part_of not in exposure):
        account, overall = value_of(whole), growth[whole]
        parts = [key for key in growth if inputs[key].part_of == whole]
        for key in parts:
            share = value_of(key) if is_share(inputs[key]) else _ratio(value_of(key), account, otherwise=0)
            overall = overall + share * (growth[key] - growth[whole])
        moved[whole] = account * overall
        for key in parts:
            # With nothing in the account, shares only say where premiums go.
            drift = np.where(account > 0, _ratio(growth[key], overall, otherwise=1), 1)
            moved[key] = value_of(key) * (drift if is_share(inputs[key]) else growth[key])
    # A guarantee that is the account by default does not fall with it.
    return moved | {key: value_of(key) for key, rule in inputs.items() if rule.same_as in moved}


def held_in_funds(formulas: Formulas) -> set[str]:
    """Return every input that `repriced` may return for a product."""
    exposed = set(equity_exposure(formulas) or ())
    exposed |= {key for key, rule in formulas.inputs.items() if rule.part_of in exposed}
    return exposed | {key for key, rule in formulas.inputs.items() if rule.same_as in exposed}


def move_hedges(name: str, segment: SegmentBasis, shock: Shock) -> SegmentBasis:
    """Return the segment once the indices of the hedges that it holds have moved with equities."""
    if not (segment.hedging and segment.hedging.held):
        return segment
    if shock.only is not None:
        raise InputError(f"Segment {name} holds hedges, which move with the whole market; leave out only=.")
    given = {name_key("fund", fund): share for fund, share in (shock.funds or {}).items()}
    shares = {index: given.get(name_key("fund", index), in_equities(index)) for index in segment.indices}
    growth = {index: 1 + (shock.apply(1) - 1) * share for index, share in shares.items()}
    return replace(segment, hedging=segment.hedging.after_move(growth))


def _equity_shares(funds: Sequence[str], given: Mapping[str, float]) -> dict[str, float]:
    """Return each fund's share in equities: as given, or else as the Academy's fund of that name has."""
    shares = {fund: in_equities(fund) for fund in FUNDS}
    known = {name_key("fund", fund): fund for fund in funds}
    for name, share in given.items():
        if name_key("fund", name) not in known:
            raise InputError(f"No policy holds a fund {name}; {suggestion(name, funds)}")
        shares[known[name_key("fund", name)]] = share
    return shares


def _ratio(top: Floats, bottom: Floats, otherwise: float) -> Floats:
    return np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1), otherwise)
