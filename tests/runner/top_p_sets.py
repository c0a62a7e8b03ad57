"""Reads a reply's candidate sets, and holds them to transformers' logits warpers."""

import base64
import itertools

import numpy as np
import torch


def top_p_sets(reply):
    ids, offsets = (
        np.frombuffer(base64.b64decode(reply["meta_info"][key]), np.int32).tolist()
        for key in ("top_p_token_ids", "top_p_token_offsets")
    )
    assert (offsets[0], offsets[-1]) == (0, len(ids))
    return [ids[start:end] for start, end in itertools.pairwise(offsets)]


def assert_truncated(tiny, reply, temperature, warpers):
    scores = tiny.output_logprobs(reply, temperature)
    for warper in warpers:
        scores = warper(None, scores)
    assert top_p_sets(reply) == [row.isfinite().nonzero()[:, 0].tolist() for row in scores]
    expected = scores.log_softmax(1)[range(len(scores)), reply["output_ids"]]
    logprobs = torch.tensor([row[0] for row in reply["meta_info"]["output_token_logprobs"]])
    assert (logprobs - expected).abs().max() < 1e-4
