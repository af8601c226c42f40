"""Structured events. They go to the standard logger `seriatim`, which shows only warnings by default."""

import logging
import sys
import uuid
from contextvars import ContextVar
from typing import Literal

RUN_ID: ContextVar[str] = ContextVar("run_id", default="")


def log_event(event: str, level: int = logging.INFO, /, **fields: object) -> None:
    logging.getLogger("seriatim").log(level, event, extra={"run_id": RUN_ID.get(), **fields})


def show_events(style: Literal["text", "json"] = "text") -> None:
    """Write every event to standard error, each on a line of its own.

    Args:
        style: `text` is for people to read, and `json` writes one JSON object on each line.

    Examples:
        >>> seriatim.show_events("json")  # doctest: +SKIP
    """
    from structlog import dev, processors, stdlib  # it takes 50 ms to import

    renderer = processors.JSONRenderer() if style == "json" else dev.ConsoleRenderer(colors=False)
    details = [stdlib.ExtraAdder(), stdlib.add_log_level, processors.TimeStamper("iso")]
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=details))  # type: ignore[arg-type]
    logger = logging.getLogger("seriatim")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def current_run_id() -> str:
    """Return the id that this context's events carry, or a new one if they carry none."""
    return RUN_ID.get() or uuid.uuid4().hex[:8]
