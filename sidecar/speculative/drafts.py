"""Guesses at a request's next tokens, and the decode step that checks them.

Each drafted token is one more row of an ordinary decode step, at the next free slot of its
request. So checking needs no kernels or graphs of its own, except for the mask of a tree.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from sidecar.scheduler.batch import Batch

ROOT = 0  # the request's last token. Drafted tokens are the nodes from 1 on.


class Draft(NamedTuple):
    """A tree of guessed tokens. The likeliest is first, and each comes after its parent."""

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()

    @classmethod
    def chain(cls, tokens: Sequence[int]) -> "Draft":
        return cls(tokens, range(len(tokens)))

    @property
    def has_branches(self) -> bool:
        return [*self.parents] != [*range(len(self.parents))]

    def cut(self, size: int) -> "Draft":
        if size >= len(self.tokens):
            return self
        return Draft(self.tokens[:size], self.parents[:size])

    def lineages(self) -> list[int]:
        """For the root and each node, a bit for itself and for each of its ancestors."""
        bits = [1 << ROOT]
        for node, parent in enumerate(self.parents, 1):
            bits.append(bits[parent] | 1 << node)
        return bits

    def child(self, parent: int, token: int) -> int | None:
        nodes = enumerate(zip(self.parents, self.tokens, strict=True), 1)
        return next((node for node, edge in nodes if edge == (parent, token)), None)

    def path(self, sampled: Iterable[int]) -> list[int]:
        """The nodes that these tokens accept."""
        nodes = [ROOT]
        for token in sampled:
            if (node := self.child(nodes[-1], token)) is None:
                break
            nodes.append(node)
        return nodes[1:]


def with_drafts(batch: Batch, drafts: Sequence[Draft], first_req_slot: int) -> Batch:
    """`batch`, whose pages have room, with each draft's nodes in rows after their root.

    A row's input is its request slot's last token, so rows get the slots from `first_req_slot` on.
    """
    sizes = np.array([1 + len(each.tokens) for each in drafts])
    roots = np.arange(len(sizes)).repeat(sizes)
    nodes = np.arange(len(roots)) - (sizes.cumsum() - sizes)[roots]
    req_slots, ancestry = first_req_slot + np.arange(len(roots)), None
    if any(each.has_branches for each in drafts):
        lineages = [bits for each in drafts for bits in each.lineages()]
        ancestry = describe_ancestry(batch.kv_lens[roots] - 1, lineages)
    group_sizes, shared_lens = _groups(batch, sizes)
    state_rows = np.column_stack([batch.state_rows[:, :3], sizes[: len(batch.state_rows)]])
    return Batch(
        np.ones_like(roots),
        batch.kv_lens[roots] + nodes,
        batch.page_table[roots],
        owners=[batch.samplers[root] for root in roots.tolist()],
        req_slots=req_slots,
        page_moves=batch.page_moves,
        state_rows=state_rows,
        group_sizes=group_sizes,
        shared_lens=shared_lens,
        ancestry=ancestry,
    )


def describe_ancestry(firsts: np.ndarray, lineages: Sequence[int]) -> np.ndarray:
    """A batch's `ancestry`, for rows whose bits count from the key `firsts` on."""
    words = np.array(lineages, "<u8").view("<i4").reshape(-1, 2)
    positions = firsts + [bits.bit_count() - 1 for bits in lineages]
    return np.column_stack([firsts, words, positions])


def _groups(batch: Batch, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Siblings share a prompt, and a request's rows all its KV. Choose what reads fewer keys."""
    group = np.arange(len(batch.group_sizes)).repeat(batch.group_sizes)
    shared, computed = batch.shared_lens[group], batch.kv_lens - 1
    read_again_by_nodes = np.bincount(group, (sizes - 1) * (computed - shared))
    is_split = (read_again_by_nodes > batch.shared_lens * (batch.group_sizes - 1))[group]
    starts = np.flatnonzero(is_split | (np.diff(group, prepend=-1) > 0))
    return np.add.reduceat(sizes, starts), np.where(is_split, computed, shared)[starts]
