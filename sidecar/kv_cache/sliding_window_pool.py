"""Frees the sliding-window layers' part of each page that has left the window."""

from array import array

import numpy as np

from sidecar.config import PAGE_SIZE
from sidecar.kv_cache.layout import CacheLayout
from sidecar.kv_cache.page_pool import PagePool, pages_for


class SlidingWindowPool(PagePool):
    """A pool whose pages are made of blocks. A page's window blocks have holders of their own.

    Each request holds those of one span of its row in `table`. Those that nobody holds stay
    cached, and wait among the evictable pages under the negative of their page's number.
    """

    def __init__(
        self, num_pages: int, layout: CacheLayout, table: np.ndarray, longest_span: int = 0
    ) -> None:
        """A step must have room for `longest_span` tokens beyond a window."""
        super().__init__(layout.max_pages(num_pages))
        self.num_pages, self._layout, self._table = num_pages, layout, table
        self._full, self._sliding = layout.full_blocks, layout.window_blocks
        self._window_pages = pages_for(layout.window - 1) + 1 + pages_for(longest_span)
        self.blocks = np.zeros((len(self.holders), layout.num_blocks(1)), np.int32)  # 0 for none
        self._free_blocks = array("i", range(layout.num_blocks(num_pages), 0, -1))
        self._window_holders = np.zeros_like(self.holders)
        self._num_evictable_windows = 0
        self._firsts, self._ends = np.zeros((2, len(table)), np.int64)  # of each request's span
        self._moved: list[int] = []

    @property
    def num_available(self) -> int:
        return self._available_blocks() // (self._full + self._sliding)

    @property
    def longest_sequence(self) -> int:
        spare = self._layout.num_blocks(self.num_pages) - self._window_pages * self._sliding
        return max(self.num_pages, spare // self._full)

    def allocate(self, count: int) -> list[int]:
        """The pages come without window blocks, which `extend` adds."""
        blocks = self._take_blocks(count * self._full)
        pages = self._take_pages(count)
        self.blocks[pages, : self._full] = blocks.reshape(count, self._full)
        return pages

    def num_hits(self, cached: list[int]) -> int:
        """A hit must end behind a whole window. Later pages are computed again, in place."""
        lacking = np.append(0, (self.blocks[cached, -1] == 0).cumsum())
        firsts = self._first_page(np.arange(len(lacking)) * PAGE_SIZE)
        return int(np.flatnonzero(lacking == lacking[firsts])[-1])

    def room_after(self, cached: list[int], num_pages: int) -> int:
        """It leaves room for chunks as long as the window. Longer ones take what is to spare."""
        hits = self.num_hits(cached)
        seen = cached[self._first_page(hits * PAGE_SIZE) : hits]
        windows = (self._window_holders[seen] == 0).sum()
        windows += min(num_pages - hits, 2 * self._window_pages)
        pages = num_pages - (self.holders[cached] > 0).sum()
        blocks = self._available_blocks() - pages * self._full - windows * self._sliding
        return int(blocks) // (self._full + self._sliding)

    def reach(self, req_slot: int) -> int:
        """Up to which page the request's span could be extended now."""
        return int(self._ends[req_slot]) + self._available_blocks() // self._sliding

    def start(self, req_slots: list[int], num_computed: int) -> None:
        """Have new requests hold the window that ends at `num_computed`."""
        self._firsts[req_slots] = self._ends[req_slots] = self._first_page(num_computed)
        self.extend(np.array(req_slots), pages_for(num_computed))

    def extend(self, req_slots: np.ndarray, ends: np.ndarray | int) -> None:
        """Have these requests' spans end at the page numbers `ends`."""
        pages = self._pages(req_slots, self._ends[req_slots], ends)
        self._ends[req_slots] = ends
        unheld = np.unique(pages[self._window_holders[pages] == 0])
        np.add.at(self._window_holders, pages, 1)
        is_cached = self.blocks[unheld, -1] > 0
        for page in unheld[is_cached].tolist():
            del self._evictable[-page]
        self._num_evictable_windows -= int(is_cached.sum())
        new = unheld[~is_cached]
        blocks = self._take_blocks(len(new) * self._sliding)
        self.blocks[new, self._full :] = blocks.reshape(len(new), self._sliding)
        self._moved += new.tolist()

    def slide(self, num_computed: np.ndarray) -> None:
        """Between steps, have each request slot let go of what its next token cannot see."""
        firsts = np.minimum(self._first_page(num_computed), self._ends)
        if len(req_slots := np.flatnonzero(firsts > self._firsts)):
            self._let_go(self._pages(req_slots, self._firsts[req_slots], firsts[req_slots]))
            self._firsts[req_slots] = firsts[req_slots]

    def stop(self, req_slot: int, num_computed: int) -> None:
        """Let go of a request's span. A window that it left half written is not cached."""
        row, end = self._table[req_slot], self._ends[req_slot]
        self._let_go(row[self._firsts[req_slot] : end])
        unwritten = row[num_computed // PAGE_SIZE : end]
        self._free_windows(unwritten[self._window_holders[unwritten] == 0])
        self._firsts[req_slot] = self._ends[req_slot] = 0

    def take_moves(self) -> np.ndarray:
        """A row for each page that got blocks since the last call: itself, and its places."""
        pages, self._moved = np.array(self._moved, np.int64), []
        return np.column_stack([pages, self._layout.locate(self.blocks[pages])])

    def _first_page(self, num_computed: np.ndarray | int) -> np.ndarray:
        """Of the window at the last page boundary, where a later prompt may hit."""
        oldest = num_computed // PAGE_SIZE * PAGE_SIZE - self._layout.window + 1
        return np.maximum(oldest, 0) // PAGE_SIZE

    def _pages(self, rows: np.ndarray, firsts: np.ndarray, ends: np.ndarray | int) -> np.ndarray:
        counts = ends - firsts
        columns = np.arange(counts.sum()) + (ends - counts.cumsum()).repeat(counts)
        return self._table[rows.repeat(counts), columns]

    def _available_blocks(self) -> int:
        windows = self._num_evictable_windows
        evictable = (len(self._evictable) - windows) * self._full + windows * self._sliding
        return len(self._free_blocks) + evictable

    def _let_go(self, pages: np.ndarray) -> None:
        np.subtract.at(self._window_holders, pages, 1)
        unheld = dict.fromkeys((-pages[self._window_holders[pages] == 0]).tolist())
        self._evictable.update(unheld)
        self._num_evictable_windows += len(unheld)

    def _take_blocks(self, count: int) -> np.ndarray:
        evicted, lacking = [], count - len(self._free_blocks)
        while lacking > 0:
            evicted.append(self._evict())
            lacking -= self._full if evicted[-1] > 0 else self._sliding
        self._recycle(evicted)
        rest = len(self._free_blocks) - count
        taken, self._free_blocks[rest:] = self._free_blocks[rest:], array("i")
        self.peak = max(self.peak, self.num_pages - rest // (self._full + self._sliding))
        return np.array(taken, np.int32)

    def _recycle(self, pages: list[int]) -> None:
        if pages:
            self._free_windows(np.unique(np.abs(pages)))
            whole = [page for page in pages if page > 0]
            self._free_blocks.frombytes(self.blocks[whole, : self._full].tobytes())
            super()._recycle(whole)

    def _free_windows(self, pages: np.ndarray) -> None:
        pages = pages[self.blocks[pages, -1] > 0]
        for page in pages.tolist():
            self._evictable.pop(-page, None)
        self._num_evictable_windows -= len(pages)
        self._free_blocks.frombytes(self.blocks[pages, self._full :].tobytes())
        self.blocks[pages, self._full :] = 0
