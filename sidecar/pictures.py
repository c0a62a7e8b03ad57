"""Images and videos after processing, and where they stand in a prompt."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Picture:
    kind: str  # "image" or "video"
    digest: bytes  # of all that decides its features and its rope positions
    num_tokens: int  # placeholders that it fills, all adjacent
    inputs: dict[str, np.ndarray]  # for the tower


@dataclass(frozen=True, eq=False)
class Pictures:
    """Those of one prompt."""

    placed: tuple[tuple[int, Picture], ...]  # each one's first token, ascending
    rope_positions: np.ndarray | None  # int32 [3, prompt length], for families with M-RoPE
