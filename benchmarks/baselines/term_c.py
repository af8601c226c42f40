"""BasicTerm_ME by term.c, from Parquet to its present value."""

import ctypes
import hashlib
from pathlib import Path

import numpy as np
import polars as pl

from baselines.c_library import library
from baselines.term_inputs import LAPSE_RATE, read_rows
from seriatim_kernels.backends.cpu.arithmetic import COARSE_BIAS, FINE_BIAS
from seriatim_kernels.exact import ExactSums

MONTHS, ROWS_AT_ONCE = 300, 100_000
COLUMNS = ("issue_age", "term_years", "duration", "face_amount", "policy_count", "premium")


def present_value(inforce: Path, annual_q: np.ndarray, discount: np.ndarray) -> float:
    month = np.arange(MONTHS)
    year, issue_age = month // 12, np.arange(len(annual_q) - MONTHS // 12)[:, None]
    death_rate = 1 - (1 - np.nan_to_num(annual_q[issue_age + year, np.minimum(year, 5)])) ** (1 / 12)
    staying = (1 - death_rate) * (1 - LAPSE_RATE[np.minimum(year, 4)]) ** (1 / 12)
    alive = np.cumprod(np.hstack([np.ones_like(issue_age), staying[:, :-1]]), axis=1).copy(order="C")
    tables, total = (
        (alive, np.ascontiguousarray(alive * death_rate), 5 * 1.01 ** (month / 12)),
        ExactSums.zeros(MONTHS),
    )
    for batch in read_rows(inforce).iter_slices(ROWS_AT_ONCE):
        coarse, fine, entering = sums = np.zeros((3, MONTHS), np.int64)
        arrays = *(batch[name].to_numpy() for name in COLUMNS), *tables, *sums
        if library("term.c").project(ctypes.c_long(len(batch)), *(array.ctypes for array in arrays)):
            raise OverflowError
        counts = entering.cumsum()
        total += ExactSums((coarse - counts * COARSE_BIAS)[:, None], (fine - counts * FINE_BIAS)[:, None])
    return float(total.floats()[: len(discount), 0] @ discount)


def audited_present_value(inforce: Path, annual_q: np.ndarray, discount: np.ndarray) -> float:
    """With the least that an examiner needs: the file's SHA-256, its rows', and that no id is repeated."""
    with inforce.open("rb") as file:
        hashlib.file_digest(file, "sha256")
    ids = []
    for batch in pl.scan_parquet(inforce).collect_batches(chunk_size=ROWS_AT_ONCE):
        ids.append(batch["policy_id"].hash().to_numpy())
        rows = hashlib.sha256(batch["policy_id"].str.join("\0").item().encode())
        for column in batch.drop("policy_id"):
            rows.update(column.to_physical().to_numpy().data)
    if not np.diff(np.sort(np.concatenate(ids))).all():
        raise ValueError("an id may be repeated")
    return present_value(inforce, annual_q, discount)
