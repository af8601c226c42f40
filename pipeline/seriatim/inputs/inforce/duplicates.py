"""Finding repeated ids in memory that does not grow with the block."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

HASHES_AT_ONCE = 1_000_000


class IdHashes:
    """Ids' hashes, dealt into files small enough to sort one at a time."""

    def __init__(self, rows: int, folder: Path) -> None:
        self._files = [folder / f"ids_{pile}" for pile in range(rows // HASHES_AT_ONCE + 1)]
        for file in self._files:
            file.write_bytes(b"")

    def add(self, ids: pl.Series) -> None:
        hashes = ids.drop_nulls().hash().to_numpy()
        piles = (((hashes >> 32) * len(self._files)) >> 32).astype(np.min_scalar_type(len(self._files)))
        order = np.argsort(piles, kind="stable")
        bounds = np.searchsorted(piles.take(order), np.arange(1, len(self._files), dtype=piles.dtype))
        for file, pile in zip(self._files, np.split(hashes.take(order), bounds), strict=True):
            with file.open("ab") as stream:
                stream.write(pile.data)

    def repeated(self) -> Iterator[pl.Series]:
        """Groups of hashes that occur more than once. Two ids can share a hash, so look at the ids too."""
        found = np.empty(0, np.uint64)
        for file in self._files:
            hashes = np.fromfile(file, np.uint64)
            # Half of each hash sorts in a third of the time, and leaves few to compare in full.
            halves = hashes.astype(np.uint32)
            suspects = hashes[pl.Series(halves).is_in(pl.Series(_repeats(halves)).implode()).to_numpy()]
            found = np.concatenate([found, _repeats(suspects)])
            if len(found) > HASHES_AT_ONCE or (len(found) and file is self._files[-1]):
                yield pl.Series(found)
                found = found[:0]


def _repeats(numbers: NDArray[Any]) -> NDArray[Any]:
    ordered = np.sort(numbers)
    return np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
