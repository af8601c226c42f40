"""`select` chooses an owner or a queue, as a pure function of the adjusters, their load and the claim."""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seriatim.assignment.facts import STATE_NAMES, Claim, License, Screening, Snapshot, is_within

# Each entry is replayed under the version in its own snapshot. A change to what is decided needs a new
# number, with the old behaviour kept for the old numbers. Version 2 added `may_decide` and `_is_stale`.
RULES_VERSION = 2

AT_CAPACITY = "at_capacity"
NO_ELIGIBLE_ADJUSTER = "no_eligible_adjuster"
FACTS_UNAVAILABLE = "facts_unavailable"

Mask = NDArray[np.bool_]
Integers = NDArray[np.int64]


class Decision(NamedTuple):
    adjuster_id: str | None
    queue: str | None
    rationale: str


def select(pool: "AdjusterPool", load: Integers, claim: Claim, screening: Screening) -> Decision:
    """Choose the eligible adjuster with the lowest load / capacity, or a queue if nobody is eligible.

    A tie goes to the adjuster who lacks the fewest preferred skills, and then to the lowest id.
    """
    eligibility = apply_rules(pool, load, claim, screening)
    (eligible,) = eligibility.eligible.nonzero()
    if not len(eligible):
        return _choose_queue(pool, claim, eligibility)

    utilization = load[eligible] / pool.capacity[eligible]
    least_loaded = eligible[utilization == utilization.min()]
    missing = count_missing_skills(pool, claim, least_loaded)
    best = least_loaded[missing == missing.min()]
    winner = best[0]

    reasons = [f"Lowest load of {len(eligible)} eligible ({load[winner]} of {pool.capacity[winner]})"]
    if len(best) < len(least_loaded):
        reasons.append(f"fewest missing preferred skills of {len(least_loaded)} tied")
    if len(best) > 1:
        reasons.append(f"lowest id of {len(best)} tied")
    reasons.append(pool.describe_license(claim, pool.ids[winner]))
    return Decision(pool.ids[winner], None, "; ".join(reasons))


def apply_rules(pool: "AdjusterPool", load: Integers, claim: Claim, screening: Screening) -> "Eligibility":
    licensed, license_confirmed = pool.licensing(claim.loss_state, claim.catastrophe)
    return Eligibility(
        licensed=licensed,
        skilled=reduce(np.logical_and, map(pool.skilled, claim.required_skills), pool.everyone),
        authorized=pool.everyone if claim.estimate is None else pool.authority >= claim.estimate,
        unconflicted=pool.all_except(screening.conflicted),
        at_work=pool.at_work,
        license_confirmed=license_confirmed,
        screened=pool.all_except(screening.unscreened),
        workload_known=pool.workload_known,
        below_capacity=(load < pool.capacity) | ~pool.workload_known,  # an unknown load fails only once
    )


def count_missing_skills(pool: "AdjusterPool", claim: Claim, indices: Integers) -> Integers:
    missing = np.zeros_like(indices)
    for skill in claim.preferred_skills:
        missing += ~pool.skilled(skill)[indices]
    return missing


def may_decide(snapshot: Snapshot, claim: Claim) -> bool:
    """Return whether the claim was reported by the day of assignment, which version 1 did not require."""
    return snapshot.rules < 2 or claim.is_reported_by(snapshot.on)


def queued(queue: str, shortfall: str) -> Decision:
    """Return a decision to queue. Equal shortfalls have equal rationales, so a summary can count them."""
    return Decision(None, queue, f"Lacks {shortfall}")


class Eligibility(NamedTuple):
    """A mask for each rule, of the adjusters who pass it for one claim."""

    licensed: Mask
    skilled: Mask
    authorized: Mask
    unconflicted: Mask
    at_work: Mask
    license_confirmed: Mask
    screened: Mask
    workload_known: Mask
    below_capacity: Mask

    @property
    def eligible(self) -> Mask:
        return reduce(np.logical_and, self)

    @property
    def lawful(self) -> Mask:
        """The adjusters who pass the rules that not even a manager can override."""
        return self.licensed & self.license_confirmed & self.unconflicted & self.screened

    def failures(self, index: int) -> list[str]:
        return [_EXCLUSIONS[rule] for rule, passed in self._asdict().items() if not passed[index]]


_EXCLUSIONS = {
    "licensed": "not licensed",
    "skilled": "lacks a required skill",
    "authorized": "authority below the estimate",
    "unconflicted": "conflict of interest",
    "at_work": "on leave",
    "license_confirmed": "licence not confirmed recently",
    "screened": "not screened for conflicts",
    "workload_known": "workload unknown",
    "below_capacity": "at capacity",
}
# The queue, and the end of the rationale, when a rule leaves nobody.
_SHORTFALLS = {
    "licensed": (NO_ELIGIBLE_ADJUSTER, ""),
    "skilled": (NO_ELIGIBLE_ADJUSTER, " skilled in {skills}"),
    "authorized": (NO_ELIGIBLE_ADJUSTER, " with the skills and enough authority"),
    "unconflicted": (NO_ELIGIBLE_ADJUSTER, " who is qualified and free of conflict"),
    "at_work": (NO_ELIGIBLE_ADJUSTER, " who is qualified and not on leave"),
    "license_confirmed": (FACTS_UNAVAILABLE, " who is qualified and confirmed within max_license_age_days"),
    "screened": (FACTS_UNAVAILABLE, " who is qualified and screened for conflicts"),
    "workload_known": (FACTS_UNAVAILABLE, " who is qualified and whose workload is known"),
    "below_capacity": (AT_CAPACITY, " who is qualified and below capacity"),
}

