"""Launches a batch on the device and samples from it, without waiting for it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch

from sidecar.config import PAGE_SIZE
from sidecar.memory.region import Region
from sidecar.runner.attention.backend import Plan
from sidecar.runner.graphs import DecodeGraphs
from sidecar.runner.guidance import mask_by_grammars, processed
from sidecar.runner.logprobs import score_outputs, score_prompts
from sidecar.runner.paged import PagedDecoder
from sidecar.runner.sampler import Sampler
from sidecar.runner.setup import Setup
from sidecar.runner.step import SamplingStep, Step
from sidecar.runner.top_p_sets import find_top_p_sets
from sidecar.runner.transfer import Arrays, Inputs, packed_size, pad, to_host, upload
from sidecar.scheduler.batch import Batch, DecodeBatch, PrefillBatch
from sidecar.scheduler.pages import SCRATCH_PAGE, pages_for


class Runner:
    def __init__(
        self, setup: Setup, decoder: PagedDecoder, kv_region: Region, graph_region: Region
    ) -> None:
        seats, vocab_size = setup.num_seats, setup.spec.vocab_size
        self._setup, self._device = setup, setup.device
        self.decoder, self._model = decoder, decoder.model
        self.sampler = Sampler(seats, vocab_size, kv_region)
        self._logits = graph_region.empty(seats, vocab_size, dtype=setup.dtype)
        self._samples = graph_region.empty(seats, 2, dtype=torch.float32)
        self._graphs = None
        if rows := setup.max_graph_rows:
            arrays, _ = self._decode_inputs(self._padding_batch(), rows)
            size = packed_size(arrays) + rows * pages_for(setup.context_length)
            self._graphs = DecodeGraphs(rows, size, graph_region)

    def capture_graphs(self) -> None:
        """Capture unless they are there. The largest goes first, so the rest reuse its memory."""
        if not self._graphs or self._graphs.are_captured:
            return
        for rows in reversed(self._graphs.sizes):
            arrays, plan = self._decode_inputs(self._padding_batch(), rows)
            step = partial(self._decode, plan)
            self._graphs.capture(rows, arrays, step, self._setup.activation_bytes(rows))

    def drop_graphs(self) -> None:
        if self._graphs:
            self._graphs.drop()

    @torch.inference_mode()
    def launch(self, batch: Batch, settle: Callable[[], None]) -> Step:
        """`settle` delivers the step before. Guided rows wait for it behind their forward pass."""
        prompt_scores = []
        if isinstance(batch, PrefillBatch):
            hidden, inputs = self._prefill(batch)
            prompt_scores = list(score_prompts(hidden, batch.scored_spans, self._model.logits))
            seats, positions = inputs["seats"], inputs["last_positions"]
        elif isinstance(batch, DecodeBatch):
            inputs = self._launch_decode(batch)
            seats, positions = inputs["seats"], inputs["positions"]
        requests, state, ops = batch.samplers, self.sampler.state, self._model.ops
        logits, samples = self._logits[: len(requests)], self._samples[: len(requests)]
        guidance: AbstractContextManager[None] = nullcontext()
        if any(request.is_guided for request in requests):
            settle()
            mask_by_grammars(requests, state)
            guidance = processed(requests, logits, samples)
        top_p_sets = find_top_p_sets(ops, requests, logits, seats, positions, state)
        if requests:
            with guidance:
                ops.sample(logits, seats, positions, state, samples)
        alternatives = list(score_outputs(logits, requests))
        return SamplingStep(
            self._device, requests, to_host(samples), alternatives, prompt_scores, top_p_sets
        )

    def _prefill(self, batch: PrefillBatch) -> tuple[torch.Tensor, Inputs]:
        rows, ranks = np.unique(batch.sampler_rows, return_inverse=True)
        arrays = {
            "last_of_rows": batch.query_lens.cumsum()[rows] - 1,
            "ranks": ranks,
            "seats": batch.seats,
            "last_positions": batch.kv_lens[batch.sampler_rows] - 1,
        }
        hidden, inputs = self.decoder.prefill(batch, arrays)
        if batch.samplers:
            self.sampler.seat(batch.samplers)
            logits = self._logits[: len(ranks)]
            row_logits = self._model.logits(hidden[inputs["last_of_rows"]])
            torch.index_select(row_logits, 0, inputs["ranks"], out=logits)
        return hidden, inputs

    def _launch_decode(self, batch: DecodeBatch) -> Inputs:
        rows = self._graphs.size_for(len(batch.seats)) if self._graphs else None
        arrays, plan = self._decode_inputs(batch, rows)
        if self._graphs and rows:
            return self._graphs.replay(rows, arrays)
        self._decode(plan, inputs := upload(arrays, self._device))
        return inputs

    def _decode_inputs(self, batch: DecodeBatch, graph_rows: int | None) -> tuple[Arrays, Plan]:
        plan = self.decoder.attention.plan_decode(batch, graph_rows)
        positions, slots = batch.token_places()
        rows = graph_rows or len(positions)
        arrays = {
            "seats": pad(batch.seats, rows, self.sampler.spare_seat),
            "positions": pad(positions, rows, 0),
            "slots": pad(slots, rows, SCRATCH_PAGE * PAGE_SIZE),
        }
        return {**arrays, **plan.arrays}, plan

    def _decode(self, plan: Plan, inputs: Inputs) -> None:
        token_ids = self.sampler.state.last_tokens.index_select(0, inputs["seats"])
        hidden = self.decoder.forward(self._model.embed(token_ids), plan, inputs)
        self._model.logits(hidden, out=self._logits[: len(hidden)])

    def _padding_batch(self) -> DecodeBatch:
        """A step that touches only the scratch page and the spare seat."""
        one, seats = np.ones(1, np.int64), np.array([self.sampler.spare_seat])
        return DecodeBatch(one, one, np.array([[SCRATCH_PAGE]]), [], seats, one, 0 * one)
