"""What each action in a claim's life decides. The committer and the replay call the same pure functions."""

from seriatim.assignment.facts import Claim, Screening
from seriatim.assignment.schema import Action, Entry
from seriatim.assignment.selection import (
    EXCLUSIONS,
    AdjusterPool,
    Caseloads,
    Decision,
    apply_rules,
    preferences,
    select,
)
from seriatim.errors import InputError

NEW, QUEUED, OWNED, CLOSED = "new", "queued", "owned", "closed"
STARTS_FROM = dict.fromkeys(Action, (QUEUED, OWNED)) | {
    Action.ASSIGN: (NEW, QUEUED),
    Action.IMPORT: (NEW, QUEUED),
    Action.REOPEN: (CLOSED,),
    Action.REROUTE: (OWNED,),
}
"""The stages of a claim's life in which each action may be taken."""

LEFT = "has left"
OUTSIDE_AREA = "does not work where the loss now is"

# An owner must pass one of these rules again only if a field that it reads has changed. Otherwise any
# amendment would undo a manager's override.
_FIELDS_READ = {
    "covered": {"coverage"},
    "skilled": {"required_skills"},
    "authorized": {"estimate"},
    "senior": {"severity"},
    "license_confirmed": {"loss_state", "catastrophe"},
    "screened": {"details_hash"},
}
_PLACE = {"territory", "latitude", "longitude"}


def stage_of(latest: Entry | None) -> str:
    if latest is None:
        return NEW
    return OWNED if latest.adjuster_id else CLOSED if latest.is_closed else QUEUED


def decide(
    action: Action,
    previous: Entry,
    pool: AdjusterPool,
    caseloads: Caseloads,
    claim: Claim,
    screening: Screening,
) -> Decision:
    """Return the owner or queue of a claim that is amended, cleared of a conflict, reopened or rerouted."""
    caseloads, owner = caseloads_for(action, previous, caseloads), previous.adjuster_id
    if not owner:
        return select(pool, caseloads, claim, screening)
    problems = owner_problems(owner, pool, claim, screening)
    if changed := set(claim.differences(Claim.from_json(previous.claim))):
        problems = problems or _outgrown(owner, changed, pool, caseloads, claim, screening)
    if not problems and action != Action.REROUTE:
        return Decision(owner, None, f"{owner} is still eligible")
    decision = select(pool, caseloads, claim, screening)
    if decision.adjuster_id == owner:
        return decision
    cause = f" ({', '.join(problems)})" if problems else ""
    return decision._replace(rationale=f"taken from {owner}{cause}; {decision.rationale}")


def by_hand(
    action: Action,
    adjuster_id: str,
    pool: AdjusterPool,
    caseloads: Caseloads,
    claim: Claim,
    screening: Screening,
) -> Decision:
    """Return a choice of owner that a manager makes, or that was made before the claim came to the ledger."""
    if (index := pool.index.get(adjuster_id)) is None:
        raise InputError(f"{adjuster_id} is not on the roster.")
    if action == Action.IMPORT:
        problems = ", ".join(owner_problems(adjuster_id, pool, claim, screening))
        return Decision(adjuster_id, None, f"must be rerouted: {problems}" if problems else "may keep it")
    if adjuster_id in pool.departed:
        raise InputError(f"{adjuster_id} has left, and cannot have claim {claim.claim_id}.")
    eligibility = apply_rules(pool, caseloads, claim, screening)
    failures = ", ".join(eligibility.failures(index))
    if not eligibility.lawful[index]:
        raise InputError(
            f"{adjuster_id} cannot have claim {claim.claim_id} ({claim.loss_state}) "
            f"on {pool.snapshot.on}: {failures}. Licence and conflict rules cannot be overridden."
        )
    overrides = f"; overrides: {failures}" if failures else ""
    return Decision(adjuster_id, None, pool.describe_license(claim, adjuster_id) + overrides)


def caseloads_for(action: Action, previous: Entry, caseloads: Caseloads) -> Caseloads:
    """Add what an action says of the claim's last owner."""
    if action == Action.REOPEN:
        return caseloads._replace(former=previous.previous_adjuster_id)
    return caseloads._replace(leaving=previous.adjuster_id) if action == Action.REROUTE else caseloads


def owner_problems(owner: str, pool: AdjusterPool, claim: Claim, screening: Screening) -> list[str]:
    """Return the reasons for which an owner cannot keep a claim, whoever chose them."""
    if owner not in pool.index or owner in pool.departed:
        return [LEFT]
    licensed, _ = pool.licensing(claim.loss_state, claim.catastrophe)
    passed = {"licensed": licensed[pool.index[owner]], "unconflicted": owner not in screening.conflicted}
    return [EXCLUSIONS[rule] for rule in passed if not passed[rule]]


def _outgrown(
    owner: str,
    changed: set[str],
    pool: AdjusterPool,
    caseloads: Caseloads,
    claim: Claim,
    screening: Screening,
) -> list[str]:
    """Return the rules that an owner fails because these fields of the claim have changed."""
    eligibility, index = apply_rules(pool, caseloads, claim, screening), pool.index[owner]
    rechecked = (rule for rule, fields in _FIELDS_READ.items() if fields & changed)
    problems = [EXCLUSIONS[rule] for rule in rechecked if not getattr(eligibility, rule)[index]]
    if changed & _PLACE:
        (eligible,) = eligibility.eligible.nonzero()
        # The owner keeps the claim unless somebody is better placed, or they have a related claim.
        for ranks, _ in preferences(pool, caseloads, claim, None):
            if (ranks[eligible] < ranks[index]).any():
                return [*problems, OUTSIDE_AREA]
            eligible = eligible[ranks[eligible] == ranks[index]]
    return problems


def changed_fields(claim: Claim, entry: Entry) -> list[str]:
    """Return the fields in which a claim that is sent again differs from an entry."""
    recorded = Claim.from_json(entry.claim)
    if entry.round > 1 or entry.queue:
        claim = claim.keeping_place_of(recorded)
    changed = claim.differences(recorded)
    if changed and entry.adjuster_id:  # a rule that was set or unset since then must not refuse the claim
        stored = claim.to_stored().keys() & recorded.to_stored().keys()
        return [name for name in changed if name in stored]
    return changed


def is_superseded(claim: Claim, history: list[Entry]) -> bool:
    """Return whether a notice repeats the claim as it was before an amendment, which it must not undo."""
    amended = [position for position, entry in enumerate(history[1:], 1) if entry.action == Action.AMEND]
    return bool(amended and changed_fields(claim, history[-1])) and any(
        not changed_fields(claim, entry) for entry in history[: amended[-1]]
    )
