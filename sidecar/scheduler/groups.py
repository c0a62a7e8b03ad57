"""Finds the decode rows that share a prefix, from their pages alone."""

import numpy as np

from sidecar.config import PAGE_SIZE

_MIN_SHARED_PAGES = 2
_SLACK_PAGES = 2  # a late sibling recomputes its prompt's last page, and is still one of the group


def find_groups(page_table: np.ndarray, kv_lens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split rows, given in tree order, into runs. Return each run's size and its shared tokens.

    A row stays with the neighbour that it shares most with. So the samples of one prompt are a
    group, and lone samples are grouped by a common system prompt.
    """
    full_pages = (kv_lens - 1) // PAGE_SIZE  # the last page is being written, and is never shared
    common = (page_table[1:] != page_table[:-1]).argmax(axis=1)
    common = np.minimum(common, np.minimum(full_pages[1:], full_pages[:-1]))
    padded = np.concatenate([[0], common, [0]])
    is_linked = (common >= _MIN_SHARED_PAGES) & (
        common + _SLACK_PAGES >= np.maximum(padded[:-2], padded[2:])
    )
    starts = np.flatnonzero(np.concatenate([[True], ~is_linked]))
    sizes = np.diff(starts, append=len(page_table))
    links = np.append(np.where(is_linked, common, page_table.shape[1]), page_table.shape[1])
    return sizes, np.where(sizes > 1, np.minimum.reduceat(links, starts), 0) * PAGE_SIZE
