"""Puts the features of images and videos where a step has their placeholders."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from sidecar.models.vision import VisionTower
from sidecar.protocol.images import ProcessedImage, PromptImages
from sidecar.scheduler.batch import Batch


class ImageFeatures:
    """Runs the vision tower: once for each image, however many rows and chunks have it."""

    def __init__(self, tower: VisionTower) -> None:
        self._tower, self.has_rope_positions = tower, tower.spec.is_qwen
        self.sees_ahead = tower.spec.sees_ahead
        self._unfinished: dict[bytes, torch.Tensor] = {}

    def forget(self) -> None:
        """The weights change, or the memory is wanted."""
        self._unfinished = {}

    def fill_in(self, embedded: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Deep features widen the rows, on every rank."""
        if (deep := self._tower.spec.deep_layers) and "has_embeddings" in batch.extras:
            embedded = functional.pad(embedded, (0, deep * embedded.shape[1]))
        known, self._unfinished = self._unfinished, {}
        for first, image, rows in image_spans(batch):
            if image.digest not in known:
                known[image.digest] = self._tower.encode(image)
            own = known[image.digest][rows]  # which leaves a token its per-layer inputs
            embedded[first : first + len(own), : own.shape[1]] = own
            if rows.stop < image.num_tokens:
                self._unfinished[image.digest] = known[image.digest]
        return embedded


def image_spans(batch: Batch) -> Iterator[tuple[int, ProcessedImage, slice]]:
    """A token of the batch, and the rows of an image's features that start there."""
    for first, start, end, images in _rows_with_images(batch):
        for place, image in images.placed:
            low, high = max(start, place), min(end, place + image.num_tokens)
            if low < high:
                yield first + low - start, image, slice(low - place, high - place)


def last_keys(batch: Batch, sees_ahead: tuple[bool, bool]) -> np.ndarray:
    """`[2, token]`: the last key that each token sees in full layers, and in sliding windows."""
    positions = batch.token_places()[0]
    ahead = positions.copy()
    for first, image, rows in image_spans(batch):
        assert rows.stop == image.num_tokens, "a chunk ends within an image"
        end = first + rows.stop - rows.start
        ahead[first:end] = positions[end - 1]
    return np.stack([ahead if each else positions for each in sees_ahead])


def rope_positions(batch: Batch, positions: np.ndarray) -> np.ndarray:
    """`[token, 3]`, for M-RoPE."""
    turned = positions[:, None].repeat(3, axis=1)
    for first, start, end, images in _rows_with_images(batch):
        if (given := images.rope_positions) is not None:
            own, known = turned[first : first + end - start], given[:, start:end].T
            own += images.rope_shift
            own[: len(known)] = known
    return turned


def _rows_with_images(batch: Batch) -> Iterator[tuple[int, int, int, PromptImages]]:
    """Each one's first token in the batch, and where it starts and ends in its sequence."""
    first = 0
    for owner, count, end in zip(
        batch.owners, batch.query_lens.tolist(), batch.kv_lens.tolist(), strict=False
    ):
        if owner.images:
            yield first, end - count, end, owner.images
        first += count
