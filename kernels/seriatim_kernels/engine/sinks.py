"""What a kernel does with the amounts that it works out. The loops and the formulas are the same for each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sink:
    arrays: str
    """The types of `by_period` and `tally`."""
    each_period: tuple[str, ...]
    each_lane: str
    each_row: tuple[str, ...] = ()


TOTALS = Sink(
    "i8[:, ::1], i8[::1]",
    ("tally[period] += 1",),
    "seen |= add_exactly(by_period, period, lane, {lanes}, {amount})",
)
"""Exact totals over rows, and a count of the amounts in each."""

WEIGHTED = Sink(
    "f8[:, ::1], f8[:, ::1]",
    (),
    "by_period[{total}, lane] += by_period[period, lane] * {amount}",
    ("tally[row, {total}] = by_period[{total}].sum()", "by_period[{total}] = 0.0"),
)
"""For each row, a weighted sum over months and scenarios. The first rows of the weights gather the lanes."""

TRACED = Sink("f8[:, ::1], i8[::1]", (), "by_period[period, lane] = {amount}")
"""The amounts themselves, of one row."""
