"""SQL expressions on the cells of one row, which `where` and derived columns are written in.

Polars evaluates the SQL. A file's cells may all be text, so an expression is first split into clauses, and
the columns of each clause are read as the kind of value that the rest of it implies.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import lru_cache
from typing import NamedTuple, Self

import polars as pl

from seriatim.errors import InputError
from seriatim.io.cells import Kind, Reader
from seriatim.io.parts import ROW
from seriatim.io.sql_functions import FILE, OWN_FUNCTIONS, SIGNATURES

MOST_OPERATORS = 300  # The time that Polars takes over a chain of them grows as its cube.
BLANK_AS = {Kind.TEXT: "", Kind.NUMBER: 0.0, Kind.FLAG: False, Kind.DATE: date.max}
"""A user may well take a blank to mean these values. A blank date is a day that has not come."""

_DAY = r"\d{4}-\d\d-\d\d"
_TOKEN = re.compile(
    rf"""(?P<space>\s+|--.*|/\*[\s\S]*?\*/)
    | (?P<date>date\s*\(\s*'{_DAY}'\s*\)|(?:date\s*)?'{_DAY}'|{_DAY})
    | (?P<text>'(?:[^']|'')*')
    | (?P<name>"[^"]*"|`[^`]*`|[^\W\d]\w*)
    | (?P<number>\.?\d(?:e[-+]|[\w.])*)
    | (?P<mark>[<>=!~]+|\|\||::|//|[\s\S])""",
    re.VERBOSE | re.IGNORECASE,
)
_ARITHMETIC = {"+", "-", "*", "/", "//", "%"}
_ORDERINGS = {"<", ">", "<=", ">=", "between"}
_COMPARISONS = {*_ORDERINGS, "=", "==", "<>", "!=", "in", "like", "ilike", "is"}
# Narrow types would overflow or lose digits without an error.
_WIDER_TYPES = dict.fromkeys(["int", "integer", "smallint", "tinyint", "bigint"], "bigint")
_WIDER_TYPES |= dict.fromkeys(["real", "float", "double"], "double")
_TYPE_KINDS = dict.fromkeys([*_WIDER_TYPES, "decimal", "numeric"], Kind.NUMBER)
_TYPE_KINDS |= {"text": Kind.TEXT, "varchar": Kind.TEXT, "date": Kind.DATE, "boolean": Kind.FLAG}


class _Token(NamedTuple):
    kind: str
    text: str

    @property
    def word(self) -> str:
        return self.text.lower()


@dataclass(frozen=True)
class Operand:
    """A column, as one clause reads it."""

    column: str
    kind: Kind
    blank_is_empty: bool  # A blank equals '' if the comparison is with ''.
    expects_blanks: bool  # The SQL says what a blank means here, with COALESCE or IS NULL.


