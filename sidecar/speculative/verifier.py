"""Samples along the drafts of a step whose logits are on their way.

Each token is drawn as it would be without a draft, with the same noise and the same penalties. If a
node holds that token, its logits give the next one. So a draft decides only how far a step gets.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from sidecar.runner.step import Draws, Outcomes, Step
from sidecar.runner.transfer import to_device, upload
from sidecar.scheduler.batch import DecodeBatch
from sidecar.scheduler.drafts import ROOT, Draft
from sidecar.scheduler.request import Request

_NOWHERE, _NO_PARENT = -1, -2

# From requests, their logits, request slots and positions. It also gives the tokens on the device.
Draw = Callable[
    [list[Request], torch.Tensor, torch.Tensor, torch.Tensor], tuple[Draws, torch.Tensor]
]


class Rounds(NamedTuple):
    draws: list[Draws]
    rows: list[Sequence[int]]  # for each draft: the row that draws after each node, over all rounds


def draw_at_once(
    widened: DecodeBatch,
    drafts: Sequence[Draft],
    logits: torch.Tensor,
    positions: torch.Tensor,
    draw: Draw,
) -> Rounds:
    """One round for all nodes. Without penalties, no draw depends on the draws before it."""
    req_slots = to_device(
        np.array([each.req_slot for each in widened.owners], np.int32), logits.device
    )
    draws, _ = draw(widened.owners, logits[: len(req_slots)], req_slots, positions)
    ends = np.cumsum([1 + len(each.tokens) for each in drafts]).tolist()
    return Rounds([draws], [*map(range, [0, *ends], ends)])


def draw_by_depth(
    batch: DecodeBatch,
    drafts: Sequence[Draft],
    logits: torch.Tensor,
    spare_req_slot: int,
    draw: Draw,
) -> Rounds:
    """A round for each depth, without waiting for the device. `batch` is that of the roots."""
    sizes = np.array([1 + len(each.tokens) for each in drafts])
    node_depths = [[bits.bit_count() - 1 for bits in each.lineages()] for each in drafts]
    depths = np.array([*map(max, node_depths)])
    order = np.argsort(-depths, kind="stable")  # so those that go on are always the first
    edges = np.full((2, len(drafts), sizes.max()), _NO_PARENT)
    for row, index in enumerate(order.tolist()):
        edges[:, row, 1 : sizes[index]] = [*drafts[index].tokens], [*drafts[index].parents]
    arrays = {
        "edges": edges,
        "roots": (sizes.cumsum() - sizes)[order],
        "req_slots": batch.req_slots[order],
        "positions": batch.kv_lens[order] - 1,
    }
    (tokens, parents), rows, req_slots, positions = upload(arrays, logits.device).values()
    requests, roots, nodes = [batch.samplers[index] for index in order], rows, 0 * rows
    rounds, firsts = [], [0]
    for depth in range(depths.max() + 1):
        draws, sampled = draw(requests, logits.index_select(0, rows), req_slots, positions)
        rounds.append(draws)
        firsts.append(firsts[-1] + len(requests))
        if count := int((depths > depth).sum()):
            is_child = (parents[:count] == nodes[:count, None]) & (
                tokens[:count] == sampled[:count, None]
            )
            is_found, child = is_child.max(1)
            # One that has left its draft draws on the spare slot, so its own state stays as it is.
            req_slots = torch.where(is_found, req_slots[:count], spare_req_slot)
            nodes = torch.where(is_found, child, _NOWHERE)
            requests, rows = requests[:count], roots[:count] + child
            positions = positions[:count] + 1
    ranked = zip(order.argsort().tolist(), node_depths, strict=True)
    return Rounds(rounds, [[firsts[depth] + rank for depth in each] for rank, each in ranked])


@dataclass
class VerifyingStep(Step):
    drafts: Sequence[Draft]
    rounds: Rounds
    keep: Callable[[list[list[int]]], None]  # takes the nodes that each draft had accepted

    def _deliver(self, weight_version: str) -> Outcomes:
        tokens = [int(token) for each in self.rounds.draws for token in each.samples[:, 0].tolist()]
        paths, is_kept = [], [False] * len(tokens)
        for draft, rows in zip(self.drafts, self.rounds.rows, strict=True):
            path = [ROOT]
            while (node := draft.child(path[-1], tokens[rows[path[-1]]])) is not None:
                path.append(node)
            for node in path:
                is_kept[rows[node]] = True
            paths.append(path[1:])
        self.keep(paths)
        for draws in self.rounds.draws:
            yield from draws.deliver(weight_version, is_kept[: len(draws.requests)])
            del is_kept[: len(draws.requests)]
