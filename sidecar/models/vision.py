"""Vision towers and projectors: transformers' own modules, computing with the engine's weights."""

import copy
import functools
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from sidecar.errors import ConfigError
from sidecar.models.layout import Parameter, Renames, plain
from sidecar.models.meta_model import assign_weights
from sidecar.protocol.images import ProcessedImage

# Each family's classes in transformers: the backbone, and the part that leads to its hidden size.
VISION_FAMILIES = {
    "gemma3": ("Gemma3Model", "Gemma3MultiModalProjector"),
    "gemma4": ("Gemma4Model", "Gemma4MultimodalEmbedder"),
    "llava": ("LlavaModel", "LlavaMultiModalProjector"),
    "llava_next": ("LlavaNextModel", "LlavaNextMultiModalProjector"),
    "llava_onevision": ("LlavaOnevisionModel", "LlavaOnevisionMultiModalProjector"),
    "mllama": ("MllamaModel", "MllamaVisionModel"),
    "qwen2_vl": ("Qwen2VLModel", "Qwen2VisionTransformerPretrainedModel"),
    "qwen2_5_vl": ("Qwen2_5_VLModel", "Qwen2_5_VisionTransformerPretrainedModel"),
    "qwen3_vl": ("Qwen3VLModel", "Qwen3VLVisionModel"),
    "qwen3_5": ("Qwen3_5Model", "Qwen3_5VisionModel"),
    "qwen3_5_moe": ("Qwen3_5MoeModel", "Qwen3_5MoeVisionModel"),
}
_CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}  # of LLaVA's towers
_TOKEN_TYPES = {"image": 1, "video": 2}


class Frame(NamedTuple):
    """What a processor makes of a chat template's `mark`: placeholders between two tokens."""

    start: int
    end: int
    mark: int
    margin: str = ""  # line breaks on either side


