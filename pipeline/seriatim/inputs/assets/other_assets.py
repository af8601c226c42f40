"""Read the cash flows and statement values of assets that were projected elsewhere, on a run's scenarios.

They become two more series of the scenarios, so they are stored, hashed and verified as those are.
"""

from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import BaseModel

from seriatim.errors import InputError, listed
from seriatim.inputs.scenarios import Scenarios
from seriatim.io.cells import Kind
from seriatim.io.faults import Faults
from seriatim.io.format import FileFormat
from seriatim.io.tables import Source, SourceSetting, read_table
from seriatim_kernels.assets.accounts import Floats

OTHER_ASSETS = "other_assets."  # The names of their series start with this.
AMOUNTS = ("cash_flow", "statement_value")
COLUMNS = dict.fromkeys(["scenario", "month", *AMOUNTS], Kind.NUMBER)
OTHER_NAMES = {"scenario": r"^(scen|path|trial|sim)", "statement_value": r"book_value"}
ROUNDING = 0.01


class OtherAssetSettings(BaseModel, frozen=True, extra="forbid"):
    file: SourceSetting
    deterministic_file: SourceSetting | None = None  # It has the same assets on the deterministic scenarios.


def series_of(segment: str) -> tuple[str, ...]:
    """Return the names of a segment's monthly cash flows and its values at year-ends."""
    return tuple(f"{OTHER_ASSETS}{segment}.{amount}" for amount in AMOUNTS)


def with_other_assets(
    sets: tuple[Scenarios, Scenarios | None],
    segment: str,
    settings: OtherAssetSettings,
    years: int,
    format: FileFormat,
) -> tuple[Scenarios, Scenarios | None]:
    """Return the stochastic and any deterministic scenarios, with a segment's assets among their series."""
    (stochastic, deterministic), opening = sets, []

    def added(scenarios: Scenarios, rows: pl.DataFrame) -> Scenarios:
        cash, value = _on_scenarios(rows, scenarios.ids, years)
        opening.extend(value[0])
        return replace(
            scenarios, series=scenarios.series | dict(zip(series_of(segment), (cash, value), strict=True))
        )

    stochastic = added(stochastic, rows := _read_rows(settings.file, format))
    if settings.deterministic_file is not None:
        if deterministic is None:
            raise InputError("deterministic_file is used only with [deterministic_scenarios]")
        deterministic = added(deterministic, _read_rows(settings.deterministic_file, format))
    elif deterministic and "scenario" not in rows.columns:
        deterministic = added(deterministic, rows)
    if max(opening) - min(opening) > ROUNDING:
        raise InputError(
            f"statement_value in month 0 runs from {min(opening):,.2f} to {max(opening):,.2f}, but the "
            "valuation date is the same on every scenario"
        )
    return stochastic, deterministic


def _read_rows(source: Source, format: FileFormat) -> pl.DataFrame:
    faults, required = Faults(), ["month", *AMOUNTS]
    rows = read_table(
        source,
        COLUMNS,
        label="the frame",
        required=required,
        faults=faults,
        format=format,
        other_names=OTHER_NAMES,
    )
    faults.raise_if_any()
    if rows.is_empty():
        raise InputError("the table has no rows")
    keys = [name for name in ("scenario", "month") if name in rows.columns]
    month, cash, value = map(pl.col, required)
    is_last, is_year_end = month == month.max(), month % 12 == 0
    rules = [
        *((key, (pl.col(key) % 1 != 0).fill_null(True), "must be a whole number") for key in keys),
        ("month", month < 0, "is before the valuation date, which is month 0"),
        ("month", pl.struct(keys).is_duplicated(), "is repeated; add up the assets into one row"),
        ("cash_flow", (month == 0) & (cash != 0), "must be 0 in month 0; count cash in starting_assets"),
        ("cash_flow", (month > 0) & cash.is_null(), "is blank; write 0 if nothing is received"),
        (
            "statement_value",
            (is_last | is_year_end) & value.is_null(),
            "is blank at a year's end or the last",
        ),
    ]
    faults.require(rows, rules)
    return rows.sort(keys)


def _on_scenarios(rows: pl.DataFrame, ids: NDArray[np.int64], years: int) -> tuple[Floats, Floats]:
    """Return the cash that starts each month and the value at each year-end, as `WithOtherAssets` has them.

    The last cash flow is all that the assets are then worth.
    """
    name, months, count = rows["_file"][0], rows["month"].unique().sort().cast(pl.Int64).to_numpy(), 1
    if "scenario" in rows.columns:
        rows, count = rows.filter(pl.col("scenario").is_in(ids.astype(float))), len(ids)
        sizes = dict(rows["scenario"].value_counts().iter_rows())
        if short := [str(each) for each in ids.tolist() if sizes.get(each) != len(months)]:
            raise InputError(f"{name} lacks some or all of its months on scenario {listed(short, 5)}")
    given = np.stack([rows[key].fill_null(0).to_numpy().reshape(count, -1).T for key in AMOUNTS])
    end = 12 * years
    if lacking := sorted(set(range(0, min(months[-1], end) + 1, 12)) - set(months.tolist())):
        raise InputError(f"{name} has no month {lacking[0]}; give month 0 and the end of each year")
    if months[-1] < end and abs(given[1, -1]).max() > ROUNDING:
        raise InputError(
            f"{name} ends in month {months[-1]} with assets still held, but the projection has {end} months. "
            "Give later months, or sell the assets in the last, which leaves a statement_value of 0"
        )
    cash, value = amounts = np.zeros((2, end + 1, count))
    amounts[:, months[months <= end]] = given[:, months <= end]
    value = (value + cash)[::12]
    cash[-1] = value[-1]
    # The rows are in the order of their numbers, which the scenarios need not be.
    columns = np.minimum(np.argsort(np.argsort(ids)), count - 1)
    return cash[:, columns], value[:, columns]
