"""Turns decoded pixels into a vision tower's inputs."""

import hashlib
import importlib
from typing import TYPE_CHECKING, Any

import numpy as np

from sidecar.errors import ConfigError, RequestError, require_extra
from sidecar.models.vision import VisionSpec
from sidecar.protocol.images import ProcessedImage

if TYPE_CHECKING:
    from PIL.Image import Image


class Processors:
    """The model's image and video processors. One that fails to load raises only when needed."""

    def __init__(self, spec: VisionSpec, path: str, revision: str | None) -> None:
        self.spec = spec
        self._loaded: dict[str, Any] = {}
        self._problems: dict[str, str] = {}
        for kind in spec.placeholder_ids:
            try:
                self._loaded[kind] = self._load(kind, path, revision)
            except Exception as problem:  # text alone needs none of this
                self._problems[kind] = str(problem).strip()

    def require(self, kind: str) -> None:
        if kind not in self.spec.placeholder_ids:
            raise RequestError(f"a {self.spec.hf_config.model_type} model takes no {kind}s")
        if kind in self._problems:
            raise ConfigError(f"cannot load the model's {kind} processor: {self._problems[kind]}")

    def image(self, image: "Image", is_alone: bool) -> ProcessedImage:
        from PIL import Image

        sample = [image]
        if self.spec.is_onevision and not is_alone:
            sample.append(Image.new("RGB", (16, 16)))  # in company, an image is not cut into tiles
        output = self._process("image", [sample])
        if self.spec.is_qwen:
            return self._image("image", pixels=output.pixel_values, grid=output.image_grid_thw)
        if "image_position_ids" in output:
            return self._image(
                "image", pixels=output.pixel_values, positions=output.image_position_ids
            )
        if "aspect_ratio_ids" in output:
            tiles = {"ratio": output.aspect_ratio_ids, "tiles": output.aspect_ratio_mask}
            return self._image("image", pixels=output.pixel_values, **tiles)
        sizes = {"sizes": output.image_sizes[:1]} if self.spec.has_tiles else {}
        return self._image("image", pixels=output.pixel_values[:1], **sizes)

    def video(self, frames: np.ndarray) -> ProcessedImage:
        output = self._process(
            "video",
            [frames],
            input_data_format="channels_last",
            do_sample_frames=False,
            return_metadata=True,
        )
        inputs = {"pixels": output.pixel_values_videos}
        if self.spec.has_timestamps:
            inputs["grid"] = output.video_grid_thw
        elif self.spec.is_qwen:
            # Frames come without a rate, so this is the one that transformers assumes.
            seconds = self._frames_per_step / output.video_metadata[0].sampled_fps
            inputs |= {"grid": output.video_grid_thw, "seconds_per_grid": np.array([seconds], "f4")}
        return self._image("video", **inputs)

    def steps(self, video: ProcessedImage) -> list[ProcessedImage]:
        """The parts of a video whose placeholders are adjacent."""
        if not self.spec.has_timestamps:
            return [video]
        ((count, *sides),) = video.inputs["grid"]
        parts = np.split(video.inputs["pixels"], count)
        return [self._image("video", pixels=each, grid=[[1, *sides]]) for each in parts]

    def least_image_tokens(self, image: "Image") -> int:
        """A lower bound, known before processing. Only Qwen's images grow with their size."""
        if not self.spec.is_qwen:
            return 1
        processor = self._loaded["image"]
        patches = processor.get_number_of_image_patches(image.height, image.width, {})
        return patches // processor.merge_size**2 if processor.do_resize else 1

    def least_video_tokens(self, first_frame: np.ndarray, num_frames: int) -> int:
        if self.spec.has_timestamps:  # more frames make each smaller
            return num_frames // self._frames_per_step
        step = self.video(first_frame[None]).num_tokens - self.spec.is_onevision  # its newline
        return step * -(-num_frames // self._frames_per_step)

    @property
    def _frames_per_step(self) -> int:
        return self._loaded["video"].temporal_patch_size if self.spec.is_qwen else 1

    def _load(self, kind: str, path: str, revision: str | None) -> Any:
        require_extra("vision", "PIL")
        if kind == "video" and importlib.util.find_spec("torchvision") is None:
            raise ConfigError("videos need torchvision, in the build that matches torch")
        # At the top level, some versions hide the image class too when torchvision is missing.
        source = importlib.import_module(f"transformers.models.auto.{kind}_processing_auto")
        auto = getattr(source, f"Auto{kind.title()}Processor")
        processor = auto.from_pretrained(path, revision=revision, trust_remote_code=False)
        config = self.spec.hf_config
        if self.spec.is_qwen and processor.merge_size != config.vision_config.spatial_merge_size:
            raise ConfigError("its merge_size is not the model's spatial_merge_size")
        if self.spec.has_tiles and kind == "image":
            ours, theirs = config.image_grid_pinpoints, processor.image_grid_pinpoints
            if not np.array_equal(ours, theirs):
                raise ConfigError("its image_grid_pinpoints are not the model's")
        if getattr(processor, "do_pan_and_scan", None):
            raise ConfigError("do_pan_and_scan is not supported; crop the images yourself")
        if config.model_type == "gemma4":
            for name in ("patch_size", "pooling_kernel_size"):
                if getattr(processor, name) != getattr(config.vision_config, name):
                    raise ConfigError(f"its {name} is not the model's")
        return processor

    def _process(self, kind: str, batch: list[Any], **options: Any) -> Any:
        try:
            return self._loaded[kind](batch, return_tensors="pt", **options)
        except (ValueError, RuntimeError) as problem:
            raise RequestError(f"the {kind} processor refuses it: {problem}") from None

    def _image(self, kind: str, **tensors: Any) -> ProcessedImage:
        inputs = {name: np.ascontiguousarray(each) for name, each in tensors.items()}
        digest = digest_of(kind, *inputs.values())
        return ProcessedImage(kind, digest, self.spec.count_tokens(kind, inputs), inputs)


def processor_template(path: str, revision: str | None) -> str | None:
    """The chat template that knows of images. The tokenizer's may be another."""
    from transformers import ProcessorMixin

    try:
        fields, _ = ProcessorMixin.get_processor_dict(path, revision=revision)
    except (OSError, ValueError, KeyError) as problem:
        raise ConfigError(f"cannot read the processor's chat template: {problem}") from None
    template = fields.get("chat_template")
    return template.get("default") if isinstance(template, dict) else template


def digest_of(label: str, *arrays: np.ndarray) -> bytes:
    hasher = hashlib.sha256(
        repr([label, [(each.dtype.str, each.shape) for each in arrays]]).encode()
    )
    for each in arrays:
        hasher.update(np.ascontiguousarray(each).data)
    return hasher.digest()
