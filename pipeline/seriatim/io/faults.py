"""Collect every problem in the input, so that the user can correct them all at once."""

import io
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any, get_args, get_origin

import polars as pl
from pydantic import BaseModel, ValidationError

from seriatim.errors import InputError, suggestion
from seriatim.io import storage
from seriatim.io.writing import Output, has_header

FAULT_SCHEMA = pl.Schema({"file": str, "row": int, "id": str, "column": str, "value": str, "problem": str})
MAX_LINES = 50
EXAMPLES = 3
_IN_MEMORY_BYTES = 1 << 22

Rule = tuple[str, pl.Expr, str]
"""A rule is a column, a condition that is true in the rows that break it, and the problem with those rows."""


class Faults:
    """The problems found so far, which are faulty cells and notes about the input as a whole.

    Counts and a few examples stay in memory, and a long list of cells goes to a temporary file.
    """

    def __init__(self) -> None:
        self._notes: dict[str, None] = {}
        self._counts: Counter[str] = Counter()
        self._examples: defaultdict[str, list[str]] = defaultdict(list)
        self._unlisted = 0
        self._spill = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._batch_sizes: list[int] = []
        weakref.finalize(self, self._spill.close)

    def __bool__(self) -> bool:
        return bool(self._notes or self._counts)

    def __getstate__(self) -> tuple[list[str], list[bytes]]:
        return list(self._notes), list(self._packed())

    def __setstate__(self, state: tuple[list[str], list[bytes]]) -> None:
        Faults.__init__(self)
        self.note(*state[0])
        for packed in state[1]:
            self.add(pl.read_ipc(io.BytesIO(packed)))

    def note(self, *problems: str) -> None:
        """Add problems that are not about particular rows."""
        self._notes |= dict.fromkeys(problems)

    def add(self, frame: pl.DataFrame) -> None:
        """Add the frame that `faulty_cells` returns."""
        if frame.is_empty():
            return
        frame = frame.select(pl.col(name).cast(dtype) for name, dtype in FAULT_SCHEMA.items())
        self._tally(frame)
        self._spill.seek(0, io.SEEK_END)
        for batch in frame.iter_slices(100_000):
            packed = batch.write_ipc(None, compression="zstd").getvalue()
            self._batch_sizes.append(self._spill.write(packed))

    def merge(self, other: "Faults", prefix: str = "") -> None:
        self.note(*(prefix + note for note in other._notes))
        for batch in other._batches():
            self.add(batch)

    def require(self, rows: pl.DataFrame, rules: Iterable[Rule]) -> None:
        """Add a fault for each row that breaks a rule, and raise if any. The rows have `_file` and `_row`."""
        for column, broken, problem in rules:
            self.add(faulty_cells(rows.filter(broken), column, problem))
        self.raise_if_any()

    @contextmanager
    def collecting(self, prefix: str = "") -> Iterator[None]:
        """Add the problems of any InputError that is raised, so that the next input can be checked too."""
        try:
            yield
        except RejectedRows as error:
            self.merge(error.faults, prefix)
        except InputError as error:
            self.note(*(prefix + problem for problem in error.problems))

    def problems(self) -> list[str]:
        """Return a message for each note, and for each problem in each column of each file."""
        lines = list(self._notes)[:MAX_LINES]
        if len(self._notes) > MAX_LINES:
            lines.append(f"and {len(self._notes) - MAX_LINES:,} more problems")
        for heading, count in self._counts.items():
            examples = ", ".join(self._examples[heading]) + ", ..." * (count > EXAMPLES)
            lines.append(f"{heading}. {count:,} row{'s' * (count > 1)}: {examples}")
        if self._unlisted:
            lines.append(f"and {self._unlisted:,} more faults of other kinds or in other files")
        return lines

    def rejects(self) -> pl.DataFrame:
        return pl.concat([FAULT_SCHEMA.to_frame(), *self._batches()])

    def write_csv(self, stream: IO[bytes]) -> None:
        """Write the full list, safe to open in a spreadsheet."""
        stream.write(FAULT_SCHEMA.to_frame().write_csv().encode())
        for batch in self._batches():
            safe = batch.with_columns(spreadsheet_text(pl.col(pl.String)).name.keep())
            stream.write(safe.write_csv(include_header=False).encode())

    def raise_if_any(self) -> None:
        if self:
            raise RejectedRows(self)

    def _tally(self, frame: pl.DataFrame) -> None:
        groups = frame.group_by("file", "column", "problem", maintain_order=True)
        tallies = groups.agg(pl.len(), pl.struct("row", "id", "value").head(EXAMPLES).alias("examples"))
        for file, column, problem, count, examples in tallies.iter_rows():
            heading = f"{file}, column {column}: {problem}" if column else f"{file}: {problem}"
            if heading in self._counts or len(self._counts) < MAX_LINES:
                self._counts[heading] += count
                self._examples[heading] += [_example(**cell) for cell in examples]
                del self._examples[heading][EXAMPLES:]
            else:
                self._unlisted += count

    def _batches(self) -> Iterator[pl.DataFrame]:
        return (pl.read_ipc(io.BytesIO(packed)) for packed in self._packed())

    def _packed(self) -> Iterator[bytes]:
        self._spill.seek(0)
        return map(self._spill.read, self._batch_sizes)