_Scope = tuple[str, str | None]  # a licence covers one state, and may be limited to one catastrophe


class AdjusterPool:
    """A snapshot as arrays, with one element for each adjuster in order of id."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        adjusters = sorted(snapshot.adjusters, key=lambda adjuster: adjuster.adjuster_id)
        self.ids = [adjuster.adjuster_id for adjuster in adjusters]
        self.index = {adjuster_id: index for index, adjuster_id in enumerate(self.ids)}
        self.everyone = np.ones(len(self.ids), dtype=np.bool_)
        self.nobody = ~self.everyone

        self.authority = np.array([np.inf if a.authority is None else a.authority for a in adjusters])
        by_skill = defaultdict(list)
        for adjuster in adjusters:
            for skill in adjuster.skills:
                by_skill[skill].append(adjuster.adjuster_id)
        self._skilled = {skill: self.mask_of(ids) for skill, ids in by_skill.items()}

        self.workloads = {w.adjuster_id: w for w in snapshot.workloads if w.adjuster_id in self.index}
        capacities = {id: workload.capacity for id, workload in self.workloads.items()}
        self.capacity = np.array([capacities.get(id, 0) for id in self.ids], dtype=np.int64)
        self.workload_known = self.mask_of(self.workloads)
        self.at_work = self.all_except(
            adjuster_id
            for adjuster_id, workload in self.workloads.items()
            if any(is_within(snapshot.on, leave.starts, leave.ends) for leave in workload.leave)
        )

        # Licences are taken in order of expiry, "never" last, so that a rationale cites the latest renewal.
        self._licenses: dict[_Scope, dict[str, License]] = defaultdict(dict)
        in_force: dict[_Scope, list[str]] = defaultdict(list)
        for held in sorted(snapshot.licenses, key=lambda held: str(held.expires or "never")):
            if is_within(snapshot.on, held.starts, held.expires):
                in_force[held.state, held.catastrophe].append(held.adjuster_id)
                if not _is_stale(snapshot, held):
                    self._licenses[held.state, held.catastrophe][held.adjuster_id] = held
        self._in_force = {scope: self.mask_of(ids) for scope, ids in in_force.items()}
        self._confirmed = {scope: self.mask_of(ids) for scope, ids in self._licenses.items()}
        self._licensing: dict[_Scope, tuple[Mask, Mask]] = {}

    def mask_of(self, ids: Iterable[str]) -> Mask:
        mask = self.nobody.copy()
        mask[[self.index[adjuster_id] for adjuster_id in ids if adjuster_id in self.index]] = True
        return mask

    def all_except(self, ids: Iterable[str]) -> Mask:
        return ~self.mask_of(ids) if ids else self.everyone

    def skilled(self, skill: str) -> Mask:
        return self._skilled.get(skill, self.nobody)

    def licensing(self, state: str, catastrophe: str | None) -> tuple[Mask, Mask]:
        """Return who passes the rules `licensed` and `license_confirmed`, which many claims share."""
        if state in self.snapshot.exempt_states:
            return self.everyone, self.everyone
        if (scope := (state, catastrophe)) not in self._licensing:
            licensed, confirmed = (
                holders.get((state, None), self.nobody) | holders.get(scope, self.nobody)
                for holders in (self._in_force, self._confirmed)
            )
            self._licensing[scope] = licensed, confirmed | ~licensed  # the unlicensed fail only once
        return self._licensing[scope]

    def describe_license(self, claim: Claim, adjuster_id: str) -> str:
        if claim.loss_state in self.snapshot.exempt_states:
            return f"{claim.loss_state} is exempt from licensing"
        ordinary = self._licenses.get((claim.loss_state, None), {}).get(adjuster_id)
        held = ordinary or self._licenses[claim.loss_state, claim.catastrophe][adjuster_id]
        event = f" for {held.catastrophe}" if held.catastrophe else ""
        return f"licensed in {held.state}{event}" + (f" until {held.expires}" if held.expires else "")


def _is_stale(snapshot: Snapshot, held: License) -> bool:
    """Return whether a licence was confirmed too long ago. A snapshot of version 1 has no such limit."""
    limit = snapshot.max_license_age_days
    return held.as_of is not None and limit is not None and (snapshot.on - held.as_of).days > limit


def _choose_queue(pool: AdjusterPool, claim: Claim, eligibility: Eligibility) -> Decision:
    """Apply the rules in order, and queue the claim under the first one that leaves nobody."""
    is_anyone_left = np.logical_and.accumulate(eligibility).any(axis=1)
    queue, detail = _SHORTFALLS[eligibility._fields[is_anyone_left.argmin()]]
    state = STATE_NAMES.get(claim.loss_state, claim.loss_state)
    article = "an" if state[0] in "AIO" else "a"
    who = "adjuster" if claim.loss_state in pool.snapshot.exempt_states else "licensee"
    detail = detail.format(skills=" and ".join(claim.required_skills))
    return queued(queue, f"{article} {state} {who}{detail}")
