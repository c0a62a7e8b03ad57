import random
from array import array

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.protocol.generate import EngineRequest
from sidecar.protocol.sampling_params import SamplingParams
from sidecar.scheduler.batch import Batch
from sidecar.scheduler.request import Request
from sidecar.speculative.draft_length import DraftLengthTuner
from sidecar.speculative.draft_rows import with_drafts
from sidecar.speculative.ngram_corpus import NgramCorpus
from tests.speculative.drafters import NGRAM, total
from tests.tiny import random_prompt


def joined(corpus, prompt):
    request = Request(EngineRequest("", array("i", prompt), SamplingParams(), 0), print)
    corpus.join(request)
    return request


def pairs(texts):
    """Each token with the five before it."""
    return {(*each[at - 5 : at + 1],) for each in texts for at in range(5, len(each))}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(seed=st.integers(0, 10**6), capacity=st.sampled_from([0, 90, 400]))
def test_the_corpus_gives_a_prompt_its_own_texts_and_is_bounded(seed, capacity):
    rng, corpus, running = random.Random(seed), NgramCorpus(capacity), []
    texts, read = ({prompt: [] for prompt in range(4)} for _ in range(2))
    for _ in range(150):
        if not running or rng.random() < 0.15:
            running.append(request := joined(corpus, [prompt := rng.randrange(4)]))
            texts[prompt].append(request.tokens)
        request = rng.choice(running)
        request.tokens.extend(rng.choices(range(12), k=rng.randrange(4)))
        if rng.random() < 0.05:
            corpus.rewind()
            read = {prompt: [] for prompt in range(4)}
        if rng.random() < 0.5:
            read[prompt := request.tokens[0]] += [text for _, text in corpus.read([request])]
            alive = [each.tokens for each in running if each.tokens[0] == prompt]
            least, most = (pairs([-1] * 5 + [*x] for x in xs) for xs in (alive, texts[prompt]))
            assert least <= pairs(read[prompt]) <= most
        if rng.random() < 0.15:
            running.remove(request)
            corpus.leave(request)
        assert sum(len(each) for kept in corpus._finished.values() for each in kept) <= capacity
    for request in running:
        corpus.leave(request)
    assert not (corpus._groups or corpus.salts)


def test_earlier_rollouts_of_a_prompt_are_drafted_from_after_a_handover(start, tiny):
    engine, prompt = start(tiny, **NGRAM), random_prompt(9)
    params = {"max_new_tokens": 42, "temperature": 9.0, "sampling_seed": 1, "ignore_eos": True}
    first = engine.generate(None, params, prompt)
    with engine.handover(tiny.model):
        pass
    again = engine.generate(None, params, prompt)
    assert again["output_ids"] == first["output_ids"]
    assert (
        total([first], "spec_num_correct_drafts")
        < 3
        < 25
        < total([again], "spec_num_correct_drafts")
    )


def settled_size(rate, rows, cost, steps=600):
    """What it chooses in the end, where each drafted token is right at `rate`."""
    rng, tuner, sizes = np.random.default_rng(0), DraftLengthTuner(7, 512, free_rows=256), []
    for step in range(steps):
        sizes.append(size := tuner.choose(rows, 0.01))
        right = rng.geometric(1 - (rate(step) if callable(rate) else rate), rows) - 1
        tuner.acceptance.record(np.full(rows, size), right.clip(max=size))
        tuner.record(rows, size, cost(size))
    return max({*sizes[-300:]}, key=sizes[-300:].count), sizes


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
    assert not any(settled_size(0.9, 400, lambda _: 1)[1])  # they would not fit in a step


def test_useless_drafts_are_seldom_tried_and_start_again_once_they_are_right():
    assert np.count_nonzero(settled_size(0, 16, lambda _: 1, steps=3000)[1]) < 20
    assert settled_size(lambda step: 0.8 * (step > 1500), 16, lambda _: 1, steps=3000)[0] > 3


def test_a_requests_rows_share_its_keys_unless_siblings_share_more():
    table = np.arange(600).reshape(2, 300)
    table[1, :256] = table[0, :256]
    for shared, sizes, lengths in [(4096, [5], [4096]), (32, [4, 1], [4199, 4099])]:
        batch = Batch(np.ones(2, int), np.array([4200, 4100]), table, samplers="ab")
        batch.group_sizes, batch.shared_lens = np.array([2]), np.array([shared])
        widened = with_drafts(batch, np.array([3, 0]), np.array([0, 2]), 10)
        assert (widened.group_sizes.tolist(), widened.shared_lens.tolist()) == (sizes, lengths)
        assert widened.kv_lens.tolist() == [4200, 4201, 4202, 4203, 4102]
