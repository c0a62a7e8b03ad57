"""Launches a batch on the device, without waiting for it."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from sidecar.config import PAGE_SIZE
from sidecar.memory.region import Region
from sidecar.models.decoder import Decoder
from sidecar.runner.attention.backend import AttentionBackend, Plan
from sidecar.runner.graphs import DecodeGraphs
from sidecar.runner.logprobs import OutputAlternatives, PromptScores, score_outputs, score_prompts
from sidecar.runner.sampler import Sampler
from sidecar.runner.setup import Setup
from sidecar.runner.transfer import Arrays, Inputs, packed_size, pad, to_device, to_host, upload
from sidecar.scheduler.batch import Batch, DecodeBatch, PrefillBatch
from sidecar.scheduler.pages import SCRATCH_PAGE, pages_for
from sidecar.scheduler.request import Request

_PAGES_PER_COPY = 32  # bounds the temporary that a copy goes through


@dataclass
class Step:
    """A launched batch. Its tensors are on the host, and can be read after `wait`."""

    samplers: list[Request]
    samples: torch.Tensor  # [sampler, (token, logprob)]
    alternatives: list[OutputAlternatives]
    prompt_scores: list[PromptScores]
    done: torch.cuda.Event | None

    def wait(self) -> None:
        if self.done:
            self.done.synchronize()


class Runner:
    def __init__(
        self, setup: Setup, model: Decoder, num_pages: int, kv_region: Region, graph_region: Region
    ) -> None:
        spec, seats = setup.spec, setup.num_seats
        self._setup, self._model, self._device = setup, model, setup.device
        self.kv = kv_region.empty(
            spec.num_layers, 2, num_pages + 1, spec.num_kv_heads, PAGE_SIZE, spec.head_dim,
            dtype=setup.dtype,
        )  # fmt: skip
        self.sampler = Sampler(seats, spec.vocab_size, kv_region)
        self._logits = graph_region.empty(seats, spec.vocab_size, dtype=setup.dtype)
        self._samples = graph_region.empty(seats, 2, dtype=torch.float32)
        self._attention = _make_backend(setup, graph_region)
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
    def launch(self, batch: Batch) -> Step:
        prompt_scores = []
        if isinstance(batch, PrefillBatch):
            hidden = self._prefill(batch)
            prompt_scores = list(score_prompts(hidden, batch.scored_spans, self._model.logits))
        elif isinstance(batch, DecodeBatch):
            self._launch_decode(batch)
        samples = to_host(self._samples[: len(batch.samplers)])
        alternatives = list(score_outputs(self._logits, batch.samplers))
        done = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None
        return Step(batch.samplers, samples, alternatives, prompt_scores, done)

    def _prefill(self, batch: PrefillBatch) -> torch.Tensor:
        plan = self._attention.plan_prefill(batch)
        positions, slots = batch.token_places()
        rows, ranks = np.unique(batch.sampler_rows, return_inverse=True)
        arrays = {
            "token_ids": batch.token_ids,
            "positions": positions,
            "slots": slots,
            "last_of_rows": batch.query_lens.cumsum()[rows] - 1,
            "ranks": ranks,
            "seats": batch.seats,
            "last_positions": batch.kv_lens[batch.sampler_rows] - 1,
        }
        inputs = upload({**arrays, **plan.arrays}, self._device)
        hidden = self._forward(inputs["token_ids"], plan, inputs)
        self._copy_pages(batch.page_copies)
        if batch.samplers:
            self.sampler.seat(batch.samplers)
            logits = self._logits[: len(ranks)]
            row_logits = self._model.logits(hidden[inputs["last_of_rows"]])
            torch.index_select(row_logits, 0, inputs["ranks"], out=logits)
            self._sample(logits, inputs["seats"], inputs["last_positions"])
        return hidden

    def _copy_pages(self, copies: list[tuple[int, int]]) -> None:
        if copies:
            for pairs in to_device(np.array(copies, np.int64), self._device).split(_PAGES_PER_COPY):
                self.kv.index_copy_(2, pairs[:, 1], self.kv.index_select(2, pairs[:, 0]))

    def _launch_decode(self, batch: DecodeBatch) -> None:
        rows = self._graphs.size_for(len(batch.seats)) if self._graphs else None
        arrays, plan = self._decode_inputs(batch, rows)
        if self._graphs and rows:
            self._graphs.replay(rows, arrays)
        else:
            self._decode(plan, upload(arrays, self._device))

    def _decode_inputs(self, batch: DecodeBatch, graph_rows: int | None) -> tuple[Arrays, Plan]:
        plan = self._attention.plan_decode(batch, graph_rows)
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
        hidden = self._forward(token_ids, plan, inputs)
        logits = self._model.logits(hidden, out=self._logits[: len(hidden)])
        self._sample(logits, inputs["seats"], inputs["positions"])

    def _forward(self, token_ids: torch.Tensor, plan: Plan, inputs: Inputs) -> torch.Tensor:
        attend = partial(plan.attend, inputs)
        return self._model.forward(token_ids, inputs["positions"], inputs["slots"], self.kv, attend)

    def _sample(self, logits: torch.Tensor, seats: torch.Tensor, positions: torch.Tensor) -> None:
        out = self._samples[: len(logits)]
        self._model.ops.sample(logits, seats, positions, self.sampler.state, out)

    def _padding_batch(self) -> DecodeBatch:
        """A step that touches only the scratch page and the spare seat."""
        one, seats = np.ones(1, np.int64), np.array([self.sampler.spare_seat])
        return DecodeBatch(one, one, np.array([[SCRATCH_PAGE]]), [], seats, one, 0 * one)


def _make_backend(setup: Setup, region: Region) -> AttentionBackend:
    """Imported only when chosen, since their packages are optional."""
    if setup.backend == "triton":
        from sidecar.runner.attention.triton_backend import TritonAttention

        return TritonAttention(setup.spec, setup.dtype, setup.device)
    if setup.backend == "flashinfer":
        from sidecar.runner.attention.flashinfer_backend import FlashInferAttention

        max_rows, max_pages = max(setup.max_graph_rows, 1), pages_for(setup.context_length)
        return FlashInferAttention(setup.spec, setup.dtype, region, max_rows, max_pages)
    from sidecar.runner.attention.torch_backend import TorchAttention

    return TorchAttention()
