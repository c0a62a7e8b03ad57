"""Hands out the states of recurrent layers, and caches them in the radix tree.

A state always stands at the end of a page: after n tokens, that of page (n - 1) // PAGE_SIZE. Its
slot also holds the layer's last inputs, from which each step replays the tokens since. So any
request's slot is a snapshot for the tree, and a rejected draft leaves nothing to undo.
"""

from collections import OrderedDict

import numpy as np

from sidecar.config import PAGE_SIZE
from sidecar.kv_cache.page_pool import Count, KeyOf, PagePool

SCRATCH_STATE = 0  # that of a graph's padding; it is never handed out


def pages_in_state(num_computed: Count) -> Count:
    return (num_computed - 1) // PAGE_SIZE


class StatePool(PagePool):
    """A pool whose cached pages are hits only up to one that has a snapshot.

    Each running request has a state slot. The other slots hold snapshots, least recently used
    first, so there must be more of them than request slots.
    """

    def __init__(self, num_pages: int, num_states: int, num_req_slots: int) -> None:
        super().__init__(num_pages)
        self._free_states = list(range(num_states, SCRATCH_STATE, -1))
        self._snapshots: OrderedDict[int, int] = OrderedDict()  # by the page that each ends with
        # By request slot: its state slot, the tokens that it found cached, and its branch.
        self._slots, self._starts, self._branches = np.zeros((3, num_req_slots), np.int64)
        self._loads: list[tuple[int, int]] = []
        self._saves: dict[int, int] = {}  # sources by their targets

    def num_hits(self, cached: list[int]) -> int:
        return next((n for n in range(len(cached), 0, -1) if cached[n - 1] in self._snapshots), 0)

    def start(self, req_slots: list[int], hits: list[int], num_matched: int) -> None:
        """Give a group its slots. The first computes the prompt, from the snapshot behind `hits`.

        If more pages matched, prompts branch there, and the next one should find a snapshot.
        """
        source = self._snapshots[hits[-1]] if hits else None
        if hits:
            self._snapshots.move_to_end(hits[-1])
        self._slots[req_slots] = [self._take_state() for _ in req_slots]
        self._starts[req_slots] = len(hits) * PAGE_SIZE
        self._branches[req_slots] = num_matched if num_matched > len(hits) else 0
        if source:
            self._loads.append((source, self._slots[req_slots[0]]))

    def reach(self, req_slot: int, start: int, end: int) -> int:
        """Where a chunk must end, so that its state does not pass the request's branch."""
        branch = int(self._branches[req_slot]) * PAGE_SIZE
        return min(end, branch + PAGE_SIZE) if branch and start <= branch else end

    def after_chunk(self, req_slots: list[int], key_of: KeyOf | None, end: int, last: int) -> None:
        """Have the step keep a snapshot at a branch or a prompt's end, and serve the siblings."""
        source, *siblings = self._slots[req_slots].tolist()
        count, is_last = pages_in_state(end), end == last
        if is_last:
            self._saves |= dict.fromkeys(siblings, source)
        if key_of and count and (is_last or count == self._branches[req_slots[0]]):
            path = self.match(key_of, count * PAGE_SIZE)
            if len(path) == count and path[-1] not in self._snapshots:
                self._snapshots[path[-1]] = target = self._take_state()
                self._saves[target] = source

    def stop(self, req_slot: int, cached: list[int], num_computed: int) -> None:
        """A request leaves these pages in the tree. Its slot becomes a snapshot, if it can."""
        count, slot = pages_in_state(num_computed), int(self._slots[req_slot])
        has_run = num_computed > self._starts[req_slot]
        if has_run and 0 < count <= len(cached) and cached[count - 1] not in self._snapshots:
            self._snapshots[cached[count - 1]] = slot
        else:
            self._free_states.append(slot)

    def rows(self, req_slots: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """A batch's `state_rows`."""
        pages = np.maximum(starts - 1, self._starts[req_slots]) // PAGE_SIZE
        return np.column_stack([self._slots[req_slots], pages, starts, counts])

    def take_copies(self) -> tuple[np.ndarray, np.ndarray]:
        """Those before a step and those after it, each as sources and targets."""
        copies = self._loads, [(source, target) for target, source in self._saves.items()]
        self._loads, self._saves = [], {}
        before, after = (np.array(each, np.int64).reshape(-1, 2).T for each in copies)
        return before, after

    def forget(self) -> None:
        super().forget()
        self._free_states += self._snapshots.values()
        self._snapshots.clear()

    def _take_state(self) -> int:
        return self._free_states.pop() if self._free_states else self._snapshots.popitem(False)[1]

    def _evict(self) -> int:
        if (page := super()._evict()) in self._snapshots:
            self._free_states.append(self._snapshots.pop(page))
        return page
