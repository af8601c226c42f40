"""Read a small input whole: a mortality table, a curve, a roster or a day's claims."""

from collections.abc import Collection, Mapping

import polars as pl

from seriatim.errors import InputError
from seriatim.inputs.faults import Faults
from seriatim.inputs.reading.failures import reading
from seriatim.inputs.reading.format import DETECT, FileFormat
from seriatim.inputs.reading.names import near_miss
from seriatim.inputs.reading.part import ROW, Part
from seriatim.inputs.reading.reader import Kind
from seriatim.inputs.reading.settling import settle
from seriatim.inputs.reading.sources import Source, open_parts
from seriatim.scratch import scratch_folder


def read_table(
    source: Source,
    kinds: Mapping[str, Kind],
    *,
    label: str,
    required: Collection[str],
    faults: Faults,
    format: FileFormat = DETECT,
    id_column: str | None = None,
    keep: Collection[str] = (),
    other_names: Mapping[str, str] | None = None,
) -> pl.DataFrame:
    """The columns of `kinds` that the source has, with `_file` and `_row`.

    An unreadable cell is null, and goes to `faults`. A file that lacks a column is refused if one of its
    unread columns plausibly holds that input: see `near_miss` for `other_names`. Columns in `keep` never do.
    """
    with scratch_folder() as staging:
        parts = open_parts(source, label=label, staging=staging, expect=kinds, format=format, keep=kinds)
        if problems := [
            problem
            for part in parts
            for problem in _header_problems(part, kinds, required, keep, other_names)
        ]:
            raise InputError(*problems)
        present = {name: kind for name, kind in kinds.items() if any(name in part.columns for part in parts)}
        tables = []
        for part, reader in zip(parts, settle(parts, present, format), strict=True):
            with reading(part.name):
                raw = part.scan().select(ROW, *(name for name in present if name in part.columns)).collect()
                typed = reader.typed(raw)
            faults.add(reader.unreadable(raw, typed, id_column))
            tables.append(typed.select(*present, pl.lit(part.name).alias("_file"), ROW))
    return pl.concat(tables)


def _header_problems(
    part: Part,
    known: Collection[str],
    required: Collection[str],
    keep: Collection[str],
    other_names: Mapping[str, str] | None,
) -> list[str]:
    absent = [name for name in known if name not in part.columns]
    others = [name for name in part.source_columns if name not in known]
    slips = {name: meant for name in others if (meant := near_miss(name, absent, keep, other_names))}
    problems = [
        f"{part.name}: column {name} is not known; did you mean {meant}? "
        f"Rename it {meant} or, if it holds something else, remove it or add a column {meant}"
        for name, meant in slips.items()
    ]
    if missing := [name for name in required if name not in part.columns and name not in slips.values()]:
        found = ", ".join(name[:40] for name in part.source_columns[:20]) + (
            ", ..." if len(part.source_columns) > 20 else ""
        )
        problems.append(f"{part.name}: has no column {', '.join(missing)}; its columns are {found}")
    return problems
