"""Engine arguments for each drafter, and a drafter that knows the answer."""

import random

from sidecar.kernels.chains import RING
from tests.internals import core_of

ALWAYS = {"disable_adaptive_speculation": True}
NGRAM = ALWAYS | {"speculative_algorithm": "NGRAM"}


def eagle(folder, **more):
    return (
        ALWAYS | {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": folder} | more
    )


def total(replies, name):
    return sum(reply["meta_info"].get(name, 0) for reply in replies)


def drafter_of(engine):
    return core_of(engine).call(lambda core: core.executor.runner.drafter)


def with_oracle(engine, replies):
    """After the real drafter, draft the right tokens, with wrong ones among them at random."""
    known = {each["meta_info"]["id"]: each["prompt_ids"] + each["output_ids"] for each in replies}
    drafter, rng = drafter_of(engine), random.Random(0)
    chains, draft = drafter._chains, drafter.draft

    def knowing(batch, sizes, *rest):
        draft(batch, sizes, *rest)
        for request, req_slot, size in zip(batch.samplers, batch.req_slots, sizes, strict=True):
            first, tokens = int(chains.roots[req_slot]) + 1, known[request.rid]
            for place in range(first, first + size):
                is_right = place < len(tokens) and rng.random() < (0.7 if size < 20 else 0.97)
                chains.tokens[req_slot, place % RING] = tokens[place] if is_right else 259

    drafter.draft = knowing
    return engine


def recorded_drafts(engine):
    """A list that gets each draft: its request, the position of its first token, and its tokens."""
    drafter, drafts = drafter_of(engine), []
    chains, draft = drafter._chains, drafter.draft

    def recording(batch, sizes, *rest):
        draft(batch, sizes, *rest)
        for request, req_slot, size in zip(batch.samplers, batch.req_slots, sizes, strict=True):
            first = int(chains.roots[req_slot]) + 1
            places = [place % RING for place in range(first, first + size)]
            drafts.append((request, first, chains.tokens[req_slot, places].tolist()))

    drafter.draft = recording
    return drafts
