"""Refusals that name the field of OpenAI's API which is at fault."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from sidecar.errors import RequestError


def refusal(field: str, reason: str) -> RequestError:
    return RequestError(f"bad field {field}: {reason}", field)


@contextmanager
def naming_fields(renamed: Mapping[str, str]) -> Iterator[None]:
    """`renamed` maps the engine's arguments to the fields that they were made from."""
    try:
        yield
    except RequestError as problem:
        if problem.field is None or problem.field not in renamed:
            raise
        raise refusal(renamed[problem.field], str(problem)) from None
