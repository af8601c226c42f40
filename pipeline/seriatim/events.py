"""Structured events, sent to the standard `seriatim` logger: silent below warnings unless asked for."""

import logging
import sys
from typing import Literal

import structlog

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
    """Write every event to standard error, one a line."""
    renderer = (
        structlog.processors.JSONRenderer()
        if style == "json"
        else structlog.dev.ConsoleRenderer(colors=False)
    )
    details = [
        structlog.stdlib.ExtraAdder(),
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper("iso"),
    ]
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(processor=renderer, foreign_pre_chain=details))  # type: ignore[arg-type]
    logger = logging.getLogger("seriatim")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