@dataclass(frozen=True)
class VisionSpec:
    """A vision tower's config: its parameters, and the tokens and positions an image takes."""

    hf_config: Any  # the composite one

    def __post_init__(self) -> None:
        for kind, token in self.placeholder_ids.items():
            if not 0 <= token < self.num_token_ids:
                raise ConfigError(f"{kind}_token_id {token} is outside the vocabulary")
        self.check_tower()

    def check_tower(self) -> None:
        config, vision = self.hf_config, self.hf_config.vision_config
        if self.is_qwen:
            name = "hidden_size" if config.model_type == "qwen2_vl" else "out_hidden_size"
            if getattr(vision, name) != config.text_config.hidden_size:
                raise ConfigError(f"vision_config.{name} is not the language model's hidden_size")
            return
        if vision.model_type not in _CLASS_TOKENS:
            raise ConfigError(
                f"vision tower {vision.model_type!r} is not supported; use {tuple(_CLASS_TOKENS)}"
            )
        layers, depth = config.vision_feature_layer, vision.num_hidden_layers
        if not all(-depth - 1 <= layer <= depth for layer in np.atleast_1d(layers)):
            raise ConfigError(f"vision_feature_layer {layers} is outside the {depth} layers")
        if self.has_tiles and self._tile_tokens != self._tile_side**2:
            raise ConfigError(
                f"vision_feature_select_strategy {config.vision_feature_select_strategy!r} "
                f"leaves no square of features from {vision.model_type}"
            )

    @property
    def is_qwen(self) -> bool:
        return self.hf_config.model_type.startswith("qwen")

    @property
    def has_timestamps(self) -> bool:
        """Whether text stands between a video's steps. The tower then takes each like an image."""
        return self.hf_config.model_type.startswith("qwen3")

    @property
    def deep_layers(self) -> int:
        """After so many of the first layers, more features are added to an image's tokens."""
        is_deep = self.hf_config.model_type == "qwen3_vl"
        return len(self.hf_config.vision_config.deepstack_visual_indexes) if is_deep else 0

    @property
    def is_onevision(self) -> bool:
        return self.hf_config.model_type == "llava_onevision"

    @property
    def has_tiles(self) -> bool:
        """Whether the tower gets an image whole, and again in tiles of a grid that fits it."""
        return self.hf_config.model_type in ("llava_next", "llava_onevision")

    @property
    def placeholder_ids(self) -> dict[str, int]:
        kinds = ("image", "video") if self.is_qwen or self.is_onevision else ("image",)
        return {kind: getattr(self.hf_config, f"{kind}_token_id") for kind in kinds}

    @property
    def num_token_ids(self) -> int:
        """That a prompt may have, which may be more than the model predicts."""
        return self.hf_config.text_config.vocab_size

    @property
    def frame(self) -> Frame | None:
        return None

    @property
    def image_mark(self) -> int:
        """The token that a chat template writes for an image."""
        return self.frame.mark if self.frame else self.placeholder_ids["image"]

    @property
    def sees_ahead(self) -> tuple[bool, bool]:
        """Whether an image's tokens see its later ones: in full layers, and in sliding windows."""
        return False, False

    @property
    def longest_span(self) -> int:
        """If they do, the most tokens of an image, which one step must then compute to its end."""
        return 0

    @property
    def renames(self) -> Renames:
        """From the names of checkpoints and of other versions, to the installed version's."""
        shared = (
            (r"^(model\.)?language_model\.lm_head\.", "lm_head."),
            (r"^(model\.)?language_model\.(model\.)?", "model.language_model."),
            (r"^model\.(?=(embed_tokens|layers|norm)\.)", "model.language_model."),
            (r"^(?=(visual|vision_tower|multi_modal_projector|image_newline)\b)", "model."),
        )
        if self.is_qwen:
            return shared
        inner = "vision_model." if hasattr(self._weightless.vision_tower, "vision_model") else ""
        return *shared, (r"^model\.vision_tower\.(vision_model\.)?", f"model.vision_tower.{inner}")

    def parameters(self) -> list[Parameter]:
        named = self._weightless.state_dict(prefix="model.").items()
        return [plain(name, *each.shape) for name, each in named]

    def activation_bytes(self, num_tokens: int, itemsize: int) -> int:
        """An upper bound for one image, given that attention builds no matrix of scores."""
        config, vision = self.hf_config, self.hf_config.vision_config
        pixels, text = 3 * vision.patch_size**2, config.text_config.hidden_size
        if self.is_qwen:
            hidden = getattr(vision, "embed_dim", vision.hidden_size)
            mlp = getattr(vision, "intermediate_size", None) or int(hidden * vision.mlp_ratio)
            floats = pixels * vision.temporal_patch_size + 8 * hidden  # its rope works in fp32
            patch = 4 * floats + itemsize * (floats + 3 * mlp + (1 + self.deep_layers) * text)
            return num_tokens * vision.spatial_merge_size**2 * patch
        patches = num_tokens + 2
        if self.has_tiles:
            # Frames are pooled four to one. An image loses its padding, and may be shrunk.
            area = max(height * width for height, width in config.image_grid_pinpoints)
            most = (1 + area // vision.image_size**2) * (self._tile_tokens + 1)
            patches = max(4 * patches, most) if self.is_onevision else most
        states = (vision.num_hidden_layers + 9) * vision.hidden_size  # each layer's may be kept
        width = pixels + states + 3 * vision.intermediate_size + 4 * text
        return patches * (4 * pixels + itemsize * width)

    def count_tokens(self, kind: str, inputs: Mapping[str, np.ndarray]) -> int:
        """The rows that the tower will give. Inputs that would make it fail are refused here."""
        config, vision, shape = self.hf_config, self.hf_config.vision_config, inputs["pixels"].shape
        side = vision.patch_size if self.is_qwen else vision.image_size
        expected = (3 * vision.temporal_patch_size * side**2,) if self.is_qwen else (3, side, side)
        if shape[-len(expected) :] != expected:
            raise ConfigError(
                f"the {kind} processor gives the shape {list(shape)}, and the vision tower takes "
                f"one that ends in {list(expected)}"
            )
        if self.is_qwen:
            return shape[0] // vision.spatial_merge_size**2
        if not self.has_tiles:
            return self._tile_tokens
        if kind == "video":
            return shape[1] * ((self._tile_side + 1) // 2) ** 2 + 1
        tiles = torch.zeros(shape[1], self._tile_tokens, 1)
        option = "vision_aspect_ratio" if self.is_onevision else "vision_feature_select_strategy"
        packed, _ = self._weightless.pack_image_features(
            [tiles],
            inputs["sizes"],
            image_newline=torch.zeros(1),
            **{option: getattr(config, option)},
        )
        return len(packed[0])

    def rope_positions(
        self, length: int, placed: Sequence[tuple[int, ProcessedImage]]
    ) -> np.ndarray | None:
        if not self.is_qwen:
            return None
        types = np.zeros(length, np.int64)
        for start, image in placed:
            types[start : start + image.num_tokens] = _TOKEN_TYPES[image.kind]
        # transformers takes adjacent images for one, so a text token parts them for the while.
        seams = np.array([start for start, _ in placed if start and types[start - 1]], np.int64)
        parted = torch.from_numpy(np.insert(types, seams, 0))[None]

        def joined(kind: str, name: str) -> torch.Tensor | None:
            arrays = [image.inputs[name] for _, image in placed if image.kind == kind]
            return torch.from_numpy(np.concatenate(arrays)) if arrays else None

        positions, _ = self._weightless.get_rope_index(
            parted,  # for its shape
            mm_token_type_ids=parted,
            image_grid_thw=joined("image", "grid"),
            video_grid_thw=joined("video", "grid"),
            second_per_grid_ts=None if self.has_timestamps else joined("video", "seconds_per_grid"),
        )
        seams_before = np.searchsorted(seams, np.arange(length), side="right")
        kept = positions[:, 0].numpy()[:, np.arange(length) + seams_before]
        return np.ascontiguousarray(kept - seams_before, np.int32)

    def meta_model(self) -> Any:
        """The backbone on "meta", without its language model.

        Its own constructor is passed over: that calls `from_config`, which sets torch's default
        dtype for all threads and enters ZeRO-3's hooks.
        """
        from transformers import PreTrainedModel

        config, family = copy.deepcopy(self.hf_config), self.hf_config.model_type
        config._attn_implementation = "sdpa"
        source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        backbone, part = (getattr(source, name) for name in VISION_FAMILIES[family])
        module = backbone.__new__(backbone)
        with torch.device("meta"):
            PreTrainedModel.__init__(module, config)
            self._add_tower(module, part)
        return module.eval().requires_grad_(False)

    def _add_tower(self, module: Any, part: Any) -> None:
        from transformers import MODEL_MAPPING

        config = module.config
        towers: Any = MODEL_MAPPING
        if self.is_qwen:
            module.visual = part(config.vision_config)
        else:
            module.vision_tower = towers[type(config.vision_config)](config.vision_config)
            module.multi_modal_projector = part(config)
        if self.has_tiles:
            module.image_newline = torch.nn.Parameter(torch.empty(config.text_config.hidden_size))

    @functools.cached_property
    def _weightless(self) -> Any:
        return self.meta_model()

    @property
    def _tile_side(self) -> int:
        return self.hf_config.vision_config.image_size // self.hf_config.vision_config.patch_size

    @property
    def _tile_tokens(self) -> int:
        dropped = self.hf_config.vision_feature_select_strategy == "default"
        return self._tile_side**2 + _CLASS_TOKENS[self.hf_config.vision_config.model_type] - dropped


class VisionTower:
    """Turns a processed image or video into embeddings for the language model."""

    def __init__(self, spec: VisionSpec, weights: Mapping[str, torch.Tensor]) -> None:
        self.spec = spec
        self._module = assign_weights(spec.meta_model(), weights, "model.")
        first = next(self._module.parameters())
        self._device, self._dtype = first.device, first.dtype

    @torch.no_grad()
    def encode(self, image: ProcessedImage) -> torch.Tensor:
        """A row for each of the image's placeholders: its embedding, and then its deep features."""
        module, inputs, is_video = self._module, image.inputs, image.kind == "video"
        pixels = torch.tensor(inputs["pixels"], device=self._device)
        extra: dict[str, Any] = {}
        if "positions" in inputs:  # this tower centres the pixels before it rounds them
            extra["image_position_ids"] = torch.tensor(inputs["positions"], device=self._device)
        else:
            pixels = pixels.to(self._dtype)
        if "grid" in inputs:
            extra[f"{image.kind}_grid_thw"] = torch.tensor(inputs["grid"], device=self._device)
        if "sizes" in inputs:
            extra["image_sizes"] = torch.tensor(inputs["sizes"])
        if "sizes" in inputs and self.spec.is_onevision:
            # A lone tile is what an image gets when its prompt has others.
            extra["batch_num_images"] = [2 if pixels.shape[1] == 1 else 1]
        features = module.get_video_features if is_video else module.get_image_features
        out = features(pixels, return_dict=True, **extra)
        rows = out.pooler_output[0]
        if self.spec.deep_layers:  # which some versions split by image
            deep = (each if torch.is_tensor(each) else each[0] for each in out.deepstack_features)
            rows = torch.cat([rows, *deep], dim=1)
        if self.spec.is_onevision and is_video and len(rows) == image.num_tokens - 1:
            rows = torch.cat([rows, module.image_newline[None]])  # older versions add it later
        if len(rows) != image.num_tokens:
            raise RuntimeError(f"the tower gave {len(rows)} rows for {image.num_tokens} tokens")
        return rows
