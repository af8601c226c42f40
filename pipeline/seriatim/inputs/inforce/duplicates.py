"""Find the ids that are on more than one row, without ever holding all of the ids in one place.

Each id's 64-bit hash goes to a partition, and each partition is sorted on its own. The partitions are files
if the rows are checked in this process, and otherwise pass straight between the workers. Only the rows whose
hashes repeat are read again, to compare the ids themselves.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from seriatim.inputs.inforce.extract import Extract
from seriatim.inputs.inforce.tasks import Runner, Task, as_tasks, rows_in
from seriatim.io.faults import faulty_cells
from seriatim.io.files import reading
from seriatim.io.parts import ROW

Hashes = NDArray[np.uint64]

HASHES_AT_ONCE = 1_000_000
ROWS_PER_TRANSFER = 300_000
"""Each worker's task sends about this many hashes to each partition, so that Dask has few pieces to move."""


class HashFiles:
    """The ids' hashes are partitioned into files, each of which is small enough to sort in memory.

    A task that is tried twice adds its hashes twice, which costs a comparison of ids but reports nothing.
    """

    def __init__(self, rows: int, folder: Path) -> None:
        self._files = [folder / f"ids_{number}" for number in range(rows // HASHES_AT_ONCE + 1)]
        self._lock = threading.Lock()
        for file in self._files:
            file.write_bytes(b"")

    def add(self, ids: pl.Series) -> None:
        partitions = _partitioned(ids, len(self._files))
        with self._lock:
            for file, partition in zip(self._files, partitions, strict=True):
                with file.open("ab") as stream:
                    stream.write(partition.data)

    def repeated(self) -> list[Hashes]:
        with self._lock:
            return [_repeated([np.fromfile(file, np.uint64)]) for file in self._files]


def duplicate_faults(
    extracts: Sequence[Extract], groups: Sequence[Task], by_partition: Sequence[Hashes], runner: Runner
) -> Iterator[pl.DataFrame]:
    """Yield a fault for each row whose id is repeated, given each partition's repeated hashes."""
    repeated, ids = np.concatenate(by_partition), pl.col("policy_id")
    for first in range(0, len(repeated), HASHES_AT_ONCE):
        search = partial(_suspects, extracts, repeated[first : first + HASHES_AT_ONCE])
        suspects = pl.concat(runner.map("compare-ids", search, as_tasks(groups), extracts))
        repeats = suspects.filter(ids.is_duplicated() & ids.is_not_null())
        problem = "is on more than one row; ids must be unique"
        yield faulty_cells(repeats, "policy_id", problem, value=pl.lit(None), id_column="policy_id")


def hash_signature() -> list[int]:
    """Return some hashes by which to tell that two processes hash alike, which Polars does not promise."""
    return pl.Series(["7" * length for length in (1, 5, 12, 20, 300)]).hash().to_list()


def start_shuffle(
    extracts: Sequence[Extract], groups: Sequence[Task], scratch: Path, runner: Runner
) -> Callable[[], list[Hashes]]:
    """Have the workers look for repeated hashes, and return a function that waits for each partition's."""
    rows = sum(map(rows_in, groups))
    tasks = as_tasks(groups, math.sqrt(ROWS_PER_TRANSFER * rows))
    from_workers = runner.shuffle(partial(_split, extracts, len(tasks)), _repeated, tasks, extracts)

    def from_this_process() -> list[Hashes]:
        files = HashFiles(rows, scratch)
        for cells in _ids(extracts, [batch for task in tasks for batch in task]):
            files.add(cells["policy_id"])
        return files.repeated()

    return lambda: from_workers() or from_this_process()


def _ids(extracts: Sequence[Extract], task: Task) -> Iterator[pl.DataFrame]:
    for position, offset, rows in task:
        with reading(name := extracts[position].name):
            yield extracts[position].read(offset, rows).select(ROW, "policy_id", _file=pl.lit(name))


def _split(extracts: Sequence[Extract], count: int, task: Task) -> list[Hashes]:
    by_batch = [_partitioned(cells["policy_id"], count) for cells in _ids(extracts, task)]
    return list(map(np.concatenate, zip(*by_batch, strict=True)))


def _suspects(extracts: Sequence[Extract], hashes: Hashes, task: Task) -> pl.DataFrame:
    is_suspect = pl.col("policy_id").hash().is_in(pl.Series(hashes).implode())
    return pl.concat(cells.filter(is_suspect) for cells in _ids(extracts, task))


def _partitioned(ids: pl.Series, count: int) -> list[Hashes]:
    """Return the ids' hashes in this many partitions, which take ascending ranges of them."""
    hashes = ids.drop_nulls().hash().to_numpy()
    partitions = (((hashes >> 32) * count) >> 32).astype(np.min_scalar_type(count))
    order = np.argsort(partitions, kind="stable")
    bounds = np.searchsorted(partitions.take(order), np.arange(1, count, dtype=partitions.dtype))
    return np.split(hashes.take(order), bounds)


def _repeated(pieces: Sequence[Hashes]) -> Hashes:
    """Return, in order, the hashes that occur more than once in a partition."""
    hashes = np.concatenate(pieces)
    # Half of each hash sorts in a third of the time, and leaves few to compare in full.
    halves = hashes.astype(np.uint32)
    return _duplicates(hashes[pl.Series(halves).is_in(pl.Series(_duplicates(halves)).implode()).to_numpy()])


def _duplicates(numbers: NDArray[Any]) -> NDArray[Any]:
    ordered = np.sort(numbers)
    return np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
