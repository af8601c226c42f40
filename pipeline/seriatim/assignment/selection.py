"""`select` chooses an owner or a queue, as a pure function of the adjusters, their load and the claim."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from seriatim.assignment.facts import STATE_NAMES, Adjuster, Claim, License, Screening, Snapshot, is_within

# Each entry is replayed under the version in its own snapshot. A change to what is decided needs a new
# number, with the old behaviour kept for the old numbers. Version 2 added `may_decide` and `_is_stale`, and
# version 3 added `Routing` and the actions in actions.py.
RULES_VERSION = 3

AT_CAPACITY = "at_capacity"
NO_ELIGIBLE_ADJUSTER = "no_eligible_adjuster"
FACTS_UNAVAILABLE = "facts_unavailable"
COVERAGE_HOLD = "coverage_hold"

_FEET_PER_MILE = 5280
_EARTH_RADIUS_FEET = 3958.8 * _FEET_PER_MILE

Mask = NDArray[np.bool_]
Integers = NDArray[np.int64]


class Decision(NamedTuple):
    adjuster_id: str | None
    queue: str | None
    rationale: str


class Caseloads(NamedTuple):
    """What the ledger says of the adjusters when a claim is decided."""

    open: Integers
    utilization: NDArray[np.float64]
    """Load / capacity. It is kept beside the load, since a claim changes it for only one adjuster."""
    below_capacity: Mask
    below_daily_limit: Mask
    related: Collection[str] = ()
    """Who has another open claim of the same policyholder."""
    former: str | None = None
    """Who had the claim when it was closed, if it is being reopened."""
    leaving: str | None = None
    """Who must give the claim up, if it is being rerouted."""

    @classmethod
    def unknown(cls, pool: "AdjusterPool") -> Self:
        """Return caseloads that are not yet counted. An unknown one fails only the rule `workload_known`."""
        size, everyone = len(pool.ids), pool.everyone
        below_daily_limit = everyone.copy() if pool.routing.daily_limit else everyone
        return cls(np.zeros(size, dtype=np.int64), np.zeros(size), everyone.copy(), below_daily_limit)

    def update(self, pool: "AdjusterPool", adjuster_id: str, load: int, taken_today: int) -> None:
        index, capacity = pool.index[adjuster_id], pool.workloads[adjuster_id].capacity
        self.open[index], self.utilization[index] = load, load / capacity if capacity else math.inf
        self.below_capacity[index] = load < capacity
        if pool.routing.daily_limit:
            self.below_daily_limit[index] = taken_today < pool.daily_limit[index]


def select(pool: "AdjusterPool", caseloads: Caseloads, claim: Claim, screening: Screening) -> Decision:
    """Choose the eligible adjuster with the lowest load / capacity, or a queue if nobody is eligible.

    Any `preferences` narrow the choice first. A tie goes to the adjuster who lacks the fewest preferred
    skills, and then to the lowest id.
    """
    eligibility, load = apply_rules(pool, caseloads, claim, screening), caseloads.open
    (eligible,) = eligibility.eligible.nonzero()
    if not len(eligible):
        return _choose_queue(pool, claim, eligibility)

    narrowed = []
    for ranks, meanings in preferences(pool, caseloads, claim, eligible):
        eligible = _lowest(eligible, ranks[eligible])
        narrowed.append(meanings[ranks[eligible[0]]])
    best = least_loaded = _lowest(eligible, caseloads.utilization.take(eligible))
    if claim.preferred_skills and len(least_loaded) > 1:
        best = _lowest(least_loaded, count_missing_skills(pool, claim, least_loaded))
    winner = int(best[0])

    reasons = [
        f"Lowest load of {len(eligible)} eligible ({load.item(winner)} of {pool.capacity.item(winner)})",
        *narrowed,
    ]
    if len(best) < len(least_loaded):
        reasons.append(f"fewest missing preferred skills of {len(least_loaded)} tied")
    if len(best) > 1:
        reasons.append(f"lowest id of {len(best)} tied")
    reasons.append(pool.describe_license(claim, pool.ids[winner]))
    return Decision(pool.ids[winner], None, "; ".join(reasons))


def _lowest(indices: Integers, values: NDArray[Any]) -> Integers:
    return indices.compress(values == values[values.argmin()])  # these are quicker than min and a mask


def apply_rules(
    pool: "AdjusterPool", caseloads: Caseloads, claim: Claim, screening: Screening
) -> "Eligibility":
    licensed, license_confirmed = pool.licensing(claim.loss_state, claim.catastrophe)
    routing, everyone = pool.routing, pool.everyone
    is_held = routing.covered and (claim.coverage or "") not in routing.covered
    return Eligibility(
        covered=pool.nobody if is_held else everyone,
        licensed=licensed,
        skilled=pool.skilled_in_all(claim.required_skills),
        authorized=everyone if claim.estimate is None else pool.authority >= claim.estimate,
        senior=pool.seniority >= routing.seniority_for(claim.severity) if routing.seniority else everyone,
        unconflicted=pool.all_except(screening.conflicted),
        staying=pool.all_except([caseloads.leaving]) if caseloads.leaving else everyone,
        at_work=pool.at_work,
        license_confirmed=license_confirmed,
        screened=pool.all_except(screening.unscreened),
        workload_known=pool.workload_known,
        below_capacity=caseloads.below_capacity,
        below_daily_limit=caseloads.below_daily_limit,
    )


class Preference(NamedTuple):
    """A rank for each adjuster, of which the lowest is preferred, and the words for each rank."""

    ranks: Integers | NDArray[np.uint8]
    meanings: list[str]


def preferences(
    pool: "AdjusterPool", caseloads: Caseloads, claim: Claim, eligible: Integers | None
) -> Iterator[Preference]:
    """Yield what counts before load, strongest first. A preference never leaves a claim without an owner."""
    if caseloads.former:
        ranks = pool.all_except([caseloads.former]).view(np.uint8)
        yield Preference(ranks, ["had the claim before", f"{caseloads.former} is no longer eligible"])
    if pool.routing.related_claims and caseloads.related:
        meanings = ["has a related claim", "no owner of a related claim is eligible"]
        yield Preference(pool.all_except(caseloads.related).view(np.uint8), meanings)
    territory = pool.routing.territories and claim.territory
    point = pool.routing.nearby_miles and _point(claim)
    if (territory or point) and eligible is not None:
        # Nearby claims would otherwise fill the few who can take the difficult ones, which would then wait.
        load, capacity = caseloads.open, pool.capacity
        is_busy = load * capacity[eligible].sum() >= load[eligible].sum() * capacity
        if (ranks := pool.scarce_qualifications * is_busy)[eligible].any():
            yield Preference(ranks, ["busy specialists are spared"] * (ranks.max() + 1))
    if territory:
        covers = np.array([*map(pool.covering, territory), pool.everyone])
        meanings = [*(f"covers {name}" for name in territory), "does not cover the territory"]
        yield Preference(covers.argmax(axis=0), meanings)
    if point:
        rings = np.searchsorted(
            pool.squared_radii, ((pool.points - np.array(point)[:, None]) ** 2).sum(axis=0)
        )
        yield Preference(np.where(pool.located, rings, len(pool.squared_radii)), pool.ring_meanings)


def count_missing_skills(pool: "AdjusterPool", claim: Claim, indices: Integers) -> Integers:
    missing = np.zeros(len(indices), dtype=np.int64)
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

    covered: Mask
    licensed: Mask
    skilled: Mask
    authorized: Mask
    senior: Mask
    unconflicted: Mask
    staying: Mask
    at_work: Mask
    license_confirmed: Mask
    screened: Mask
    workload_known: Mask
    below_capacity: Mask
    below_daily_limit: Mask

    @property
    def eligible(self) -> Mask:
        covered, licensed, *others = self
        eligible = covered & licensed
        for mask in others:
            if mask is not covered:  # most rules bar nobody, and share the pool's `everyone`
                eligible &= mask
        return eligible

    @property
    def lawful(self) -> Mask:
        """The adjusters who pass the rules that not even a manager can override."""
        return self.licensed & self.license_confirmed & self.unconflicted & self.screened

    def failures(self, index: int) -> list[str]:
        return [EXCLUSIONS[rule] for rule, passed in self._asdict().items() if not passed[index]]


EXCLUSIONS = {
    "covered": "the claim is held for coverage",
    "licensed": "not licensed",
    "skilled": "lacks a required skill",
    "authorized": "authority below the estimate",
    "senior": "too junior for the severity",
    "unconflicted": "conflict of interest",
    "staying": "giving the claim up",
    "at_work": "on leave",
    "license_confirmed": "licence not confirmed recently",
    "screened": "not screened for conflicts",
    "workload_known": "workload unknown",
    "below_capacity": "at capacity",
    "below_daily_limit": "at the daily limit",
}
# The queue, and the end of the rationale, when a rule leaves nobody.
_SHORTFALLS = {
    "licensed": (NO_ELIGIBLE_ADJUSTER, ""),
    "skilled": (NO_ELIGIBLE_ADJUSTER, " skilled in {skills}"),
    "authorized": (NO_ELIGIBLE_ADJUSTER, " with the skills and enough authority"),
    "senior": (NO_ELIGIBLE_ADJUSTER, " who is qualified and senior enough"),
    "unconflicted": (NO_ELIGIBLE_ADJUSTER, " who is qualified and free of conflict"),
    "staying": (NO_ELIGIBLE_ADJUSTER, " who is qualified, besides its former owner"),
    "at_work": (NO_ELIGIBLE_ADJUSTER, " who is qualified and not on leave"),
    "license_confirmed": (FACTS_UNAVAILABLE, " who is qualified and confirmed within max_license_age_days"),
    "screened": (FACTS_UNAVAILABLE, " who is qualified and screened for conflicts"),
    "workload_known": (FACTS_UNAVAILABLE, " who is qualified and whose workload is known"),
    "below_capacity": (AT_CAPACITY, " who is qualified and below capacity"),
    "below_daily_limit": (AT_CAPACITY, " who is qualified and below the daily limit"),
}

_Scope = tuple[str, str | None]  # a licence covers one state, and may be limited to one catastrophe


class AdjusterPool:
    """A snapshot as arrays, with one element for each adjuster in order of id."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot, self.routing = snapshot, snapshot.routing
        adjusters = sorted(snapshot.adjusters, key=lambda adjuster: adjuster.adjuster_id)
        self.ids = [adjuster.adjuster_id for adjuster in adjusters]
        self.index = {adjuster_id: index for index, adjuster_id in enumerate(self.ids)}
        self.everyone = np.ones(len(self.ids), dtype=np.bool_)
        self.nobody = ~self.everyone

        self.authority = np.array([np.inf if a.authority is None else a.authority for a in adjusters])
        self.seniority = np.array([adjuster.seniority for adjuster in adjusters])
        usual = self.routing.daily_limit or 0
        self.daily_limit = np.array([usual if a.daily_limit is None else a.daily_limit for a in adjusters])
        self.departed = {adjuster.adjuster_id for adjuster in adjusters if adjuster.has_left}
        self._skilled = self._masks_by_tag(adjusters, "skills")
        self._covering = self._masks_by_tag(adjusters, "territories")
        if miles := self.routing.nearby_miles:
            points = [_point(adjuster) for adjuster in adjusters]
            self.located = np.array([point is not None for point in points], dtype=np.bool_)
            self.points = np.array([point or (0, 0, 0) for point in points], np.int64).reshape(-1, 3).T.copy()
            radii = [miles * 2**doublings for doublings in range(21) if miles * 2**doublings < 16_000]
            self.squared_radii = np.array([round(radius * _FEET_PER_MILE) ** 2 for radius in radii])
            self.ring_meanings = [f"within {radius:g} mile{'s' * (radius != 1)}" for radius in radii]
            self.ring_meanings.append("has no location")

        self.workloads = {w.adjuster_id: w for w in snapshot.workloads if w.adjuster_id in self.index}
        for id in self.departed & self.workloads.keys():  # the workload service may not have heard yet
            self.workloads[id] = self.workloads[id].model_copy(update={"capacity": 0})
        capacities = {id: workload.capacity for id, workload in self.workloads.items()}
        self.capacity = np.array([capacities.get(id, 0) for id in self.ids], dtype=np.int64)
        self.workload_known = self.all_except(self.index.keys() - self.workloads)
        self.at_work = self.all_except(
            adjuster_id
            for adjuster_id, workload in self.workloads.items()
            for leave in workload.leave
            if is_within(snapshot.on, leave.starts, leave.ends)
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
        self._descriptions: dict[tuple[str, str | None, str], str] = {}

    @cached_property
    def scarce_qualifications(self) -> Integers:
        """How many of each adjuster's skills, authority and seniority at most a quarter of the roster has."""
        few = len(self.ids) // 4
        masks = [mask for mask in self._skilled.values() if mask.sum() <= few]
        levels = [self.authority, self.seniority] if self.routing.seniority else [self.authority]
        masks += [level > np.sort(level)[-few - 1] for level in levels if few]
        return cast("Integers", np.sum([self.nobody, *masks], axis=0, dtype=np.int64))

    def mask_of(self, ids: Iterable[str]) -> Mask:
        mask = self.nobody.copy()
        for adjuster_id in self.index.keys() & ids:
            mask[self.index[adjuster_id]] = True
        return mask

    def all_except(self, ids: Iterable[str]) -> Mask:
        return ~self.mask_of(ids) if ids else self.everyone

    def skilled(self, skill: str) -> Mask:
        return self._skilled.get(skill, self.nobody)

    def skilled_in_all(self, skills: tuple[str, ...]) -> Mask:
        return reduce(np.logical_and, map(self.skilled, skills)) if skills else self.everyone

    def covering(self, territory: str) -> Mask:
        return self._covering.get(territory, self.nobody)

    def licensing(self, state: str, catastrophe: str | None) -> tuple[Mask, Mask]:
        """Return who passes the rules `licensed` and `license_confirmed`, which many claims share."""
        if state in self.snapshot.exempt_states:
            return self.everyone, self.everyone
        if (scope := (state, catastrophe)) not in self._licensing:
            licensed, confirmed = (
                holders.get((state, None), self.nobody) | holders.get(scope, self.nobody)
                for holders in (self._in_force, self._confirmed)
            )
            confirmed |= ~licensed  # the unlicensed fail only once
            self._licensing[scope] = licensed, self.everyone if confirmed.all() else confirmed
        return self._licensing[scope]

    def describe_license(self, claim: Claim, adjuster_id: str) -> str:
        if claim.loss_state in self.snapshot.exempt_states:
            return f"{claim.loss_state} is exempt from licensing"
        if (key := (claim.loss_state, claim.catastrophe, adjuster_id)) not in self._descriptions:
            held = (
                self._licenses[claim.loss_state, None].get(adjuster_id)
                or self._licenses[key[:2]][adjuster_id]
            )
            event = f" for {held.catastrophe}" if held.catastrophe else ""
            until = f" until {held.expires}" if held.expires else ""
            self._descriptions[key] = f"licensed in {held.state}{event}{until}"
        return self._descriptions[key]

    def _masks_by_tag(self, adjusters: list[Adjuster], field: str) -> dict[str, Mask]:
        by_tag = defaultdict(list)
        for adjuster in adjusters:
            for tag in getattr(adjuster, field):
                by_tag[tag].append(adjuster.adjuster_id)
        return {tag: self.mask_of(ids) for tag, ids in by_tag.items()}


def _point(place: Adjuster | Claim) -> tuple[int, int, int] | None:
    """Return a place in whole feet from the earth's centre, so that distances are exact integers."""
    if place.latitude is None or place.longitude is None:
        return None
    north, east = math.radians(place.latitude), math.radians(place.longitude)
    across, up = _EARTH_RADIUS_FEET * math.cos(north), _EARTH_RADIUS_FEET * math.sin(north)
    return round(across * math.cos(east)), round(across * math.sin(east)), round(up)


def _is_stale(snapshot: Snapshot, held: License) -> bool:
    """Return whether a licence was confirmed too long ago. A snapshot of version 1 has no such limit."""
    limit = snapshot.max_license_age_days
    return held.as_of is not None and limit is not None and (snapshot.on - held.as_of).days > limit


def _choose_queue(pool: AdjusterPool, claim: Claim, eligibility: Eligibility) -> Decision:
    """Apply the rules in order, and queue the claim under the first one that leaves nobody."""
    if eligibility.covered is pool.nobody:
        return queued(COVERAGE_HOLD, f"a coverage verdict in place of {claim.coverage or 'a blank'}")
    left = pool.everyone
    rule = next(rule for rule in _SHORTFALLS if not (left := left & getattr(eligibility, rule)).any())
    queue, detail = _SHORTFALLS[rule]
    state = STATE_NAMES.get(claim.loss_state, claim.loss_state)
    article = "an" if state[0] in "AIO" else "a"
    who = "adjuster" if claim.loss_state in pool.snapshot.exempt_states else "licensee"
    detail = detail.format(skills=" and ".join(claim.required_skills))
    return queued(queue, f"{article} {state} {who}{detail}")
