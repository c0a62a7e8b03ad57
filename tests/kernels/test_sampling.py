import math

import pytest
import torch

pytest.importorskip("triton")

from sidecar.kernels import sampling
from sidecar.kernels.nucleus import nucleus
from sidecar.kernels.sampling_state import SamplingState, Settings, words_for
from sidecar.kernels.twins import sampling as twin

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
    seats = len(cases)
    tensors = (
        torch.tensor(cases, dtype=torch.float32),
        torch.randint(-(2**63), 2**63 - 1, (seats,), generator=generator),
        torch.zeros(seats, dtype=torch.int32),
        torch.randn(seats, vocab, generator=generator),
        torch.randint(0, 8, (seats, vocab), generator=generator, dtype=torch.uint8),
        torch.randint(-(2**31), 2**31, (seats, words_for(vocab)), generator=generator).int(),
    )
    return SamplingState(*(tensor.to(device) for tensor in tensors))


@pytest.mark.parametrize("vocab", [61, 9000, pytest.param(151_936, marks=pytest.mark.gpu)])
def test_kernel_and_twin_draw_the_same_tokens_and_keep_the_same_state(target, vocab):
    state, twin_state = (make_state(CASES, vocab, target.device) for _ in range(2))
    seats = target.ints(torch.randperm(len(CASES)))
    out, twin_out = torch.empty(2, len(CASES), 2, device=target.device)
    for position in (98, 99, 100):
        logits = 2 * target.randn(len(CASES), vocab)
        positions = torch.full_like(seats, position)
        sampling.sample(logits, seats, positions, state, out)
        twin.sample(logits, seats, positions, twin_state, twin_out)
        assert out[:, 0].tolist() == twin_out[:, 0].tolist()
        torch.testing.assert_close(out[:, 1], twin_out[:, 1], atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(state, twin_state)


@pytest.mark.parametrize("vocab", [61, 9000])
def test_kernel_and_twin_keep_the_same_nucleus_and_draws_fall_within_it(target, vocab):
    state, seats = make_state(CASES, vocab, target.device), target.ints(range(len(CASES)))
    logits, out = 2 * target.randn(len(CASES), vocab), torch.empty(len(CASES), 2).to(target.device)
    words, log_shares = nucleus(logits, seats, seats, state)
    twin_words, twin_log_shares = twin.nucleus(logits, seats, seats, state)
    assert words.tolist() == twin_words.tolist()
    torch.testing.assert_close(log_shares, twin_log_shares, atol=1e-5, rtol=1e-5)
    sampling.sample(logits, seats, seats, state, out)
    for row, token in zip(words.tolist(), out[:, 0].int().tolist(), strict=True):
        assert row[token // 32] >> token % 32 & 1


def test_top_k_keeps_ties_and_tokens_that_crowd_into_one_run(target):
    cases = [Settings(1.0, top_k=k) for k in (1, 7, 40, 200)]
    state, seats = make_state(cases, 9000, target.device), target.ints(range(len(cases)))
    logits = target.randn(len(cases), 9000).mul(4).round()
    logits[:, 300:330] += 20
    logits[:, 2000:] = -math.inf
    words, _ = nucleus(logits, seats, seats, state)
    for case, row, kept in zip(cases, logits, words.tolist(), strict=True):
        expected = row >= row.topk(int(case.top_k)).values[-1]
        assert [bool(kept[i // 32] >> i % 32 & 1) for i in range(9000)] == expected.tolist()


@pytest.mark.parametrize("sample", [sampling.sample, twin.sample], ids=["kernel", "twin"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_row_that_is_not_finite_gives_nan_and_a_valid_token(target, sample, poison):
    logits = target.randn(len(CASES), 9000)
    logits[1:, 4500] = poison
    seats = target.ints(range(len(CASES)))
    out = torch.empty(len(CASES), 2, device=target.device)
    state = make_state(CASES, 9000, target.device)
    (nucleus if sample is sampling.sample else twin.nucleus)(logits, seats, seats, state)
    sample(logits, seats, seats, state, out)
    assert out[0, 0] == logits[0].argmax()
    assert out[0, 1].isfinite()
    assert out[1:, 1].isnan().all()
    assert not out[1:, 0].any()
