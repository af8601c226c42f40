"""The `where` condition chooses the rows of the in-force that are valued.

Polars evaluates the SQL. A file's cells may all be text, so this module first splits the condition into
comparisons, and reads the columns of each as the kind of value with which they are compared.
"""

import re
from collections.abc import Mapping, Sequence
from datetime import date
from typing import NamedTuple

import polars as pl

from seriatim.errors import InputError
from seriatim.inputs.inforce.extract import BATCH_ROWS
from seriatim.io.cells import Kind, Reader, infer_format
from seriatim.io.faults import Faults, faulty_cells
from seriatim.io.format import FileFormat
from seriatim.io.parts import ROW, Part

_DAY = r"\d{4}-\d\d-\d\d"
_TOKEN = re.compile(
    rf"""(?P<comment>--.*|/\*[\s\S]*?\*/)
    | (?P<date>date\s*\(\s*'{_DAY}'\s*\)|(?:date\s*)?'{_DAY}'|{_DAY})
    | (?P<text>'(?:[^']|'')*')
    | (?P<name>"[^"]*"|`[^`]*`|[^\W\d]\w*)
    | (?P<number>\.?\d[\w.]*)
    | (?P<mark><>|[\s\S])""",
    re.VERBOSE | re.IGNORECASE,
)
_CONNECTIVES = {"and", "or", "when", "then", "else"}
_ORDERINGS = {"<", ">", "between"}
_DATE_WORDS = {"extract", "date_part", "strftime", "interval", "year", "month", "day"}
_TEXT_WORDS = {"length", "char_length", "upper", "lower", "trim", "left", "right", "substr", "substring"}
# A user may well take a blank to mean these values. A blank date is a day that has not come.
_BLANK_AS = {Kind.TEXT: "", Kind.NUMBER: 0.0, Kind.FLAG: False, Kind.DATE: date.max}


class _Token(NamedTuple):
    kind: str
    text: str

    @property
    def name(self) -> str:
        return self.text.strip('"`') if self.kind == "name" else ""


class _Operand(NamedTuple):
    """A column, as one comparison reads it."""

    column: str
    kind: Kind
    blank_is_empty: bool  # A blank equals '' if the comparison is with ''.


def columns_named(sql: str) -> list[str]:
    """Return the columns that a condition names, as it spells them."""
    expression = _expression(_tokens(sql))
    if _reads_other_rows(expression):
        raise InputError("where: it may use only each row's own cells, and not totals or other rows.")
    return list(dict.fromkeys(expression.meta.root_names()))


