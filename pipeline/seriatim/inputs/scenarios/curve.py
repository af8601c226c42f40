"""The Treasury curve from which generated scenarios start."""

import numpy as np
import polars as pl

from seriatim import storage
from seriatim.errors import InputError
from seriatim.inputs.faults import Faults
from seriatim.inputs.reading import FileFormat, Kind, Source, read_table
from seriatim_kernels.academy import TENORS, YIELD_FLOOR

COLUMNS = dict.fromkeys(["tenor_years", "yield"], Kind.NUMBER)
LONGEST_TENOR = 100
YIELD_RANGE = (-0.05, 0.25)


def read_curve(source: Source, format: FileFormat) -> tuple[dict[str, float], list[str]]:
    """The yield at each of the generator's tenors, and notes on any that the curve did not give."""
    faults = Faults()
    rows = read_table(source, COLUMNS, label="the curve", required=COLUMNS, faults=faults, format=format)
    faults.raise_if_any()
    if rows.is_empty():
        name = storage.redact(source) if isinstance(source, str) else "the curve"
        raise InputError(f"{name}: has no rows; give a tenor_years and a yield in each")
    _check_rows(rows, faults)

    tenors, yields = rows.sort("tenor_years").select(*COLUMNS).to_numpy().T
    curve = {name: float(np.interp(tenor, tenors, yields)) for name, tenor in TENORS.items()}
    if curve["ust_20y"] <= 0:
        raise InputError(
            f"{rows['_file'][0]}: the 20-year yield is {curve['ust_20y']:g}, but the Academy generator "
            "takes its logarithm; give one above 0, or use a scenario file"
        )
    notes = []
    if absent := [f"{tenor:g}" for tenor in TENORS.values() if tenor not in tenors]:
        notes.append(
            f"The curve has no yield at {', '.join(absent)} years: "
            "it is taken as straight between its tenors, and flat beyond them."
        )
    if min(curve.values()) < YIELD_FLOOR:
        notes.append(f"The generator floors yields at {YIELD_FLOOR:.2%}, those of the starting curve too.")
    return curve, notes


def _check_rows(rows: pl.DataFrame, faults: Faults) -> None:
    tenor, rate = pl.col("tenor_years"), pl.col("yield")
    rules = [
        ("tenor_years", tenor.is_null(), "is blank; give the tenor"),
        (
            "tenor_years",
            (tenor <= 0) | (tenor > LONGEST_TENOR),
            "is not a tenor in years, such as 0.25 or 30",
        ),
        ("tenor_years", tenor.is_not_null() & tenor.is_duplicated(), "is given more than once; keep one"),
        ("yield", rate.is_null(), "is blank; give the yield, or remove the row"),
        (
            "yield",
            ~rate.is_between(*YIELD_RANGE),
            "looks like a percent; write 4.25% as 0.0425 or with its %",
        ),
    ]
    faults.add_breaches(rows, rules)
    faults.raise_if_any()
