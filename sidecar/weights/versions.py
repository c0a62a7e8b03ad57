"""Which tensors the latest updates have covered, and which version that makes."""

from collections.abc import Iterable, Mapping, Sequence

from sidecar.errors import name_some


class VersionTracker:
    """The updates between two forward passes are a round, which raises the version once."""

    def __init__(self, parts: Sequence[str], aliases: Mapping[str, str]) -> None:
        self.version = "default"
        self.is_open = False
        self.partners = {**aliases, **{name: alias for alias, name in aliases.items()}}
        self.unpaired: set[str] = set()  # tied names whose other name may still come
        self._parts = parts
        self._written: set[str] = set()
        self._need_the_rest: set[str] = set()  # the parts last sent without partial=True
        self._is_labelled = False
        self._number = 0

    @property
    def is_whole(self) -> bool:
        return len(self._written) == len(self._parts)

    def record(self, name: str, parts: Sequence[str]) -> None:
        if not self.is_open:
            self.is_open = True
            self._raise_version()
        self._written.update(parts)
        self._need_the_rest.update(parts)
        if name in self.partners:
            self.unpaired.add(name)
            if self.partners[name] in self.unpaired:
                self.unpaired -= {name, self.partners[name]}

    def record_adapter(self) -> None:
        """Replacing an adapter changes what replies are sampled from, and leaves nothing out."""
        self.record("", ())

    def start_over(self) -> None:
        """A second sync before any forward pass must cover all tensors by itself."""
        if self._is_labelled:
            self._raise_version()
        self._written, self.unpaired, self._need_the_rest = set(), set(), set()

    def label(self, version: str) -> None:
        self.version, self._is_labelled = version, True
        if version.isdecimal() and len(version) < 20:  # so that no later round gets this number
            self._number = max(self._number, int(version))

    def mark_as_partial(self, parts: Iterable[str]) -> None:
        self._need_the_rest.difference_update(parts)

    def left_out(self) -> list[str]:
        """Nothing generates while there are any."""
        if not self._need_the_rest or self.is_whole:
            return []
        return [part for part in self._parts if part not in self._written]

    def describe(self, left_out: Sequence[str]) -> str:
        return f"left out {len(left_out)} of {len(self._parts)} tensors: {name_some(left_out)}"

    def close(self) -> None:
        self.is_open = self._is_labelled = False
        self.start_over()

    def begin_anew(self) -> None:
        """End the round. If it left tensors out, the next one must be whole or say it is not."""
        unfinished = self._need_the_rest if self.left_out() else set()
        self.close()
        self._need_the_rest = unfinished

    def _raise_version(self) -> None:
        self._number += 1
        self.version, self._is_labelled = str(self._number), False
