"""Reads the tokens that each of a reply's draws chose among."""

import base64
from itertools import pairwise

import numpy as np

from sidecar.protocol.replies import Reply


def kept_sets(reply: Reply) -> list[np.ndarray] | None:
    """The ids for each output token. None if they were not asked for, or nothing was truncated."""
    if "top_p_token_ids" not in (info := reply["meta_info"]):
        return None
    ids, offsets = (
        np.frombuffer(base64.b64decode(text), "<i4")
        for text in (info["top_p_token_ids"], info["top_p_token_offsets"])
    )
    return [ids[start:end] for start, end in pairwise(offsets.tolist())]
