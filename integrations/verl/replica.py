"""Starts a server beside a group of verl's workers."""

import asyncio
import secrets
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sidecar.errors import ConfigError
from sidecar.integrations.verl.server import Server
from sidecar.integrations.verl.settings import (
    ADAPTER,
    actor_name,
    check_supported,
    server_arguments,
    serves_adapter,
    trainer_dtype,
)
from sidecar.notices import warn
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import HFModelConfig
from verl.workers.rollout.replica import RolloutMode, RolloutReplica


class SidecarReplica(RolloutReplica):
    """One server for `tensor_model_parallel_size` workers on one node."""

    async def launch_servers(self) -> None:
        model_config = omega_conf_to_dataclass(self.model_config, HFModelConfig)
        check_supported(self.config, model_config)

        def place(_: Any) -> tuple[str, list[Any]]:
            return ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()

        places = await asyncio.gather(*(each.__ray_call__.remote(place) for each in self.workers))
        if len(nodes := {node for node, _ in places}) > 1:
            raise ConfigError("sidecar's rollout needs the workers of a replica on one node")
        gpus = dict.fromkeys(str(gpu) for _, own in places for gpu in own)
        role = "_reward" * self.is_reward_model + "_teacher" * self.is_teacher_model
        is_synced = self.rollout_mode == RolloutMode.HYBRID and not role
        keeps_weights = self.rollout_mode == RolloutMode.STANDALONE
        adapter = ADAPTER if serves_adapter(model_config) else None
        if adapter and not is_synced:
            raise ConfigError(
                "verl sends an adapter only to a rollout on the trainer's GPUs; set "
                "model.lora.merge=True"
            )
        # verl tells replicas apart by their addresses, and calls a reward model's from any node.
        hosts = {
            each["NodeID"]: each["NodeManagerAddress"] for each in ray.nodes() if each["Alive"]
        }
        node = nodes.pop()
        actor: Any = ray.remote(Server).options(
            name=actor_name(self.replica_rank, role + self.name_suffix),
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            max_concurrency=self.max_concurrency,
        )
        self._server_handle = server = actor.remote(self.config, keeps_weights, adapter)
        self.servers = [server]
        arguments = server_arguments(
            self.config, model_config, self.replica_rank, is_synced or keeps_weights,
            trainer_dtype=None if role else trainer_dtype(self.model_config, self.config.dtype),
            host=hosts[node] if len(hosts) > 1 else None,
            # verl's router for reward models sends no key.
            api_key=None if self.is_reward_model else secrets.token_urlsafe(),
        )  # fmt: skip
        self._server_address = await server.launch.remote(arguments, ",".join(gpus))

    async def start_profile(self, **options: Any) -> None:
        """verl calls this whenever it profiles its trainer, so it must not fail."""
        warn("verl's profiler does not record sidecar's rollout")

    async def stop_profile(self) -> None:
        pass
