"""The tokens that each draw chose among, which TRL calls its sampling mask."""

import base64
from typing import Any

import numpy as np

MAX_CANDIDATES = 1024  # TRL pads every token's set to the largest, in int64 on the GPU
ASKING = {"custom_params": {"return_top_p_token_ids": True}}


def candidate_sets(reply: dict[str, Any]) -> list[list[int]] | None:
    """None unless the call asked for them. Then its logprobs are normalised over them."""
    if "top_p_token_ids" not in (meta_info := reply["meta_info"]):
        return None
    ids, offsets = (
        np.frombuffer(base64.b64decode(meta_info[key]), "<i4").tolist()
        for key in ("top_p_token_ids", "top_p_token_offsets")
    )
    return [ids[start:end] for start, end in zip(offsets, offsets[1:], strict=False)]
