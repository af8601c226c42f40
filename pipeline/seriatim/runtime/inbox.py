"""A folder in which workers leave their results, so that those do not pass through the client.

A worker only ever writes a draft, under a name of its own. The client holds the folder's lock, and gives each
draft its real name. So a worker that wakes up after its run has ended cannot change any run's files.
"""

import concurrent.futures
import contextlib
import functools
import os
from dataclasses import dataclass
from pathlib import Path

from seriatim.io import storage
from seriatim.io.writing import draft_name
from seriatim.runtime.concurrency import retry_blocking
from seriatim.runtime.threads import CLIENT_THREADS

PROBE_SECONDS = 5
"""A worker waits this long to learn whether it reaches the folder, since a firewall may never answer."""


@dataclass(frozen=True)
class Inbox:
    """While it is open, the folder holds a `marker` file, whose random name only this command has used."""

    folder: str
    marker: str
    durable: bool

    def is_reachable(self) -> bool:
        """Return whether this process has seen the marker, and so has the client's folder and not a copy."""
        probe = _probe(f"{self.folder}/{self.marker}")
        return probe.done() and not probe.exception() and probe.result()

    def deliver(self, content: bytes) -> str | None:
        """Write a draft and return its name, or return None if the content must go through the client."""
        if not self.is_reachable():
            return None
        filesystem, path = storage.resolve(f"{self.folder}/{(name := draft_name())}")
        # Whatever goes wrong here, the client can try for itself, and then report it.
        with contextlib.suppress(Exception):
            if storage.is_remote(self.folder):
                filesystem.pipe_file(path, content)
            else:
                with Path(path).open("xb") as stream:  # This never brings back a folder that was deleted.
                    stream.write(content)
                    stream.flush()
                    if self.durable:
                        os.fsync(stream.fileno())
            if _exists(f"{self.folder}/{self.marker}"):
                return name
        with contextlib.suppress(Exception):
            filesystem.rm_file(path)
        return None


@functools.lru_cache(maxsize=64)
def _probe(marker: str) -> concurrent.futures.Future[bool]:
    probe = CLIENT_THREADS.submit(lambda: retry_blocking(lambda: _exists(marker), storage.is_transient))
    concurrent.futures.wait([probe], PROBE_SECONDS)
    return probe


def _exists(location: str) -> bool:
    filesystem, path = storage.resolve(location)
    with contextlib.suppress(FileNotFoundError):  # fsspec's own `exists` takes any failure for a no.
        return bool(filesystem.info(path))
    return False
