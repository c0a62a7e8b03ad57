"""A decode step that drafts, verifies and accepts on the device.

Each token is drawn as it would be without a draft, with the same noise and the same penalties. If
the draft has that token, its row's logits give the next one. So a draft decides only how far a step
gets.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from sidecar.config import PAGE_SIZE
from sidecar.kernels.attention_plan import owners_and_ranks
from sidecar.kernels.chains import LONGEST_SUFFIX, RING, Chains, Spans
from sidecar.memory.region import Region
from sidecar.runner.draft_head import DraftHead
from sidecar.runner.paged_decoder import PagedDecoder
from sidecar.runner.reference_decoder import ReferenceDecoder
from sidecar.runner.runner import Runner
from sidecar.runner.step import Draws, Outcomes, Step
from sidecar.runner.transfer import Inputs, to_device, to_host, upload
from sidecar.scheduler.batch import Batch
from sidecar.speculative.common_tokens import TokenCounts
from sidecar.speculative.draft_rows import describe_spans, with_drafts
from sidecar.speculative.drafter import Drafter
from sidecar.speculative.head_drafter import HeadDrafter
from sidecar.speculative.ngram_corpus import NgramCorpus
from sidecar.speculative.ngram_drafter import NgramDrafter

_Round = tuple[Draws, np.ndarray]  # a call of the sampler, and the step's rows that it drew for


class DraftingRunner(Runner):
    """A runner whose decode steps can have drafts, from `head` or else from `texts`."""

    def __init__(
        self,
        texts: NgramCorpus | TokenCounts | None,
        head: DraftHead | None,
        decoder: PagedDecoder,
        kv_region: Region,
        graph_region: Region,
    ) -> None:
        super().__init__(decoder, kv_region, graph_region)
        resolved = decoder.resolved
        assert resolved.speculation
        self.chains = Chains(
            tokens=kv_region.empty(resolved.num_req_slots + 1, RING, dtype=torch.int32),
            roots=kv_region.empty(resolved.num_req_slots + 1, dtype=torch.int32),
        )
        self._history = max(1 + resolved.speculation.max_size, LONGEST_SUFFIX)
        if isinstance(texts, NgramCorpus):
            self.drafter: Drafter = NgramDrafter(resolved, self.chains, texts, kv_region)
        else:
            assert head
            regions = kv_region, graph_region
            self.drafter = HeadDrafter(head, self.chains, self.sampler, texts, *regions)
        # The others take a step's true lengths from the host.
        self.takes_bounds = not (
            resolved.ranks.size > 1
            or resolved.backend == "flashinfer"
            or isinstance(decoder, ReferenceDecoder)
        )
        self.reset()

    def reset(self) -> None:
        super().reset()
        for each in self.chains:
            each.zero_()
        self.drafter.reset()
        self.has_chains = False  # whether the last step drafted, and so left them current

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        """Also compile the kernels of drafts, which would stall the first step that has some."""
        if not self.graphs or (self.drafter.graphs or self.graphs).are_captured:  # the last ones
            return
        super().capture_graphs()
        spare, one = np.array([self.sampler.spare_req_slot]), np.ones(1, np.int64)
        spans = Spans(**upload(describe_spans(spare, one, 1), self._device))
        self.drafter.warm_up(spans)
        self._place(
            spans,
            upload(dict.fromkeys(("page_table", "positions", "slots"), 0 * one), self._device),
        )
        self._ops.accept(self.chains, spans, self.samples.zero_(), self.sampler.state.last_tokens)
        self.chains.roots[-1] = 0

    def drop_graphs(self) -> None:
        super().drop_graphs()
        if self.drafter.graphs:
            self.drafter.graphs.drop()

    def launch(self, batch: Batch, collect_previous: Callable[[], None]) -> Step:
        self.has_chains = False
        return super().launch(batch, collect_previous)

    @torch.inference_mode()
    def launch_with_drafts(
        self,
        batch: Batch,
        sizes: np.ndarray,
        slack: np.ndarray,
        collect_previous: Callable[[], None],
        on_accepted: Callable[[np.ndarray], None],
    ) -> Step:
        """A decode step with drafts of `sizes`, for requests up to `slack` longer than it says.

        Unless it `has_chains`, no step may be in flight. `on_accepted` gets how many tokens of each
        draft were right, before the requests get them.
        """
        if not self.has_chains:
            self._load_chains(batch)
        arrays = describe_spans(batch.req_slots, 1 + sizes, batch.page_table.shape[1])
        spans = Spans(**upload(arrays, self._device))
        self.drafter.draft(batch, sizes, slack, spans)
        rows = with_drafts(batch, sizes, slack, self.sampler.first_draft_req_slot)
        self.decoder.prepare(rows)
        positions = self.launch_decode(rows, partial(self._place, spans))["positions"]
        firsts, pairs = arrays["firsts"], zip(batch.samplers, sizes.tolist(), strict=True)
        if any(size and request.params.has_penalties for request, size in pairs):
            rounds = self._draw_by_depth(batch, sizes, firsts, spans, positions, collect_previous)
        else:  # no draw depends on the draws before it
            req_slots = to_device(batch.req_slots.repeat(1 + sizes).astype(np.int32), self._device)
            logits = self.logits[: len(req_slots)]
            draws = self.draw(rows.owners, logits, req_slots, positions, collect_previous)
            rounds = [(draws, np.arange(len(req_slots)))]
        last_tokens = self.sampler.state.last_tokens
        accepted = to_host(self._ops.accept(self.chains, spans, self.samples, last_tokens))
        return Step(self._device, partial(_deliver, rounds, sizes, accepted, on_accepted))

    def _load_chains(self, batch: Batch) -> None:
        roots, history = batch.kv_lens - 1, self._history
        tokens = np.full((len(roots), history), -1, np.int32)
        for row, request in zip(tokens, batch.samplers, strict=True):
            row[-len(request.tokens) :] = request.tokens[-history:]
        cells = (roots[:, None] + np.arange(1 - history, 1)) % RING
        arrays = {"req_slots": batch.req_slots, "roots": roots, "cells": cells, "tokens": tokens}
        loaded = upload(arrays, self._device)
        self.chains.roots[loaded["req_slots"]] = loaded["roots"]
        self.chains.tokens[loaded["req_slots"][:, None], loaded["cells"]] = loaded["tokens"]
        self.drafter.catch_up(batch)
        self.has_chains = True

    def _place(self, spans: Spans, inputs: Inputs) -> None:
        """Give the rows their tokens, and the truth in place of the host's bounds."""
        tokens = self.sampler.state.last_tokens[self.sampler.first_draft_req_slot :]
        if not self.takes_bounds:
            return self._ops.place_rows(self.chains, spans, tokens, None)
        positions, turned = inputs["positions"], inputs.get("rope_positions")
        if turned is not None:
            turned -= positions[:, None]
        paging = inputs["page_table"], positions, inputs["slots"]
        self._ops.place_rows(self.chains, spans, tokens, paging)
        if turned is not None:
            turned += positions[:, None]
        if (state_rows := inputs.get("state_rows")) is not None:
            # A recurrent state cannot go back, so a draft must end within its root's page.
            roots = self.chains.roots.index_select(0, spans.req_slots)
            counts = torch.minimum(spans.counts, PAGE_SIZE - roots % PAGE_SIZE, out=spans.counts)
            state_rows[: len(roots), 1:4] = torch.stack(
                [(roots - 1) // PAGE_SIZE, roots, counts], 1
            )

    def _draw_by_depth(
        self,
        batch: Batch,
        sizes: np.ndarray,
        firsts: np.ndarray,
        spans: Spans,
        positions: torch.Tensor,
        collect_previous: Callable[[], None],
    ) -> list[_Round]:
        """A round for each depth. All rows' tokens are then in `samples`, as after one round."""
        sampler, rounds = self.sampler, []
        drafted = sampler.state.last_tokens[sampler.first_draft_req_slot :]
        sampled, req_slots = torch.zeros_like(self.samples), spans.req_slots.clone()
        for depth in range(1 + sizes.max()):
            which = np.flatnonzero(sizes >= depth)
            chosen, rows = to_device(np.stack([which, firsts[which] + depth]), self._device)
            if depth:
                # One that has left its draft draws on the spare slot, so its own state is kept.
                goes_on = (sampled[rows - 1, 0] == drafted[rows]) & (depth < spans.counts[chosen])
                req_slots[chosen] = torch.where(goes_on, req_slots[chosen], sampler.spare_req_slot)
            requests = [batch.samplers[index] for index in which.tolist()]
            own = self.logits[rows], req_slots[chosen], positions[rows]
            rounds.append(
                (self.draw(requests, *own, collect_previous, rows), firsts[which] + depth)
            )
            sampled[rows] = self.samples[: len(rows)]
        self.samples.copy_(sampled)
        return rounds


def _deliver(
    rounds: list[_Round],
    sizes: np.ndarray,
    accepted: torch.Tensor,
    on_accepted: Callable[[np.ndarray], None],
    weight_version: str,
) -> Outcomes:
    on_accepted(right := accepted.numpy())
    owners, depths = owners_and_ranks(1 + sizes)
    depths[depths > right[owners]] = -1
    for draws, rows in rounds:
        yield from draws.deliver(weight_version, depths[rows].tolist())
