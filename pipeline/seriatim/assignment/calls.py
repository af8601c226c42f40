"""One look-up, made safely: under the cap, with a timeout, retries, a deadline and a circuit breaker."""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from seriatim.assignment.cap import Cap
from seriatim.assignment.facts import Fact
from seriatim.assignment.settings import Settings
from seriatim.assignment.sources.protocol import Refused, Unavailable
from seriatim.errors import RunError
from seriatim.runtime.concurrency import retrying

Reply = TypeVar("Reply", bound=Fact)

# After this many look-ups in a row have used up their tries, the service is taken to be down.
BREAKER = 16
TRANSIENT = (Unavailable, OSError)
# A fault in a source's code would fail every claim alike, and its author needs the traceback.
BUGS = (TypeError, AttributeError, NameError, ImportError, AssertionError, NotImplementedError)


class LookupFailed(Exception):
    """Names the service and the cause, in words that are safe to record."""


class Service(Generic[Reply]):
    def __init__(
        self, name: str, method: Callable[..., Any], reply: type[Reply], cap: Cap, settings: Settings
    ) -> None:
        self.name, self._method, self._reply, self._cap, self._settings = name, method, reply, cap, settings
        self._threads = threading.Semaphore(settings.max_concurrency)
        self._not_before = 0.0
        self._outages = 0
        self._last_outage = ""

    async def __call__(self, *arguments: Any) -> Reply:
        if getattr(self._method, "in_memory", False):
            return self._checked(self._method(*arguments))
        try:
            async with asyncio.timeout(self._settings.deadline):
                retry = retrying(*TRANSIENT, first_wait=self._settings.retry_wait)
                reply: Any = await retry(self._try, *arguments)
        except TRANSIENT as error:
            self._outages += 1
            self._last_outage = _cause(error)
            raise self.failed(self._last_outage) from None
        except (*BUGS, RunError):
            raise
        except Exception as error:
            raise self.failed(_cause(error)) from None
        self._outages = 0
        return self._checked(reply)

    def failed(self, cause: str) -> LookupFailed:
        return LookupFailed(f"{self.name}: {cause}")

    async def _try(self, *arguments: Any) -> Any:
        if self._outages >= BREAKER:
            raise Refused(self._last_outage)
        async with self._cap:
            # Retry-After speaks for the whole service, so every claim waits, not only the one it answered.
            while (pause := self._not_before - time.monotonic()) > 0:
                if pause > self._settings.deadline:
                    raise Refused("it asked for a pause longer than the deadline")
                await asyncio.sleep(pause)
            try:
                async with asyncio.timeout(self._settings.timeout):
                    if inspect.iscoroutinefunction(self._method):
                        return await self._method(*arguments)
                    reply = await self._in_thread(*arguments)
                    return await reply if inspect.isawaitable(reply) else reply
            except Unavailable as error:
                self._not_before = max(self._not_before, time.monotonic() + error.retry_after)
                raise

    def _in_thread(self, *arguments: Any) -> asyncio.Future[Any]:
        """A thread cannot be stopped. So one that hangs keeps its place, but does not hold up the exit."""
        outcome: Future[Any] = Future()

        def call() -> None:
            with self._threads:
                if outcome.set_running_or_notify_cancel():
                    try:
                        outcome.set_result(self._method(*arguments))
                    except Exception as error:
                        outcome.set_exception(error)

        threading.Thread(target=call, name=f"seriatim-{self.name}", daemon=True).start()
        return asyncio.wrap_future(outcome)

    def _checked(self, reply: Any) -> Reply:
        try:
            if isinstance(reply, bytes | str):
                return self._reply.model_validate_json(reply)
            return self._reply.model_validate(reply)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(str(part)[:40] for part in fault["loc"])
            cause = "not complete JSON" if fault["type"] == "json_invalid" else f"{where} {fault['msg']}"
            raise self.failed(f"bad reply ({cause.strip()})") from None


def _cause(error: Exception) -> str:
    if isinstance(error, Refused | Unavailable):
        return str(error)
    # Another library's message may quote a URL or a password, so only its name is kept.
    return "timed out" if isinstance(error, TimeoutError) else type(error).__name__
