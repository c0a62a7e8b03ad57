"""What the sampling kernel and its reference share: per-request state, and the noise's layout."""

from typing import NamedTuple

import torch

CHUNK = 4096  # a draw picks one chunk of the vocabulary, and then a token within it

# Noise is splitmix64 of a counter, so no generator state exists to be disturbed.
GOLDEN = 0x9E3779B97F4A7C15
MIX_1 = 0xBF58476D1CE4E5B9
MIX_2 = 0x94D049BB133111EB

# Bits of `SamplingState.marks`.
SEEN = 1  # in the prompt or the output: the repetition penalty applies
GENERATED = 2  # in the output: the presence penalty has been charged
STOP = 4  # ends the request: banned before `min_position`


class Settings(NamedTuple):
    """One row of `SamplingState.settings`. The defaults are greedy."""

    temperature: float = 0.0
    top_k: float = 0.0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    min_position: float = 0.0
    is_adjusted: float = 0.0  # whether this request slot's `offsets`, `marks` and `allowed` count


class SamplingState(NamedTuple):
    """Tensors with one row for each request slot. Sampling keeps them current without the host."""

    settings: torch.Tensor  # [request slot, Settings] fp32
    keys: torch.Tensor  # [request slot] int64, the hash of the seed and the sample's number
    last_tokens: torch.Tensor  # [request slot] int32, the next decode step's input
    offsets: torch.Tensor  # [request slot, vocab] fp32, logit bias less the additive penalties
    marks: torch.Tensor  # [request slot, vocab] uint8
    allowed: torch.Tensor  # [request slot, word] int32, the tokens that a grammar allows next


def words_for(vocab_size: int) -> int:
    """A set of tokens has a bit for each, 32 to a word, lowest first."""
    return -(-vocab_size // 32)
