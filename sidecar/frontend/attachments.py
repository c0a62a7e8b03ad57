"""Checks what a prompt may bring beside its tokens: images, an adapter, a wish for its routes."""

import os
from array import array
from typing import Any

from sidecar.config import EngineConfig
from sidecar.errors import RequestError
from sidecar.frontend.prompts import check_name_lengths, integer, is_list, per_prompt
from sidecar.media.reader import Attached, ImageReader
from sidecar.models.hf_config import Spec
from sidecar.models.spec import ModelSpec


class Attachments:
    """Reads the arguments of a call that go with its prompts."""

    def __init__(
        self, config: EngineConfig, spec: Spec, context_length: int, allows_paths: bool
    ) -> None:
        self._family = spec.hf_config.model_type
        self._records_routes = config.enable_return_routed_experts
        self._context_length, self._allows_paths = context_length, allows_paths
        self._images = None
        if isinstance(spec, ModelSpec) and spec.vision:
            self._images = ImageReader(
                spec.vision, os.path.expanduser(config.model_path), config.revision
            )

    def attach(
        self, prompts: list[array], images: Any, videos: Any, is_batch: bool, room: int = 0
    ) -> list[Attached]:
        """Each prompt with its placeholders expanded, which must leave `room` for an answer."""
        if self._images:
            limit = self._context_length - room
            return self._images.attach(prompts, images, videos, is_batch, self._allows_paths, limit)
        if has_images(images) or has_images(videos):
            raise RequestError(
                f"the engine takes no image_data or video_data for {self._family}", "image_data"
            )
        return [(prompt, None) for prompt in prompts]

    def adapters(self, given: Any, count: int) -> list[str | None]:
        """Whether each is loaded, only the core knows."""
        names = per_prompt("lora_path", given, count)
        if not all(name is None or (isinstance(name, str) and name) for name in names):
            raise RequestError(
                "lora_path must be the name of a loaded adapter, or None", "lora_path"
            )
        check_name_lengths("lora_path", names)
        return names

    def routes_starts(self, is_wanted: Any, start: Any, prompts: list[array]) -> list[int | None]:
        name, starts = "routed_experts_start_len", []
        wishes = per_prompt("return_routed_experts", is_wanted, len(prompts))
        if any(wishes) and not self._records_routes:
            raise RequestError("return_routed_experts needs enable_return_routed_experts at start")
        for wish, first, prompt in zip(
            wishes, per_prompt(name, start, len(prompts)), prompts, strict=True
        ):
            first = integer(name, 0 if first is None else first, 0, len(prompt))
            if first and not wish:
                raise RequestError(f"{name} needs return_routed_experts")
            starts.append(first if wish else None)
        return starts


def has_images(given: Any) -> bool:
    """A batch may say None, or an empty list, for each prompt."""
    if isinstance(given, list | tuple):
        return any(each is not None and not (is_list(each) and not len(each)) for each in given)
    return given is not None
