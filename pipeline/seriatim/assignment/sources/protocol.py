"""What a source of facts is, and how it says that it has failed."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar, runtime_checkable

from seriatim.assignment.claim import Claim

Method = TypeVar("Method", bound=Callable[..., Any])


@runtime_checkable
class FactSource(Protocol):
    """Four look-ups, each `async` or blocking. Each returns what the HTTP service of that name would.

    A source that is also an async context manager is entered for the length of a batch.
    """

    def skills(self) -> Any: ...

    def workload(self) -> Any: ...

    def licenses(self) -> Any: ...

    def conflicts(self, claim: Claim) -> Any: ...


class Refused(Exception):
    """A failure that trying again cannot mend. Its message goes on the ledger: keep secrets out of it."""


class Unavailable(Exception):
    """A failure that may pass. Its message goes on the ledger: keep secrets out of it."""

    def __init__(self, message: str = "unavailable", retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def in_memory(method: Method) -> Method:
    """Marks a look-up that calls nothing, and so needs no slot, timeout or thread. An override loses it."""
    method.in_memory = True  # type: ignore[attr-defined]
    return method
