"""One entry and its hash. This is format 1: every later release must compute the same bytes."""

import hashlib
import json
from datetime import UTC, datetime
from typing import NamedTuple

# `default` is for a cell that was edited into a blob: it must fail its hash, not crash the reader.
canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=repr).encode


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Head(NamedTuple):
    """The end of the chain. Kept somewhere else, it vouches for everything up to it."""

    entry: int = 0
    hash: str = "0" * 64


START = Head()


class Entry(NamedTuple):
    """One decision. `claim`, `conflicted` and `unscreened` are JSON; `actor` is set on a manual one."""

    entry: int
    recorded_at: str
    claim_id: str
    round: int
    adjuster_id: str | None
    queue: str | None
    previous_adjuster_id: str | None
    actor: str | None
    rationale: str
    claim: str
    conflicted: str
    unscreened: str
    snapshot: str | None
    hash: str = ""

    def hash_after(self, head: Head) -> str:
        return sha256(canonical([head.hash, *self[:-1]]))

    @property
    def head(self) -> Head:
        return Head(self.entry, self.hash)
