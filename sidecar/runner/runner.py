"""Launches a batch on the device and samples from it, without waiting for it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import cast

import numpy as np
import torch

from sidecar.distributed import orders
from sidecar.kernels.ops import Ops
from sidecar.kv_cache.page_pool import SCRATCH_PAGE, pages_for
from sidecar.memory.region import Region
from sidecar.models.spec import DecoderShape
from sidecar.runner.attention.backend import Plan
from sidecar.runner.graphs import DECODE, MAX_PREFILL_ROWS, PREFILL, Graphs, capture_sizes
from sidecar.runner.guidance import mask_by_grammars, processed
from sidecar.runner.logprobs import score_outputs, score_prompts
from sidecar.runner.paged_decoder import PagedDecoder
from sidecar.runner.resolved_config import ResolvedConfig
from sidecar.runner.sampler import Sampler
from sidecar.runner.step import Draws, Step, deliver_tokens
from sidecar.runner.top_p_sets import find_top_p_sets
from sidecar.runner.transfer import Arrays, Inputs, packed_size, pad, to_host, upload
from sidecar.scheduler.batch import Batch
from sidecar.scheduler.request import Request


class BaseRunner:
    """Turns a batch into a step in flight. Only a runner that samples has graphs or state."""

    graphs: Graphs | None = None

    def launch(self, batch: Batch, collect_previous: Callable[[], None]) -> Step:
        """`collect_previous` delivers the step before, for rows that need its tokens."""
        raise NotImplementedError

    def follow(self, batch: Batch) -> None:
        """Run the forward pass alone, on another rank than the first."""
        raise NotImplementedError

    def capture_graphs(self) -> None: ...

    def drop_graphs(self) -> None:
        if self.graphs:
            self.graphs.drop()

    def forget(self) -> None:
        """Drop any caches that are kept outside the pool."""

    def reset(self) -> None:
        """Call this when the KV cache's memory has come back, holding garbage."""


class SamplingRunner(BaseRunner):
    """Holds a step's logits, and draws tokens from them."""

    def __init__(
        self, resolved: ResolvedConfig, ops: Ops, kv_region: Region, graph_region: Region
    ) -> None:
        self._resolved, self._ops, self._device = resolved, ops, resolved.device
        req_slots, vocab_size = resolved.num_req_slots, resolved.spec.vocab_size
        draft_rows = resolved.max_rows if resolved.speculation else 0
        self.sampler = Sampler(req_slots, draft_rows, vocab_size, kv_region)
        self.logits = graph_region.empty(resolved.max_rows, vocab_size, dtype=resolved.logits_dtype)
        self.samples = graph_region.empty(resolved.max_rows, 2, dtype=torch.float32)
        self._states: torch.Tensor | None = None  # the hidden state behind each row of `logits`
        if resolved.keeps_hidden_states:
            shape = resolved.max_rows, cast(DecoderShape, resolved.spec).hidden_size
            self._states = graph_region.empty(*shape, dtype=resolved.dtype)

    def reset(self) -> None:
        self.sampler.reset()

    def draw(
        self,
        requests: list[Request],
        logits: torch.Tensor,
        req_slots: torch.Tensor,
        positions: torch.Tensor,
        collect_previous: Callable[[], None] = lambda: None,
        rows: torch.Tensor | None = None,
    ) -> Draws:
        """Sample a token for each request. They also stay in `samples` until the next draw.

        If `logits` are not the first of the step's, `rows` says which they are.
        """
        state, ops, samples = self.sampler.state, self._ops, self.samples[: len(requests)]
        guidance: AbstractContextManager[None] = nullcontext()
        if any(request.is_guided for request in requests):
            collect_previous()
            mask_by_grammars(requests, state)
            guidance = processed(requests, logits, samples)
        top_p_sets = find_top_p_sets(ops, requests, logits, req_slots, positions, state)
        if requests:
            with guidance:
                ops.sample(logits, req_slots, positions, state, samples)
            if self._resolved.is_deterministic:
                ops.rescore(logits, req_slots[: len(requests)], state, samples)
        hidden = self._states if self._states is None or rows is None else self._states[rows]
        alternatives = score_outputs(logits, hidden, requests)
        return Draws(requests, to_host(samples), alternatives, top_p_sets)


