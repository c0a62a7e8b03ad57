"""Gives each prompt of a call its images, and a placeholder for each of their tokens."""

from array import array
from collections.abc import Hashable
from typing import Any

import numpy as np

from sidecar.errors import RequestError, blaming
from sidecar.media.decoding import open_image
from sidecar.media.framing import check_frames, framed
from sidecar.media.processing import Processors, digest_of
from sidecar.protocol.images import ProcessedImage, PromptImages
from sidecar.text.tokenizer import Tokenizer

Attached = tuple[array, PromptImages | None]

MAX_IMAGES_PER_PROMPT = 1024
MAX_VIDEO_FRAMES = 2048
MAX_VIDEO_PIXELS = 2**30


class ImageReader:
    """Attaches the images and videos of one call, and processes each distinct one only once."""

    def __init__(
        self,
        processors: Processors,
        tokenizer: Tokenizer | None,
        allows_paths: bool,
        max_tokens: int,
    ) -> None:
        self._spec, self._processors, self._tokenizer = processors.spec, processors, tokenizer
        self._allows_paths, self._max_tokens = allows_paths, max_tokens
        self._by_source: dict[Hashable, list[ProcessedImage]] = {}
        self._by_pixels: dict[bytes, list[ProcessedImage]] = {}
        self._attached: dict[Hashable, Attached] = {}

    def attach(
        self, prompts: list[array], image_data: Any, video_data: Any, is_batch: bool
    ) -> list[Attached]:
        images = _per_prompt("image", image_data, len(prompts), is_batch)
        videos = _per_prompt("video", video_data, len(prompts), is_batch)
        attached = []
        for index, prompt in enumerate(prompts):
            given = {"image": images[index], "video": videos[index]}
            with blaming("image_data", index if is_batch else None):
                attached.append(self._attach_to(prompt, given))
        return attached

    def _attach_to(self, prompt: array, given: dict[str, list[Any]]) -> Attached:
        ids = np.frombuffer(prompt, np.int32)
        tokens = self._spec.placeholder_ids
        if (frame := self._spec.frame) and given["image"]:
            ids = framed(ids, frame, tokens["image"], len(given["image"]), self._tokenizer)
        slots = {kind: np.flatnonzero(ids == token) for kind, token in tokens.items()}
        num_slots, count = sum(map(len, slots.values())), sum(map(len, given.values()))
        if not count:
            return prompt, None
        if count > MAX_IMAGES_PER_PROMPT:
            raise RequestError(f"{count} images and videos; the limit is {MAX_IMAGES_PER_PROMPT}")
        for kind, sources in given.items():
            if sources:
                self._processors.require(kind)
                if len(slots[kind]) < len(sources):
                    mark = frame.mark if frame else tokens[kind]
                    raise RequestError(
                        f"the prompt has {(ids == mark).sum()} {kind} placeholders (token "
                        f"{mark}) for {len(sources)} {kind}s"
                    )
        length = len(ids) - num_slots
        images: dict[str, list[ProcessedImage]] = {kind: [] for kind in slots}
        for kind in slots:
            is_alone = len(given[kind]) == 1 or not self._spec.is_onevision
            for number, source in enumerate(given[kind]):
                try:
                    parts = self._processed(kind, source, is_alone, length)
                except RequestError as problem:
                    raise RequestError(f"{kind} {number}: {problem}") from None
                images[kind] += parts
                length += sum(each.num_tokens for each in parts)
                self._check_length(length)
        key = (prompt.tobytes(), *(each for kind in slots for each in images[kind]))
        if key not in self._attached:
            self._attached[key] = self._place(ids, slots, images)
        return self._attached[key]

    def _place(
        self, ids: np.ndarray, slots: dict[str, np.ndarray], images: dict[str, list[ProcessedImage]]
    ) -> Attached:
        repeats = np.ones(len(ids), np.int64)
        firsts: dict[int, ProcessedImage] = {}
        for kind, found in slots.items():
            sizes = np.array([each.num_tokens for each in images[kind]], np.int64)
            if kind == "video" and self._spec.has_timestamps and len(found) != sizes.sum() > 0:
                raise RequestError(
                    f"the prompt has {len(found)} video placeholders; pass the ids of the model's "
                    f"processor, which makes {sizes.sum()} with timestamps between them"
                )
            if len(found) == len(sizes):
                repeats[found], starts = sizes, found
            elif len(found) == sizes.sum():
                starts, ends = found[sizes.cumsum() - sizes], found[sizes.cumsum() - 1]
                for number in np.flatnonzero(ends - starts + 1 != sizes):
                    run = np.argmax(ids[starts[number] :] != ids[starts[number]])
                    raise RequestError(
                        f"{kind} {number} fills {sizes[number]} tokens, and the prompt has {run} "
                        "adjacent placeholders in its place"
                    )
            else:
                raise RequestError(
                    f"the prompt has {len(found)} {kind} placeholders for {len(sizes)} {kind}s; it "
                    f"needs one for each, or the {sizes.sum()} that the model's processor makes"
                )
            firsts.update(zip(starts.tolist(), images[kind], strict=True))
        expanded, moved = ids.repeat(repeats), repeats.cumsum() - repeats
        placed = tuple((int(moved[start]), firsts[start]) for start in sorted(firsts))
        if frame := self._spec.frame:
            check_frames(expanded, frame, placed)
        positions = self._spec.rope_positions(len(expanded), placed)
        return array("i", expanded.tobytes()), PromptImages(placed, positions)

    def _processed(
        self, kind: str, source: Any, is_alone: bool, length: int
    ) -> list[ProcessedImage]:
        """`length` is that of the prompt so far."""
        key = (kind, is_alone, _identity(source))
        if key not in self._by_source:
            self._by_source[key] = (
                self._image(source, is_alone, length)
                if kind == "image"
                else self._video(source, length)
            )
        return self._by_source[key]

    def _image(self, source: Any, is_alone: bool, length: int) -> list[ProcessedImage]:
        image = open_image(source, self._allows_paths)
        key = digest_of(f"image {is_alone}", np.asarray(image))
        if key not in self._by_pixels:
            self._check_length(length + self._processors.least_image_tokens(image))
            self._by_pixels[key] = [self._processors.image(image, is_alone)]
        return self._by_pixels[key]

    def _video(self, source: Any, length: int) -> list[ProcessedImage]:
        if not _is_list(source) and getattr(source, "ndim", 0) != 4:
            raise RequestError(
                "a video must be a list of frames or a uint8 array [frame, height, width, 3], not "
                f"{type(source).__name__}; video files are not read"
            )
        if not 0 < len(source) <= MAX_VIDEO_FRAMES:
            raise RequestError(f"{len(source)} frames; there must be from 1 to {MAX_VIDEO_FRAMES}")
        first = open_image(source[0], self._allows_paths)
        if (num_pixels := len(source) * first.width * first.height) > MAX_VIDEO_PIXELS:
            raise RequestError(f"{num_pixels} pixels in all; the limit is {MAX_VIDEO_PIXELS}")
        least = self._processors.least_video_tokens(np.array(first), len(source))
        self._check_length(length + least)
        frames = np.empty((len(source), first.height, first.width, 3), np.uint8)
        for number, each in enumerate(source):
            frame = open_image(each, self._allows_paths) if number else first
            if frame.size != first.size:
                raise RequestError(f"frame {number} has the size {frame.size}, not {first.size}")
            frames[number] = np.asarray(frame)
        key = digest_of("video", frames)
        if key not in self._by_pixels:
            self._by_pixels[key] = self._processors.steps(self._processors.video(frames))
        return self._by_pixels[key]

    def _check_length(self, length: int) -> None:
        if length > self._max_tokens:
            raise RequestError(
                f"with its images, the prompt has at least {length} tokens, and there is room "
                f"for {self._max_tokens}"
            )


def _per_prompt(kind: str, data: Any, count: int, is_batch: bool) -> list[list[Any]]:
    def is_one(value: Any) -> bool:
        if not _is_list(value):
            return True
        if kind == "image" or not value or value[0] is None:
            return False
        return not _is_list(value[0]) and getattr(value[0], "ndim", 0) != 4  # so it is a frame

    entries = data if is_batch and not is_one(data) else [data] * count
    if len(entries) != count:
        raise RequestError(f"{kind}_data has {len(entries)} entries for {count} prompts")
    return [[] if each is None else [each] if is_one(each) else list(each) for each in entries]


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _identity(source: Any) -> Hashable:
    """Equal for sources that are surely equal. The caller keeps them alive, so ids stay apart."""

    def of(each: Any) -> Hashable:
        return each if isinstance(each, str | bytes) else id(each)

    return tuple(map(of, source)) if _is_list(source) else of(source)
