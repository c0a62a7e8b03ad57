"""Runs a batch one row after another, for a decoder that keeps its own caches."""

from collections.abc import Callable
from functools import partial

import torch

from sidecar.memory.region import Region
from sidecar.models.unpaged import Sequence, UnpagedDecoder
from sidecar.runner.logprobs import PromptScores, score_prompts
from sidecar.runner.resolved_config import ResolvedConfig
from sidecar.runner.runner import SamplingRunner
from sidecar.runner.step import Step, deliver_tokens
from sidecar.runner.transfer import upload
from sidecar.scheduler.batch import Batch
from sidecar.scheduler.request import NO_REQ_SLOT, Request


class UnpagedRunner(SamplingRunner):
    """Keeps a sequence for each running request.

    The scheduler neither splits nor shares its prompts. So each row is one request's whole prompt
    or its next token, and the pool's size bounds the tokens that the caches hold.
    """

    def __init__(
        self,
        model: UnpagedDecoder,
        resolved: ResolvedConfig,
        kv_region: Region,
        graph_region: Region,
    ) -> None:
        super().__init__(resolved, resolved.ops(), kv_region, graph_region)
        self._model = model
        self._sequences: dict[int, tuple[Request, Sequence]] = {}  # by request slot

    def forget(self) -> None:
        self._sequences.clear()

    @torch.inference_mode()
    def launch(self, batch: Batch, collect_previous: Callable[[], None]) -> Step:
        self._sequences = {
            slot: pair for slot, pair in self._sequences.items() if pair[0].req_slot != NO_REQ_SLOT
        }
        arrays = {"slots": batch.req_slots, "positions": batch.kv_lens - 1, "ids": batch.token_ids}
        inputs, num_decoding = upload(arrays, self._device), batch.num_decode_rows
        sampled = self.sampler.state.last_tokens.index_select(0, inputs["slots"][:num_decoding])
        rows = torch.cat([sampled, inputs["ids"]]).long().split(batch.query_lens.tolist())
        spans = {span.requests[0]: span._replace(first_token=0) for span in batch.scored_spans}
        scores: list[PromptScores] = []
        features: dict[bytes, torch.Tensor] = {}  # a step's rows encode an image once
        for row, (request, ids) in enumerate(zip(batch.owners, rows, strict=True)):
            if row >= num_decoding:
                sequence = self._model.begin(ids, request.images, features)
                self._sequences[request.req_slot] = request, sequence
            own = [spans[request]] if request in spans else []
            num_logits = 1 + sum(len(span.targets) for span in own)
            logits = self._model.extend(self._sequences[request.req_slot][1], ids, num_logits)
            self.logits[row] = logits[-1]
            scores += score_prompts(logits, own, torch.clone, None)
        if started := batch.samplers[num_decoding:]:
            self.sampler.start(started)
        places = inputs["slots"], inputs["positions"]
        draws = self.draw(batch.samplers, self.logits[: len(rows)], *places, collect_previous)
        return Step(self._device, partial(deliver_tokens, draws, scores))
