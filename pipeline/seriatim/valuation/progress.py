"""A progress bar on standard error, with cells per second and the time left."""

import sys
from typing import Any

from tqdm import tqdm


def progress_bar(cells: int, already: int, shown: bool) -> "tqdm[Any]":
    watched = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        total=cells,
        initial=already,
        unit=" cells",
        unit_scale=True,
        smoothing=0,
        miniters=0,
        mininterval=0.2 if watched else 10,  # a log file needs few updates
        bar_format=(
            "Projecting {percentage:3.0f}% |{bar:24}| {rate_noinv_fmt}, {remaining} left, {elapsed} so far"
        ),
        disable=not shown or cells == already,
    )
