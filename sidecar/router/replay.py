"""Keeps a stream consistent when its samples start again on another replica."""

from typing import Any

from sidecar.errors import EngineStateError
from sidecar.router.batch import Row


class Replay:
    """Drops what a restarted sample repeats. With its seed, it should draw the same tokens."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[list[int], list[Any]]] = {}  # of the unfinished samples
        self._finished: set[int] = set()
        self._repeating: set[int] = set()

    def restart(self, rows: list[Row], is_incremental: bool, cause: str) -> list[Row]:
        """Those of `rows` that must be sent again."""
        begun = {sample for row in rows for sample in row.samples if sample in self._last}
        if begun and is_incremental:
            raise EngineStateError(f"an incremental stream cannot move to another replica: {cause}")
        self._repeating |= begun
        return [row for row in rows if not self.has_finished(row)]

    def has_finished(self, row: Row) -> bool:
        return self._finished.issuperset(row.samples)

    def is_new(self, sample: int, reply: dict[str, Any]) -> bool:
        """Whether the caller should see `reply`. It raises if that contradicts an earlier one."""
        if sample in self._finished:
            return False
        ids, meta_info = reply["output_ids"], reply["meta_info"]
        starts = [(each["version"], each["start"]) for each in meta_info["weight_versions"]]
        if sample in self._repeating:
            seen, seen_starts = self._last[sample]
            if len(ids) <= len(seen) and not meta_info["finish_reason"]:
                return False
            if (
                ids[: len(seen)] != seen
                or [each for each in starts if each[1] < len(seen)] != seen_starts
            ):
                raise EngineStateError(
                    f"the replica of {meta_info['id']} was lost, and another did not repeat the "
                    f"{len(seen)} tokens that the stream has yielded, from the same weights"
                )
            self._repeating.remove(sample)
        self._last[sample] = ids[:], [each for each in starts if each[1] < len(ids)]
        if meta_info["finish_reason"]:
            del self._last[sample]
            self._finished.add(sample)
        return True
