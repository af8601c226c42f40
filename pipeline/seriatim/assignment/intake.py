"""Reading a batch of claims. A row at fault goes to `faults`, with its number and the reason."""

from collections.abc import Callable, Mapping
from datetime import date
from functools import cache

import polars as pl

from seriatim.assignment.claim import Claim
from seriatim.assignment.facts import label, labels
from seriatim.assignment.states import NAMES, state_code
from seriatim.assignment.table import CATASTROPHE, Table, items
from seriatim.io.cells import Kind
from seriatim.io.faults import Faults
from seriatim.io.format import FileFormat
from seriatim.io.tables import Source

KINDS = {
    "claim_id": Kind.TEXT,
    "loss_state": Kind.TEXT,
    "reported_at": Kind.TIMESTAMP,
    "severity": Kind.NUMBER,
    "estimate": Kind.NUMBER,
    "required_skills": Kind.TEXT,
    "preferred_skills": Kind.TEXT,
    "catastrophe": Kind.TEXT,
}
# Passing over a column such as `amount` or `priority` would switch a rule off.
OTHER_NAMES = {
    "severity": r"severit|priorit|urgen|^sev(_|$)",
    "estimate": r"^(?!.*(paid|payment|deductible|limit|coverage|insured|mortgage|premium|cent(er|re)|code"
    r"|date|days|type|description|id$)).*(estimat|amount|(^|_)(amt|reserves?|incurred|cost)(_|$))"
    r"|^(?!.*(date|days)).*estimate(d_(insured_)?(loss|payment)|$)"
    r"|^((total|gross|claim|loss)_)?(value|loss|damages?|exposure)(_usd)?$",
    "required_skills": r"skill|specialt|certification",
    "preferred_skills": r"(prefer|desir|optional).*skill",
    "catastrophe": CATASTROPHE,
    "status": r"^(claim_)?status(_|$)|^(is_|date_)?closed(_|$)|^close_date$|^(is_)?open$",
}
OPEN = (
    r"(?i)^(o|(re.?)?open(ed)?|new|active|pending|reported|unassigned|submitted|received|fnol"
    r"|(in|under).?(progress|review|investigation))$"
)
MOST_SEVERE = 10**9


class Intake:
    def __init__(self, source: Source, format: FileFormat, day: date) -> None:
        self.faults = Faults()
        kinds = KINDS | {"status": Kind.TEXT}
        table = Table(source, "claims", kinds, list(KINDS)[:3], format, self.faults, OTHER_NAMES)
        table.whole("severity", -MOST_SEVERE, MOST_SEVERE)
        table.amount("estimate")
        table.listing("required_skills")
        table.listing("preferred_skills")
        # A row that is simply repeated is one claim; of two that differ, neither can be trusted.
        differs = pl.struct(*KINDS).n_unique().over("claim_id") > 1
        table.refuse(
            "claim_id", differs & pl.col("claim_id").is_not_null(), "is on rows that differ; keep one"
        )
        table.drop_faulty()
        self._table, self.warnings = table, table.warnings

        # Few values are distinct, and sharing them keeps a catastrophe's claims small in memory.
        state, event, skills = cache(state_code), cache(label), cache(lambda cell: labels(items(cell)))
        sound = table.frame.unique("claim_id", maintain_order=True).select(*KINDS)
        self.claims = [
            Claim(
                id,
                state(loss),
                at,
                int(severity or 0),
                amount,
                skills(need),
                skills(want),
                cat and event(cat),
            )
            for id, loss, at, severity, amount, need, want, cat in sound.iter_rows()
        ]
        self._refuse(
            "reported_at",
            {claim.claim_id for claim in self.claims if not claim.is_reported_by(day)},
            f"is after the day of assignment, {day}; correct this date or that day",
        )
        if unknown := sorted({claim.loss_state for claim in self.claims} - NAMES.keys()):
            self.warnings.append(f"loss_state is no US state or territory: {', '.join(unknown[:10])}")

    def rejects(self) -> pl.DataFrame:
        return self.faults.rejects().sort("file", "row", "column")

    def refuse_changed(self, changes: Callable[[Claim], list[str]]) -> None:
        """An owner was chosen for the claim as it was, and might not be allowed the claim as it is now."""
        changed = {claim.claim_id: fields for claim in self.claims if (fields := changes(claim))}
        for field in KINDS:
            ids = {claim_id for claim_id, fields in changed.items() if field in fields}
            problem = "differs from the ledger, where this claim has an owner; restore it or drop the row"
            self._refuse(field, ids, problem)

    def refuse_closed(self, has_owner: Callable[[str], bool]) -> None:
        """A closed claim would take an adjuster's place. One that has an owner already changes nothing."""
        closed = self._table.frame.filter(~pl.col("status").str.contains(OPEN))["claim_id"]
        problem = "does not say that the claim is open; write open, or drop the row"
        self._refuse("status", {claim_id for claim_id in closed if not has_owner(claim_id)}, problem)

    def refuse_respelt(self, recorded: Mapping[str, str]) -> None:
        """A claim that is sent again under an altered id would get a second owner."""
        if recorded:
            written, meant = next(iter(recorded.items()))
            self._refuse(
                "claim_id",
                set(recorded),
                f"differs from an id on the ledger only in case, leading zeros or punctuation ({written} for "
                f"{meant}); write it as the ledger does or, if they are two claims, send both in one file",
            )

    def _refuse(self, column: str, ids: set[str], problem: str) -> None:
        if ids:
            self._table.refuse(column, pl.col("claim_id").is_in(list(ids)), problem)
            self.claims = [claim for claim in self.claims if claim.claim_id not in ids]
