"""Starts a server beside a group of verl's workers."""

import asyncio
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sidecar.errors import ConfigError
from sidecar.integrations.verl.server import Server
from sidecar.integrations.verl.settings import actor_name, check_supported, server_arguments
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
        actor: Any = ray.remote(Server).options(
            name=actor_name(self.replica_rank, role + self.name_suffix),
            scheduling_strategy=NodeAffinitySchedulingStrategy(nodes.pop(), soft=False),
            max_concurrency=self.max_concurrency,
        )
        self._server_handle = server = actor.remote(self.config, keeps_weights)
        self.servers = [server]
        arguments = server_arguments(
            self.config, model_config, self.replica_rank, is_synced or keeps_weights
        )
        self._server_address = await server.launch.remote(arguments, ",".join(gpus))

    async def start_profile(self, **options: Any) -> None:
        """verl calls this whenever it profiles its trainer, so it must not fail."""
        warn("verl's profiler does not record sidecar's rollout")

    async def stop_profile(self) -> None:
        pass
