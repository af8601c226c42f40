"""Structured events. They go to the standard logger `seriatim`, which shows only warnings by default."""

import logging
import sys
import uuid
from typing import Literal

import structlog
from structlog.processors import JSONRenderer, TimeStamper
from structlog.stdlib import ExtraAdder, ProcessorFormatter, add_log_level

log: structlog.stdlib.BoundLogger = structlog.wrap_logger(
    logging.getLogger("seriatim"),
    processors=[
        structlog.stdlib.filter_by_level,
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.render_to_log_kwargs,
    ],
    wrapper_class=structlog.stdlib.BoundLogger,
)


def show_events(style: Literal["text", "json"] = "text") -> None:
    """Write every event to standard error, each on a line of its own.

    Args:
        style: `text` is for people to read, and `json` writes one JSON object on each line.

    Examples:
        >>> seriatim.show_events("json")  # doctest: +SKIP
    """
    renderer = JSONRenderer() if style == "json" else structlog.dev.ConsoleRenderer(colors=False)
    details = [ExtraAdder(), add_log_level, TimeStamper("iso")]
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(ProcessorFormatter(processor=renderer, foreign_pre_chain=details))  # type: ignore[arg-type]
    logger = logging.getLogger("seriatim")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def current_run_id() -> str:
    """Return the id that this context's events carry, or a new one if they carry none."""
    return str(structlog.contextvars.get_contextvars().get("run_id") or uuid.uuid4().hex[:8])
