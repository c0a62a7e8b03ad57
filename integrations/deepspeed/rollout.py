"""DeepSpeed's `RolloutEngine`, on an engine of ours."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

from deepspeed.runtime.rollout import RolloutBatch, RolloutEngine, RolloutRequest, SamplingConfig
from sidecar.errors import ConfigError, EngineStateError, RequestError
from sidecar.integrations.aborts import AbortRetrier
from sidecar.integrations.deepspeed.handover import is_synced, sync_weights
from sidecar.interface import EngineInterface
from sidecar.protocol.replies import PrecisionInfo, output_logprobs
from sidecar.training.padded import score_padded
from sidecar.training.policy import Policy
from sidecar.training.sampled_with import SampledSettings

BARRIER_S = 300  # a rank may be saving a checkpoint; the others' collectives wait 600


@dataclass
class RolloutBatchWithLogprobs(RolloutBatch):
    """DeepSpeed's batch, with the logprobs that the tokens were sampled at."""

    logprobs: torch.Tensor  # for the columns of the responses; 0 under padding


class SidecarRollout(RolloutEngine):
    """Generates for a DeepSpeed trainer. By default it pads with the pad token, or else the EOS."""

    name = "sidecar"

    def __init__(
        self, engine: EngineInterface, deepspeed_engine: Any, pad_token_id: int | None = None
    ) -> None:
        self.engine, self._trainer = engine, deepspeed_engine
        if pad_token_id is None:
            tokenizer = engine.get_tokenizer()
            candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id)
            pad_token_id = next((each for each in candidates if each is not None), None)
        if pad_token_id is None:
            raise ConfigError("the tokenizer has no pad or EOS token; pass pad_token_id")
        self._pad_token_id = pad_token_id
        self._precision = PrecisionInfo()  # of the last rollout

    def generate(
        self, request: RolloutRequest, sampling: SamplingConfig
    ) -> RolloutBatchWithLogprobs:
        """Sample a batch, after a sync if the trainer has stepped. Only a sync uses collectives."""
        if sampling.continuous_batch_size is not None:
            raise RequestError("set the engine's max_running_requests, not continuous_batch_size")
        prompts, is_token = request.prompt_ids, request.prompt_attention_mask.bool()
        count = sampling.n_samples_per_prompt
        params = {
            "max_new_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k if sampling.top_k > 0 else -1,
            "n": count,
        }
        unpadded = [ids[mask] for ids, mask in zip(prompts.cpu(), is_token.cpu(), strict=True)]
        self._sync_if_stale()
        replies = AbortRetrier(self.engine).generate(None, params, unpadded, return_logprob=True)
        self._precision = SampledSettings(replies).precision()

        def padded(rows: list[list[Any]], filler: int, dtype: torch.dtype) -> torch.Tensor:
            tensors = [torch.tensor(row, dtype=dtype) for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_value=filler).to(prompts.device)

        outputs = [reply["output_ids"] for reply in replies]
        logprobs = [output_logprobs(reply) for reply in replies]
        prompt_mask = request.prompt_attention_mask.repeat_interleave(count, 0)
        output_mask = padded([[1] * len(row) for row in outputs], 0, prompt_mask.dtype)
        output_ids = padded(outputs, self._pad_token_id, prompts.dtype)
        return RolloutBatchWithLogprobs(
            torch.cat([prompts.repeat_interleave(count, 0), output_ids], dim=1),
            torch.cat([prompt_mask, output_mask], dim=1),
            torch.full([len(replies)], prompts.shape[1], device=prompts.device),
            padded(logprobs, 0, torch.float32),
        )

    def logprobs(
        self, batch: RolloutBatch, temperature: float = 1.0, precision: Any = None
    ) -> torch.Tensor:
        """The trainer's values for `batch.logprobs`, with gradients. It is the forward pass.

        It quantizes by `precision`, and by default as the engine did in the last rollout.
        """
        if len(starts := batch.response_start_idx.unique().tolist()) != 1:
            raise RequestError(f"the responses must start in one column, and not in {starts}")
        info = self.engine.get_server_info()
        policy = Policy(self._trainer, getattr(torch, info["dtype"]), info["enable_fp32_lm_head"])
        width = batch.input_ids.shape[1] - starts[0]
        if precision is None:
            precision = self._precision or info["precision"]
        ids, mask = batch.input_ids, batch.attention_mask
        return score_padded(policy, ids, mask, width, precision, temperature)[0]

    def sync_weights(self, step: int) -> None:
        """The version is DeepSpeed's own count of steps, whatever the caller's `step` counts."""
        sync_weights(self.engine, self._trainer)

    def shutdown(self) -> None:
        self.engine.shutdown()

    def _sync_if_stale(self) -> None:
        step = self._trainer.global_steps
        if is_synced(self.engine, self._trainer):
            return
        if self._trainer.zero_optimization_stage() == 3 and not _all_ranks_arrive(f"sync/{step}"):
            raise EngineStateError(
                f"the engine lacks the weights of step {step}, and under ZeRO-3 all ranks must "
                "gather them; as not all have called generate, call sync_weights on all before it"
            )
        self.sync_weights(step)


def _all_ranks_arrive(place: str) -> bool:
    """Whether all ranks reach `place` in time. All that do reach it get the same answer.

    It waits on torch's store, so that a missing rank leaves no collective hung.
    """
    store, size = dist.distributed_c10d._get_default_store(), dist.get_world_size()
    visit, arrival = divmod(store.add(f"sidecar/1/{place}", 1) - 1, size)
    verdict = f"sidecar/1/{place}/{visit}"
    if arrival < size - 1:
        with suppress(RuntimeError):
            store.wait([verdict], timedelta(seconds=BARRIER_S))
    return store.compare_set(verdict, "", "all" if arrival == size - 1 else "some") == b"all"
