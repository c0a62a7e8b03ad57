"""Llama 3.2 Vision's tower. An image has one token, and cross-attention reads its features."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sidecar.errors import ConfigError
from sidecar.models.layout import Renames
from sidecar.models.vision import VisionSpec

_UNPREDICTED_TOKENS = 8  # which the embedding has, and the head lacks


@dataclass(frozen=True)
class MllamaVision(VisionSpec):
    """Each image is cut into tiles, and padded to `max_num_tiles` of them."""

    def check_tower(self) -> None:
        if 0 in self.hf_config.text_config.cross_attention_layers:
            raise ConfigError("cross_attention_layers has the first layer, which counts positions")

    @property
    def num_token_ids(self) -> int:
        return self.hf_config.text_config.vocab_size + _UNPREDICTED_TOKENS

    @property
    def renames(self) -> Renames:
        return ()  # the layout has transformers' own

    def activation_bytes(self, num_tokens: int, itemsize: int) -> int:
        """The tower's, or else what one image adds to the cross-attention of `num_tokens`."""
        vision, text = self.hf_config.vision_config, self.hf_config.text_config
        patches = vision.max_num_tiles * (self._tile_side**2 + 8)
        states = (vision.num_hidden_layers + vision.num_global_layers + 9) * vision.hidden_size
        tower = itemsize * (states + 3 * vision.intermediate_size + 3 * patches)
        scores = num_tokens * text.num_attention_heads * (4 + 2 * itemsize)
        return patches * max(tower, scores)

    def count_tokens(self, kind: str, inputs: Mapping[str, np.ndarray]) -> int:
        vision, shape = self.hf_config.vision_config, inputs["pixels"].shape
        if shape[2:] != (expected := (vision.max_num_tiles, 3, *[vision.image_size] * 2)):
            raise ConfigError(
                f"the image processor gives the shape {list(shape)}, and the vision tower takes "
                f"one that ends in {list(expected)}"
            )
        return 1

    def _add_tower(self, module: Any, part: Any) -> None:
        vision, text = module.config.vision_config, module.config.text_config
        module.vision_model = part(vision)
        module.multi_modal_projector = torch.nn.Linear(vision.vision_output_dim, text.hidden_size)
