"""The errors that callers catch, and the form in which one crosses to another process."""

import difflib
import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import msgspec


class SidecarError(Exception):
    """The base of all of sidecar's errors. Code acts on its kind and fields, never on its text."""

    def __init__(
        self,
        reason: str,
        field: str | None = None,
        prompt: int | None = None,
        aftermath: str | None = None,
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.field = field  # the argument at fault
        self.prompt = prompt  # the place in its batch of the prompt at fault
        self.aftermath = aftermath  # what has become of the weights

    def __str__(self) -> str:
        text = self.reason if self.prompt is None else f"prompt {self.prompt}: {self.reason}"
        return f"{text}. {self.aftermath}" if self.aftermath else text


class ConfigError(SidecarError, ValueError):
    """An engine cannot be made from these arguments or this checkpoint."""


class NotPageable(ConfigError):
    """A model's layers cannot use the engine's pages. It may still run unpaged."""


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


class NotShared(WeightUpdateError):
    """A tensor cannot travel through CUDA IPC."""


# What sidecar itself acts on. To callers, each is just its base.
SPECIAL_CASES = (NotPageable, RankLost, WeightsIncomplete, NotFlushed, NotShared)
_KINDS = (ConfigError, RequestError, WeightUpdateError, EngineStateError, StepFault, Unavailable)


class ErrorInfo(msgspec.Struct):
    """An error as data: the name of its class, and its fields."""

    kind: str
    reason: str
    field: str | None = None
    prompt: int | None = None
    aftermath: str | None = None

    @classmethod
    def of(cls, problem: BaseException) -> "ErrorInfo":
        if not isinstance(problem, SidecarError):
            problem = InternalError(f"{type(problem).__name__}: {problem}")
        reason, field = _as_utf8(problem.reason), problem.field and _as_utf8(problem.field)
        return cls(type(problem).__name__, reason, field, problem.prompt, problem.aftermath)

    def error(self) -> SidecarError:
        kind = {each.__name__: each for each in _KINDS + SPECIAL_CASES}.get(self.kind)
        return (kind or InternalError)(self.reason, self.field, self.prompt, self.aftermath)


def _as_utf8(text: str) -> str:
    return text.encode(errors="replace").decode()


@contextmanager
def blaming(field: str, prompt: int | None = None) -> Iterator[None]:
    """A refusal in the scope is about this argument and prompt, unless it names its own."""
    try:
        yield
    except RequestError as problem:
        problem.field = problem.field or field
        problem.prompt = prompt if problem.prompt is None else problem.prompt
        raise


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
