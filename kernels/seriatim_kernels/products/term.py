"""Term life insurance: the face amount on death, for a level premium and then perhaps a rising one."""

from seriatim_kernels import AgeTable, Month, Product, Table, balance
from seriatim_kernels.dsl.inputs import age_table, day, flag, number, rate, table, whole
from seriatim_kernels.dsl.policy import group
from seriatim_kernels.products.features import insurance, life
from seriatim_kernels.products.features.insurance import InsurancePolicy, InsuranceState
from seriatim_kernels.products.features.life import SINGLE

MONTHS_OF_ARREARS = 3
"""A premium that is longer overdue is not expected."""


class PostLevel:
    """The years after the level period, in which premiums rise and most owners leave."""

    level_years: float = whole("policy years of level premium", low=1, high=150, role="level period")
    premium_rates: AgeTable = age_table(
        "a year, per 1,000 of face", high=2000, after_years="level_years", role="current premium rates"
    )
    guaranteed_premium_rates: AgeTable = age_table(
        "the most that may be charged, which the net premium reserve uses",
        high=2000,
        after_years="level_years",
        same_as="premium_rates",
        not_below="premium_rates",
        role="guaranteed premium rates",
    )
    policy_fee: float = number("added to a year's premium", default=0)
    modal_loading: float = rate("share added for instalments", default=0, high=0.5, percent_from=0.25)
    shock_lapse: float = rate("share who leave rather than pay the first higher premium", role="shock lapse")
    lapse_rate: float = rate("annual", by_policy_year=True, after_years="level_years", role="lapse rate")
    deterioration: float = number(
        "mortality multiple", high=40, by_policy_year=True, after_years="level_years"
    )
    # No event reads these two. VM-20's test of post-level profit finds them by their roles.
    keep_profit: bool = flag("whether a profit after the level period counts", role="keep post-level profit")
    interest: float = rate("annual discount rate", default=0.04, high=0.2, role="post-level interest")


class NetPremiumBasis:
    mortality_table: Table = table("the valuation table")
    interest: float = rate("the valuation rate", high=0.2)


class FixedPremiumPolicy(InsurancePolicy):
    """The inputs that term and whole life share."""

    premiums_paid_to: float = day("when the first unpaid premium falls due", optional=True)
    npr: NetPremiumBasis | None = group(NetPremiumBasis)


class TermPolicy(FixedPremiumPolicy):
    post_level: PostLevel | None = group(PostLevel)


class TermState(InsuranceState):
    arrears: float = balance("premiums overdue on the valuation date, per policy; collected at once")
    shock_lapses: float


def premium_due(policy: FixedPremiumPolicy, month: Month, months_ago: int = 0) -> float:
    """Return the premium per policy that falls due this month, or that fell due some months ago."""
    rule: PostLevel | None = getattr(policy, "post_level", None)
    policy_month = month.policy_month - months_ago
    if not rule or policy_month < 12 * rule.level_years:
        return life.premium_due(policy, policy_month)
    months = 12 if policy.premium_mode == SINGLE else policy.premium_mode
    due_last_year = months_ago and month.policy_month % 12 < months_ago
    rate = (month.at_previous_age if due_last_year else month.at_age)(rule.premium_rates)
    annual = rate * policy.face_amount / 1000 + rule.policy_fee
    return annual * (1 + rule.modal_loading) * months / 12 * (policy_month % months == 0)


def find_arrears(policy: FixedPremiumPolicy, month: Month, state: TermState) -> None:
    for months_ago in range(1, MONTHS_OF_ARREARS + 1):
        then = month.policy_month - months_ago
        state.arrears += premium_due(policy, month, months_ago) * (then >= max(policy.premiums_paid_to, 0))


def lapse_at_shock(policy: TermPolicy, month: Month, state: TermState) -> None:
    if rule := policy.post_level:
        shock = rule.shock_lapse if month.policy_month == 12 * rule.level_years else 0
        state.shock_lapses = state.policies * shock
        state.policies -= state.shock_lapses


def collect_premium(policy: FixedPremiumPolicy, month: Month, state: TermState) -> None:
    unpaid = month.policy_month >= policy.premiums_paid_to
    state.premium = state.arrears + premium_due(policy, month) * unpaid
    state.premiums = state.policies * state.premium
    state.arrears = 0


def select_against(policy: TermPolicy, month: Month, state: TermState) -> None:
    """Apply the post-level rates. The healthy keep leaving, so those who stay die sooner."""
    if (rule := policy.post_level) and month.policy_year > rule.level_years:
        state.mortality_rate *= rule.deterioration
        state.lapse_rate = life.lapsing_share(policy, month, rule.lapse_rate)


def pay_face_amount(policy: TermPolicy, month: Month, state: TermState) -> None:
    state.death_benefits = state.deaths * policy.face_amount


term = Product(
    name="term",
    standard="vm20",
    policy=TermPolicy,
    state=TermState,
    opening=[life.set_price_level, find_arrears],
    monthly=[
        lapse_at_shock,
        collect_premium,
        insurance.collect_extra_premium,
        life.pay_commissions,
        life.pay_expenses,
        life.set_mortality_rate,
        life.set_lapse_rate,
        select_against,
        insurance.add_flat_extra,
        life.die,
        pay_face_amount,
        insurance.pay_riders,
        life.pay_claim_expenses,
        life.lapse,
    ],
)
