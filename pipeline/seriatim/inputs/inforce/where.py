"""The `where` condition, which chooses the rows of the in-force that are valued.

Cells may all be text, so each comparison reads its columns as whatever they are compared with.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import date
from typing import NamedTuple

import polars as pl

from seriatim.errors import InputError
from seriatim.inputs.inforce.extract import BATCH_ROWS
from seriatim.io.cells import Kind, Reader, infer_format
from seriatim.io.faults import Faults
from seriatim.io.files import reading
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
# What a user may well take a blank to mean. A blank date is a day that has not come.
_BLANK_AS = {Kind.TEXT: "", Kind.NUMBER: 0.0, Kind.FLAG: False, Kind.DATE: date.max}


class _Token(NamedTuple):
    kind: str
    text: str

    @property
    def name(self) -> str:
        return self.text.strip('"`') if self.kind == "name" else ""


class _Operand(NamedTuple):
    """A column as one comparison reads it."""

    column: str
    kind: Kind
    blank_is_empty: bool
    """Whether the comparison is with '', which a blank then equals."""


def columns_named(sql: str) -> list[str]:
    """Return the columns that a condition names, as it spells them."""
    expression = _expression(_tokens(sql))
    if _reads_other_rows(expression):
        raise InputError("where: it may use only each row's own cells, and not totals or other rows.")
    return list(dict.fromkeys(expression.meta.root_names()))


class Condition:
    """A condition on a file's rows. `columns` gives the file's name for each of `columns_named`."""

    def __init__(self, sql: str, columns: Mapping[str, str], known_kinds: Mapping[str, Kind]) -> None:
        self._operands: dict[str, _Operand] = {}
        tokens, rewritten = _tokens(sql), []
        quoted = [token.text[1:-1].replace("''", "'") for token in tokens if token.kind == "text"]
        self._texts = pl.Series("text", quoted, pl.String)
        self._literals = [*quoted, *(token.text for token in tokens if token.kind == "number")]
        for clause in _clauses(tokens):
            named = [columns[token.name] for token in clause if token.name in columns]
            kind = _kind_of([token for token in clause if token.name not in columns], named, known_kinds)
            for token in clause:
                if token.name not in columns:
                    rewritten.append(token)
                    continue
                alias = f"{columns[token.name]} (operand {len(self._operands) + 1})"
                self._operands[alias] = _Operand(columns[token.name], kind, _Token("text", "''") in clause)
                rewritten.append(_Token("name", f'"{alias}"'))
        self._expression = _expression(rewritten)

    def rows_kept(self, part: Part, format: FileFormat, faults: Faults) -> pl.Series:
        """Return a flag for each row. A row that the condition cannot judge goes to `faults`."""
        operands = self._operands.values()
        readers = {
            kind: infer_format([part], {each.column: kind for each in operands if each.kind == kind}, format)[
                0
            ]
            for kind in _BLANK_AS
        }
        columns = {operand.column for operand in operands}
        flags = [pl.Series(dtype=pl.Boolean)]
        for offset in range(0, part.rows, BATCH_ROWS):
            with reading(part.name):
                raw = part.scan(offset, BATCH_ROWS).select(ROW, *columns).collect()
            flags.append(self._judge(raw, readers, faults))
        return pl.concat(flags)

    def _judge(self, raw: pl.DataFrame, readers: Mapping[Kind, Reader], faults: Faults) -> pl.Series:
        flags_as_numbers = raw.with_columns(pl.col(pl.Boolean).cast(pl.Int8))
        typed = {
            kind: each.typed(flags_as_numbers if kind == Kind.NUMBER else raw)
            for kind, each in readers.items()
        }
        cells = raw.select(ROW).with_columns(
            typed[each.kind][each.column].alias(alias) for alias, each in self._operands.items()
        )
        emptied = [alias for alias, each in self._operands.items() if each.blank_is_empty]
        verdict, file = self._verdict(cells, emptied), pl.lit(readers[Kind.TEXT].file)
        for misspelt in self._misspelt(cells, emptied, verdict):
            faults.add(misspelt.with_columns(file=file, id=None))
        not_ruled_out = raw.select(row=ROW).filter(verdict.fill_null(True))
        unreadable = pl.concat(reader.unreadable(raw, typed[kind]) for kind, reader in readers.items())
        # A placeholder that the condition names, as in end = 'N/A' OR end > '2026-12-31', is no fault.
        is_kept = pl.col("row").is_in(raw[ROW].filter(verdict).implode())
        is_excused = is_kept & pl.col("value").is_in(self._literals)
        at_fault = unreadable.filter(~is_excused.fill_null(False))
        faults.add(at_fault.join(not_ruled_out, on="row", how="semi", maintain_order="left"))
        if verdict.has_nulls():
            # SQL drops a blank status from status <> 'D' too, which few who write that would intend.
            doubtful = cells.filter(verdict.is_null() & self._verdict(cells, self._operands).fill_null(True))
            doubtful = doubtful.filter(~pl.col(ROW).is_in(unreadable["row"].implode()))
            for blanks in self._blanks(doubtful):
                faults.add(blanks.with_columns(file=file, id=None, value=None))
        return verdict.fill_null(False)

    def _verdict(self, cells: pl.DataFrame, filled: Collection[str]) -> pl.Series:
        cells = cells.with_columns(
            pl.col(alias).fill_null(_BLANK_AS[self._operands[alias].kind]) for alias in filled
        )
        try:
            verdict = cells.with_columns(_kept=self._expression)["_kept"]
        except pl.exceptions.PolarsError as error:
            raise InputError(f"where: {str(error).splitlines()[0]}") from None
        if verdict.dtype != pl.Boolean:
            raise InputError("where: it must be true or false for each row, as status = 'A' is.")
        return verdict

    def _misspelt(
        self, cells: pl.DataFrame, emptied: Collection[str], verdict: pl.Series
    ) -> Iterator[pl.DataFrame]:
        """Yield the cells, such as ACTIVE, that the condition would judge otherwise in its own spelling."""
        spellings = dict(zip(pl.select(_folded(pl.lit(self._texts))).to_series(), self._texts, strict=True))
        texts = {alias: each.column for alias, each in self._operands.items() if each.kind == Kind.TEXT}
        meant = {
            alias: _folded(pl.col(alias)).replace_strict(spellings, default=pl.col(alias)) for alias in texts
        }
        respelt = cells.with_columns(
            pl.when(pl.col(alias).is_in(self._texts.implode())).then(alias).otherwise(meant[alias])
            for alias in texts
        )
        differs = self._verdict(respelt, emptied) != verdict
        for column, alias in {column: alias for alias, column in texts.items()}.items():
            problem = f"is spelt otherwise in where; name this spelling too, or compare lower({column})"
            misspelt = cells.filter(differs & (cells[alias] != respelt[alias]))
            yield misspelt.select(row=ROW, column=pl.lit(column), value=alias, problem=pl.lit(problem))

    def _blanks(self, cells: pl.DataFrame) -> Iterator[pl.DataFrame]:
        for column, alias in {operand.column: alias for alias, operand in self._operands.items()}.items():
            problem = (
                "is blank, so where cannot tell whether to keep the row; "
                f"add OR {column} IS NULL to keep such rows, or AND {column} IS NOT NULL to leave them out"
            )
            blank = cells.filter(pl.col(alias).is_null())
            yield blank.select(row=ROW, column=pl.lit(column), problem=pl.lit(problem))


def _folded(text: pl.Expr) -> pl.Expr:
    return text.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"[\s_]|\.$|\b-\b", "")


def _tokens(sql: str) -> list[_Token]:
    """Split the text, and write each date as SQL does. Refuse whatever would reach beyond the row."""
    tokens = []
    for found in _TOKEN.finditer(sql):
        if found.lastgroup == "date":
            tokens.append(_Token("date", f"DATE '{re.findall(_DAY, found[0])[0]}'"))
        else:
            tokens.append(_Token(found.lastgroup or "", " " if found.lastgroup == "comment" else found[0]))
    bare = "".join("''" if token.text[0] in "'\"`" else token.text for token in tokens).lower()
    # Polars opens a subquery's files while it parses, so this comes first.
    if re.search(r"\(\s*(select|from|with|table|values)\b", bare) or re.search(r"(?i)\bread_\w+\W*\(", sql):
        raise InputError("where: it may use only the in-force's own columns, and no subquery or other file.")
    if re.search(r"\b(current_(date|time|timestamp)|localtime(stamp)?)\b|\b(now|today|random)\s*\(", bare):
        raise InputError(
            "where: it must give the same rows on any day, so write a date such as '2026-12-31'."
        )
    if re.search(r"\b\d+/\d+/\d+\b", bare):
        raise InputError("where: write a date as '2026-12-31'.")
    return tokens


def _clauses(tokens: Sequence[_Token]) -> list[list[_Token]]:
    """Split at each connective, but not at the AND that joins the bounds of a BETWEEN."""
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
        # Polars takes a stray last word for the result's name.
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
    except pl.exceptions.PolarsError:  # Polars cannot judge IN without the columns' types
        return any(map(_reads_other_rows, expression.meta.pop()))


def _kind_of(others: Sequence[_Token], columns: Sequence[str], known_kinds: Mapping[str, Kind]) -> Kind:
    """Return how to read the columns of one comparison, given its other tokens."""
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
