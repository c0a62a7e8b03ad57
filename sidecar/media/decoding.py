"""Opens the images that a caller gives, within limits and without the network."""

import base64
import inspect
import io
import os
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from sidecar.errors import RequestError, require_extra

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_IMAGE_BYTES = 2**27
MAX_IMAGE_PIXELS = 2**26
MAX_ASPECT_RATIO = 200  # a processor that scales the short side up would make a sliver huge

_URL = re.compile(r"\s{0,8}(file(?=:)|[a-z][a-z0-9+.-]{1,15}(?=://))", re.IGNORECASE)


def open_image(given: Any, allows_paths: bool) -> "Image":
    """Open it in RGB. A file is turned as its EXIF says; a PIL image is not, as in processors."""
    require_extra("vision", "PIL")
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        if isinstance(given, np.ndarray):
            if given.dtype != np.uint8 or given.shape[2:] != (3,):
                raise RequestError(
                    "an image array must be uint8 [height, width, 3], not "
                    f"{given.dtype} {list(given.shape)}"
                )
            _check_size(given.shape[1], given.shape[0])
            return Image.fromarray(given)
        if isinstance(given, Image.Image):
            _check_size(*given.size)
            return _in_rgb(given)
        image = Image.open(io.BytesIO(_encoded(given, allows_paths)), formats=FORMATS)
        _check_size(*image.size)  # only the header has been read
        ImageOps.exif_transpose(image, in_place=True)
        return _in_rgb(image)
    except (RequestError, MemoryError):
        raise
    except UnidentifiedImageError:
        hint = "; if it is a path, it was not read" if isinstance(given, str) else ""
        raise RequestError(f"the image is none of {', '.join(FORMATS)}{hint}") from None
    except Exception as problem:  # a damaged file raises many kinds
        raise RequestError(f"cannot decode the image: {problem}") from None


def as_text(given: Any) -> str:
    """Encode an image as text that `open_image` opens to the same pixels on another machine."""
    if isinstance(given, str) and not os.path.isfile(given):
        return given
    if isinstance(given, str | bytes | bytearray | os.PathLike):
        return base64.b64encode(_encoded(given, allows_paths=True)).decode()
    bare, file = open_image(given, allows_paths=False).copy(), io.BytesIO()
    bare.info = {}  # EXIF would turn it on the other side
    bare.save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()


def _encoded(given: Any, allows_paths: bool) -> bytes | bytearray:
    if isinstance(given, bytes | bytearray):
        _check_bytes(len(given))
        return given
    if not isinstance(given, str | os.PathLike):
        raise RequestError(
            "an image must be a PIL image, bytes, base64 text, a data: URL or a path, not "
            f"{type(given).__name__}"
        )
    text = os.fsdecode(given)
    if url := _URL.match(text):
        raise RequestError(f"{url[1].lower()} URLs are not fetched; pass the image itself")
    if allows_paths and os.path.isfile(text):
        _check_bytes(os.path.getsize(text))
        try:
            with open(text, "rb") as file:
                return file.read(MAX_IMAGE_BYTES)
        except OSError as problem:
            raise RequestError(f"cannot read the image: {problem}") from None
    _check_bytes(len(text) * 3 // 4)
    payload = text.partition(";base64,")[2] if text.startswith("data:") else text
    try:
        return base64.b64decode(payload.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        rest = "nor the path of a file" if allows_paths else "and paths are not read here"
        raise RequestError(f"{text[:80]!r} is not base64, {rest}") from None


def _in_rgb(image: "Image") -> "Image":
    image.load()
    if image.mode == "RGB" and "transparency" not in image.info:
        return image
    from PIL import Image
    from transformers import image_transforms

    # Versions differ: some drop alpha, and some put white behind it. The trainer's is this one.
    convert: Any = image_transforms.convert_to_rgb
    options = (
        {"return_numpy": True} if "return_numpy" in inspect.signature(convert).parameters else {}
    )
    return Image.fromarray(np.asarray(convert(image, **options)))


def _check_bytes(count: int) -> None:
    if count > MAX_IMAGE_BYTES:
        raise RequestError(f"the image has {count} bytes; the limit is {MAX_IMAGE_BYTES}")


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_IMAGE_PIXELS:
        raise RequestError(
            f"the image has {width}x{height} pixels; it must have from 1 to {MAX_IMAGE_PIXELS}"
        )
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise RequestError(
            f"the image has {width}x{height} pixels; the limit on their ratio is {MAX_ASPECT_RATIO}"
        )
