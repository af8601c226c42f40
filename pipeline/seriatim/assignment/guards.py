"""The guards on each call to a service: a cap, a rate limit, a timeout, retries, a deadline and a breaker."""

import asyncio
import contextlib
import inspect
import math
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

from seriatim.assignment.facts import Refused, Unavailable
from seriatim.assignment.replies import MorePages
from seriatim.assignment.services import Throttled
from seriatim.assignment.settings import Settings
from seriatim.errors import RunError
from seriatim.runtime.concurrency import retrying, to_daemon_thread

BREAKER_FAILURES = 16  # a service is down once this many look-ups in a row have used up their tries
BREAKER_SECONDS = 5.0  # a service that is down gets one trial call this often
_TRANSIENT_ERRORS = (Unavailable, OSError)
# A bug in a source would fail every claim alike, and its author needs the traceback.
_BUGS = (TypeError, AttributeError, NameError, ImportError, AssertionError, NotImplementedError)

# These rates are in calls a second. A rate that has grown past the highest is no longer limited.
_LOWEST_RATE, _FIRST_RATE, _HIGHEST_RATE = 0.2, 5.0, 2000.0
_RATE_CUT = 0.75

Limiter = contextlib.AbstractAsyncContextManager[Any]


class Guard:
    """A guard makes the calls to one service.

    If it is `patient`, waiting for a turn does not count against the deadline while the service answers
    other calls. That suits a batch, but not a caller who is waiting for one claim.
    """

    def __init__(self, limiter: Limiter, settings: Settings, patient: bool) -> None:
        self._settings, self._patient = settings, patient
        self._pacer = Pacer(limiter, settings.deadline)
        self._threads = threading.Semaphore(settings.max_concurrency)
        self._failures_in_a_row, self._last_cause, self._next_trial = 0, "", 0.0
        self.calls = 0

    @property
    def is_down(self) -> bool:
        return self._failures_in_a_row >= BREAKER_FAILURES

    async def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Return the whole reply, or raise Refused with a cause that is safe to record."""
        reply = await self._call_page(partial(method, *arguments))
        while isinstance(reply, MorePages):
            reply = await self._call_page(reply.fetch)
        return reply

    async def _call_page(self, method: Callable[[], Any]) -> Any:
        try:
            async with asyncio.timeout(self._settings.deadline) as deadline:
                retry = retrying(*_TRANSIENT_ERRORS, first_wait=self._settings.retry_wait)
                reply: Any = await retry(self._attempt, method, deadline)
        except _TRANSIENT_ERRORS as error:
            self._failures_in_a_row += 1
            self._last_cause, self._next_trial = _safe_cause(error), time.monotonic() + BREAKER_SECONDS
            if deadline.expired() and math.isfinite(self._pacer.rate):
                self._last_cause = "timed out under its rate limit (HTTP 429)"
            raise Refused(self._last_cause) from None
        except _BUGS:
            raise
        except RunError as error:  # losing the scheduler is no service's fault
            error.add_note("What was recorded stands, and the same command carries on from there.")
            raise
        except Exception as error:
            raise Refused(_safe_cause(error)) from None
        self._failures_in_a_row = 0
        return reply

    async def _attempt(self, method: Callable[[], Any], deadline: asyncio.Timeout) -> Any:
        if self.is_down:
            if time.monotonic() < self._next_trial:
                raise Refused(self._last_cause)
            self._next_trial = time.monotonic() + BREAKER_SECONDS
        while True:
            # Being throttled is no failure of the service, so it does not use up a try.
            with contextlib.suppress(Throttled):
                async with (
                    self._pacer.turn(deadline if self._patient else None),
                    asyncio.timeout(self._settings.timeout),
                ):
                    self.calls += 1
                    if inspect.iscoroutinefunction(method):
                        return await method()
                    reply = await self._call_in_thread(method)
                    return await reply if inspect.isawaitable(reply) else reply

    async def _call_in_thread(self, method: Callable[[], Any]) -> Any:
        """Call a blocking method. A thread cannot be stopped, so one that hangs keeps one of `_threads`."""
        abandoned = threading.Event()

        def call() -> Any:
            with self._threads:
                return None if abandoned.is_set() else method()

        try:
            return await to_daemon_thread(call)
        finally:
            abandoned.set()


class Pacer:
    """A pacer admits calls in order of arrival, at a rate that it learns from the service.

    There is no limit until the first 429. Each 429 cuts the rate, and successes raise it: quickly to just
    under the rate that was refused, and cautiously from there. `Retry-After` pauses every call.
    """

    def __init__(self, limiter: Limiter, patience: float) -> None:
        self._limiter, self._patience = limiter, patience
        self.rate = self._refused_rate = math.inf
        self._queue = asyncio.Lock()
        self._waiting: set[asyncio.Timeout] = set()
        self._successes = deque[float](maxlen=int(_HIGHEST_RATE))
        self._streak = 0
        self._last_call = self._slowed_at = self._paused_until = -math.inf

    @contextlib.asynccontextmanager
    async def turn(self, deadline: asyncio.Timeout | None) -> AsyncIterator[None]:
        """Hold a place under the cap for one call. While it waits, each success renews its `deadline`."""
        while True:
            await self._wait(deadline)
            admitted = time.monotonic()
            async with self._limiter:
                if admitted < max(self._slowed_at, self._paused_until):  # that came while it waited here
                    continue
                try:
                    yield
                except Unavailable as error:
                    self._paused_until = max(self._paused_until, time.monotonic() + error.retry_after)
                    # The calls that were in flight together say only once that the rate is too high.
                    if isinstance(error, Throttled) and admitted > self._slowed_at:
                        self._slow_down()
                    raise
                self._speed_up()
                return

    async def _wait(self, deadline: asyncio.Timeout | None) -> None:
        deadlines = {deadline} if deadline else set()
        self._waiting |= deadlines
        try:
            async with self._queue:
                while (now := time.monotonic()) < (due := self._next_call()):
                    if self._paused_until - now > self._patience:
                        raise Refused("it asked for a pause longer than the deadline")
                    await asyncio.sleep(due - now)
                self._last_call = now
        finally:
            self._waiting -= deadlines

    def _next_call(self) -> float:
        return max(self._last_call + 1 / self.rate, self._paused_until)

    def _slow_down(self) -> None:
        if self._streak:
            self._refused_rate = self.rate
        self._slowed_at, self._streak = time.monotonic(), 0
        if math.isinf(self.rate):
            self.rate = max(sum(at > self._slowed_at - 1 for at in self._successes), _FIRST_RATE)
        self.rate = max(self.rate * _RATE_CUT, _LOWEST_RATE)

    def _speed_up(self) -> None:
        self._successes.append(time.monotonic())
        self._streak += 1
        self.rate *= 1.05 if self.rate < 0.85 * self._refused_rate else 1 + min(self._streak / 20_000, 0.05)
        if self.rate > _HIGHEST_RATE:
            self.rate = math.inf
        for deadline in self._waiting:
            if not deadline.expired():
                deadline.reschedule(asyncio.get_running_loop().time() + self._patience)


def _safe_cause(error: Exception) -> str:
    if isinstance(error, Refused | Unavailable):
        return str(error)
    # Another library's message may quote a URL or a password, so only its name is kept.
    return "timed out" if isinstance(error, TimeoutError) else type(error).__name__
