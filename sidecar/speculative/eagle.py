"""Drafts trees with an EAGLE head.

The target leaves each token's hidden state beside its KV, and the head catches up on them only when
a draft is wanted. So it costs next to nothing while speculation does not pay.

The head's own KV uses the target's pages. Its slot for a token also depends on the next token, so
the last slot of a shared page may be a sibling's. That can only make a draft worse.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from sidecar.runner.draft_config import DraftConfig
from sidecar.runner.draft_head import DraftHead
from sidecar.runner.logprobs import temperatures
from sidecar.runner.transfer import to_device, upload
from sidecar.scheduler.batch import Batch
from sidecar.scheduler.request import Request
from sidecar.speculative.drafts import ROOT, Draft, describe_ancestry


class _Node(NamedTuple):
    """A candidate token in the tree that grows for one request."""

    logprob: float  # of its whole path
    token: int
    parent: int
    lineage: int  # the head's slots that hold its ancestors, as bits
    source: int  # the row of the state that it was drawn from


class EagleDrafter:
    """Runs the head level by level, and keeps the likeliest nodes as each request's draft."""

    trial_steps, trial_rows = 128, 8

    def __init__(self, head: DraftHead, settings: DraftConfig) -> None:
        self._head, self._settings, self._resolved = head, settings, head.target.resolved
        self._device = self._resolved.device

    def join(self, request: Request) -> None:
        """All that it knows of a request is in the request's pages."""

    leave = join

    def slots_needed(self, size: int) -> int:
        return (min(self._settings.max_depth, size) - 1) * self._settings.branches

    def propose(self, requests: Sequence[Request], pages: np.ndarray, size: int) -> list[Draft]:
        count = self._resolved.max_rows // self._settings.branches  # which bounds the logits
        slices = (slice(first, first + count) for first in range(0, len(requests), count))
        return [each for some in slices for each in self._grow(requests[some], pages[some], size)]

    @torch.inference_mode()
    def _grow(self, requests: Sequence[Request], pages: np.ndarray, size: int) -> list[Draft]:
        """Expand the likeliest nodes of each level, and keep the likeliest of all."""
        scales, width = temperatures([*requests], self._device), self._settings.branches
        states = self._catch_up(requests, pages)
        trees = [[_Node(0.0, 0, ROOT, 0, 0)] for _ in requests]
        frontiers = [[(ROOT, 0)] for _ in requests]  # nodes, and the slots that their children see
        for level in range(min(self._settings.max_depth, size)):
            if level:
                frontiers = [_frontier(tree, level, width) for tree in trees]
                states = self._expand(requests, pages, trees, frontiers, states)
            logits = self._head.logits(states).float().unflatten(0, (len(requests), -1))
            top = (logits / scales[:, None]).log_softmax(2).nan_to_num(-1e30).topk(width)
            rows = zip(trees, frontiers, top.values.tolist(), top.indices.tolist(), strict=True)
            for row, (tree, frontier, logprobs, tokens) in enumerate(rows):
                for place, (parent, lineage) in enumerate(frontier):
                    source = row * len(frontier) + place
                    tree += [
                        _Node(tree[parent].logprob + logprob, token, parent, lineage, source)
                        for logprob, token in zip(logprobs[place], tokens[place], strict=True)
                    ]
        return [_likeliest(tree, size) for tree in trees]

    def _catch_up(self, requests: Sequence[Request], pages: np.ndarray) -> torch.Tensor:
        """Run the head up to each request's last token, and return its states there."""
        lasts, spans, room = [], [], self._resolved.chunk_tokens
        for row, request in enumerate(requests):
            end = len(request.tokens) - 1
            start = min(self._head.states.consume(pages[row], end), end - 1)
            while start < end:
                spans.append((row, start, stop := min(end, start + room)))
                start, room = stop, room - (stop - start)
                if not room or (stop == end and row == len(requests) - 1):
                    lasts.append(self._run_spans(requests, pages, spans))
                    spans, room = [], self._resolved.chunk_tokens
        return torch.cat(lasts)

    def _run_spans(
        self, requests: Sequence[Request], pages: np.ndarray, spans: list[tuple[int, int, int]]
    ) -> torch.Tensor:
        """The states of the spans that end their sequences."""
        rows, starts, ends = np.array(spans).T
        tokens = np.concatenate([requests[row].tokens[a + 1 : b + 1] for row, a, b in spans])
        batch = Batch(ends - starts, ends, pages[rows], token_ids=tokens)
        is_last = ends == [len(requests[row].tokens) - 1 for row in rows]
        plan, lasts = self._head.decoder.plan(batch), batch.query_lens.cumsum()[is_last] - 1
        inputs = upload({"lasts": lasts, **plan.arrays}, self._device)
        states = self._head.states.table.flatten(0, 1)[inputs["slots"]]
        embedded = self._head.embed(inputs["token_ids"], states)
        return self._head.decoder.forward(embedded, plan, inputs)[inputs["lasts"]]

    def _expand(
        self,
        requests: Sequence[Request],
        pages: np.ndarray,
        trees: list[list[_Node]],
        frontiers: list[list[tuple[int, int]]],
        states: torch.Tensor,
    ) -> torch.Tensor:
        width = len(frontiers[0])
        nodes = [
            tree[node] for tree, each in zip(trees, frontiers, strict=True) for node, _ in each
        ]
        lineages = [lineage for each in frontiers for _, lineage in each]
        computed = np.array([len(request.tokens) - 1 for request in requests])
        firsts = computed.repeat(width)
        kv_lens = firsts + [bits.bit_length() for bits in lineages]
        batch = Batch(np.ones_like(firsts), kv_lens, pages.repeat(width, 0))
        batch.group_sizes, batch.shared_lens = np.full_like(computed, width), computed
        batch.ancestry = describe_ancestry(firsts, lineages) if width > 1 else None
        plan = self._head.decoder.plan(batch)
        inputs = upload(plan.arrays, self._device)
        tokens, sources = to_device(np.array([(n.token, n.source) for n in nodes]), self._device).T
        return self._head.decoder.forward(self._head.embed(tokens, states[sources]), plan, inputs)


def _frontier(tree: list[_Node], level: int, width: int) -> list[tuple[int, int]]:
    """The likeliest nodes of the last level. Each takes the head's next free slot."""
    last = range(len(tree) - width * (width if level > 1 else 1), len(tree))
    best = sorted(last, key=lambda node: -tree[node].logprob)[:width]
    return [
        (node, tree[node].lineage | 1 << slot)
        for slot, node in enumerate(best, (level - 1) * width)
    ]


def _likeliest(tree: list[_Node], size: int) -> Draft:
    """No node is likelier than its parent, which a stable sort therefore keeps before it."""
    kept = sorted(range(len(tree)), key=lambda node: -tree[node].logprob)[: 1 + size]
    ranks = {node: rank for rank, node in enumerate(kept)}
    return Draft([tree[n].token for n in kept[1:]], [ranks[tree[n].parent] for n in kept[1:]])
