"""A finished run: its reserves, and all that can be asked of it without projecting again."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import ValidationError

from seriatim.errors import InputError, RunError, suggestion
from seriatim.inputs.scenarios.measure import OF_SAMPLE
from seriatim.inputs.valuation import Segment
from seriatim.io import storage
from seriatim.projection.totals import Totals, totals_hash
from seriatim.runs import schema
from seriatim.runs.folder import Folder
from seriatim.runs.record import RunRecord, open_record
from seriatim.runs.schema import Manifest, StoredFigures, StoredReserve, sha256, to_json
from seriatim.runs.text import run_exhibits
from seriatim.standards import reserves
from seriatim.standards.capital import capital_of
from seriatim.standards.figures import Figures, SegmentFigures
from seriatim.standards.filing import filing_problems, is_outside_collar, net_and_gross
from seriatim.standards.hedging import hedge_frame
from seriatim.standards.net_premiums import net_premium_schedule
from seriatim.standards.reserves import SegmentReserve
from seriatim_kernels.assets.accounts import Floats
from seriatim_kernels.reserves.cte import Sample, Tail

ADJUSTED = "adjusted_reserve"


class StartingAssetsWarning(UserWarning):
    """The starting assets that were given are far enough from the reserve to distort it."""


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """The reserves of a block, as `value` and `open_run` return them.

    Attributes:
        record: The inputs and totals that the run folder keeps.
        segments: Each segment's stochastic reserve, standard error and starting assets.
        filed: The net premium, deterministic, minimum, aggregate and statutory reserves asked for.
        gross: The same figures before reinsurance, or None if nothing is ceded.
        digest: A SHA-256 of the figures and of the cash flows behind them.
        chunks: The `total` number of chunks, and how many the last command `computed` and `reused`.
    """

    record: RunRecord
    segments: Mapping[str, SegmentReserve]
    scenario_ids: NDArray[np.int64]
    filed: Figures
    gross: Figures | None
    digest: str
    chunks: dict[str, int]

    @property
    def manifest(self) -> Manifest:
        """The manifest says what the run was made from: its settings, inputs, products and versions."""
        return self.record.manifest

    @property
    def level(self) -> float:
        """`stochastic_reserve` is the CTE at this level: 0.7 for reserves, or 0, the mean, for prices."""
        return next(iter(self.segments.values())).facts.level

    @property
    def figure_name(self) -> str:
        """This is what `stochastic_reserve` is called: a stochastic reserve, or a market-consistent value."""
        return next(iter(self.segments.values())).facts.figure_name

    @property
    def sample(self) -> Sample:
        """The sample holds the scenarios' weights and antithetic pairs, if they have any."""
        return next(iter(self.segments.values())).sample

    @property
    def stochastic_reserve(self) -> float:
        """The stochastic reserve is CTE70, summed over segments. A market-consistent run's is the mean."""
        return math.fsum(segment.stochastic_reserve for segment in self.segments.values())

    @property
    def statutory_reserve(self) -> float | None:
        """The statutory reserve is the total to book, net of reinsurance. It is None unless asked for."""
        return self.filed.statutory_reserve

    @property
    def scenario_reserves(self) -> pl.DataFrame:
        """The frame has a `reserve` for each `segment` and `scenario`, with any `weight` and pair.

        A segment with a delta programme has its best-efforts `reserve`, and an `adjusted_reserve` beside it.
        """
        drawn = zip(OF_SAMPLE, (self.sample.weights, self.sample.pairs), strict=True)
        columns = [pl.Series(key, values) for key, values in drawn if values is not None]
        return pl.concat(
            (
                pl.DataFrame(
                    {"segment": name, "scenario": self.scenario_ids, "reserve": each.scenario_reserves}
                    | ({ADJUSTED: each.adjusted.scenario_reserves} if each.adjusted else {})
                ).hstack(columns)
                for name, each in self.segments.items()
            ),
            how="diagonal",
        )

    @property
    def hedge_cashflows(self) -> pl.DataFrame:
        """The frame has the hedges' cash flows and any futures held, by segment, scenario and month."""
        record = self.record
        if not (hedged := {name: each for name, each in record.segments.items() if each.hedging}):
            raise InputError("This run has no hedges. A segment's hedging table gives them.")
        return pl.concat(hedge_frame(*each, record.totals, record.scenarios) for each in hedged.items())

    @property
    def capital(self) -> dict[str, float] | None:
        """This holds VM-21's `c3` capital and its parts, or is None without `[capital]`."""
        settings = self.manifest.settings.get("capital")
        return settings and capital_of(settings, self.segments, self.filed)

    @property
    def policy_reserves(self) -> pl.DataFrame:
        """Each in-force row has a share of its segment's reserve, if that was asked for."""
        if not self.manifest.policy_digest:
            raise InputError("This run has no reserves by policy. Value it with policy_reserves = true.")
        return self.record.table(schema.POLICY_RESERVES)

    @property
    def cashflows(self) -> pl.DataFrame:
        """Cash flows are by segment, scenario and month. Without detail, there is only the net one."""
        if (record := self.record).manifest.detail:
            return record.table(schema.CASHFLOWS)
        return reserves.cashflows_frame(record.segments, record.totals, self.scenario_ids, ("net_cashflow",))

    def cte(self, level: float | None = None) -> float:
        """Return the conditional tail expectation, summed over segments, on the run's starting assets.

        Args:
            level: The share of scenarios that is left out. CTE70, the mean of the worst 30%, is 0.7.
                The default is the run's own `level`.

        Examples:
            >>> run = seriatim.open_run("seriatim-demo/run")
            >>> run.cte(0.9) > run.cte(0.7)
            True
        """
        return math.fsum(each.cte for each in self.tails(level).values())

    def tails(self, level: float | None = None) -> dict[str, Tail]:
        """Return each segment's `cte` and its `standard_error`, at a `level` as for `cte`."""
        level = self.level if level is None else level
        try:
            return {name: segment.tail(level) for name, segment in self.segments.items()}
        except ValueError as error:
            raise InputError(str(error)) from None

    def with_assets(
        self,
        segment: str | None = None,
        *,
        starting_assets: float | EllipsisType | None = ...,
        spread: float | EllipsisType = ...,
        borrowing_spread: float | EllipsisType | None = ...,
        pimr: float | EllipsisType = ...,
    ) -> "Run":
        """Return the run reserved again on other assets. Nothing is projected, and the folder is unchanged.

        Args:
            segment: The segment to change. By default, all do. A setting that is left out keeps its value.
            starting_assets: The general account on the valuation date, or None to have it solved for.
            spread: What assets earn over the Treasury yield, as a decimal.
            borrowing_spread: What a negative balance pays over that yield, or None for the same as `spread`.
            pimr: The pretax interest maintenance reserve.

        Examples:
            >>> run = seriatim.open_run("seriatim-demo/run")
            >>> run.with_assets("payout_annuity", spread=0.02).stochastic_reserve < run.stochastic_reserve
            True
        """
        if segment is not None and segment not in self.segments:
            raise InputError(f"There is no segment {segment}; {suggestion(segment, self.segments)}")
        assets = {"starting_assets": starting_assets, "spread": spread, "borrowing_spread": borrowing_spread}
        given = {key: value for key, value in (assets | {"pimr": pimr}).items() if value is not ...}
        changes = Segment.parse(given).model_dump(exclude_unset=True)
        segments = {
            name: replace(settings, **changes) if segment in (None, name) else settings
            for name, settings in self.record.segments.items()
        }
        # The stored reserves by policy add up only to the reserves on the stored assets.
        policy_digest = self.manifest.policy_digest if segments == self.record.segments else ""
        run = reserve(self.record.amended(segments=segments, policy_digest=policy_digest))
        require_fileable(run)
        warn_about_assets(run)
        return run

    def net_premiums(self, policy_id: str, inforce: storage.Location | None = None) -> pl.DataFrame:
        """Return the workings of a policy's net premium reserve: by policy year or, for ULSG, by guarantee.

        Args:
            policy_id: The policy's id in the in-force.
            inforce: Where the in-force is now, if it has moved.

        Examples:
            >>> policy_id = pl.read_parquet("seriatim-demo/inforce.parquet")["policy_id"][0]
            >>> seriatim.open_run("seriatim-demo/run").net_premiums(policy_id)["policy_year"][0]
            1
        """
        if (row := self.record.find_policy(policy_id, inforce)) is None:
            raise InputError(f"The in-force has no policy {policy_id}.")
        return net_premium_schedule(self.record.model, row)

    def summary(self) -> dict[str, Any]:
        """Return the run's figures as plain JSON values, as summary.json holds them."""
        segments = {}
        for name, segment in self.segments.items():
            segments[name] = StoredReserve.model_validate(segment).model_dump(exclude_none=True)
            segments[name] |= _stored_figures(self.filed, name)
            if segment.adjusted:
                segments[name]["hedging"] = {
                    "best_efforts": segment.own_tail().cte,
                    "adjusted": segment.adjusted.stochastic_reserve,
                    "error_factor": segment.error_factor,
                    "adjusted_starting_assets": segment.adjusted.starting_assets,
                }
            if level := segment.facts.capital_level:
                segments[name]["cte98"] = segment.tail(level).cte
            if self.gross:
                segments[name]["gross"] = _stored_figures(self.gross, name)
        net, gross = self.statutory_reserve, self.gross.statutory_reserve if self.gross else None
        ceded = None if net is None or gross is None else gross - net
        return {
            **self.filed.summary(),
            **({"gross": self.gross.summary()} if self.gross else {}),
            **({"capital": self.capital} if self.capital else {}),
            **({"ceded": {"statutory_reserve": ceded}} if ceded is not None else {}),
            "illustrative": bool(self.manifest.illustrative),
            **self.manifest.qualifications(),
            "policies": self.manifest.policies,
            "scenarios": self.manifest.scenarios,
            "digest": self.digest,
            "segments": segments,
            "chunks": self.chunks,
            "defaults_used": self.manifest.defaults_used,
        }

    def __repr__(self) -> str:
        exhibits = run_exhibits(self.manifest, self.summary(), self.filed)
        return "\n\n".join(repr(exhibit).lstrip("\n") for exhibit in exhibits)

    def _repr_html_(self) -> str:
        return "".join(each._repr_html_() for each in run_exhibits(self.manifest, self.summary(), self.filed))


