"""The Ray actor that verl generates with. It owns a server on its workers' GPUs."""

import asyncio
import os
from typing import Any

import ray

from sidecar.client.runtime import Runtime
from sidecar.errors import EngineStateError, RequestError
from sidecar.integrations.aborts import ATTEMPTS, still_aborted, why_aborted
from sidecar.integrations.verl.settings import TAGS, drafts_with_mtp
from sidecar.integrations.verl.teacher import prompt_logprobs
from sidecar.protocol.replies import output_logprobs
from verl.workers.rollout.replica import TokenOutput

# verl's names for a reply's counts. Its metrics need all three of each sample.
_DRAFT_COUNTS = {
    "spec_num_draft_tokens": "spec_num_proposed_drafts",
    "spec_num_accepted_tokens": "spec_num_correct_drafts",
    "spec_num_verify_steps": "spec_verify_ct",
}


class Server:
    """Turns verl's calls, which name these methods, into those of a `Runtime`."""

    def __init__(self, config: Any, keeps_weights: bool, adapter: str | None) -> None:
        self._config, self._adapter = config, adapter
        self._sleep_tags = TAGS["kv_cache"] if keeps_weights else None
        self._is_rejecting = False
        self._is_aborting, self._num_aborts = False, 0  # those that verl asked for

    async def launch(self, arguments: dict[str, Any], visible_gpus: str | None) -> str:
        """Return the address for the OpenAI API."""
        if visible_gpus:  # for the server's processes; Ray gives this actor no GPU
            os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus
        self._engine = await asyncio.to_thread(Runtime, **arguments)
        self._api_key = arguments.get("api_key")
        self._context_length = self._engine.get_server_info()["context_length"]
        address = self._engine.url.removeprefix("http://")
        if arguments.get("host") == "0.0.0.0":
            return address.replace("127.0.0.1", ray.util.get_node_ip_address())
        return address

    async def connection(self) -> tuple[str, str | None]:
        """The URL and the API key, for a worker on this node."""
        return self._engine.url, self._api_key

    async def generate(
        self,
        prompt_ids: list[int],
        sampling_params: dict[str, Any],
        request_id: str,
        image_data: Any = None,
        video_data: Any = None,
        **unsupported: Any,
    ) -> TokenOutput:
        for name in [*unsupported, *(["video_data"] if video_data else [])]:
            raise RequestError(f"sidecar's rollout does not support {name}")
        if self._is_rejecting:
            fields = {"global_steps": None, **self._draft_counts({})}
            return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields=fields)
        config, params = self._config, {"ignore_eos": self._config.ignore_eos} | sampling_params
        wants_logprobs = bool(params.pop("logprobs", False))
        top_k = params.pop("prompt_logprobs", None)  # of a teacher's call
        params.pop("detokenize", None)  # verl gets no text in any case
        scoring = {} if top_k is None else {"logprob_start_len": 0, "top_logprobs_num": top_k}
        limit = params.pop("max_tokens", params.get("max_new_tokens"))
        if limit is None:  # later turns use up the budget for the response
            limit = config.response_length - max(len(prompt_ids) - config.prompt_length, 0)
        params["max_new_tokens"] = max(min(limit, self._context_length - len(prompt_ids)), 0)
        reply = await self._sample(
            params, prompt_ids, return_logprob=wants_logprobs, rid=request_id,
            image_data=image_data or None, **scoring,
        )  # fmt: skip
        meta_info = reply["meta_info"]
        version = meta_info["weight_version"]
        if scoring and (cause := why_aborted([reply])):
            raise EngineStateError(
                f"a teacher's call was aborted, and verl would not retry: {cause}"
            )
        return TokenOutput(
            token_ids=reply["output_ids"],
            log_probs=output_logprobs(reply) if wants_logprobs else None,
            stop_reason="aborted" if meta_info["finish_reason"]["type"] == "abort" else "completed",
            num_preempted=meta_info["num_retractions"],
            extra_fields={
                "global_steps": int(version) if version.isdecimal() else None,
                "num_cached_tokens": meta_info["cached_tokens"],
                **self._draft_counts(meta_info),
                **(prompt_logprobs(meta_info, top_k) if scoring else {}),
            },
        )

    async def sleep(self) -> None:
        await self._release(self._sleep_tags)

    async def wake_up(self) -> None:
        await asyncio.to_thread(self._engine.resume_memory_occupation)

    async def release_kv_cache(self) -> None:
        await self._release(TAGS["kv_cache"])

    async def resume_kv_cache(self) -> None:
        await asyncio.to_thread(self._engine.resume_memory_occupation, TAGS["kv_cache"])

    async def clear_kv_cache(self) -> None:
        """It may be refused while requests run. Old weights' KV is never hit in any case."""
        await asyncio.to_thread(self._engine.flush_cache)

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        self._is_rejecting, self._is_aborting = reject_request, True
        self._num_aborts += 1
        await asyncio.to_thread(self._engine.pause_generation, "abort")

    async def resume_generation(self) -> None:
        await asyncio.to_thread(self._engine.continue_generation)
        self._is_rejecting = self._is_aborting = False

    async def _sample(self, params: dict[str, Any], ids: list[int], **options: Any) -> Any:
        """verl resumes or drops what it aborted itself. It would train on any other such sample."""
        for _ in range(ATTEMPTS):
            num_aborts = self._num_aborts - self._is_aborting
            # A resumed sample may end in a pad token that another replica drew.
            reply = await self._engine.async_generate(
                None, params, ids, lora_path=self._adapter, verbatim=True, **options
            )
            if not (cause := why_aborted([reply])) or self._num_aborts > num_aborts:
                return reply
        raise still_aborted(cause)

    def _draft_counts(self, meta_info: Any) -> dict[str, int]:
        names = _DRAFT_COUNTS if drafts_with_mtp(self._config) else {}
        return {theirs: meta_info.get(ours, 0) for theirs, ours in names.items()}

    async def _release(self, tags: list[str] | None) -> None:
        if self._config.free_cache_engine:
            await asyncio.to_thread(self._engine.release_memory_occupation, tags)