class RejectedRows(InputError):
    """The input has faults. The message gives counts and examples, and `rejects` lists every faulty cell."""

    def __init__(self, faults: Faults) -> None:
        super().__init__(*faults.problems())
        self.faults = faults

    @property
    def rejects(self) -> pl.DataFrame:
        return self.faults.rejects()

    def __reduce__(self) -> tuple[type[InputError], tuple[str, ...]]:
        # The list of cells may be very long, so only the messages leave this process.
        return InputError, tuple(self.problems)


def faulty_cells(
    rows: pl.DataFrame,
    column: str,
    problem: str | pl.Expr,
    *,
    value: pl.Expr | None = None,
    file: str | None = None,
    id_column: str | None = None,
) -> pl.DataFrame:
    """Return a fault for each of the rows, which have their numbers in `_row`.

    By default, the value shown is the cell in `column`, and the file is the one in the rows' `_file`.
    """
    faults = rows.select(
        file=pl.col("_file") if file is None else pl.lit(file),
        row="_row",
        id=id_column,
        column=pl.lit(column),
        value=column if value is None else value,
        problem=pl.lit(problem) if isinstance(problem, str) else problem,
    )
    if faults["value"].dtype.is_float():
        faults = faults.with_columns(pl.col("value").cast(pl.String).str.strip_suffix(".0"))
    return faults.cast(FAULT_SCHEMA)


def validation_problems(
    error: ValidationError, model: type[BaseModel], hints: Mapping[str, str] = {}, show_values: bool = True
) -> list[str]:
    """Return a message for each setting that a model refused, with the hint for the end of its key."""
    problems = []
    for detail in error.errors():
        path, given = detail["loc"], detail["input"]
        key = ".".join(str(part)[:60] for part in path)
        if detail["type"] == "extra_forbidden":
            known = _keys_at(path[:-1], model)
            problems.append(f"{key} is not a known key; {suggestion(str(path[-1]), known)}")
        elif detail["type"] == "missing":
            problems.append(f"{key} is required")
        else:
            message = detail["msg"].removeprefix("Value error, ")
            if show_values and isinstance(given, str | int | float):
                message += f", not {storage.redact(repr(given))[:60]}"
            message += "".join(f" ({hint})" for end, hint in hints.items() if key.endswith(end))
            problems.append(f"{key}: {message}" if key else message)
    return problems


def _keys_at(path: tuple[int | str, ...], annotation: Any) -> list[str]:
    """Return the keys of the model to which a path leads, through nested models, lists and dictionaries."""
    if get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        if not path:
            return list(annotation.model_fields)
        nested = annotation.model_fields.get(str(path[0]))
        return _keys_at(path[1:], nested.annotation) if nested else []
    rest = path[1:] if get_origin(annotation) in (dict, list, tuple) else path
    return [key for inner in get_args(annotation) for key in _keys_at(rest, inner)]


def spreadsheet_text(text: pl.Expr) -> pl.Expr:
    """Return text that a spreadsheet will not run as a formula. A plain signed number is left as it is."""
    formula = text.str.contains(r"^(?:[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
    number = text.str.contains(r"^-[0-9]+(?:\.[0-9]+)?$")
    return pl.when(formula & ~number).then(text.str.replace("^", "'")).otherwise(text)


def rejects_file(location: storage.Location, inputs: Collection[storage.Location] = ()) -> Output:
    return Output(location, "list of rejected rows", has_header(FAULT_SCHEMA), inputs)


def _example(row: int | None, id: str | None, value: str | None) -> str:
    details = [] if id is None else [f"id {_printable(id)}"]
    if value is not None:
        details.append(f'"{_printable(value)}"')
    if row is None:
        return " ".join(details)
    return f"row {row} ({', '.join(details)})" if details else f"row {row}"


def _printable(text: str) -> str:
    shown = "".join(letter if letter.isprintable() else " " for letter in text[:60])
    return shown + ("..." if len(text) > 60 else "")
