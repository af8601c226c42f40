"""What a kernel does with the amounts that it works out. The loops and the formulas are the same for each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sink:
    arrays: str
    """The types of `by_period` and `tally`."""
    each_period: tuple[str, ...]
    each_amount: tuple[str, ...]


TOTALS = Sink(
    "i8[:, ::1], i8[::1]",
    ("tally[{period}] += {rows}",),
    (
        "at = {period} * 2 * {lanes} + lane",
        "{add}(by_period, at, at + {lanes}, {amount})",
        "flag_if_inexact(flags, unit * {width}, {amount})",
    ),
)
"""Exact totals over rows, and a count of the amounts in each."""

WEIGHTED = Sink(
    "f8[:, ::1], f8[:, :, ::1]",
    (),
    (
        "at = (unit * tally.shape[1] + {total}) * {width}",
        "store(tally, at, add(load_like(tally, at, {amount}), multiply({weight}, {amount})))",
    ),
)
"""For each row and lane of a vector, a weighted sum over months and scenarios."""

TRACED = Sink("f8[:, ::1], i8[::1]", (), ("by_period[{period}, 0] = {amount}",))
"""The amounts themselves, of one row on one scenario."""
