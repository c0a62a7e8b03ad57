"""Launches a batch on the device and samples from it, without waiting for it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from sidecar.distributed import orders
from sidecar.kv_cache.page_pool import SCRATCH_PAGE, pages_for
from sidecar.memory.region import Region
from sidecar.runner.attention.backend import Plan
from sidecar.runner.graphs import DECODE, MAX_PREFILL_ROWS, PREFILL, TREES, Graphs, ladders
from sidecar.runner.guidance import mask_by_grammars, processed
from sidecar.runner.logprobs import score_outputs, score_prompts, temperatures
from sidecar.runner.paged import PagedDecoder
from sidecar.runner.resolved_config import ResolvedConfig
from sidecar.runner.sampler import Sampler
from sidecar.runner.step import Draws, SamplingStep, Step
from sidecar.runner.top_p_sets import find_top_p_sets
from sidecar.runner.transfer import Arrays, Inputs, packed_size, pad, to_host, upload
from sidecar.scheduler.batch import Batch, DecodeBatch, PrefillBatch
from sidecar.scheduler.drafts import Draft, describe_ancestry, with_drafts
from sidecar.scheduler.request import Request
from sidecar.speculative.verifier import VerifyingStep, draw_at_once, draw_by_depth


class Runner:
    def __init__(
        self,
        resolved: ResolvedConfig,
        decoder: PagedDecoder,
        kv_region: Region,
        graph_region: Region,
    ) -> None:
        req_slots, vocab_size = resolved.num_req_slots, resolved.spec.vocab_size
        self._resolved, self._device = resolved, resolved.device
        self.decoder, self._model = decoder, decoder.model
        drafts = resolved.speculation
        self.sampler = Sampler(req_slots, resolved.max_rows if drafts else 0, vocab_size, kv_region)
        self._logits = graph_region.empty(resolved.max_rows, vocab_size, dtype=resolved.dtype)
        self._samples = graph_region.empty(resolved.max_rows, 2, dtype=torch.float32)
        self._graphs = None
        if (rows := resolved.max_graph_rows) and self._model.can_be_captured:
            prefill_tokens = resolved.chunk_tokens if resolved.backend == "triton" else 0
            sizes = ladders(rows, prefill_tokens, has_trees=bool(drafts and drafts.branches > 1))
            longest = max(sizes[PREFILL], default=1)
            self._hidden = graph_region.empty(
                longest, self._model.spec.hidden_size, dtype=resolved.dtype
            )
            fixed = max(
                packed_size(self._padding_step(kind, each[-1])[0])
                for kind, each in sizes.items()
                if each
            )
            page_table = max(rows, MAX_PREFILL_ROWS) * pages_for(resolved.context_length)
            self._graphs = Graphs(sizes, fixed + page_table, graph_region)

    @property
    def has_graphs(self) -> bool:
        return self._graphs is not None

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        """Capture unless they are there. The largest goes first, so the rest reuse its memory."""
        if not self._graphs or self._graphs.are_captured:
            return
        wanted = [(size, kind) for kind, sizes in self._graphs.sizes.items() for size in sizes]
        for size, kind in sorted(wanted, reverse=True):
            arrays, step = self._padding_step(kind, size)
            self._graphs.capture(kind, size, arrays, step, self._resolved.activation_bytes(size))

    def drop_graphs(self) -> None:
        if self._graphs:
            self._graphs.drop()

    @torch.inference_mode()
    def launch(self, batch: Batch, settle: Callable[[], None]) -> Step:
        """`settle` delivers the step before. Guided rows wait for it behind their forward pass."""
        prompt_scores = []
        self.decoder.announce(batch)
        if isinstance(batch, PrefillBatch):
            hidden, inputs = self._prefill(batch)
            exact_score = self._model.ops.score if self._resolved.is_deterministic else None
            prompt_scores = [*score_prompts(hidden, batch.scored_spans, self._head, exact_score)]
            req_slots, positions = inputs["req_slots"], inputs["last_positions"]
        elif isinstance(batch, DecodeBatch):
            inputs = self._launch_decode(batch)
            req_slots, positions = inputs["req_slots"], inputs["positions"]
        logits = self._logits[: len(batch.samplers)]
        draws = self._draw(batch.samplers, logits, req_slots, positions, settle)
        return SamplingStep(self._device, draws, prompt_scores)

    @torch.inference_mode()
    def verify(
        self,
        batch: DecodeBatch,
        drafts: list[Draft],
        keep: Callable[[list[list[int]]], None],
    ) -> Step:
        """A decode step with a draft for each row. No other step may be in flight.

        It neither needs the request slots' last tokens nor leaves them right.
        """
        widened = with_drafts(batch, drafts, self.sampler.first_draft_req_slot)
        pairs = [*zip(batch.samplers, drafts, strict=True)]
        tokens = [token for request, each in pairs for token in (request.tokens[-1], *each.tokens)]
        self.sampler.req_slot_drafts(tokens)
        self.decoder.announce(widened)
        positions = self._launch_decode(widened)["positions"]

        def draw(requests: list[Request], *rows: torch.Tensor) -> tuple[Draws, torch.Tensor]:
            logits, req_slots, positions = rows
            return self._draw(requests, logits, req_slots, positions, lambda: None), self._samples[
                :, 0
            ]

        if any(each.tokens and request.params.has_penalties for request, each in pairs):
            rounds = draw_by_depth(batch, drafts, self._logits, self.sampler.spare_req_slot, draw)
        else:
            rounds = draw_at_once(widened, drafts, self._logits, positions, draw)
        return VerifyingStep(self._device, drafts, rounds, keep)

    @torch.inference_mode()
    def move_tokens(self, sources: np.ndarray, targets: np.ndarray) -> None:
        self.decoder.move_slots(sources, targets)

    def _draw(
        self,
        requests: list[Request],
        logits: torch.Tensor,
        req_slots: torch.Tensor,
        positions: torch.Tensor,
        settle: Callable[[], None],
    ) -> Draws:
        """A token for each request. They also stay in `_samples` until the next draw."""
        state, ops, samples = self.sampler.state, self._model.ops, self._samples[: len(requests)]
        guidance: AbstractContextManager[None] = nullcontext()
        if any(request.is_guided for request in requests):
            settle()
            mask_by_grammars(requests, state)
            guidance = processed(requests, logits, samples)
        top_p_sets = find_top_p_sets(ops, requests, logits, req_slots, positions, state)
        if requests:
            with guidance:
                ops.sample(logits, req_slots, positions, state, samples)
            if self._resolved.is_deterministic:
                scales, (tokens, drawn) = temperatures(requests, self._device), samples.unbind(1)
                scores = ops.score(logits, scales[:, 0], tokens.long())
                drawn.copy_(torch.where(drawn.isnan(), drawn, scores))
        return Draws(requests, to_host(samples), [*score_outputs(logits, requests)], top_p_sets)

    @torch.inference_mode()
    def follow(self, batch: Batch) -> None:
        """On another rank than the first, which alone samples."""
        if isinstance(batch, PrefillBatch):
            self._hidden_states(batch, {})
        elif isinstance(batch, DecodeBatch):
            self._launch_decode(batch)

    @torch.inference_mode()
    def follow_head(self, num_rows: int) -> None:
        self._head(self._logits.new_empty(num_rows, self._model.spec.hidden_size))

    def _head(self, hidden: torch.Tensor) -> torch.Tensor:
        self._resolved.ranks.tell(orders.ComputeLogits(len(hidden)))
        return self.decoder.logits(self._resolved.ranks.broadcast(hidden))

    def _prefill(self, batch: PrefillBatch) -> tuple[torch.Tensor, Inputs]:
        rows, ranks = np.unique(batch.sampler_rows, return_inverse=True)
        arrays = {
            "last_of_rows": batch.query_lens.cumsum()[rows] - 1,
            "ranks": ranks,
            "req_slots": batch.req_slots,
            "last_positions": batch.kv_lens[batch.sampler_rows] - 1,
        }
        hidden, inputs = self._hidden_states(batch, arrays)
        if batch.samplers:
            self.sampler.req_slot(batch.samplers)
            logits = self._logits[: len(ranks)]
            row_logits = self._head(hidden[inputs["last_of_rows"]])
            torch.index_select(row_logits, 0, inputs["ranks"], out=logits)
        return hidden, inputs

    def _hidden_states(self, batch: PrefillBatch, extra: Arrays) -> tuple[torch.Tensor, Inputs]:
        fits_a_graph = (
            len(batch.kv_lens) <= MAX_PREFILL_ROWS and "has_embeddings" not in batch.facts
        )
        size = self._graphs.size_for(PREFILL, len(batch.token_ids)) if self._graphs else None
        if not (self._graphs and size and fits_a_graph):
            return self.decoder.prefill(batch, extra)
        self._graphs.replay(PREFILL, size, self.decoder.prefill_inputs(batch, size)[0])
        self.decoder.copy_pages(batch)
        return self._hidden, upload(extra, self._device) if extra else {}

    def _launch_decode(self, batch: DecodeBatch) -> Inputs:
        kind = DECODE if batch.ancestry is None else TREES
        rows = self._graphs.size_for(kind, len(batch.req_slots)) if self._graphs else None
        arrays, plan = self._decode_inputs(batch, rows)
        if self._graphs and rows:
            return self._graphs.replay(kind, rows, arrays)
        self._decode(plan, inputs := upload(arrays, self._device))
        return inputs

    def _decode_inputs(self, batch: DecodeBatch, graph_rows: int | None) -> tuple[Arrays, Plan]:
        plan = self.decoder.attention.plan_decode(batch, graph_rows)
        rows = graph_rows or len(batch.req_slots)
        arrays = {
            "req_slots": pad(batch.req_slots, rows, self.sampler.spare_req_slot),
            **self.decoder.token_inputs(batch, rows),
        }
        return {**arrays, **plan.arrays}, plan

    def _decode(self, plan: Plan, inputs: Inputs) -> None:
        token_ids = self.sampler.state.last_tokens.index_select(0, inputs["req_slots"])
        self._resolved.ranks.broadcast(token_ids)
        hidden = self.decoder.forward(self._model.embed(token_ids), plan, inputs)
        self.decoder.logits(hidden, out=self._logits[: len(hidden)])

    def _short_prefill(self, plan: Plan, inputs: Inputs) -> None:
        hidden = self.decoder.forward(self._model.embed(inputs["token_ids"]), plan, inputs)
        self._hidden[: len(hidden)] = hidden

    def _padding_step(self, kind: str, size: int) -> tuple[Arrays, Callable[[Inputs], None]]:
        """A step that touches only the scratch page and the spare request slot."""
        one, req_slots = np.ones(1, np.int64), np.array([self.sampler.spare_req_slot])
        table = np.array([[SCRATCH_PAGE]])
        row: tuple[Any, Any, Any, Any, Any, Any] = (one, one, table, [], req_slots, [])
        if kind != PREFILL:
            ancestry = describe_ancestry(0 * one, [1]) if kind == TREES else None
            arrays, plan = self._decode_inputs(DecodeBatch(*row, one, 0 * one, ancestry), size)
            return arrays, partial(self._decode, plan)
        batch = PrefillBatch(*row, 0 * one, one[:0], [], [], [])
        arrays, plan = self.decoder.prefill_inputs(batch, size)
        return arrays, partial(self._short_prefill, plan)
