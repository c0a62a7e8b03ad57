"""A sampler's place in its dataset, and the form in which a checkpoint keeps it."""

import zlib
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Annotated, Any

import msgspec

from sidecar.errors import ConfigError

_STATE_VERSION = 1

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _Saved(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    num_rows: _Count  # that were read
    checksum: int  # of their prompts, in order
    pending: list[_Count]  # those of them that were neither yielded nor dropped


class RowReader:
    """Numbers the rows. It saves no row: a load reads them again, and checks that they agree."""

    def __init__(self, rows: Iterable[Any]) -> None:
        if isinstance(rows, str | bytes | Mapping) or not (
            isinstance(rows, Iterable) or hasattr(rows, "__getitem__")
        ):
            raise ConfigError(f"rows must be a dataset, a list or an iterator, not {rows!r:.60}")
        if hasattr(rows, "itertuples"):  # iterating it gives the names of its columns
            raise ConfigError('rows must not be a DataFrame; pass its to_dict("records")')
        self._rows = iter(rows)
        self.num_read = self._checksum = 0

    def read(self, count: int) -> Iterable[tuple[int, Any]]:
        """Up to `count` more rows, each with its index."""
        for row in islice(self._rows, count):
            self._checksum = zlib.crc32(_contents(row), self._checksum)
            self.num_read += 1
            yield self.num_read - 1, row

    def save(self, pending: Iterable[int]) -> dict[str, Any]:
        saved = _Saved(_STATE_VERSION, self.num_read, self._checksum, sorted(pending))
        return msgspec.structs.asdict(saved)

    def load(self, state: Mapping[str, Any]) -> dict[int, Any]:
        """Read up to the saved place, and return the pending rows by their index."""
        saved = _parsed(state)
        wanted = {*saved.pending}
        pending = {index: row for index, row in self.read(saved.num_rows) if index in wanted}
        if (self.num_read, self._checksum) != (saved.num_rows, saved.checksum):
            raise ConfigError(
                f"the first {saved.num_rows} rows are not those that the state was saved with, so "
                "some would be lost and others repeated; give the same rows in the same order"
            )
        return pending


def _parsed(state: Any) -> _Saved:
    if isinstance(state, Mapping) and state.get("version", _STATE_VERSION) != _STATE_VERSION:
        raise ConfigError(
            f"the state has version {state['version']!r:.20}, and this release reads version "
            f"{_STATE_VERSION}"
        )
    try:
        saved = msgspec.convert(state, _Saved)
    except msgspec.ValidationError as problem:
        raise ConfigError(f"this is not a sampler's state: {problem}") from None
    if max(saved.pending, default=-1) >= saved.num_rows:
        raise ConfigError("this is not a sampler's state: it has a pending row that was never read")
    return saved


def _contents(row: Any) -> bytes:
    """What tells a row from others, and is the same in the next process."""
    prompt = row.get("prompt", row) if isinstance(row, Mapping) else row
    try:
        return msgspec.json.encode(prompt, enc_hook=_plain, order="deterministic")
    except (TypeError, ValueError, RecursionError):  # such as a dict whose keys are not strings
        return type(prompt).__name__.encode()


def _plain(value: Any) -> Any:
    return value.tolist() if getattr(value, "ndim", 2) < 2 else type(value).__name__
