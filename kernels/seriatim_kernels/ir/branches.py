"""Control flow while an event is recorded: every path through its `if`s is run, and the results are joined.

A path may end in an exception that Python would raise too. That becomes a `Failure`, with the condition under
which it happens. Something that the tracer cannot record at all raises a `Refusal`, which ends the recording.
"""

import dis
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import NamedTuple, NoReturn, TypeVar

from seriatim_kernels.ir.graph import Graph
from seriatim_kernels.ir.operations import Family

Result = TypeVar("Result")
Nodes = dict[str, int]

MOST_CONDITIONS = 200

BUILT_IN_PACKAGE = "seriatim_kernels.products."
_TRACER = ("seriatim_kernels.ir.", "seriatim_kernels.dsl.")
_OURS = ("seriatim", "seriatim_kernels")
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))

_DUE_TO_VALUES = (ArithmeticError, ValueError, LookupError, StopIteration, UnboundLocalError, SystemExit)
"""These exceptions matter only if a row takes their path. Any other is a mistake, such as a typo."""

_exploring: ContextVar["Branches | None"] = ContextVar("exploring", default=None)


class Place(NamedTuple):
    file: str
    line: int

    def quoted(self, whole_path: bool = True) -> str:
        file = self.file if whole_path else Path(self.file).name
        return f"\n  {file}, line {self.line}\n    {linecache.getline(self.file, self.line).strip()}".rstrip()


class Failure(NamedTuple):
    message: str
    place: Place | None

    @classmethod
    def of(cls, error: BaseException, place: Place | None = None) -> "Failure":
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
        return cls(message, place or _place_among(traceback.walk_tb(error.__traceback__)))


class Outcome(NamedTuple):
    """The node of each quantity, unless the event always fails, and of each failure's condition."""

    state: Nodes | None
    failures: dict[Failure, int]


class Refusal(TypeError):
    """The event does something that cannot be recorded. Catching this does not get the event accepted."""

    def __init__(self, message: str, place: Place | None = None) -> None:
        super().__init__(message)
        self.place = place or current_place()
        if branches := _exploring.get():
            branches.refusal = branches.refusal or self


class TooManyPaths(Refusal):
    def __init__(self) -> None:
        super().__init__(
            "there are too many ways through this event; loop only a fixed number of times, define it as a "
            "function in a file or a notebook, and let its `if`s choose numbers rather than lists or text"
        )


class AllFailed(Exception):
    """Every path through a step has ended in a failure, and each of those has been recorded."""


