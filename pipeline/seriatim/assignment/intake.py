"""Reading a batch of claims, and checking its rows by themselves and against the ledger."""

from collections import defaultdict
from collections.abc import Collection
from datetime import date
from functools import cache

import polars as pl

from seriatim.assignment.facts import STATE_NAMES, Claim, normalize_tag, normalize_tags, state_code
from seriatim.assignment.schema import Entry
from seriatim.assignment.state import LedgerState
from seriatim.assignment.tables import CATASTROPHE_HEADERS, InputTable, lookalike_ids, split_list
from seriatim.io.cells import Kind
from seriatim.io.faults import Faults
from seriatim.io.format import FileFormat
from seriatim.io.tables import Source

CLAIM_COLUMNS = {
    "claim_id": Kind.TEXT,
    "loss_state": Kind.TEXT,
    "reported_at": Kind.TIMESTAMP,
    "severity": Kind.NUMBER,
    "estimate": Kind.NUMBER,
    "required_skills": Kind.TEXT,
    "preferred_skills": Kind.TEXT,
    "catastrophe": Kind.TEXT,
}
MAX_SEVERITY = 10**9
_OTHER_NAMES = {
    "severity": r"severit|priorit|urgen|^sev(_|$)",
    "estimate": r"^(?!.*(paid|payment|deductible|limit|coverage|insured|mortgage|premium|cent(er|re)|code"
    r"|date|days|type|description|id$)).*(estimat|amount|(^|_)(amt|reserves?|incurred|cost)(_|$))"
    r"|^(?!.*(date|days)).*estimate(d_(insured_)?(loss|payment)|$)"
    r"|^((total|gross|claim|loss)_)?(value|loss|damages?|exposure)(_usd)?$",
    "required_skills": r"skill|specialt|certification",
    "preferred_skills": r"(prefer|desir|optional).*skill",
    "catastrophe": CATASTROPHE_HEADERS,
    "status": r"^(claim_)?status(_|$)|^(is_|date_)?closed(_|$)|^close_date$|^(is_)?open$",
}
_OPEN_STATUS = (
    r"(?i)^(o|(re.?)?open(ed)?|new|active|pending|reported|unassigned|submitted|received|fnol"
    r"|(in|under).?(progress|review|investigation))$"
)


class Intake:
    """An intake holds the sound rows of a batch in `claims`, and the problems of the others in `faults`."""

    def __init__(self, source: Source, format: FileFormat, day: date) -> None:
        self.faults = Faults()
        columns, required = CLAIM_COLUMNS | {"status": Kind.TEXT}, ["claim_id", "loss_state", "reported_at"]
        self._table = table = InputTable(
            source, "claims", columns, required, format, self.faults, _OTHER_NAMES
        )
        table.require_whole("severity", -MAX_SEVERITY, MAX_SEVERITY)
        table.require_not_negative("estimate")
        table.require_list("required_skills")
        table.require_list("preferred_skills")
        # A row that is simply repeated is one claim, but if two rows differ, neither can be trusted.
        differs = (pl.struct(*CLAIM_COLUMNS).n_unique().over("claim_id") > 1) & pl.col(
            "claim_id"
        ).is_not_null()
        table.refuse("claim_id", differs, "is on rows that differ; keep one")
        table.drop_faulty_rows()

        self.claims = _to_claims(table.frame.unique("claim_id", maintain_order=True))
        too_late = {claim.claim_id for claim in self.claims if not claim.is_reported_by(day)}
        self._reject(
            too_late, "reported_at", f"is after the day of assignment, {day}; correct this date or that day"
        )
        self.warnings = table.warnings
        if unknown := sorted({claim.loss_state for claim in self.claims} - STATE_NAMES.keys()):
            self.warnings.append(f"loss_state is no US state or territory: {', '.join(unknown[:10])}")

    def check_against(self, state: LedgerState) -> None:
        """Reject the rows that contradict the ledger, are closed, or would give a claim a second owner."""
        submitted = {claim.claim_id for claim in self.claims}

        # An owner was chosen for the claim as it was, and might not be eligible for the claim as it is now.
        changed = defaultdict(set)
        for claim in self.claims:
            if state.has_owner(claim.claim_id):
                for column in _changed_columns(claim, state.latest[claim.claim_id]):
                    changed[column].add(claim.claim_id)
        for column, ids in changed.items():
            problem = "differs from the ledger, where this claim has an owner; restore it or drop the row"
            self._reject(ids, column, problem)

        # A closed claim would use up capacity, unless it has an owner already.
        closed = self._table.frame.filter(~pl.col("status").str.contains(_OPEN_STATUS))["claim_id"]
        problem = "does not say that the claim is open; write open, or drop the row"
        self._reject({claim_id for claim_id in closed if not state.has_owner(claim_id)}, "status", problem)

        # A batch that holds both of two similar ids shows that they are two claims.
        if lookalikes := lookalike_ids(submitted - state.claim_ids, state.claim_ids - submitted):
            written, recorded = next(iter(lookalikes.items()))
            problem = (
                f"differs from an id on the ledger only in case, leading zeros or punctuation ({written} for "
                f"{recorded}); write it as the ledger does or, if they are two claims, send both in one file"
            )
            self._reject(lookalikes, "claim_id", problem)

    def rejects(self) -> pl.DataFrame:
        return self.faults.rejects().sort("file", "row", "column")

    def _reject(self, claim_ids: Collection[str], column: str, problem: str) -> None:
        if claim_ids:
            self._table.refuse(column, pl.col("claim_id").is_in(list(claim_ids)), problem)
            self.claims = [claim for claim in self.claims if claim.claim_id not in claim_ids]


def _to_claims(rows: pl.DataFrame) -> list[Claim]:
    # Few values are distinct, and sharing them keeps a large batch small in memory.
    code, tag, tags = (
        cache(state_code),
        cache(normalize_tag),
        cache(lambda cell: normalize_tags(split_list(cell))),
    )
    return [
        Claim(
            id,
            code(state),
            time,
            int(severity or 0),
            estimate,
            tags(required),
            tags(preferred),
            event and tag(event),
        )
        for id, state, time, severity, estimate, required, preferred, event in rows.select(
            *CLAIM_COLUMNS
        ).iter_rows()
    ]


def _changed_columns(claim: Claim, entry: Entry) -> list[str]:
    recorded = Claim.from_json(entry.claim)
    if entry.round > 1:  # it may have kept an earlier time from its wait in a queue
        claim = claim._replace(reported_at=min(claim.reported_at, recorded.reported_at))
    return [column for column, old, new in zip(CLAIM_COLUMNS, recorded, claim, strict=True) if old != new]
