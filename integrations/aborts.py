"""Keeps aborted samples from a trainer, which would take them for finished ones."""

from typing import Any

from sidecar.errors import EngineStateError

ATTEMPTS = 3


class AbortRetrier:
    """Wraps an engine, so that `generate` repeats a call in which a sample was aborted.

    The whole call is repeated: drawing only the aborted samples again would favour short ones.
    """

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        # Ranks that gather their prompts call together, and each sees only its own aborts.
        self._attempts = 1 if engine.get_server_info()["gather_prompts"] else ATTEMPTS

    def generate(self, *arguments: Any, **options: Any) -> Any:
        if options.get("stream"):  # what it has yielded cannot be taken back
            return self._engine.generate(*arguments, **options)
        for _ in range(self._attempts):
            result = self._engine.generate(*arguments, **options)
            if not (cause := why_aborted(result if isinstance(result, list) else [result])):
                return result
        raise still_aborted(cause)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)


def why_aborted(replies: list[Any]) -> str | None:
    endings = (reply["meta_info"]["finish_reason"] for reply in replies)
    return next((each["message"] for each in endings if each["type"] == "abort"), None)


def still_aborted(cause: str | None) -> EngineStateError:
    return EngineStateError(f"a sample was aborted at each attempt, so none is trained on: {cause}")
