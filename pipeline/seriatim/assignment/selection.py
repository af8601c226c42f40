"""Who gets a claim: a pure function of the snapshot, the load, the claim and its screening."""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from seriatim.assignment.claim import Claim
from seriatim.assignment.facts import License, covers
from seriatim.assignment.snapshot import Screening, Snapshot
from seriatim.assignment.states import NAMES

AT_CAPACITY = "at_capacity"
NO_ELIGIBLE_ADJUSTER = "no_eligible_adjuster"
FACTS_UNAVAILABLE = "facts_unavailable"

Mask = NDArray[np.bool_]
Numbers = NDArray[np.int64]
Scope = tuple[str, str | None]  # a licence's state and catastrophe


class Decision(NamedTuple):
    adjuster_id: str | None
    queue: str | None
    rationale: str


class Pool:
    """A snapshot as arrays, one place per adjuster in order of id."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        adjusters = sorted(snapshot.adjusters, key=lambda adjuster: adjuster.adjuster_id)
        self.ids = [adjuster.adjuster_id for adjuster in adjusters]
        self.place = {adjuster_id: place for place, adjuster_id in enumerate(self.ids)}
        self.everyone = np.ones(len(self.ids), dtype=np.bool_)
        self.nobody = ~self.everyone

        self.authority = np.array([np.inf if a.authority is None else a.authority for a in adjusters])
        holders = defaultdict(list)
        for adjuster in adjusters:
            for skill in adjuster.skills:
                holders[skill].append(adjuster.adjuster_id)
        self._skilled = {skill: self.only(ids) for skill, ids in holders.items()}

        self.workloads = {w.adjuster_id: w for w in snapshot.workloads if w.adjuster_id in self.place}
        self.capacity = np.zeros(len(self.ids), dtype=np.int64)
        for adjuster_id, workload in self.workloads.items():
            self.capacity[self.place[adjuster_id]] = workload.capacity
        self.workload_known = self.only(self.workloads)
        self.at_work = self.without(
            adjuster_id
            for adjuster_id, workload in self.workloads.items()
            if any(covers(snapshot.on, leave.starts, leave.ends) for leave in workload.leave)
        )

        # Of a renewed licence, the one that lasts longest is the one relied on.
        self._licenses: dict[Scope, dict[str, License]] = defaultdict(dict)
        in_force = defaultdict(list)
        for held in sorted(snapshot.licenses, key=lambda held: str(held.expires or "never")):
            if covers(snapshot.on, held.starts, held.expires):
                in_force[held.state, held.catastrophe].append(held.adjuster_id)
                if not snapshot.is_stale(held):
                    self._licenses[held.state, held.catastrophe][held.adjuster_id] = held
        self._licensed = {scope: self.only(holders) for scope, holders in in_force.items()}
        self._confirmed = {scope: self.only(holders) for scope, holders in self._licenses.items()}

    def only(self, ids: Iterable[str]) -> Mask:
        mask = self.nobody.copy()
        mask[[self.place[adjuster_id] for adjuster_id in ids if adjuster_id in self.place]] = True
        return mask

    def without(self, ids: Iterable[str]) -> Mask:
        return ~self.only(ids) if ids else self.everyone

    def skilled(self, skill: str) -> Mask:
        return self._skilled.get(skill, self.nobody)

    def licensed(self, claim: Claim) -> Mask:
        return self._covering(claim, self._licensed)

    def license_confirmed(self, claim: Claim) -> Mask:
        return self._covering(claim, self._confirmed)

    def _covering(self, claim: Claim, holders: dict[Scope, Mask]) -> Mask:
        if claim.loss_state in self.snapshot.exempt_states:
            return self.everyone
        ordinary = holders.get((claim.loss_state, None), self.nobody)
        return ordinary | holders.get((claim.loss_state, claim.catastrophe), self.nobody)

    def license_relied_on(self, claim: Claim, adjuster_id: str) -> str:
        if claim.loss_state in self.snapshot.exempt_states:
            return f"{claim.loss_state} is exempt from licensing"
        ordinary = self._licenses.get((claim.loss_state, None), {}).get(adjuster_id)
        return str(ordinary or self._licenses[claim.loss_state, claim.catastrophe][adjuster_id])


class Tests(NamedTuple):
    """Who passes each rule. A queued claim is reported under the first rule that leaves nobody."""

    licensed: Mask
    skilled: Mask
    authorised: Mask
    unconflicted: Mask
    at_work: Mask
    license_confirmed: Mask
    screened: Mask
    workload_known: Mask
    has_room: Mask

    @property
    def eligible(self) -> Mask:
        return reduce(np.logical_and, self)

    @property
    def lawful(self) -> Mask:
        """The rules that nobody can override."""
        return self.licensed & self.license_confirmed & self.unconflicted & self.screened

    def failed_by(self, place: int) -> list[str]:
        return [FAILURES[rule] for rule, passed in self._asdict().items() if not passed[place]]


FAILURES = {
    "licensed": "not licensed",
    "skilled": "lacks a required skill",
    "authorised": "authority below the estimate",
    "unconflicted": "conflict of interest",
    "at_work": "on leave",
    "license_confirmed": "licence not confirmed recently",
    "screened": "not screened for conflicts",
    "workload_known": "workload unknown",
    "has_room": "at capacity",
}
SHORTFALLS = {
    "licensed": (NO_ELIGIBLE_ADJUSTER, ""),
    "skilled": (NO_ELIGIBLE_ADJUSTER, " skilled in {skills}"),
    "authorised": (NO_ELIGIBLE_ADJUSTER, " with the skills and enough authority"),
    "unconflicted": (NO_ELIGIBLE_ADJUSTER, " who is qualified and free of conflict"),
    "at_work": (NO_ELIGIBLE_ADJUSTER, " who is qualified and not on leave"),
    "license_confirmed": (FACTS_UNAVAILABLE, " who is qualified and confirmed within max_license_age_days"),
    "screened": (FACTS_UNAVAILABLE, " who is qualified and screened for conflicts"),
    "workload_known": (FACTS_UNAVAILABLE, " who is qualified and whose workload is known"),
    "has_room": (AT_CAPACITY, " who is qualified and below capacity"),
}


def apply_rules(pool: Pool, load: Numbers, claim: Claim, screening: Screening) -> Tests:
    licensed = pool.licensed(claim)
    return Tests(
        licensed=licensed,
        skilled=reduce(np.logical_and, map(pool.skilled, claim.required_skills), pool.everyone),
        authorised=pool.everyone if claim.estimate is None else pool.authority >= claim.estimate,
        unconflicted=pool.without(screening.conflicted),
        at_work=pool.at_work,
        license_confirmed=pool.license_confirmed(claim) | ~licensed,
        screened=pool.without(screening.unscreened),
        workload_known=pool.workload_known,
        has_room=(load < pool.capacity) | ~pool.workload_known,
    )


def missing_skills(pool: Pool, claim: Claim, places: Numbers) -> Numbers:
    missing = np.zeros(len(places), dtype=np.int64)
    for skill in claim.preferred_skills:
        missing += ~pool.skilled(skill)[places]
    return missing


def select(pool: Pool, load: Numbers, claim: Claim, screening: Screening) -> Decision:
    """Among the eligible: the lowest load / capacity, the fewest missing preferred skills, the lowest id."""
    tests = apply_rules(pool, load, claim, screening)
    (eligible,) = tests.eligible.nonzero()
    if not len(eligible):
        return _shortfall(pool, claim, tests)

    share = load[eligible] / pool.capacity[eligible]
    least_loaded = eligible[share == share.min()]
    missing = missing_skills(pool, claim, least_loaded)
    best = least_loaded[missing == missing.min()]
    winner = best[0]

    reasons = [f"Lowest load of {len(eligible)} eligible ({load[winner]} of {pool.capacity[winner]})"]
    if len(best) < len(least_loaded):
        reasons.append(f"fewest missing preferred skills of {len(least_loaded)} tied")
    if len(best) > 1:
        reasons.append(f"lowest id of {len(best)} tied")
    reasons.append(pool.license_relied_on(claim, pool.ids[winner]))
    return Decision(pool.ids[winner], None, "; ".join(reasons))


def lacking(queue: str, what: str) -> Decision:
    """Queued claims that lack the same thing have the same rationale, so a summary can count them."""
    return Decision(None, queue, f"Lacks {what}")


def _shortfall(pool: Pool, claim: Claim, tests: Tests) -> Decision:
    left = np.logical_and.accumulate(tests).any(axis=1)
    queue, detail = SHORTFALLS[tests._fields[left.argmin()]]
    state = NAMES.get(claim.loss_state, claim.loss_state)
    article = "an" if state[0] in "AIO" else "a"
    who = "adjuster" if claim.loss_state in pool.snapshot.exempt_states else "licensee"
    return lacking(
        queue, f"{article} {state} {who}{detail.format(skills=' and '.join(claim.required_skills))}"
    )
