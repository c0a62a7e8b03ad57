"""Grammars, logit processors and budgets. They decide what is drawn, and never its logprob."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch

from sidecar.errors import RequestError
from sidecar.kernels.sampling_state import SamplingState
from sidecar.runner.logprobs import BLOCK_ROWS, temperatures
from sidecar.runner.transfer import to_device
from sidecar.scheduler.request import Request
from sidecar.text.grammar import next_token_masks


def mask_by_grammars(samplers: list[Request], state: SamplingState) -> None:
    requests = [each for each in samplers if each.matcher and not each.finish_reason]
    if not requests:
        return
    masks = next_token_masks([request.matcher for request in requests])
    masks = np.ascontiguousarray(masks[:, : state.allowed.shape[1]])
    req_slots = to_device(
        np.array([request.req_slot for request in requests]), state.allowed.device
    )
    state.allowed[req_slots] = to_device(masks, req_slots.device)
    for request in requests:
        if problem := request.matcher.problem:  # its mask would end the output, unfinished
            request.sink(RequestError(f"the grammar of {request.rid!r} is too complex: {problem}"))


@contextmanager
def processed(
    samplers: list[Request], logits: torch.Tensor, samples: torch.Tensor
) -> Iterator[None]:
    """In the scope, `logits` are the processors'. After it, all is the model's again."""
    rows_by_processor = defaultdict(list)
    for row, request in enumerate(samplers):
        if request.processor is not None and not request.finish_reason:
            rows_by_processor[id(request.processor)].append(row)
    saved = []
    for all_rows in rows_by_processor.values():
        for start in range(0, len(all_rows), BLOCK_ROWS):
            requests = [samplers[row] for row in all_rows[start : start + BLOCK_ROWS]]
            rows = to_device(np.array(all_rows[start : start + BLOCK_ROWS]), logits.device)
            saved.append((requests, rows, raw := logits[rows]))
            logits[rows] = _process(requests, raw)
    if due := [row for row, x in enumerate(samplers) if x.thinking and not x.thinking.free_tokens]:
        rows = to_device(np.array(due), logits.device)
        saved.append(([samplers[row] for row in due], rows, logits[rows]))
        logits.index_fill_(0, rows, -torch.inf)
        logits[:, samplers[due[0]].thinking.tags.end].index_fill_(0, rows, 0)
    yield
    for requests, rows, raw in reversed(saved):
        logits[rows] = raw
        logprobs = (raw.float() / temperatures(requests, raw.device)).log_softmax(1)
        tokens, drawn_logprobs = samples[rows].unbind(1)
        restored = logprobs.gather(1, tokens.long()[:, None])[:, 0]
        samples[rows, 1] = torch.where(drawn_logprobs.isnan(), drawn_logprobs, restored)


def _process(requests: list[Request], raw: torch.Tensor) -> torch.Tensor:
    """If the processor raises, each row is tried alone, so that one bad request fails no other."""
    processor = requests[0].processor
    assert processor is not None
    params = [each.params.custom_params | {"__req__": _progress(each)} for each in requests]
    try:
        result = processor(raw.to(torch.float32, copy=True), params)
        if not (isinstance(result, torch.Tensor) and result.shape == raw.shape):
            raise TypeError(f"it must return a tensor of shape {list(raw.shape)}")
        limit, result = torch.finfo(raw.dtype).max, result.to(raw.device, torch.float32)
        return torch.where(result.isinf(), result, result.clamp(-limit, limit)).to(raw.dtype)
    except BaseException as problem:  # SystemExit too, which would end the core's thread
        if len(requests) > 1:
            return torch.cat(
                [_process([each], row[None]) for each, row in zip(requests, raw, strict=True)]
            )
        error = RequestError(f"custom_logit_processor raised {problem!r}")
        error.__cause__, requests[0].processor = problem, None
        requests[0].sink(error)
        return raw


def _progress(request: Request) -> SimpleNamespace:
    """What SGLang's processors read of a request."""
    ids = request.known_tokens.tolist()
    num_prompt = len(ids) - request.num_generated
    return SimpleNamespace(
        rid=request.rid, origin_input_ids=ids[:num_prompt], output_ids=ids[num_prompt:]
    )
