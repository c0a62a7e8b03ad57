import math

import pytest
import torch

pytest.importorskip("triton")

from sidecar.kernels import sampling, scoring
from sidecar.kernels.nucleus import nucleus
from sidecar.kernels.reference import sampling as reference
from sidecar.kernels.sampling_state import SamplingState, Settings, words_for

CASES = [
    Settings(),
    Settings(1.0),
    Settings(0.6),
    Settings(1e-5),
    Settings(1.0, top_k=2),
    Settings(1.3, top_k=50),
    Settings(1.3, top_k=100),  # more than 9,000 tokens have runs
    Settings(1.0, top_k=3000, is_adjusted=1),
    Settings(1.0, top_p=0.3),
    Settings(1.0, top_p=1e-30),
    Settings(0.8, min_p=0.1),
    Settings(1.0, min_p=1.0),
    Settings(1.5, top_k=20, top_p=0.6, min_p=0.05),
    Settings(0.0, repetition_penalty=1.5, frequency_penalty=0.5, is_adjusted=1),
    Settings(1.0, top_k=5, presence_penalty=2.0, min_position=100, is_adjusted=1),
]


def make_state(cases, vocab, device):
    generator = torch.Generator().manual_seed(1)
    req_slots = len(cases)
    tensors = (
        torch.tensor(cases, dtype=torch.float32),
        torch.randint(-(2**63), 2**63 - 1, (req_slots,), generator=generator),
        torch.zeros(req_slots, dtype=torch.int32),
        torch.randn(req_slots, vocab, generator=generator),
        torch.randint(0, 8, (req_slots, vocab), generator=generator, dtype=torch.uint8),
        torch.randint(-(2**31), 2**31, (req_slots, words_for(vocab)), generator=generator).int(),
    )
    return SamplingState(*(tensor.to(device) for tensor in tensors))


@pytest.mark.parametrize("vocab", [61, 9000, pytest.param(151_936, marks=pytest.mark.gpu)])
def test_kernel_and_reference_draw_the_same_tokens_and_keep_the_same_state(target, vocab):
    state, reference_state = (make_state(CASES, vocab, target.device) for _ in range(2))
    req_slots = target.ints(torch.randperm(len(CASES)))
    out, reference_out = torch.empty(2, len(CASES), 2, device=target.device)
    for position in (98, 99, 100):
        logits = 2 * target.randn(len(CASES), vocab)
        positions = torch.full_like(req_slots, position)
        sampling.sample(logits, req_slots, positions, state, out)
        reference.sample(logits, req_slots, positions, reference_state, reference_out)
        assert out[:, 0].tolist() == reference_out[:, 0].tolist()
        torch.testing.assert_close(out[:, 1], reference_out[:, 1], atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(state, reference_state)


@pytest.mark.parametrize("vocab", [61, 9000])
def test_kernel_and_reference_keep_the_same_nucleus_and_draws_fall_within_it(target, vocab):
    state, req_slots = make_state(CASES, vocab, target.device), target.ints(range(len(CASES)))
    logits, out = 2 * target.randn(len(CASES), vocab), torch.empty(len(CASES), 2).to(target.device)
    words, log_shares = nucleus(logits, req_slots, req_slots, state)
    reference_words, reference_log_shares = reference.nucleus(logits, req_slots, req_slots, state)
    assert words.tolist() == reference_words.tolist()
    torch.testing.assert_close(log_shares, reference_log_shares, atol=1e-5, rtol=1e-5)
    sampling.sample(logits, req_slots, req_slots, state, out)
    for row, token in zip(words.tolist(), out[:, 0].int().tolist(), strict=True):
        assert row[token // 32] >> token % 32 & 1


def test_top_k_keeps_ties_and_tokens_that_crowd_into_one_run(target):
    cases = [Settings(1.0, top_k=k) for k in (1, 7, 40, 200)]
    state, req_slots = make_state(cases, 9000, target.device), target.ints(range(len(cases)))
    logits = target.randn(len(cases), 9000).mul(4).round()
    logits[:, 300:330] += 20
    logits[:, 2000:] = -math.inf
    words, _ = nucleus(logits, req_slots, req_slots, state)
    for case, row, kept in zip(cases, logits, words.tolist(), strict=True):
        expected = row >= row.topk(int(case.top_k)).values[-1]
        assert [bool(kept[i // 32] >> i % 32 & 1) for i in range(9000)] == expected.tolist()


@pytest.mark.parametrize("sample", [sampling.sample, reference.sample], ids=["kernel", "reference"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_row_that_is_not_finite_gives_nan_and_a_valid_token(target, sample, poison):
    logits = target.randn(len(CASES), 9000)
    logits[1:, 4500] = poison
    req_slots = target.ints(range(len(CASES)))
    out = torch.empty(len(CASES), 2, device=target.device)
    state = make_state(CASES, 9000, target.device)
    (nucleus if sample is sampling.sample else reference.nucleus)(
        logits, req_slots, req_slots, state
    )
    sample(logits, req_slots, req_slots, state, out)
    assert out[0, 0] == logits[0].argmax()
    assert out[0, 1].isfinite()
    assert out[1:, 1].isnan().all()
    assert not out[1:, 0].any()


@pytest.mark.parametrize("module", [scoring, reference])
@pytest.mark.parametrize("vocab", [61, 20_000])
def test_a_sample_is_rescored_to_the_bits_of_score(target, module, vocab):
    state, logits = make_state(CASES[:4], vocab, target.device), 3 * target.randn(4, vocab)
    logits[:, 7], tokens = -math.inf, target.ints([3, vocab - 1, 0, 5]).long()
    samples = torch.stack([tokens.float(), logits.new_tensor([0, 0, 0, math.nan]).float()], 1)
    module.rescore(logits, target.ints([2, 0, 1, 1]), state, samples)
    temperatures = samples.new_tensor([0.6, 1, 1, 1])
    assert samples[3, 1].isnan() and torch.equal(samples[:, 0], tokens.float())
    assert torch.equal(samples[:3, 1], module.score(logits, temperatures, tokens)[:3])
    exact = (logits.double() / temperatures[:, None]).log_softmax(1)[range(3), tokens[:3]]
    torch.testing.assert_close(samples[:3, 1].double(), exact, atol=2e-5, rtol=1e-6)
