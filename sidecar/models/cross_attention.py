"""Runs Llama 3.2 Vision one sequence at a time, with its images behind cross-attention."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from sidecar.models.meta_model import assign_weights
from sidecar.models.unpaged import Sequence, UnpagedDecoder
from sidecar.models.vision import VisionSpec
from sidecar.protocol.images import ProcessedImage, PromptImages


@dataclass
class _SeeingSequence(Sequence):
    """Its features wait on the host, as the pool does not count them."""

    features: list[torch.Tensor] = field(kw_only=True)  # of each image: [tile, patch, hidden]
    mask: torch.Tensor = field(kw_only=True)  # [token, image, tile]


class CrossAttendingDecoder(UnpagedDecoder):
    """Keeps no keys or values of images. Each pass makes them again from the features."""

    def __init__(
        self, module: Any, has_cache: bool, spec: VisionSpec, weights: Mapping[str, torch.Tensor]
    ) -> None:
        super().__init__(module, has_cache)
        self._tower = assign_weights(spec.meta_model(), weights, "model.")
        self._layers = spec.hf_config.text_config.cross_attention_layers
        module.model.vision_model = self._tower.vision_model  # which says how to widen a mask

    def begin(
        self, token_ids: torch.Tensor, images: PromptImages | None, known: dict[bytes, torch.Tensor]
    ) -> Sequence:
        if images is None:
            return super().begin(token_ids, images, known)
        for _, image in images.placed:
            if image.digest not in known:
                known[image.digest] = self._encode(image, token_ids.device)
        features = [known[image.digest] for _, image in images.placed]
        return _SeeingSequence(token_ids[:0], features=features, mask=_mask(images))

    def extend(
        self, sequence: Sequence, token_ids: torch.Tensor, num_logits: int, **inputs: Any
    ) -> torch.Tensor:
        if not isinstance(sequence, _SeeingSequence):
            return super().extend(sequence, token_ids, num_logits)
        device, length = token_ids.device, len(sequence.token_ids) + len(token_ids)
        rows = torch.arange(length).clamp(max=len(sequence.mask) - 1)
        logits = super().extend(
            sequence, token_ids, num_logits,
            cross_attention_states=torch.cat([each.to(device) for each in sequence.features]),
            cross_attention_mask=sequence.mask[None, rows].to(device),
        )  # fmt: skip
        for layer in self._layers if sequence.cache is not None else ():
            sequence.cache.layers[layer] = type(sequence.cache.layers[layer])()
        return logits

    def _encode(self, image: ProcessedImage, device: torch.device) -> torch.Tensor:
        given = {name: torch.tensor(each, device=device) for name, each in image.inputs.items()}
        output = self._tower.vision_model(given["pixels"], given["ratio"], given["tiles"])
        return self._tower.multi_modal_projector(output.last_hidden_state)[0, 0].cpu()


def _mask(images: PromptImages) -> torch.Tensor:
    """The tiles that each token sees. Those after the last image see what its token does."""
    from transformers.models.mllama import processing_mllama as processing

    places = [place for place, _ in images.placed]
    tiles = [image.inputs["tiles"].ravel() for _, image in images.placed]
    is_image = np.isin(np.arange(places[-1] + 1), places).astype(int).tolist()
    spans = processing.get_cross_attention_token_mask(is_image, 1)
    mask = processing.convert_sparse_cross_attention_mask_to_dense(
        [spans], [[int(each.sum()) for each in tiles]], len(tiles[0]), len(is_image)
    )
    return torch.from_numpy(mask[0])
