"""The licences that a table of licence rows adds up to, when some rows withdraw what others grant."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import date, timedelta

from seriatim.assignment.facts import License, Licenses

IN_GOOD_STANDING = ("active", "current", "valid")
# These hold for the row's own dates. The others hold until the licence is granted again.
TEMPORARY = ("inactive", "expired", "lapsed", "suspended")
FINAL = ("revoked", "cancelled", "canceled", "terminated", "surrendered")
# A sanction on the ordinary licence also withdraws the adjuster's emergency licences in that state.
SANCTIONS = ("suspended", "revoked")
STATUSES = (*IN_GOOD_STANDING, *TEMPORARY, *FINAL, "pending")

DAY = timedelta(1)


def licenses_from(rows: Iterable[tuple[License, str | None]]) -> Licenses:
    """Return the licences in good standing, less the days that a row of another status withdraws."""
    granted, withdrawals = [], defaultdict(list)
    for row, status in rows:
        if status is None or status in IN_GOOD_STANDING:
            granted.append(row)
        elif status in TEMPORARY + FINAL:
            withdrawals[row.adjuster_id, row.state].append((row, status))

    licenses = []
    for held in granted:
        left = [held]
        for row, status in withdrawals.get((held.adjuster_id, held.state), ()):
            applies = row.catastrophe == held.catastrophe or (row.catastrophe is None and status in SANCTIONS)
            if applies and not _is_granted_after(held, row, status):
                last = row.expires if status in TEMPORARY else None
                left = [part for whole in left for part in _outside(whole, row.starts, last)]
        licenses += left
    # The table as a whole is out of date only if its newest row is. Each row is judged by its own date too.
    confirmed = [held.as_of for held in granted if held.as_of]
    as_of = max(confirmed) if confirmed and len(confirmed) == len(granted) else None
    return Licenses(as_of=as_of, licenses=tuple(licenses))


def _is_granted_after(held: License, withdrawal: License, status: str) -> bool:
    """Only dates can show a reinstatement: the order of rows means nothing."""
    if held.as_of and withdrawal.as_of and held.as_of > withdrawal.as_of:
        # A confirmation says nothing of a withdrawal that is yet to begin, and a suspended licence is still
        # on the register, so a suspension with an end is served to that end.
        has_begun = withdrawal.starts is None or withdrawal.starts < held.as_of
        if has_begun and not (status == "suspended" and withdrawal.expires):
            return True
    if withdrawal.expires:
        return bool(held.starts and held.starts >= withdrawal.expires)
    return bool(held.starts and withdrawal.starts and held.starts > withdrawal.starts)


def _outside(held: License, first: date | None, last: date | None) -> Iterator[License]:
    starts, expires = held.starts or date.min, held.expires or date.max
    if first and starts < first:
        yield held.model_copy(update={"expires": min(expires, first - DAY)})
    if last and last < expires:
        yield held.model_copy(update={"starts": max(starts, last + DAY)})
