"""Allocates and frees pages of KV, and keeps the radix tree that finds them by their tokens."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import numpy as np

from sidecar.config import PAGE_SIZE

SCRATCH_PAGE = 0  # padding rows write here; it is never handed out
_ROOT = -1

_Edge = tuple[int, Hashable]  # the parent page, and the key of the child
KeyOf = Callable[[int], Hashable]  # what a sequence has on its page of this number
Count = TypeVar("Count", int, np.ndarray)


def pages_for(num_tokens: Count) -> Count:
    return -(-num_tokens // PAGE_SIZE)


class PagePool:
    """Reference-counted pages. A page that nobody holds is free or, if in the tree, evictable.

    Each edge of the tree is one full page of tokens. Whoever holds a tree page also holds its
    ancestors, and lets go of them deepest first, so the least recently used page is always a leaf.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.peak = 0  # no later page has been handed out yet, so those need no memory
        self.holders = np.zeros(num_pages + 1, np.int32)
        self._free_pages = list(range(num_pages, SCRATCH_PAGE, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._children: dict[_Edge, int] = {}
        self._edges: dict[int, _Edge] = {}

    @property
    def num_available(self) -> int:
        return len(self._free_pages) + len(self._evictable)

    @property
    def num_cached(self) -> int:
        return len(self._edges)

    @property
    def longest_sequence(self) -> int:
        """The most pages that one request can have."""
        return self.num_pages

    def allocate(self, count: int) -> list[int]:
        pages = self._take_pages(count)
        self.peak = max(self.peak, self.num_pages - len(self._free_pages))
        return pages

    def hold(self, pages: Sequence[int] | np.ndarray) -> None:
        ids = np.asarray(pages, np.int64)
        for page in ids[self.holders[ids] == 0].tolist():
            del self._evictable[page]
        self.holders[ids] += 1

    def free(self, pages: Sequence[int] | np.ndarray) -> None:
        ids = np.asarray(pages, np.int64)[::-1]
        self.holders[ids] -= 1
        unheld = ids[self.holders[ids] == 0].tolist()
        self._evictable.update((page, None) for page in unheld if page in self._edges)
        self._recycle([page for page in unheld if page not in self._edges])

    def match(self, key_of: KeyOf, max_tokens: int) -> list[int]:
        """The cached pages that spell the start of a sequence, up to `max_tokens` of it."""
        path, parent = [], _ROOT
        for index in range(max_tokens // PAGE_SIZE):
            child = self._children.get((parent, key_of(index)))
            if child is None:
                break
            path.append(parent := child)
        return path

    def num_hits(self, cached: list[int]) -> int:
        """How many pages of a match need not be computed."""
        return len(cached)

    def room_after(self, cached: list[int], num_pages: int) -> int:
        """The pages that would be left beside a prompt of `num_pages`, which starts with these."""
        return self.num_available - num_pages + int((self.holders[cached] > 0).sum())

    def publish(self, key_of: KeyOf, pages: list[int], num_published: int) -> int:
        """Add a holder's full `pages` to the tree, and return how many of them are in it now.

        The first `num_published` already are. It stops where the tree has its own copy, which the
        caller does not hold.
        """
        for index in range(num_published, len(pages)):
            parent = pages[index - 1] if index else _ROOT
            if self._link((parent, key_of(index)), pages[index]) != pages[index]:
                return index
        return len(pages)

    def retire(
        self, key_of: KeyOf, pages: list[int], num_published: int, num_full: int
    ) -> list[int]:
        """Free `pages`, and cache the first `num_full`. Return them, or the tree's own copies."""
        path = pages[:num_published]
        for index in range(num_published, num_full):
            if self.holders[pages[index]] > 1:
                break  # left to its last holder: the others don't hold the ancestors it would get
            path.append(self._link((path[-1] if path else _ROOT, key_of(index)), pages[index]))
        self.hold(path[num_published:])
        self.free(pages[num_published:])
        self.free(path)
        return path

    def forget(self) -> None:
        """Empty the tree. Held pages stay with their holders, who must not publish them again."""
        self._recycle([*self._evictable])
        self._evictable.clear()
        self._children.clear()
        self._edges.clear()

    def _take_pages(self, count: int) -> list[int]:
        free = self._free_pages
        pages = [free.pop() if free else self._evict() for _ in range(count)]
        self.holders[pages] = 1
        return pages

    def _link(self, edge: _Edge, page: int) -> int:
        child = self._children.setdefault(edge, page)
        self._edges[child] = edge
        return child

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        if page in self._edges:
            del self._children[self._edges.pop(page)]
        return page

    def _recycle(self, pages: list[int]) -> None:
        self._free_pages += pages
