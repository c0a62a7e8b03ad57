"""Lays drafts out as more rows of a decode step, so they need no kernels or graphs of their own."""

import numpy as np

from sidecar.kernels.attention_plan import owners_and_ranks
from sidecar.scheduler.batch import Batch


def with_drafts(batch: Batch, sizes: np.ndarray, slack: np.ndarray, first_req_slot: int) -> Batch:
    """`batch`, with a row for each drafted token after its request's own.

    A request may be `slack` tokens longer than the host knows, so the lengths are upper bounds. A
    row's input is its request slot's last token, so rows get the slots from `first_req_slot` on.
    """
    counts = 1 + sizes
    roots, depths = owners_and_ranks(counts)
    group_sizes, shared_lens = _groups(batch, counts)
    return Batch(
        np.ones_like(roots),
        (batch.kv_lens + slack)[roots] + depths,
        batch.page_table[roots],
        owners=[batch.samplers[root] for root in roots.tolist()],
        req_slots=first_req_slot + np.arange(len(roots)),
        page_moves=batch.page_moves,
        state_rows=np.column_stack([batch.state_rows[:, :3], counts[: len(batch.state_rows)]]),
        group_sizes=group_sizes,
        shared_lens=shared_lens,
    )


def describe_spans(req_slots: np.ndarray, counts: np.ndarray, width: int) -> dict[str, np.ndarray]:
    """The arrays of `Spans`, for rows from each root on, with a page table that is `width` wide."""
    firsts = counts.cumsum() - counts
    return {
        "req_slots": req_slots,
        "firsts": firsts,
        "counts": counts,
        "offsets": 0 * counts,
        "table_starts": firsts * width,
    }


def _groups(batch: Batch, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Siblings share a prompt, and a request's rows all its KV. Choose what reads fewer keys."""
    group = np.arange(len(batch.group_sizes)).repeat(batch.group_sizes)
    shared, computed = batch.shared_lens[group], batch.kv_lens - 1
    read_again_by_drafts = np.bincount(group, (counts - 1) * (computed - shared))
    is_split = (read_again_by_drafts > batch.shared_lens * (batch.group_sizes - 1))[group]
    starts = np.flatnonzero(is_split | (np.diff(group, prepend=-1) > 0))
    return np.add.reduceat(counts, starts), np.where(is_split, computed, shared)[starts]
