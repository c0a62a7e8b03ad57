"""Cuts a tree of tokens into the runs that a recurrent layer takes, on the host.

The tokens are in depth-first order. `parents` has the one before each in its sequence, or -1.
"""

import numpy as np

from sidecar.config import PAGE_SIZE

CHUNK = 64  # tokens that the formula with gradients takes at once


def ancestors(parents: np.ndarray, tokens: np.ndarray, count: int) -> np.ndarray:
    """`[token, count]`: each one's last so many, its own self at the end. A missing one is -1."""
    columns, parents = [tokens], np.append(parents, -1)
    while len(columns) < count:
        columns.append(parents[columns[-1]])
    return np.stack(columns[::-1], axis=1)


def runs(parents: np.ndarray, longest: int) -> tuple[np.ndarray, list[int]]:
    """Unbranched runs by their depth, and how many each depth has.

    A row is a run's first token, its length, and the row of the run before it, or -1.
    """
    tokens = np.arange(len(parents))
    forks = np.flatnonzero(parents != tokens - 1)
    cuts = np.unique(np.concatenate([[0, len(tokens)], forks, parents[forks] + 1]))
    pieces = (np.arange(start, end, longest) for start, end in zip(cuts, cuts[1:], strict=False))
    firsts = np.concatenate([*pieces])
    before = firsts.searchsorted(parents[firsts], side="right") - 1
    depths = np.full(len(firsts) + 1, -1)
    for run, earlier in enumerate(before):
        depths[run] = depths[earlier] + 1
    order = depths[:-1].argsort(kind="stable")
    rows = np.append(order.argsort(), -1)[before]
    table = np.column_stack([firsts, np.diff(firsts, append=len(tokens)), rows])
    return table[order], np.bincount(depths[:-1]).tolist()


def plan_chunks(parents: np.ndarray, taps: int) -> tuple[dict[str, np.ndarray], list[int]]:
    """The arrays of `reference.tree_recurrence.Chunks`, and its sizes."""
    table, sizes = runs(parents, CHUNK)
    firsts, lengths, before = table.T[..., None]
    tokens = np.where(np.arange(CHUNK) < lengths, firsts + np.arange(CHUNK), -1)
    starts = np.repeat(np.cumsum([0, 0, *sizes])[: len(sizes)], sizes)  # of the depth before
    arrays = {
        "windows": ancestors(parents, np.arange(len(parents)), taps).T,
        "tokens": tokens,
        "before": np.maximum(before[:, 0] - starts, 0),
        "places": tokens.ravel().argsort()[-len(parents) :],
    }
    return arrays, sizes


def plan_prefills(
    parents: np.ndarray, positions: np.ndarray, ring_rows: int
) -> tuple[dict[str, np.ndarray], list[int]]:
    """The runs as an engine's prefills, each with a state slot of its own, and their depths' sizes.

    A run goes on from the state that the one before it left, and from a ring of `earlier` tokens.
    """
    table, sizes = runs(parents, len(parents))
    firsts, lengths, before = table.T
    slots, starts = np.arange(len(table)), positions[firsts]
    rows = np.column_stack([slots, np.maximum(starts - 1, 0) // PAGE_SIZE, starts, lengths, firsts])
    by_age = ancestors(parents, parents[firsts], ring_rows)
    earlier = np.take_along_axis(by_age, (np.arange(ring_rows) - starts[:, None]) % ring_rows, 1)
    return {"rows": rows, "before": np.maximum(before, 0), "earlier": np.maximum(earlier, 0)}, sizes
