"""Engine arguments for each drafter, and a drafter that knows the answer."""

import random

from sidecar.speculative.drafts import ROOT, Draft
from tests.internals import core_of

ALWAYS = {"disable_adaptive_speculation": True}
NGRAM = ALWAYS | {"speculative_algorithm": "NGRAM"}
TREE = {"speculative_num_steps": 4, "speculative_eagle_topk": 3, "speculative_num_draft_tokens": 9}


def eagle(folder, **more):
    return (
        ALWAYS | {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": folder} | more
    )


def total(replies, name):
    return sum(reply["meta_info"].get(name, 0) for reply in replies)


class Oracle:
    """Drafts the right tokens, at random hidden among wrong ones and cut short by them."""

    def __init__(self, replies, branches):
        self._known = {each["meta_info"]["id"]: each["output_ids"] for each in replies}
        self._rng, self._branches = random.Random(0), branches

    def propose(self, requests, pages, size):
        return [self._draft(self._known[each.rid][each.num_generated :], size) for each in requests]

    def _draft(self, right, size):
        rng, tokens, parents, tip, right = self._rng, [], [], ROOT, iter(right)
        for node in range(1, rng.randint(0, size) + 1):
            is_right = rng.random() < (0.7 if size < 20 else 0.25)  # no deeper than a window
            token = next(right, 0) if is_right else rng.randrange(259, 264)
            parent = tip if is_right else rng.randrange(node)
            tokens.append(token)
            parents.append(parent if self._branches else node - 1)
            tip = node if is_right else tip
        return Draft(tokens, parents)


def with_oracle(engine, replies, branches):
    drafter = core_of(engine).call(lambda core: core._speculator.drafter)
    drafter.propose = Oracle(replies, branches).propose
    return engine
