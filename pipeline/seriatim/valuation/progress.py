"""A progress bar on standard error, with cells per second and the time left."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(cells: int, already: int, shown: bool) -> "tqdm[Any]":
    return tqdm(
        total=cells,
        initial=already,
        unit=" cells",
        unit_scale=True,
        smoothing=0,
        miniters=0,
        mininterval=0.2,
        bar_format=(
            "Projecting {percentage:3.0f}% |{bar:24}| {rate_noinv_fmt}, {remaining} left, {elapsed} so far"
        ),
        disable=not shown or cells == already or not _is_watched(),
    )


def _is_watched() -> bool:
    """A bar is for a terminal or a notebook. It would only clutter a file, whose disk may also be full."""
    if sys.stderr is None or getattr(sys.stderr, "closed", False):
        return False
    return "ipykernel" in sys.modules or sys.stderr.isatty()