def open_run(location: storage.Location) -> Run:
    """Open a finished run, with the figures that it stored. Runs of earlier releases open too.

    Args:
        location: The run folder, as a path or a URL.

    Examples:
        >>> seriatim.open_run("seriatim-demo/run").scenario_reserves.columns
        ['segment', 'scenario', 'reserve']
    """
    return recorded_run(*open_record(Folder(location)))


def recorded_run(record: RunRecord, summary: dict[str, Any]) -> Run:
    """Return the run with the figures of its stored summary, without working any of them out again."""
    table = record.table(schema.RESERVES)
    ids = table["scenario"].unique(maintain_order=True).to_numpy()
    try:
        segments, net, gross = {}, {}, {}
        for name, stored in summary["segments"].items():
            own = table.filter(segment=name)
            amounts = own["reserve"].to_numpy()
            sample = Sample(*(own[key].to_numpy() if key in own else None for key in OF_SAMPLE))
            segments[name] = SegmentReserve(
                **StoredReserve(**stored).for_engine(), scenario_reserves=amounts, sample=sample
            )
            if "hedging" in stored:
                segments[name] = _with_adjusted(segments[name], own[ADJUSTED].to_numpy(), stored["hedging"])
            net[name] = SegmentFigures(**StoredFigures(**stored).for_engine())
            if "gross" in summary:
                gross[name] = SegmentFigures(**StoredFigures(**stored["gross"]).for_engine())
        figures = Figures(net), Figures(gross) if gross else None
        run = Run(record, segments, ids, *figures, summary["digest"], summary["chunks"])
        if math.isclose(run.stochastic_reserve, run.cte(), rel_tol=1e-12, abs_tol=1e-9):
            return run
    except (KeyError, TypeError, IndexError, AttributeError, ValidationError):
        pass
    raise RunError(f"{record.folder}/{schema.SUMMARY} does not agree with {schema.RESERVES}.")


