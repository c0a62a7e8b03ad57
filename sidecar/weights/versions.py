"""Numbers the weight versions, and tracks which tensors the updates for one have covered."""

from collections.abc import Sequence

from sidecar.errors import name_some
from sidecar.weights.names import WeightNames


class VersionTracker:
    """Raises the version once a round, which is all updates between two forward passes.

    A sync is one pass over the model's tensors, in any number of calls. A round mostly has one.
    """

    def __init__(self, names: WeightNames) -> None:
        self.version, self._number, self._is_labelled = "default", 0, False
        self.is_open = False  # whether a round has begun
        self._names = names
        self._start_sync()

    def _start_sync(self) -> None:
        self.is_whole = False
        self.awaited: set[str] = set()  # the other names of tied tensors that have come under one
        self._written: set[str] = set()
        self._need_rest: set[str] = set()  # the parts last sent without partial=True

    def open(self) -> None:
        """Call this before anything changes that samples are drawn from."""
        if not self.is_open:
            self.is_open = True
            self._raise_version()

    def continues_sync(self, names: Sequence[str]) -> bool:
        """A call after a whole sync starts the next, unless it brings only `awaited` names."""
        return not self.is_whole or self.awaited.issuperset(names)

    def record(self, names: Sequence[str], is_partial: bool = False) -> None:
        """Note the tensors that one call has written."""
        if not self.continues_sync(names):
            if self._is_labelled:
                self._raise_version()
            self._start_sync()
        parts = {part for name in names for part in self._names.parts_of[name]}
        self._need_rest = self._need_rest - parts if is_partial else self._need_rest | parts
        self._written |= parts
        self.is_whole = len(self._written) == len(self._names.parts)
        for name in filter(self._names.tied_to.__contains__, names):
            if name not in self.awaited:
                self.awaited.add(self._names.tied_to[name])
            self.awaited.discard(name)

    def label(self, version: str) -> None:
        self.version, self._is_labelled = version, True
        if version.isdecimal() and len(version) < 20:  # so that no later round gets this number
            self._number = max(self._number, int(version))

    def left_out(self) -> list[str]:
        """The tensors that the sync still needs. Nothing generates while there are any."""
        if not self._need_rest or self.is_whole:
            return []
        return [part for part in self._names.parts if part not in self._written]

    def describe(self, missing: Sequence[str]) -> str:
        return f"left out {len(missing)} of {len(self._names.parts)} tensors: {name_some(missing)}"

    def close(self, keeps_gap: bool = False) -> None:
        """End the round. If it `keeps_gap` and left tensors out, the next one must be whole."""
        unfinished = self._need_rest if keeps_gap and self.left_out() else set()
        self.is_open = self._is_labelled = False
        self._start_sync()
        self._need_rest = unfinished

    def _raise_version(self) -> None:
        self._number += 1
        self.version, self._is_labelled = str(self._number), False
