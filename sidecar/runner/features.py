"""Puts the features of images and videos where a step has their placeholders."""

from collections.abc import Iterator

import numpy as np
import torch

from sidecar.models.vision import Tower
from sidecar.pictures import Picture, Pictures
from sidecar.scheduler.batch import Batch


class PictureFeatures:
    """A picture is encoded once for a step, and once for all the chunks that it spans."""

    def __init__(self, tower: Tower) -> None:
        self._tower, self.has_rope_positions = tower, tower.spec.is_qwen
        self._unfinished: dict[bytes, torch.Tensor] = {}

    def forget(self) -> None:
        """The weights change, or the memory is wanted."""
        self._unfinished = {}

    def fill_in(self, embedded: torch.Tensor, batch: Batch) -> None:
        known, self._unfinished = self._unfinished, {}
        for first, picture, rows in picture_spans(batch):
            if picture.digest not in known:
                known[picture.digest] = self._tower.encode(picture)
            embedded[first : first + rows.stop - rows.start] = known[picture.digest][rows]
            if rows.stop < picture.num_tokens:
                self._unfinished[picture.digest] = known[picture.digest]


def picture_spans(batch: Batch) -> Iterator[tuple[int, Picture, slice]]:
    """A token of the batch, and the rows of a picture's features that start there."""
    for first, start, end, pictures in _rows_with_pictures(batch):
        for place, picture in pictures.placed:
            low, high = max(start, place), min(end, place + picture.num_tokens)
            if low < high:
                yield first + low - start, picture, slice(low - place, high - place)


def rope_positions(batch: Batch, positions: np.ndarray) -> np.ndarray:
    """`[token, 3]`, for M-RoPE."""
    turned = positions[:, None].repeat(3, axis=1)
    for first, start, end, pictures in _rows_with_pictures(batch):
        if (given := pictures.rope_positions) is not None:
            own, known = turned[first : first + end - start], given[:, start:end].T
            own += pictures.rope_shift
            own[: len(known)] = known
    return turned


def _rows_with_pictures(batch: Batch) -> Iterator[tuple[int, int, int, Pictures]]:
    """Each one's first token in the batch, and where it starts and ends in its sequence."""
    first = 0
    for owner, count, end in zip(
        batch.owners, batch.query_lens.tolist(), batch.kv_lens.tolist(), strict=False
    ):
        if owner.pictures:
            yield first, end - count, end, owner.pictures
        first += count