def _with_adjusted(best: SegmentReserve, amounts: Floats, stored: Mapping[str, float]) -> SegmentReserve:
    run = replace(best, scenario_reserves=amounts, starting_assets=stored["adjusted_starting_assets"])
    run = replace(run, stochastic_reserve=stored["adjusted"], standard_error=run.tail().standard_error)
    return replace(best, adjusted=run, error_factor=stored["error_factor"])


def reserve(record: RunRecord, computed: int = 0) -> Run:
    """Work out a run's reserves from its totals. `computed` counts the chunks that were just projected."""
    segments = reserves.reserve_segments(record.segments, record.totals, record.scenarios)
    filed, gross = net_and_gross(record, segments)
    chunks = {"total": len(record.chunks), "computed": computed, "reused": len(record.chunks) - computed}
    run = Run(record, segments, record.scenarios.ids, filed, gross, "", chunks)
    return replace(run, digest=run_digest(run))


def with_policy_digest(run: Run, policy_digest: str) -> Run:
    run = replace(run, record=run.record.amended(policy_digest=policy_digest))
    return replace(run, digest=run_digest(run))


def run_digest(run: Run) -> str:
    """Return the digest of a run's figures and cash flows. Stored runs are verified against this formula."""
    record = run.record
    digest = reserves.digest_of(record.segments, run.segments, record.totals, record.scenarios)
    if run.gross or run.filed.totals():
        bases = [each for each in (run.filed, run.gross) if each]
        figures = [[_stored_figures(each, name) for name in each.segments] for each in bases]
        digest = sha256(to_json([digest, figures, totals_hash(record.filed_totals)]))
    if run.manifest.policy_digest:
        digest = sha256(to_json([digest, run.manifest.policy_digest]))
    return digest


