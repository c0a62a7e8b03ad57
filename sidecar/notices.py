"""Warnings and log lines, without touching the process's own settings for either."""

import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_collected: ContextVar[list[str] | None] = ContextVar("sidecar_warnings", default=None)


def warn(message: str) -> None:
    """Warn from the line of the caller's program that called into the engine."""
    if (collected := _collected.get()) is not None:
        return collected.append(message)
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("sidecar.", "contextlib")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


@contextmanager
def collecting_warnings(collected: list[str]) -> Iterator[None]:
    """For a task or thread whose caller is in another process."""
    token = _collected.set(collected)
    try:
        yield
    finally:
        _collected.reset(token)


def engine_logger(level: str) -> logging.Logger:
    """A logger with a level of its own, whose records go to the handlers of "sidecar"."""
    logger = logging.Logger("sidecar", level.upper())
    logger.parent = logging.getLogger("sidecar")
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[sidecar] %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False
    return logger
