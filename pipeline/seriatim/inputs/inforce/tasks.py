"""The check of the in-force is divided into tasks, which a runner runs in this thread or on the workers."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from seriatim.io import storage
from seriatim.io.files import reading

Item = TypeVar("Item")
Result = TypeVar("Result")

Batch = tuple[int, int, int]
"""Consecutive rows of one file are given by the file's position, their offset and their number."""

Task = Sequence[Batch]

BREAK_EVEN_ROWS = 50_000
"""Checking this many rows takes a worker about as long as handling one task takes the client."""


class Source(Protocol):
    """A file of the in-force, or a staged copy of some of its rows."""

    @property
    def name(self) -> str: ...

    @property
    def rows(self) -> int: ...

    @property
    def shared_location(self) -> str | None:
        """Where workers read the rows, or None if they are only on the client."""


@dataclass(frozen=True)
class FileHash:
    location: str
    sha256: str

    @classmethod
    def of(cls, location: str) -> "FileHash":
        with reading(location):
            return cls(location, storage.sha256(location))


def stamp(location: str) -> str:
    """Return a file's size, time of change and identity, which are quicker to compare than its hash."""
    with reading(location):
        filesystem, path = storage.resolve(location)
        info = filesystem.info(path)
    return repr([info.get(key) for key in ("size", "mtime", "ino", "ETag")])


def stamps(locations: Sequence[str]) -> dict[str, str]:
    found = storage.map_files(stamp, locations, locations[0]) if locations else ()
    return dict(zip(locations, found, strict=True))


class Runner:
    """This runner works in the calling thread. `projection.checking.ClusterRunner` uses the workers."""

    def is_remote(self, sources: Sequence[Source]) -> bool:
        """Return whether tasks on these sources may run in other processes."""
        return False

    def map(
        self, name: str, function: Callable[[Task], Result], tasks: Sequence[Task], sources: Sequence[Source]
    ) -> Iterator[Result]:
        """Yield the function's result for each task, in order. `name` is what Dask's dashboard shows."""
        return map(function, tasks)

    def shuffle(
        self,
        split: Callable[[Task], Sequence[Any]],
        combine: Callable[[Sequence[Any]], Result],
        tasks: Sequence[Task],
        sources: Sequence[Source],
    ) -> Callable[[], list[Result] | None]:
        """Have the workers do what `runtime.shuffle.shuffle` describes, while the caller goes on.

        The function that is returned waits for the results, and gives None if the workers cannot do it.
        """
        return lambda: None


IN_THIS_THREAD = Runner()


def rows_in(batches: Iterable[Batch]) -> int:
    return sum(rows for _, _, rows in batches)


def grouped(items: Iterable[Item], size: Callable[[Item], int], least: float) -> Iterator[list[Item]]:
    """Yield consecutive items in groups, each of which ends as soon as its size reaches `least`."""
    group, total = [], 0
    for item in items:
        group.append(item)
        if (total := total + size(item)) >= least:
            yield group
            group, total = [], 0
    if group:
        yield group


def as_tasks(groups: Sequence[Task], least_rows: float | None = None) -> list[Task]:
    """Join consecutive groups of batches into tasks.

    By default, one task lasts about as long as the client's work on all of them, which ends a check soonest.
    """
    least_rows = least_rows or math.sqrt(BREAK_EVEN_ROWS * sum(map(rows_in, groups)))
    return [[batch for group in task for batch in group] for task in grouped(groups, rows_in, least_rows)]
