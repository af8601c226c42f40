"""What a move in equity prices does to accounts, by the funds that they are in."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from seriatim.errors import InputError, suggestion
from seriatim.inputs.basis import name_key
from seriatim.inputs.inforce.policies import Policies
from seriatim.inputs.plans import is_share
from seriatim_kernels.academy.funds import BLENDS, BOND_FUNDS, EQUITY_FUNDS
from seriatim_kernels.assets import Floats
from seriatim_kernels.formulas.graph import Formulas, Step


def fund_inputs(formulas: Formulas) -> list[str]:
    """Return the inputs that name the funds of a separate account. An index that is only read is not held."""
    is_empty = formulas.steps[formulas.opening.state["account"]] == Step("constant", name="0.0")
    if is_empty or not formulas.has_separate_account:
        return []
    return [key for key, rule in formulas.inputs.items() if rule.kind == "fund"]


def equity_shares(funds: Sequence[str], given: Mapping[str, float], groups: Iterable[Policies]) -> Floats:
    """Return each fund's share in equities: as given, or else as the Academy's fund of that name has.

    Only the funds that these policies hold must have one.
    """
    shares = dict.fromkeys(EQUITY_FUNDS, 1.0) | dict.fromkeys(BOND_FUNDS, 0.0)
    for blend, parts in BLENDS.items():
        shares[blend] = sum(weight * shares[part] for part, weight in parts.items())
    held = {name_key("fund", fund): fund for fund in funds}
    for name, share in given.items():
        if name_key("fund", name) not in held:
            raise InputError(f"no policy holds a fund {name}; {suggestion(name, funds)}")
        shares[held[name_key("fund", name)]] = share
    in_accounts = {
        funds[int(position)]
        for policies in groups
        for key in fund_inputs(policies.formulas)
        for position in policies.values[key].drop_nulls().unique()
    }
    if unknown := sorted(in_accounts - shares.keys()):
        raise InputError(f"say how much of each fund is in equities, as in funds={dict.fromkeys(unknown, 1)}")
    return np.array([shares.get(fund, 0.0) for fund in funds])


def repriced(policies: Policies, growth: Floats) -> dict[str, Floats]:
    """The inputs that hold the account, once each fund has been multiplied by its `growth`.

    The account is the input that opens it. Its parts are in the fund of their own table, and the rest in the
    one fund that has none.
    """
    formulas, inputs = policies.formulas, policies.formulas.inputs
    values = {key: policies.values[key].fill_null(0).to_numpy() for key in inputs}
    funds = {key: growth[values[key].astype(int)] for key in fund_inputs(formulas)}
    if not funds:
        return {}
    opening = formulas.steps[formulas.opening.state["account"]]
    parts = {
        key: fund
        for key, rule in inputs.items()
        for fund in funds
        if rule.part_of == opening.name and fund.rpartition(".")[0] == key.rpartition(".")[0]
    }
    rest = funds.keys() - parts.values()
    if opening.operation != "input" or len(rest) != 1:
        raise InputError(
            f"it is not clear what product {formulas.name} holds in each fund; shock its own inputs"
        )

    account, main = values[opening.name], funds[rest.pop()]
    overall = main.copy()
    for key, fund in parts.items():
        share = values[key] if is_share(inputs[key]) else _ratio(values[key], account, otherwise=0)
        overall += share * (funds[fund] - main)
    moved = {opening.name: account * overall}
    for key, fund in parts.items():
        # With nothing in the account, shares only say where premiums go.
        drift = np.where(account > 0, _ratio(funds[fund], overall, otherwise=1), 1)
        moved[key] = values[key] * (drift if is_share(inputs[key]) else funds[fund])
    # A guarantee that is the account by default does not fall with it.
    return moved | {key: values[key] for key, rule in inputs.items() if rule.same_as in moved}


def _ratio(top: Floats, bottom: Floats, otherwise: float) -> Floats:
    return np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1), otherwise)
