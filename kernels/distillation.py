"""The gradient that draws a draft head's distributions towards the model's."""

import torch
import triton
import triton.language as tl

from sidecar.kernels.logit_rows import CHUNK, LOWEST, add_chunk


@triton.jit
def _scores(logits_ptr, ids, inv_temperature, VOCAB: tl.constexpr):
    return tl.load(logits_ptr + ids, ids < VOCAB, -float("inf")).to(tl.float32) * inv_temperature


@triton.jit
def _distill(
    logits_ptr, wanted_ptr, temperatures_ptr, out_ptr, agreements_ptr, l1_share, VOCAB: tl.constexpr
):  # fmt: skip
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK)
    logits_ptr += row * VOCAB
    wanted_ptr += row * VOCAB
    inv_temperature = 1 / tl.load(temperatures_ptr + row)
    top, total = tl.full([], LOWEST, tl.float32), tl.zeros([], tl.float32)
    for start in range(0, VOCAB, CHUNK):
        scores = _scores(logits_ptr, start + lanes, inv_temperature, VOCAB)
        top, total = add_chunk(top, total, scores, 1.0)
    log_total = top + tl.log(total)

    short, shared = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    for start in range(0, VOCAB, CHUNK):
        ids = start + lanes
        ours = tl.exp(_scores(logits_ptr, ids, inv_temperature, VOCAB) - log_total)
        theirs = tl.load(wanted_ptr + ids, ids < VOCAB, 0.0).to(tl.float32)
        short += tl.where(ours < theirs, ours, 0.0)
        shared += tl.minimum(ours, theirs)
    tl.store(agreements_ptr + row, tl.sum(shared))
    short_mass = tl.sum(short)

    for start in range(0, VOCAB, CHUNK):
        ids = start + lanes
        ours = tl.exp(_scores(logits_ptr, ids, inv_temperature, VOCAB) - log_total)
        theirs = tl.load(wanted_ptr + ids, ids < VOCAB, 0.0).to(tl.float32)
        of_l1 = 2 * ours * (short_mass - (ours < theirs).to(tl.float32))
        grad = l1_share * of_l1 + (1 - l1_share) * (ours - theirs)
        tl.store(out_ptr + row * VOCAB + ids, grad, ids < VOCAB)


def distill(
    logits: torch.Tensor, wanted: torch.Tensor, temperatures: torch.Tensor, l1_share: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row, a loss's gradient at `logits / temperatures`, and the two sides' shared mass.

    The loss mixes the L1 distance to the probabilities `wanted` with the KL divergence from them.
    """
    logits, agreements = logits.contiguous(), torch.empty_like(temperatures)
    out = torch.empty_like(logits)
    _distill[(len(logits),)](
        logits, wanted, temperatures, out, agreements, l1_share, logits.shape[1], num_warps=8
    )
    return out, agreements
