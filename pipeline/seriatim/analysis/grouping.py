"""Results by group, where the groups are formed from any in-force columns or expressions of them.

Figures that each policy has, such as contributions, are summed by group after the pass. Totals by month and
scenario are too large to keep for each policy, so for those the rows are sorted into their groups before it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from seriatim.analysis.results import extracts_of, locating_inforce
from seriatim.analysis.staging import StagedRows, partitions, scan, stage
from seriatim.errors import InputError, suggestion
from seriatim.inputs.inforce.extract import BATCH_ROWS, Extract, typed_batches
from seriatim.io import storage
from seriatim.io.files import reading
from seriatim.io.format import FileFormat
from seriatim.io.headers import column_name
from seriatim.io.parts import ROW
from seriatim.io.tables import open_parts
from seriatim.io.writing import scratch_folder
from seriatim.projection.chunks import Chunk, Span
from seriatim.projection.model import Model
from seriatim.projection.passes import Pass, run_pass
from seriatim.runs.run import Run
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor

Grouping = str | pl.Expr
By = Grouping | Sequence[Grouping] | None

BY_POLICY = ("policy_id", "plan", "segment")
GROUP = "_group"  # Rows that have been sorted into groups hold their group's position in this column.
_UNITS = 2.0**60  # Groups are added in whole units, since a parallel sum of floats varies from run to run.


@dataclass(frozen=True)
class Groups:
    """The keys that a user's `by` gives, and the files from which their columns are read."""

    keys: Sequence[pl.Expr]
    extracts: Sequence[Extract]
    unstored: Mapping[int, pl.LazyFrame]  # Only the original of the extract at this position has these.
    scratch: Path

    @classmethod
    def of(cls, run: Run, by: By, inforce: storage.Location | None, scratch: Path) -> Self:
        """Return the groups of a run's rows, which can be used for as long as `scratch` exists."""
        extracts = extracts_of(run, inforce)
        keys = [] if by is None else _group_keys(by, extracts)
        return cls(keys, extracts, _stage_unstored(run, extracts, _columns(keys), inforce, scratch), scratch)

    def with_columns(self, policies: pl.DataFrame, spans: Iterable[Span]) -> Iterator[pl.DataFrame]:
        """Yield each span's policies with the keys' columns, as the model reads them or as in the file."""
        for position, offset, count in spans:
            extract, own, policies = self.extracts[position], policies[:count], policies[count:]
            if names := _columns(self.keys):
                others = [
                    name for name in names if name not in extract.names and name in extract.part.columns
                ]
                with reading(extract.name):
                    read = extract.read(offset, count)
                    columns = [*extract.part.scan(offset, count).select(others).collect(), *read]
                if position in self.unstored:
                    nearby = self.unstored[position].filter(
                        pl.col(ROW).is_between(read[ROW][0], read[ROW][-1])
                    )
                    columns = [
                        *read[[ROW]].join(nearby.collect(), ROW, "left", maintain_order="left"),
                        *columns,
                    ]
                found = {column.name: column for column in columns}
                own = own.with_columns(found.get(name, pl.lit(None).alias(name)) for name in names)
            yield own

    def sum(self, policies: pl.LazyFrame, figures: Sequence[str]) -> pl.DataFrame:
        """Return each group's keys, `rows` and sums of these figures. Without keys, return the policies."""
        if not self.keys:
            return policies.collect()
        units = (pl.col(figures) * _UNITS).round().cast(pl.Int128).sum()
        with _refusing_bad_keys():
            groups = policies.group_by(self.keys).agg(units, rows=pl.len()).collect(engine="streaming")
        names, amounts = groups.columns[: -len(figures) - 1], pl.col(figures).cast(pl.Float64) / _UNITS
        return groups.select(*names, "rows", amounts).sort(names, nulls_last=True)

    def sorted_rows(self, model: Model) -> tuple[pl.DataFrame, list[StagedRows]]:
        """Return each group's keys and `rows`, and a copy of the in-force in that order, with GROUP.

        A chunk of the copy holds few groups, so a pass can afford to project each of them on its own.
        """
        staged = []
        for position, extract in enumerate(self.extracts):
            for number, rows in enumerate(typed_batches([extract])):
                span = Span(position, number * BATCH_ROWS, len(rows))
                staged += stage(self.with_columns(model.policy_figures(rows, {}), [span]), self.scratch)
        with _refusing_bad_keys():
            indexed = _scan_all(staged).with_row_index(GROUP).group_by(self.keys)
            groups = indexed.agg(GROUP, rows=pl.len()).collect()
        groups = groups.sort(groups.columns[:-2], nulls_last=True)
        places, ends = np.argsort(groups[GROUP].explode().to_numpy()), groups["rows"].cum_sum().to_numpy()

        def placed() -> Iterator[pl.DataFrame]:
            left = places
            for rows in typed_batches(self.extracts):
                own, left = left[: len(rows)], left[len(rows) :]
                yield rows.with_columns(pl.Series(GROUP, np.searchsorted(ends, own, "right")), _place=own)

        parts = partitions(
            placed(), pl.col("_place") // BATCH_ROWS, len(places) // BATCH_ROWS + 1, self.scratch
        )
        return groups.drop(GROUP), stage((part.sort("_place").drop("_place") for part in parts), self.scratch)


