"""Settings that libraries take only from environment variables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def variable_set_to(name: str, value: str | None) -> Iterator[None]:
    """Keep the scope to the one call that reads it: the whole process sees the change."""
    before = os.environ.get(name)
    _assign(name, value)
    try:
        yield
    finally:
        _assign(name, before)


def _assign(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
