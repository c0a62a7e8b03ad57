"""Refusals that name the field of OpenAI's API which is at fault."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import msgspec

from sidecar.errors import RequestError


def refusal(field: str, reason: str) -> RequestError:
    problem = RequestError(f"bad field {field}: {reason}")
    problem.field = field
    return problem


@contextmanager
def naming_fields(body: msgspec.Struct, renamed: Mapping[str, str]) -> Iterator[None]:
    """`renamed` maps words in the engine's refusals to the fields that they are about."""
    try:
        yield
    except RequestError as problem:
        known = {name: name for name in body.__struct_fields__ if name != "model"} | dict(renamed)
        words = [problem.field] if problem.field else re.findall(r"\w+", str(problem))
        field = next((known[word] for word in words if word in known), None)
        if field in (None, problem.field):
            raise
        raise refusal(str(field), str(problem)) from None
