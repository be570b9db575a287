"""Structured logs: readable lines on a terminal, JSON lines elsewhere."""

import logging
import sys

import structlog


def start_logging() -> None:
    shared = [structlog.stdlib.add_log_level, structlog.processors.TimeStamper(fmt="iso")]
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=lambda *_: logging.getLogger("treadle"),
        cache_logger_on_first_use=True,
    )
    # Plain tracebacks: rich ones print local variables, and so prompts.
    renderer = (
        structlog.dev.ConsoleRenderer(sort_keys=False)
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=shared,
            processors=[
                structlog.stdlib.ProcessorFormatter.remove_processors_meta,
                structlog.processors.format_exc_info,
                renderer,
            ],
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("treadle").setLevel(logging.INFO)
