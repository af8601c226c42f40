"""Tables for people to read, in a terminal, a notebook, the report or its workbook."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from html import escape
from typing import Any

import polars as pl

from seriatim.errors import InputError

MONEY, SHARE = ",.0f", ".2%"
ALL = "(all)"  # the label of a row of totals


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a text table. They are never cut to fit a terminal, which would hide digits."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return [
        "  ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for label, *cells in (header, *rows)
    ]


@dataclass(frozen=True, repr=False)
class Exhibit:
    """A titled table with notes, which prints as text in a terminal and as HTML in a notebook."""

    title: str
    table: pl.DataFrame
    notes: Sequence[str] = ()
    formats: Mapping[str, str] = field(default_factory=dict)  # Other columns of numbers are money.

    def summary(self) -> dict[str, Any]:
        """Return the title, rows and notes as plain JSON values. A number that is not finite is None."""
        return {"title": self.title, "rows": json.loads(self.table.write_json()), "notes": list(self.notes)}

    def format_of(self, column: str) -> str:
        return self.formats.get(column, MONEY)

    def header(self) -> list[str]:
        return [name.replace("_", " ") for name in self.table.columns]

    def rows(self) -> list[list[str]]:
        formats = [self.format_of(name) for name in self.table.columns]
        return [list(map(_shown, row, formats)) for row in self.table.iter_rows()]

    def style_of(self, row: Sequence[str]) -> str:
        """Return the CSS class by which the report picks a row out."""
        return "total" if row[0] == ALL else ""

    def html_table(self) -> str:
        sides = ["right" if dtype.is_numeric() else "left" for dtype in self.table.dtypes]

        def line(tag: str, cells: Sequence[str], style: str = "") -> str:
            shown = (
                f'<{tag} style="text-align:{side}">{escape(cell)}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
            return f'<tr class="{style}">{"".join(shown)}</tr>'

        body = "\n".join(line("td", row, self.style_of(row)) for row in self.rows())
        return f"<table><thead>{line('th', self.header())}</thead><tbody>{body}</tbody></table>"

    def __repr__(self) -> str:
        columns = [
            [cell if dtype.is_numeric() else cell.ljust(max(map(len, cells))) for cell in cells]
            for dtype, *cells in zip(self.table.dtypes, self.header(), *self.rows(), strict=True)
        ]
        header, *rows = zip(*columns, strict=True)
        lines = [line.rstrip() for line in table(header, rows)]
        return "\n".join([self.title, "", *lines, "", *self.notes]).rstrip()

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        return f"<p><strong>{escape(self.title)}</strong></p>{self.html_table()}{notes}"


class Printable:
    """A result that prints as its exhibit, in a terminal and in a notebook."""

    def exhibit(self) -> Exhibit:
        raise NotImplementedError

    def __repr__(self) -> str:
        return repr(self.exhibit())

    def _repr_html_(self) -> str:
        return self.exhibit()._repr_html_()


def count_of(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def is_watched() -> bool:
    """Return whether standard error is a terminal or a notebook. A progress bar would only clutter a file."""
    is_open = sys.stderr is not None and not getattr(sys.stderr, "closed", False)
    return is_open and ("ipykernel" in sys.modules or sys.stderr.isatty())


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested mappings, under its keys joined by dots."""
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _shown(value: Any, spec: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    # z shows a small loss as 0 rather than -0.
    return format(value, f"z{spec}" if spec.endswith(("f", "%")) else spec)


@contextmanager
def needs_report_extra() -> Iterator[None]:
    """Turn a failed import of a charting package into a message that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"Charts and reports need {error.name}. Install the packages of the report extra: "
            "pip install altair jinja2 vl-convert-python xlsxwriter"
        ) from None
