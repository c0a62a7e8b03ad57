"""`drafting` in plain Python."""

from collections.abc import Iterator

import torch

from sidecar.config import PAGE_SIZE
from sidecar.kernels.chains import (
    CHECK_BITS,
    LONGEST_SUFFIX,
    MULTIPLIER,
    RING,
    SUFFIX_LENGTHS,
    TOKEN_BITS,
    Chains,
    Ngrams,
    Spans,
)


def place_rows(
    chains: Chains,
    spans: Spans,
    token_ids: torch.Tensor,
    paging: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None,
    ahead: int = 0,
) -> None:
    for req_slot, first, count, offset, table_start in torch.stack(spans, 1).tolist():
        start, rows = int(chains.roots[req_slot]) + offset, slice(first, first + count)
        own = torch.arange(start, start + count, device=token_ids.device).clamp_min(0)
        token_ids[rows] = chains.tokens[req_slot, (own + ahead) % RING]
        if paging:
            table, positions, slots = paging
            pages = table.flatten()[table_start + own // PAGE_SIZE]
            positions[rows], slots[rows] = own, pages * PAGE_SIZE + own % PAGE_SIZE


def accept(
    chains: Chains, spans: Spans, samples: torch.Tensor, last_tokens: torch.Tensor
) -> torch.Tensor:
    accepted = []
    for req_slot, first, count in torch.stack(spans[:3], 1).tolist():
        ring, root = chains.tokens[req_slot], int(chains.roots[req_slot])
        sampled, right = samples[first : first + count, 0].int().tolist(), 0
        while right < count - 1 and sampled[right] == ring[(root + 1 + right) % RING]:
            right += 1
        chains.roots[req_slot] = root = root + 1 + right
        ring[root % RING] = last_tokens[req_slot] = sampled[right]
        accepted.append(right)
    return spans.counts.new_tensor(accepted)


def index_ngrams(table: torch.Tensor, text: torch.Tensor, salts: torch.Tensor) -> None:
    tokens, entries = text.tolist(), {}
    for place, salt in enumerate(salts.tolist()):
        if salt:
            for cell, check in _cells(table, salt, tokens[place - LONGEST_SUFFIX : place]):
                entries[cell] = check << TOKEN_BITS | tokens[place] % 2**TOKEN_BITS
    table[[*entries]] = table.new_tensor([*entries.values()])


def draft_ngrams(chains: Chains, spans: Spans, ngrams: Ngrams, vocab_size: int) -> None:
    table = ngrams.table
    for req_slot, count in zip(spans.req_slots.tolist(), spans.counts.tolist(), strict=True):
        ring, root = chains.tokens[req_slot], int(chains.roots[req_slot])
        start = int(ngrams.indexed[req_slot]) + 1
        places = torch.arange(start - LONGEST_SUFFIX, root + 1, device=table.device)
        index_ngrams(table, ring[places % RING], ngrams.salts[req_slot] * (places >= start))
        ngrams.indexed[req_slot] = root

        text = ring[places % RING].tolist()
        for depth in range(1, count):
            guess = text[-1]
            for cell, check in _cells(table, int(ngrams.salts[req_slot]), text):
                if (entry := int(table[cell])) >> TOKEN_BITS == check:
                    guess = entry
            text.append(min(guess % 2**TOKEN_BITS, vocab_size - 1))
            ring[(root + depth) % RING] = text[-1]


def _cells(table: torch.Tensor, salt: int, text: list[int]) -> Iterator[tuple[int, int]]:
    """The cell and the check of each suffix, from the shortest on."""
    hashed = salt
    for length in range(1, LONGEST_SUFFIX + 1):
        hashed = (hashed ^ text[-length]) * MULTIPLIER % 2**64
        if length in SUFFIX_LENGTHS:
            yield (hashed >> 30) % len(table), (hashed >> 64 - CHECK_BITS) + 1
