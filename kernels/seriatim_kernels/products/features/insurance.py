"""What a life insurance policy may carry beside its base cover: a flat extra, and riders."""

from seriatim_kernels import Array, Month, balance, cash_flow, monthly, number, rate, repeated, whole
from seriatim_kernels.products.features.life import LifePolicy, LifeState


class Rider:
    """A further coverage of the policy, which ends when the base policy does, if not before."""

    face_amount: float = number("the rider's benefit, per policy")
    premium: float = number("per policy, a year", by_policy_year=True)
    term_years: float = whole("policy years of the base policy after which the rider ends")
    death_share: float = rate("share of the insured's deaths on which it pays", 1, by_policy_year=True)
    claim_rate: float = rate("annual rate of any other claim, which ends the rider", 0, by_policy_year=True)


class InsurancePolicy(LifePolicy):
    flat_extra: float = number("extra premium and deaths per 1,000, a year", 0, high=200, adjustment=True)
    flat_extra_years: float = whole("policy years for which the flat extra applies", default=999)
    riders: tuple[Rider, ...] = repeated(Rider, "rider", last=9)


class InsuranceState(LifeState):
    rider_claimed: Array = balance("the share of policies whose rider has ended by a claim", per="riders")
    rider_benefits: float = cash_flow("paid under riders", "out", role="death benefit")


def flat_extra_rate(policy: InsurancePolicy, month: Month) -> float:
    return policy.flat_extra / 1000 * (month.policy_year <= policy.flat_extra_years)


def share_with_rider(rider: Rider, month: Month, claimed: float) -> float:
    return (1 - claimed) * (month.policy_year <= rider.term_years)


def extra_premium(policy: InsurancePolicy, month: Month, state: InsuranceState) -> float:
    """Return what a year of the flat extra and the riders costs each policy."""
    annual = flat_extra_rate(policy, month) * policy.face_amount
    for rider, claimed in zip(policy.riders, state.rider_claimed, strict=True):
        annual += rider.premium * share_with_rider(rider, month, claimed)
    return annual


def collect_extra_premium(policy: InsurancePolicy, month: Month, state: InsuranceState) -> None:
    """Bill the flat extra and the riders with each regular premium. A single premium includes them."""
    is_billed = (state.premium > 0) * (month.policy_month % max(policy.premium_mode, 1) == 0)
    extra = extra_premium(policy, month, state) * policy.premium_mode / 12 * is_billed
    state.premium += extra
    state.premiums += state.policies * extra


def add_flat_extra(policy: InsurancePolicy, month: Month, state: InsuranceState) -> None:
    if policy.flat_extra > 0:
        state.mortality_rate += flat_extra_rate(policy, month)


def pay_riders(policy: InsurancePolicy, month: Month, state: InsuranceState) -> None:
    for at, rider in enumerate(policy.riders):
        covered = share_with_rider(rider, month, state.rider_claimed[at])
        claiming = covered * monthly(rider.claim_rate)
        on_death = state.deaths * (covered - claiming) * rider.death_share
        state.rider_benefits += ((state.policies + state.deaths) * claiming + on_death) * rider.face_amount
        state.rider_claimed[at] += claiming
