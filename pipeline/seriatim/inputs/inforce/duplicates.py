"""Finding repeated ids in memory that does not grow with the block."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

HASHES_AT_ONCE = 1_000_000


class IdHashes:
    """Ids' hashes, dealt into files small enough to sort one at a time."""

    def __init__(self, rows: int, folder: Path) -> None:
        self._files = [folder / f"ids_{pile}" for pile in range(rows // HASHES_AT_ONCE + 1)]
        for file in self._files:
            file.write_bytes(b"")

    def add(self, ids: pl.Series) -> None:
        hashes = np.sort(ids.drop_nulls().hash().to_numpy())
        bounds = np.array(
            [2**64 * pile // len(self._files) for pile in range(1, len(self._files))], np.uint64
        )
        for file, pile in zip(self._files, np.split(hashes, np.searchsorted(hashes, bounds)), strict=True):
            with file.open("ab") as stream:
                stream.write(pile.tobytes())

    def repeated(self) -> Iterator[pl.Series]:
        """Groups of hashes that occur more than once. Two ids can share a hash, so look at the ids too."""
        found = np.empty(0, np.uint64)
        for file in self._files:
            hashes = np.sort(np.fromfile(file, np.uint64))
            found = np.concatenate([found, np.unique(hashes[1:][hashes[1:] == hashes[:-1]])])
            if len(found) > HASHES_AT_ONCE or (len(found) and file is self._files[-1]):
                yield pl.Series(found)
                found = found[:0]
