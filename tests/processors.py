"""Logit processors, which an engine imports by name."""

import math

REGISTERED = {
    "count": "tests.processors:count_up",
    "ban": "tests.processors:Ban",
    "broken": "tests.processors:broken",
}


def count_up(logits, params):
    """Forces the token after the last one, so it is wrong if it is told of that token late."""
    for row, each in zip(logits, params, strict=True):
        request = each["__req__"]
        row[(request.origin_input_ids + request.output_ids)[-1] + each["step"]] += 1e9
    return logits


class Ban:
    def __call__(self, logits, params):
        for row, each in zip(logits, params, strict=True):
            row[each["token_ids"]] = -math.inf
        return logits


def broken(logits, params):
    return logits[:, :3] if params[0].get("cuts") else 1 / 0
