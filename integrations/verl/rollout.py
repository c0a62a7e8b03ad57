"""The half of the rollout that lives in verl's workers, and sends their weights."""

import os
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import ray
import torch

from sidecar.client.client import Client
from sidecar.errors import WeightUpdateError
from sidecar.integrations.verl.settings import ADAPTER, TAGS, actor_name, check_supported
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.utils import ensure_async_iterator

_Pair = tuple[str, torch.Tensor]


class SidecarRollout(BaseRollout):
    """Syncs and releases a replica's server from its first worker. The others join the gathers."""

    def __init__(
        self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1
    ) -> None:
        super().__init__(config, model_config, device_mesh)
        check_supported(self.config, self.model_config)
        group, place = divmod(int(os.environ["RANK"]), self.config.tensor_model_parallel_size)
        self.replica_rank = group if replica_rank < 0 else replica_rank
        self.is_leader_rank = place == 0
        self._client: Client | None = None

    async def resume(self, tags: list[str]) -> None:
        if self.is_leader_rank:
            ours = [each for tag in tags for each in TAGS.get(tag, [tag])]
            (await self._engine()).resume_memory_occupation(ours)

    async def release(self) -> None:
        if self.is_leader_rank and self.config.free_cache_engine:
            (await self._engine()).release_memory_occupation()

    async def update_weights(
        self,
        weights: Any,
        wire_format: str = "named_tensors",
        global_steps: int | None = None,
        **options: Any,
    ) -> None:
        """Send all weights. After an error, nothing generates until a later call completes."""
        pairs = ensure_async_iterator(weights)
        try:
            if wire_format != "named_tensors":
                raise WeightUpdateError(f"sidecar's rollout takes named_tensors, not {wire_format}")
            version = "no step" if global_steps is None else str(global_steps)
            adapter = options.get("peft_config") if options.get("base_sync_done") else None
            if self.is_leader_rank and adapter:
                tensors = {name: tensor.detach().clone() async for name, tensor in pairs}
                (await self._engine()).load_lora_adapter_from_tensors(
                    ADAPTER, tensors, adapter, weight_version=version
                )
            elif self.is_leader_rank:
                await self._send(pairs, version)
        except Exception:
            with suppress(Exception):
                await _drain(pairs)
            raise
        await _drain(pairs)

    async def _send(self, pairs: AsyncIterator[_Pair], version: str) -> None:
        engine = await self._engine()
        if not engine.get_server_info()["internal_states"][0]["is_update_open"]:
            engine.begin_weight_update()
        limit = self.config.checkpoint_engine.update_weights_bucket_megabytes * 2**20
        async for bucket in _buckets(pairs, limit):
            engine.update_weights_from_tensor(bucket, weight_version=version)
            bucket.clear()
        engine.end_weight_update()

    async def _engine(self) -> Client:
        """verl makes the rollout before it starts the server."""
        if self._client is None:
            url, api_key = await ray.get_actor(actor_name(self.replica_rank)).connection.remote()
            self._client = Client(url, api_key=api_key)
        return self._client


async def _buckets(pairs: AsyncIterator[_Pair], limit: int) -> AsyncIterator[list[_Pair]]:
    """Lists can travel by CUDA IPC. They hold copies, as verl's senders reuse their buffers."""
    bucket: list[_Pair] = []
    num_bytes = 0
    async for name, tensor in pairs:
        if bucket and num_bytes + tensor.nbytes > limit:
            yield bucket
            bucket, num_bytes = [], 0
        bucket.append((name, tensor.detach().clone()))
        num_bytes += tensor.nbytes
    if bucket:
        yield bucket


async def _drain(pairs: AsyncIterator[_Pair]) -> None:
    """Other ranks wait in the gathers that make the tensors."""
    async for _ in pairs:
        pass
