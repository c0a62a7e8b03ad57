"""TRL's asynchronous trainers, whose worker samples from a server while they train."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from sidecar.client.client import Client
from sidecar.errors import ConfigError, EngineStateError, name_some
from sidecar.integrations.trl.settings import check_logit_softcap
from sidecar.interface import EngineInterface
from sidecar.weights.trainer.module import ModuleTensors


def require_server(engine: EngineInterface) -> Client:
    if not isinstance(engine, Client):
        raise ConfigError(
            "an asynchronous trainer samples from another process, so its engine must be a Client "
            f"or a Runtime, not {type(engine).__name__}"
        )
    return engine


def use_server(trainer: Any, engine: EngineInterface | None, verify_every: int) -> Client:
    """Without `engine`, the server is that of `vllm_server_base_url`."""
    if isinstance(getattr(trainer._streaming_iter, "__self__", None), _WeightTransfer):
        raise ConfigError("this trainer generates with sidecar already")
    check_logit_softcap(trainer.model.config)
    server = require_server(engine or Client(trainer.args.vllm_server_base_url))
    trainer.args.vllm_server_base_url = server.url
    transfer = _WeightTransfer(trainer, server, verify_every)
    if trainer.accelerator.is_main_process:
        _point_at(trainer, server)
        if not trainer._lora_sync:
            trainer.weight_transfer = transfer
    trainer._streaming_iter = transfer.sync
    if trainer._lora_sync:  # TRL sends only adapters, and trusts that the server has their base
        with trainer.accelerator.unwrap_model(trainer.model).disable_adapter():
            transfer.send_weights(transfer.sync())
    return server


def _point_at(trainer: Any, server: Client) -> None:
    trainer.vllm_client.server_url = server.url
    trainer.vllm_client.wait_for_server_ready()
    info, worker_arguments = server.get_server_info(), trainer.rollout_worker._loop_kwargs
    worker_arguments["model_name"] = info["served_model_name"]
    if "vllm_server_url" in worker_arguments:
        worker_arguments["vllm_server_url"] = server.url
    for name in info["internal_states"][0]["lora_adapters"]:
        if name.startswith(f"{trainer._lora_name}-v"):  # an earlier run's, whose names come again
            server.unload_lora_adapter(name)


class _WeightTransfer:
    """In place of TRL's `WeightTransferClient`, which needs vLLM on both ends."""

    def __init__(self, trainer: Any, server: Client, verify_every: int) -> None:
        self._trainer, self._server, self._verify_every = trainer, server, verify_every
        self._num_syncs = 0

    def sync(self) -> Iterator[None]:
        """In place of TRL's iterator over the weights, which each rank runs to its end."""
        model, is_main = self._trainer.model, self._trainer.accelerator.is_main_process
        verifies = self._verify_every and self._num_syncs % self._verify_every == 0
        self._num_syncs += 1
        if not is_main:
            ModuleTensors(model).finish_passes()
            ModuleTensors(model).finish_passes(count=int(verifies))
            return
        version = str(self._trainer.model_version)
        self._server.update_weights_from_model(model, weight_version=version)
        if verifies and (names := self._server.verify_weights(model)):
            raise EngineStateError(
                f"at version {version}, the server has other weights than the trainer's: "
                f"{name_some(names)}"
            )
        yield

    def send_weights(self, sync: Iterator[None]) -> None:
        deque(sync, maxlen=0)

    def pause(self) -> None:
        """Unfinished samples compute their KV again, so each token is from one version alone."""
        self._server.pause_generation("retract")

    def resume(self) -> None:
        self._server.continue_generation()

    def init_weight_transfer(self) -> None:
        """There is no group to join or to leave."""

    destroy = init_weight_transfer
