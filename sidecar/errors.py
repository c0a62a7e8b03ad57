"""The errors that callers catch."""

import difflib
import importlib.util
from collections.abc import Iterable


class SidecarError(Exception):
    """The base of all of sidecar's errors."""

    field: str | None = None  # the argument at fault, where one is known by name


class ConfigError(SidecarError, ValueError):
    """An engine cannot be made from these arguments or this checkpoint."""


class RequestError(SidecarError, ValueError):
    """A call cannot be served. Other calls are not affected."""


class WeightUpdateError(SidecarError, ValueError):
    """A weight update was refused or broke off. The message says whether weights changed."""


class EngineStateError(SidecarError, RuntimeError):
    """The engine cannot do this now: it is busy, released, short of memory or shut down."""


class InternalError(EngineStateError):
    """A server or its worker met an error that it did not expect."""


class StepFault(InternalError):
    """A step raised, which failed every waiting call."""


class Unavailable(EngineStateError):
    """A server cannot take a call: its queue is full, it is stopping, or its worker is dead."""


class RankLost(StepFault):
    """A rank has failed, so the engine will never serve again."""


class WeightsIncomplete(WeightUpdateError):
    """An update broke off after its first write."""


class NotFlushed(EngineStateError):
    """A server has kept its cache, as requests are unfinished."""


# What sidecar itself acts on. To callers, each is just its base.
SPECIAL_CASES = (RankLost, WeightsIncomplete, NotFlushed)


def describe_error(problem: BaseException) -> tuple[str, str]:
    """Its kind and its message, which can be sent as UTF-8."""
    return type(problem).__name__, str(problem).encode(errors="replace").decode()


def error_named(kind: str, message: str) -> SidecarError:
    """The error that another process has described."""
    kinds = (ConfigError, RequestError, WeightUpdateError, EngineStateError, StepFault, Unavailable)
    by_name = {each.__name__: each for each in (*kinds, *SPECIAL_CASES)}
    return by_name.get(kind, InternalError)(message)


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise ConfigError(how_to_install(extra, *missing))


def how_to_install(extra: str, *modules: str) -> str:
    return f"{', '.join(modules)} must be installed: in sidecar's folder, pip install '.[{extra}]'"


def suggest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, if any is near."""
    nearest = difflib.get_close_matches(str(name)[:100], list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def name_some(names: Iterable[str], most: int = 8) -> str:
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
