"""Takes the images out of a chat's messages, and checks that the prompt marks each."""

import re
from array import array

from sidecar.models.vision import VisionSpec
from sidecar.server.openai.messages import ImagePart, Message
from sidecar.server.openai.refusals import refusal


def image_urls(messages: list[Message], vision: VisionSpec | None) -> list[str]:
    urls = [
        part.image_url.url
        for message in messages
        for part in message.parts
        if isinstance(part, ImagePart)
    ]
    if urls and vision is None:
        raise refusal("messages", "they have an image_url, and the model takes no images")
    for url in urls:
        if not re.match(r"data:[^,]{0,200};base64,", url):
            raise refusal(
                "messages",
                f"the image_url {url!r:.80} is no data: URL in base64, and nothing is fetched",
            )
    return urls


def check_placeholders(ids: array, num_images: int, vision: VisionSpec) -> None:
    """Require one placeholder an image. The engine allows more, but here a user typed those."""
    if (count := ids.count(vision.placeholder_ids["image"])) != num_images:
        raise refusal(
            "messages",
            f"they have {num_images} images, and their prompt has {count} placeholders; a text "
            "spells one out, or the chat template leaves an image out",
        )
