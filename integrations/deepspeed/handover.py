"""Hands weights and GPU memory back and forth between a DeepSpeed engine and ours."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch.distributed as dist

from deepspeed.ops.adam import FusedAdam
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from deepspeed.runtime.zero.offload_states import offload_adam_states, reload_adam_states
from sidecar.config import seed_of_rank
from sidecar.engine import Engine
from sidecar.errors import SidecarError
from sidecar.integrations.tensor_parallel import tp_arguments
from sidecar.interface import EngineInterface
from sidecar.weights.trainer.module import ModuleTensors, resume_weights
from sidecar.weights.trainer.shards import BUCKET_BYTES


def make_engine(
    model_path: str | os.PathLike[str], *, tp_size: int = 1, **arguments: Any
) -> Engine:
    """Make this rank's engine; all ranks must. With `tp_size`, that many ranks share one."""
    split, seed = tp_arguments(tp_size), arguments.get("random_seed")
    if not split and dist.is_initialized() and isinstance(seed, int):
        arguments["random_seed"] = seed_of_rank(seed, dist.get_rank())
    return Engine(model_path, tp_size=tp_size, **split | arguments)


def sync_weights(
    engine: EngineInterface | None, deepspeed_engine: Any, *, bucket_bytes: int = BUCKET_BYTES
) -> None:
    """Give `engine` the trainer's weights, with the number of its steps as their version.

    Under ZeRO-3 every rank must call it. A rank without an engine passes None.
    """
    if engine is None:
        ModuleTensors(deepspeed_engine.module, bucket_bytes).finish_passes()
    else:
        engine.update_weights_from_model(
            deepspeed_engine.module,
            weight_version=str(deepspeed_engine.global_steps),
            bucket_bytes=bucket_bytes,
        )
    deepspeed_engine._sidecar_synced_step = deepspeed_engine.global_steps


def is_synced(engine: EngineInterface, deepspeed_engine: Any) -> bool:
    """Whether `engine` has this step's weights. Its version alone could match by chance."""
    step = deepspeed_engine.global_steps
    was_sent = vars(deepspeed_engine).get("_sidecar_synced_step") == step
    return was_sent and engine.get_server_info()["weight_version"] == str(step)


@contextmanager
def generating(
    engine: EngineInterface | None,
    deepspeed_engine: Any,
    *,
    offload_optimizer: bool = True,
    bucket_bytes: int = BUCKET_BYTES,
) -> Iterator[None]:
    """In the scope, `engine` has the memory and the current weights. After it, it is released."""
    with _optimizer_on_host(deepspeed_engine, offload_optimizer):
        try:
            if engine:
                resume_weights(engine, deepspeed_engine.module, bucket_bytes)
            sync_weights(engine, deepspeed_engine, bucket_bytes=bucket_bytes)
            if engine:
                engine.resume_memory_occupation()
            yield
        except BaseException:
            if engine:
                with suppress(SidecarError):  # it would hide the cause
                    engine.release_memory_occupation()
            raise
        if engine:
            engine.release_memory_occupation()


@contextmanager
def _optimizer_on_host(trainer: Any, is_wanted: bool) -> Iterator[None]:
    optimizer: Any = getattr(trainer.optimizer, "optimizer", None)
    stage, is_pinned = trainer.zero_optimization_stage(), trainer.device.type == "cuda"
    offloads = (trainer.zero_offload_optimizer(), trainer.zero_offload_param())
    is_there_already = any(each and each.device != "none" for each in offloads)
    if not (is_wanted and stage and optimizer) or is_there_already:
        yield
        return
    if stage == 3 and type(optimizer) is not FusedAdam:  # which alone `offload_states` takes
        offload_adam_states(optimizer, "cpu", pin_memory=is_pinned)
        reload = partial(reload_adam_states, optimizer, trainer.device)
    else:
        states = [OffloadStateTypeEnum.optim_states, OffloadStateTypeEnum.hp_params]
        trainer.offload_states(include=states, pin_memory=is_pinned)
        reload = trainer.reload_states
    try:
        yield
    finally:
        reload()
        # Left in the state, the host's buffers would be saved, and loaded onto the GPU.
        for state in optimizer.state.values():
            for key in [key for key in state if key.endswith("_offload_buffer")]:
                del state[key]