class Branches:
    """An explorer that runs an event once for each path, by choosing the answer to each condition."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.refusal: Refusal | None = None
        self.text_at: Place | None = None  # The current path first turned a tracer into text here.
        self.may_hold_nan = False  # NumPy's functions set this, since they give NaN where `math` raises.
        self.flags: set[int] = set()  # These nodes read inputs that are true or false.
        self._decided: dict[int, bool] = {}
        self._failures: dict[Failure, int] = {}
        self._paths_left = 0

    def decide(self, condition: int) -> bool:
        """Return the condition's value on this path. One that is met for the first time is taken as true."""
        if (constant := self.graph.nodes[condition].constant) is not None:
            return bool(constant)
        if self._paths_left < 0 or len(self._decided) > MOST_CONDITIONS:
            raise TooManyPaths
        known = self.known(condition)
        return self._decided.setdefault(condition, True) if known is None else known

    def known(self, condition: int) -> bool | None:
        """Return the condition's value, if it follows from the decisions on this path."""
        if condition in self._decided:
            return self._decided[condition]
        implied = (each for decision in self._decided.items() for each in self.implications(*decision))
        return next((holds for node, holds in implied if node == condition), None)

    def implications(self, condition: int, holds: bool) -> Iterator[tuple[int, bool]]:
        """Yield a condition's value and those that follow from it, as both parts do of a true `and`."""
        yield condition, holds
        nodes = self.graph.nodes
        if nodes[condition].family is Family.BRANCH:
            test, if_true, if_false = nodes[condition].operands
            for side, other, taken in ((if_true, if_false, True), (if_false, if_true, False)):
                value = taken if side == test else nodes[side].constant
                if value is not None and bool(value) != holds:
                    yield from self.implications(test, not taken)
                    yield from self.implications(other, holds)

    def in_users_code(self) -> bool:
        """Return whether a user's code is running. Built-in events stay defined, and need no checks."""
        return not all(map(is_built_in, _event_frames()[:1]))

    def fail_if(self, condition: int, error: Exception, catchable: bool = True) -> None:
        """Act as if the event had `if condition: raise error` here.

        That is another path through the event only if a `try` or a `with` might catch the error.
        """
        if catchable and may_be_caught():
            if self.decide(condition):
                raise error
        else:
            self._fail(Failure.of(error, current_place()), condition)

    def explore(self, event: Callable[[], Nodes], most_paths: int) -> Outcome:
        """Return what the event leaves on every path. A quantity that only some paths set is left unset."""
        self._paths_left, self.refusal, self._failures = most_paths - 1, None, {}
        token = _exploring.set(self)
        try:
            return Outcome(self.each_path(lambda: self._run(event), self._joined), self._failures)
        finally:
            _exploring.reset(token)

    def each_path(self, run: Callable[[], Result], join: Callable[[int, Result, Result], Result]) -> Result:
        """Run part of an event once for each path through it, and join the results on their conditions."""

        def explore_from(given: Mapping[int, bool]) -> tuple[Result, dict[Failure, int]]:
            decided = self._decided = dict(given)
            failures = self._failures = dict[Failure, int]()
            result = run()
            while len(decided) > len(given):
                condition, _ = decided.popitem()
                self._paths_left -= 1
                otherwise, others = explore_from(decided | {condition: False})
                result, never = join(condition, result, otherwise), self.graph.constant(0)
                failures = {
                    each: self.graph.choose(condition, failures.get(each, never), others.get(each, never))
                    for each in failures | others
                }
            return result, failures

        outside = self._decided, self._failures
        try:
            result, failures = explore_from(self._decided)
        finally:
            self._decided, self._failures = outside
        for failure, condition in failures.items():
            self._fail(failure, condition)
        return result

    def _run(self, event: Callable[[], Nodes]) -> Nodes | None:
        self.text_at, state = None, None
        try:
            state = event()
        except (Exception, SystemExit) as error:
            self.end_in(error)
        if self.refusal or self.text_at:
            self._refuse()
        return state

    def end_in(self, error: BaseException) -> None:
        """Record that this path ends in an exception, or raise it again if it is a mistake in the event."""
        # A step reads its function's variables as free ones, so it gives NameError for one that is not set.
        is_unset = isinstance(error, NameError) and "free variable" in str(error)
        if _is_raised_explicitly(error):
            self.text_at = None
        elif not (
            self.refusal or self.text_at or is_unset or isinstance(error, (AllFailed, *_DUE_TO_VALUES))
        ):
            raise error
        if self.text_at:
            self._refuse()
        if not isinstance(error, AllFailed):
            self._fail(Failure.of(error), self.graph.constant(1))

    def _refuse(self) -> NoReturn:
        raise self.refusal or Refusal(
            "this value differs by policy, month or scenario, so it cannot be turned into text; "
            "compare the number itself, or use look_up(x, keys, values)",
            self.text_at,
        )

    def _fail(self, failure: Failure, condition: int) -> None:
        earlier = self._failures.get(failure, condition)
        either = condition if earlier == condition else self.graph.add("larger", earlier, condition)
        self._failures[failure] = either

    def _joined(self, condition: int, one: Nodes | None, other: Nodes | None) -> Nodes | None:
        if not (one and other):
            return one or other
        return {name: self.graph.choose(condition, one[name], other[name]) for name in one if name in other}


def may_be_caught() -> bool:
    """Return whether a `try` or a `with` in the running event might catch an exception."""
    return any(frame.f_code.co_exceptiontable for frame in _event_frames())


def exploring() -> Branches:
    branches = _exploring.get()
    assert branches, "No event is being recorded."
    return branches


def current_place() -> Place | None:
    return _place_among((frame, frame.f_lineno) for frame in reversed(_event_frames()))


def note_text() -> None:
    """Note that a tracer became text, which is harmless only in the message of an exception."""
    if (branches := _exploring.get()) and not branches.text_at:
        branches.text_at = current_place()


def _event_frames() -> list[FrameType]:
    """Return the frames of the running event and of what it has called, innermost first."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = takewhile(lambda frame: frame.f_code is not Branches._run.__code__, stack)
    return [frame for frame in inside if not _is_tracer(frame)]


def _is_tracer(frame: FrameType) -> bool:
    return is_tracer_module(frame.f_globals)


def is_tracer_module(names: Mapping[str, object]) -> bool:
    return str(names.get("__name__")).startswith(_TRACER)


def is_built_in(code: object) -> bool:
    """Return whether a function or a frame belongs to the built-in products."""
    names = code.f_globals if isinstance(code, FrameType) else getattr(code, "__globals__", {})
    return str(names.get("__name__")).startswith(BUILT_IN_PACKAGE)


def is_library(module: str) -> bool:
    """Return whether a module is part of Python, Seriatim or an installed package."""
    package = module.partition(".")[0]
    if file := getattr(sys.modules.get(package), "__file__", None):
        return package != "__main__" and (file.startswith(_INSTALLED) or package in _OURS)
    return package in sys.stdlib_module_names


def _place_among(frames: Iterable[tuple[FrameType, int]]) -> Place | None:
    """Return the innermost line that the user wrote, of frames that are given outermost first."""
    outside = [(frame, line) for frame, line in frames if not _is_tracer(frame)]
    own = [(frame, line) for frame, line in outside if not is_library(str(frame.f_globals.get("__name__")))]
    return next((Place(frame.f_code.co_filename, line) for frame, line in reversed(own or outside)), None)


def _is_raised_explicitly(error: BaseException) -> bool:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or _is_tracer(last.tb_frame):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
