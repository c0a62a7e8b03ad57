"""Packs sequences so that each shared prefix is there once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class PrefixTree(NamedTuple):
    """The sequences' tokens in depth-first order: each branch holds what its sequence adds."""

    ids: np.ndarray
    positions: np.ndarray
    ends: np.ndarray  # for each token, where its subtree ends
    paths: list[np.ndarray]  # for each sequence as given, where its tokens are
    branches: list[tuple[np.ndarray, int]]  # in order: a path, and how many of its tokens are new

    @property
    def parents(self) -> np.ndarray:
        """For each token, the one before it in its sequences, or -1."""
        parents = np.arange(len(self.ids)) - 1
        for path, new in self.branches:
            parents[path[-new]] = path[-new - 1] if new < len(path) else -1
        return parents


def pack(sequences: Sequence[np.ndarray]) -> PrefixTree:
    # Sorted, each sequence shares the most with the one before it.
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    ids, positions, branches, paths = [], [], [], {}
    previous = path = np.zeros(0, np.int64)
    size = 0
    for index in order:
        sequence = sequences[index]
        common = min(len(previous), len(sequence))
        shared = int(np.argmax(np.append(previous[:common] != sequence[:common], True)))
        new = len(sequence) - shared
        paths[index] = path = np.concatenate([path[:shared], size + np.arange(new)])
        if new:
            ids.append(sequence[shared:])
            positions.append(np.arange(shared, len(sequence)))
            branches.append((path, new))
        previous, size = sequence, size + new
    ends = np.empty(size, np.int64)
    for path, _ in branches:
        ends[path] = path[-1] + 1
    in_order = [paths[index] for index in range(len(sequences))]
    return PrefixTree(np.concatenate(ids), np.concatenate(positions), ends, in_order, branches)
