"""The effect of each explicit margin, which is a run's reserve less its reserve without that margin."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import polars as pl

from seriatim.analysis import results
from seriatim.analysis.revaluation import Conditions, Revaluation, headline_figures, headline_name
from seriatim.analysis.shocks import Case, Shock, check_shocks
from seriatim.display import SHARE, Exhibit
from seriatim.errors import InputError
from seriatim.inputs.segments import SegmentBasis
from seriatim.io import storage
from seriatim.runs.run import Run
from seriatim.runtime.concurrency import to_daemon_thread
from seriatim.runtime.executor import Executor

IN_PLANS = {"mortality_margin.table": "mortality margin", "joint.margin": "mortality margin"}
IN_PLANS |= {"index.hedge_margin": "index hedge margin"}


def _at_best_efforts(segment: SegmentBasis) -> SegmentBasis:
    if segment.hedging and segment.hedging.targets:
        return replace(segment, hedging=replace(segment.hedging, error_factor=0.0))
    return segment


IN_SEGMENTS: dict[str, Callable[[SegmentBasis], SegmentBasis]] = {
    "hedging error factor": _at_best_efforts,
    "unmodelled risks": lambda each: replace(each, unmodelled_risks=0.0) if each.statutory else each,
}


async def find_margins(executor: Executor, run: Run, inforce: storage.Location | None) -> Exhibit | None:
    """Value the run without each of its margins and, if it has several, without all of them."""
    run = results.on_current_method(run)
    keys = [key for key in IN_PLANS if any(key in each.inputs for each in run.record.model.basis.products)]
    extracts = results.extracts_of(run, inforce) if keys else []

    def reached() -> Iterator[tuple[str, set[str]]]:
        for key in keys:
            with suppress(InputError):  # A plan may have no rows.
                yield key, check_shocks(run, [Shock(key, to=0)], lambda: extracts)

    stale = {key: names for key, names in await to_daemon_thread(list, reached()) if names}
    names = list(dict.fromkeys(map(IN_PLANS.__getitem__, stale)))
    own = list(run.record.segments.values())
    names += [name for name, without in IN_SEGMENTS.items() if list(map(without, own)) != own]

    async def without(margins: Sequence[str], known: Conditions, done: Collection[str] = ()) -> Revaluation:
        """Value the run without some margins. The known totals are already without those that are `done`."""
        zeroed, segments = [key for key in stale if IN_PLANS[key] in margins], run.record.segments
        for margin in IN_SEGMENTS.keys() & margins:
            segments = {name: IN_SEGMENTS[margin](each) for name, each in segments.items()}
        shocks = [Shock(key, to=0) for key in zeroed]
        changed = {name for key in zeroed if IN_PLANS[key] not in done for name in stale[key]}
        return await Case(run, shocks, lambda: extracts, changed, segments).revalued(executor, known)

    found = {name: await without([name], Conditions.of(run)) for name in names}
    if len(names) > 1:
        found["all together"] = await without(names, found[names[0]].conditions, names[:1])
    reserve = headline_figures(run).headline
    left = {name: each.figures.headline for name, each in found.items()}
    rows = [
        (name, each, reserve - each, (reserve - each) / abs(reserve) if reserve else None)
        for name, each in left.items()
    ]
    schema = {"margin": pl.String} | dict.fromkeys(["reserve_without", "effect", "share"], pl.Float64)
    notes = ["A margin that is built into a table or a rate, as by credibility grading, is not measured."]
    title = f"Margins in the {headline_name(run)}"
    return Exhibit(title, pl.DataFrame(rows, schema, orient="row"), notes, {"share": SHARE}) if rows else None
