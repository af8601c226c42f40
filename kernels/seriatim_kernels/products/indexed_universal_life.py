"""Indexed universal life insurance: universal life whose account earns index credits in place of interest."""

from seriatim_kernels import Month, rate
from seriatim_kernels.products.features import crediting, indexing
from seriatim_kernels.products.universal_life import UniversalLifePolicy, UniversalLifeState, universal_life


class IndexedUniversalLifePolicy(indexing.IndexedPolicy, UniversalLifePolicy):
    guaranteed_rate: float = rate("annual; discounts the death benefit", 0, high=0.2, percent_from=0.1)


class IndexedUniversalLifeState(indexing.IndexedState, UniversalLifeState):
    pass


def exclude_loan(policy: IndexedUniversalLifePolicy, month: Month, state: IndexedUniversalLifeState) -> None:
    """Keep a loan's collateral out of the opening segment. Each month sets it aside in the same way."""
    if policy.loan and not policy.segments:
        state.segment_value[0] = indexing.indexed_share(policy) * max(state.account - policy.loan.balance, 0)


def prescribe_credit(
    policy: IndexedUniversalLifePolicy, month: Month, state: IndexedUniversalLifeState
) -> None:
    """Credit what VM-20 section 7.F.4 has options return, on the scenario of the deterministic reserve."""
    price = state.option_price[indexing.segment_count(policy) - 1]
    if (prescribed := month.series(indexing.PRESCRIBED_RETURN) * price) > 0:
        state.credit_rate = max(prescribed, policy.index.floor)


indexed_universal_life = universal_life.replace(
    crediting.declare_rate, with_=crediting.declare_fixed_rate
).replace(
    crediting.credit_interest,
    with_=[
        indexing.settle_options,
        *indexing.INVESTING,
        indexing.credit_fixed_account,
        indexing.follow_index,
        indexing.set_credit_rate,
        prescribe_credit,
        indexing.credit_segment,
    ],
    name="indexed_universal_life",
    policy=IndexedUniversalLifePolicy,
    state=IndexedUniversalLifeState,
    opening=[
        *(event for event in universal_life.opening if event is not crediting.open_rate),
        crediting.open_fixed_rate,
        indexing.open_segments,
        exclude_loan,
        indexing.set_credit_rate,
        indexing.settle_opening_segment,
    ],
    maturity=[indexing.settle_options, *universal_life.maturity],
)
