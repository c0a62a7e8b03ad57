"""The towers of Gemma 3 and 4, whose images stand between two marks and may see ahead."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sidecar.errors import ConfigError
from sidecar.models.vision import Frame, VisionSpec

_MOST_GEMMA4_TOKENS = 1120  # of the budgets that its processor allows


@dataclass(frozen=True)
class Gemma3Vision(VisionSpec):
    """SigLIP, pooled to the same number of tokens for every image."""

    def check_tower(self) -> None:
        if (kind := self.hf_config.vision_config.model_type) != "siglip_vision_model":
            raise ConfigError(f"vision tower {kind!r} is not supported; use siglip_vision_model")
        count = self.hf_config.mm_tokens_per_image
        side = int(max(count, 1) ** 0.5)
        if side**2 != count or self._tile_side % side:
            raise ConfigError(f"mm_tokens_per_image {count} is no square that the patches pool to")

    @property
    def frame(self) -> Frame:
        config = self.hf_config
        return Frame(config.boi_token_id, config.eoi_token_id, config.boi_token_id, "\n\n")

    @property
    def sees_ahead(self) -> tuple[bool, bool]:
        return True, True

    @property
    def longest_span(self) -> int:
        return self.hf_config.mm_tokens_per_image

    def activation_bytes(self, num_tokens: int, itemsize: int) -> int:
        return super().activation_bytes(self._tile_side**2, itemsize)

    @property
    def _tile_tokens(self) -> int:
        return self.hf_config.mm_tokens_per_image


@dataclass(frozen=True)
class Gemma4Vision(VisionSpec):
    """An image keeps its aspect ratio, and its patches are padded to the processor's budget."""

    def check_tower(self) -> None:
        if (kind := self.hf_config.vision_config.model_type) != "gemma4_vision":
            raise ConfigError(f"vision tower {kind!r} is not supported; use gemma4_vision")

    @property
    def frame(self) -> Frame:
        config = self.hf_config
        return Frame(config.boi_token_id, config.eoi_token_id, config.image_token_id)

    @property
    def sees_ahead(self) -> tuple[bool, bool]:
        return False, self.hf_config.text_config.use_bidirectional_attention == "vision"

    @property
    def longest_span(self) -> int:
        return _MOST_GEMMA4_TOKENS * any(self.sees_ahead)

    def activation_bytes(self, num_tokens: int, itemsize: int) -> int:
        vision = self.hf_config.vision_config
        tokens = min(num_tokens, _MOST_GEMMA4_TOKENS)
        patches = tokens * vision.pooling_kernel_size**2
        floats = 3 * vision.patch_size**2 + 8 * vision.hidden_size + 4 * tokens  # with the pooling
        mask = (1 + itemsize) * patches
        return patches * (4 * floats + itemsize * 4 * vision.intermediate_size + mask)

    def count_tokens(self, kind: str, inputs: Mapping[str, np.ndarray]) -> int:
        is_real = (inputs["positions"] >= 0).all(-1)
        return int(is_real.sum()) // self.hf_config.vision_config.pooling_kernel_size**2

    def _add_tower(self, module: Any, part: Any) -> None:
        from transformers import Gemma4VisionModel

        config = module.config
        module.vision_tower = Gemma4VisionModel(config.vision_config)
        module.embed_vision = part(config.vision_config, config.text_config)


GEMMA_VISION = {"gemma3": Gemma3Vision, "gemma4": Gemma4Vision}
