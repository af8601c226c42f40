"""Reading a batch of claims. A row at fault goes to `faults`, with its number and the reason."""

from collections.abc import Callable
from functools import cache

import polars as pl

from seriatim.assignment.claim import Claim
from seriatim.assignment.facts import label, labels
from seriatim.assignment.states import NAMES, state_code
from seriatim.assignment.table import Table, items
from seriatim.inputs.faults import Faults
from seriatim.inputs.reading import FileFormat, Kind, Source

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
MOST_SEVERE = 10**9


class Intake:
    def __init__(self, source: Source, format: FileFormat) -> None:
        self.faults = Faults()
        table = Table(source, "claims", KINDS, list(KINDS)[:3], format, self.faults)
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
        if unknown := sorted({claim.loss_state for claim in self.claims} - NAMES.keys()):
            self.warnings.append(f"loss_state is no US state or territory: {', '.join(unknown[:10])}")

    def rejects(self) -> pl.DataFrame:
        return self.faults.rejects().sort("file", "row", "column")

    def refuse_changed(self, changes: Callable[[Claim], list[str]]) -> None:
        """An owner was chosen for the claim as it was, and might not be allowed the claim as it is now."""
        changed = {claim.claim_id: fields for claim in self.claims if (fields := changes(claim))}
        for field in KINDS:
            if ids := [claim_id for claim_id, fields in changed.items() if field in fields]:
                problem = "differs from the ledger, where this claim has an owner; restore it or drop the row"
                self._table.refuse(field, pl.col("claim_id").is_in(ids), problem)
        self.claims = [claim for claim in self.claims if claim.claim_id not in changed]
