"""For trainers that replay top-p: the tokens each draw chose among, and its logprob there."""

from typing import NamedTuple

import numpy as np
import torch

from sidecar.errors import RequestError
from sidecar.kernels.ops import Ops
from sidecar.kernels.sampling_state import SamplingState
from sidecar.runner.transfer import to_device, to_host
from sidecar.scheduler.request import Request

MAX_IDS_PER_SAMPLE = 2**24


class TopPSets(NamedTuple):
    """A bit for each token that a row could have drawn, on its way to the host."""

    rows: list[int]  # of the step
    words: torch.Tensor
    log_shares: torch.Tensor

    def read(self, samples: list[list[float]]) -> dict[int, bytes]:
        """Each row's set. This renormalises its logprob in `samples`."""
        words = self.words.numpy()
        tokens, logprobs = np.array([samples[row] for row in self.rows]).T
        cells, shifts = np.divmod(tokens.astype(np.int64), 32)
        places, bits = (np.arange(len(words)), cells), (1 << shifts).astype(np.int32)
        # Rounding at the edge of the set may have let a token be drawn from just outside it.
        outside = np.where(words[places] & bits, -np.inf, logprobs)
        words[places] |= bits
        with np.errstate(invalid="ignore"):
            logprobs = np.minimum(logprobs - np.logaddexp(self.log_shares.numpy(), outside), 0)
        for row, logprob in zip(self.rows, logprobs.tolist(), strict=True):
            samples[row][1] = logprob
        return dict(zip(self.rows, _ids(words), strict=True))


def keep_top_p_set(request: Request, ids: bytes) -> None:
    request.top_p_sets.append(ids)
    request.top_p_bytes += len(ids)
    if request.top_p_bytes > 4 * MAX_IDS_PER_SAMPLE:
        problem = f"the top-p sets of {request.rid!r} hold over {MAX_IDS_PER_SAMPLE} ids"
        request.sink(RequestError(f"{problem}; lower top_p, or set top_k"))


def find_top_p_sets(
    ops: Ops,
    samplers: list[Request],
    logits: torch.Tensor,
    req_slots: torch.Tensor,
    positions: torch.Tensor,
    state: SamplingState,
) -> TopPSets | None:
    rows = [row for row, request in enumerate(samplers) if request.returns_top_p_sets]
    if not rows:
        return None
    if len(rows) < len(samplers):
        picked = to_device(np.array(rows), logits.device)
        logits, req_slots, positions = logits[picked], req_slots[picked], positions[picked]
    found = ops.nucleus(logits, req_slots[: len(rows)], positions[: len(rows)], state)
    return TopPSets(rows, *map(to_host, found))


def _ids(words: np.ndarray) -> list[bytes]:
    """Most words are empty, so only the others are unpacked."""
    filled = np.flatnonzero(words != 0)
    bits = np.flatnonzero(np.unpackbits(words.ravel()[filled].view(np.uint8), bitorder="little"))
    rows, ids = np.divmod(filled[bits >> 5] * 32 + (bits & 31), words.shape[1] * 32)
    packed, ends = ids.astype("<i4").tobytes(), (4 * np.bincount(rows).cumsum()).tolist()
    return [packed[start:end] for start, end in zip([0, *ends], ends, strict=False)]