class Condition:
    """A `where` condition, rewritten so that each use of a column reads an operand of its own."""

    def __init__(self, sql: str, headers: Mapping[str, str], known_kinds: Mapping[str, Kind]) -> None:
        """Rewrite the SQL. `headers` gives the file's header for each of `columns_named`."""
        self._operands: dict[str, _Operand] = {}
        tokens, rewritten = _tokens(sql), []
        quoted = [token.text[1:-1].replace("''", "'") for token in tokens if token.kind == "text"]
        self._texts = pl.Series("text", quoted, pl.String)
        self._literals = [*quoted, *(token.text for token in tokens if token.kind == "number")]
        for clause in _clauses(tokens):
            named = [headers[token.name] for token in clause if token.name in headers]
            kind = _kind_of([token for token in clause if token.name not in headers], named, known_kinds)
            for token in clause:
                if header := headers.get(token.name):
                    alias = f"{header} (operand {len(self._operands) + 1})"
                    self._operands[alias] = _Operand(header, kind, _Token("text", "''") in clause)
                    token = _Token("name", f'"{alias}"')
                rewritten.append(token)
        self._expression = _expression(rewritten)

    def rows_kept(self, part: Part, format: FileFormat, faults: Faults) -> pl.Series:
        """Return whether each row meets the condition. A row that cannot be decided is added to `faults`."""
        readers = {}
        for kind in _BLANK_AS:
            kinds = {operand.column: kind for operand in self._operands.values() if operand.kind == kind}
            [readers[kind]] = infer_format([part], kinds, format)
        batches = part.batches({operand.column for operand in self._operands.values()}, BATCH_ROWS)
        kept = [self._decide(raw, readers, part.name, faults) for raw in batches]
        return pl.concat([pl.Series(dtype=pl.Boolean), *kept])

    def _decide(self, raw: pl.DataFrame, readers: dict[Kind, Reader], file: str, faults: Faults) -> pl.Series:
        numeric = raw.with_columns(pl.col(pl.Boolean).cast(pl.Int8))  # A flag may be compared with 0 or 1.
        typed = {kind: readers[kind].typed(numeric if kind == Kind.NUMBER else raw) for kind in readers}
        cells = raw.select(ROW).with_columns(
            typed[operand.kind][operand.column].alias(alias) for alias, operand in self._operands.items()
        )
        is_kept = self._evaluate(cells)
        self._report_spellings(cells, is_kept, file, faults)

        # An unreadable cell is no fault if its row is left out anyway, or if the condition names it as a
        # placeholder, as end = 'N/A' OR end > '2026-12-31' does.
        unreadable = pl.concat(reader.unreadable(raw, typed[kind]) for kind, reader in readers.items())
        row = pl.col("row")
        is_placeholder = row.is_in(raw[ROW].filter(is_kept).implode()) & pl.col("value").is_in(self._literals)
        may_be_kept = row.is_in(raw[ROW].filter(is_kept.fill_null(True)).implode())
        faults.add(unreadable.filter(may_be_kept & ~is_placeholder.fill_null(False)))

        if is_kept.has_nulls():
            is_readable = ~raw[ROW].is_in(unreadable["row"].implode())
            self._report_blanks(cells.filter(is_kept.is_null() & is_readable), file, faults)
        return is_kept.fill_null(False)

    def _evaluate(self, cells: pl.DataFrame, fill_blanks: bool = False) -> pl.Series:
        cells = cells.with_columns(
            pl.col(alias).fill_null(_BLANK_AS[operand.kind])
            for alias, operand in self._operands.items()
            if fill_blanks or operand.blank_is_empty
        )
        try:
            is_kept = cells.with_columns(_kept=self._expression)["_kept"]
        except pl.exceptions.PolarsError as error:
            raise InputError(f"where: {str(error).splitlines()[0]}") from None
        if is_kept.dtype != pl.Boolean:
            raise InputError("where: it must be true or false for each row, as status = 'A' is.")
        return is_kept

    def _report_spellings(self, cells: pl.DataFrame, is_kept: pl.Series, file: str, faults: Faults) -> None:
        """Report the cells, such as ACTIVE, that would be decided otherwise in the condition's spelling."""
        spellings = dict(zip(pl.select(_folded(pl.lit(self._texts))).to_series(), self._texts, strict=True))
        texts = {alias: each.column for alias, each in self._operands.items() if each.kind == Kind.TEXT}
        respelt = cells.with_columns(
            pl.when(cell.is_in(self._texts.implode()))
            .then(cell)
            .otherwise(_folded(cell).replace_strict(spellings, default=cell))
            for cell in map(pl.col, texts)
        )
        differs = self._evaluate(respelt) != is_kept
        for column, alias in {column: alias for alias, column in texts.items()}.items():
            problem = f"is spelt otherwise in where; name this spelling too, or compare lower({column})"
            rows = cells.filter(differs & (cells[alias] != respelt[alias]))
            faults.add(faulty_cells(rows, column, problem, value=pl.col(alias), file=file))

    def _report_blanks(self, undecided: pl.DataFrame, file: str, faults: Faults) -> None:
        """Report the rows that SQL drops only for a blank, as status <> 'D' does. Few users intend that."""
        undecided = undecided.filter(self._evaluate(undecided, fill_blanks=True).fill_null(True))
        for column, alias in {operand.column: alias for alias, operand in self._operands.items()}.items():
            problem = (
                "is blank, so where cannot tell whether to keep the row; "
                f"add OR {column} IS NULL to keep such rows, or AND {column} IS NOT NULL to leave them out"
            )
            rows = undecided.filter(pl.col(alias).is_null())
            faults.add(faulty_cells(rows, column, problem, value=pl.col(alias), file=file))


