"""VM-20's net premium reserve for universal life with a secondary guarantee (sections 3.B.5 and 3.C.3).

Arrays are by policy year from 0 and by policy, and amounts are for one policy. Each month's charges are
linear in the account, so a year has a closed form. The premiums and funds that just keep a policy in force
follow from that directly, where a search over projections would be slow and, at old ages, unstable.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from seriatim_kernels.assets.accounts import Floats, accumulate
from seriatim_kernels.reserves.net_premium import (
    EXPENSE_ALLOWANCE,
    ValuationBasis,
    continuous_annuity,
    in_year,
    ratio,
)

RENEWAL_ALLOWANCE, RENEWAL_YEARS = 0.1, 4  # This share of the premium is allowed in years 2 to 5.
LEVEL_LAPSE_RATE, FUNDED_LAPSE_RATE = 0.01, 0.005  # section 3.C.3.c
MOST_STEPS = 50  # Newton's method takes a step for each year that enters or leaves the corridor, at most.

Workings = dict[str, Floats]


class Terms(NamedTuple):
    """An account earns and is charged this much. Nothing moves it in years that it need not be funded for."""

    growth: Floats  # This is a month's, at the rate of interest.
    cost_of_insurance: Floats  # This monthly rate is charged on the amount at risk.
    charges: Floats  # These others are for a month.
    premium_share: Floats  # The account receives this share of a premium. It is 0 once none is accepted.


class Contract(NamedTuple):
    face_amount: Floats
    pays_account: Floats  # This is 1 under death benefit option B, and otherwise 0.
    corridor: Floats
    cover: Floats  # The account is paid out after this many years.
    guarantee_years: Floats
    primary: Terms
    secondary: Terms


class Position(NamedTuple):
    """This is where each policy stands on the valuation date."""

    years: Floats  # This is the exact time since issue.
    month: Floats  # The accounts are those at the start of this policy month.
    account: Floats
    shadow_account: Floats


class _Roll(NamedTuple):
    """Each policy year takes a fund to `growth * (fund + premium_share * premium) - charge`."""

    growth: Floats
    charge: Floats
    premium_share: Floats

    @classmethod
    def of(cls, terms: Terms, growth: Floats, charge: Floats, start: Floats, stop: float | Floats) -> "_Roll":
        """Compound a month's growth and charge over the policy months from `start` until `stop`."""
        first = 12.0 * np.arange(len(growth))[:, None]
        months = np.clip(np.minimum(first + 12, stop) - np.maximum(first, start), 0, 12)
        quarter = growth * growth * growth  # A power is slow, and few years are not whole.
        compounded = np.where(months > 0, np.square(np.square(quarter)), 1)
        is_part = (months > 0) & (months < 12)
        compounded[is_part] = growth[is_part] ** months[is_part]
        accumulated = np.divide(compounded - 1, growth - 1, out=months, where=growth != 1)
        return cls(
            compounded, charge * accumulated, terms.premium_share * ((start <= first) & (first < stop))
        )

    def discounted(self) -> tuple[Floats, Floats, Floats]:
        """Return the opening value of 1 at each year's end, and of the charges and unit premiums by then."""
        discount = accumulate(np.multiply, 1 / self.growth)
        premiums = accumulate(np.add, self.premium_share * self.growth * discount)
        return discount, accumulate(np.add, self.charge * discount), premiums

    def level_premiums(self) -> Floats:
        """Return the least level premium that keeps the fund from being negative until each year's end."""
        _, charges, premiums = self.discounted()
        return accumulate(np.maximum, ratio(charges, premiums))


