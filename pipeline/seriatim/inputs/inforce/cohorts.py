"""The cohorts of a lifetime withdrawal benefit: shares of a row's policies that start at different ages.

Each cohort runs down an account of its own, so a row is projected once for each, and the results are added.
"""

from collections.abc import Iterator

import numpy as np

from seriatim.inputs.inforce.categoricals import Floats, Mask
from seriatim.inputs.inforce.lookups import opening_value
from seriatim.inputs.inforce.policies import Policies

START_AGE, LOCKED_RATE = "glwb.start_age", "glwb.locked_rate"


def cohort_ages(policies: Policies) -> list[str]:
    """Return the keys of the cohorts' start ages. Events read the first, as the age of a split row."""
    keys = policies.numbers if START_AGE in policies.numbers else ()
    return [key for key in keys if key.startswith("cohort_") and key.endswith(".start_age")]


def split_into_cohorts(policies: Policies) -> Iterator[Policies]:
    """Yield the rows of each cohort, with their counts scaled to it. Rows without cohorts stay whole."""
    if not (keys := cohort_ages(policies)):
        yield policies
        return
    values = policies.numbers
    earliest = np.maximum(opening_value(policies, START_AGE), values["issue_age"])
    ages = [earliest, *(np.maximum(opening_value(policies, key), earliest) for key in keys)]
    shares = [values[key.replace(".start_age", ".share")] for key in keys]
    shares.insert(0, np.maximum(np.round(1 - sum(shares), 12), 0))

    # Someone who is still waiting cannot be in a cohort whose age has passed.
    attained = values["issue_age"] + np.maximum(values["_duration"], 0) // 12
    shares = [
        share * (age >= attained) * (values[LOCKED_RATE] == 0)
        for age, share in zip(ages, shares, strict=True)
    ]
    shares[0] = np.where(sum(shares) == 0, 1, shares[0])
    total = sum(shares)
    for age, share in zip(ages, shares, strict=True):
        if len(rows := policies.where(share > 0)):
            count: Floats = values["policy_count"] * (share / total)
            yield policies.with_numbers(policy_count=count, **{keys[0]: age}).take(rows)


def lacks_locked_rate(policies: Policies) -> Mask:
    """Return the rows that are old enough to have begun withdrawals, if nothing says whether they have."""
    values, plans = policies.numbers, policies.basis.plans
    if LOCKED_RATE not in values or LOCKED_RATE in policies.batch.columns:
        return np.array(False)
    unwritten = policies.classification.where(lambda row: LOCKED_RATE not in plans[row.plan].values)
    last_month_age = values["issue_age"] + (values["_duration"] - 1) // 12
    return unwritten & (values["_duration"] > 0) & (last_month_age >= opening_value(policies, START_AGE))