def _folded(text: pl.Expr) -> pl.Expr:
    return text.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"[\s_]|\.$|\b-\b", "")


def _tokens(sql: str) -> list[_Token]:
    """Split a condition into tokens, with each date written as SQL does. Refuse what goes beyond the row."""
    tokens = []
    for found in _TOKEN.finditer(sql):
        if found.lastgroup == "date":
            tokens.append(_Token("date", f"DATE '{re.findall(_DAY, found[0])[0]}'"))
        else:
            tokens.append(_Token(found.lastgroup or "", " " if found.lastgroup == "comment" else found[0]))
    bare = "".join("''" if token.text[0] in "'\"`" else token.text for token in tokens).lower()
    # Polars opens a subquery's files while it parses, so this check must come before parsing.
    if re.search(r"\(\s*(select|from|with|table|values)\b", bare) or re.search(r"(?i)\bread_\w+\W*\(", sql):
        raise InputError("where: it may use only the in-force's own columns, and no subquery or other file.")
    if re.search(r"\b(current_(date|time|timestamp)|localtime(stamp)?)\b|\b(now|today|random)\s*\(", bare):
        raise InputError("where: it must give the same rows on any day, so write a date as '2026-12-31'.")
    if re.search(r"\b\d+/\d+/\d+\b", bare):
        raise InputError("where: write a date as '2026-12-31'.")
    return tokens


def _clauses(tokens: Sequence[_Token]) -> list[list[_Token]]:
    """Split tokens into comparisons at each connective, except the AND between the bounds of a BETWEEN."""
    clauses: list[list[_Token]] = [[]]
    for token in tokens:
        word, before = token.text.lower(), {each.text.lower() for each in clauses[-1]}
        if word in _CONNECTIVES and not (word == "and" and "between" in before and "and" not in before):
            clauses += [[token], []]
        else:
            clauses[-1].append(token)
    return clauses


def _expression(tokens: Sequence[_Token]) -> pl.Expr:
    try:
        expression = pl.sql_expr("".join(token.text for token in tokens))
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0]
    else:
        # Polars takes a leftover last word for the result's name.
        if expression.meta.eq(expression.meta.undo_aliases()):
            return expression
        cause = "a word is left over"
    raise InputError(
        f"where: it is not a SQL condition such as status = 'A' ({cause}). "
        "Put text in 'single quotes', and a header that has spaces in \"double quotes\"."
    )


def _reads_other_rows(expression: pl.Expr) -> bool:
    try:
        return bool(expression.meta.root_names()) and not expression.meta.is_row_separable()
    except pl.exceptions.PolarsError:  # Polars cannot tell for IN without the columns' types.
        return any(map(_reads_other_rows, expression.meta.pop()))


def _kind_of(others: Sequence[_Token], columns: Sequence[str], known_kinds: Mapping[str, Kind]) -> Kind:
    """Return the kind as which to read the columns of one comparison, given its other tokens."""
    words, literals = {token.text.lower() for token in others}, {token.kind for token in others}
    if "date" in literals or words & _DATE_WORDS:
        return Kind.DATE
    if words & _TEXT_WORDS:
        return Kind.TEXT
    if "text" in literals:
        if words & _ORDERINGS and any(re.match(r"'[-$]?\d", word) for word in words):
            raise InputError(
                "where: a value in quotes would be ordered as text, in which '9' follows '10'. "
                "Write a number without quotes, and a date as '2026-12-31'."
            )
        return Kind.TEXT
    if "number" in literals:
        return Kind.NUMBER
    if words & {"true", "false"}:
        return Kind.FLAG
    if len(columns) < 2:
        return Kind.TEXT if "null" in words or not columns else known_kinds.get(columns[0], Kind.FLAG)
    if known := [known_kinds[name] for name in columns if known_kinds.get(name, Kind.TEXT) != Kind.TEXT]:
        return known[0]
    if any(re.search(r"date|(^|_)dt(_|$)", name) for name in columns):
        return Kind.DATE
    return Kind.NUMBER if words & _ORDERINGS else Kind.TEXT
