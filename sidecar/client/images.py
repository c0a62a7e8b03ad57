"""A call's images and frames as base64, nested as the caller nested them."""

from typing import Any

from msgspec.structs import replace

from sidecar.media.decoding import as_text
from sidecar.protocol.generate import Generate
from sidecar.protocol.scoring import Logprobs

_MAX_DEPTH = 3  # prompts, videos, frames


def with_images_as_text(call: Any) -> Any:
    if not isinstance(call, Generate | Logprobs):
        return call
    # Each source is kept, or a later one, such as an array's frame, could take its id.
    texts: dict[int, tuple[Any, str]] = {}

    def convert(given: Any, is_video: bool, depth: int) -> Any:
        if given is None:
            return None
        is_clip = is_video and getattr(given, "ndim", 0) == 4 and len(given) > 0
        if depth < _MAX_DEPTH and (is_clip or isinstance(given, list | tuple)):
            return [convert(each, is_video, depth + 1) for each in given]
        if id(given) not in texts:
            texts[id(given)] = given, as_text(given)
        return texts[id(given)][1]

    return replace(
        call,
        image_data=convert(call.image_data, False, 0),
        video_data=convert(call.video_data, True, 0),
    )
