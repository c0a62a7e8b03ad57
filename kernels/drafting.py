"""Makes, places and accepts drafts on the device, with one small program for each request."""

import torch
import triton
import triton.language as tl

from sidecar.config import PAGE_SIZE
from sidecar.kernels import chains as layout
from sidecar.kernels.blocks import cdiv
from sidecar.kernels.chains import Chains, Ngrams, Spans

_PAGE, _RING = tl.constexpr(PAGE_SIZE), tl.constexpr(layout.RING)
_MAX_SPAN, _MULTIPLIER = tl.constexpr(layout.MAX_SPAN), tl.constexpr(layout.MULTIPLIER)
_TOKEN_BITS, _TOKEN_MASK = tl.constexpr(layout.TOKEN_BITS), tl.constexpr(2**layout.TOKEN_BITS - 1)
_CHECK_SHIFT = tl.constexpr(64 - layout.CHECK_BITS)
_CHECK_MASK = tl.constexpr(2**layout.CHECK_BITS - 1)
_BLOCK = 256


@triton.jit
def _open_chain(tokens_ptr, roots_ptr, req_slots_ptr):
    """This program's request slot, its ring and its root."""
    req_slot = tl.load(req_slots_ptr + tl.program_id(0))
    return req_slot, tokens_ptr + req_slot * _RING, tl.load(roots_ptr + req_slot)


@triton.jit
def _at(ring_ptr, positions):
    return ring_ptr + (positions & (_RING - 1))