async def figures_by_policy(
    executor: Executor, job: Pass, chunks: Sequence[Chunk], groups: Groups
) -> pl.LazyFrame:
    """Run a pass that gives figures for each policy, and return them with the columns that the keys read."""
    staged = []  # An expression such as a quantile needs every row, so the groups are formed at the end.
    async with run_pass(executor, job, chunks) as results:
        async for result in results:
            batches = groups.with_columns(await to_daemon_thread(result.policies), result.chunk.spans)
            staged += await to_daemon_thread(stage, batches, groups.scratch)
    return _scan_all(staged)


def _scan_all(staged: Sequence[StagedRows]) -> pl.LazyFrame:
    return pl.concat([scan([source]) for source in staged], how="vertical_relaxed")


def _columns(keys: Iterable[pl.Expr]) -> list[str]:
    return sorted({name for key in keys for name in key.meta.root_names()} - set(BY_POLICY))


@contextmanager
def _refusing_bad_keys() -> Iterator[None]:
    try:
        yield
    except pl.exceptions.PolarsError as error:
        raise InputError(f"by: {str(error).splitlines()[0]}") from None


def _group_keys(by: Grouping | Sequence[Grouping], extracts: Sequence[Extract]) -> list[pl.Expr]:
    in_files = (name for each in extracts for name in (*each.part.columns, *each.part.source_columns))
    known = {*BY_POLICY, *extracts[0].names, *in_files}
    given = [by] if isinstance(by, Grouping) else by
    if not len(given):
        raise InputError("by names no column; name one, or leave it out.")
    keys = [
        pl.col(key if key in known else column_name(key)) if isinstance(key, str) else key for key in given
    ]
    for name in (name for key in keys for name in key.meta.root_names()):
        if name not in known:
            raise InputError(f"The in-force has no column {name}; {suggestion(name, known)}")
    return keys


def _stage_unstored(
    run: Run,
    extracts: Sequence[Extract],
    names: Sequence[str],
    inforce: storage.Location | None,
    scratch: Path,
) -> dict[int, pl.LazyFrame]:
    """Return `_row` and those of these columns that only the original file has, by the extract's position."""
    wanted = {
        position: sorted({*names} & {*each.part.source_columns} - {*each.part.columns, *each.names})
        for position, each in enumerate(extracts)
    }
    if not (unstored := sorted(set().union(*wanted.values()))):
        return {}
    reason = f"The run does not store {', '.join(unstored)}, since keep_columns did not list it"
    if extracts[0].part.origin is None:
        raise InputError(
            f"{reason}, and its in-force was a frame, which cannot be read again. Value it again with "
            f"keep_columns={unstored}, or group by policy_id and join the result to the frame."
        )
    with locating_inforce(run, f"{reason}, so the original is needed. "):
        originals = run.record.originals(inforce)
    format, staged = FileFormat(**run.manifest.settings["format"]), {}
    for position in filter(wanted.get, wanted):
        part, path = extracts[position].part, scratch / f"original_{position}.parquet"
        with scratch_folder(scratch) as staging, reading(part.name):
            [whole] = open_parts(
                originals[position],
                label="inforce",
                staging=staging,
                expect=part.source_columns,
                format=format.for_file(part.origin or part.name),
                keep=wanted[position],
            )
            whole.scan().sink_parquet(path, compression="lz4")
        staged[position] = pl.scan_parquet(path, glob=False)
    return staged
