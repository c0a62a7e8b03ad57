import random
from array import array

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.protocol.generate import EngineRequest
from sidecar.protocol.sampling_params import SamplingParams
from sidecar.scheduler.batch import Batch
from sidecar.scheduler.request import Request
from sidecar.speculative import ngrams
from sidecar.speculative.draft_length import DraftLengthTuner
from sidecar.speculative.drafts import Draft, with_drafts
from sidecar.speculative.ngrams import NgramDrafter


def joined(drafter, prompt, output=()):
    drafter.join(
        request := Request(EngineRequest("", array("i", prompt), SamplingParams(), 0), print)
    )
    request.tokens.extend(output)
    return request


def drafted(drafter, request, size=3):
    return drafter.propose([request], None, size)[0].tokens


def test_drafts_come_from_the_prompt_the_output_siblings_and_earlier_rollouts():
    drafter, prompt = NgramDrafter(1000), [1, 2, 3, 4, 5]
    first, sibling = joined(drafter, prompt, [9, 2, 3]), joined(drafter, prompt, [20, 21, 22, 23])
    assert drafted(drafter, first, 2) == [4, 5]
    first.tokens.extend([10, 11, 12, 10, 11])
    assert drafted(drafter, first) == [12, 10, 11]
    first.tokens.extend([20, 21])
    assert drafted(drafter, first) == [22, 23]
    assert drafted(drafter, joined(drafter, [7], [20, 21])) == []
    sibling.tokens.append(24)
    drafter.leave(sibling)
    assert drafted(drafter, first) == [22, 23, 24]
    drafter.leave(first)
    assert drafted(drafter, joined(drafter, prompt, [9]), 4) == [2, 3, 10, 11]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10**6), capacity=st.sampled_from([0, 90, 400]))
def test_a_draft_was_seen_under_its_own_prompt_and_memory_is_bounded(seed, capacity):
    rng, drafter, running = random.Random(seed), NgramDrafter(capacity), []
    texts = {prompt: [] for prompt in range(4)}
    for _ in range(150):
        if not running or rng.random() < 0.15:
            running.append(request := joined(drafter, [prompt := rng.randrange(4)]))
            texts[prompt].append(request.tokens)
        request = rng.choice(running)
        request.tokens.extend(rng.choices(range(12), k=rng.randrange(4)))
        text = [*request.tokens, *drafted(drafter, request)]
        seen = {(*each[i : i + 2],) for each in texts[text[0]] for i in range(len(each))}
        assert all((*text[i - 1 : i + 1],) in seen for i in range(len(request.tokens), len(text)))
        if rng.random() < 0.15:
            running.remove(request)
            drafter.leave(request)
        assert sum(len(each) for kept in drafter._finished.values() for each in kept) <= capacity
    for request in running:
        drafter.leave(request)
    assert not (drafter._groups or drafter._keys or drafter._num_indexed)


def test_the_index_stops_growing_at_its_limit(monkeypatch):
    monkeypatch.setattr(ngrams, "_MAX_INDEXED_TOKENS", 50)
    drafter = NgramDrafter(0)
    drafter.propose([joined(drafter, range(i, i + 40)) for i in range(3)], None, 3)
    assert [each.num_indexed for each in drafter._groups.values()] == [40, 10, 0]


def settled_size(rate, rows, cost):
    """What it chooses in the end, where each drafted token is right at `rate`."""
    rng, pace, sizes = random.Random(0), DraftLengthTuner(7, max_rows=512, free_rows=256), []
    for _ in range(600):
        length = next((n for n in range(7) if rng.random() >= rate), 7)
        pace.acceptance.record(Draft.chain([0] * 7), [*range(1, length + 1)])
        sizes.append(size := pace.choose(rows))
        pace.record(rows, size, cost(size))
    return max({*sizes[300:]}, key=sizes[300:].count), sizes


def test_the_size_of_drafts_follows_acceptance_rows_and_measured_time():
    for rate, rows, overhead in [
        (0.9, 1, 0.1),
        (0.5, 4, 0.2),
        (0.7, 64, 0.2),
        (0.3, 200, 0),
        (0.6, 1, 3),
    ]:

        def cost(size, rows=rows, overhead=overhead):
            return 1 + bool(size) * overhead + rows * size / (rows + 100)

        def gain(size, rate=rate, cost=cost):
            return sum(rate**n for n in range(size + 1)) / cost(size)

        size, _ = settled_size(rate, rows, cost)
        assert gain(size) > 0.95 * max(map(gain, range(8)))
    assert not any(settled_size(0, 1, lambda _: 1)[1])
    assert not any(settled_size(0.9, 400, lambda _: 1)[1])  # they would not fit in a step


def test_a_requests_rows_share_its_keys_unless_siblings_share_more():
    table = np.arange(600).reshape(2, 300)
    table[1, :256] = table[0, :256]
    drafts, ones = [Draft.chain([1, 2, 3]), Draft()], np.ones(2, int)
    for shared, sizes, lengths in [(4096, [5], [4096]), (32, [4, 1], [4199, 4099])]:
        batch = Batch(ones, np.array([4200, 4100]), table, samplers="ab")
        batch.group_sizes, batch.shared_lens = np.array([2]), np.array([shared])
        widened = with_drafts(batch, drafts, 10)
        assert (widened.group_sizes.tolist(), widened.shared_lens.tolist()) == (sizes, lengths)
        assert widened.kv_lens.tolist() == [4200, 4201, 4202, 4203, 4100]
