"""The description of one step, from the scheduler to the runner."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from sidecar.config import PAGE_SIZE
from sidecar.scheduler.request import Request


class PromptSpan(NamedTuple):
    """Adjacent tokens of a batch whose logits score the prompt tokens that follow them."""

    requests: list[Request]
    first_token: int
    targets: list[int]


@dataclass(slots=True)
class Batch:
    """Each row computes the last `query_lens` of its `kv_lens` tokens."""

    query_lens: np.ndarray
    kv_lens: np.ndarray
    page_table: np.ndarray  # [row, page]; entries past a row's length mean nothing
    samplers: list[Request]  # each gets one token from this step
    req_slots: np.ndarray  # the samplers'
    owners: list[Request]  # whose tokens each row has
    # What the forward pass needs to know of the owners, whom other ranks never see.
    facts: dict[str, np.ndarray] = field(default_factory=dict, kw_only=True)

    def token_places(self) -> tuple[np.ndarray, np.ndarray]:
        """Each computed token's position in its sequence, and its slot in the KV pool."""
        rows = np.repeat(np.arange(len(self.kv_lens)), self.query_lens)
        positions = np.arange(len(rows)) + (self.kv_lens - self.query_lens.cumsum())[rows]
        return positions, self.slots_of(rows, positions)

    def slots_of(self, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
        return self.page_table[rows, places // PAGE_SIZE] * PAGE_SIZE + places % PAGE_SIZE


@dataclass(slots=True)
class PrefillBatch(Batch):
    """A row may read pages that another row of the same batch writes."""

    token_ids: np.ndarray
    sampler_rows: np.ndarray  # a group's members all draw from their one row
    page_copies: list[tuple[int, int]]  # (source, target): members' own copies of a last page
    scored_spans: list[PromptSpan]
    embedded_spans: list[tuple[int, np.ndarray]]  # a first token, and the embeddings from there on


@dataclass(slots=True)
class DecodeBatch(Batch):
    """A row for each sampler and each drafted token. Its input is its slot's last token, which is
    on the device.
    """

    group_sizes: np.ndarray  # runs of adjacent rows
    shared_lens: np.ndarray  # leading tokens for which a run has the same pages
    # Where drafts branch: a first key, two words with a bit for each key from there on that the row
    # sees, and its position, which is then less than its place in the pages.
    ancestry: np.ndarray | None = None

    def token_places(self) -> tuple[np.ndarray, np.ndarray]:
        places, slots = Batch.token_places(self)
        return places if self.ancestry is None else self.ancestry[:, 3], slots
