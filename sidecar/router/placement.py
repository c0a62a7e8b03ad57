"""Chooses a replica for each prompt: where its relatives went, or else where the load is least."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

MAX_PROMPTS = 2**16


@dataclass(slots=True)
class _Earlier:
    """Where a recent prompt went."""

    replica: int
    num_open: int  # its samples that no later turn has taken up


class Placement:
    """Routes by a hash of each recent prompt, so that related prompts share a replica's cache.

    Only whole prompts count, and each sample can have one next turn. So a prefix that many prompts
    share draws none of them to a replica, even if it was once a prompt itself.
    """

    def __init__(self, max_prompts: int = MAX_PROMPTS) -> None:
        self._earlier: OrderedDict[int, _Earlier] = OrderedDict()
        self._max_prompts = max_prompts
        self._totals: Counter[int] = Counter()  # they break ties
        self._factors = np.empty(0, np.uint64)

    def choose(
        self, tokens: np.ndarray | None, salt: int, num_samples: int, loads: Mapping[int, int]
    ) -> int:
        """One of the keys of `loads`. `salt` tells apart prompts that cannot share their KV."""
        prefixes = [] if tokens is None else self._prefix_hashes(tokens, salt)
        chosen = min(loads, key=lambda each: (loads[each], self._totals[each]))
        for key in filter(self._earlier.__contains__, reversed(prefixes)):
            earlier, is_copy = self._earlier[key], key == prefixes[-1]
            if earlier.replica in loads and (is_copy or earlier.num_open):
                chosen = earlier.replica
                earlier.num_open -= not is_copy
            break
        self._totals[chosen] += num_samples
        if prefixes:
            earlier = self._earlier.pop(prefixes[-1], _Earlier(chosen, 0))
            self._earlier[prefixes[-1]] = _Earlier(chosen, earlier.num_open + num_samples)
            if len(self._earlier) > self._max_prompts:
                self._earlier.popitem(last=False)
        return chosen

    def forget(self) -> None:
        """New weights empty the caches, so nothing is gained by going back."""
        self._earlier.clear()

    def _prefix_hashes(self, tokens: np.ndarray, salt: int) -> list[int]:
        if len(tokens) > len(self._factors):
            self._factors = np.random.PCG64(0).random_raw(2 * len(tokens))
        terms = (tokens.astype(np.uint64) + np.uint64(1)) * self._factors[: len(tokens)]
        return (terms.cumsum() ^ np.uint64(salt % 2**64)).tolist()
