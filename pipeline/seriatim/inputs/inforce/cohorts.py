"""The cohorts of a lifetime withdrawal benefit: shares of a row's policies that start at different ages.

Each cohort runs down an account of its own, so a row is projected once for each, and the results are added.
A plan gives the company's cohorts. VM-21 section 6.C.5 gives the standard projection's, one for every age.
"""

import hashlib
from collections.abc import Iterator

import numpy as np

from seriatim.inputs.assumptions.table import stack
from seriatim.inputs.inforce.categoricals import Floats, Mask, fill_nan
from seriatim.inputs.inforce.lookups import RowTables, opening_value
from seriatim.inputs.inforce.policies import Policies, is_projected
from seriatim_kernels.products.standard_projection import EVERY_AGE

START_AGE, LOCKED_RATE = "glwb.start_age", "glwb.locked_rate"

FEWEST_DRAWS, FEWEST_PATHS = 200, 100_000
"""A block draws at least this many delay cohorts on each scenario, and this many on all of them together."""
MOST_DRAWS = 40  # A row that is due this many draws takes every age instead, which costs little more.
LAST_AGE = 120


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


def split_into_delay_cohorts(policies: Policies) -> Iterator[Policies]:
    """Yield the copies of the rows that the standard projection values, with their counts scaled.

    A copy stands for an interval of the cohorts' cumulative weight, in which it draws its age anew on each
    scenario. Where every age is kept, each interval is that of one age.
    """
    if not (waiting := is_waiting(policies)).any():
        yield policies
        return
    values, started = policies.numbers, RowTables.of(policies, "cohorts_started")
    year = np.maximum(values["_duration"], 0) // 12

    def started_before(year: Floats) -> Floats:
        return np.where(year > 0, started.values(12 * (year - 1) - values["_duration"]), 0)

    def copy(rows: Mask, share: Floats, **draw: Floats) -> Iterator[Policies]:
        if len(chosen := policies.where(rows & (share > 0))):
            yield policies.with_numbers(policy_count=values["policy_count"] * share, **draw).take(chosen)

    # The cohorts whose ages have passed are discarded, and the rest are scaled up (section 6.C.5.o).
    left = 1 - (passed := started_before(year))
    draws = np.where(waiting, _draws(policies), 1)
    sampled, offsets = draws < MOST_DRAWS, _offsets(policies)
    for draw in range(int(np.max(draws * sampled))):
        interval = {"draw_from": passed + left * draw / draws, "draw_width": left / draws}
        yield from copy(sampled & (draw < draws), 1 / draws, **interval, draw_offset=offsets)
    if not sampled.all():
        for _ in range(LAST_AGE + 1 - int(np.min(values["issue_age"] + year))):
            before, passed = passed, started_before(year := year + 1)
            yield from copy(~sampled, (passed - before) / left, draw_from=before)
        yield from copy(~sampled, (1 - passed) / left, draw_from=np.array(1.0))  # These never withdraw.


def base_per_draw(waiting_base: int, scenarios: int) -> float:
    """Return the benefit base that earns a row one draw. Small blocks and large rows thus get several."""
    return waiting_base / max(FEWEST_DRAWS, FEWEST_PATHS / scenarios)


def waiting_base(policies: Policies) -> int:
    """Return the benefit base that has delay cohorts, in whole units so that any order gives one total."""
    if not policies.formulas.prescribed or START_AGE not in policies.numbers:
        return 0
    rows = policies.where(is_prescribed(policies) & is_waiting(policies) & is_projected(policies.numbers))
    return sum(map(int, np.ceil(np.broadcast_to(_benefit_base(policies), len(policies))[rows])))


def projections(policies: Policies) -> Floats:
    """Return about how often each row is projected, apart from the few further draws that a block shares."""
    values, company = policies.numbers, np.array(1.0 + len(cohort_ages(policies)))
    if not policies.formulas.prescribed:
        return company
    ages_left = LAST_AGE + 2 - values["issue_age"] - np.maximum(values["_duration"], 0) // 12
    every_age = is_waiting(policies) & (values["withdrawal_cohorts"] == EVERY_AGE)
    return np.asarray(company + is_prescribed(policies) * np.where(every_age, np.maximum(ages_left, 1), 1))


def is_prescribed(policies: Policies) -> Mask:
    return policies.classification.where(lambda row: row.segment in policies.basis.prescribed_segments)


def has_income(policies: Policies) -> Mask:
    """Return the rows that have a lifetime withdrawal benefit. A base that stays at 0 is none."""
    if START_AGE not in policies.numbers:
        return np.array(False)
    steps_up: Mask = policies.numbers["glwb.step_up"] == 1
    return steps_up | (opening_value(policies, "glwb.base") > 0)


def is_waiting(policies: Policies) -> Mask:
    """Return the rows that have such a benefit, and have not begun to draw on it."""
    return has_income(policies) & (policies.numbers.get(LOCKED_RATE, 0) == 0)


def with_earliest_age(policies: Policies) -> Policies:
    """Return the rows with the first age that the contract allows in place of the company's first."""
    if START_AGE not in policies.numbers:
        return policies
    earliest = fill_nan(policies.numbers["earliest_withdrawal_age"], _first_age_with_rate(policies))
    return policies.with_numbers(**{START_AGE: earliest})


def lacks_locked_rate(policies: Policies) -> Mask:
    """Return the rows that are old enough to have begun withdrawals, if nothing says whether they have."""
    values, plans = policies.numbers, policies.basis.plans
    if LOCKED_RATE not in values or LOCKED_RATE in policies.batch.columns:
        return np.array(False)
    unwritten = policies.classification.where(lambda row: LOCKED_RATE not in plans[row.plan].values)
    last_month_age = values["issue_age"] + (values["_duration"] - 1) // 12
    return unwritten & (values["_duration"] > 0) & (last_month_age >= opening_value(policies, START_AGE))


def _first_age_with_rate(policies: Policies) -> Floats:
    """Return the first attained age from which withdrawal rates stay above 0 until the company's start."""
    values, rates = policies.numbers, RowTables.of(policies, "glwb.withdrawal_rates")
    lookup = stack(rates.tables) if rates.tables else None
    # A start after the end of cover means never, and the table need not run that far.
    age = np.minimum(opening_value(policies, START_AGE), np.minimum(values["_last_age"], LAST_AGE))
    for _ in range(LAST_AGE):
        year_before = age - 1 - values["issue_age"]
        has_rate = (year_before >= 0) & (rates.values(12 * year_before - values["_duration"], lookup) > 0)
        if not has_rate.any():
            break
        age = age - has_rate
    return np.asarray(age)


def _benefit_base(policies: Policies) -> Floats:
    return opening_value(policies, "glwb.base") * policies.numbers["policy_count"]


def _draws(policies: Policies) -> Floats:
    due = np.rint(_benefit_base(policies) / (policies.basis.base_per_draw or np.inf)).clip(1, MOST_DRAWS)
    return np.where(policies.numbers["withdrawal_cohorts"] == EVERY_AGE, MOST_DRAWS, due)


def _offsets(policies: Policies) -> Floats:
    """Return a number from 0 to 1 for each row, which its id alone decides in every release."""
    ids = policies.frame["policy_id"]
    digests = b"".join(hashlib.blake2b(each.encode(), digest_size=4).digest() for each in ids)
    return np.frombuffer(digests, "<u4").astype(np.float64) / 2**32