@dataclass(frozen=True)
class _Account:
    """An account runs on one set of terms, over the policy months from `start` until `stop`."""

    contract: Contract
    terms: Terms
    start: Floats
    stop: float | Floats = np.inf

    @cached_property
    def on_face(self) -> _Roll:
        """These rolls apply while the face amount sets the death benefit, which is discounted for a month."""
        (face, pays_account, *_), (growth, cost, charges, _) = self.contract, self.terms
        kept = growth + cost * (growth - pays_account)
        return _Roll.of(self.terms, kept, growth * charges + cost * face, self.start, self.stop)

    @cached_property
    def in_corridor(self) -> _Roll:
        """These rolls apply while the corridor sets the death benefit. Each year takes the dearer roll."""
        growth, cost, charges, _ = self.terms
        kept = np.maximum(growth - cost * np.maximum(self.contract.corridor - growth, 0), 1e-3)
        return _Roll.of(self.terms, kept, growth * charges, self.start, self.stop)

    def required_fund(self, premium: Floats) -> tuple[Floats, Floats]:
        """Return the opening fund that keeps a policy in force, and what a unit more premium takes off it."""
        fund, saving = np.zeros((2, len(premium)))
        face, corridor = self.on_face, self.in_corridor
        for year in reversed(range(len(face.growth))):
            saving, fund = saving * (fund > 0), np.maximum(fund, 0)
            on_face, in_corridor = (
                (fund + roll.charge[year]) / roll.growth[year] for roll in (face, corridor)
            )
            growth = np.where(on_face >= in_corridor, face.growth[year], corridor.growth[year])
            fund = np.maximum(on_face, in_corridor) - premium * face.premium_share[year]
            saving = saving / growth + face.premium_share[year]
        return fund, saving

    def level_premium(self) -> Floats:
        """Return the least level premium that keeps a policy in force from an empty account."""
        premium: Floats = self.on_face.level_premiums()[-1]  # Only the corridor can make it too little.
        for _ in range(MOST_STEPS):
            shortfall, saving = self.required_fund(premium)
            if not (is_short := shortfall > 1e-12 * premium).any():
                break
            premium = premium + is_short * ratio(shortfall, saving)
        return premium

    def benefits(self, fund: Floats, premium: Floats | float) -> tuple[Floats, Floats]:
        """Return each year's death benefit, on the fund's mean over the year, and the fund at the end."""
        contract, rolls = self.contract, (self.on_face, self.in_corridor)
        means = np.empty_like(self.on_face.growth)
        for year, share in enumerate(self.on_face.premium_share):
            opening = fund + premium * share
            on_face, in_corridor = (roll.growth[year] * opening - roll.charge[year] for roll in rolls)
            fund = np.maximum(np.minimum(on_face, in_corridor), 0)
            means[year] = (opening + fund) / 2
        return death_benefit(contract, means), fund


def death_benefit(contract: Contract, account: Floats) -> Floats:
    """Return the death benefit that goes with an account, in each policy year."""
    return np.maximum(contract.face_amount + contract.pays_account * account, contract.corridor * account)


def primary_reserve(contract: Contract, now: Position, q: Floats, interest: Floats) -> Workings:
    """Return the reserve as if there were no secondary guarantee (section 3.B.5.d), with its workings."""
    basis, empty = ValuationBasis.without_lapses(q, interest), np.zeros_like(now.account)
    from_issue, from_now = (_Account(contract, contract.primary, start) for start in (empty, now.month))
    premium = from_issue.level_premium()
    required, _ = from_now.required_fund(premium)

    def value_of_benefits(account: _Account, fund: Floats, years: Floats) -> Floats:
        on_death, last_fund = account.benefits(fund, premium)
        endowment = last_fund * (np.arange(len(q))[:, None] == contract.cover - 1)
        terminal = basis.present_values(basis.claims * on_death + basis.at_year_end(endowment))
        terminal[1:] += endowment
        return basis.value_at(years, terminal, in_year(on_death, years))

    annuity = basis.present_values(np.sign(contract.primary.premium_share))
    net_premium = ratio(value_of_benefits(from_issue, empty, empty), annuity[0])
    benefits = value_of_benefits(from_now, np.maximum(now.account, required), now.years)
    net_premiums = net_premium * basis.value_at(now.years, annuity, death_benefit=0)
    share = ratio(net_premium, premium)
    allowance = share * _allowance(contract, now, basis, premium, lambda years: in_year(annuity, years))
    funded = np.where(required > 0, np.minimum(ratio(now.account, required), 1), 1)
    return {
        "interest": interest,
        "years": contract.cover,
        "gross_premium": premium,
        "net_premium_ratio": share,
        "actual_fund": now.account,
        "required_fund": required,
        "funding_ratio": funded,
        "lapse_rate": empty,
        "benefits": benefits,
        "net_premiums": net_premiums,
        "expense_allowance": allowance,
        "reserve": funded * (benefits - net_premiums - allowance),
    }


