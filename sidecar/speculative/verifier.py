"""Verifies drafts: one forward pass over all their nodes, and then sampling along them.

Each token is drawn as it would be without a draft, with the same noise and the same penalties. If a
node holds that token, its logits give the next one. So a draft decides only how far a step gets.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from sidecar.runner.runner import Runner
from sidecar.runner.step import Draws, Outcomes, Step
from sidecar.runner.transfer import to_device, upload
from sidecar.scheduler.batch import Batch
from sidecar.scheduler.request import Request
from sidecar.scheduler.scheduler import Scheduler
from sidecar.speculative.drafts import ROOT, Draft, with_drafts

_NOWHERE, _NO_PARENT = -1, -2


class NodeDraws(NamedTuple):
    """The token that was sampled after each node of a step's drafts."""

    draws: list[Draws]  # one for each round of sampling
    rows: list[Sequence[int]]  # for each draft: the row that draws after each node, over all rounds


@torch.inference_mode()
def verify(runner: Runner, scheduler: Scheduler, batch: Batch, drafts: list[Draft]) -> Step:
    """Launch a decode step with a draft for each row. No other step may be in flight.

    It neither needs the request slots' last tokens nor leaves them right.
    """
    scheduler.add_reserved(batch)
    widened = with_drafts(batch, drafts, runner.sampler.first_draft_req_slot)
    pairs = [*zip(batch.samplers, drafts, strict=True)]
    tokens = [token for request, each in pairs for token in (request.tokens[-1], *each.tokens)]
    runner.sampler.set_draft_tokens(tokens)
    runner.decoder.prepare(widened)
    positions = runner.launch_decode(widened)["positions"]
    if any(each.tokens and request.params.has_penalties for request, each in pairs):
        sampled = _draw_by_depth(runner, batch, drafts)
    else:
        sampled = _draw_at_once(runner, widened.owners, drafts, positions)
    return VerifyingStep(positions.device, runner, scheduler, batch, drafts, sampled)


def _draw_at_once(
    runner: Runner, owners: list[Request], drafts: Sequence[Draft], positions: torch.Tensor
) -> NodeDraws:
    """One round for all nodes. Without penalties, no draw depends on the draws before it."""
    req_slots = to_device(np.array([each.req_slot for each in owners], np.int32), positions.device)
    draws = runner.draw(owners, runner.logits[: len(owners)], req_slots, positions)
    ends = np.cumsum([1 + len(each.tokens) for each in drafts]).tolist()
    return NodeDraws([draws], [*map(range, [0, *ends], ends)])


def _draw_by_depth(runner: Runner, batch: Batch, drafts: Sequence[Draft]) -> NodeDraws:
    """A round for each depth, without waiting for the device. `batch` is that of the roots."""
    logits, sampled = runner.logits, runner.samples[:, 0]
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
        rounds.append(runner.draw(requests, logits.index_select(0, rows), req_slots, positions))
        firsts.append(firsts[-1] + len(requests))
        if count := int((depths > depth).sum()):
            is_child = (parents[:count] == nodes[:count, None]) & (
                tokens[:count] == sampled[:count, None]
            )
            is_found, child = is_child.max(1)
            # One that has left its draft draws on the spare slot, so its own state stays as it is.
            req_slots = torch.where(is_found, req_slots[:count], runner.sampler.spare_req_slot)
            nodes = torch.where(is_found, child, _NOWHERE)
            requests, rows = requests[:count], roots[:count] + child
            positions = positions[:count] + 1
    ranked = zip(order.argsort().tolist(), node_depths, strict=True)
    return NodeDraws(rounds, [[firsts[depth] + rank for depth in each] for rank, each in ranked])


@dataclass
class VerifyingStep(Step):
    """A launched step with drafts. It delivers the tokens along each draft's accepted path."""

    runner: Runner
    scheduler: Scheduler
    batch: Batch  # of the roots
    drafts: Sequence[Draft]
    sampled: NodeDraws

    def _deliver(self, weight_version: str) -> Outcomes:
        rounds, node_rows = self.sampled
        tokens = [int(token) for each in rounds for token in each.samples[:, 0].tolist()]
        moves, is_kept = [], [False] * len(tokens)
        for row, (draft, rows) in enumerate(zip(self.drafts, node_rows, strict=True)):
            path = [ROOT]
            while (node := draft.child(path[-1], tokens[rows[path[-1]]])) is not None:
                path.append(node)
            for depth, node in enumerate(path):
                is_kept[rows[node]] = True
                if node != depth:  # its KV must lie where a sequence has it
                    moves.append((row, node, depth))
            request = self.batch.samplers[row]
            if num_accepted := len(path) - 1:
                self.scheduler.advance(request, num_accepted)
            if draft.tokens:
                request.draft_counts = request.draft_counts.plus(len(draft.tokens), num_accepted)
        if moves:
            self._move_kv(*np.array(moves).T)
        for draws in rounds:
            yield from draws.deliver(weight_version, is_kept[: len(draws.requests)])
            del is_kept[: len(draws.requests)]

    def _move_kv(self, rows: np.ndarray, nodes: np.ndarray, depths: np.ndarray) -> None:
        roots, slots_of = self.batch.kv_lens[rows] - 1, partial(self.batch.slots_of, rows)
        self.runner.decoder.move_slots(slots_of(roots + nodes), slots_of(roots + depths))