class Runner(SamplingRunner):
    """Runs a decoder that generates, in a CUDA graph where one fits, and samples its tokens."""

    def __init__(self, decoder: PagedDecoder, kv_region: Region, graph_region: Region) -> None:
        resolved = decoder.resolved
        super().__init__(resolved, decoder.model.ops, kv_region, graph_region)
        self.decoder, self._model = decoder, decoder.model
        if (rows := resolved.max_graph_rows) and self._model.can_be_captured:
            prefill_tokens = resolved.chunk_tokens if resolved.has_prefill_graphs else 0
            sizes = capture_sizes(rows, prefill_tokens)
            longest, hidden_size = max(sizes[PREFILL], default=1), self._model.spec.hidden_size
            self._hidden = graph_region.empty(longest, hidden_size, dtype=resolved.dtype)
            fixed = max(
                packed_size(self._padding_plan(kind, size).arrays)  # fewer rows may take more
                for kind, each in sizes.items()
                for size in each
            )
            page_table = (rows + MAX_PREFILL_ROWS) * pages_for(resolved.context_length)
            self.graphs = Graphs(sizes, fixed + page_table, graph_region)

    def reset(self) -> None:
        super().reset()
        self.decoder.storage.reset()

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        """Capture unless they are there. The largest goes first, so the rest reuse its memory."""
        if not self.graphs or self.graphs.are_captured:
            return
        wanted = [(size, kind) for kind, sizes in self.graphs.sizes.items() for size in sizes]
        for size, kind in sorted(wanted, reverse=True):
            plan = self._padding_plan(kind, size)
            step = partial(self._short_prefill if kind == PREFILL else self._decode, plan)
            self.graphs.capture(
                kind, size, plan.arrays, step, self._resolved.activation_bytes(size)
            )

    @torch.inference_mode()
    def launch(self, batch: Batch, collect_previous: Callable[[], None]) -> Step:
        prompt_scores = []
        self.decoder.prepare(batch)
        if batch.is_decode_only:
            inputs = self.launch_decode(batch)
            req_slots, positions = inputs["req_slots"], inputs["positions"]
        else:
            hidden, inputs = self._prefill(batch)
            exact_score = self._model.ops.score if self._resolved.is_deterministic else None
            prompt_scores = [*score_prompts(hidden, batch.scored_spans, self._head, exact_score)]
            req_slots, positions = inputs["req_slots"], inputs["last_positions"]
        logits = self.logits[: len(batch.samplers)]
        draws = self.draw(batch.samplers, logits, req_slots, positions, collect_previous)
        return Step(self._device, partial(deliver_tokens, draws, prompt_scores))

    @torch.inference_mode()
    def follow(self, batch: Batch) -> None:
        self.decoder.ready_caches(batch)
        if batch.is_decode_only:
            self.launch_decode(batch)
        else:
            self._hidden_states(batch, {})

    @torch.inference_mode()
    def follow_head(self, num_rows: int) -> None:
        shape = num_rows, self._model.spec.hidden_size
        self._head(self.logits.new_empty(shape, dtype=self._resolved.dtype))

    def _head(self, hidden: torch.Tensor) -> torch.Tensor:
        self._resolved.ranks.tell(orders.ComputeLogits(len(hidden)))
        return self.decoder.logits(self._resolved.ranks.broadcast(hidden))

    def _prefill(self, batch: Batch) -> tuple[torch.Tensor, Inputs]:
        rows, ranks = np.unique(batch.sampler_rows, return_inverse=True)
        arrays = {
            "last_of_rows": batch.query_lens.cumsum()[rows] - 1,
            "ranks": ranks,
            "req_slots": batch.req_slots,
            "last_positions": batch.kv_lens[batch.sampler_rows] - 1,
        }
        hidden, inputs = self._hidden_states(batch, arrays)
        if started := batch.samplers[batch.num_decode_rows :]:
            self.sampler.start(started)
        if batch.samplers:
            logits = self.logits[: len(ranks)]
            last = hidden[inputs["last_of_rows"]]
            torch.index_select(self._head(last), 0, inputs["ranks"], out=logits)
            if self._states is not None:
                self._states[: len(ranks)] = last[inputs["ranks"]]
        return hidden, inputs

    def _hidden_states(self, batch: Batch, extra: Arrays) -> tuple[torch.Tensor, Inputs]:
        decoding = batch.num_decode_rows
        fits_a_graph = (
            decoding <= self._resolved.max_mixed_rows
            and len(batch.kv_lens) - decoding <= MAX_PREFILL_ROWS
            and "has_embeddings" not in batch.extras
        )
        size = self.graphs.size_for(PREFILL, batch.query_lens.sum()) if self.graphs else None
        if not (self.graphs and size and fits_a_graph):
            return self.decoder.prefill(batch, extra, self.sampler.state.last_tokens)
        self.graphs.load(self.decoder.plan(batch, size).arrays)
        self.graphs.launch(PREFILL, size)
        self.decoder.copy_pages(batch)
        return self._hidden, upload(extra, self._device) if extra else {}

    def launch_decode(
        self, batch: Batch, patch: Callable[[Inputs], None] = lambda _: None
    ) -> Inputs:
        """Compute `logits` for decode rows, once `patch` has had their inputs on the device."""
        rows = self.graphs.size_for(DECODE, len(batch.req_slots)) if self.graphs else None
        plan = self._plan_decode(batch, rows)
        if self.graphs and rows:
            patch(inputs := self.graphs.load(plan.arrays))
            self.graphs.launch(DECODE, rows)
        else:
            patch(inputs := upload(plan.arrays, self._device))
            self._decode(plan, inputs)
        return inputs

    def _plan_decode(self, batch: Batch, graph_rows: int | None) -> Plan:
        arrays, attend = self.decoder.plan(batch, graph_rows)
        req_slots = pad(batch.req_slots, len(arrays["slots"]), self.sampler.spare_req_slot)
        return Plan({"req_slots": req_slots, **arrays}, attend)

    def _decode(self, plan: Plan, inputs: Inputs) -> None:
        token_ids = self.sampler.state.last_tokens.index_select(0, inputs["req_slots"])
        self._resolved.ranks.broadcast(token_ids)
        hidden = self.decoder.forward(self._model.embed(token_ids), plan, inputs)
        self.decoder.logits(hidden, out=self.logits[: len(hidden)])
        if self._states is not None:
            self._states[: len(hidden)] = hidden

    def _short_prefill(self, plan: Plan, inputs: Inputs) -> None:
        embedded = self.decoder.embed(inputs, self.sampler.state.last_tokens)
        hidden = self.decoder.forward(embedded, plan, inputs)
        self._hidden[: len(hidden)] = hidden

    def _padding_plan(self, kind: str, size: int) -> Plan:
        """A step that touches only the scratch page and the spare request slot."""
        one, req_slots = np.ones(1, np.int64), np.array([self.sampler.spare_req_slot])
        batch = Batch(one, one, np.array([[SCRATCH_PAGE]]), req_slots=req_slots)
        if kind == PREFILL:
            batch.token_ids = 0 * one
            return self.decoder.plan(batch, size)
        batch.group_sizes, batch.shared_lens = one, 0 * one
        return self._plan_decode(batch, size)
