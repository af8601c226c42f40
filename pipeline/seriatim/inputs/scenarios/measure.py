"""Recognise and check the series that say how scenarios count: weights, antithetic pairs and deflators."""

import re
from collections.abc import Collection

import numpy as np

from seriatim.errors import InputError
from seriatim_kernels.assets.accounts import Floats, bond_equivalent_growth, discount_factors
from seriatim_kernels.esg.hull_white import DEFLATOR
from seriatim_kernels.reserves.cte import Sample

OF_SAMPLE = WEIGHT, PAIR = "weight", "antithetic_pair"  # Each has one value for a whole scenario.
SPELLINGS = {
    WEIGHT: r"((scenario|scen|path|probability|importance|sampling)_)?"
    r"(weight|wt|wgt|prob|probability|probabilitie|likelihood|likelihood_ratio|count)s?",
    PAIR: PAIR,
    DEFLATOR: r"((scenario|stochastic|state_price)_)?deflators?"
    r"|sdf|stochastic_discount_factor|pricing_kernel|state_price_density",
}
DISCOUNT = re.compile(r"(.+_)?discount(_factor)?s?|df|numeraire")
"""Real-world sets have such columns too, so only a price asks whether one holds the deflators."""
DEFLATOR_TOLERANCE = 0.015  # In a year, a swap spread or a liquidity premium moves a deflator by less.


def role_of(name: str) -> str | None:
    """Return WEIGHT, PAIR or DEFLATOR if a series is named like one."""
    return next((role for role, pattern in SPELLINGS.items() if re.fullmatch(pattern, name)), None)


def require_plain(where: str, role: str, names: Collection[str]) -> None:
    """Refuse to take one of these series for a role if its name may mean something else, or it has rivals."""
    if len(names) > 1 or any(role_of(name) != role or re.search("(^|_)counts?$", name) for name in names):
        raise InputError(
            f"{where}: {' or '.join(names)} may hold the scenarios' {role}s. If one does, name it {role}, or "
            f'write {role} = "{min(names)}" under [scenarios.series]. Remove any that does not.'
        )


def varies(values: Floats) -> bool:
    """Return whether a series has two different numbers, or a number in only some of the scenarios."""
    return len(np.unique([np.fmin.reduce(values), np.fmax.reduce(values)])) > 1


def per_scenario(where: str, values: Floats, ids: Collection[int]) -> Floats:
    """Return each scenario's one value, as a row. It may be blank in some of the scenario's months."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    for broken, problem in [
        (~np.isfinite(high), "has no number"),
        (low < high, "has different numbers in different months"),
        (low < 0, "has a negative number"),
    ]:
        if broken.any():
            scenario = list(ids)[broken.argmax()]
            raise InputError(f"{where}: scenario {scenario} {problem}; give each one number, of 0 or more.")
    return np.asarray(high[None])


def rolled_deflators(ust_1y: Floats) -> Floats:
    """Return the deflators of cash that earns each month's 1-year yield, from month 0 to one past them."""
    return discount_factors(bond_equivalent_growth(ust_1y, 0))


def check_deflators(where: str, deflators: Floats, ust_1y: Floats, sample: Sample) -> None:
    """Refuse what is not a deflator, such as one month's discount factor or the value of a bank account."""
    meaning = "A deflator is the value on the valuation date of 1 that is paid in that month"
    if (abs(deflators[0] - 1) > 1e-9).any() or (deflators <= 0).any():
        raise InputError(f"{where} must be 1 in month 0, and always above 0. {meaning}.")
    month = min(12, len(deflators) - 1, len(ust_1y))
    ratios = deflators[month] / rolled_deflators(ust_1y[:month])[month]
    if abs(sample.mean(ratios) - 1) > DEFLATOR_TOLERANCE + 5 * sample.standard_error(ratios):
        raise InputError(
            f"{where} averages {sample.mean(deflators[month]):.4g} in month {month}, which does not agree "
            f"with the 1-year yield. {meaning}."
        )
