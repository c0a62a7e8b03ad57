"""Runners that give each sequence one vector, and sample nothing."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from sidecar.models.encoder import Encoder
from sidecar.models.pooling import pool
from sidecar.models.spec import CLASSIFIER
from sidecar.runner.logprobs import PromptScores
from sidecar.runner.paged_decoder import PagedDecoder
from sidecar.runner.runner import BaseRunner
from sidecar.runner.step import Step, deliver_scores
from sidecar.runner.transfer import to_device, to_host
from sidecar.scheduler.batch import Batch
from sidecar.scheduler.request import Request


class DecoderScorer(BaseRunner):
    """Pools a decoder's hidden states, for a reward or an embedding. It also gives values."""

    def __init__(self, decoder: PagedDecoder) -> None:
        self._decoder = decoder

    @torch.inference_mode()
    def launch(self, batch: Batch, collect_previous: Callable[[], None]) -> Step:
        self._decoder.prepare(batch)
        extra = {"lengths": batch.query_lens, "rows": batch.sampler_rows}
        hidden, inputs = self._decoder.prefill(batch, extra)
        model = self._decoder.model
        scores = pool(hidden, inputs["positions"], inputs["lengths"], model.spec.task)
        values = []
        if (classifier := model.weights.get(CLASSIFIER)) is not None:
            scores = scores @ classifier.float().T
            for requests, first, targets in batch.scored_spans:
                row = hidden[first : first + len(targets)].float() @ classifier[0].float()
                values.append(PromptScores(requests, to_host(row), None))
        rows = to_host(scores[inputs["rows"]])
        return Step(hidden.device, partial(deliver_scores, batch.samplers, rows, values))

    @torch.inference_mode()
    def follow(self, batch: Batch) -> None:
        self._decoder.ready_caches(batch)
        self._decoder.prefill(batch, {})


class EncoderScorer(BaseRunner):
    """Runs an encoder on padded prompts. It keeps no KV, so its pages only count tokens."""

    def __init__(self, model: Encoder, device: torch.device) -> None:
        self._model, self._device = model, device

    @torch.inference_mode()
    def launch(self, batch: Batch, collect_previous: Callable[[], None]) -> Step:
        requests = sorted(batch.samplers, key=lambda request: -request.prompt_len)
        scores = torch.cat([self._score(run) for run in _runs_of_similar_length(requests)])
        return Step(self._device, partial(deliver_scores, requests, to_host(scores), []))

    def _score(self, requests: list[Request]) -> torch.Tensor:
        shape = (len(requests), requests[0].prompt_len)
        token_ids = np.full(shape, self._model.spec.hf_config.pad_token_id or 0)
        segments = np.zeros_like(token_ids)
        for row, request in enumerate(requests):
            token_ids[row, : request.prompt_len] = request.tokens
            segments[row, : request.prompt_len] = request.segments or 0
        lengths = np.array([request.prompt_len for request in requests])
        inputs = (to_device(array, self._device) for array in (token_ids, segments, lengths))
        return self._model.scores(*inputs)


def _runs_of_similar_length(longest_first: list[Request]) -> Iterator[list[Request]]:
    """At most half of a run is padding."""
    run: list[Request] = []
    for request in longest_first:
        if run and 2 * request.prompt_len < run[0].prompt_len:
            yield run
            run = []
        run.append(request)
    yield run
