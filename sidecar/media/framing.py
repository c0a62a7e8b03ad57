"""Puts the tokens around an image that a model's processor puts there."""

from collections.abc import Sequence

import numpy as np

from sidecar.errors import RequestError
from sidecar.models.vision import Frame
from sidecar.protocol.images import ProcessedImage
from sidecar.text.tokenizer import Tokenizer


def framed(
    ids: np.ndarray, frame: Frame, placeholder: int, num_images: int, tokenizer: Tokenizer | None
) -> np.ndarray:
    """If `ids` have a chat template's bare mark for each image, frame a placeholder for each."""
    marks = np.flatnonzero(ids == frame.mark).tolist()
    is_done = ((ids[:-1] == frame.start) & (ids[1:] == placeholder)).any()
    if is_done or len(marks) != num_images:
        return ids
    whole: list[int] = []
    for number, (last, mark) in enumerate(zip([-1, *marks], [*marks, len(ids)], strict=True)):
        text, is_first, is_last = ids[last + 1 : mark].tolist(), not number, mark == len(ids)
        if frame.margin:
            text = _with_margins(
                text, frame.margin * (not is_first), frame.margin * (not is_last), tokenizer
            )
        whole += text if is_last else [*text, frame.start, placeholder, frame.end]
    return np.array(whole, np.int32)


def check_frames(
    ids: np.ndarray, frame: Frame, placed: Sequence[tuple[int, ProcessedImage]]
) -> None:
    for number, (first, image) in enumerate(placed):
        end = first + image.num_tokens
        if not first or ids[first - 1] != frame.start or (ids[end : end + 1] != frame.end).any():
            raise RequestError(
                f"image {number} does not stand between the tokens {frame.start} and {frame.end}; "
                "pass what the model's chat template or its processor makes"
            )


def _with_margins(
    ids: list[int], before: str, after: str, tokenizer: Tokenizer | None
) -> list[int]:
    """The processor adds line breaks to the text, so they share tokens with those beside them."""
    if tokenizer is None:
        raise RequestError("the engine has no tokenizer; pass the ids of the model's processor")

    def spelled(some: list[int]) -> str:
        return tokenizer.decode(some, skip_special=False, space_special=False)

    def encoded(text: str) -> list[int]:
        return tokenizer.encode([text], None, adds_special_tokens=False)[0].ids if text else []

    low, high = 0, len(ids)
    while before and low < high and set(spelled([ids[low]])) == {"\n"}:
        low += 1
    while after and low < high and set(spelled([ids[high - 1]])) == {"\n"}:
        high -= 1
    before, after = before + spelled(ids[:low]), spelled(ids[high:]) + after
    if low == high:
        return encoded(before + after)
    return encoded(before) + ids[low:high] + encoded(after)
