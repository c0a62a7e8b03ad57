"""The drafting kernels and their references, against answers worked out in lists."""

import random

import pytest
import torch

from sidecar.kernels.chains import RING, SUFFIX_LENGTHS, Chains, Ngrams, Spans
from sidecar.kernels.ops import torch_ops, triton_ops

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")  # hashes wrap around


@pytest.fixture(params=[torch_ops, triton_ops])
def ops(request, device):
    if device == "cpu" and request.param is triton_ops and torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a GPU")
    return request.param()


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def chains_of(texts, roots, device):
    tokens = [[-1] * RING for _ in texts]
    for ring, text in zip(tokens, texts, strict=True):
        for position, token in enumerate(text):
            ring[position % RING] = token
    return Chains(ints(tokens, device), ints(roots, device))


def spans_of(req_slots, counts, device, offset=0, width=0):
    firsts = [sum(counts[:index]) for index in range(len(counts))]
    columns = req_slots, firsts, counts, [offset] * len(counts), [width * x for x in req_slots]
    return Spans(*(ints(each, device) for each in columns))


@pytest.mark.parametrize(("offset", "ahead"), [(0, 0), (-4, 1)])
def test_rows_get_their_tokens_positions_and_slots(ops, device, offset, ahead):
    rng, roots, counts, req_slots = random.Random(0), [250, 2, 47], [3, 64, 5], [2, 0, 1]
    texts = [rng.choices(range(1000), k=root + 65) for root in roots]
    table = torch.randperm(60, dtype=torch.int32, device=device).view(3, 20)
    tokens, positions, slots = ints([[-7] * 80] * 3, device)
    spans = spans_of(req_slots, counts, device, offset, 20)
    ops.place_rows(chains_of(texts, roots, device), spans, tokens, (table, positions, slots), ahead)
    expected = [
        [texts[slot][at + ahead], at, int(table[slot, at // 16]) * 16 + at % 16]
        for slot, count in zip(req_slots, counts, strict=True)
        for at in (max(roots[slot] + offset + row, 0) for row in range(count))
    ]
    assert torch.stack([tokens, positions, slots], 1).tolist() == expected + [[-7] * 3] * 8


def test_a_draft_is_kept_up_to_its_first_wrong_token(ops, device):
    drafts = [[4, 5, 6], [4, 5, 6], [4, 5, 6], [4], [9] * 63]
    sampled = [[4, 5, 6, 7], [4, 8, 6, 7], [3, 5, 6, 7], [4], [9] * 64]
    chains = chains_of([[1] * 255 + each for each in drafts], [254] * 5, device)
    samples = torch.tensor([[token, -1.0] for row in sampled for token in row], device=device)
    spans, last = spans_of([*range(5)], [*map(len, sampled)], device), ints([0] * 5, device)
    assert ops.accept(chains, spans, samples, last).tolist() == [3, 1, 0, 0, 63]
    assert chains.roots.tolist() == [258, 256, 255, 255, 318]
    assert last.tolist() == [7, 8, 3, 4, 9]
    assert torch.equal(chains.tokens[range(5), chains.roots % RING], last)


@pytest.mark.parametrize("seed", range(3))
def test_a_guess_has_followed_the_longest_suffix_seen_under_its_salt(ops, device, seed):
    rng, salts = random.Random(seed), [-(2**62) + 1, 77]
    texts = [rng.choices(range(4 + 6 * seed), k=length) for length in (270, 40)]
    ngrams = Ngrams(
        torch.zeros(2**22, dtype=torch.int32, device=device),
        torch.tensor(salts, device=device),
        ints([len(text) - 21 for text in texts], device),
    )
    for text, salt in zip(texts, salts, strict=True):  # the last 20 come from the chain
        own = torch.tensor([0] * 5 + [salt] * (len(text) - 20), device=device)
        ops.index_ngrams(ngrams.table, ints([-1] * 5 + text[:-20], device), own)
    chains = chains_of(texts, [len(text) - 1 for text in texts], device)
    ops.draft_ngrams(chains, spans_of([0, 1], [30, 30], device), ngrams, 100)
    assert torch.equal(ngrams.indexed, chains.roots)
    for text, ring in zip(texts, chains.tokens.tolist(), strict=True):
        drafted = text[:]
        for position in range(len(text), len(text) + 29):
            followers = [
                {text[at] for at in range(n, len(text)) if text[at - n : at] == drafted[-n:]}
                for n in reversed(SUFFIX_LENGTHS)
            ]
            assert ring[position % RING] in next(filter(None, followers), {drafted[-1]})
            drafted.append(ring[position % RING])


def test_a_guess_is_within_the_vocabulary(ops, device):
    """A prompt may hold an image's placeholder, which has no embedding."""
    ngrams = Ngrams(
        ints([0] * 1024, device), torch.ones(1, device=device).long(), ints([0], device)
    )
    chains = chains_of([[3, 500, 3]], [2], device)
    ops.draft_ngrams(chains, spans_of([0], [2], device), ngrams, 100)
    assert chains.tokens[0, 3] == 99
