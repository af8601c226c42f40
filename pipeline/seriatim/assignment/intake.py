"""Read and check a batch of claims. The roster's tables share the checks of `InputTable`."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from datetime import date
from functools import cache, partial

import polars as pl

from seriatim.assignment import facts
from seriatim.assignment.facts import CLAIM_COLUMNS, STATE_NAMES, Claim, lookalike_ids
from seriatim.assignment.ledger import LedgerState
from seriatim.assignment.schema import Entry
from seriatim.errors import InputError
from seriatim.io.cells import Kind
from seriatim.io.faults import Faults, faulty_cells
from seriatim.io.format import FileFormat
from seriatim.io.tables import Source, read_header, read_table

MAX_TEXT_LENGTH = 1000
MAX_SEVERITY = 10**9
CATASTROPHE_HEADERS = r"catastroph|disaster|hurricane|^cat(_|$)|^(event|storm)(_(id|code|name|no|number))?$"
_DTYPES = {Kind.TEXT: pl.String, Kind.NUMBER: pl.Float64, Kind.DATE: pl.Date}
_ID = pl.col("claim_id")
# A header that matches one of these patterns was probably meant as that column.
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
    """The sound rows of a batch, in `claims`, and the problems of the others, in `faults`."""

    def __init__(self, source: Source, format: FileFormat, day: date) -> None:
        self.faults = Faults()
        columns, required = CLAIM_COLUMNS | {"status": Kind.TEXT}, ["claim_id", "loss_state", "reported_at"]
        table = InputTable(source, "claims", columns, required, format, self.faults, _OTHER_NAMES)
        table.require_whole("severity", -MAX_SEVERITY, MAX_SEVERITY)
        table.refuse("estimate", pl.col("estimate") < 0, "cannot be negative")
        table.require_list("required_skills")
        table.require_list("preferred_skills")
        # A row that is simply repeated is one claim, but if two rows differ, neither can be trusted.
        differs = pl.struct(*CLAIM_COLUMNS).n_unique().over("claim_id") > 1
        table.refuse("claim_id", differs & _ID.is_not_null(), "is on rows that differ; keep one")
        faulty = self.faults.rejects().select(_file="file", _row="row")
        table.frame = table.frame.join(faulty, ["_file", "_row"], "anti", maintain_order="left")

        self._table, self.warnings = table, table.warnings
        self.claims = list(_to_claims(table.frame.select(*CLAIM_COLUMNS).unique(_ID, maintain_order=True)))
        problem = f"is after the day of assignment, {day}; correct this date or that day"
        self._reject({c.claim_id for c in self.claims if not c.is_reported_by(day)}, "reported_at", problem)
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
            self._table.refuse(column, _ID.is_in(list(claim_ids)), problem)
            self.claims = [claim for claim in self.claims if claim.claim_id not in claim_ids]


def _to_claims(frame: pl.DataFrame) -> Iterator[Claim]:
    # Few values are distinct, and sharing them keeps a large batch small in memory.
    code, tag = cache(facts.state_code), cache(facts.normalize_tag)
    tags = cache(lambda cell: facts.normalize_tags(split_list(cell)))
    for id, state, time, severity, estimate, required, preferred, event in frame.iter_rows():
        required, preferred, event = tags(required), tags(preferred), event and tag(event)
        yield Claim(id, code(state), time, int(severity or 0), estimate, required, preferred, event)


def _changed_columns(claim: Claim, entry: Entry) -> list[str]:
    recorded = Claim.from_json(entry.claim)
    if entry.round > 1:  # it may have kept an earlier time from its wait in a queue
        claim = claim._replace(reported_at=min(claim.reported_at, recorded.reported_at))
    return [column for column, old, new in zip(CLAIM_COLUMNS, recorded, claim, strict=True) if old != new]


class InputTable:
    """A table whose checks add each faulty cell to `faults`.

    The first of `columns` identifies a row, and a column that the file lacks is blank. A header that matches
    the `other_names` of an absent column is refused, because passing over it would switch a rule off.
    """

    def __init__(
        self,
        source: Source,
        label: str,
        columns: Mapping[str, Kind],
        required: Collection[str],
        format: FileFormat,
        faults: Faults,
        other_names: Mapping[str, str] | None = None,
    ) -> None:
        self._faults, self._id = faults, next(iter(columns))
        read = partial(read_table, label=label, format=format, id_column=self._id, other_names=other_names)
        try:
            frame = read(source, columns, required=required, faults=faults)
        except InputError as error:
            where = "under [format] in the roster's settings.toml (or give --date-order or --decimal)"
            hint = f". If it has no rows, it still needs its header: {','.join(required)}"
            problems = [problem.replace("under [format]", where) for problem in error.problems]
            raise InputError(*(p + hint if p.endswith("is empty") else p for p in problems)) from None
        self.absent = [name for name in columns if name not in frame.columns]
        blanks = (pl.lit(None, _DTYPES[columns[name]]).alias(name) for name in self.absent)
        self.frame = frame.with_columns(blanks)
        self._unreadable = faults.rejects()

        unread = [name for name in read_header(source, expect=columns, format=format) if name not in columns]
        self.name = frame["_file"][0] if frame.height else label
        self.warnings = [f"{self.name}: columns not read: {', '.join(unread)}"] if unread else []

        self.require_filled(*required)
        for name in (name for name, kind in columns.items() if kind == Kind.TEXT):
            text = pl.col(name).str
            self.refuse(name, text.contains(r"\p{Cc}|^\s+$"), "holds a line break or an unseen character")
            self.refuse(name, text.len_chars() > MAX_TEXT_LENGTH, f"is over {MAX_TEXT_LENGTH:,} characters")

    def refuse(self, column: str, where: pl.Expr, problem: str) -> None:
        cells = faulty_cells(self.frame.filter(where), column, problem, id_column=self._id)
        # A cell that could not be read is null, but has been reported already.
        cells = cells.join(self._unreadable, ["file", "row", "column"], "anti", maintain_order="left")
        self._faults.add(cells)

    def require_filled(self, *columns: str) -> None:
        for column in columns:
            self.refuse(column, pl.col(column).is_null(), "is blank; fill it in")

    def require_whole(self, column: str, low: int, high: int) -> None:
        number = pl.col(column)
        is_wrong = (number != number.floor()) | ~number.is_between(low, high)
        self.refuse(column, is_wrong, f"must be a whole number from {low:,} to {high:,}")

    def require_list(self, column: str) -> None:
        self.refuse(column, pl.col(column).str.contains("[,;]"), "separate the items of a list with |")

    def require_period(self, first: str, last: str) -> None:
        self.refuse(last, pl.col(last) < pl.col(first), f"is before {first}")


def split_list(cell: str | None) -> list[str]:
    return [item.strip() for item in (cell or "").split("|") if item.strip()]
