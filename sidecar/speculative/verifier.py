"""Verifies drafts: one forward pass over all their nodes, and then sampling along them.

Each token is drawn as it would be without a draft, with the same noise and the same penalties. If a
node holds that token, its logits give the next one. So a draft decides only how far a step gets.
"""

from collections.abc import Sequence
from functools import partial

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
# The draws of each round of sampling. For each draft, the row that draws after each of its nodes.
_Sampled = tuple[list[Draws], list[Sequence[int]]]


class Verification:
    """A decode step with a draft for each row of `batch`. No other step may be in flight.

    It neither needs the request slots' last tokens nor leaves them right.
    """

    def __init__(
        self, runner: Runner, scheduler: Scheduler, batch: Batch, drafts: list[Draft]
    ) -> None:
        self._runner, self._scheduler, self._batch, self._drafts = runner, scheduler, batch, drafts

    @torch.inference_mode()
    def launch(self) -> Step:
        runner, pairs = self._runner, [*zip(self._batch.samplers, self._drafts, strict=True)]
        self._scheduler.add_reserved(self._batch)
        widened = with_drafts(self._batch, self._drafts, runner.sampler.first_draft_req_slot)
        tokens = [token for request, each in pairs for token in (request.tokens[-1], *each.tokens)]
        runner.sampler.set_draft_tokens(tokens)
        runner.decoder.prepare(widened)
        positions = runner.launch_decode(widened)["positions"]
        if any(each.tokens and request.params.has_penalties for request, each in pairs):
            sampled = self._draw_by_depth()
        else:
            sampled = self._draw_at_once(widened.owners, positions)
        return Step(positions.device, partial(self._deliver, sampled))

    def _draw_at_once(self, owners: list[Request], positions: torch.Tensor) -> _Sampled:
        """One round for all nodes. Without penalties, no draw depends on the draws before it."""
        runner, logits = self._runner, self._runner.logits[: len(owners)]
        req_slots = to_device(np.array([each.req_slot for each in owners], np.int32), logits.device)
        ends = np.cumsum([1 + len(each.tokens) for each in self._drafts]).tolist()
        return [runner.draw(owners, logits, req_slots, positions)], [*map(range, [0, *ends], ends)]

    def _draw_by_depth(self) -> _Sampled:
        """A round for each depth, without waiting for the device."""
        runner, batch, drafts = self._runner, self._batch, self._drafts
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
            picked = logits.index_select(0, rows)
            rounds.append(runner.draw(requests, picked, req_slots, positions, rows=rows))
            firsts.append(firsts[-1] + len(requests))
            if count := int((depths > depth).sum()):
                is_child = parents[:count] == nodes[:count, None]
                is_child &= tokens[:count] == sampled[:count, None]
                is_found, child = is_child.max(1)
                # One that has left its draft draws on the spare slot, so its own state is kept.
                req_slots = torch.where(is_found, req_slots[:count], runner.sampler.spare_req_slot)
                nodes = torch.where(is_found, child, _NOWHERE)
                requests, rows = requests[:count], roots[:count] + child
                positions = positions[:count] + 1
        ranked = zip(order.argsort().tolist(), node_depths, strict=True)
        return rounds, [[firsts[depth] + rank for depth in each] for rank, each in ranked]

    def _deliver(self, sampled: _Sampled, weight_version: str) -> Outcomes:
        """Give each request the tokens along its draft's accepted path."""
        rounds, node_rows = sampled
        tokens = [int(token) for each in rounds for token in each.samples[:, 0].tolist()]
        moves, is_kept = [], [False] * len(tokens)
        for row, (draft, rows) in enumerate(zip(self._drafts, node_rows, strict=True)):
            path = [ROOT]
            while (node := draft.child(path[-1], tokens[rows[path[-1]]])) is not None:
                path.append(node)
            for depth, node in enumerate(path):
                is_kept[rows[node]] = True
                if node != depth:  # its KV must lie where a sequence has it
                    moves.append((row, node, depth))
            request = self._batch.samplers[row]
            if num_accepted := len(path) - 1:
                self._scheduler.advance(request, num_accepted)
            if draft.tokens:
                request.draft_counts = request.draft_counts.plus(len(draft.tokens), num_accepted)
        if moves:
            self._move_kv(*np.array(moves).T)
        for draws in rounds:
            yield from draws.deliver(weight_version, is_kept[: len(draws.requests)])
            del is_kept[: len(draws.requests)]

    def _move_kv(self, rows: np.ndarray, nodes: np.ndarray, depths: np.ndarray) -> None:
        roots, slots_of = self._batch.kv_lens[rows] - 1, partial(self._batch.slots_of, rows)
        self._runner.decoder.move_slots(slots_of(roots + nodes), slots_of(roots + depths))