def secondary_reserve(
    contract: Contract, now: Position, q: Floats, interest: Floats, funded: Floats, materiality: Floats
) -> Workings:
    """Return the reserve of the secondary guarantee (section 3.B.5.c), with its workings. It is NaN if over.

    `funded` is the primary reserve's funding ratio. Every length of guarantee is valued at once, along the
    first axis, because a shorter one counts if it adds more than the share `materiality` of the face amount.
    """
    empty, length = np.zeros_like(now.account), np.arange(1.0, len(q) + 1)[:, None]
    premium = _Account(contract, contract.secondary, empty).on_face.level_premiums()
    _, fully_funded, _ = _Account(contract, contract.secondary, now.month).on_face.discounted()
    discount, charges, premiums = _Account(
        contract, contract.secondary, empty, now.month
    ).on_face.discounted()
    level = (premium * premiums - charges) / discount

    basis = ValuationBasis(q, interest, np.full_like(q, LEVEL_LAPSE_RATE))
    in_force = _from_first_year(basis.pure_endowment)
    annuities = accumulate(np.add, in_force * (contract.secondary.premium_share > 0))
    net_premium = ratio(contract.face_amount * accumulate(np.add, in_force * basis.claims), annuities)

    def annuity_after(years: Floats) -> Floats:
        paid = in_year(annuities, years - 1) * (years > 0)
        return ratio(np.maximum(annuities - paid, 0), in_year(in_force, years))

    share = ratio(net_premium, premium)
    allowance = share * _allowance(contract, now, basis, premium, annuity_after)

    shortfall, span = fully_funded - now.shadow_account, fully_funded - level
    # With no premiums left to pay, the level guarantee is fully funded, and rounding must not say otherwise.
    unfunded = np.where(span > 1e-9 * fully_funded, np.clip(ratio(shortfall, span), 0, 1), shortfall > 0)
    lapse_rate = unfunded * LEVEL_LAPSE_RATE + (1 - unfunded) * FUNDED_LAPSE_RATE * funded
    on_death, _ = _Account(contract, contract.primary, now.month).benefits(now.account, premium=0)
    benefits = _single_premiums(ValuationBasis.without_lapses(q, interest), now.years, on_death, lapse_rate)
    funding_ratio = np.where(shortfall > 0, ratio(now.shadow_account, fully_funded), 1)
    reserve = funding_ratio * benefits - allowance

    longest = contract.guarantee_years - 1
    best = 1.0 * np.where((now.years < length) & (length <= longest + 1), reserve, -np.inf).argmax(axis=0)
    is_material = in_year(reserve, best) - in_year(reserve, longest) > materiality * contract.face_amount
    chosen, has_ended = np.where(is_material, best, longest), now.years >= contract.guarantee_years
    by_length = {
        "interest": interest,
        "years": length,
        "gross_premium": premium,
        "net_premium_ratio": share,
        "actual_fund": now.shadow_account,
        "required_fund": fully_funded,
        "level_fund": level,
        "funding_ratio": funding_ratio,
        "lapse_rate": lapse_rate,
        "benefits": benefits,
        "expense_allowance": allowance,
        "reserve": reserve,
    }
    return {
        name: np.where(has_ended, np.nan, in_year(np.broadcast_to(each, q.shape), chosen))
        for name, each in by_length.items()
    }


def _allowance(
    contract: Contract,
    now: Position,
    basis: ValuationBasis,
    premium: Floats,
    annuity_after: Callable[[Floats], Floats],
) -> Floats:
    """Return the unamortised expense allowance before the net premium ratio, from the next anniversary's."""
    anniversary, at_issue = np.ceil(now.years), np.zeros_like(now.years)
    each_year = ratio(premium + EXPENSE_ALLOWANCE * contract.face_amount, annuity_after(at_issue))
    for year in range(1, RENEWAL_YEARS + 1):
        each_year += ratio(RENEWAL_ALLOWANCE * premium * (year < anniversary), annuity_after(at_issue + year))
    persisting = (1 - in_year(basis.lapse_rate, now.years)) ** (anniversary - now.years)
    return each_year * annuity_after(anniversary) * _to_anniversary(basis, now.years) * persisting


def _single_premiums(basis: ValuationBasis, years: Floats, on_death: Floats, lapse_rate: Floats) -> Floats:
    """Return the value of the death benefits for each length of guarantee, at that length's lapse rate."""
    q, left = in_year(basis.q, years), np.ceil(years) - years
    this_year = in_year(on_death, years) * q * continuous_annuity(basis.interest, left) / (1 - years % 1 * q)
    is_later = np.arange(len(on_death))[:, None] >= years
    claims = (
        _from_first_year(np.where(is_later, basis.pure_endowment, 1)) * basis.claims * on_death * is_later
    )
    persisting, later = 1 - lapse_rate, np.zeros_like(lapse_rate)
    for year in reversed(range(len(claims))):  # This is Horner's rule, for the lengths that reach the year.
        later[year:] *= persisting[year:]
        later[year:] += claims[year]
    return this_year + _to_anniversary(basis, years) * later / persisting**years


def _to_anniversary(basis: ValuationBasis, years: Floats) -> Floats:
    """Return the value of 1 that is paid on survival to the next anniversary, which may be today."""
    q, elapsed = in_year(basis.q, years), years % 1
    return np.where(elapsed > 0, (1 - q) / (1 - elapsed * q) * (1 + basis.interest) ** (elapsed - 1), 1)


def _from_first_year(pure_endowment: Floats) -> Floats:
    """Return the value at the first year's start of 1 that is paid at each year's start."""
    return accumulate(np.multiply, np.vstack([np.ones_like(pure_endowment[0]), pure_endowment[:-1]]))
