"""Draft a valuation file from an extract's headers. The draft states facts, and guesses no assumption."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from seriatim.errors import InputError, listed
from seriatim.inputs.inforce.columns import IDENTIFYING, column_of
from seriatim.inputs.inforce.extract import BATCH_ROWS
from seriatim.inputs.inforce.unread import INDICATORS, derivations, synonyms_of
from seriatim.inputs.plans import ProductRegistry
from seriatim.io import storage
from seriatim.io.cells import as_text
from seriatim.io.format import FileFormat
from seriatim.io.headers import CONTROL_CHARACTER, column_name, comparable_name, near_miss
from seriatim.io.parts import Part
from seriatim.io.tables import open_parts, read_header
from seriatim.io.writing import scratch_folder
from seriatim_kernels.products import BUILT_IN

MOST_PLANS = 200

_FACTS = {"policy_id", "plan", "issue_date", "issue_age", "face_amount", "policy_count", "account_value"}
_FACTS |= {"term_years", "premium", "premium_mode", "premium_years", "premiums_paid_to", "valuation_date"}
_OTHER_NAMES = {
    "policy_id": r"^(id|(pol|policy|contract|cert|certificate|point)_?(id|no|num|number|nbr|key|ref))$",
    "plan": r"^(plan|product|prod)_?(code|cd|id|name)$",
    "issue_date": r"^((iss|issue|entry|inception|policy|effective|eff)_?(date|dt)|date_of_(issue|entry))$",
    "issue_age": r"^(age|(iss|entry)_?age|age_at_(issue|entry))$",
    "face_amount": r"^(face(_(amt|amount))?_(000s?|k|thousands)|cover|coverage(_(amt|amount))?)$",
    "policy_count": INDICATORS[0].header_pattern,
}
_DOUBTFUL = (
    r"^(age|n|weights?|quantity|qty)$"
    r"|(^|_)(percent|pct|bps?|000s?|k|thousands|months?|monthly|ann|annual\w*|eff|effective)(_|$)"
)
"""A header with one of these words may have another unit or meaning than the name that it resembles."""

_HEADING = """\
# This valuation file was drafted from the in-force's headers. Review the map under [columns].
# Each line marked DECIDE is yours to settle: complete it and remove "# DECIDE", or delete it.
# Then run `seriatim check` on this file, which lists whatever is still missing.

# DECIDE valuation_date =  # The day on which the in-force was extracted, written as 2026-12-31."""

_SOURCES = """
[scenarios]
# Give a file of scenarios, or else generate them from a Treasury curve.
# DECIDE path =  # A file with the columns scenario, month, ust_1y and one for each fund.
# DECIDE generator = "academy"
# DECIDE curve =  # A file of yields, such as the Treasury's daily download.
# DECIDE count =  # The number of scenarios.
# DECIDE years =  # They must last as long as the longest cover.
# DECIDE seed =  # Any whole number.

[mortality_tables]
# DECIDE name =  # A name of your own for each table, with a file or an SOA id written as "soa:NUMBER"."""

_PLAN_KEYS = {
    "product": f"One of {', '.join(BUILT_IN)}.",
    "mortality_table": 'A name from [mortality_tables]. One such as "vbt_{sex}" is filled in from each row.',
    "term_years": "The years of cover from issue. 999 is cover for life.",
    "premium": "The amount of each payment.",
    "premium_mode": 'How often it is paid, such as "monthly" or "annual".',
    "lapse_rate": "An annual rate, a list by policy year, or a table in a file.",
    "commission_rate": "A share of premium. Left out, it is 0.",
    "maintenance_expense": "An amount per policy a year. Left out, it is 0.",
}


def init(
    extract: storage.Location, out: storage.Location = "valuation.toml", *, sheet: str | None = None
) -> Path:
    """Write a commented valuation file for an in-force extract, and return its path.

    The file maps the headers that can be recognised, and has a table for each plan code. Every assumption,
    and every header that could mean two things, is left as a comment marked DECIDE.

    Args:
        extract: The in-force, as a file, folder, glob or URL.
        out: The file to write, which must not exist.
        sheet: The sheet that holds the in-force, if a workbook has several that could.

    Raises:
        InputError: The extract cannot be read, or `out` exists already.

    Examples:
        >>> draft = seriatim.init("seriatim-demo/inforce.parquet", "draft.toml").read_text()
        >>> "[plans.term]" in draft and "# DECIDE lapse_rate" in draft
        True
    """
    if storage.is_remote(os.fspath(out)):
        raise InputError("The draft is for you to edit, so write it to a local file.")
    path = Path(out).expanduser()
    if os.path.lexists(path):
        raise InputError(f"{path} exists already, and is never replaced. Choose another file with --out.")
    location = storage.absolute(extract)
    with scratch_folder() as scratch:
        draft = _Draft(location, FileFormat(sheet=sheet), scratch)
        if not storage.is_remote(location):
            with suppress(ValueError):  # On Windows, no relative path leads to another drive.
                location = Path(os.path.relpath(location, path.parent.resolve())).as_posix()
        text = "\n".join(draft.lines(location)) + "\n"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
    return path


