"""Read and check a batch of claims. The roster's tables share the checks of `InputTable`."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import date
from functools import cache, partial
from typing import Any

import polars as pl

from seriatim.assignment import facts
from seriatim.assignment.actions import changed_fields, is_superseded
from seriatim.assignment.facts import STATE_NAMES, Claim, lookalike_ids
from seriatim.assignment.routing import CLAIM_COLUMNS, Routing, hash_details, normalize_tag
from seriatim.assignment.schema import Entry
from seriatim.assignment.settings import Settings
from seriatim.errors import InputError, listed
from seriatim.io.cells import Kind
from seriatim.io.derived import source_names
from seriatim.io.faults import Faults, faulty_cells
from seriatim.io.format import FileFormat
from seriatim.io.tables import Source, read_header, read_table

MAX_TEXT_LENGTH = 1000
MAX_SEVERITY = 10**9
CATASTROPHE_HEADERS = r"catastroph|disaster|hurricane|^cat(_|$)|^(event|storm)(_(id|code|name|no|number))?$"
_DTYPES = {Kind.TEXT: pl.String, Kind.NUMBER: pl.Float64, Kind.DATE: pl.Date}
_ID, _STATUS = pl.col("claim_id"), pl.col("status").str
HALF_A_LOCATION = "is blank; give both latitude and longitude, or neither"
# A header that matches one of these patterns was probably meant as that column.
OTHER_NAMES = {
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
CLOSED_STATUS = (
    r"(?i)^(c|clsd|cw?op|(closed?|settled|withdrawn|cancell?ed|denied)\b.*|closed_.*|void(ed)?|duplicate"
    r"|completed?|resolved)$"
)
OPEN_STATUS = (
    r"(?i)^(o|(re.?)?open(ed)?|new|active|pending|reported|unassigned|submitted|received|fnol"
    r"|(in|under).?(progress|review|investigation))$"
)


class Intake:
    """The sound rows of a batch, in `claims`, and the problems of the others, in `faults`.

    `closed` holds the ids whose status says that the claim has ended, and `not_open` those and the ids whose
    status is unknown, whatever else is wrong with their rows. `owners` is filled only `with_owners`.
    """

    def __init__(self, source: Source, settings: Settings, day: date, with_owners: bool = False) -> None:
        self.faults, routing = Faults(), settings.routing
        fields = routing.claim_columns() | dict.fromkeys(routing.pass_through, Kind.TEXT)
        owner = {"adjuster_id": Kind.TEXT} if with_owners else {}
        columns, required = fields | owner | {"status": Kind.TEXT}, [*list(CLAIM_COLUMNS)[:3], *owner]
        table = InputTable(source, "claims", columns, required, settings.format, self.faults, OTHER_NAMES)
        if table.frame.height:
            table.require_columns(name for name in fields if name not in CLAIM_COLUMNS)
        table.require_whole("severity", -MAX_SEVERITY, MAX_SEVERITY)
        table.refuse("estimate", pl.col("estimate") < 0, "cannot be negative")
        for name in "required_skills", "preferred_skills", *(["territory"] if routing.territories else ()):
            table.require_list(name)
        if routing.nearby_miles:
            table.require_location()
        # A row that is simply repeated is one claim, but if two rows differ, neither can be trusted.
        differs = pl.struct(*fields, *owner).n_unique().over("claim_id") > 1
        table.refuse("claim_id", differs & _ID.is_not_null(), "is on rows that differ; keep one")
        not_open = table.frame.filter(~_STATUS.contains(OPEN_STATUS) & ~_ID.str.contains(r"\p{Cc}"))
        self.not_open = set(not_open["claim_id"])
        self.closed = set(not_open.filter(_STATUS.contains(CLOSED_STATUS))["claim_id"])
        faulty = self.faults.rejects().select(_file="file", _row="row")
        table.frame = table.frame.join(faulty, ["_file", "_row"], "anti", maintain_order="left")

        self._table, self.warnings = table, table.warnings
        rows = table.frame.unique(_ID, maintain_order=True)
        self.claims = list(map(build_claim(routing), rows.select(*fields).iter_rows()))
        self.owners: dict[str, str] = dict(rows.select(_ID, *owner).iter_rows()) if with_owners else {}
        problem = f"is after the day of assignment, {day}; correct this date or that day"
        self._reject({c.claim_id for c in self.claims if not c.is_reported_by(day)}, "reported_at", problem)
        if unknown := sorted({claim.loss_state for claim in self.claims} - STATE_NAMES.keys()):
            self.warnings.append(f"loss_state is no US state or territory: {', '.join(unknown[:10])}")

    def check_against(self, histories: Mapping[str, list[Entry]], recorded: set[str]) -> None:
        """Reject the rows that contradict the ledger, are not open, or would give a claim a second owner.

        `recorded` holds at least those of the ledger's ids that equal or resemble one in the batch.
        """
        submitted = {claim.claim_id for claim in self.claims}

        # An owner was chosen for the claim as it was, and might not be eligible for the claim as it is now.
        changed = defaultdict(set)
        for claim in self.claims:
            if (history := histories.get(claim.claim_id)) and history[-1].adjuster_id:
                for column in changed_fields(claim, history[-1]):
                    if not is_superseded(claim, history):
                        changed[column].add(claim.claim_id)
        for column, ids in changed.items():
            problem = "differs from the ledger, where this claim has an owner; restore it, or amend the claim"
            if column == "details_hash":  # the hash cannot show which field it is
                column, problem = "claim_id", f"has a pass_through field that {problem}"
            self._reject(ids, column, problem)

        # A claim that is not open must get no owner. One that is queued and says closed will be closed.
        waiting = {id for id in self.not_open if id not in histories or histories[id][-1].shortfall}
        problem = "does not say that the claim is open; write open, or drop the row"
        self._reject(waiting - (self.closed & histories.keys()), "status", problem)
        if owned := sorted(id for id in self.closed & histories.keys() if histories[id][-1].adjuster_id):
            self.warnings.append(
                f"still open on the ledger until `seriatim ledger close`: {listed(owned, 10)}"
            )

        # A batch that holds both of two similar ids shows that they are two claims.
        if lookalikes := lookalike_ids(submitted - recorded, recorded - submitted):
            written, meant = next(iter(lookalikes.items()))
            problem = (
                f"differs from an id on the ledger only in case, leading zeros or punctuation ({written} for "
                f"{meant}); write it as the ledger does or, if they are two claims, send both in one file"
            )
            self._reject(lookalikes, "claim_id", problem)

    def rejects(self) -> pl.DataFrame:
        return self.faults.rejects().sort("file", "row", "column")

    def _reject(self, claim_ids: Collection[str], column: str, problem: str) -> None:
        if claim_ids:
            self._table.refuse(column, _ID.is_in(list(claim_ids)), problem)
            self.claims = [claim for claim in self.claims if claim.claim_id not in claim_ids]


def build_claim(routing: Routing) -> Callable[[Sequence[Any]], Claim]:
    """Return a function that makes a claim of a checked row: the rules' columns, then `pass_through`."""
    # Few values are distinct, and sharing them keeps a large batch small in memory.
    code, tag = cache(facts.state_code), cache(normalize_tag)
    tags = cache(lambda cell: facts.normalize_tags(split_list(cell)))
    readers: dict[str, Callable[[Any], object]] = {
        "coverage": tag,
        "policyholder_id": normalize_tag,
        "territory": cache(_territories),
    }
    optional = list(routing.claim_columns())[len(CLAIM_COLUMNS) :]

    def build(row: Sequence[Any]) -> Claim:
        id, state, time, severity, estimate, required, preferred, event, *more = row
        required, preferred, event = tags(required), tags(preferred), event and tag(event)
        claim = Claim(id, code(state), time, int(severity or 0), estimate, required, preferred, event)
        if not more:
            return claim
        cells = zip(optional, more, strict=False)
        fields: dict[str, Any] = {
            name: readers.get(name, float)(cell) for name, cell in cells if cell is not None
        }
        # The same name must have the same hash, however its accents and spaces were typed.
        texts = (
            text and " ".join(unicodedata.normalize("NFC", text).split()) for text in more[len(optional) :]
        )
        if details := tuple(zip(routing.pass_through, texts, strict=True)):
            fields |= {"details": details, "details_hash": hash_details(id, details)}
        return claim._replace(**fields)

    return build


def _territories(cell: str) -> tuple[str, ...] | None:
    return tuple(map(normalize_tag, split_list(cell))) or None  # their order, narrowest first, matters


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
        # Files' names change from day to day, so a table's settings go under its role: [format.claims].
        format = format.for_file(label).model_copy(update={"files": format.files})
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

        used = [*source_names(format.derived), *columns]
        unread = [name for name in read_header(source, expect=used, format=format) if name not in used]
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

    def require_columns(self, columns: Iterable[str]) -> None:
        """Refuse a table that lacks a column of `[routing]`, since its rule would silently do nothing."""
        if missing := [name for name in columns if name in self.absent]:
            raise InputError(
                f"{self.name} has no column {' or '.join(missing)}, which [routing] in the settings needs. "
                "Add it, even if its cells are blank."
            )

    def require_location(self) -> None:
        for name, other, limit in ("latitude", "longitude", 90), ("longitude", "latitude", 180):
            self.refuse(name, pl.col(name).abs() > limit, f"must be in degrees, from -{limit} to {limit}")
            self.refuse(name, pl.col(name).is_null() & pl.col(other).is_not_null(), HALF_A_LOCATION)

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