@triton.jit
def _place_rows(
    tokens_ptr, roots_ptr, req_slots_ptr, firsts_ptr, counts_ptr, offsets_ptr, table_starts_ptr,
    token_ids_ptr, table_ptr, positions_ptr, slots_ptr, AHEAD: tl.constexpr,
):  # fmt: skip
    span, lanes = tl.program_id(0), tl.arange(0, _MAX_SPAN)
    _, ring_ptr, root = _open_chain(tokens_ptr, roots_ptr, req_slots_ptr)
    rows, live = tl.load(firsts_ptr + span) + lanes, lanes < tl.load(counts_ptr + span)
    positions = tl.maximum(root + tl.load(offsets_ptr + span) + lanes, 0)
    tl.store(token_ids_ptr + rows, tl.load(_at(ring_ptr, positions + AHEAD)), live)
    if table_ptr is not None:
        pages = tl.load(table_ptr + tl.load(table_starts_ptr + span) + positions // _PAGE, live, 0)
        tl.store(positions_ptr + rows, positions, live)
        tl.store(slots_ptr + rows, pages * _PAGE + positions % _PAGE, live)


def place_rows(
    chains: Chains,
    spans: Spans,
    token_ids: torch.Tensor,
    paging: tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None,
    ahead: int = 0,
) -> None:
    """Give each row the token that is `ahead` of its position, which is at least 0.

    `paging` is the page table, and the positions and KV slots that are to be written too.
    """
    _place_rows[(len(spans.firsts),)](
        *chains, *spans, token_ids, *(paging or [None] * 3), ahead, num_warps=1
    )


@triton.jit
def _accept(
    tokens_ptr, roots_ptr, req_slots_ptr, firsts_ptr, counts_ptr, samples_ptr, last_tokens_ptr,
    accepted_ptr,
):  # fmt: skip
    span, lanes = tl.program_id(0), tl.arange(0, _MAX_SPAN)
    req_slot, ring_ptr, root = _open_chain(tokens_ptr, roots_ptr, req_slots_ptr)
    rows, count = tl.load(firsts_ptr + span) + lanes, tl.load(counts_ptr + span)
    sampled = tl.load(samples_ptr + 2 * rows, lanes < count, 0.0).to(tl.int32)
    is_right = (sampled == tl.load(_at(ring_ptr, root + 1 + lanes))) & (lanes < count - 1)
    accepted = tl.min(tl.where(is_right, _MAX_SPAN, lanes))
    token = tl.sum(tl.where(lanes == accepted, sampled, 0))
    tl.store(_at(ring_ptr, root + 1 + accepted), token)
    tl.store(roots_ptr + req_slot, root + 1 + accepted)
    tl.store(last_tokens_ptr + req_slot, token)
    tl.store(accepted_ptr + span, accepted)


def accept(
    chains: Chains, spans: Spans, samples: torch.Tensor, last_tokens: torch.Tensor
) -> torch.Tensor:
    """Keep each draft as far as the rows' samples agree with it, and then one sample more.

    Return how many tokens of each were right.
    """
    accepted = torch.empty_like(spans.counts)
    _accept[(len(accepted),)](*chains, *spans[:3], samples, last_tokens, accepted, num_warps=1)
    return accepted


@triton.jit
def _extend(hashes, tokens):
    return (hashes ^ tokens.to(tl.int64)) * _MULTIPLIER


@triton.jit
def _hash_suffixes(salts, last, second, third, fourth, fifth):
    """Those of `SUFFIX_LENGTHS`."""
    one = _extend(salts, last)
    two = _extend(one, second)
    return one, two, _extend(_extend(_extend(two, third), fourth), fifth)


@triton.jit
def _cell(table_ptr, hashes, CELLS: tl.constexpr):
    """Where a suffix goes, and its check. That is never 0, which an empty cell holds."""
    checks = (hashes >> _CHECK_SHIFT & _CHECK_MASK) + 1
    return table_ptr + (hashes >> 30 & CELLS - 1), checks.to(tl.int32)


@triton.jit
def _insert(table_ptr, salts, text_ptr, places, wrap, wanted, CELLS: tl.constexpr):
    hashes = _hash_suffixes(
        salts,
        tl.load(text_ptr + (places - 1 & wrap), wanted, 0),
        tl.load(text_ptr + (places - 2 & wrap), wanted, 0),
        tl.load(text_ptr + (places - 3 & wrap), wanted, 0),
        tl.load(text_ptr + (places - 4 & wrap), wanted, 0),
        tl.load(text_ptr + (places - 5 & wrap), wanted, 0),
    )
    tokens = tl.load(text_ptr + (places & wrap), wanted, 0) & _TOKEN_MASK
    for length in tl.static_range(3):
        cells, checks = _cell(table_ptr, hashes[length], CELLS)
        tl.store(cells, checks << _TOKEN_BITS | tokens, wanted)


@triton.jit(do_not_specialize=["count"])
def _index_ngrams(table_ptr, text_ptr, salts_ptr, count, CELLS: tl.constexpr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    salts = tl.load(salts_ptr + places, places < count, 0)
    _insert(table_ptr, salts, text_ptr, places, -1, salts != 0, CELLS)


def index_ngrams(table: torch.Tensor, text: torch.Tensor, salts: torch.Tensor) -> None:
    """Enter each token of `text` under its salt. One with a salt of 0 is only part of suffixes."""
    _index_ngrams[(cdiv(len(text), _BLOCK),)](table, text, salts, len(text), len(table), _BLOCK)


@triton.jit
def _draft_ngrams(
    tokens_ptr, roots_ptr, req_slots_ptr, counts_ptr, table_ptr, salts_ptr, indexed_ptr,
    CELLS: tl.constexpr, VOCAB: tl.constexpr,
):  # fmt: skip
    req_slot, ring_ptr, root = _open_chain(tokens_ptr, roots_ptr, req_slots_ptr)
    salt = tl.load(salts_ptr + req_slot)
    new = tl.load(indexed_ptr + req_slot) + 1 + tl.arange(0, _MAX_SPAN)
    _insert(table_ptr, salt, ring_ptr, new, _RING - 1, new <= root, CELLS)
    tl.debug_barrier()
    tl.store(indexed_ptr + req_slot, root)

    last, second = tl.load(_at(ring_ptr, root)), tl.load(_at(ring_ptr, root - 1))
    third, fourth = tl.load(_at(ring_ptr, root - 2)), tl.load(_at(ring_ptr, root - 3))
    fifth = tl.load(_at(ring_ptr, root - 4))
    for depth in range(1, tl.load(counts_ptr + tl.program_id(0))):
        hashes, guess = _hash_suffixes(salt, last, second, third, fourth, fifth), last
        for length in tl.static_range(3):
            cell, check = _cell(table_ptr, hashes[length], CELLS)
            entry = tl.load(cell)
            guess = tl.where(entry >> _TOKEN_BITS == check, entry, guess)
        guess = tl.minimum(guess & _TOKEN_MASK, VOCAB - 1)
        tl.store(_at(ring_ptr, root + depth), guess)
        last, second, third, fourth, fifth = guess, last, second, third, fourth


def draft_ngrams(chains: Chains, spans: Spans, ngrams: Ngrams, vocab_size: int) -> None:
    """Enter each request's new tokens, and then guess one for each of its rows but the first.

    After a suffix that was never seen, the guess is the token before.
    """
    _draft_ngrams[(len(spans.counts),)](
        *chains, spans.req_slots, spans.counts, *ngrams, len(ngrams.table), vocab_size, num_warps=1
    )
