"""The errors that callers catch."""

import difflib
from collections.abc import Iterable


class SidecarError(Exception):
    """The base of all of sidecar's errors."""


class ConfigError(SidecarError, ValueError):
    """An engine cannot be made from these arguments or this checkpoint."""


class RequestError(SidecarError, ValueError):
    """A call cannot be served. Other calls are not affected."""


class WeightUpdateError(SidecarError, ValueError):
    """A weight update was refused or broke off. The message says whether weights changed."""


class EngineStateError(SidecarError, RuntimeError):
    """The engine cannot do this now: it is busy, released, short of memory or shut down."""


class StepFault(EngineStateError):
    """A step raised, which failed every waiting call."""


class Unavailable(EngineStateError):
    """A server cannot take a call: its queue is full, it is stopping, or its worker is dead."""


def error_named(kind: str, message: str) -> SidecarError:
    """The error that another process has described."""
    kinds = (ConfigError, RequestError, WeightUpdateError, StepFault, Unavailable)
    return {each.__name__: each for each in kinds}.get(kind, EngineStateError)(message)


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, if any is near."""
    nearest = difflib.get_close_matches(str(name)[:100], list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def name_some(names: Iterable[str], most: int = 8) -> str:
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
