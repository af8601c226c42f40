"""The inputs and events of an annuity on two independent lives, which is in force until both have died."""

from seriatim_kernels import AgeTable, Month, age_table, balance, choice, group, monthly, number, rate
from seriatim_kernels.products.features.life import CoveredPolicy, LifeState, SecondLife

BOTH, FIRST, SECOND = range(3)


class Joint(SecondLife):
    """The second life. It has scales and a margin only in a plan with `improvement` or `mortality_margin`."""

    survivor_share: float = rate("share of the payment while only the second life lives")
    alive: float = choice("who is alive today", {"both": BOTH, "first": FIRST, "second": SECOND}, "both")
    rating: float = number("its own multiple of mortality", 1, low=0.01, high=40, by_policy_year=True)
    scale: AgeTable = age_table(
        "annual fall in mortality",
        same_as="improvement.scale",
        since="improvement.table_year",
        issue_age="issue_age",
        low=-0.1,
        high=0.1,
    )
    future_scale: AgeTable = age_table(
        "after the valuation date",
        same_as="scale",
        for_years="improvement.future_years",
        issue_age="issue_age",
        low=-0.1,
        high=0.1,
    )
    margin: AgeTable = age_table(
        "share added to mortality", same_as="mortality_margin.table", issue_age="issue_age", low=-0.9, high=2
    )


class JointPolicy(CoveredPolicy):
    joint: Joint | None = group(Joint)


class JointState(LifeState):
    first_only: float = balance("the share of the policies in force on which only the first life is alive")
    second_only: float = balance("the share on which only the second is")
    second_mortality_rate: float


def open_lives(policy: JointPolicy, month: Month, state: JointState) -> None:
    if policy.joint:
        state.first_only, state.second_only = policy.joint.alive == FIRST, policy.joint.alive == SECOND


def second_rate(policy: JointPolicy, joint: Joint, month: Month) -> float:
    """Return the second life's annual death rate, which is 1 from its table's last age."""
    q = month.q(joint.mortality_table)
    adjusted = q * policy.mortality_multiplier * joint.rating
    if policy.improvement:
        adjusted *= month.compounded(joint.scale) * month.compounded(joint.future_scale)
    if policy.mortality_margin:
        adjusted *= 1 + month.at_age(joint.margin)
    return 1 if q == 1 else adjusted


def wait_for_last_death(policy: JointPolicy, month: Month, state: JointState) -> None:
    """Count again the policies that `die` ended, since only the death of the last life ends one."""
    if policy.joint:
        state.second_mortality_rate = second_rate(policy, policy.joint, month)
        first_lives = 1 - monthly(1 if month.at_last_age else state.mortality_rate)
        second_lives = 1 - monthly(state.second_mortality_rate)
        both = max(1 - state.first_only - state.second_only, 0)
        first_only = first_lives * (state.first_only + both * (1 - second_lives))
        second_only = second_lives * (state.second_only + both * (1 - first_lives))
        staying = first_only + second_only + both * first_lives * second_lives
        in_force = state.policies + state.deaths
        state.deaths = in_force * max(1 - staying, 0)
        state.policies = in_force - state.deaths
        if staying > 0:
            state.first_only, state.second_only = first_only / staying, second_only / staying


def is_last_month(policy: JointPolicy, month: Month) -> bool:
    """Return whether every life has reached its table's last age, at which cover ends."""
    return month.at_last_age and (not policy.joint or month.q(policy.joint.mortality_table) == 1)
