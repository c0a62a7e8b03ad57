"""The tokens that each draw chose among, which TRL calls its sampling mask."""

import base64
from typing import Any

import numpy as np

MAX_MASK_TOKENS = 1024  # TRL pads every token's set to the largest, in int64 on the GPU
RETURN_SAMPLING_MASK = {"custom_params": {"return_top_p_token_ids": True}}


def sampling_mask_of(reply: dict[str, Any]) -> list[list[int]] | None:
    """Each draw's candidates, over which its logprob is normalised. None if not asked for."""
    if "top_p_token_ids" not in (meta_info := reply["meta_info"]):
        return None
    ids, offsets = (
        np.frombuffer(base64.b64decode(meta_info[key]), "<i4").tolist()
        for key in ("top_p_token_ids", "top_p_token_offsets")
    )
    return [ids[start:end] for start, end in zip(offsets, offsets[1:], strict=False)]