def result_tables(run: Run, totals: Totals) -> dict[str, pl.DataFrame]:
    """Return the result tables by file name. If the run has detail, `totals` must hold every measure."""
    tables = {schema.RESERVES: run.scenario_reserves}
    if run.manifest.detail:
        segments, measures = run.record.segments, run.record.model.measures(detail=True)
        tables[schema.CASHFLOWS] = reserves.cashflows_frame(segments, totals, run.scenario_ids, measures)
    return tables


def require_fileable(run: Run) -> None:
    """Refuse a run whose minimum or aggregate reserve rests on what the Valuation Manual rejects."""
    if problems := list(filing_problems(run.record, run.segments, run.filed)):
        raise InputError(*problems)


def warn_about_assets(run: Run) -> None:
    for name, segment in run.segments.items():
        is_given, assets = run.record.segments[name].starting_assets is not None, segment.assets
        if is_given and is_outside_collar(segment, run.filed.segments[name]):
            warnings.warn(
                f"Segment {name}: starting assets of {assets:,.0f}, with the separate account, are "
                f"{assets / segment.stochastic_reserve:.1%} of its reserve, outside VM-20's collar of 98% to "
                "102%. That can inflate the reserve. Leave starting_assets out to have them solved for.",
                StartingAssetsWarning,
                stacklevel=3,
            )


def _stored_figures(figures: Figures, segment: str) -> dict[str, Any]:
    return StoredFigures.model_validate(figures.segments[segment]).model_dump(exclude_none=True)