class _Draft:
    def __init__(self, location: str, format: FileFormat, scratch: Path) -> None:
        inputs = {key: rule for key, rule in ProductRegistry().keys().inputs.items() if rule.kind != "yield"}
        known = [*IDENTIFYING, *map(column_of, inputs)]
        labels = read_header(location, expect=known, format=format, verbatim=True)
        spellings = {comparable_name(name): name for name in known}
        self._labels = {
            spellings.get(comparable_name(each), column_name(each)): each
            for each in labels
            if column_name(each)
        }
        self._known, self._sheet = known, format.sheet

        absent = [name for name in [*IDENTIFYING, *inputs] if name not in self._labels and "." not in name]
        patterns = {name: [_OTHER_NAMES.get(name), synonyms_of(name, inputs.get(name))] for name in absent}
        synonyms = {name: "|".join(filter(None, each)) for name, each in patterns.items() if any(each)}
        self._candidates: dict[str, list[str]] = {}
        for header in (header for header in self._labels if header not in known):
            if name := near_miss(header, absent, synonyms=synonyms):
                self._candidates.setdefault(name, []).append(header)
        self._mapped = {
            name: headers[0]
            for name, headers in self._candidates.items()
            if name in _FACTS and len(headers) == 1 and not re.search(_DOUBTFUL, headers[0])
        }
        self._given = {*self._labels, *self._mapped}

        # The first indicator is a count, and the last matches statuses that are mostly harmless.
        ended = "|".join(indicator.header_pattern for indicator in INDICATORS[1:-1])
        self._statuses = [header for header in self._labels if re.search(ended, header)]
        self._plan = self._mapped.get("plan", "plan")
        wanted = [self._plan, *self._statuses]
        expect = [*known, *self._labels]
        parts = open_parts(location, label="", staging=scratch, expect=expect, format=format, keep=wanted)
        self._values = {header: _distinct_values(parts, header) for header in wanted}

    def lines(self, inforce: str) -> Iterator[str]:
        yield _HEADING
        yield f"inforce = {_quoted(inforce)}"
        if self._statuses:
            yield "\n# These columns may mark policies that have ended. Keep only those in force."
            for header in self._statuses:
                yield f"#   {header} holds {listed(map(_quoted, self._values[header]), 8) or 'only blanks'}"
            yield "# DECIDE where =  # A condition such as \"status = 'A'\"."
        if self._sheet:
            yield f"\n[format.{_quoted(inforce.rpartition('/')[2])}]\nsheet = {_quoted(self._sheet)}"
        yield "\n[columns]  # Seriatim's name = the in-force's header"
        yield from self._columns()
        yield "\n[derived]  # Seriatim's name = a SQL expression on the in-force's own columns"
        yield from self._derived()
        yield _SOURCES
        yield from self._plans()

    def _columns(self) -> Iterator[str]:
        for name, headers in self._candidates.items():
            for header in headers:
                line = f"{name} = {_quoted(self._labels[header])}"
                doubt = "Only if it has this meaning and unit. If not, derive it or list it in keep_columns."
                yield line if name in self._mapped else f"# DECIDE {line}  # {doubt}"
        placed = {*self._known, *(header for headers in self._candidates.values() for header in headers)}
        if others := [each for name, each in self._labels.items() if name not in placed]:
            yield f"# The other headers are {listed(map(_quoted, others), 100)}."

    def _derived(self) -> Iterator[str]:
        choices = derivations(self._labels, self._mapped.get("issue_date", "issue_date"))
        choices["policy_id"] = [
            ("file_name() || ':' || row_number()", "Or join the columns that make an id.")
        ]
        for name in (name for name in choices if name not in self._given):
            for sql, note in choices[name]:
                yield f"# DECIDE {name} = {_quoted(sql)}  # {note}"
            if not choices[name] and name not in self._candidates:
                yield f"# DECIDE {name} =  # No header resembles it. Derive it, or map it under [columns]."

    def _plans(self) -> Iterator[str]:
        # Plan codes match in any case, so two spellings are one plan.
        codes = list({code.casefold(): code for code in reversed(self._values[self._plan])}.values())[::-1]
        if len(codes) > MOST_PLANS:
            yield f"\n# DECIDE These are only {MOST_PLANS} of the plan codes. Group the codes under [codes]."
        for position, code in enumerate(codes[:MOST_PLANS] or ["all"]):
            yield f"\n[plans.{code if re.fullmatch('[A-Za-z0-9_]+', code) else _quoted(code)}]"
            for key, meaning in _PLAN_KEYS.items():
                if key not in self._given:
                    yield f"# DECIDE {key} =" + ("" if position else f"  # {meaning}")


def _distinct_values(parts: Sequence[Part], header: str) -> list[str]:
    """Return a column's first distinct cells, which are enough to show that it has too many to be plans."""
    found: dict[str, None] = {}
    for raw in (
        raw for part in parts if header in part.columns for raw in part.batches([header], BATCH_ROWS)
    ):
        cells = raw.select(as_text(header, raw.schema[header]).unique(maintain_order=True)).to_series()
        found |= dict.fromkeys(cells.drop_nulls().head(2 * MOST_PLANS))
        if len(found) > 2 * MOST_PLANS:
            break
    return list(found)


def _quoted(text: str) -> str:
    """Return text as a TOML string on one line, which is as safe in a comment as in a key."""
    return json.dumps(re.sub(CONTROL_CHARACTER, " ", text), ensure_ascii=False)
