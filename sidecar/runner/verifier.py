"""Samples along the drafts of a step whose logits are on their way.

Each token is drawn as it would be without a draft, with the same noise and the same penalties. If a
node holds that token, its logits give the next one. So a draft decides only how far a step gets.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from sidecar.runner.step import Draws, Outcomes, Step
from sidecar.runner.transfer import upload
from sidecar.scheduler.batch import DecodeBatch
from sidecar.scheduler.drafts import Draft
from sidecar.scheduler.request import Request

_NOWHERE, _NO_PARENT = -1, -2

# From requests, their logits, seats and positions. It also gives the tokens on the device.
Draw = Callable[
    [list[Request], torch.Tensor, torch.Tensor, torch.Tensor], tuple[Draws, torch.Tensor]
]


def walk(
    batch: DecodeBatch, drafts: Sequence[Draft], logits: torch.Tensor, spare_seat: int, draw: Draw
) -> list[Draws]:
    """The draws at each depth, without waiting for the device. `batch` is that of the roots."""
    sizes = np.array([1 + len(each.tokens) for each in drafts])
    depths = np.array([max(map(int.bit_count, each.lineages())) for each in drafts])
    order = np.argsort(-depths, kind="stable")  # so those that go on are always the first
    edges = np.full((2, len(drafts), sizes.max()), _NO_PARENT)
    for row, index in enumerate(order.tolist()):
        edges[:, row, 1 : sizes[index]] = [*drafts[index].tokens], [*drafts[index].parents]
    arrays = {
        "edges": edges,
        "roots": (sizes.cumsum() - sizes)[order],
        "seats": batch.seats[order],
        "positions": batch.kv_lens[order] - 1,
    }
    (tokens, parents), rows, seats, positions = upload(arrays, logits.device).values()
    requests, roots, nodes = [batch.samplers[index] for index in order], rows, 0 * rows
    levels: list[Draws] = []
    for depth in range(1, depths.max() + 1):
        draws, sampled = draw(requests, logits.index_select(0, rows), seats, positions)
        levels.append(draws)
        if count := int((depths > depth).sum()):
            is_child = (parents[:count] == nodes[:count, None]) & (
                tokens[:count] == sampled[:count, None]
            )
            is_found, child = is_child.max(1)
            # One that has left its draft draws on the spare seat, so its own state stays as it is.
            seats = torch.where(is_found, seats[:count], spare_seat)
            nodes = torch.where(is_found, child, _NOWHERE)
            requests, rows, positions = (
                requests[:count],
                roots[:count] + child,
                positions[:count] + 1,
            )
    return levels


@dataclass
class VerifyingStep(Step):
    drafts: dict[Request, Draft]
    levels: list[Draws]
    keep: Callable[[dict[Request, list[int]]], None]  # takes the nodes that each one accepted

    def _deliver(self, weight_version: str) -> Outcomes:
        sampled: dict[Request, list[int]] = {request: [] for request in self.drafts}
        for draws in self.levels:
            for request, token in zip(draws.requests, draws.samples[:, 0].tolist(), strict=True):
                sampled[request].append(int(token))
        paths = {request: draft.path(sampled[request]) for request, draft in self.drafts.items()}
        self.keep(paths)
        for depth, draws in enumerate(self.levels):
            void = {request for request in draws.requests if len(paths[request]) < depth}
            yield from draws.deliver(weight_version, void)