@dataclass(frozen=True)
class Expression:
    """An expression is plain data: SQL in which each use of a column is an operand with a name of its own."""

    key: str  # Messages name this setting.
    sql: str
    operands: dict[str, Operand] = field(hash=False)

    @classmethod
    def parse(
        cls,
        key: str,
        sql: str,
        headers: Mapping[str, str],
        result: Kind | None,
        known_kinds: Mapping[str, Kind],
        valuation_date: date | None,
    ) -> Self:
        """Rewrite the user's SQL. `headers` gives the file's header for each of its `columns_named`."""
        tokens = _tokens(key, sql)
        words = ["", "", *(token.word for token in tokens), ""]
        columns = {
            at: headers[name]
            for at, token in enumerate(tokens)
            if token.kind == "name" and (name := token.text.strip('"`')) in headers
            if words[at + 3] != "(" and words[at : at + 2] != ["extract", "("]
        }
        operands: dict[str, Operand] = {}
        texts = [token.text for token in tokens]
        for at, clause, in_coalesce in _clauses(tokens, columns, result):
            is_joined = "||" in (words[at + 1], words[at + 3])
            kind = Kind.TEXT if is_joined else clause.kind(key, known_kinds)
            alias = f"{columns[at]}, operand {len(operands) + 1}"
            is_empty, is_tested = "''" in clause.words, {"is", "null"} <= clause.words
            operands[alias] = Operand(columns[at], kind, is_empty, in_coalesce or is_empty or is_tested)
            texts[at] = f'"{alias}"'
        for at, token in enumerate(tokens):
            if token.word == "issue_date_from_duration" and words[at + 3] == "(":
                if valuation_date is None:
                    raise InputError(f"{key}: {token.word} is only for an in-force.")
                texts[at + 1] = f"( DATE '{valuation_date}' ,"
        expression = cls(key, " ".join(texts), operands)
        # An expression whose kinds do not fit fails here, and not on a worker.
        expression.evaluate(expression.read(pl.DataFrame(schema={ROW: pl.Int64}), lambda _: Reader("", {})))
        return expression

    @property
    def words(self) -> set[str]:
        return {token.word for token in _tokens(self.key, self.sql)}

    @property
    def literals(self) -> list[str]:
        """The texts and numbers that the SQL names, as a cell would hold them."""
        return [
            token.text[1:-1].replace("''", "'") if token.kind == "text" else token.text
            for token in _tokens(self.key, self.sql)
            if token.kind in ("text", "number")
        ]

    def read(self, raw: pl.DataFrame, reader_of: Callable[[Kind], Reader]) -> pl.DataFrame:
        """Return `_row` and the typed cells of each operand. A blank or unreadable cell is null."""
        numeric = raw.with_columns(pl.col(pl.Boolean).cast(pl.Int8))  # A flag may be compared with 0 or 1.
        typed: dict[tuple[str, Kind], pl.Series] = {}
        for column, kind in {(each.column, each.kind) for each in self.operands.values()}:
            reader = replace(reader_of(kind), kinds={column: kind})
            typed[column, kind] = reader.typed(numeric if kind == Kind.NUMBER else raw)[column]
        cells = [typed[each.column, each.kind].alias(alias) for alias, each in self.operands.items()]
        return pl.DataFrame([raw[ROW], *cells]).with_columns(pl.lit(reader_of(Kind.TEXT).file).alias(FILE))

    def respelt(self, cells: pl.DataFrame, value: pl.Series) -> dict[str, pl.Series]:
        """Return, by column, the cells such as ACTIVE that give another value when spelt as the SQL does."""
        if not self.words & {*_COMPARISONS, "when"}:
            return {}
        named = pl.Series(self.literals, dtype=pl.String)
        spellings, changed = dict(zip(_folded(named), named, strict=True)), {}
        for alias in (alias for alias, each in self.operands.items() if each.kind == Kind.TEXT):
            others = (distinct := cells[alias].unique()).filter(~distinct.is_in(named.implode()))
            meant = _folded(others).replace_strict(spellings, default=others, return_dtype=pl.String)
            if (meant != others).any():
                changed[alias] = cells[alias].replace(others, meant)
        if not changed:
            return {}
        other = self.evaluate(cells.with_columns(**changed))
        differs = _folded(other).ne_missing(_folded(value)) if value.dtype == pl.String else other != value
        return {
            self.operands[alias].column: cells[alias].set(
                ~(differs & (each != cells[alias])).fill_null(False), None
            )
            for alias, each in changed.items()
        }

    def evaluate(self, cells: pl.DataFrame) -> pl.Series:
        """Return the expression's value in each row of the cells that `read` gave."""
        empty = [alias for alias, each in self.operands.items() if each.blank_is_empty]
        frame = cells.lazy().with_columns(pl.col(empty).cast(pl.String).fill_null(""))
        for step in _steps(self.key, self.sql):
            frame = frame.with_columns(step)
        try:
            return frame.select(pl.last()).collect(engine="in-memory").to_series()
        except pl.exceptions.PolarsError as error:
            cause = str(error).splitlines()[0]
        if len(cells) > 1:  # Polars does not say which row failed, so each half is tried until one is left.
            self.evaluate(cells[: len(cells) // 2])
            self.evaluate(cells[len(cells) // 2 :])
        elif len(cells):
            read = {each.column: cells[alias][0] for alias, each in self.operands.items()}
            shown = ", ".join(f"{name} is {str(cell)[:60]!r}" for name, cell in read.items())
            cause = f"it fails on row {cells[ROW][0]} of {cells[FILE][0]}, where {shown} ({cause})"
        raise InputError(f"{self.key}: {cause}")


def columns_named(key: str, sql: str) -> list[str]:
    """Return the columns that an expression names, as it spells them."""
    dated = re.sub(r"(?i)\b(issue_date_from_duration\s*\()", r"\1 2000-01-01,", sql)
    steps = _steps(key, dated)
    if any(map(_reads_other_rows, steps)):
        raise InputError(f"{key}: it may use only each row's own cells, and not totals or other rows.")
    own = {ROW, FILE, *(step.meta.output_name() for step in steps)}
    return list(dict.fromkeys(name for step in steps for name in step.meta.root_names() if name not in own))


def _folded(text: pl.Series) -> pl.Series:
    return text.str.normalize("NFKC").str.to_lowercase().str.replace_all(r"[\s_]|\.$|\b-\b", "")


def _tokens(key: str, sql: str) -> list[_Token]:
    """Split SQL into tokens, with each date written as SQL does. Refuse what goes beyond the row."""
    tokens = []
    for found in _TOKEN.finditer(sql):
        text = f"DATE '{re.findall(_DAY, found[0])[0]}'" if found.lastgroup == "date" else found[0]
        tokens.append(_Token(found.lastgroup or "", " " if found.lastgroup == "space" else text))
    bare = "".join("''" if token.text[0] in "'\"`" else token.word for token in tokens)
    # Polars opens a subquery's files while it parses, so this check must come before parsing.
    if re.search(r"\(\s*(select|from|with|table|values)\b", bare) or re.search(r"(?i)\bread_\w+\W*\(", sql):
        raise InputError(f"{key}: it may use only the file's own columns, and no subquery or other file.")
    if re.search(r"\b(current_(date|time|timestamp)|localtime(stamp)?)\b|\b(now|today|random)\s*\(", bare):
        raise InputError(f"{key}: it must give the same result on any day, so write a date as '2026-12-31'.")
    if re.search(r"\b(count|columns)\s*\(", bare):
        raise InputError(f"{key}: it may use only each row's own cells, and not totals or other rows.")
    if sum(token.word in (*_ARITHMETIC, "||", "and", "or") for token in tokens) > MOST_OPERATORS:
        raise InputError(f"{key}: it is over the limit of {MOST_OPERATORS} operators; use IN or [codes].")
    if re.search(r"\b(\d\d?/\d\d?/\d{2,4}|\d{4}/\d\d?/\d\d?)\b", bare):
        raise InputError(f"{key}: write a date as '2026-12-31', and a division with spaces around each /.")
    return [token for token in tokens if token.kind != "space"]


@lru_cache(256)
def _steps(key: str, sql: str) -> list[pl.Expr]:
    """Return a column for each call of one of `OWN_FUNCTIONS`, innermost first, and last the result."""
    steps: list[pl.Expr] = []
    calls: list[list[list[str]]] = [[[]]]  # Each open parenthesis has the words of its arguments so far.
    for token in _tokens(key, sql):
        words = calls[-1][-1]
        if token.text == "(":
            calls.append([[]])
        elif token.text == "," and len(calls) > 1:
            calls[-1].append([])
        elif token.text == ")" and len(calls) > 1:
            arguments, words = [" ".join(each) for each in calls.pop()], calls[-1][-1]
            if function := OWN_FUNCTIONS.get(words[-1].lower() if words else ""):
                try:
                    column = function(*(_polars(key, each) for each in arguments if each))
                except TypeError:
                    raise InputError(f"{key}: {words[-1]} has too many or too few arguments.") from None
                steps.append(column.alias(f"step {len(steps)} of {words[-1]}"))
                words[-1] = f'"{steps[-1].meta.output_name()}"'
            else:
                words.append(f"({', '.join(arguments)})")
        elif token.kind == "number" and re.fullmatch(r"\d*\.\d*", token.text):
            words.append(f"{token.text}e0")  # As a decimal, 1.0 / 3 would keep only seven digits.
        else:
            is_type = bool(words) and words[-1].lower() in ("as", "::")
            words.append(_WIDER_TYPES.get(token.word, token.text) if is_type else token.text)
    unclosed = "(" * (len(calls) - 1)
    return [*steps, _polars(key, " ".join(calls[0][0]) + unclosed).alias("the result")]


def _polars(key: str, sql: str) -> pl.Expr:
    try:
        expression = pl.sql_expr(sql)
    except pl.exceptions.PolarsError as error:
        cause = str(error).partition("\n")[0]
    else:
        # Polars takes a leftover last word for the result's name.
        if expression.meta.eq(expression.meta.undo_aliases()):
            return expression
        cause = "a word is left over"
    example = "condition such as status = 'A'" if key == "where" else "expression such as units * 1000"
    raise InputError(
        f"{key}: it is not a SQL {example} ({cause}). "
        "Put text in 'single quotes', and a header that has spaces in \"double quotes\"."
    )


def _reads_other_rows(expression: pl.Expr) -> bool:
    try:
        return bool(expression.meta.root_names()) and not expression.meta.is_row_separable()
    except pl.exceptions.PolarsError:  # Polars cannot tell for IN without the columns' types.
        return any(map(_reads_other_rows, expression.meta.pop()))


@dataclass
class _Clause:
    """A comparison, an argument or a result, all of whose columns are read as one kind."""

    expected: Kind | None = Kind.FLAG
    columns: list[str] = field(default_factory=list)
    words: set[str] = field(default_factory=set)
    values: set[str] = field(default_factory=set)  # These are the kinds of its literals, calls and casts.

    def kind(self, key: str, known_kinds: Mapping[str, Kind]) -> Kind:
        words, values = self.words, self.values
        if Kind.DATE in values or "interval" in words:
            return Kind.DATE
        if (
            words & _ORDERINGS
            and any(re.match(r"'[-$]?\d", word) for word in words)
            and not words & SIGNATURES.keys()
        ):
            raise InputError(
                f"{key}: a value in quotes would be ordered as text, in which '9' follows '10'. "
                "Write a number without quotes, and a date as '2026-12-31'."
            )
        if words & _ARITHMETIC:
            return Kind.NUMBER
        if Kind.TEXT in values or "||" in words:
            return Kind.TEXT
        if Kind.NUMBER in values:
            return Kind.NUMBER
        if Kind.FLAG in values or words & {"true", "false"}:
            return Kind.FLAG
        if not words & _COMPARISONS:
            return self.expected or Kind.TEXT
        if len(self.columns) < 2:
            return Kind.TEXT
        if known := [
            kind for name in self.columns if (kind := known_kinds.get(name, Kind.TEXT)) != Kind.TEXT
        ]:
            return known[0]
        if any(re.search(r"date|(^|_)dt(_|$)", name) for name in self.columns):
            return Kind.DATE
        return Kind.NUMBER if words & _ORDERINGS else Kind.TEXT


@dataclass
class _Group:
    """An open parenthesis or CASE, inside the clause `outer`."""

    function: str
    outer: _Clause
    arguments: Sequence[Kind] = ()  # These are the kinds of the arguments still to come, if they are known.
    subject: _Clause | None = None  # CASE x compares x with the value after each WHEN.


def _clauses(
    tokens: Sequence[_Token], columns: Mapping[int, str], result: Kind | None
) -> list[tuple[int, _Clause, bool]]:
    """Return each column's position among the tokens, its clause, and whether it is inside a COALESCE.

    The branches of CASE and IF, and the arguments of COALESCE and the like, belong to the clause around them.
    """
    clause, before, found = _Clause(result), "", []
    groups = [_Group("", clause)]
    for at, token in enumerate(tokens):
        word, group = token.word, groups[-1]
        if at in columns:
            clause.columns.append(columns[at])
            found.append((at, clause, any(each.function in ("coalesce", "ifnull") for each in groups)))
        elif word == "(" and before in SIGNATURES:
            returned, *arguments = SIGNATURES[before]
            clause.values.add(returned)
            groups.append(_Group(before, clause, arguments[1:] or arguments))
            clause = _Clause(arguments[0])
        elif word in ("(", "case"):
            groups.append(_Group(before if word == "(" else word, clause))
            clause = _Clause() if groups[-1].function in ("if", "case") else clause
        elif word in (")", "end") and len(groups) > 1:
            clause = groups.pop().outer
        elif word == "," and group.arguments:
            clause, group.arguments = _Clause(group.arguments[0]), group.arguments[1:] or group.arguments
        elif word in (",", "then", "else"):
            clause = group.outer
        elif word == "when":
            if clause is not group.outer and before != "case":
                group.subject = clause
                clause.words.add("=")
            clause = group.subject or _Clause()
        elif word == "or" or (word == "and" and ("between" not in clause.words or "and" in clause.words)):
            clause = _Clause()
        else:
            clause.words.add(word)
            clause.values.add(_TYPE_KINDS.get(word, "") if before in ("as", "::") else token.kind)
        before = word
    return found
