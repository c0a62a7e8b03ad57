"""Images and videos after processing, and where they stand in a prompt."""

import functools
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class ProcessedImage:
    """An image or a video, as the vision tower takes it."""

    kind: str  # "image" or "video"
    digest: bytes  # of all that decides its features and its rope positions
    num_tokens: int  # placeholders that it fills, all adjacent
    inputs: dict[str, np.ndarray]  # for the tower


@dataclass(frozen=True, eq=False)
class PromptImages:
    """The images and videos of one prompt, and their places in it."""

    placed: tuple[tuple[int, ProcessedImage], ...]  # each one's first token, ascending
    rope_positions: np.ndarray | None  # int32 [3, prompt length], for families with M-RoPE

    @functools.cached_property
    def rope_shift(self) -> int:
        """From the index of a token after the prompt, to its position on all axes."""
        if (positions := self.rope_positions) is None:
            return 0
        first, last = self.placed[-1]
        ends_in_text = first + last.num_tokens < positions.shape[1]
        return int(positions[0, -1] if ends_in_text else positions.max()) + 1 - positions.shape[1]
