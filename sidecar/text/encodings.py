"""Names the cause when a text file was saved as Windows' "Unicode", and so would read as noise."""

import json


def wrong_encoding(start: bytes, takes_bom: bool = True) -> str | None:
    """What to say of a file that is not UTF-8, going by its first four bytes."""
    encoding = json.detect_encoding(start)
    if encoding == "utf-8-sig":
        return None if takes_bom else "starts with a byte order mark (BOM); save it without"
    return None if encoding == "utf-8" else f"is in {encoding[:6].upper()}; save it as UTF-8"
